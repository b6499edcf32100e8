"""Replaces the scatters of a mixture of experts with gathers by the inverse of its sort.

`facts` say what each step makes of a sort's permutation, and `proofs` follows them through a
function and its calls. `marking` replaces each gather and scatter that names every row equally
often with one linear `primitive`, which carries the proof through JAX's transformations. When the
function is lowered, `ordering` moves the arithmetic around those to the sorted rows, and `spelling`
writes them as the plain gathers of `regrouping`. The router's `choices` are sorted and counted
faster too.
"""

from jaxgemm.transform.accelerate.algebra import patterns
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.permutations import choices, ordering, rekeying
from jaxgemm.transform.accelerate.permutations.primitive import regroup_p
from jaxgemm.transform.accelerate.permutations.spelling import Spelling


def rewrite(graph: Graph, keeps_form: bool = False) -> None:
    """Replaces the marked steps. With `keeps_form`, the others stay as they are."""
    if not any(x.equation.primitive is regroup_p for x in graph.steps):
        return
    spelling = Spelling(graph)
    if not (keeps_form or graph.is_spread) and patterns.has_fixed_shapes(graph):
        choices.rewrite(graph)
        rekeying.use_first_keys(graph)
        ordering.rewrite(spelling)
    changes = {}
    for step in [x for x in graph.steps if x.equation.primitive is regroup_p]:
        rows, key = step.inputs
        changes[step.outputs[0]] = spelling.regroup(step, rows, key, **step.params)
    graph.replace(changes)
