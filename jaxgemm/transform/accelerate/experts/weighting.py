"""Moves a router's weights from the gathered rows of a cotangent to the products that read them.

With `Y = A @ W` and weights `s`, the backward pass multiplies `s * dOut[token]`, which XLA would
store, and sums `Y * dOut[token]` along its rows, for which it would save Y. Instead:

    G = dOut[token] @ W.T      dA = s * G      ds = sum(G * A)      dW = (s * A).T @ dOut[token]

Both products then read a plain gather, and the rest is the epilogue of G, which stays in float32.
Each result has no more roundings than it had. Float16 has too little range for `s * A`.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm.dtypes import F32, INT32
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array
from jaxgemm.primitive import groups
from jaxgemm.primitive.spec import GROUP, GROUP_SIZES, Operands
from jaxgemm.transform.accelerate import dots
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.experts import activations, finding, rows
from jaxgemm.transform.accelerate.experts.finding import RowSum, ragged_dot_of
from jaxgemm.transform.accelerate.experts.rows import Values, Weighted
from jaxgemm.transform.accelerate.graph import Graph

# Writing `s * A` costs more than it spares once A is over so many times as wide as the cotangent.
_WIDEST = 2


def rewrite(graph: Graph) -> None:
    if not any(map(ragged_dot_of, graph.steps)):
        return
    activations.repeat_summed(graph)
    operands = (x for step in graph.steps if ragged_dot_of(step) for x in step.inputs[:2])
    found = {x: rows.read(x) for x in operands if x.aval.ndim == 2}
    found = {x: y for x, y in found.items() if y.rows is not x and y.is_a_gather()}
    if not found:
        return
    sums: dict[Array, list[RowSum]] = defaultdict(list)
    for total in finding.row_sums(graph):
        sums[total.other.rows].append(total)
    changes: dict[Array, Array] = {}
    widened: dict[Array, Array] = {}
    for operand, weighted in found.items():
        if readers := _readers(operand, graph):
            crossing = _Crossing(weighted, readers, graph)
            changes |= crossing.changes(sums[weighted.rows])
            widened |= crossing.activations
    if changes:
        graph.replace(changes)
        activations.repeat_widened(widened, graph)


def _readers(operand: Array, graph: Graph) -> list[Dot]:
    """Returns the ragged dots that read an array, each with it as lhs, if those are its only uses.

    There are none if a sum over groups has another operand that is too costly to scale.
    """
    found = [x for x in map(ragged_dot_of, graph.users[operand]) if x and x.lhs is not x.rhs]
    is_private = operand not in graph.returned and len(found) == len(graph.users[operand])
    if not is_private or len({x.sizes for x in found}) != 1:
        return []
    found = [x if x.lhs is operand else x.swapped() for x in found]
    others = [x.rhs for x in found if GROUP in x.contraction.out]
    is_costly = sum(x.size for x in others) > _WIDEST * operand.size
    is_narrower = any(x.aval.dtype != dots.before_widening(operand).aval.dtype for x in others)
    has_own_weights = any(rows.read(x).is_a_gather() and rows.read(x).weights for x in others)
    return [] if is_costly or is_narrower or has_own_weights else found


class _Crossing:
    """Writes the steps that take the place of the dots that read a weighted operand."""

    def __init__(self, weighted: Weighted, readers: Sequence[Dot], graph: Graph) -> None:
        self.weighted, self.readers, self.graph = weighted, readers, graph
        self.at, self.operand = readers[0].step, readers[0].lhs
        self.sizes = self.at.inputs[2]
        self.activations: dict[Array, Array] = {}  # Each key is its value in float32.

    def changes(self, sums: Sequence[RowSum]) -> dict[Array, Array]:
        def gather(xs: Values) -> jax.Array:
            """Any cast that widens the rows stays next to the dots, which fold it."""
            narrow = self.weighted.gathered(dots.before_widening(self.operand).aval.dtype, xs)
            return narrow.astype(self.operand.aval.dtype)

        plain = self._traced(gather, *self.weighted.rows.sources, *self.weighted.inputs)
        if not self.weighted.is_scaled:
            return {self.operand: plain}
        changes = {}
        for dot in self.readers:
            if GROUP in dot.contraction.out:
                scaled = self._scaled(self._widened(dot.rhs), dot.rhs.aval.dtype)
                changes[dot.out] = self._product(dot, plain, scaled)
                continue
            wide = self._product(dot, plain, dot.rhs, preferred_element_type=F32)
            changes[dot.out] = self._scaled(wide, dot.out.aval.dtype)
            for total in (x for x in sums if self._stands_for(dot, x)):
                changes[total.step.outputs[0]] = self._row_sum(total, wide)
        return changes

    def _stands_for(self, dot: Dot, total: RowSum) -> bool:
        """Says whether a dot has all the rows that a sum needs, times the sum's own matrices."""
        masks = {*total.product.masks, *total.other.masks}
        is_alike = total.product.shape == self.weighted.shape and {*self.weighted.masks} <= masks
        return is_alike and finding.is_the_transpose(dot, total.dot)

    @functools.cached_property
    def _is_in_a_group(self) -> Array:
        """A column that is false in the rows past the last group. They are zeros at any weight."""
        count = self.weighted.shape[0]

        def column(xs: Values) -> jax.Array:
            sizes = Operands({GROUP_SIZES: xs[self.sizes].astype(INT32)})
            return groups.has_group(sizes, count)[:, None]

        return self._traced(column, self.sizes)

    def _scaled(self, wide: Array, dtype: np.dtype) -> Array:
        def scaled(xs: Values) -> jax.Array:
            weights = self.weighted.applied(xs[self._is_in_a_group].astype(F32), xs)
            return (xs[wide] * jnp.where(xs[self._is_in_a_group], weights, 0)).astype(dtype)

        return self._traced(scaled, wide, self._is_in_a_group, *self.weighted.inputs)

    def _row_sum(self, total: RowSum, wide: Array) -> Array:
        hidden, step = activations.repeated(total.dot.lhs, self.graph), total.step

        def row_sum(xs: Values) -> jax.Array:
            sums = (xs[wide] * xs[hidden].astype(F32)).sum(1, keepdims=True)
            sums = jnp.where(xs[self._is_in_a_group], sums, 0)
            sums = total.other.applied(total.product.applied(sums, xs), xs)
            sums = sums.reshape(*step.inputs[0].aval.shape[:-1], 1)
            return sums.sum(step.params["axes"]).astype(step.outputs[0].aval.dtype)

        weights = *total.product.inputs, *total.other.inputs
        return self._traced(row_sum, wide, hidden, self._is_in_a_group, *weights)

    def _widened(self, hidden: Array) -> Array:
        (wide,) = self.graph.trace(activations.widened, [hidden], self.at)
        self.activations[wide] = hidden
        return wide

    def _product(self, dot: Dot, lhs: Array, rhs: Array, **changes: object) -> Array:
        inputs = [{dot.lhs: lhs, dot.rhs: rhs}.get(x, x) for x in dot.step.inputs]
        step = dot.step
        return self.graph.trace(
            lambda *xs: equations.bind(step.equation, xs, **changes), inputs, step
        )[0]

    def _traced(self, function: Callable[[Values], jax.Array], *inputs: Array) -> Array:
        def by_place(*xs: jax.Array) -> jax.Array:
            return function(dict(zip(inputs, xs, strict=True)))

        return self.graph.trace(by_place, inputs, self.at)[0]
