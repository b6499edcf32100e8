"""Has a backward scan regroup by the very keys of its forward scan, whose steps it repeats.

JAX may hand it the inverse of the order that the forward body goes by. Two equal gathers would then
be two steps, and no rewrite could tell that they are one.
"""

import functools
from collections.abc import Callable, Mapping

from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.transform.accelerate import storage
from jaxgemm.transform.accelerate.algebra.calls import Scan
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.permutations import facts
from jaxgemm.transform.accelerate.permutations.facts import Fact
from jaxgemm.transform.accelerate.permutations.primitive import regroup_p
from jaxgemm.transform.accelerate.permutations.regrouping import Key

_OPPOSITES = {Key.ORDER: Key.INVERSE, Key.INVERSE: Key.ORDER}


def share_keys(
    forward: Scan,
    backward: Graph,
    handed: Mapping[Array, Array],
    argument_for: Callable[[Array], Array],
) -> None:
    """`handed` has the forward array behind each backward argument, and `argument_for` adds one."""
    keys = dict.fromkeys(x.inputs[1] for x in _regroupings(forward.body))
    given = {x: handed.get(storage.before_aliases(x.inputs[1])) for x in _regroupings(backward)}
    constants = {x: forward.operands[x] for x in forward.constants}
    known = _permutations([*keys, *filter(None, given.values())], constants)
    by_name = {known[x].permutation: x for x in keys if x in known}
    changes = {}
    for step, value in given.items():
        if value in known and (key := by_name.get(known[value].permutation)):
            grouping = step.params["grouping"]
            if grouping.key in _OPPOSITES and step.inputs[1].size == key.size:
                if known[key].is_inverse != known[value].is_inverse:
                    grouping = grouping._replace(key=_OPPOSITES[grouping.key])
                bind = functools.partial(regroup_p.bind, **step.params | {"grouping": grouping})
                inputs = [step.inputs[0], argument_for(key)]
                (changes[step.outputs[0]],) = backward.trace(bind, inputs, step)
    backward.replace(changes)


def _regroupings(graph: Graph) -> list[Step]:
    return [x for x in graph.steps if x.equation.primitive is regroup_p]


def _permutations(arrays: list[Array], outer: Mapping[Array, Array]) -> dict[Array, Fact]:
    """Returns the facts of those of these arrays that are proved to be permutations."""

    def sources(x: Array) -> list[Array]:
        if x in outer:
            return [outer[x]]
        has_a_rule = x.step and facts.has_a_rule(x.step.equation)
        return [y for y in x.sources if has_a_rule and facts.is_integer(y.aval)]

    known: dict[Array, Fact | None] = {}
    for x in postorder(arrays, sources):
        if x in outer:
            known[x] = known.get(outer[x])
        elif x.constant is not None:
            known[x] = facts.of_constant(x.constant, x.aval)
        elif (step := x.step) and x not in known and facts.has_a_rule(step.equation):
            found = facts.after(step.equation, [*map(known.get, step.inputs)], step)
            known.update(zip(step.outputs, found, strict=True))
    return {x: y for x in arrays if (y := known.get(x)) and y.is_a_permutation}
