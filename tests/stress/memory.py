"""Very many calls on changing buffers leave host and device memory as they were."""

import ctypes
import gc
import mmap
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from jaxgemm.problem import ceil_div
from jaxgemm.target import KIB, MIB
from tests.kernels import reference
from tests.stress.backends import Device
from tests.stress.kinds import KINDS

# With and without tensor maps, scratch, and scratch that is cleared.
_KINDS = {
    "sm90": ("sm90-cooperative-cluster", "sm90-repack-split", "sm90-highest", "sm90-ragged"),
    "sm80": ("sm80-repack-split", "direct-edges"),
    "simt": ("tiny-batch",),
}
_COPIES = 7  # Of each program's operands, and of its results.
_MOVE_EVERY, _QUEUED = 20, 100
_STRETCHES = 5  # Of a round.
_ROUNDS = 3  # The first warms up: with jnp.matmul too, the process grows by about 35 MiB in it.
# 26 bytes for each of 100,000 calls. The host's peak varies by about half of this.
_MOST_GROWTH = 5 * MIB // 2


class Program:
    """A function, and copies of its arguments and results that keep being replaced."""

    def __init__(self, function, arrays):
        self._function, self._arrays = function, arrays
        self.first = jax.device_get(function(*jax.device_put(arrays)))

    def begin(self):
        self._arguments = [jax.device_put(self._arrays) for _ in range(_COPIES)]
        self._results = [self._function(*arguments) for arguments in self._arguments]

    def call(self, rng):
        if rng.randrange(_MOVE_EVERY) == 0:
            moved = jax.tree.map(jnp.copy, rng.choice(self._arguments))
            self._arguments[rng.randrange(_COPIES)] = moved
        self._results[rng.randrange(_COPIES)] = self._function(*rng.choice(self._arguments))

    def wait(self):
        jax.block_until_ready((self._arguments, self._results))

    def end(self):
        self.wait()
        for results in jax.device_get(self._results):
            jax.tree.map(np.testing.assert_array_equal, results, self.first)
        del self._arguments, self._results


class Collecting(Device):
    def __init__(self, settings):
        super().__init__(settings)
        self.programs = []

    def execute(self, fn, *args):
        self.programs.append(Program(self.compile(fn, *args), args))
        return self.programs[-1].first


def check(_, settings):
    backend, rng = Collecting(settings), random.Random(settings.seed)
    for family in backend.target(None, None).families:
        for name in _KINDS[family]:
            KINDS[name].check(backend)
    with jaxgemm.options(fallback="error"):
        programs = backend.programs + _plain_programs()
        calls = ceil_div(settings.calls, _STRETCHES)
        *_, before, after = [_peaks(programs, calls, rng, settings) for _ in range(_ROUNDS)]
    gains = {place: after[place] - before[place] for place in after}
    print(message := f"bytes by which the peak rose in {calls * _STRETCHES} calls: {gains}")
    assert max(gains.values()) <= _MOST_GROWTH, message
    figures = {f"KiB gained: {place}": gain / KIB for place, gain in gains.items()}
    return figures | {"calls": calls * _STRETCHES, "programs": len(programs)}


def _peaks(programs, calls, rng, settings):
    """With jnp.matmul too, the host's use climbs by a few MiB and falls back every 75,000 calls."""
    usages = []
    for _ in range(_STRETCHES):
        _run(programs, calls, rng)
        usages.append(_usage(settings))
    return {place: max(usage[place] for usage in usages) for place in usages[0]}


def _run(programs, calls, rng):
    for program in programs:
        program.begin()
    for call in range(calls):
        programs[call % len(programs)].call(rng)
        if call % _QUEUED == 0:
            for program in programs:
                program.wait()
    for program in programs:
        program.end()


def _plain_programs():
    """An eager call, and a chain that XLA makes a CUDA graph of, and updates for new buffers."""

    @jax.jit
    def chain(x, w):
        for _ in range(8):
            x = jaxgemm.matmul(x, w)
        return x

    side = 1024 if jax.default_backend() == "gpu" else 32
    x = reference.integers(np.random.default_rng(0), (side, side), jnp.bfloat16)
    programs = [Program(fn, (x, np.eye(side, dtype=x.dtype))) for fn in (jaxgemm.matmul, chain)]
    for program in programs:
        np.testing.assert_array_equal(program.first, x)
    return programs


def _usage(settings):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that the C library keeps is no leak.
    usage = {"host": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE}
    if settings.dry:
        return usage
    in_use = jax.devices()[0].memory_stats()["bytes_in_use"]
    return usage | {"XLA's allocator": in_use, "driver": _driver_bytes()}


def _driver_bytes():
    """In use on the GPU, by any process: modules, graphs and XLA's pool."""
    from cuda.bindings import driver

    def checked(status, *values):
        assert status == driver.CUresult.CUDA_SUCCESS, status
        return values

    checked(*driver.cuInit(0))
    (device,) = checked(*driver.cuDeviceGet(0))
    (context,) = checked(*driver.cuDevicePrimaryCtxRetain(device))
    checked(*driver.cuCtxPushCurrent(context))
    free, total = checked(*driver.cuMemGetInfo())
    checked(*driver.cuCtxPopCurrent())
    checked(*driver.cuDevicePrimaryCtxRelease(device))
    return total - free
