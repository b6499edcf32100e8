"""Under `grad(accelerate(f))`, hands the backward call only what it cannot compute for nothing."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxgemm.jax_internals.reverse_mode import Jvp
from jaxgemm.jaxpr.dataflow import Array
from jaxgemm.settings import Narrowing
from jaxgemm.transform.accelerate import linearizing
from jaxgemm.transform.accelerate.algebra import calls, patterns
from jaxgemm.transform.accelerate.experts import residuals
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.linearizing import Function, Linearized, Passes


class _WithRules(Graph):
    """A graph that can still be differentiated, since only `jit` is inlined."""

    def _can_inline(self, equation: core.JaxprEqn) -> bool:
        return equation.primitive.name == "jit" and super()._can_inline(equation)


def derivative(
    jaxpr: Any, is_moving: Sequence[bool], stage: Function, narrowing: Narrowing | None
) -> Jvp | None:
    """Returns a rule for a call with ragged or narrowed dots. `stage` accelerates a function."""
    if not linearizing.is_possible(jaxpr):
        return None
    if residuals.ragged_dots(Graph(jaxpr, False, (), narrowing=narrowing)):
        if linearizing.is_partitioned(jaxpr):  # Gathering again might be a collective.
            return None
    elif not narrowing:
        return None
    linear = Linearized.of(jaxpr, is_moving)
    graph = _WithRules(linear.known, False, (), narrowing=narrowing)
    if not patterns.has_fixed_shapes(graph):
        return None
    cheap, last = residuals.repeatable(graph)
    if cheap.isdisjoint(graph.results[linear.results :]):
        return None
    if last and _is_needless(last, cheap, graph, linear):
        cheap |= last
    return linear.rule(_passes(graph, linear.results, cheap), stage)


def _passes(graph: Graph, count: int, repeated: Collection[Array]) -> Passes:
    results, wanted = graph.results[:count], graph.results[count:]
    sources = residuals.sources(wanted, repeated)
    saved, is_needed = [x for x in sources if x.step], [x in sources for x in graph.arguments]
    operands = [x for x in graph.arguments if x in sources]
    forward = functools.partial(calls.computed, graph, graph.arguments, [*results, *saved])
    restore = functools.partial(calls.computed, graph, [*operands, *saved], wanted)
    return Passes(forward, is_needed, restore)


def _is_needless(last: set[Array], cheap: set[Array], graph: Graph, linear: Linearized) -> bool:
    """Says whether a backward pass that is left to compute these products would not have to."""
    types = [x.aval for x in graph.arguments]

    def backward(repeated: set[Array]) -> Graph:
        passes = _passes(graph, linear.results, repeated)
        made = jax.make_jaxpr(passes.forward)(*types).out_avals
        given = [*passes.needed(types), *made[linear.results :]]

        def pull(given: Sequence[Any], cotangents: Sequence[Any]) -> Any:
            apply = linear.with_residuals(passes.restore(*given))
            tangents = [types[i].to_tangent_aval() for i in linear.moving]
            return jax.linear_transpose(lambda *xs: _inexact(apply(*xs)), *tangents)(cotangents)

        cotangents = [x.to_ct_aval() for x in _inexact(made[: linear.results])]
        return Graph(jax.make_jaxpr(pull)(given, cotangents), False, ())

    try:
        plain, repeating = backward(cheap), backward(cheap | last)
    except (NotImplementedError, ValueError):  # A result that no one pulls back may have no rule.
        return False
    return residuals.count_products(repeating) <= len(residuals.ragged_dots(plain))


def _inexact(xs: Sequence[Any]) -> list[Any]:
    return [x for x in xs if jnp.issubdtype(x.dtype, jnp.inexact)]
