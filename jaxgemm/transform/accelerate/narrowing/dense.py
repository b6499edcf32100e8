"""Gives a dense dot quantized operands, both contiguous along K, as 8-bit tensor cores read them.

Every row of either operand has scales of its own, so an outlier costs the other rows nothing.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax

from jaxgemm.dtypes import INT8
from jaxgemm.epilogue.forms import Form
from jaxgemm.jax_internals.tracers import ShardingTypeError
from jaxgemm.jaxpr.dataflow import Array
from jaxgemm.primitive.spec import Contraction, Labels
from jaxgemm.problem import QUANTIZED_BLOCK
from jaxgemm.settings import Options
from jaxgemm.transform.accelerate import dots
from jaxgemm.transform.accelerate.dots import Dot, Scale
from jaxgemm.transform.accelerate.narrowing import rule
from jaxgemm.transform.accelerate.narrowing.copies import Copies, Ticket

Narrowed = Callable[[], Dot]  # It may be called once all copies have been asked for.


class _Matrices(NamedTuple):
    """An operand as a stack of matrices, whose last axis or last but one is K."""

    array: Array
    shape: tuple[int, ...]
    labels: Labels  # These are its axes but for the summed ones, in the copy's order.
    is_transposed: bool  # Whether K comes first.

    def form(self, block: int | None) -> Form:
        last = (block, 1) if self.is_transposed else (1, block)
        return Form((*[1] * (len(self.shape) - 2), *last), self.is_transposed)


def prepare(dot: Dot, copies: Copies, options: Options) -> Narrowed | str:
    """Asks for the copies that a dot needs, or says why it cannot have them."""
    sides = dot, dot.swapped()
    larger = max(sides, key=lambda x: x.lhs.size)
    summed = tuple(x for x in larger.contraction.lhs if x not in dot.contraction.out)
    try:
        operands = [_as_matrices(x, summed, copies) for x in sides]
    except ShardingTypeError:
        return "its axes cannot be merged as they are sharded"
    # A weight's gradient sums over tokens, which int8 has too little range to scale all alike.
    is_fine = copies.dtype == INT8 and all(x.is_transposed for x in operands)
    blocks = [QUANTIZED_BLOCK] * 2 if is_fine else rule.blocks(dot, options)
    pairs = zip(operands, blocks, strict=True)
    tickets = [copies.ask(x.array, x.shape, x.form(block), dot.step) for x, block in pairs]

    def narrowed() -> Dot:
        (lhs, left), (rhs, right) = (
            _labelled(*x, dot, copies) for x in zip(operands, tickets, blocks, strict=True)
        )
        lhs_labels, rhs_labels = ((*x.labels, summed[0]) for x in operands)
        contraction = Contraction(lhs_labels, rhs_labels, dot.contraction.out)
        folded = tuple(x for x in dot.folded if x != dots.CAST)
        return replace(
            dot, contraction=contraction, lhs=lhs, rhs=rhs, scales=(left, right), folded=folded
        )

    return narrowed


def _as_matrices(dot: Dot, summed: Labels, copies: Copies) -> _Matrices:
    """Returns lhs as matrices. XLA transposes it first if no reshape gives those."""
    own, other, _ = dot.contraction.arrays
    batch = tuple(x for x in own if x in other and x not in summed)
    free = tuple(x for x in own if x not in other)

    def long(labels: Labels) -> list[int]:
        return [x for x in labels if dot.size(x) > 1]

    def is_stored_as(*labels: int) -> bool:
        return long(labels) == long(own)

    array, order = dot.lhs, (*batch, *free, *summed)
    is_transposed = not is_stored_as(*order) and is_stored_as(*batch, *summed, *free)
    if not (is_transposed or is_stored_as(*order)):
        permutation = [*map(own.index, order)]
        (array,) = copies.graph.trace(lambda x: x.transpose(permutation), [array], dot.step)
    sides = dot.size(*free), dot.size(*summed)
    shape = (*map(dot.size, batch), *(sides[::-1] if is_transposed else sides))
    # Explicit shardings are checked as this is traced.
    copies.graph.trace(lambda x: [x.reshape(shape)], [array], dot.step)
    return _Matrices(array, shape, (*batch, *free), is_transposed)


def _labelled(
    operand: _Matrices, ticket: Ticket, block: int | None, dot: Dot, copies: Copies
) -> tuple[Array, Scale]:
    """Returns a copy's values and scales, with the axes that the product's result has."""
    outer = [*map(dot.size, operand.labels)]

    def unmerged(*arrays: jax.Array) -> list[jax.Array]:
        return [x.reshape(*outer, x.size // math.prod(outer)) for x in arrays]

    values, scale = copies.graph.trace(unmerged, copies.take(ticket), dot.step)
    return values, Scale(scale, (*[1] * len(outer), block or 1))
