"""What the pass reads: its operand, or the array behind steps that it can take for nothing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.interpreters import mlir

from jaxgemm.dtypes import F32, HALVES
from jaxgemm.jax_internals import producers
from jaxgemm.jax_internals.producers import CAST, producer_name, shape_of
from jaxgemm.kernels.gathering import can_address
from jaxgemm.kernels.quantizing_pass import stack_of
from jaxgemm.lowering.hlo import gathering, slicing
from jaxgemm.lowering.layout import Order
from jaxgemm.lowering.slices import Slice
from jaxgemm.problem import Gather, Matrix

DTYPES = (*HALVES, F32)  # The pass reads these.


class Source(NamedTuple):
    array: Any  # The call takes this, with its axes stored in `order`.
    order: Order
    matrix: Matrix  # The operand lies in it in this way, from `offset` elements on.
    offset: int
    is_transposed: bool  # Whether the stored rows are the operand's columns.
    gather: Gather | None = None
    picks: Sequence[Any] = ()  # These are a gather's indices, and any fill.


def find(operand: Any, module: Any) -> Source:
    """Reads through transposes, static slices and a cast, if strides describe what they do, or
    through a gather of rows."""
    if source := _gathered(operand, module):
        return source
    *_, whole = producers.taken_from(operand)
    found = slicing.before_cast(operand, whole, module) if is_cast(whole) else None
    if found is None and slicing.stored_slice(operand, module, None):
        found = slicing.locate(operand)
    if found and (source := _source(found.array, range(len(shape_of(found.array))), found.part)):
        return source
    shape, order = shape_of(operand), producers.axis_order(operand)
    part = Slice.whole([shape[axis] for axis in order]).transposed(np.argsort(order).tolist())
    source = _source(operand, order, part) or _source(operand, sorted(order), Slice.whole(shape))
    assert source
    return source


def _gathered(operand: Any, module: Any) -> Source | None:
    shape = shape_of(operand)
    if len(shape) != 2 or (rows := gathering.find(operand, module)) is None:
        return None
    whole = None if rows.is_cast else rows.source.outside
    if rows.rows > shape[0] and (whole is None or not slicing.is_stored(whole, module)):
        return None  # XLA would have to write all of a larger source.
    matrix = stack_of(_dtype_of(operand), (1, *shape), (0, shape[1]))
    if not can_address(gather := Gather(rows.rows, rows.has_fill), matrix):
        return None
    array, *picks = rows.emit((0, 1))
    return Source(array, (0, 1), matrix, 0, False, gather, picks)


def is_cast(value: Any) -> bool:
    """Says whether a value is cast from float32 to 16 bits, or the other way."""
    if producer_name(value) != CAST:
        return False
    return {_dtype_of(value), _dtype_of(value.owner.operands[0])} in ({F32, x} for x in HALVES)


def _dtype_of(value: Any) -> Any:
    """Returns a value's dtype, or None if the pass cannot read it."""
    return next((x for x in DTYPES if mlir.dtype_to_ir_type(x) == value.type.element_type), None)


def _source(array: Any, order: Order, part: Slice) -> Source | None:
    *batch, rows, columns = part.shape
    if (stack := part.reshaped((math.prod(batch), rows, columns))) is None:
        return None
    if is_transposed := stack.strides[2] > 1:
        stack = stack.transposed((0, 2, 1))
    if stack.strides[2] > 1:
        return None
    matrix = stack_of(_dtype_of(array), stack.shape, stack.strides)
    return Source(array, order, matrix, part.offset, is_transposed)
