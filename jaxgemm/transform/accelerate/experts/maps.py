"""Has a forward `shard_map` hand its backward one only what that cannot compute for nothing."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate.algebra import calls, patterns
from jaxgemm.transform.accelerate.experts import residuals
from jaxgemm.transform.accelerate.graph import Graph

Placed = tuple[Array, jax.P]  # An outer array, and how it is cut into shards.


def save_less(graph: Graph) -> None:
    for step in [*filter(_can_open, graph.steps)]:
        if step not in graph.position:  # An earlier pair has replaced it.
            continue
        makers = dict.fromkeys(x.step for x in step.inputs if x.step and graph.sole_user(x))
        pairs = (_Pair(x, step, graph) for x in makers if x and _are_alike(x, step))
        if changes := next(filter(None, map(_across, pairs)), None):
            graph.replace(changes)


def _can_open(step: Step) -> bool:
    if step.name != "shard_map" or step.equation.effects or equations.is_annotated(step.equation):
        return False
    return all(type(x.aval) is jax.core.ShapedArray for x in (*step.inputs, *step.outputs))


def _are_alike(forward: Step, backward: Step) -> bool:
    """Says whether both steps are maps that leave no axis of one mesh to XLA."""
    if not _can_open(forward) or (how := _how(forward)) != _how(backward):
        return False
    mesh = how["mesh"]
    return all(size == 1 or x in how["axis_names"] for x, size in mesh.shape.items())


def _how(step: Step) -> dict[str, Any]:
    mesh, axes, checks = map(step.params.get, ("mesh", "newly_manual_axes", "check_vma"))
    return {"mesh": mesh, "axis_names": axes, "check_vma": checks}


class _Map:
    def __init__(self, step: Step) -> None:
        self.step, self.body = step, Graph(equations.callee_of(step.equation), False, ())
        operands = zip(step.inputs, step.params["in_specs"], strict=True)
        self.operands: dict[Array, Placed] = dict(zip(self.body.arguments, operands, strict=True))
        results = zip(step.outputs, step.params["out_specs"], strict=True)
        self.results: dict[Placed, Array] = dict(zip(results, self.body.results, strict=True))

    def again(
        self, body: Callable[..., Any], given: Sequence[Placed], specs: list[jax.P], outer: Graph
    ) -> list[Array]:
        """Returns the results of another such map."""
        in_specs = tuple(spec for _, spec in given)
        mapped = jax.shard_map(body, in_specs=in_specs, out_specs=specs, **_how(self.step))
        return outer.trace(mapped, [x for x, _ in given], self.step)

    def spec_for(self, value: Array) -> jax.P:
        """Returns a spec that carries each device's own value to the next map."""
        how = _how(self.step)
        varying = value.aval.manual_axis_type.varying if how["check_vma"] else how["axis_names"]
        return jax.P(tuple(x for x in how["mesh"].axis_names if x in varying) or None)


class _Pair:
    def __init__(self, forward: Step, backward: Step, outer: Graph) -> None:
        self.forward, self.backward, self.outer = _Map(forward), _Map(backward), outer
        made, operands = self.forward.results, self.backward.operands
        # Each of these arguments of the backward body gets an array of the forward one.
        self.handed = {x: made[y] for x, y in operands.items() if y in made}

    def _has_another_use(self, result: Array, spec: jax.P) -> bool:
        """Says whether anything reads a forward result, but the backward body shard by shard."""
        placed = self.backward.operands.values()
        is_cut_anew = any(x is result and own != spec for x, own in placed)
        has_users = any(x is not self.backward.step for x in self.outer.users[result])
        return is_cut_anew or has_users or result in self.outer.returned

    def repeating(
        self, repeated: Collection[Array], observe: Callable[..., Any] = lambda *_: None
    ) -> dict[Array, Array]:
        """Returns the changes by which the backward map computes these arrays for itself.

        `observe` sees the new backward body and its arguments, while the mesh's axes are bound.
        """
        forward, backward, outer = self.forward, self.backward, self.outer
        sources = residuals.sources([*self.handed.values()], repeated)
        saved = [x for x in sources if x not in forward.operands]
        others = {x: y for x, y in backward.operands.items() if x not in self.handed}
        used = [x for x in forward.results if self._has_another_use(*x)]

        def first(*xs: jax.Array) -> list[jax.Array]:
            wanted = [*map(forward.results.__getitem__, used), *saved]
            values = calls.computed(forward.body, forward.body.arguments, wanted, *xs)
            return [*values[: len(used)], *map(jnp.atleast_1d, values[len(used) :])]

        specs = [*(spec for _, spec in used), *map(forward.spec_for, saved)]
        made = forward.again(first, [*forward.operands.values()], specs, outer)
        outputs = [*zip(made, specs, strict=True)]
        placed = forward.operands | others | dict(zip(saved, outputs[len(used) :], strict=True))
        # Weights that both bodies read are one argument, so that their products can be matched.
        given = [*dict.fromkeys(placed[x] for x in (*sources, *others))]

        def second(*xs: jax.Array) -> list[jax.Array]:
            def read(arrays: Collection[Array]) -> list[jax.Array]:
                return [xs[given.index(placed[x])].reshape(x.aval.shape) for x in arrays]

            handed = calls.computed(forward.body, sources, [*self.handed.values()], *read(sources))
            body, arguments = backward.body, [*self.handed, *others]
            return calls.computed(body, arguments, body.results, *handed, *read(others))

        def observed(*xs: jax.Array) -> list[jax.Array]:
            observe(second, xs)
            return second(*xs)

        results = backward.again(observed, given, [x for _, x in backward.results], outer)
        old = [*(x for x, _ in used), *backward.step.outputs]
        return dict(zip(old, [*made[: len(used)], *results], strict=True))


def _is_plain(body: Graph) -> bool:
    """Says whether `spec_for` can describe each array of a body."""
    avals = [x.aval for step in body.steps for x in step.outputs]
    if not (
        all(type(x) is jax.core.ShapedArray for x in avals) and patterns.has_fixed_shapes(body)
    ):
        return False
    return not any(x.manual_axis_type.unreduced or x.manual_axis_type.reduced for x in avals)


def _across(pair: _Pair) -> dict[Array, Array]:
    forward, backward = pair.forward.body, pair.backward.body
    if not (residuals.ragged_dots(forward) and residuals.ragged_dots(backward)):
        return {}
    if not (_is_plain(forward) and _is_plain(backward)):
        return {}
    cheap, last = residuals.repeatable(forward)
    if cheap.isdisjoint(pair.handed.values()):
        return {}
    counts: list[int] = []

    def count(body: Callable[..., Any], xs: Sequence[jax.Array]) -> None:
        counts.append(residuals.count_products(Graph(jax.make_jaxpr(body)(*xs), False, ())))

    changes = pair.repeating(cheap | last, count)
    return changes if counts[0] <= len(residuals.ragged_dots(backward)) else pair.repeating(cheap)
