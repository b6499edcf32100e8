"""Finds the products that keep their precision at any size, by what the function does with them.

A derivative's products no longer show that. But when JAX differentiates a jaxpr, it gives each the
traceback of the product that it comes from, which is its `Origin`. Derivatives taken inside
the function have new tracebacks, and are found by their operands.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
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
from jaxgemm.transform.accelerate.narrowing import flows

_CHOICES = frozenset({"approx_top_k", "argmax", "argmin", "sort", "top_k"})
_SOFTMAX = "a softmax reads its result"
_PROBABILITIES = "it multiplies a softmax's result"
_CHOICE = "its result is ranked, as a router's is"
_HEAD = "it may give a model's logits, whose cotangent int8 cannot hold"
_OPTIMIZER = "it follows the backward pass, as an optimizer's products do"

Found = Iterable[tuple[Step, str]]


def find(jaxpr: Any, dtype: np.dtype) -> tuple[Origin, ...]:
    """Returns the origins of the sensitive products that are nested anywhere in a jaxpr."""
    graph = flows.graph_of(jaxpr)
    heads = _with_derivatives(_possible_heads(graph), graph) if dtype == INT8 else ()
    return _origins([*_sensitive(graph), *((x, _HEAD) for x in heads)])


def with_late_ones(narrowing: Narrowing, graph: Graph) -> Narrowing:
    """Adds the products beside a softmax in a `custom_vjp`'s rule, which `grad` traces later."""
    return narrowing._replace(sensitive=narrowing.sensitive + _origins(_beside_softmaxes(graph)))


def reason(dot: Dot, narrowing: Narrowing) -> str | None:
    """Returns why a dot is sensitive, if it comes from a product that is."""
    traceback = equations.traceback_of(dot.step.equation)
    return next((x.reason for x in narrowing.sensitive if x.traceback is traceback), None)


def _origins(found: Found) -> tuple[Origin, ...]:
    return tuple(Origin(equations.traceback_of(x.equation), why) for x, why in found)


def _sensitive(graph: Graph) -> Found:
    found = [*_beside_softmaxes(graph)]
    found += [(x, _CHOICE) for x in _making(flows.leading_to(_ranked, graph), graph)]
    found += [(x, _OPTIMIZER) for y in _after_the_backward_pass(graph) for x in flows.dots_in(y)]
    found += [x for step in graph.steps for y in flows.with_dots(step) for x in _sensitive(y)]
    return [*found, *_in_backward_shard_maps(found, graph)]


def _beside_softmaxes(graph: Graph) -> Found:
    yield from ((x, _SOFTMAX) for x in _making(flows.leading_to(_powers, graph), graph))
    users = flows.readers(_powers(graph), graph, kinds.is_lazy)
    yield from ((x, _PROBABILITIES) for x in _with_derivatives(users, graph))


def _ranked(graph: Graph) -> list[Array]:
    return [x.inputs[0] for x in graph.steps if x.name in _CHOICES]


def _powers(graph: Graph) -> list[Array]:
    """Returns the exponentials of softmaxes, which are summed, or else shifted by a logsumexp."""

    def keeps(step: Step) -> bool:
        return _moves(step) or step.name == "select_n"

    def is_summed(power: Array) -> bool:
        return any(x.name == "reduce_sum" for x in flows.readers([power], graph, keeps))

    def is_shifted(exponent: Array) -> bool:
        if exponent.step is None or exponent.step.name != "sub":
            return False
        shift = kinds.before_moves(exponent.sources[1])
        return shift.constant is None and flows.is_repeated(shift, exponent)

    steps = (x for x in graph.steps if x.name == "exp")
    return [x.outputs[0] for x in steps if is_summed(x.outputs[0]) or is_shifted(x.inputs[0])]


def _making(arrays: Iterable[Array], graph: Graph) -> Iterator[Step]:
    return (x for dot, own in flows.makers(arrays, graph) for x in _with_derivatives([dot], own))


def _in_backward_shard_maps(found: Found, graph: Graph) -> Found:
    """JAX differentiates a `shard_map` as it traces it, and gives the backward pass its own.

    No operand leads from one to the other, so a derivative is known by its sizes and its callers.
    """

    def key(dot: Step) -> Hashable:
        return _sizes(dot), equations.callers_of(dot.equation)

    maps = (x for x in graph.steps if x.name == "shard_map" and _is_backward(x))
    backward = [x for step in maps for x in flows.dots_in(step)]
    reasons = {key(x): why for x, why in found} if backward else {}
    return [(x, reasons[key(x)]) for x in backward if key(x) in reasons]


def _possible_heads(graph: Graph) -> Iterator[Step]:
    """Yields the last products of a model whose loss may be outside the function.

    In a cross-entropy's cotangent, many small probabilities balance one label. int8 rounds them to
    zero, and training then fails. Unlike the end of an MLP, a head widens or follows a norm.
    """
    computed: set[Array] = set()  # These depend on a product.
    for step in graph.steps:
        holds_dot = kinds.is_dot(step) or any(map(kinds.holds_dot, flows.callees(step)))
        if holds_dot or not computed.isdisjoint(step.inputs):
            computed.update(step.outputs)

    def before(array: Array) -> list[Array]:
        """A sum of two large arrays, such as a residual's, makes no logits."""
        large = [x for x in flows.sources(array) if x in computed]
        others = (kinds.before_moves(x) for x in array.sources if x not in large)
        is_alone = len(large) == 1 and all(flows.is_repeated(x, array) for x in others)
        return large if is_alone else []

    last = (x.step for x in postorder(graph.results, before) if x.step and kinds.is_dot(x.step))
    for step in (x for x in last if not _is_backward(x)):
        for features in computed.intersection(step.inputs):
            made = postorder([features], lambda x: x.sources if flows.is_passed_on(x) else ())
            is_normalised = any(x.step and x.step.name in ("rsqrt", "sqrt") for x in made)
            if is_normalised or flows.is_repeated(features, step.outputs[0]):
                yield step


def _with_derivatives(steps: Iterable[Step], graph: Graph) -> Iterator[Step]:
    """Yields the dots among some steps, and those of the backward pass that come from them."""
    for dot in filter(kinds.is_dot, steps):
        yield dot
        if not _is_backward(dot):
            later = filter(kinds.is_dot, flows.readers(dot.inputs, graph, _moves))
            yield from (x for x in later if _is_backward(x) and _sizes(x) == _sizes(dot))


def _sizes(dot: Step) -> Hashable:
    """Returns the sizes of a dot's arrays, in no order. Its derivatives have the same."""
    return frozenset(Counter(x.aval.size for x in (*dot.inputs, *dot.outputs)).items())


def _is_backward(step: Step) -> bool:
    return "transpose" in equations.transformations_of(step.equation)


def _moves(step: Step) -> bool:
    return kinds.only_moves(step) or step.name == "convert_element_type"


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
