"""Each way to lower a matmul without XLA's dot: its custom calls, and what surrounds them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxgemm.dtypes import C64, F32, bits_of
from jaxgemm.epilogue import views
from jaxgemm.epilogue.function import Epilogue
from jaxgemm.epilogue.reduction import Axes
from jaxgemm.epilogue.translation import Fused
from jaxgemm.jax_internals.lowering import is_in_main
from jaxgemm.jax_internals.producers import FUSES_SLICES, reshaped, shape_of, source_of
from jaxgemm.lowering import ragged_layout
from jaxgemm.lowering.decision import UseKernel
from jaxgemm.lowering.hlo import barriers, gathering, pairs, stacks
from jaxgemm.lowering.hlo.flattening import flattened
from jaxgemm.lowering.hlo.slicing import Located, locate, may_be_misaligned, run_of, stored_slice
from jaxgemm.lowering.layout import Order
from jaxgemm.primitive.spec import Aval, Operands, Side, Slot, Spec
from jaxgemm.problem import Role
from jaxgemm.runtime import custom_call, linking

Context = mlir.LoweringRuleContext
Values = Sequence[ir.Value]


class _Typed(NamedTuple):
    value: ir.Value
    aval: Aval


class _Argument(NamedTuple):
    """An operand as the custom call takes it."""

    value: ir.Value
    aval: Aval
    order: Order
    offset_bytes: int  # Where a slice starts in it.


def types_of(ctx: Context, spec: Spec) -> tuple[Operands[Aval], Sequence[Aval]]:
    """Returns the types of a call's operands and of its results."""
    operands: Sequence[Any] = ctx.avals_in
    results: Sequence[Any] = ctx.avals_out
    return spec.name(operands), results


def typed_as_the_result(types: Operands[Aval], results: Sequence[Aval]) -> list[Slot]:
    """Returns the inputs that have the shape and the dtype of the result, if there is just one."""
    wanted = [(x.shape, x.dtype) for x in results]
    return [slot for slot, x in types.having(Role.INPUT).items() if [(x.shape, x.dtype)] == wanted]


def kernel(ctx: Context, spec: Spec, values: Values, use: UseKernel, in_place: bool) -> Values:
    """Emits the custom call, after XLA's part of preparing its operands."""
    types, results = types_of(ctx, spec)
    operands = given = spec.name(map(_Typed, values, types.flat))
    epilogue = use.candidate.spec.epilogue
    if epilogue or use.candidate.prepare or spec.contraction.is_ragged:
        operands = _lowered(ctx, partial(_prepare, use), operands)
    if epilogue is None:
        return _call(ctx, operands, results, use)
    if not isinstance(use.fusion, Fused):
        products = [_call(ctx, x, [epilogue.product], use)[0] for x in operands.by_product()]
        return unfused(ctx, epilogue, [*products, *(x.value for x in operands.inputs)])
    if use.fusion.finish:
        return _finishing(ctx, given, operands, use)

    replaceable = typed_as_the_result(operands.map(lambda x: x.aval), results) if in_place else []
    # The call's results are shaped as the product. The epilogue's may differ in axes of size 1.
    shaped = [x if x.dtype == C64 else epilogue.product.update(dtype=x.dtype) for x in results]
    written = _call(ctx, operands, shaped, use, *replaceable[:1])
    return [reshaped(value, x.shape) for value, x in zip(written, results, strict=True)]


def _finishing(
    ctx: Context, given: Operands[_Typed], prepared: Operands[_Typed], use: UseKernel
) -> Values:
    """Emits a call that reduces or quantizes, and then XLA's part: any other axes to reduce, and
    the steps that follow."""
    fused, epilogue = use.fusion, use.candidate.spec.epilogue
    assert isinstance(fused, Fused) and epilogue
    reduced = [*zip(fused.reductions, use.arrangement.reduced_axes, strict=True)]

    def type_of(dtype: np.dtype, done: Axes = ()) -> Aval:
        return views.reduced_type(epilogue.product, done).update(dtype=dtype, weak_type=False)

    product, order = epilogue.product, use.arrangement.axis_orders[-1]
    unsharded = product.update(sharding=product.sharding.update(spec=jax.P()), weak_type=False)
    copies = [(x, y) for x in fused.quantizations for y in x.copies]
    # The call gives the elementwise results, any values that it only stores, the states, and then
    # the quantized copies.
    types = (
        [*map(type_of, fused.dtypes[: fused.stored])],
        [type_of(x.dtype) for x, done in reduced if not done],
        [[type_of(dtype, done) for dtype in x.dtypes] for x, done in reduced if done],
        [
            [
                unsharded.update(shape=shape, dtype=dtype)
                for shape, dtype in zip(
                    y.shapes(product.shape, order), (x.narrow, F32), strict=True
                )
            ]
            for x, y in copies
        ],
    )
    avals, tree = jax.tree.flatten(types)

    def finish(*flat: jax.Array) -> list[jax.Array]:
        assert fused.finish
        stored, values, states, quantized = jax.tree.unflatten(tree, flat[: len(avals)])
        operands = Operands(zip(given, flat[len(avals) :], strict=True))
        operands = use.candidate.prepare(operands) if use.candidate.prepare else operands
        whole = [
            x.completed(states.pop(0) if done else [values.pop(0)], done) for x, done in reduced
        ]
        wanted = [
            x.transpose([*map(copy.axes(order).index, copy.axes())])
            for (_, copy), pair in zip(copies, quantized, strict=True)
            for x in pair
        ]
        return fused.finish(stored, whole, wanted, operands.inputs)

    inner = ctx.replace(avals_in=[*avals, *(x.aval for x in given.flat)])
    written = _call(ctx, prepared, avals, use)
    return mlir.lower_fun(finish)(inner, *written, *(x.value for x in given.flat))


def unfused(ctx: Context, epilogue: Epilogue, inputs: Values) -> Values:
    """Leaves an epilogue to XLA."""
    inner = ctx.replace(avals_in=epilogue.jaxpr.in_avals)
    results = mlir.lower_fun(epilogue.for_xla())(inner, *inputs)
    if inner.tokens_out is not None:  # The epilogue has ordered effects.
        ctx.set_tokens_out(inner.tokens_out)
    return results


def zeros(ctx: Context, epilogue: Epilogue | None, inputs: Values) -> Values:
    """Emits sums of nothing, to which an epilogue still applies."""
    avals: Any = epilogue.jaxpr.in_avals[: epilogue.products] if epilogue else ctx.avals_out
    rule = mlir.lower_fun(lambda: [jnp.zeros(x.shape, x.dtype) for x in avals])
    products = rule(ctx.replace(avals_in=[], avals_out=avals))
    return unfused(ctx, epilogue, [*products, *inputs]) if epilogue else products


def _prepare(use: UseKernel, operands: Operands[jax.Array]) -> Operands[jax.Array]:
    """Does XLA's part in plain JAX: some of the scales, the groups' rows, the functor's inputs."""
    spec = use.candidate.spec
    if use.candidate.prepare:
        operands = use.candidate.prepare(operands)
    if spec.contraction.is_ragged:
        operands = ragged_layout.with_sizes_in_rows(spec, operands)
    if isinstance(use.fusion, Fused):
        inputs = use.fusion.line_up(*operands.inputs)
        inputs = [*map(jnp.broadcast_to, inputs, use.arrangement.input_shapes)]
        operands = operands.with_inputs(inputs, like=spec.lined_up_input)
    return operands


def _lowered(
    ctx: Context,
    function: Callable[[Operands[jax.Array]], Operands[jax.Array]],
    operands: Operands[_Typed],
) -> Operands[_Typed]:
    """Lowers a function of plain JAX. An operand that it only passes on keeps its value."""
    trace = jax.make_jaxpr(function, return_shape=True)
    jaxpr, slots = trace(operands.map(lambda x: x.aval))
    rule = mlir.lower_fun(partial(jax.core.eval_jaxpr, jaxpr.jaxpr, jaxpr.consts))
    values = rule(ctx.replace(avals_out=jaxpr.out_avals), *(x.value for x in operands.flat))
    return Operands(zip(slots, map(_Typed, values, jaxpr.out_avals), strict=True))


def _call(
    ctx: Context,
    operands: Operands[_Typed],
    results: Sequence[Aval],
    use: UseKernel,
    overwritten: Slot | None = None,
) -> Values:
    """Emits the custom call itself. Its first result takes over the buffer of `overwritten`."""
    gathered = dict(x for side in Side for x in _gathered(ctx, operands, side, use))
    slots = [slot for slot in use.buffers if slot in operands or slot in gathered]
    arguments = [gathered.get(x) or _argument(ctx, operands[x], x, use) for x in slots]
    outputs = [slot for slot in use.buffers if slot.role.is_written]
    written = [flattened(x, slot, use) for x, slot in zip(results, outputs, strict=True)]
    offsets = {i: x.offset_bytes for i, x in enumerate(arguments)}
    alias = slots.index(overwritten) if overwritten else None
    launches, epilogue = (
        [x.shifted(offsets) for x in use.plan.launches],
        use.candidate.spec.epilogue,
    )
    fusion = use.arrangement.problem.fusion
    is_wanted = epilogue and epilogue.stacked and len(use.problem.results) > 1
    in_rows = bool(fusion and fusion.has_halves)
    merge = pairs.merged_in_rows if in_rows else pairs.merged
    if paired := is_wanted and alias is None and merge(launches, written, len(arguments)):
        launches, written = paired
    call = partial(
        custom_call.emit,
        ctx.replace(avals_in=[x.aval for x in arguments], avals_out=[x.aval for x in written]),
        launches=launches,
        axis_orders=[x.order for x in arguments] + [x.order for x in written],
        scratch_bytes=use.plan.scratch_bytes,
        aliases=None if alias is None else {alias: 0},
        latency_us=use.latency_us,
    )
    if FUSES_SLICES and not is_in_main():
        linking.revise_later(ctx.module_context.module, stacks.revise)
    values = barriers.guarded(call, [x.value for x in arguments], alias)
    if paired:
        values = [*(pairs.halves if in_rows else pairs.entries)(values[0]), *values[1:]]
    return [*map(_typed_as, values, results)]


def _argument(ctx: Context, operand: _Typed, slot: Slot, use: UseKernel) -> _Argument:
    value, aval = operand
    found = locate(value) if use.buffers[slot].is_sliced else _sliced_scale(ctx, operand, slot, use)
    if found is None:
        flat = flattened(aval, slot, use)
        return _Argument(_typed_as(value, flat.aval), *flat, 0)
    array, part = found
    whole = aval.update(shape=tuple(shape_of(array)), sharding=aval.sharding.update(spec=jax.P()))
    return _Argument(array, whole, range(whole.ndim), part.offset * bits_of(aval.dtype) // 8)


def _gathered(
    ctx: Context, operands: Operands[_Typed], side: Side, use: UseKernel
) -> Iterator[tuple[Slot, _Argument]]:
    """Yields the source, the indices and any fill, if the kernel gathers this side's rows."""
    if not use.arrangement.gathers[side]:
        return
    factor = operands.slot(Role.FACTOR, side)
    rows = gathering.find(operands[factor].value, ctx.module_context.module)
    assert rows
    source, *others = rows.emit(use.buffers[factor].order)
    if may_be_misaligned(source, ctx.module_context.module):
        source = barriers.barrier(source)  # XLA then copies the slice.
    slots = factor, Slot(Role.INDICES, side), Slot(Role.FILL, side)
    for slot, value in zip(slots, (source, *others), strict=False):
        aval = Aval(tuple(shape_of(value)), use.buffers[slot].dtype)
        yield slot, _Argument(_typed_as(value, aval), aval, range(aval.ndim), 0)


def _sliced_scale(ctx: Context, operand: _Typed, slot: Slot, use: UseKernel) -> Located | None:
    """Locates a scale of narrow weights, or the like, if XLA would copy it out of a stack."""
    (value, aval), buffer, epilogue = operand, use.buffers[slot], use.candidate.spec.epilogue
    result_size = epilogue.product.size if epilogue else None
    is_small_input = slot.role == Role.INPUT and aval.size != result_size
    if not (
        use.problem.has_weights and (slot.block or is_small_input) and buffer.dtype == aval.dtype
    ):
        return None
    is_stored = stored_slice(source_of(value), ctx.module_context.module, result_size)
    return run_of(value, buffer.order) if is_stored else None


def _typed_as(value: Any, aval: Aval) -> ir.Value:
    wanted = ir.RankedTensorType.get(value.type.shape, mlir.dtype_to_ir_type(aval.dtype))
    converted = value if value.type == wanted else stablehlo.convert(wanted, value)
    return reshaped(converted, aval.shape)
