"""Launches as a JAX function of flat buffers, for tuning. It has no derivative or batching rule."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgemm.runtime import custom_call
from jaxgemm.runtime.launch import Launch

# Launches are not hashable, so the parameters are the result's type and a closure that lowers.
_launch_p = Primitive("jaxgemm_launch")
_launch_p.def_abstract_eval(lambda *_, result, lower: result)
mlir.register_lowering(_launch_p, lambda ctx, *xs, result, lower: lower(ctx, xs), platform="cuda")


def as_function(
    launches: Sequence[Launch], result: jax.ShapeDtypeStruct, scratch_bytes: Sequence[int] = ()
) -> Callable[..., jax.Array]:
    """Call it under `jit`, with operands of one axis each."""

    def lower(ctx: mlir.LoweringRuleContext, operands: Sequence[Any]) -> Any:
        orders = [(0,)] * (len(operands) + 1)
        return custom_call.emit(
            ctx, operands, launches, axis_orders=orders, scratch_bytes=scratch_bytes
        )

    aval = jax.core.ShapedArray(result.shape, result.dtype)
    return lambda *operands: _launch_p.bind(*operands, result=aval, lower=lower)
