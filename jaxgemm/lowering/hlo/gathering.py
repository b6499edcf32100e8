"""Finds the array that an operand's rows are gathered from, so that a kernel can read them there.

Between that source and the operand lie steps that move whole rows: gathers, repeats, reshapes and
the like. The same steps, applied to the numbers of the source's rows, give each row's index. So
XLA's own gather says what any index means, whatever its dtype and its value.

A row is an array's last axes. In an array of row numbers, those axes have size 1.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxgemm.jax_internals import producers
from jaxgemm.jax_internals.producers import CAST, SLICES, reshaped, shape_of, size_of
from jaxgemm.lowering.hlo.inlining import Inlined
from jaxgemm.lowering.hlo.slicing import integers

_GATHER, _BROADCAST = "stablehlo.gather", "stablehlo.broadcast_in_dim"
_SELECT, _TRANSPOSE = "stablehlo.select", "stablehlo.transpose"
_MOST_STEPS = 64
_OUTSIDE = -1  # The index of a row that is filled.


@dataclass(frozen=True)
class _Step:
    """An operation whose result's rows are those of `rows`, or else of `fill`."""

    result: Inlined
    rows: Inlined
    fill: Inlined | None = None

    @property
    def is_a_cast(self) -> bool:
        return self.result.value.type.element_type != self.rows.value.type.element_type


@dataclass(frozen=True)
class Gathered:
    """An operand whose rows come from a source."""

    steps: tuple[_Step, ...]  # From the operand back to the source.
    width: int

    @property
    def source(self) -> Inlined:
        return self.steps[-1].rows

    @property
    def rows(self) -> int:
        return size_of(self.source.value) // self.width

    @property
    def has_fill(self) -> bool:
        return any(x.fill for x in self.steps)

    @property
    def is_cast(self) -> bool:
        return any(x.is_a_cast for x in self.steps)

    def emit(self, order: Sequence[int]) -> list[Any]:
        """Emits the source as a matrix, the indices of the rows in this order, and any fill."""
        copies: dict[Inlined, Any] = {}
        source = reshaped(self.source.emit(copies), [self.rows, self.width])
        numbers: Any = stablehlo.iota(_of_numbers([self.rows]), 0)
        numbers, fill = reshaped(numbers, self._thin(self.source.shape)), []
        for step in reversed(self.steps):
            if step.fill:
                fill = [reshaped(self._first_row(step.fill.emit(copies)), [self.width])]
                numbers = self._filled(numbers, step, copies)
            elif step.is_a_cast:
                element = step.result.value.type.element_type
                source, *fill = (_cast(x, element) for x in (source, *fill))
            else:
                numbers = self._moved(numbers, step.result, copies)
        return [source, reshaped(stablehlo.transpose(numbers, order), [size_of(numbers)]), *fill]

    def _moved(self, numbers: Any, step: Inlined, copies: dict[Inlined, Any]) -> Any:
        shape, operation = self._thin(step.shape), step.value.owner.operation
        if step.name not in (_GATHER, _BROADCAST, _TRANSPOSE, *SLICES):
            return reshaped(numbers, shape)
        rows, *others = step.operands
        attributes = {name: operation.attributes[name] for name in operation.attributes}
        for name in attributes.keys() & {"slice_sizes", "limit_indices"}:
            sizes = zip(integers(step.value, name), self._thin(rows.shape), strict=True)
            attributes[name] = ir.DenseI64ArrayAttr.get([min(x) for x in sizes])
        attributes.pop("sdy.sharding", None)
        operands = [numbers, *(x.emit(copies) for x in others)]
        moved = ir.Operation.create(operation.name, [_of_numbers(shape)], operands, attributes)
        return moved.result

    def _filled(self, numbers: Any, step: _Step, copies: dict[Inlined, Any]) -> Any:
        mask, *branches = step.result.operands
        outside = producers.scalar_like(numbers, _OUTSIDE)
        outside = stablehlo.broadcast_in_dim(numbers.type, outside, [])
        chosen = (outside if x == step.fill else numbers for x in branches)
        return stablehlo.select(_corner(mask.emit(copies), shape_of(numbers)), *chosen)

    def _thin(self, shape: Sequence[int]) -> list[int]:
        axes = _row_axes(shape, self.width) or []
        return [1 if axis in axes else size for axis, size in enumerate(shape)]

    def _first_row(self, value: Any) -> Any:
        sizes = zip(shape_of(value), self._thin(shape_of(value)), strict=True)
        return _corner(value, [whole // thin for whole, thin in sizes])


def find(operand: Any, module: Any) -> Gathered | None:
    """Follows an operand's rows back through a gather, and on to the source with the fewest."""
    if not _is_sized(operand):
        return None
    width, best = shape_of(operand)[-1], None
    steps = [*_steps(Inlined.of(operand, module), width)]
    for count, step in enumerate(steps, start=1):
        found = Gathered(tuple(steps[:count]), width)
        if step.result.name == _GATHER or (best and step.result.name == _BROADCAST):
            is_better = best is None or found.rows <= best.rows
            best = found if is_better and found.source.is_in_reach else best
    return best


def _steps(value: Inlined, width: int) -> Iterator[_Step]:
    """Yields the steps behind a value, as far as they move whole rows and agree on one fill."""
    fills, casts = set(), 0
    for _ in range(_MOST_STEPS):
        if (step := _step(value, width)) is None:
            return
        casts += step.is_a_cast
        if step.fill:
            fills.add((_constant_of(step.fill) or step.fill, casts))
        (others := value.operands).remove(step.rows)
        if len(fills) > 1 or not all(x.is_in_reach for x in others):
            return
        yield step
        value = step.rows


def _step(value: Inlined, width: int) -> _Step | None:
    axes = _row_axes(value.shape, width)
    if value.name == _SELECT and axes:
        mask, *branches = value.operands
        if mask.shape != value.shape or _varying_axes(mask) & {*axes}:
            return None
        ways = (branches, branches[::-1])
        return next((_Step(value, x, y) for x, y in ways if _varying_axes(y) <= {*axes}), None)
    if not (axes and value.name and (operands := value.operands) and _is_sized(operands[0].value)):
        return None
    rows = operands[0]
    if not (own := _row_axes(rows.shape, width)):
        return None
    if value.name == CAST or producers.changes_nothing(value.value.owner.operation):
        return _Step(value, rows)
    places = _places(value)
    is_whole = [rows.shape[x] for x in own] == [value.shape[x] for x in axes]
    return _Step(value, rows) if is_whole and [*map(places.get, own)] == axes else None


def _places(value: Inlined) -> dict[int, int]:
    """Returns where an operation puts each axis of its first operand, if it only moves elements."""
    if value.name == _BROADCAST:
        return dict(enumerate(integers(value.value, "broadcast_dimensions")))
    if value.name == _TRANSPOSE:
        return {x: place for place, x in enumerate(integers(value.value, "permutation"))}
    if value.name == _GATHER:
        numbers = value.value.owner.attributes["dimension_numbers"]
        numbers = stablehlo.GatherDimensionNumbers(numbers)
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = (x for x in range(len(value.operands[0].shape)) if x not in dropped)
        return dict(zip(kept, numbers.offset_dims, strict=True))
    return {x: x for x in range(len(value.shape))} if value.name in SLICES else {}


def _row_axes(shape: Sequence[int], width: int) -> list[int] | None:
    """Returns the long axes among the last ones that hold `width` elements, if any do."""
    first = next((x for x in range(len(shape)) if math.prod(shape[x:]) == width), None)
    return None if first is None else [x for x in range(first, len(shape)) if shape[x] > 1]


def _varying_axes(value: Inlined) -> set[int]:
    """Returns the axes along which a value's elements may differ."""
    if value.name in (_BROADCAST, _TRANSPOSE):
        return {*map(_places(value).__getitem__, _varying_axes(value.operands[0]))}
    if value.name in (CAST, producers.CONSTRAINT):
        return _varying_axes(value.operands[0])
    return set() if _constant_of(value) else {*producers.long_axes(value.value)}


def _constant_of(value: Inlined) -> str | None:
    """Spells the one number that fills a value, with its dtype, if that is a constant."""
    while value.name in (_BROADCAST, producers.CONSTRAINT):
        value = value.operands[0]
    if value.name != "stablehlo.constant":
        return None
    elements = value.value.owner.attributes["value"]
    is_splat = isinstance(elements, ir.DenseElementsAttr) and elements.is_splat
    return str(elements.get_splat_value()) if is_splat else None


def _is_sized(value: Any) -> bool:
    if not (isinstance(value.type, ir.RankedTensorType) and value.type.has_static_shape):
        return False
    is_real = isinstance(value.type.element_type, ir.FloatType | ir.IntegerType)
    return is_real and size_of(value) > 0


def _corner(value: Any, shape: Sequence[int]) -> Any:
    return stablehlo.slice(value, [0] * len(shape), shape, [1] * len(shape))


def _cast(value: Any, element: Any) -> Any:
    return stablehlo.convert(ir.RankedTensorType.get(shape_of(value), element), value)


def _of_numbers(shape: Sequence[int]) -> Any:
    return ir.RankedTensorType.get(shape, ir.IntegerType.get_signless(32))
