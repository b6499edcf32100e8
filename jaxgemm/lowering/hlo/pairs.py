"""Lets a call write two results side by side in one buffer, so that joining them needs no copy.

They are the entries of a stack, or for a ragged product the halves of each row.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxgemm.jax_internals.producers import shape_of, size_of
from jaxgemm.lowering.hlo.flattening import Flat
from jaxgemm.lowering.hlo.slicing import locate
from jaxgemm.lowering.slices import Slice
from jaxgemm.runtime.launch import Launch
from jaxgemm.target import CACHE_LINE_BYTES

Call = tuple[list[Launch], list[Flat]]


def merged(launches: Sequence[Launch], results: Sequence[Flat], first: int) -> Call | None:
    """Returns a call's launches and results, with one for the first two, if those are alike.

    `first` is the number of the first result's buffer.
    """
    (aval, order), *others = results
    nbytes = aval.size * aval.dtype.itemsize
    is_alike = any((x.aval, [*x.order]) == (aval, sorted(order)) for x in others[:1])
    is_cleared = any({first, first + 1} & {*x.clear} for x in launches)
    if not is_alike or [*order] != sorted(order) or is_cleared or nbytes % CACHE_LINE_BYTES:
        return None
    return _in_one_buffer(launches, results, first, (2, *aval.shape), nbytes)


def merged_in_rows(launches: Sequence[Launch], results: Sequence[Flat], first: int) -> Call:
    """Returns what `merged` does, for launches that write two matrices with twice their stride."""
    (rows, columns), itemsize = results[0].aval.shape, results[0].aval.dtype.itemsize
    return _in_one_buffer(launches, results, first, (rows, 2 * columns), columns * itemsize)


def _in_one_buffer(
    launches: Sequence[Launch],
    results: Sequence[Flat],
    first: int,
    shape: tuple[int, ...],
    offset_bytes: int,
) -> Call:
    aval = results[0].aval
    both = aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()))
    moved = [x.shifted({first + 1: offset_bytes}).without_buffer(first + 1) for x in launches]
    return moved, [Flat(both, range(both.ndim)), *results[2:]]


def halves(matrix: Any) -> list[ir.Value]:
    rows, columns = shape_of(matrix)
    bounds = (0, columns // 2), (columns // 2, columns)
    return [stablehlo.slice(matrix, [0, start], [rows, end], [1, 1]) for start, end in bounds]


def side_by_side(first: Any, second: Any) -> ir.Value:
    """Returns two matrices joined along their rows: the one that has these halves, if any does."""
    (array, one), (other_array, other) = locate(first), locate(second)
    rows, columns = shape = shape_of(first)
    whole = Slice.whole([rows, 2 * columns])
    is_whole = array == other_array and size_of(array) == 2 * size_of(first)
    if is_whole and (one, other) == (whole.cut([0, 0], shape), whole.cut([0, columns], shape)):
        return _reshaped(array, whole.shape)
    return stablehlo.concatenate([first, second], 1)


def entries(stack: Any) -> list[ir.Value]:
    _, *shape = shape_of(stack)
    zeros, ones = [0] * len(shape), [1] * (len(shape) + 1)
    parts = (stablehlo.slice(stack, [i, *zeros], [i + 1, *shape], ones) for i in range(2))
    return [_reshaped(x, shape) for x in parts]


def stacked(first: Any, second: Any) -> ir.Value:
    """Returns a stack of two arrays: the array that they are the halves of, if there is one."""
    (array, one), (other_array, other) = locate(first), locate(second)
    size, shape = size_of(first), shape_of(first)
    is_whole = array == other_array and size_of(array) == 2 * size
    if is_whole and one.is_contiguous and other == replace(one, offset=size) and not one.offset:
        return _reshaped(array, [2, *shape])
    return stablehlo.concatenate([_reshaped(x, [1, *shape]) for x in (first, second)], 0)


def _reshaped(value: Any, shape: Sequence[int]) -> ir.Value:
    return stablehlo.reshape(ir.RankedTensorType.get(shape, value.type.element_type), value)
