"""Has a backward epilogue compute an activation again, from what it reads for the derivative.

The activation has uses in the forward pass too, so planning would save it and read it.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm.dtypes import F32
from jaxgemm.jaxpr.dataflow import Array
from jaxgemm.transform.accelerate import kinds, terms
from jaxgemm.transform.accelerate.experts import finding
from jaxgemm.transform.accelerate.graph import Graph


def repeated(activation: Array, graph: Graph) -> Array:
    """Returns an activation for one more user. An epilogue may compute what only it needs."""
    return graph.again(activation) if _is_computed(activation) else activation


def widened(activation: jax.Array) -> jax.Array:
    """Returns it in float32. The copy gives the result users of its own, in any dtype."""
    return jnp.copy(activation).astype(F32)


def repeat_widened(activations: Mapping[Array, Array], graph: Graph) -> None:
    """Repeats each activation that a dot reads, for the users of its key: a result of `widened`."""
    changes = {}
    for wide, x in activations.items():
        if wide.step and _is_computed(x) and any(map(kinds.is_dot, graph.users[x])):
            (changes[wide],) = graph.trace(widened, [graph.again(x)], wide.step)
    graph.replace(changes)


def repeat_summed(graph: Graph) -> None:
    """Repeats A in the gradient `sum(G * A)` of weights that the program applies to A itself."""
    changes = {}
    for total in [*finding.row_sums(graph)]:
        times, shared = total.times, total.other.array
        is_an_activation = _is_computed(shared) and not total.other.is_a_gather()
        if is_an_activation and not graph.sole_user(shared):
            inputs = [total.product.array, graph.again(shared)]
            (changes[times.outputs[0]],) = graph.trace(lax.mul, inputs, times)
    if changes:
        graph.replace(changes)


def _is_computed(array: Array) -> bool:
    return array.step is not None and terms.is_fusable(array.step)
