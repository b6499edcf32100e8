"""Has quantized copies freed before the next kernel writes more of them.

XLA puts off a product whose result nothing needs yet, such as a weight's gradient, and the copies
that it reads would stay in memory meanwhile.
"""

from collections.abc import Sequence
from dataclasses import replace

from jaxgemm.jaxpr.dataflow import Array
from jaxgemm.transform.accelerate.blocks import Task
from jaxgemm.transform.accelerate.graph import nbytes
from jaxgemm.transform.accelerate.kernel import Kernel


def kept(tasks: Sequence[Task]) -> list[Task]:
    """Returns the tasks, in which a kernel that writes copies awaits the readers before it."""
    copies: set[Array] = set()
    results: list[Array] = []
    ordered = [*tasks]
    for i, task in enumerate(tasks):
        if not isinstance(task, Kernel):
            if task.name == "reshape" and task.inputs[0] in copies:
                copies.update(task.outputs)
        elif task.quantized:
            copies.update(x for quantizing in task.quantized for x in quantizing.outputs)
            if task.dots[0].scales:
                ordered[i], results = replace(task, awaited=results), []
        elif sum(map(nbytes, copies.intersection(task.inputs))) > sum(map(nbytes, task.outputs)):
            results.append(task.outputs[0])
    return ordered
