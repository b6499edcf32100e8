"""Under `grad(accelerate(f))`, has the backward call dequantize for itself.

JAX would hand each dequantized weight from the forward call to the backward one. All of them would
then be in memory at once, and neither call could fold them.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jaxgemm.dtypes import WEIGHTS
from jaxgemm.jax_internals.reverse_mode import Jvp
from jaxgemm.jaxpr import tracing
from jaxgemm.transform.accelerate import linearizing
from jaxgemm.transform.accelerate.dequantization import chains
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.linearizing import Function, Linearized, Passes


def derivative(jaxpr: Any, is_moving: Sequence[bool], stage: Function) -> Jvp | None:
    """Returns a rule for a call that would save such weights. `stage` accelerates a function."""
    if not (
        linearizing.is_possible(jaxpr) and any(x.dtype.name in WEIGHTS for x in jaxpr.in_avals)
    ):
        return None
    linear = Linearized.of(jaxpr, is_moving)
    graph = Graph(linear.known, False, ())
    weights = chains.made_from({*graph.arguments}, graph)
    is_dropped = [i >= linear.results and x in weights for i, x in enumerate(graph.results)]
    if not any(is_dropped):
        return None
    forward, _ = tracing.prune(linear.known, [not x for x in is_dropped], keep=True)
    again, is_needed = tracing.prune(linear.known, is_dropped)

    def restore(*given: Any) -> list[Any]:
        count = sum(is_needed)
        computed, kept = iter(core.jaxpr_as_fun(again)(*given[:count])), iter(given[count:])
        return [next(computed if x else kept) for x in is_dropped[linear.results :]]

    return linear.rule(Passes(core.jaxpr_as_fun(forward), is_needed, restore), stage)
