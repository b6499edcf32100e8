"""Which arrays the pass quantizes, and its custom call on one device."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxgemm.dtypes import F32, FLOAT8, INT32
from jaxgemm.epilogue.forms import Form
from jaxgemm.jax_internals.lowering import is_in_main
from jaxgemm.jax_internals.producers import FUSES_SLICES, shape_of
from jaxgemm.kernels.quantizing_pass import Copy, Quantizing, Span
from jaxgemm.lowering import dry_run
from jaxgemm.lowering.hlo import barriers, stacks
from jaxgemm.lowering.hlo.emit import zeros
from jaxgemm.lowering.quantizing import source as sources
from jaxgemm.primitive.spec import Aval
from jaxgemm.problem import QUANTIZED_BLOCK, round_up
from jaxgemm.runtime import custom_call, linking
from jaxgemm.settings import Options
from jaxgemm.target import Target

# Below this, the time is a launch's, and XLA may fuse the work into one that it makes anyway.
_FEWEST_ELEMENTS = 2**16
_MOST_PADDING = 2  # Tiles may cover this many times an array's elements.
_SPANS: dict[tuple[int | None, ...], Span] = {
    (1, QUANTIZED_BLOCK): Span.LINE,
    (QUANTIZED_BLOCK, 1): Span.LINE,
    (1, None): Span.AXIS,
    (None, 1): Span.AXIS,
    (QUANTIZED_BLOCK, QUANTIZED_BLOCK): Span.TILE,
}


def covers(x: Aval, dtype: np.dtype, forms: Sequence[Form], options: Options) -> bool:
    """Says whether the pass can quantize such an array, and is worth its launch."""
    if x.ndim < 2 or any(map(jax.export.is_symbolic_dim, x.shape)) or x.size == 0:
        return False
    if x.dtype not in sources.DTYPES or dtype.name not in ("int8", *FLOAT8):
        return False
    if not all(form.block[-2:] in _SPANS and {*form.block[:-2]} <= {1} for form in forms):
        return False
    if options.batch_invariant:  # XLA's last bits may differ from ours.
        return True
    rows, columns = x.shape[-2:]
    tiled = round_up(rows, QUANTIZED_BLOCK) * round_up(columns, QUANTIZED_BLOCK)
    return x.size >= _FEWEST_ELEMENTS and tiled <= _MOST_PADDING * rows * columns


def emit(
    ctx: mlir.LoweringRuleContext,
    values: Sequence[ir.Value],
    dtype: np.dtype,
    forms: Sequence[Form],
    given: Sequence[bool],
    target: Target,
) -> list[ir.Value]:
    """Takes the array, and then the maxima of the forms for which those are `given`."""
    operand, *maxima = values
    avals: Any = ctx.avals_in
    x, source = avals[0], sources.find(operand, ctx.module_context.module)
    copies = tuple(
        Copy(_is_down_columns(form) != source.is_transposed, _SPANS[form.block[-2:]], has_maxima)
        for form, has_maxima in zip(forms, given, strict=True)
    )
    rounded_to = min(x.dtype, source.matrix.dtype, key=lambda dtype: dtype.itemsize)
    problem = Quantizing(source.matrix, rounded_to, dtype, copies, source.gather)
    results = [
        Aval((*x.shape[:-2], *shape[1:]), kind)
        for copy in copies
        for shape, kind in ((problem.values_shape(copy), dtype), (problem.scales_shape(copy), F32))
    ]
    read = zip((source.array, *source.picks), (source.matrix.dtype, INT32, x.dtype), strict=False)
    operands = [*(Aval(tuple(shape_of(value)), kind) for value, kind in read), *avals[1:]]
    inner = ctx.replace(avals_in=operands, avals_out=results)
    written = _call(inner, source, maxima, problem, target)
    swaps = (_is_down_columns(form) != form.transposed for form in forms for _ in range(2))
    return [*map(_as_asked, written, swaps, ctx.avals_out)]


def _call(
    ctx: mlir.LoweringRuleContext,
    source: sources.Source,
    maxima: Sequence[ir.Value],
    problem: Quantizing,
    target: Target,
) -> Sequence[ir.Value]:
    if dry_run.records.get() is not None:  # Products must still see how their operands are stored.
        return [*map(barriers.barrier, zeros(ctx, None, ()))]
    offsets = {0: source.offset * source.matrix.dtype.itemsize}
    others: list[Any] = [*ctx.avals_in[1:], *ctx.avals_out]
    call = partial(
        custom_call.emit,
        ctx,
        launches=[launch.shifted(offsets) for launch in problem.launches(target)],
        axis_orders=[source.order, *(range(x.ndim) for x in others)],
        scratch_bytes=problem.scratch_bytes,
    )
    if FUSES_SLICES and not is_in_main():
        linking.revise_later(ctx.module_context.module, stacks.revise)
    return barriers.guarded(call, [source.array, *source.picks, *maxima], None)


def _is_down_columns(form: Form) -> bool:
    """Says whether the pass stores a form transposed. Tensor cores need 8-bit values contiguous
    along K, which is the axis that shares a scale. A square block is stored as it is asked for."""
    rows, columns = form.block[-2:]
    return form.transposed if rows == columns else columns == 1


def _as_asked(value: Any, swaps: bool, aval: Any) -> ir.Value:
    """Undoes the pass's padding and orientation. A product reads through both steps."""
    *batch, rows, columns = range(aval.ndim)
    order = [*batch, columns, rows] if swaps else [*batch, rows, columns]
    shape = [aval.shape[axis] for axis in order]
    if shape != shape_of(value):
        value = stablehlo.slice(value, [0] * aval.ndim, shape, [1] * aval.ndim)
    return stablehlo.transpose(value, order) if swaps else value
