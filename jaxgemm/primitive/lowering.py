"""Lowering. It sees the final shapes, after vmap and shard_map, so kernels are chosen here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgemm.primitive.decision import Decision, UseKernel, UseXla, UseZeros, decide
from jaxgemm.primitive.reference import reference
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


def lower_elsewhere(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    platform = "/".join(ctx.platforms or ctx.module_context.platforms)
    _observe(ctx, UseXla(f"the platform is {platform}, not CUDA"))
    return _lower_to_xla(ctx, *operands, **params)


def lower_on_cuda(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    decision = decide(ctx, [_axis_order(operand) for operand in operands], params)
    if _observe(ctx, decision):
        return _lower_to_xla(ctx, *operands, **params)
    if isinstance(decision, UseKernel):
        return _lower_to_kernel(ctx, operands, decision)
    if isinstance(decision, UseZeros):
        results: Any = ctx.avals_out
        zeros = mlir.lower_fun(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in results])
        return zeros(ctx, *operands)

    options = params["options"]
    if options.fallback == "error" or options.batch_invariant:
        setting = "batch_invariant=True" if options.batch_invariant else 'fallback="error"'
        raise NotImplementedError(
            f"jaxgemm would leave this matmul to XLA, because {decision.reason}. "
            f"Change the call, or lift {setting} around it."
        )
    return _lower_to_xla(ctx, *operands, **params)


def _observe(ctx: mlir.LoweringRuleContext, decision: Decision) -> bool:
    observed = _observed.get()
    if observed is not None:
        observed.append(Lowered(ctx.avals_in, ctx.avals_out, decision))
    return observed is not None


def _axis_order(operand: Any) -> list[int]:
    """How an operand is stored for free: `w.T` is `w` itself, if the call takes it column-major."""
    producer = operand.owner
    if isinstance(producer, ir.Block) or producer.operation.name != "stablehlo.transpose":
        return list(range(ir.RankedTensorType(operand.type).rank))
    permutation = list(ir.DenseI64ArrayAttr(producer.attributes["permutation"]))
    return [permutation.index(axis) for axis in _axis_order(producer.operands[0])]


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
