"""Has the kernel that writes an array make its quantized copies, in place of a pass of their own.

The array itself is then not stored, unless something else needs it.
"""

from collections.abc import Callable
from dataclasses import replace

from jaxgemm.jaxpr.dataflow import Array
from jaxgemm.target import Target
from jaxgemm.transform.accelerate import estimate, kinds
from jaxgemm.transform.accelerate.kernel import Kernel, Quantizing
from jaxgemm.transform.accelerate.program import Program


def taken(
    kernel: Kernel,
    program: Program,
    card: Target,
    times: estimate.Times,
    is_possible: Callable[[Kernel], bool],
) -> Kernel:
    """Returns the kernel, with those steps that quantize its results which it gains by taking."""
    results = [] if kernel.in_place or kernel.stacked else kernel.written
    for member in results:
        for step in filter(kinds.quantizes, program.users(member)):
            quantized = [*kernel.quantized, Quantizing(step, member, (*step.outputs,))]
            fused = replace(kernel, quantized=quantized)
            if not _is_read_later(member, fused, program):
                fused = replace(fused, written=[x for x in kernel.written if x is not member])
            if is_possible(fused) and estimate.gain_by_quantizing(fused, kernel, card, times) > 0:
                kernel = fused
    return kernel


def _is_read_later(member: Array, kernel: Kernel, program: Program) -> bool:
    """Says whether anything after the kernel reads a member, or computes another from it."""
    ends = {x.step for x in kernel.reductions} | {x.step for x in kernel.quantized}
    computed = {x.array.step: x.array for x in kernel.steps}
    unwritten = [member]
    for array in unwritten:
        steps = [x for x in program.users(array) if x not in ends]
        if program.is_returned(array) or any(x not in computed for x in steps):
            return True
        unwritten += {computed[x] for x in steps}.difference(kernel.written, unwritten)
    return False
