"""Gives a ragged dot quantized operands. No scale serves two groups.

Rows against a stack of weights are scaled as a dense dot's operands are. Gathered rows are
quantized before their gather, which the kernel then does on 8 bits.

The weights' gradient sums over each group's rows. Those run along K, where a scale serves a whole
block. So each group is padded with zeros to whole blocks, by a gather that the quantizing pass does
as it reads. Both operands then have a scale for each block.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm.epilogue.forms import BLOCK, Form
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.primitive.spec import GROUP, RAGGED, Contraction, Labels
from jaxgemm.settings import Options
from jaxgemm.transform.accelerate import dots
from jaxgemm.transform.accelerate.dots import Dot, Scale
from jaxgemm.transform.accelerate.narrowing import padding, picking
from jaxgemm.transform.accelerate.narrowing.copies import Copies
from jaxgemm.transform.accelerate.narrowing.dense import Narrowed

_WITHIN = 3  # This labels the rows of a block. A ragged dot's own labels are lower.
_DOWN_BLOCKS = Form((BLOCK, 1), transposed=True)

# It returns an operand's values, their labels and their scales, once all copies are asked for.
_Operand = Callable[[], tuple[Array, Labels, Scale]]


class Ragged:
    """Narrows the ragged dots of a graph. Those that have the same operand share its copy."""

    def __init__(self, copies: Copies, options: Options) -> None:
        self._copies, self._graph, self._options = copies, copies.graph, options
        self._made: dict[tuple[object, ...], list[Array]] = {}

    def prepare(self, dot: Dot) -> Narrowed | str:
        """Asks for the copies that a dot needs, or says why it cannot have them."""
        sides, sizes = (dot, dot.swapped()), dot.sizes
        assert sizes
        if GROUP not in dot.contraction.out:
            larger, is_fine = max(sides, key=lambda x: x.lhs.size), self._options.batch_invariant
            operands = [self._along_k(x, BLOCK if x is larger or is_fine else None) for x in sides]
        elif self._graph.is_spread:
            return "its groups would have to be padded across devices"
        else:
            count = dot.size(RAGGED)
            rows, sizes = self._once(dot.step, _padding, sizes, count=count)
            operands = [self._down_blocks(x, rows) for x in sides]

        def narrowed() -> Dot:
            (lhs, rhs), (left, right), scales = zip(*(x() for x in operands), strict=True)
            contraction = Contraction(left, right, dot.contraction.out)
            folded = tuple(x for x in dot.folded if x != dots.CAST)
            arrays = replace(dot, lhs=lhs, rhs=rhs, sizes=sizes, scales=scales)
            return replace(arrays, contraction=contraction, folded=folded)

        return narrowed

    def _along_k(self, dot: Dot, block: int | None) -> _Operand:
        """Describes lhs, which is the rows or the stack, with K as its last axis."""
        (*stack, first, second), array = dot.contraction.lhs, dot.lhs
        is_transposed = first not in dot.contraction.out
        labels = (*stack, second, first) if is_transposed else (*stack, first, second)
        ones = (1,) * (len(labels) - 1)
        form = Form((*ones[1:], block, 1) if is_transposed else (*ones, block), is_transposed)
        picks = None if stack or is_transposed else picking.find(array, self._graph, dot.step)
        if picks and picks.source.size > array.size:
            picks = None  # The pass reads only the rows that are picked.
        source = picks.source if picks else array
        ticket = self._copies.ask(source, source.aval.shape, form, dot.step)

        def operand() -> tuple[Array, Labels, Scale]:
            copy = self._copies.take(ticket)
            if picks:
                copy = self._once(dot.step, _gathered, *copy, picks.indices, fill=picks.fill)
            return copy[0], labels, Scale(copy[1], (*ones, block or 1))

        return operand

    def _down_blocks(self, dot: Dot, rows: Array) -> _Operand:
        """Describes lhs as columns of padded blocks."""
        own, array, at = dot.contraction.lhs, dot.lhs, dot.step
        if own[0] != RAGGED:
            (array,) = self._once(at, _transposed, array)
        picks, spoilt = picking.find(array, self._graph, at), list[Array]()
        if picks and (not picks.fill or np.isnan(picks.fill)):
            arrays, has_fill = (picks.source, picks.indices, rows), picks.fill is not None
            padded, is_filled = self._once(at, _picked_and_padded, *arrays, has_fill=has_fill)
            spoilt = [is_filled] if picks.fill else []
        else:
            (padded,) = self._once(at, _padded, array, rows)
        ticket = self._copies.ask(padded, padded.aval.shape, _DOWN_BLOCKS, at)
        labels = *(x for x in own if x != RAGGED), RAGGED, _WITHIN

        def operand() -> tuple[Array, Labels, Scale]:
            values, scale = self._once(at, _in_blocks, *self._copies.take(ticket), *spoilt)
            return values, labels, Scale(scale, (1, 1, BLOCK))

        return operand

    def _once(
        self, at: Step, function: Callable[..., list[jax.Array]], *inputs: Array, **static: object
    ) -> list[Array]:
        """Adds a function's steps to the graph, unless it has them for these inputs."""
        key = function, *inputs, repr(static)
        if key not in self._made:
            self._made[key] = self._graph.trace(functools.partial(function, **static), inputs, at)
        return self._made[key]


def _gathered(
    values: jax.Array, scale: jax.Array, indices: jax.Array, fill: float | None
) -> list[jax.Array]:
    """A row of fill becomes ones, with the fill as their scale."""
    one = None if fill is None else 1
    return [picking.taken(values, indices, one), picking.taken(scale, indices, fill)]


def _transposed(x: jax.Array) -> list[jax.Array]:
    return [x.T]


def _padding(sizes: jax.Array, count: int) -> list[jax.Array]:
    rows, blocks = padding.of(sizes, count)
    return [rows[:, None], blocks]


def _padded(x: jax.Array, rows: jax.Array) -> list[jax.Array]:
    return [picking.taken(x, rows, 0)]


def _picked_and_padded(
    source: jax.Array, indices: jax.Array, rows: jax.Array, has_fill: bool
) -> list[jax.Array]:
    """Returns one gather for both, with zeros for any fill, and says which blocks have a fill."""
    count = len(source)
    own = picking.taken(indices if has_fill else indices.clip(0, count - 1), rows, count)
    is_filled = (rows < len(indices)) & ~picking.is_inside(own, count)
    return [picking.taken(source, own, 0), is_filled.reshape(-1, BLOCK).any(axis=1)]


def _in_blocks(values: jax.Array, scale: jax.Array, *has_nan: jax.Array) -> list[jax.Array]:
    """Gives the blocks an axis of their own. Those with a row of NaN get that as their scale."""
    for flags in has_nan:
        scale = jnp.where(flags, np.nan, scale)
    return [values.reshape(*scale.shape, BLOCK), scale[..., None]]
