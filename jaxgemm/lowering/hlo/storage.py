"""How a matmul's operands lie in memory: in which order, in which larger array, and how aligned."""

from collections.abc import Sequence
from dataclasses import replace

from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgemm.epilogue.translation import Fused
from jaxgemm.jax_internals.producers import (
    BARRIER,
    FUSES_SLICES,
    axis_order,
    buffer_of,
    may_be_donated,
    producer_name,
)
from jaxgemm.lowering.decision import UseKernel
from jaxgemm.lowering.hlo import entries, gathering, packed, slicing
from jaxgemm.lowering.hlo.barriers import barrier
from jaxgemm.lowering.hlo.emit import typed_as_the_result, types_of
from jaxgemm.lowering.layout import Picked, Stored
from jaxgemm.lowering.modes import WORTH_A_COPY
from jaxgemm.primitive.spec import RAGGED, Operands, Side, Slot, Spec
from jaxgemm.problem import Gather, Role
from jaxgemm.runtime import linking

# A kernel's path for misaligned pointers takes over twice as long. With this many multiplications
# for each byte of an array, that outweighs a copy of the array.
_MULTIPLICATIONS_A_BYTE = 128


def of_operands(
    ctx: mlir.LoweringRuleContext,
    spec: Spec,
    values: Sequence[ir.Value],
    sliceable: Sequence[ir.Value],
) -> Operands[Stored]:
    """Says how each operand is stored. Slices and gathers are looked for in `sliceable`, if any."""
    module, (types, _) = ctx.module_context.module, types_of(ctx, spec)
    stored = spec.name(map(Stored, types.flat, map(axis_order, values)))
    overwritten = spec.epilogue.product.size if spec.epilogue and spec.epilogue.in_place else None
    for side in Side if sliceable else ():
        factors = spec.name(sliceable).having(Role.FACTOR).on(side)
        slices = {x: slicing.stored_slice(y, module, overwritten) for x, y in factors.items()}
        for slot, found in slices.items():
            if found and all(slices.values()):  # Two factors of one side share their strides.
                stored[slot] = Stored(types[slot], found.axis_order, found)
    for slot, rows in _gathered(ctx, spec, sliceable).items() if sliceable else ():
        source = None if rows.is_cast else rows.source.outside
        is_stored = source is not None and slicing.is_stored(source, module)
        picked = Picked(Gather(rows.rows, rows.has_fill), is_stored)
        stored[slot] = stored[slot]._replace(picked=picked)
    return stored


def _gathered(
    ctx: mlir.LoweringRuleContext, spec: Spec, values: Sequence[ir.Value]
) -> dict[Slot, gathering.Gathered]:
    """Finds the gathers behind a ragged product's factors. Two of one side would need two."""
    factors, module = spec.name(values).having(Role.FACTOR), ctx.module_context.module
    lone = (x for side in Side if len(factors.on(side)) == 1 for x in factors.on(side))
    found = {x: gathering.find(factors[x], module) for x in lone if RAGGED in x.labels}
    return {slot: rows for slot, rows in found.items() if rows}


def left_to_gather(
    ctx: mlir.LoweringRuleContext, spec: Spec, values: Sequence[ir.Value], use: UseKernel
) -> UseKernel:
    """Notes the gathers before a product on several devices, whose shards see none."""
    sides = (x for x in Side for slot in _gathered(ctx, spec, values) if slot.side == x)
    return replace(use, ungathered=dict.fromkeys(sides, "its rows may lie on other devices"))


def read_stacks_in_place(ctx: mlir.LoweringRuleContext, use: UseKernel) -> None:
    """Spares narrow weights the copy that XLA would make of their entry in a stack."""
    if use.problem.has_weights:
        for revision in (entries, packed) if FUSES_SLICES else (packed,):
            linking.revise_later(ctx.module_context.module, revision.revise)


def is_free_to_overwrite(
    ctx: mlir.LoweringRuleContext, spec: Spec, values: Sequence[ir.Value]
) -> bool:
    """Says whether the result should replace an input, which as far as is seen needs no copy."""
    if not (spec.epilogue and spec.epilogue.in_place):
        return False
    buffers = spec.name(map(buffer_of, values))
    sources = [buffer_of(x.source.value) for x in _gathered(ctx, spec, values).values()]

    def is_spent(buffer: ir.Value) -> bool:
        """A ragged product is asked to replace another's result only if nothing else reads that."""
        is_a_term = spec.contraction.is_ragged and producer_name(buffer) in (BARRIER, "func.call")
        return is_a_term or may_be_donated(buffer, ctx.module_context.module)

    return any(
        buffers[slot] not in (*buffers.without(Role.INPUT).flat, *sources)
        and is_spent(buffers[slot])
        for slot in typed_as_the_result(*types_of(ctx, spec))
    )


def realigned(
    ctx: mlir.LoweringRuleContext, spec: Spec, values: Sequence[ir.Value], use: UseKernel
) -> tuple[tuple[ir.Value, ...], UseKernel]:
    """Puts a barrier on each operand that may be misaligned, where a copy would be faster.

    XLA copies a slice that it cannot fuse into the call. On any other array, a barrier is free.
    """
    arrangement, epilogue = use.arrangement, use.candidate.spec.epilogue
    operands, (types, _) = spec.name(values), types_of(ctx, spec)
    module = ctx.module_context.module

    def is_read_in_chunks(slot: Slot) -> bool:
        if slot.role == Role.FACTOR and (side := slot.side) is not None:
            is_passed = side not in use.preparations and not arrangement.sliced[side]
            return is_passed and not arrangement.gathers[side] and arrangement.factors[side].aligned
        # A fused epilogue reads smaller inputs by elements.
        is_fused_input = slot.role == Role.INPUT and isinstance(use.fusion, Fused)
        return is_fused_input and epilogue is not None and types[slot].size == epilogue.product.size

    def is_worth_a_copy(slot: Slot) -> bool:
        nbytes = types[slot].size * types[slot].dtype.itemsize
        return use.problem.flops // 2 >= max(WORTH_A_COPY, nbytes * _MULTIPLICATIONS_A_BYTE)

    large = operands.where(lambda slot: is_read_in_chunks(slot) and is_worth_a_copy(slot))
    moved = large.where(lambda slot: slicing.may_be_misaligned(large[slot], module))
    cut = [x for x in Side if slicing.is_copied(operands.factor(x), module)]
    copies = {x: "a slice of a larger array" for x in cut if not arrangement.sliced[x]}
    copies |= {side: "if it is a misaligned slice" for side in Side if moved.on(side)}
    noted = replace(use, copies=copies | {**use.copies})
    return tuple(operands.updated(moved.map(barrier)).flat), noted
