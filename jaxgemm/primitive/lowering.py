"""Lowering. It sees the final shapes, after vmap and shard_map, so kernels are chosen here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgemm.primitive.decision import Decision, UseKernel, UseXla, UseZeros, decide
from jaxgemm.primitive.platforms import lower_by_platform
from jaxgemm.primitive.reference import check_fallback, reference
from jaxgemm.runtime import custom_call


class Lowered(NamedTuple):
    operands: Sequence[Any]  # Abstract values.
    results: Sequence[Any]
    decision: Decision


_observed: ContextVar[list[Lowered] | None] = ContextVar("observed", default=None)
_lower_to_xla = mlir.lower_fun(reference, multiple_results=True)


@contextmanager
def dry_run() -> Iterator[list[Lowered]]:
    """Collects each matmul's decision instead of acting on it. Discard what is lowered."""
    observed: list[Lowered] = []
    token = _observed.set(observed)
    try:
        yield observed
    finally:
        _observed.reset(token)


def lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    return lower_by_platform(
        ctx,
        operands,
        cuda=partial(lower_on_cuda, producers=operands, **params),
        default=partial(lower_elsewhere, **params),
    )


def lower_elsewhere(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    platform = "/".join(ctx.platforms or ctx.module_context.platforms)
    _observe(ctx, UseXla(f"the platform is {platform}, not CUDA"))
    return _lower_to_xla(ctx, *operands, **params)


def lower_on_cuda(
    ctx: mlir.LoweringRuleContext, *operands: Any, producers: Sequence[Any] = (), **params: Any
) -> Any:
    """If the operands are a function's arguments, `producers` are the values it is called on."""
    decision = decide(ctx, [_axis_order(value) for value in producers or operands], params)
    if _observe(ctx, decision):
        return _lower_to_xla(ctx, *operands, **params)
    if isinstance(decision, UseKernel):
        return _lower_to_kernel(ctx, operands, decision)
    if isinstance(decision, UseZeros):
        results: Any = ctx.avals_out
        zeros = mlir.lower_fun(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in results])
        return zeros(ctx, *operands)
    check_fallback(params["options"], decision.reason)
    return _lower_to_xla(ctx, *operands, **params)


def _observe(ctx: mlir.LoweringRuleContext, decision: Decision) -> bool:
    observed = _observed.get()
    if observed is not None:
        observed.append(Lowered(ctx.avals_in, ctx.avals_out, decision))
    return observed is not None


def _axis_order(operand: Any) -> list[int]:
    """How an operand is stored for free: `w.T` is `w` itself, if the call takes it column-major."""
    producer, shape = operand.owner, _shape(operand)
    name = None if isinstance(producer, ir.Block) else producer.operation.name
    if name == "stablehlo.transpose":
        permutation = list(ir.DenseI64ArrayAttr(producer.attributes["permutation"]))
        return [permutation.index(axis) for axis in _axis_order(producer.operands[0])]

    order = list(range(len(shape)))
    if name == "stablehlo.reshape":  # Broadcast axes are dropped this way, which moves nothing.
        source = producer.operands[0]
        before = [axis for axis, size in enumerate(_shape(source)) if size != 1]
        after = [axis for axis, size in enumerate(shape) if size != 1]
        if [_shape(source)[axis] for axis in before] == [shape[axis] for axis in after]:
            stored = [axis for axis in _axis_order(source) if axis in before]
            for place, axis in zip(after, stored, strict=True):
                order[place] = after[before.index(axis)]
    return order


def _shape(value: Any) -> list[int]:
    return ir.RankedTensorType(value.type).shape


def _lower_to_kernel(ctx: mlir.LoweringRuleContext, operands: Sequence[Any], use: UseKernel) -> Any:
    *operand_orders, result_order = use.arrangement.axis_orders
    step = -1 if use.arrangement.swapped else 1
    return custom_call.emit(
        ctx.replace(avals_in=ctx.avals_in[::step]),
        operands[::step],
        use.plan.launches,
        axis_orders=[*operand_orders[::step], result_order],
        scratch_bytes=use.plan.scratch_bytes,
    )
