"""Keeps XLA from quantizing a stack of weights long before its product.

That step depends only on an argument. XLA may thus put it first, for every layer and for both
passes, and all those copies would then be in memory at once.
"""

from jax import lax

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.graph import Graph

_BARRIER = "optimization_barrier"
_READ_THROUGH = frozenset({_BARRIER, "convert_element_type", "slice", "split", "transpose"})


def takes_barriers(graph: Graph) -> bool:
    """A loop's body gets no barrier, since XLA would then copy its layer out of the stack."""
    return not (graph.is_a_body or graph.is_eager or graph.is_spread)


def can_wait(weights: Array, graph: Graph) -> bool:
    while (step := weights.step) and _is_read_through(step):
        weights = step.inputs[0]
    return step is None and takes_barriers(graph)


def after(weights: Array, awaited: Array, graph: Graph, at: Step) -> Array:
    """Returns weights that `can_wait`, which are ready only once the other array is.

    The barrier is on the argument itself, or XLA would store any slice or cast of it.
    """
    if (step := weights.step) is None:
        return graph.trace(lambda *xs: lax.optimization_barrier(xs), [weights, awaited], at)[0]
    source = after(step.inputs[0], awaited, graph, at)
    if step.name == _BARRIER:  # It would have a cast stored, for products that now read no cast.
        return source
    results = graph.trace(lambda x: equations.bind(step.equation, [x]), [source], at)
    return results[step.outputs.index(weights)]


def _is_read_through(step: Step) -> bool:
    return len(step.inputs) == 1 and (step.name in _READ_THROUGH or kinds.is_alias(step))
