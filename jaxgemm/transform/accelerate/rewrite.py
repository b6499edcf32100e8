"""Runs a graph with kernels in the place of its dots."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend import core

from jaxgemm.epilogue.rounding import opaque
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.lowering import dry_run
from jaxgemm.select import margin
from jaxgemm.settings import Narrowing, Options
from jaxgemm.target import Target
from jaxgemm.transform.accelerate import (
    algebra,
    blocks,
    cross_entropy,
    experts,
    kinds,
    narrowing,
    notes,
    permutations,
    planning,
    routing,
    symmetry,
    unbatching,
)
from jaxgemm.transform.accelerate.blocks import SharedCall, Task
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.estimate import Cost
from jaxgemm.transform.accelerate.graph import Graph, Shapes, narrowing_of
from jaxgemm.transform.accelerate.holding import Held
from jaxgemm.transform.accelerate.kernel import Kernel
from jaxgemm.transform.accelerate.narrowing import delaying, ordering
from jaxgemm.transform.accelerate.planning import Choices

# It wraps an inner jaxpr, to be rewritten when it is lowered.
Mark = Callable[[Any, Options, Shapes], Any]


def run(
    graph: Graph, operands: Sequence[Any], options: Options, device: Target | str, mark: Mark
) -> list[Any]:
    """Returns the graph's results. `device` is the GPU, or the reason why there is none."""
    options = replace(options, narrowing=None)  # The graph has it, and no product needs it.
    keeps_form = graph.is_eager or options.batch_invariant
    permutations.rewrite(graph, keeps_form)
    # These rewrites pay only if kernels take the dense products.
    if not (isinstance(device, str) or keeps_form or margin.applies(device, options)):
        cross_entropy.rewrite(graph, device, options)
        experts.rewrite(graph)
        algebra.rewrite(graph, device)
    if not isinstance(device, str):
        unbatching.rewrite(graph, device, options)
    routes = routing.route(graph, device, options)
    plan = Choices()
    if not isinstance(device, str):
        dots = [x for x in routes.values() if not isinstance(x, str)]
        dots = symmetry.noted(dots, graph, device)
        if graph.narrowing:
            dots = narrowing.rewrite(dots, graph, graph.narrowing, device, options)
        plan = planning.plan(graph, dots, device, options)
    for dot in plan.declined:
        dot.uninstall()
    tasks = _schedule(graph, plan.kernels)
    if graph.narrowing and delaying.takes_barriers(graph):
        tasks = ordering.kept(tasks)
    held = set() if graph.is_eager else plan.held  # An eager call runs each step alone.
    # An eager call compiles nothing as a whole, and `explain` counts every call's dots.
    is_shared = not graph.is_eager and dry_run.records.get() is None
    items = blocks.gather(graph, tasks, held) if is_shared else tasks
    reasons = {step: x for step, x in routes.items() if isinstance(x, str)}
    reasons |= {dot.step: _reason(dot, x) for dot, x in plan.declined.items()}
    arguments = dict(zip(graph.arguments, operands, strict=True))
    runner = _Runner(reasons, held, options, graph.narrowing, mark)
    return runner.run(items, arguments, graph.results)


def _reason(dot: Dot, costs: Sequence[Cost]) -> str:
    return "; ".join(filter(None, (max(costs).reason, dot.remark)))


@dataclass
class _Runner:
    reasons: dict[Step, str]  # It says why each of these dots is left to XLA.
    held: Held
    options: Options
    narrowing: Narrowing | None
    mark: Mark
    functions: dict[SharedCall, Callable[..., Any]] = field(default_factory=dict)

    def run(
        self,
        tasks: Sequence[Task | SharedCall],
        values: dict[Array, Any],
        results: Sequence[Array],
        skipped: int = 0,
    ) -> list[Any]:
        """Runs the tasks. The first `skipped` scopes in their names belong to their caller."""
        needed = [*results, *(x for task in tasks for x in task.inputs)]
        values |= {x: x.constant for x in needed if x.constant is not None}
        uses = Counter(needed)
        hide = functools.cache(lambda x: opaque(values[x]))  # An array's users share that.
        for task in tasks:
            outputs = self._outputs(task, values, hide, skipped)
            values.update(zip(task.outputs, outputs, strict=True))
            for x in task.inputs:  # An eager call frees each array after its last use.
                uses[x] -= 1
                if not uses[x]:
                    del values[x]
        return [values[x] for x in results]

    def _outputs(
        self,
        task: Task | SharedCall,
        values: dict[Array, Any],
        hide: Callable[[Array], Any],
        skipped: int,
    ) -> Sequence[Any]:
        if isinstance(task, Step):
            notes.leave(task.equation, self.reasons.get(task))
        equation = (task.dots[0].step if isinstance(task, Kernel) else task).equation
        with equations.source_of(equation, skipped), equations.context_of(equation):
            if isinstance(task, Kernel):
                return task.run(values, self.options)
            xs = [hide(x) if (task, x) in self.held else values[x] for x in task.inputs]
            if isinstance(task, SharedCall):
                return self._function(task.first or task)(*xs)
            return self._bind(equation, xs)

    def _bind(self, equation: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        """Applies an equation as it is, except that its inner jaxprs are marked."""

        def marked(jaxpr: Any) -> Any:
            options = replace(self.options, narrowing=self.narrowing)
            is_needed = kinds.holds_dot(jaxpr)
            return self.mark(jaxpr, options, _scanned(equation)) if is_needed else jaxpr

        is_unmarked = equations.nests(equation) and not narrowing_of(equation)
        changes = equations.with_callees(equation, marked) if is_unmarked else {}
        return equations.bind(equation, inputs, **changes)

    def _function(self, block: SharedCall) -> Callable[..., Any]:
        """Returns a block as a function, which JAX traces and lowers once."""

        def function(*inputs: Any) -> list[Any]:
            values = dict(zip(block.inputs, inputs, strict=True))
            skipped = len(equations.scopes_of(block.equation))
            return self.run(block.tasks, values, block.outputs, skipped)

        if block not in self.functions:
            function.__name__ = block.equation.params["name"]
            self.functions[block] = jax.jit(function)
        return self.functions[block]


def _schedule(graph: Graph, kernels: Sequence[Kernel]) -> list[Task]:
    """Returns the needed tasks in the program's order, but with a kernel's inputs before it."""
    makers: dict[Array, Task] = {x: kernel for kernel in kernels for x in kernel.outputs}
    in_place_of: dict[Step, Task] = {dot.step: kernel for kernel in kernels for dot in kernel.dots}

    def makers_of(arrays: Sequence[Array]) -> list[Task]:
        return [makers.get(x, x.step) for x in arrays if x.step]

    def sources(task: Task) -> list[Task]:
        return makers_of(task.inputs)

    effectful: list[Task] = [step for step in graph.steps if step.equation.effects]
    live = set(postorder([*makers_of(graph.results), *effectful], sources))
    in_order = (in_place_of.get(step, step) for step in graph.steps)
    # The graph no longer lists a transpose that was folded into a dot which XLA then kept.
    return postorder([*(x for x in in_order if x in live), *makers_of(graph.results)], sources)


def _scanned(equation: core.JaxprEqn) -> Shapes:
    """Returns the shapes of control flow's counter or condition, and of a scan's slices."""
    name = equation.primitive.name
    if name != "scan":
        return ((),) if name in ("cond", "while") else ()
    shapes = (getattr(x.aval, "shape", ()) for x in equation.invars)
    return ((), *(shape[1:] for shape in shapes if shape[:1] == (equation.params["length"],)))
