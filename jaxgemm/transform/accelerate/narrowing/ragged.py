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
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm.epilogue.forms import Form
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.primitive.spec import GROUP, RAGGED, Contraction, Labels
from jaxgemm.problem import QUANTIZED_BLOCK
from jaxgemm.settings import Options
from jaxgemm.transform.accelerate import dots
from jaxgemm.transform.accelerate.dots import Dot, Scale
from jaxgemm.transform.accelerate.narrowing import delaying, padding, picking, rule
from jaxgemm.transform.accelerate.narrowing.copies import Copies, Ticket
from jaxgemm.transform.accelerate.narrowing.dense import Narrowed

_WITHIN = 3  # This labels the rows of a block. A ragged dot's own labels are lower.
_DOWN_BLOCKS = Form((QUANTIZED_BLOCK, 1), transposed=True)


class _Operand(NamedTuple):
    values: Array
    labels: Labels
    scale: Scale


class Ragged:
    """Narrows the ragged dots of a graph. Those that have the same operand share its copy."""

    def __init__(self, copies: Copies, options: Options) -> None:
        self._copies, self._graph, self._options = copies, copies.graph, options
        self._made: dict[tuple[object, ...], list[Array]] = {}

    def prepare(self, dot: Dot) -> Narrowed | str:
        """Asks for the copies that a dot needs, or says why it cannot have them."""
        if GROUP not in dot.contraction.out:
            return self._of_rows(dot)
        if self._graph.is_spread:
            return "its groups would have to be padded across devices"
        assert dot.sizes
        rows, sizes = self._once(dot.step, _padding, dot.sizes, count=dot.size(RAGGED))
        left, right = (self._down_blocks(x, rows) for x in (dot, dot.swapped()))
        return lambda: replace(_with_operands(dot, left(), right()), sizes=sizes)

    def _of_rows(self, dot: Dot) -> Narrowed:
        """Narrows a product of rows, which are lhs, with a stack."""
        row_form, stack_form = map(_along_k, (dot, dot.swapped()), rule.blocks(dot, self._options))
        picks = None if row_form.transposed else picking.find(dot.lhs, self._graph, dot.step)
        if picks and picks.source.size > dot.lhs.size:
            picks = None  # The pass reads only the rows that are picked.
        source = picks.source if picks else dot.lhs
        ticket = self._ask(source, row_form, dot.step)
        can_wait = delaying.can_wait(dot.rhs, self._graph)
        early = None if can_wait else self._ask(dot.rhs, stack_form, dot.step)

        def narrowed() -> Dot:
            rows = self._copies.take(ticket)
            stack = self._copies.take(early) if early else self._delayed(dot, stack_form, rows[1])
            if picks:
                rows = self._once(dot.step, _gathered, *rows, picks.indices, fill=picks.fill)
            lhs, rhs, _ = dot.contraction.arrays
            return _with_operands(
                dot, _labelled(rows, lhs, row_form), _labelled(stack, rhs, stack_form)
            )

        return narrowed

    def _delayed(self, dot: Dot, form: Form, awaited: Array) -> list[Array]:
        """Returns a copy of rhs. Its first product in each pass makes that, when it needs it."""
        key = dot.rhs, form, "transpose" in equations.transformations_of(dot.step.equation)
        if key not in self._made:
            stack = delaying.after(dot.rhs, awaited, self._graph, dot.step)
            self._made[key] = self._copies.take(self._ask(stack, form, dot.step))
        return self._made[key]

    def _down_blocks(self, dot: Dot, rows: Array) -> Callable[[], _Operand]:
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
        ticket = self._ask(padded, _DOWN_BLOCKS, at)
        labels = *(x for x in own if x != RAGGED), RAGGED, _WITHIN

        def operand() -> _Operand:
            values, scale = self._once(at, _in_blocks, *self._copies.take(ticket), *spoilt)
            return _Operand(values, labels, Scale(scale, (1, 1, QUANTIZED_BLOCK)))

        return operand

    def _ask(self, array: Array, form: Form, user: Step) -> Ticket:
        return self._copies.ask(array, array.aval.shape, form, user)

    def _once(
        self, at: Step, function: Callable[..., list[jax.Array]], *inputs: Array, **static: object
    ) -> list[Array]:
        """Adds a function's steps to the graph, unless it has them for these inputs."""
        key = function, *inputs, repr(static)
        if key not in self._made:
            self._made[key] = self._graph.trace(functools.partial(function, **static), inputs, at)
        return self._made[key]


def _along_k(dot: Dot, block: int | None) -> Form:
    """Returns the form of lhs, which is the rows or the stack, that has K as its last axis."""
    *stack, first, _ = dot.contraction.lhs
    is_transposed = first not in dot.contraction.out
    return Form((*[1] * len(stack), *((block, 1) if is_transposed else (1, block))), is_transposed)


def _labelled(copy: list[Array], labels: Labels, form: Form) -> _Operand:
    order = [*range(len(labels) - 2), *((-1, -2) if form.transposed else (-2, -1))]
    block = tuple(form.block[i] or 1 for i in order)
    return _Operand(copy[0], tuple(labels[i] for i in order), Scale(copy[1], block))


def _with_operands(dot: Dot, left: _Operand, right: _Operand) -> Dot:
    contraction = Contraction(left.labels, right.labels, dot.contraction.out)
    arrays = replace(dot, lhs=left.values, rhs=right.values, scales=(left.scale, right.scale))
    folded = tuple(x for x in dot.folded if x != dots.CAST)
    return replace(arrays, contraction=contraction, folded=folded)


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
    return [picking.taken(source, own, 0), is_filled.reshape(-1, QUANTIZED_BLOCK).any(axis=1)]


def _in_blocks(values: jax.Array, scale: jax.Array, *has_nan: jax.Array) -> list[jax.Array]:
    """Gives the blocks an axis of their own. Those with a row of NaN get that as their scale."""
    for flags in has_nan:
        scale = jnp.where(flags, np.nan, scale)
    return [values.reshape(*scale.shape, QUANTIZED_BLOCK), scale[..., None]]
