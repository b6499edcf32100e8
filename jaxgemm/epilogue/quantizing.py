"""Finds the arrays that an epilogue quantizes, and says in what forms a kernel can write them."""

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from jaxgemm.dtypes import F32, HALVES
from jaxgemm.epilogue.forms import AxisQuantization, Copy, Form
from jaxgemm.epilogue.reduction import Axes, Shape
from jaxgemm.epilogue.views import View, long_sizes, only_rearranges
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.problem import QUANTIZED_BLOCK

_NARROW = ("float8_e4m3fn", "float8_e5m2", "int8")


@dataclass
class Source:
    """An array that has the product's elements, and the forms of one dtype that are made of it."""

    array: Array
    narrow: np.dtype
    product: Array
    forms: list[tuple[Step, int]] = field(default_factory=list)  # Each is a step's, by its number.

    @property
    def dtype(self) -> np.dtype:
        """The dtype in which a kernel holds the array."""
        return self.array.aval.dtype if self.array.aval.dtype in HALVES else F32

    @property
    def outputs(self) -> list[Array]:
        """The values and the scales of each form in turn."""
        return [x for step, i in self.forms for x in step.outputs[2 * i : 2 * i + 2]]

    @cached_property
    def how(self) -> AxisQuantization | str:
        """What a kernel makes of the array, or why none can."""
        if self.narrow.name not in _NARROW:
            return f"a kernel rounds only to {', '.join(_NARROW)}"
        copies = []
        for step, number in self.forms:
            found = _as_copy(step.inputs[0], step.params["forms"][number], self.product)
            if isinstance(found, str):
                return found
            copies.append(found)
        if len({x.run for x in copies}) < len(copies):
            return "it has two forms with the same blocks"
        return AxisQuantization(self.narrow, tuple(copies))


def has_a_source(step: Step, product: Array) -> bool:
    """Says whether what a step quantizes is an array of the product's shape, perhaps rearranged."""
    return long_sizes(_before_moves(step.inputs[0])) == long_sizes(product)


def sources(steps: Sequence[Step], needed: Collection[Array], product: Array) -> list[Source]:
    """Groups those forms of some steps that have a `needed` result."""
    found: dict[tuple[Array, np.dtype], Source] = {}
    for step in steps:
        key = _before_moves(step.inputs[0]), step.params["dtype"]
        numbers = dict.fromkeys(i // 2 for i, x in enumerate(step.outputs) if x in needed)
        found.setdefault(key, Source(*key, product)).forms += [(step, i) for i in numbers]
    return [*found.values()]


def _moves(array: Array) -> Iterator[Step]:
    """Yields the steps that only reshape or transpose what becomes this array, the last first."""
    while (step := array.step) and step.inputs and step.inputs[0].size == array.size:
        is_reshape = step.name == "reshape" and step.params["dimensions"] is None
        if not (is_reshape or only_rearranges(step)):
            return
        yield step
        array = step.inputs[0]


def _before_moves(array: Array) -> Array:
    return [array, *(x.inputs[0] for x in _moves(array))][-1]


def _as_copy(array: Array, form: Form, product: Array) -> Copy | str:
    """Restates a form of an array in terms of the product's axes, or says why that cannot be."""
    shape, sizes = array.aval.shape, product.aval.shape
    blocked = [axis for axis, size in enumerate(form.block) if size != 1 and shape[axis] > 1]
    if [form.block[axis] for axis in blocked] != [QUANTIZED_BLOCK]:
        blocks = f"1x{QUANTIZED_BLOCK} or {QUANTIZED_BLOCK}x1"
        return f"a kernel computes only scales for blocks of {blocks}"
    order: Axes | None = tuple(View.aligned(product).long_axes)
    for step in reversed([*_moves(array)]):
        if order and step.name == "transpose":
            order = _transposed(order, sizes, step.inputs[0].aval.shape, step.params["permutation"])
    run = order and _run(order, sizes, shape, *blocked)
    if order and form.transposed:
        *stack, rows, columns = range(len(shape))
        order = _transposed(order, sizes, shape, (*stack, columns, rows))
    if not (run and order):
        return "it splits an axis of the product, within a block or for a transpose"
    return Copy(run, order)


def _starts(order: Axes, sizes: Shape) -> list[int]:
    """Returns for each of these axes, and for their end, how many entries those before it have."""
    return [1, *itertools.accumulate((sizes[x] for x in order), operator.mul)]


def _transposed(order: Axes, sizes: Shape, shape: Shape, permutation: Axes) -> Axes | None:
    """Follows the product's axes through a transpose, unless `shape` splits one of them."""
    own, given = _starts(order, sizes), _starts(tuple(range(len(shape))), shape)
    if not {*given} <= {*own}:
        return None
    runs = [order[own.index(low) : own.index(high)] for low, high in itertools.pairwise(given)]
    return tuple(x for axis in permutation for x in runs[axis])


def _run(order: Axes, sizes: Shape, shape: Shape, axis: int) -> Axes | None:
    """Returns the product's axes whose blocks are those along an axis of `shape`, if any are."""
    own, low = _starts(order, sizes), math.prod(shape[:axis])
    high = low * shape[axis]
    if high not in own or (low not in own and shape[axis] % QUANTIZED_BLOCK):
        return None
    first = max(i for i, x in enumerate(own) if low % x == 0)
    return order[first : own.index(high)]
