"""Opens the body of a scan or a checkpoint as a graph, and calls it again with other arrays."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr import dataflow, tracing
from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.graph import Graph


def can_open(call: Step) -> bool:
    """Says whether a step is a scan or a checkpoint that only computes arrays from arrays."""
    if call.name not in ("remat2", "scan") or call.equation.effects:
        return False
    is_plain = all(type(x.aval) is jax.core.ShapedArray for x in (*call.inputs, *call.outputs))
    return is_plain and not equations.is_annotated(call.equation)


def computed(
    graph: Graph, inputs: Sequence[Array], results: Sequence[Array], *xs: Any
) -> list[Any]:
    """Computes some of a graph's arrays from the values of others, in the graph's order."""
    given = dict(zip(inputs, xs, strict=True))
    needed = postorder(results, lambda x: () if x in given else x.sources)
    needed = [x for x in needed if x not in given]
    values = {x: x.constant for x in needed if x.constant is not None} | given
    for step in sorted({x.step for x in needed if x.step}, key=graph.position.__getitem__):
        with equations.source_of(step.equation, 0):
            outputs = equations.bind(step.equation, [values[x] for x in step.inputs])
        values |= {x: y for x, y in zip(step.outputs, outputs, strict=True) if x not in given}
    return [values[x] for x in results]


class Call:
    """`operands` has the outer array for each of the body's arguments."""

    def __init__(self, step: Step, outer: Graph) -> None:
        self.step, self.outer = step, outer
        self.body = Graph(
            equations.callee_of(step.equation), False, (), outer.devices, outer.narrowing
        )
        self.operands = dict(zip(self.body.arguments, step.inputs, strict=True))

    def needed(self, given: Mapping[Array, Any], results: Sequence[Array]) -> list[Array]:
        """Returns the body's arrays that these results need, if those others are given."""
        return postorder(results, lambda x: () if x in given else x.sources)

    def _run(self, given: Mapping[Array, Any], results: Sequence[Array]) -> list[Any]:
        return computed(self.body, [*given], results, *given.values())


class Checkpoint(Call):
    def given(self, arrays: Mapping[Array, Array]) -> dict[Array, Array]:
        """Returns the changes that pass outer arrays for these arrays of the body."""
        operands, results = self.operands | {**arrays}, self.body.results
        used = [x for x in self.needed(operands, results) if x in operands]
        flags = self.step.params["prevent_cse"]  # It is one flag, or one for each operand.
        guarded = dict(zip(self.operands, flags, strict=True)) if type(flags) is tuple else {}

        def body(*xs: jax.Array) -> list[jax.Array]:
            return self._run(dict(zip(used, xs, strict=True)), results)

        def call(*xs: jax.Array) -> list[jax.Array]:
            closed, closure = tracing.trace(body, [*map(jax.typeof, xs)])
            flags = *(guarded.get(x, True) for x in used), *(False for _ in closure)
            changes = {"jaxpr": closed.jaxpr, "prevent_cse": flags}
            return equations.bind(self.step.equation, [*xs, *closure], **changes)

        outputs = self.outer.trace(call, [operands[x] for x in used], self.step)
        return dict(zip(self.step.outputs, outputs, strict=True))


class Scan(Call):
    """The body takes `constants`, `carried` arrays and `entries` of stacks."""

    def __init__(self, step: Step, outer: Graph) -> None:
        super().__init__(step, outer)
        constants, carried = equations.scan_counts(step.equation)
        arguments = self.body.arguments
        self.constants, self.carried = arguments[:constants], arguments[constants:][:carried]
        self.entries = arguments[constants + carried :]

    @property
    def stacks(self) -> dict[Array, Array]:
        """Each stacked result, with the body's array that it collects."""
        return dict([*zip(self.step.outputs, self.body.results, strict=True)][len(self.carried) :])

    def sharing(self, argument: Array, other: "Scan") -> Array:
        """Returns the body's argument that has the value of another scan's constant or entry."""
        own = self.constants if argument in other.constants else self.entries
        outer = other.operands[argument]
        if not (found := [x for x in own if self.operands[x] is outer]):
            found = [Array(argument.aval)]
            own += found
            self.operands[found[0]] = outer
        return found[0]

    def inline_constants(self) -> None:
        """Has the body make the arrays of one number, which JAX moves out of a loop."""
        changes = {}
        for x in self.constants:
            outer, users = self.operands[x], self.body.users[x]
            if users and kinds.is_constant(outer) and kinds.before_moves(outer).size == 1:
                make = partial(dataflow.evaluate, [outer], {})
                (changes[x],) = self.body.trace(make, [], users[0])
        if changes:
            self.body.replace(changes)

    def open_checkpoint(self) -> None:
        """Inlines the body's one checkpoint. The loop keeps XLA from undoing it anyway."""
        calls = [x for x in self.body.steps if x.name == "remat2"]
        if len(calls) == 1 and can_open(calls[0]):
            (step,), jaxpr = calls, equations.callee_of(calls[0].equation)
            outputs = self.body.trace(partial(jax.core.eval_jaxpr, jaxpr, ()), step.inputs, step)
            self.body.replace(dict(zip(step.outputs, outputs, strict=True)))

    def again(
        self, entries: Mapping[Array, Array], collected: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Returns the last carry of another such scan, and a stack for each collected array.

        That scan reads these arrays of the body from these stacks, in place of computing them.
        """
        count, operands = len(self.carried), self.operands | {**entries}
        results = [*self.body.results[:count], *collected]
        fixed = {*self.constants, *self.carried}
        read = [x for x in self.needed(operands, results) if x in operands and x not in fixed]
        groups = self.constants, self.carried, read
        params = {name: self.step.params[name] for name in ("length", "reverse", "unroll")}

        def scan(*xs: jax.Array) -> Any:
            constants, first, stacks = jax.tree.unflatten(jax.tree.structure(groups), xs)

            def body(carry: list[jax.Array], sliced: list[jax.Array]) -> Any:
                given = zip(itertools.chain(*groups), [*constants, *carry, *sliced], strict=True)
                values = self._run(dict(given), results)
                return values[:count], values[count:]

            return lax.scan(body, first, stacks, **params)

        outputs = self.outer.trace(scan, [operands[x] for y in groups for x in y], self.step)
        return outputs[:count], outputs[count:]
