"""The quantized copies of a graph's arrays. One step makes all those of an array, in one read."""

from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np

from jaxgemm.epilogue.forms import Form
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.primitive import quantizing
from jaxgemm.settings import Options
from jaxgemm.transform.accelerate import dots, kinds, storage
from jaxgemm.transform.accelerate.graph import Graph


class _Source(NamedTuple):
    array: Array
    shape: tuple[int, ...]  # It is quantized as matrices of this shape.
    is_for_later: bool  # Whether these copies are kept apart from those of the forward pass.


class Ticket(NamedTuple):
    """A copy that has been asked for."""

    source: _Source
    form: Form


class Copies:
    """Ask for every copy before taking the first."""

    def __init__(self, graph: Graph, dtype: np.dtype, options: Options) -> None:
        self.graph, self.dtype, self._options = graph, dtype, options
        self._users: dict[_Source, dict[Form, Step]] = defaultdict(dict)
        self._made: dict[_Source, list[Array]] = {}

    def ask(self, array: Array, shape: tuple[int, ...], form: Form, user: Step) -> Ticket:
        """A copy for the backward pass replaces the saved array, and so is made with the others.

        An argument stays in memory anyway. An early copy of it would only add to the peak.
        """
        array = _stored(array)
        is_backward = "transpose" in equations.transformations_of(user.equation)
        source = _Source(array, shape, is_backward and _is_given(array))
        self._users[source].setdefault(form, user)
        return Ticket(source, form)

    def take(self, ticket: Ticket) -> list[Array]:
        """Returns the values and the scales."""
        source, users = ticket.source, self._users[ticket.source]
        forms = sorted(users, key=lambda x: (x.transposed, None in x.block))

        def quantized(x: jax.Array) -> list[jax.Array]:
            return quantizing.bind(x.reshape(source.shape), self.dtype, forms, self._options)

        if source not in self._made:
            self._made[source] = self.graph.trace(quantized, [source.array], users[forms[0]])
        start = 2 * forms.index(ticket.form)
        return self._made[source][start : start + 2]


def _stored(array: Array) -> Array:
    """Returns the earliest array with the same values in the same order, on the same devices."""
    while step := array.step:
        is_alike = kinds.keeps_values(step) and step.name != "pvary"
        if not is_alike and dots.before_widening(array) is array:
            break
        if any(step.inputs[0].aval.sharding.spec.partitions) and not kinds.is_elementwise(step):
            break  # Another reshape of it might not suit its explicit sharding.
        array = step.inputs[0]
    return array


def _is_given(array: Array) -> bool:
    """Says whether an array is an argument or a constant, or a part of one."""
    while (step := storage.before_aliases(array).step) and step.name in kinds.SLICES:
        array = step.inputs[0]
    return step is None
