"""Lets a kernel also write another kernel's operand, if its epilogue reads all that this takes.

Under `checkpoint`, the kernel of an activation's derivative reads the very arrays from which XLA
would compute the activation again, in a pass of its own, for the gradient of the next weight.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.fusing import MOST_RESULTS
from jaxgemm.transform.accelerate.kernel import Kernel
from jaxgemm.transform.accelerate.program import Program
from jaxgemm.transform.accelerate.region import is_like
from jaxgemm.transform.accelerate.terms import Term

# The search ends after so many arrays.
_MOST_ARRAYS = 32


def added(
    kernels: Sequence[Kernel], program: Program, is_possible: Callable[[Kernel], bool]
) -> Iterator[Kernel]:
    """Yields the kernels, each with a byproduct if it has one.

    A kernel moves up to its byproduct's first user. No two may then wait for each other, so users
    have no byproducts themselves, and come after all that the kernel needs.
    """
    position = program.graph.position
    users = (x for x in kernels if not _has_room(x))
    starts = {dot.step: position[x.dots[0].step] for x in users for dot in x.dots}

    def options(kernel: Kernel) -> Iterator[Kernel]:
        ready = max(map(program.waits_for, kernel.inputs))
        for array in _computable(kernel, program):
            is_an_operand = all(starts.get(x, -1) > ready for x in _readers(array, program))
            if is_an_operand and array not in program.written and not program.is_returned(array):
                yield _writing(kernel, array, program)

    for kernel in kernels:
        chosen = next(filter(is_possible, options(kernel)), kernel) if _has_room(kernel) else kernel
        program.written.update(chosen.outputs)
        yield chosen


def _readers(array: Array, program: Program) -> Iterator[Step]:
    """Yields the steps that read an array, or its quantized copies, whose rows may be gathered."""
    for step in program.users(array):
        later = (y for x in step.outputs for y in program.users(x))
        if kinds.quantizes(step) or (step.name == "gather" and all(map(kinds.quantizes, later))):
            yield from (y for x in step.outputs for y in _readers(x, program))
        else:
            yield step


def _has_room(kernel: Kernel) -> bool:
    """Says whether a kernel reads large arrays, and could write one more."""
    is_full = kernel.in_place or len(kernel.written) >= MOST_RESULTS
    return not is_full and any(x.is_large for x in kernel.leaves)


def _computable(kernel: Kernel, program: Program) -> Iterator[Array]:
    """Yields the arrays that follow from the large ones that the epilogue reads, and no others."""
    known, found = {*kernel.leaves, *kernel.steps}, [x.array for x in kernel.leaves if x.is_large]
    for array in itertools.islice(found, _MOST_ARRAYS):
        for step in filter(program.is_fusable, program.users(array)):
            out = step.outputs[0]
            if out in found or not is_like(out, kernel.dots[0].out):
                continue
            if all(x in known or x.is_literal for x in program.inputs(Term.whole(out))):
                known.add(Term.whole(out))
                found.append(out)
                yield out


def _writing(kernel: Kernel, array: Array, program: Program) -> Kernel:
    known = {*kernel.leaves, *kernel.steps}
    terms = postorder([Term.whole(array)], lambda x: [] if x in known else _inputs(x, program))
    steps = [*kernel.steps, *(x for x in terms if x not in known)]
    return replace(kernel, written=[*kernel.written, array], steps=steps)


def _inputs(term: Term, program: Program) -> list[Term]:
    return [x for x in program.inputs(term) if not x.is_literal]
