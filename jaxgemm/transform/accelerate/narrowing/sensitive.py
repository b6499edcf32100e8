"""Finds the products that keep their precision at any size, by what the function does with them.

A derivative's products no longer show that. But when JAX differentiates a jaxpr, it gives each the
traceback of the product that it comes from, which is its `Origin`. Derivatives taken inside
the function have new tracebacks, and are found by their operands.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
from jax.extend import core

from jaxgemm.dtypes import INT8
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.settings import Narrowing, Origin
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.graph import Graph

_CHOICES = frozenset({"approx_top_k", "argmax", "argmin", "sort", "top_k"})
# These prefixes name the steps that move an array between devices, or finish its sums.
_SPREADING = ("all_gather", "psum", "pvary", "reduce_scatter", "reshard", "sharding_constraint")
_SOFTMAX = "a softmax reads its result"
_PROBABILITIES = "it multiplies a softmax's result"
_CHOICE = "its result is ranked, as a router's is"
_HEAD = "it may give a model's logits, whose cotangent int8 cannot hold"
_OPTIMIZER = "it follows the backward pass, as an optimizer's products do"

Found = Iterator[tuple[Step, str]]


def find(jaxpr: Any, dtype: np.dtype) -> tuple[Origin, ...]:
    """Returns the origins of the sensitive products that are nested anywhere in a jaxpr."""
    graph = _graph(jaxpr)
    heads = _with_derivatives(_possible_heads(graph), graph) if dtype == INT8 else ()
    found = [*_sensitive(graph), *((x, _HEAD) for x in heads)]
    return tuple(Origin(equations.traceback_of(x.equation), why) for x, why in found)


def reason(dot: Dot, narrowing: Narrowing) -> str | None:
    """Returns why a dot is sensitive, if it comes from a product that is."""
    traceback = equations.traceback_of(dot.step.equation)
    return next((x.reason for x in narrowing.sensitive if x.traceback is traceback), None)


def _sensitive(graph: Graph) -> Found:
    powers = [x.outputs[0] for x in graph.steps if x.name == "exp"]
    powers = [x for x in powers if _is_summed(x, graph)]
    ranked = [x.inputs[0] for x in graph.steps if x.name in _CHOICES]
    for roots, why in ((powers, _SOFTMAX), (ranked, _CHOICE)):
        makers = (x.step for x in postorder(roots, _sources) if x.step)
        yield from ((x, why) for x in _with_derivatives(makers, graph))
    users = (step for x in _after(powers, graph, kinds.is_lazy) for step in graph.users[x])
    yield from ((x, _PROBABILITIES) for x in _with_derivatives(users, graph))
    for step in _after_the_backward_pass(graph):
        yield from ((x, _OPTIMIZER) for x in _dots_in(step))
    nested = {k: [x for y in _callees(k) for x in _sensitive(_graph(y))] for k in graph.steps}
    yield from (x for found in nested.values() for x in found)
    yield from _across_shard_maps({k: v for k, v in nested.items() if k.name == "shard_map"})


def _across_shard_maps(maps: dict[Step, list[tuple[Step, str]]]) -> Found:
    """JAX differentiates a `shard_map` as it traces it, and gives the backward pass its own.

    No operand leads from one to the other, so a derivative is known by its sizes and its callers.
    """

    def key(dot: Step) -> Hashable:
        return _sizes(dot), equations.callers_of(dot.equation)

    forward = {key(x): why for step in maps if not _is_backward(step) for x, why in maps[step]}
    backward = (x for step in maps if _is_backward(step) for x in _dots_in(step))
    return ((x, forward[key(x)]) for x in backward if key(x) in forward)


def _possible_heads(graph: Graph) -> Iterator[Step]:
    """Yields the last products of a model whose loss may be outside the function.

    In a cross-entropy's cotangent, many small probabilities balance one label. int8 rounds them to
    zero, and training then fails. Unlike the end of an MLP, a head widens or follows a norm.
    """
    computed: set[Array] = set()  # These depend on a product.
    for step in graph.steps:
        if kinds.is_dot(step) or _callees(step) or not computed.isdisjoint(step.inputs):
            computed.update(step.outputs)

    def before(array: Array) -> list[Array]:
        """A sum of two large arrays, such as a residual's, makes no logits."""
        large = [x for x in _sources(array) if x in computed]
        others = (kinds.before_moves(x) for x in array.sources if x not in large)
        return large if len(large) == 1 and all(_is_repeated(x, array) for x in others) else []

    last = (x.step for x in postorder(graph.results, before) if x.step and kinds.is_dot(x.step))
    for step in (x for x in last if not _is_backward(x)):
        for features in computed.intersection(step.inputs):
            made = postorder([features], lambda x: x.sources if _is_passed_on(x) else ())
            is_normalised = any(x.step and x.step.name in ("rsqrt", "sqrt") for x in made)
            if is_normalised or _is_repeated(features, step.outputs[0]):
                yield step


def _with_derivatives(steps: Iterable[Step], graph: Graph) -> Iterator[Step]:
    """Yields the dots among some steps, and those of the backward pass that come from them."""
    for dot in filter(kinds.is_dot, steps):
        yield dot
        if not _is_backward(dot):
            users = (step for x in _after(dot.inputs, graph, _moves) for step in graph.users[x])
            later = (x for x in users if kinds.is_dot(x) and _is_backward(x))
            yield from (x for x in later if _sizes(x) == _sizes(dot))


def _sizes(dot: Step) -> Hashable:
    """Returns the sizes of a dot's arrays, in no order. Its derivatives have the same."""
    return frozenset(Counter(x.aval.size for x in (*dot.inputs, *dot.outputs)).items())


def _is_backward(step: Step) -> bool:
    return "transpose" in equations.transformations_of(step.equation)


def _moves(step: Step) -> bool:
    return kinds.only_moves(step) or step.name == "convert_element_type"


def _sources(array: Array) -> list[Array]:
    """Returns the arrays that an array is made from element by element, and not by repeating."""
    return [x for x in array.sources if _is_passed_on(array) and not _is_repeated(x, array)]


def _is_passed_on(array: Array) -> bool:
    return kinds.is_lazy(array.step) or _spreads(array.step)


def _after(roots: Iterable[Array], graph: Graph, passes: Callable[[Step], bool]) -> list[Array]:
    """Returns the arrays that the steps which `passes` accepts make of these, with no repeating."""

    def results(array: Array) -> list[Array]:
        steps = (x for x in graph.users[array] if passes(x) or _spreads(x))
        return [x for step in steps for x in step.outputs if not _is_repeated(array, x)]

    return postorder([*roots], results)


def _spreads(step: Step | None) -> bool:
    return step is not None and step.name.startswith(_SPREADING)


def _is_repeated(source: Array, result: Array) -> bool:
    if result.step and result.step.name.startswith(("all_gather", "concatenate", "pad")):
        return source.aval.shape == ()
    sizes = [getattr(x.aval, "size", 1) for x in (source, result)]
    return all(isinstance(x, int) for x in sizes) and sizes[0] < sizes[1]


def _is_summed(power: Array, graph: Graph) -> bool:
    """Says whether exponentials are summed as a softmax's are, perhaps after a cast or a mask."""

    def keeps(step: Step) -> bool:
        return _moves(step) or step.name == "select_n"

    users = (step for x in _after([power], graph, keeps) for step in graph.users[x])
    return any(step.name == "reduce_sum" for step in users)


def _after_the_backward_pass(graph: Graph) -> Iterator[Step]:
    """Yields the steps that depend on a gradient, and are no part of any derivative themselves."""
    later: set[Array] = set()
    for step in graph.steps:
        transformations = _transformations(step.equation)
        if "transpose" in transformations:
            later.update(step.outputs)
        elif not later.isdisjoint(step.inputs):
            later.update(step.outputs)
            yield from [] if "jvp" in transformations else [step]


def _transformations(equation: core.JaxprEqn) -> set[str]:
    """Returns those that made an equation, or any that it holds."""
    inner = (x for callee in equations.callees(equation) for x in callee.eqns)
    return equations.transformations_of(equation).union(*map(_transformations, inner))


def _dots_in(step: Step) -> Iterator[Step]:
    yield from filter(kinds.is_dot, [step])
    for callee in _callees(step):
        for inner in _graph(callee).steps:
            yield from _dots_in(inner)


def _callees(step: Step) -> list[Any]:
    callees = equations.callees(step.equation) if equations.nests(step.equation) else []
    return [*filter(kinds.holds_dot, callees)]


def _graph(jaxpr: Any) -> Graph:
    closed = jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, ())
    return Graph(closed, is_eager=False, scanned=())
