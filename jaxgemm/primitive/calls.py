"""Each way to lower a matmul without XLA's dot: its custom calls, and what surrounds them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxgemm.primitive.decision import UseKernel
from jaxgemm.primitive.epilogue import Epilogue, Operands
from jaxgemm.primitive.fusion import Fused
from jaxgemm.primitive.producers import buffer_of, may_be_donated
from jaxgemm.runtime import custom_call


def empty(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], epilogue: Epilogue | None
) -> Sequence[Any]:
    """Sums of nothing are zeros, to which an epilogue still applies."""
    avals: Any = epilogue.jaxpr.in_avals[: epilogue.products] if epilogue else ctx.avals_out
    rule = mlir.lower_fun(lambda: [jnp.zeros(x.shape, x.dtype) for x in avals])
    zeros = rule(ctx.replace(avals_in=[], avals_out=avals))
    if epilogue is None:
        return zeros
    return _apply(ctx, epilogue, [*zeros, *Operands.of(operands, epilogue).extra])


def unfused(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], use: UseKernel, epilogue: Epilogue
) -> Sequence[Any]:
    """A call for each unrounded product, then the epilogue."""
    values, avals = Operands.of(operands, epilogue), Operands.of(ctx.avals_in, epilogue)
    products: list[Any] = []
    for rhs, rhs_aval, aval in zip(values.rhs, avals.rhs, epilogue.jaxpr.in_avals, strict=False):
        product_ctx = ctx.replace(avals_in=[avals.lhs, rhs_aval], avals_out=[aval])
        products += emit(product_ctx, [values.lhs, rhs], use)
    return _apply(ctx, epilogue, [*products, *values.extra])


def fused(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    use: UseKernel,
    epilogue: Epilogue,
    producers: Sequence[Any],
) -> Sequence[Any]:
    """`producers` are the operands as the program computes them."""
    end = 1 + epilogue.products
    inputs, input_avals = _prepare(ctx.replace(avals_in=ctx.avals_in[end:]), operands[end:], use)
    aliases, buffers = {}, Operands.of([*map(buffer_of, producers)], epilogue)
    if epilogue.in_place and _is_free_to_overwrite(ctx, buffers):
        aliases = {end + i: 0 for i in _like_the_result(ctx, input_avals)[:1]}
    # The call's results are shaped as the product. The epilogue's may differ in axes of size 1.
    product: Any = epilogue.jaxpr.in_avals[0]
    results: Sequence[Any] = ctx.avals_out
    call_ctx = ctx.replace(
        avals_in=[*ctx.avals_in[:end], *input_avals],
        avals_out=[product.update(dtype=x.dtype) for x in results],
    )
    values = emit(call_ctx, [*operands[:end], *inputs], use, aliases)
    return [_reshaped(value, x.shape) for value, x in zip(values, results, strict=True)]


def _reshaped(value: Any, shape: tuple[int, ...]) -> Any:
    wanted = ir.RankedTensorType.get(shape, value.type.element_type)
    return value if value.type == wanted else stablehlo.reshape(wanted, value)


def _apply(
    ctx: mlir.LoweringRuleContext, epilogue: Epilogue, inputs: Sequence[Any]
) -> Sequence[Any]:
    """Leaves the epilogue to XLA."""
    inner = ctx.replace(avals_in=epilogue.jaxpr.in_avals)
    results = mlir.lower_fun(epilogue)(inner, *inputs)
    if inner.tokens_out is not None:  # It has ordered effects.
        ctx.set_tokens_out(inner.tokens_out)
    return results


def _prepare(
    ctx: mlir.LoweringRuleContext, operands: Sequence[Any], use: UseKernel
) -> tuple[Sequence[Any], list[Any]]:
    """The functor's inputs and their types, from the epilogue's operands."""
    assert isinstance(use.epilogue, Fused)
    prepare, shapes = use.epilogue.prepare, use.arrangement.input_shapes

    def inputs(*values: Any) -> list[jax.Array]:
        return [*map(jnp.broadcast_to, prepare(*values), shapes)]

    avals = jax.make_jaxpr(inputs)(*ctx.avals_in).out_avals
    return mlir.lower_fun(inputs)(ctx.replace(avals_out=avals), *operands), avals


def _is_free_to_overwrite(ctx: mlir.LoweringRuleContext, buffers: Operands) -> bool:
    """Whether the operand that the result would replace needs no copy, as far as can be seen."""
    avals = ctx.avals_in[1 + len(buffers.rhs) :]
    return any(
        buffers.extra[i] not in [buffers.lhs, *buffers.rhs]
        and may_be_donated(buffers.extra[i], ctx.module_context.module)
        for i in _like_the_result(ctx, avals)
    )


def _like_the_result(ctx: mlir.LoweringRuleContext, avals: Sequence[Any]) -> list[int]:
    """Which have the shape and dtype of the result, provided that there is only one."""
    results: Sequence[Any] = ctx.avals_out
    types = [(x.shape, x.dtype) for x in results]
    return [i for i, x in enumerate(avals) if [(x.shape, x.dtype)] == types]


def emit(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    use: UseKernel,
    aliases: dict[int, int] | None = None,
) -> Sequence[Any]:
    """The custom call itself. The operands are lhs, each rhs, and the functor's inputs."""
    lhs_order, rhs_order, out_order = use.arrangement.axis_orders
    problem = use.arrangement.problem
    orders = [lhs_order, *[rhs_order] * problem.products, *[out_order] * len(problem.inputs)]
    buffers = [1, 0, *range(2, len(operands))] if use.arrangement.swapped else range(len(operands))
    lhs_dtype, rhs_dtype = use.arithmetic.dtypes
    dtypes = [lhs_dtype, *[rhs_dtype] * problem.products, *(x.dtype for x in problem.inputs)]
    given: Sequence[Any] = ctx.avals_in
    wanted: Sequence[Any] = ctx.avals_out
    results = custom_call.emit(
        ctx.replace(
            avals_in=[given[i].update(dtype=dtypes[i]) for i in buffers],
            avals_out=[
                x.update(dtype=y.dtype) for x, y in zip(wanted, problem.results, strict=True)
            ],
        ),
        [_converted(operands[i], dtypes[i]) for i in buffers],
        use.plan.launches,
        axis_orders=[*(orders[i] for i in buffers), *[out_order] * len(problem.results)],
        scratch_bytes=use.plan.scratch_bytes,
        aliases=aliases,
    )
    return [_converted(value, x.dtype) for value, x in zip(results, wanted, strict=True)]


def _converted(value: Any, dtype: np.dtype) -> Any:
    wanted = ir.RankedTensorType.get(value.type.shape, mlir.dtype_to_ir_type(dtype))
    return value if value.type == wanted else stablehlo.convert(wanted, value)
