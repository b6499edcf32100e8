"""A jaxpr as one flat graph, much as XLA will see it: calls inlined, duplicates merged."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr import dataflow
from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.settings import Narrowing
from jaxgemm.transform.accelerate import kinds

Shapes = tuple[tuple[int, ...], ...]


@dataclass(eq=False)
class JitCall:
    """A call of a jitted function that has been inlined."""

    equation: core.JaxprEqn  # It has the scopes of all its callers.
    jaxpr: Any


class Graph:
    def __init__(
        self,
        jaxpr: Any,
        is_eager: bool,
        scanned: Shapes,
        devices: int = 1,
        narrowing: Narrowing | None = None,
    ) -> None:
        """In an eager call, a jit that holds a dot stays a step, and so runs compiled.

        Nor are duplicates merged, because an inner jit may be donated one of them. `scanned` is
        empty unless the jaxpr is the body of a loop or a branch. It then has the shapes of the
        counter or the condition, and of the arguments that a scan slices from stacks. XLA may
        shard the arrays over so many `devices`. An inner `accelerate` with a `narrowing` of its own
        stays a step.
        """
        self.narrowing = narrowing
        self.is_eager, self.devices, self.is_spread = is_eager, devices, devices > 1
        self._known: dict[Hashable, Any] = {}
        self._calls: tuple[JitCall, ...] = ()  # These are being inlined, the outermost first.
        self._calls_around: dict[Step, tuple[JitCall, ...]] = {}
        self._call_counts: Counter[Any] = Counter()  # A key is the jaxpr that is called.
        self.steps: list[Step] = []
        self.repeats: set[Array] = set()  # `again` has made these.
        self.arguments = [Array(aval) for aval in jaxpr.in_avals]
        self.is_a_body = bool(scanned)
        self.scanned = {x for x in self.arguments if getattr(x.aval, "shape", None) in scanned}
        self.results = self._inline(jaxpr, self.arguments, None)
        self.prune()

    def prune(self) -> None:
        """Drops the steps that nothing needs, and finds the users of each array anew."""
        roots = [x.step for x in self.results if x.step]
        roots += [step for step in self.steps if step.equation.effects]
        live = set(postorder(roots, lambda step: [x.step for x in step.inputs if x.step]))
        self.steps = [step for step in self.steps if step in live]
        self.position = {step: i for i, step in enumerate(self.steps)}
        self.returned = set(self.results)
        self.users: dict[Array, list[Step]] = defaultdict(list)
        for step in self.steps:
            for x in dict.fromkeys(step.inputs):
                self.users[x].append(step)

    def trace(self, function: Callable[..., Any], inputs: Sequence[Array], at: Step) -> list[Array]:
        """Returns the results of a JAX function, whose steps count as written where `at` was.

        They become part of the graph once `replace` gives them a user.
        """
        with equations.context_of(at.equation), equations.line_of(at.equation):
            jaxpr = jax.make_jaxpr(lambda *xs: function(*xs))(*(x.aval for x in inputs))
        self._calls = self._calls_around[at]
        return self._inline(jaxpr, inputs, at.equation)

    def again(self, array: Array) -> Array:
        """Returns the result of an elementwise step, computed once more for a later epilogue.

        That epilogue does not read the first result, and no earlier one computes the second.
        """
        assert array.step
        step = Step(array.step.equation, [*array.step.inputs])
        step.outputs = [Array(array.aval, step)]
        self._calls_around[step] = self._calls_around[array.step]
        self.repeats.update(step.outputs)
        return step.outputs[0]

    def replace(self, arrays: Mapping[Array, Array], deferred: Collection[Step] = ()) -> None:
        """Gives the users of each key its value instead, which must not be computed from the key.

        A new step takes the place of the one that it replaces. The `deferred` steps move to just
        before their first user. This walks the whole graph, so gather the changes for one call.
        """

        def latest(x: Array) -> Array:
            while x in arrays:
                x = arrays[x]
            return x

        for step in self.steps:
            step.inputs = [*map(latest, step.inputs)]
        self.results = [*map(latest, self.results)]
        order: list[Step] = []
        for step in (x for x in self.position if x not in deferred):
            order += [step, *(y for x in step.outputs if x in arrays and (y := latest(x).step))]
        order += [x.step for x in self.results if x.step]
        # A new step may draw its sources forward, but no effect past another.
        effects = [x for x in self.position if x.equation.effects]
        before = {y: [x] for x, y in itertools.pairwise(effects)}
        self.steps = postorder(
            order, lambda step: [*before.get(step, ()), *(x.step for x in step.inputs if x.step)]
        )
        self.prune()
        self._known = {k: x for k, x in self._known.items() if isinstance(x, Array)}
        self._known |= {key: step for step in self.steps if (key := self._key(step))}

    def sole_user(self, array: Array) -> Step | None:
        users = self.users[array]
        return users[0] if len(users) == 1 and array not in self.returned else None

    def repeated_call(self, step: Step) -> JitCall | None:
        """Returns the outermost call around the step whose function is called more than once."""
        calls = self._calls_around.get(step, ())
        return next((x for x in calls if self._call_counts[x.jaxpr] > 1), None)

    def _inline(
        self, jaxpr: Any, arguments: Sequence[Array], caller: core.JaxprEqn | None
    ) -> list[Array]:
        def outputs_of(equation: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
            named = equations.inside(caller, equation)
            if self._can_inline(equation):
                return self._inline_call(named, inputs)
            if expanded := equations.expansion(equation):  # JAX leaves these in a linear solve.
                return self._inline(expanded, inputs, named)
            return self._add(Step(named, inputs))

        return dataflow.build(jaxpr, arguments, outputs_of, self._literal)

    def _inline_call(self, equation: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
        outer, callee = self._calls, equations.callee_of(equation)
        if equation.primitive.name == "jit":
            self._calls = (*outer, JitCall(equation, callee))
            self._call_counts[callee] += 1
        outputs = self._inline(callee, inputs, equation)
        self._calls = outer
        return outputs

    def _can_inline(self, equation: core.JaxprEqn) -> bool:
        is_compiled = self.is_eager and equation.primitive.name == "jit"
        if is_compiled and kinds.holds_dot(equations.callee_of(equation)):
            return False
        return narrowing_of(equation) in (None, self.narrowing) and equations.can_inline(equation)

    def _literal(self, atom: Any) -> Array:
        key = (atom.aval, np.asarray(atom.val).tobytes()) if atom.aval.ndim == 0 else id(atom.val)
        return self._known.setdefault(key, Array(atom.aval, constant=atom.val))

    def _add(self, step: Step) -> list[Array]:
        """Adds a step, unless it repeats an earlier one.

        XLA would merge equal dots, but not the different kernels that they might become.
        """
        if (key := self._key(step)) and (earlier := self._known.setdefault(key, step)) is not step:
            return earlier.outputs
        step.outputs = [Array(x.aval, step) for x in step.equation.outvars]
        self.steps.append(step)
        self._calls_around[step] = self._calls
        return step.outputs

    def _key(self, step: Step) -> Hashable:
        """Returns what a step shares with its duplicates, or None if those are not merged."""
        is_pure = kinds.is_dot(step) or kinds.is_elementwise(step) or kinds.only_moves(step)
        is_pure = is_pure or kinds.is_reduction(step) or step.name == "concatenate"
        is_pure = is_pure and self.repeats.isdisjoint(step.outputs)
        if not is_pure or self.is_eager or equations.is_annotated(step.equation):
            return None
        return step.name, *step.params.items(), *step.inputs


def narrowing_of(equation: core.JaxprEqn) -> Narrowing | None:
    is_ours = equation.primitive.name == equations.ACCELERATE
    return equation.params["options"].narrowing if is_ours else None


def nbytes(array: Array) -> int:
    return array.size * array.aval.dtype.itemsize
