"""Has the steps that regroup by one sort take one array as their key.

A backward pass may have the inverse of the order that the forward one goes by. Two equal gathers
would then be two steps, and no rewrite could tell that they are one.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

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
    """Has a backward scan's body go by the keys of its forward scan.

    `handed` has the forward array behind each backward argument, and `argument_for` adds one.
    """
    keys = [x.inputs[1] for x in _regroupings(forward.body)]
    given = {x: handed.get(storage.before_aliases(x.inputs[1])) for x in _regroupings(backward)}
    constants = {x: forward.operands[x] for x in forward.constants}
    known = _permutations([*keys, *filter(None, given.values())], constants)
    _rekey(backward, given, keys, known, argument_for)


def use_first_keys(graph: Graph) -> None:
    """Has a graph's steps go by the first key of each sort. A custom rule may sort that again."""
    given = {x: x.inputs[1] for x in _regroupings(graph)}
    if len(keys := [*dict.fromkeys(given.values())]) > 1:
        _rekey(graph, given, keys, _permutations(keys, {}), lambda key: key)


def _rekey(
    graph: Graph,
    given: Mapping[Step, Array | None],
    keys: Sequence[Array],
    known: Mapping[Array, Fact],
    argument_for: Callable[[Array], Array],
) -> None:
    """Gives each step the first of these keys that comes of the same sort as its `given` one."""
    firsts = {known[x].permutation: x for x in reversed(keys) if x in known}
    changes = {}
    for step, value in given.items():
        if not (value and value in known and (key := firsts.get(known[value].permutation))):
            continue
        (rows, own), grouping = step.inputs, step.params["grouping"]
        is_alike = (own.size, own.aval.manual_axis_type) == (key.size, key.aval.manual_axis_type)
        if key is own or not is_alike or grouping.key not in _OPPOSITES:
            continue
        if known[key].is_inverse != known[value].is_inverse:
            grouping = grouping._replace(key=_OPPOSITES[grouping.key])
        bind = functools.partial(regroup_p.bind, **step.params | {"grouping": grouping})
        (changes[step.outputs[0]],) = graph.trace(bind, [rows, argument_for(key)], step)
    if changes:
        graph.replace(changes)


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
