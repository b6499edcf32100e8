"""Follows an array's elements through a graph, and into its loops, branches and `shard_map`s."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax.extend import core

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.graph import Graph

# These prefixes name the steps that move an array between devices, or finish its sums.
_SPREADING = ("all_gather", "psum", "pvary", "reduce_scatter", "reshard", "sharding_constraint")


def graph_of(jaxpr: Any) -> Graph:
    closed = jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())
    return Graph(closed, is_eager=False, scanned=())


def callees(step: Step) -> list[Any]:
    return equations.callees(step.equation) if equations.nests(step.equation) else []


def with_dots(step: Step) -> Iterator[Graph]:
    """Yields the graphs of a step's callees that hold a dot."""
    return map(graph_of, filter(kinds.holds_dot, callees(step)))


def dots_in(step: Step) -> Iterator[Step]:
    yield from filter(kinds.is_dot, [step])
    yield from (x for graph in with_dots(step) for inner in graph.steps for x in dots_in(inner))


def before(roots: Iterable[Array]) -> list[Array]:
    """Returns these arrays, and those that they are made from element by element."""
    return postorder([*roots], sources)


def leading_to(roots: Callable[[Graph], Iterable[Array]], graph: Graph) -> list[Array]:
    """Returns what `roots` picks in a graph, and the arrays that become its picks in callees."""
    found = [*roots(graph)]
    for step in graph.steps:
        for inner in map(graph_of, callees(step)):
            wanted = {*before(leading_to(roots, inner))}
            # A branch's index and the constants of a loop's condition come first.
            pairs = zip(step.inputs[::-1], inner.arguments[::-1], strict=False)
            found += [outer for outer, argument in pairs if argument in wanted]
    return found


def makers(roots: Iterable[Array], graph: Graph) -> Iterator[tuple[Step, Graph]]:
    """Yields the dots that make these arrays element by element, each with the graph it is in."""
    for array in before(roots):
        if (step := array.step) is None:
            continue
        if kinds.is_dot(step):
            yield step, graph
        for inner in (x for x in with_dots(step) if len(x.results) == len(step.outputs)):
            yield from makers([inner.results[step.outputs.index(array)]], inner)


def readers(roots: Iterable[Array], graph: Graph, passes: Callable[[Step], bool]) -> list[Step]:
    """Returns the users of these arrays, and of what steps that `passes` accepts make of them."""

    def results(array: Array) -> list[Array]:
        steps = (x for x in graph.users[array] if passes(x) or _spreads(x))
        return [x for step in steps for x in step.outputs if not is_repeated(array, x)]

    return [step for x in postorder([*roots], results) for step in graph.users[x]]


def sources(array: Array) -> list[Array]:
    """Returns the arrays that an array is made from element by element, and not by repeating."""
    return [x for x in array.sources if is_passed_on(array) and not is_repeated(x, array)]


def is_passed_on(array: Array) -> bool:
    return kinds.is_lazy(array.step) or _spreads(array.step)


def is_repeated(source: Array, result: Array) -> bool:
    if result.step and result.step.name.startswith(("all_gather", "concatenate", "pad")):
        return source.aval.shape == ()
    sizes = [getattr(x.aval, "size", 1) for x in (source, result)]
    return all(isinstance(x, int) for x in sizes) and sizes[0] < sizes[1]


def _spreads(step: Step | None) -> bool:
    return step is not None and step.name.startswith(_SPREADING)
