"""Replaces the scatters of a mixture of experts with gathers by the inverse of its sort.

`facts` say what each step makes of a sort's permutation, and `proofs` follows them through a
function and its calls. `marking` replaces each gather and scatter that names every row equally
often with one linear `primitive`, which carries the proof through JAX's transformations. When the
function is lowered, `rewrite` spells those out as the plain gathers of `regrouping`.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.permutations.primitive import regroup_p
from jaxgemm.transform.accelerate.permutations.regrouping import regroup


def rewrite(graph: Graph) -> None:
    """Spells out the marked steps. They share their indices, so each inverse is computed once."""
    made: dict[Hashable, Array] = {}

    def apply(at: Step, function: Callable[..., Any], *arrays: Array, **params: Any) -> Array:
        if (key := (function, *arrays, *params.values())) not in made:
            (made[key],) = graph.trace(functools.partial(function, **params), arrays, at)
        return made[key]

    changes = {
        x.outputs[0]: regroup(
            *x.inputs, **x.params, is_spread=graph.is_spread, apply=functools.partial(apply, x)
        )
        for x in [*graph.steps]
        if x.equation.primitive is regroup_p
    }
    if changes:
        graph.replace(changes)
