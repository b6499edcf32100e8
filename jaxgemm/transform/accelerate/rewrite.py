"""Runs a jaxpr with kernels in the place of its dots."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jax.extend import core, source_info_util

from jaxgemm.epilogue.dataflow import Array, Step
from jaxgemm.epilogue.walk import postorder
from jaxgemm.settings import Options
from jaxgemm.target import Target
from jaxgemm.transform.accelerate import kinds, notes, planning, routing
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.kernel import Kernel

Mark = Callable[[Any, Options], Any]  # Has an inner jaxpr rewritten when its turn comes.
Task = Step | Kernel


def run(
    jaxpr: Any,
    operands: Sequence[Any],
    options: Options,
    device: Target | str,
    mark: Mark,
    is_eager: bool,
) -> list[Any]:
    """`device` is the GPU, or why there is none."""
    graph = Graph(jaxpr, is_eager)
    routes = routing.route(graph, device, options)
    dots = [x for x in routes.values() if not isinstance(x, str)]
    kernels = [] if isinstance(device, str) else planning.plan(graph, dots, device, options)
    tasks = _schedule(graph, kernels)

    values = dict(zip(graph.arguments, operands, strict=True))
    needed = [*graph.results, *(x for task in tasks for x in task.inputs)]
    values |= {x: x.constant for x in needed if x.constant is not None}
    uses = Counter(needed)
    for task in tasks:
        if isinstance(task, Kernel):
            notes.taken(task)
            with _context_of(task.dots[0].step.equation):
                values.update(zip(task.results, task.run(values, options), strict=True))
        else:
            if isinstance(reason := routes.get(task), str):
                notes.left(task, reason)
            outputs = _bind(task.equation, [values[x] for x in task.inputs], options, mark)
            values.update(zip(task.outputs, outputs, strict=True))
        for x in task.inputs:  # An eager call frees each array after its last use.
            uses[x] -= 1
            if not uses[x]:
                del values[x]
    return [values[x] for x in graph.results]


def _schedule(graph: Graph, kernels: Sequence[Kernel]) -> list[Task]:
    """What is still needed, in the program's order but for what a kernel needs sooner."""
    makers: dict[Array, Task] = {x: kernel for kernel in kernels for x in kernel.results}
    in_place_of: dict[Step, Task] = {dot.step: kernel for kernel in kernels for dot in kernel.dots}

    def makers_of(arrays: Sequence[Array]) -> list[Task]:
        return [makers.get(x, x.step) for x in arrays if x.step]

    def sources(task: Task) -> list[Task]:
        return makers_of(task.inputs)

    effectful: list[Task] = [step for step in graph.steps if step.equation.effects]
    live = set(postorder([*makers_of(graph.results), *effectful], sources))
    in_order = (in_place_of.get(step, step) for step in graph.steps)
    return postorder([task for task in in_order if task in live], sources)


def _bind(equation: core.JaxprEqn, inputs: list[Any], options: Options, mark: Mark) -> Any:
    def marked(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(marked, param))
        return mark(param, options) if hasattr(param, "eqns") and kinds.holds_dot(param) else param

    primitive, params = equation.primitive, equation.params
    if kinds.nests(equation):
        params = {name: marked(param) for name, param in params.items()}
    with _context_of(equation):
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


@contextmanager
def _context_of(equation: core.JaxprEqn) -> Iterator[None]:
    """Its mesh and its metadata, and its name and its source line for profiles and errors."""
    info = equation.source_info
    names = source_info_util.current_name_stack() + info.name_stack
    with source_info_util.user_context(info.traceback, name_stack=names), equation.ctx.manager:
        yield
