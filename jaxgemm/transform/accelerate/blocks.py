"""Puts the calls of a jitted block together again after planning, so that JAX lowers it once.

Planning sees every call inlined. It can then fuse across the ends of a block, and recompute in the
backward pass what the forward one would have returned. Calls that come out alike share a function.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import jax
from jax.extend import core

from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate import gathers, kinds, structure
from jaxgemm.transform.accelerate.graph import Graph, JitCall
from jaxgemm.transform.accelerate.holding import Held
from jaxgemm.transform.accelerate.kernel import Kernel

Task = Step | Kernel

# A call with fewer kernels is an operation rather than a block, and costs little to lower.
_FEWEST_KERNELS = 2


@dataclass(eq=False)
class SharedCall:
    """Consecutive tasks of one call, which run as a function."""

    equation: core.JaxprEqn  # This is the call.
    tasks: Sequence[Task]
    inputs: list[Array]
    outputs: list[Array]
    first: "SharedCall | None" = None  # This is an earlier equal, whose function it calls.


def gather(graph: Graph, tasks: Sequence[Task], held: Held) -> list[Task | SharedCall]:
    """Returns the tasks in order, with a shared call for each run of them that has an equal."""
    if graph.is_a_body:  # There, the barriers around a kernel depend on what makes its operands.
        return [*tasks]
    uses = Counter([*graph.results, *(x for task in tasks for x in task.inputs)])
    gathering = _gathering(graph)
    by_call = itertools.groupby(tasks, lambda x: _call_of(x, graph, gathering))
    runs = [(call, [*run]) for call, run in by_call]
    firsts: dict[Hashable, SharedCall] = {}
    shared: dict[Task, SharedCall] = {}  # A key is the first task of a run.
    for call, run in runs:
        if call and sum(isinstance(task, Kernel) for task in run) >= _FEWEST_KERNELS:
            block = _block_of(call, run, uses)
            first = firsts.setdefault(_key(block, held), block)
            if first is not block:
                block.first = first
                shared |= {first.tasks[0]: first, run[0]: block}
    return [x for _, run in runs for x in ([shared[run[0]]] if run[0] in shared else run)]


def _block_of(call: JitCall, tasks: Sequence[Task], uses: Counter[Array]) -> SharedCall:
    made = dict.fromkeys(x for task in tasks for x in task.outputs)
    read = Counter(x for task in tasks for x in task.inputs)
    inputs = [x for x in read if x not in made and x.constant is None]
    return SharedCall(call.equation, tasks, inputs, [x for x in made if uses[x] > read[x]])


def _key(block: SharedCall, held: Held) -> Hashable:
    tasks = block.tasks
    work = [x.key if isinstance(x, Kernel) else structure.key(x) for x in tasks]
    wiring = [(x.inputs, x.outputs, [(x, y) in held for y in x.inputs]) for x in tasks]
    return *work, structure.key(wiring, block.outputs)


def _gathering(graph: Graph) -> set[Step | None]:
    """Returns the ragged dots that gather, and the steps before them, which lowering must see."""
    readers = gathers.readers(graph)
    return {*readers, *(x.step for ways in readers.values() for way in ways for x in way[:-1])}


def _call_of(task: Task, graph: Graph, gathering: set[Step | None]) -> JitCall | None:
    """Returns the call in whose function the task may be lowered."""
    step = task if isinstance(task, Step) else task.dots[0].step
    call = graph.repeated_call(step)
    if call is None or step.equation.effects or step in gathering:
        return None
    if not all(isinstance(x.aval, jax.core.ShapedArray) for x in (*task.inputs, *task.outputs)):
        return None
    if isinstance(task, Kernel):  # Its lowering must see a donation, and any slice that it reads.
        slices = filter(None, map(_slice_behind, task.inputs))
        if task.in_place or any(graph.repeated_call(x) is not call for x in slices):
            return None
    return call


def _slice_behind(array: Array) -> Step | None:
    """Returns the slice that an array comes from, unless that takes whole matrices of a stack."""
    array = kinds.before_moves(array)
    if (step := array.step) is None or step.name not in kinds.SLICES:
        return None
    shape = step.inputs[0].aval.shape
    return None if len(shape) > 2 and shape[1:] == array.aval.shape[1:] else step
