"""Has kernels read and write the matrices around a solver as it stores them: column-major.

XLA's dots take either layout, so it gives the solver's to all elementwise steps that reach one. A
kernel that asked for row-major matrices there would have each of them stored twice.
"""

from dataclasses import replace

from jaxgemm.jaxpr.dataflow import Array
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.graph import Graph


def oriented(dot: Dot, matrices: set[Array]) -> Dot:
    """Returns the dot, told which of its arrays are among the column-major `matrices`."""
    flags = tuple(x in matrices for x in (dot.lhs, dot.rhs, dot.out))
    if dot.sizes or dot.narrow or dot.scales or not any(flags):
        return dot
    return replace(dot, column_major=flags, folded=(*dot.folded, "a solver's layout"))


def column_major(graph: Graph) -> set[Array]:
    """Returns the matrices that elementwise steps link to a solver. Arguments stay row-major."""
    if graph.is_eager:  # Each step runs alone, and stores its result row-major.
        return set()
    solvers = (x for x in graph.steps if x.name in kinds.SOLVERS)
    waiting = [x for step in solvers for x in (*step.inputs, *step.outputs) if x.aval.ndim > 1]
    found: set[Array] = set()
    while waiting:
        array = waiting.pop()
        if array.step and array not in found:
            found.add(array)
            steps = filter(kinds.is_elementwise, [array.step, *graph.users[array]])
            linked = (x for step in steps for x in (*step.inputs, *step.outputs))
            waiting += [x for x in linked if x.aval.shape == array.aval.shape]
    return found
