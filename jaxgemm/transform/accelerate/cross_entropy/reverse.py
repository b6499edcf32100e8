"""Rewrites a loss head under `grad(accelerate(loss))`, where each pass is a call of its own.

JAX would hand float32 exponentials from one call to the other, and neither would see a whole head.
So both passes are traced as one graph, which is rewritten and then cut in two. That graph has lost
its derivative rules, so any further derivative is the original function's.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

from jaxgemm.jax_internals import equations
from jaxgemm.jax_internals.reverse_mode import Jvp
from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.primitive.spec import Aval
from jaxgemm.settings import Options
from jaxgemm.target import Target
from jaxgemm.transform.accelerate import cross_entropy, linearizing
from jaxgemm.transform.accelerate.experts import residuals
from jaxgemm.transform.accelerate.graph import Graph

Function = Callable[..., Any]
Some = dict[int, Any]  # It has some of a call's operands or results, by their places.


def derivative(
    jaxpr: Any, is_moving: Sequence[bool], card: Target, options: Options, stage: Function
) -> Jvp | None:
    """Returns a rule for a call with a loss head. `stage` makes a function an accelerated call."""
    has_arrays = all(isinstance(x, Aval) for x in (*jaxpr.in_avals, *jaxpr.out_avals))
    if jaxpr.effects or not (has_arrays and _is_on_one_device(jaxpr)):
        return None
    if not any(cross_entropy.recognise(Graph(jaxpr, False, ()), card, options)):
        return None
    function, moving = core.jaxpr_as_fun(jaxpr), [i for i, x in enumerate(is_moving) if x]
    floats = [i for i, x in enumerate(jaxpr.out_avals) if _has_a_tangent(x)]

    def both_passes(operands: Sequence[Any], cotangents: Some) -> tuple[Any, Some]:
        def of_moving(given: Some) -> tuple[Some, Any]:
            results = function(*_with(operands, given))
            return {i: results[i] for i in cotangents}, results

        _, pull, results = jax.vjp(of_moving, {i: operands[i] for i in moving}, has_aux=True)
        return results, pull(cotangents)[0]

    types = {i: jaxpr.out_avals[i].to_ct_aval() for i in floats}
    graph = Graph(
        jax.make_jaxpr(both_passes)(jaxpr.in_avals, types), False, (), 1, options.narrowing
    )
    cotangents = dict(zip(floats, graph.arguments[len(is_moving) :], strict=True))
    # Which of several cotangents are zero would show too late, and zeros could make a NaN. Solvers
    # transpose the pullback of a vector, and the new backward pass is not written as a linear one.
    losses = [(i, x) for i, x in cotangents.items() if graph.users[x] or x in graph.returned]
    if [x.aval.size for _, x in losses] != [1] or not cross_entropy.rewrite(graph, card, options):
        return None
    ((place, cotangent),) = losses
    if (passes := _cut(graph, len(is_moving), len(jaxpr.out_avals), cotangent)) is None:
        return None

    def plain_gradients(*inputs: Any) -> list[Any]:
        return [*both_passes(inputs[:-1], {place: inputs[-1]})[1].values()]

    forward, backward = map(stage, passes)
    return _Rule(forward, backward, stage(function), stage(plain_gradients), moving, place).jvp


def _is_on_one_device(jaxpr: Any) -> bool:
    """Only lowering learns of `in_shardings`, so without a mesh any device may be meant."""
    is_partitioned = linearizing.is_partitioned(jaxpr)
    return jax.device_count() == 1 if is_partitioned is None else not is_partitioned


def _has_a_tangent(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jnp.inexact)


def _cut(graph: Graph, operands: int, results: int, cotangent: Array) -> Sequence[Function] | None:
    """Returns the steps before the cotangent's first use as a function, and the rest as another."""
    cut = min((graph.position[x] for x in graph.users[cotangent]), default=len(graph.steps))
    before, after = graph.steps[:cut], graph.steps[cut:]
    arguments, made = graph.arguments[:operands], {x for step in before for x in step.outputs}
    values, gradients = graph.results[:results], graph.results[results:]
    if any(x.step and x not in made for x in values):
        return None
    if graph.narrowing:
        repeated = residuals.repeatable(graph)[0] & made
        wanted = [x for step in after for x in step.inputs if x in repeated]
        again = {x.step for x in postorder(wanted, lambda x: repeated.intersection(x.sources))}
        after, made = [*(x for x in before if x in again), *after], made - repeated
    read = [*(x for step in after for x in step.inputs), *gradients]
    saved = [x for x in dict.fromkeys(read) if x in made]
    forward = functools.partial(_run, before, arguments, [values, saved])
    return forward, functools.partial(_run, after, [*saved, *arguments, cotangent], gradients)


def _run(steps: Sequence[Step], inputs: Sequence[Array], outputs: Any, *given: Any) -> Any:
    values = dict(zip(inputs, given, strict=True))

    def read(x: Array) -> Any:
        return values.get(x, x.constant)

    for step in steps:
        with equations.source_of(step.equation, 0):
            results = equations.bind(step.equation, [*map(read, step.inputs)])
        values.update(zip(step.outputs, results, strict=True))
    return jax.tree.map(lambda x: jnp.asarray(read(x)), outputs)


@dataclass(frozen=True)
class _Rule:
    forward: Function  # It returns the results, and what it saves.
    backward: Function  # It takes what was saved, the operands, and the loss's cotangent.
    plain_forward: Function
    plain_backward: Function
    moving: Sequence[int]
    place: int  # The result here is the loss.

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results, saved = self.forward(*lax.stop_gradient(primals))
        results = _with_derivative(self.plain_forward, primals, results)

        @jax.custom_vjp
        def link(moving: list[Any], loss: Any, kept: Any) -> Any:
            return loss

        def pull(kept: Any, cotangent: Any) -> tuple[list[Any], None, None]:
            saved, inputs = kept[0], [*kept[1], cotangent]
            gradients = self.backward(*saved, *lax.stop_gradient(inputs))
            return _with_derivative(self.plain_backward, inputs, gradients), None, None

        link.defvjp(lambda moving, loss, kept: (loss, kept), pull)
        xs, dots = ([x[i] for i in self.moving] for x in (primals, tangents))
        _, tangent = jax.jvp(
            lambda x: link(x, results[self.place], (saved, primals)), (xs,), (dots,)
        )
        zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
        return results, _with(zeros, {self.place: tangent})


def _with_derivative(function: Function, inputs: Sequence[Any], values: list[Any]) -> list[Any]:
    """Returns values that equal `function(*inputs)`, with its derivative."""

    @jax.custom_jvp
    def attach(inputs: list[Any], values: list[Any]) -> list[Any]:
        return values

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        dots = {i: x for i, x in enumerate(tangents[0]) if not isinstance(x, SymbolicZero)}
        moving = {i: primals[0][i] for i in dots}
        _, found = jax.jvp(lambda x: function(*_with(primals[0], x)), (moving,), (dots,))
        return attach(*primals), found

    attach.defjvp(rule, symbolic_zeros=True)
    return attach([*inputs], values)


def _with(values: Sequence[Any], changes: Some) -> list[Any]:
    return [changes.get(i, x) for i, x in enumerate(values)]
