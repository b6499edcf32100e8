"""Runs JAX programs on the CPU with their matmuls on the emulator.

The CUDA lowering rule does all that it does for a GPU. Only its last step differs: where it would
emit a custom call, this emits a callback that makes the same launches.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.interpreters import mlir

from jaxgemm.lowering import rule
from jaxgemm.lowering.quantizing import rule as quantizing_rule
from jaxgemm.runtime import custom_call
from jaxgemm.runtime.launch import Launch
from tests.emu import driver
from tests.emu.driver import KernelFault, Schedule


def run(
    fn: Callable[..., Any], *args: Any, schedules: Sequence[Schedule], offsets: Sequence[int] = ()
) -> Any:
    """`jax.jit(fn)(*args)`. Every matmul runs under each schedule, and must give the same bits.

    `offsets` misaligns each kernel call's first buffers, operands then results, by that many
    elements, or for those of 4 bits, bytes.
    """
    emulation = _Emulation(schedules, offsets)
    with jax.default_device(jax.devices("cpu")[0]):
        with _cuda_rule_on_cpu(), mock.patch.object(custom_call, "emit", emulation.emit):
            # A new function, so that no cached lowering is used, or left behind.
            lowered = jax.jit(lambda *args: fn(*args)).lower(*args)
        results = jax.device_get(lowered.compile()(*args))
    if emulation.errors:
        raise emulation.errors[0]
    return results


@contextlib.contextmanager
def _cuda_rule_on_cpu():
    def choose(ctx, operands, *, cuda, **_):
        return cuda(ctx, *operands)

    with (
        mock.patch.object(rule, "lower_by_platform", choose),
        mock.patch.object(quantizing_rule, "lower_by_platform", choose),
    ):
        yield


def _as_words(x):
    """A callback may run on a thread where `enable_x64` is off, and JAX would narrow float64."""
    return x[..., None].view(np.uint32) if x.dtype == np.float64 else x


def _from_words(x, dtype):
    return x.view(dtype)[..., 0] if dtype == np.float64 else x


@dataclass
class _Emulation:
    schedules: Sequence[Schedule]
    offsets: Sequence[int]
    errors: list[Exception] = field(default_factory=list)  # XLA would flatten these into text.

    def emit(self, ctx, operands, launches, *, axis_orders, scratch_bytes=(), aliases=None, **_):
        results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_out]
        call = _Call(launches, axis_orders, results, scratch_bytes, aliases or {}, self.offsets)

        def callback(*arrays):
            pairs = zip(map(np.asarray, arrays), ctx.avals_in, strict=True)
            try:
                outputs = self._run_all(call, [_from_words(x, aval.dtype) for x, aval in pairs])
            except Exception as error:
                self.errors.append(error)
                outputs = [np.zeros(result.shape, result.dtype) for result in results]
            return list(map(_as_words, outputs))

        def emulated(*arrays):
            types = [jax.eval_shape(_as_words, x) for x in results]
            outputs = jax.pure_callback(callback, types, *map(_as_words, arrays))
            return [_from_words(x, y.dtype) for x, y in zip(outputs, results, strict=True)]

        return mlir.lower_fun(emulated)(ctx, *operands)

    def _run_all(self, call: "_Call", operands: list[np.ndarray]) -> list[np.ndarray]:
        first, *others = (call.run(operands, schedule) for schedule in self.schedules)
        for schedule, other in zip(self.schedules[1:], others, strict=True):
            if any(x.tobytes() != y.tobytes() for x, y in zip(first, other, strict=True)):
                raise KernelFault(
                    f"race: the result with {schedule} differs from that with {self.schedules[0]}"
                )
        return first


@dataclass
class _Call:
    """What XLA and the handler do for one custom call."""

    launches: Sequence[Launch]
    axis_orders: Sequence[Sequence[int]]
    results: Sequence[jax.ShapeDtypeStruct]
    scratch_bytes: Sequence[int]
    aliases: Mapping[int, int]
    offsets: Sequence[int]

    def run(self, operands: list[np.ndarray], schedule: Schedule) -> list[np.ndarray]:
        orders = iter(self.axis_orders)
        offsets = itertools.chain(self.offsets, itertools.repeat(0))
        inputs = [
            driver.upload(x.transpose(next(orders)), next(offsets) * x.itemsize) for x in operands
        ]
        outputs = [
            driver.allocate(x.size * x.dtype.itemsize, next(offsets) * x.dtype.itemsize)
            for x in self.results
        ]
        for operand, result in self.aliases.items():
            outputs[result][:] = inputs[operand]
            inputs[operand] = outputs[result]
        buffers = [*inputs, *outputs, *map(driver.allocate, self.scratch_bytes)]
        for launch in self.launches:
            driver.run(launch, buffers, schedule)
        return [
            buffer.view(x.dtype).reshape([x.shape[i] for i in order]).transpose(np.argsort(order))
            for buffer, x, order in zip(outputs, self.results, orders, strict=True)
        ]
