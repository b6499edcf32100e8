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
from jaxgemm.target import MIB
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
_UPLOAD_EVERY, _QUEUED = 20, 100
_WARM_UP_SHARE = 0.2
# The growth that is allowed. Over 100,000 calls, the host's is 42 bytes a call.
_MOST_GROWTH = {"host": 4 * MIB, "XLA's allocator": 0, "driver": 2 * MIB}


class Program:
    """A function, and copies of its arguments and results that keep being replaced."""

    def __init__(self, function, arrays):
        self._function, self._arrays = function, arrays
        self._arguments = [jax.device_put(arrays) for _ in range(_COPIES)]
        self._results = [function(*arguments) for arguments in self._arguments]
        self.first = jax.device_get(self._results[0])

    def call(self, rng):
        if rng.randrange(_UPLOAD_EVERY) == 0:
            self._arguments[rng.randrange(_COPIES)] = jax.device_put(self._arrays)
        self._results[rng.randrange(_COPIES)] = self._function(*rng.choice(self._arguments))

    def wait(self):
        jax.block_until_ready((self._arguments, self._results))

    def verify(self):
        for results in jax.device_get(self._results):
            jax.tree.map(np.testing.assert_array_equal, results, self.first)


class Collecting(Device):
    def __init__(self, settings):
        super().__init__(settings)
        self.programs = []

    def execute(self, fn, *args):
        self.programs.append(Program(jax.jit(lambda *args: fn(*args)).lower(*args).compile(), args))
        return self.programs[-1].first


def check(_, settings):
    backend, rng = Collecting(settings), random.Random(settings.seed)
    for family in backend.target(None, None).families:
        for name in _KINDS[family]:
            KINDS[name].check(backend)
    with jaxgemm.options(fallback="error"):
        programs = backend.programs + _plain_programs()

        def usage_after(calls):
            for call in range(calls):
                programs[call % len(programs)].call(rng)
                if call % _QUEUED == 0 or call == calls - 1:
                    for program in programs:
                        program.wait()
            for program in programs:
                program.verify()
            gc.collect()
            return _usage(settings)

        before = usage_after(int(_WARM_UP_SHARE * settings.calls))
        after = usage_after(settings.calls)
    growth = {place: after[place] - before[place] for place in before}
    assert all(x <= _MOST_GROWTH[place] for place, x in growth.items()), f"bytes gained: {growth}"
    figures = {f"KiB gained: {place}": nbytes / 1024 for place, nbytes in growth.items()}
    return figures | {"calls": settings.calls, "programs": len(programs)}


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
