"""Chooses the kernels for the dots of a graph."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from jaxgemm.dtypes import F32, HALVES
from jaxgemm.epilogue.translation import Unfused
from jaxgemm.jaxpr.dataflow import postorder
from jaxgemm.primitive.spec import GROUP
from jaxgemm.settings import Options
from jaxgemm.target import Target
from jaxgemm.transform.accelerate import (
    byproducts,
    estimate,
    fusing,
    holding,
    kinds,
    products,
    solvers,
    stacking,
)
from jaxgemm.transform.accelerate.complex_dots import is_complex
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.estimate import Times
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.kernel import Kernel
from jaxgemm.transform.accelerate.narrowing import epilogues
from jaxgemm.transform.accelerate.program import Program
from jaxgemm.transform.accelerate.region import Region

# So many of the next dots of an operand are tried as a second product. A weight may have many.
_MOST_SIBLINGS = 4


@dataclass
class Choices:
    kernels: list[Kernel] = field(default_factory=list)
    declined: dict[Dot, list[estimate.Cost]] = field(default_factory=dict)  # XLA keeps these.
    held: holding.Held = field(default_factory=set)


def plan(graph: Graph, dots: Sequence[Dot], card: Target, options: Options) -> Choices:
    """Chooses a kernel for each dot, or pair of dots, that gains by one, in the program's order."""
    if options.batch_invariant:  # No choice may depend on sizes.
        return Choices([*map(Kernel.plain, dots)])

    program, found = Program(graph), Choices()
    times: Times = {}  # A model's layers have the same kernels.

    def objection(kernel: Kernel) -> list[estimate.Cost] | None:
        # The estimate is for the default kernels. A user who forces a family gets that.
        return None if options.family else estimate.objection(kernel, program, card, times)

    def is_possible(kernel: Kernel) -> bool:
        return not _refusal(kernel, program, card)

    def hold(kernel: Kernel, is_taken: bool) -> None:
        region = Region(program, [x.out for x in kernel.dots])
        found.held.update(holding.operands(region, is_on_a_kernel=is_taken))

    waiting = {dot.step: dot for dot in dots if not is_complex(dot)}
    offers: dict[Dot, Kernel] = {}  # These are the kernels of the declined dots.
    while waiting:
        dot = waiting.pop(next(iter(waiting)))
        users = (y for x in (dot.lhs, dot.rhs) for y in graph.users[x] if y in waiting)
        siblings = [waiting[step] for step in itertools.islice(users, _MOST_SIBLINGS)]
        gated = (_gated(pair, program, card) for other in siblings for pair in _pairs(dot, other))
        shared = next((x for x in gated if x and not objection(x)), None)
        kernel = shared or _single(dot, program, card)
        reducing = [] if shared else _reducing(kernel, program, card, times)
        kernel = next((x for x in reducing if not objection(x)), kernel)
        costs = None if shared or kernel.reductions else objection(kernel)
        if not (costs and products.is_float8_to_xla(dot, card)):  # cuBLAS must see its scales.
            hold(kernel, is_taken=not costs)
        program.written.update(kernel.outputs)  # XLA's dot would apply the same epilogue.
        if costs:
            found.declined[dot], offers[dot] = costs, kernel
            if dot.transpose and kinds.moves_the_last_axis(dot.transpose):
                program.transposed.update([dot.out, *kernel.outputs])
            continue
        for taken in kernel.dots:
            waiting.pop(taken.step, None)
        program.by_kernels.update(kernel.outputs)
        found.kernels.append(kernel)

    # Each estimate assumed that XLA keeps the other dots, and so could merge them with this one.
    on_kernels = {dot.step for kernel in found.kernels for dot in kernel.dots}
    for dot, kernel in offers.items():
        if costs := estimate.without_merges(found.declined.pop(dot), on_kernels):
            found.declined[dot] = costs
        else:
            hold(kernel, is_taken=True)
            found.kernels.append(kernel)
    kernels = byproducts.added(found.kernels, program, is_possible)
    kernels = (stacking.arranged(x, program) for x in kernels)
    kernels = (epilogues.taken(x, program, card, times, is_possible) for x in kernels)
    found.kernels = [_oriented(x, program) for x in kernels]
    found.kernels += map(Kernel.plain, filter(is_complex, dots))  # Routing has weighed these.
    return found


def _oriented(kernel: Kernel, program: Program) -> Kernel:
    """Returns the kernel in a solver's layout. Two products need one layout, and keep theirs."""
    dot, *others = kernel.dots
    oriented = solvers.oriented(dot, program.column_major)
    return kernel if others or oriented is dot else replace(kernel, dots=[oriented])


def _single(dot: Dot, program: Program, card: Target) -> Kernel:
    region = Region(program, [dot.out])
    if len(region.members) == 1:
        return Kernel.plain(dot)
    results = fusing.choose(region, dot)
    if results == region.products:
        return Kernel.plain(dot, "fusing would save no bytes")
    kernel = Kernel.fused([dot], region, results)
    reason = _refusal(kernel, program, card)
    return Kernel.plain(dot, reason) if reason else kernel


def _reducing(single: Kernel, program: Program, card: Target, times: Times) -> list[Kernel]:
    """Returns the kernels that gain by also reducing, the best first. None of them is in place."""
    if single.in_place:
        return []
    region, gains = Region(program, [single.dots[0].out]), {}
    for results, reductions, spared_bytes in fusing.choose_reducing(region, single.dots[0]):
        kernel = Kernel.fused(single.dots, region, results, reductions)
        if not _refusal(kernel, program, card):
            gains[kernel] = estimate.gain_by_reducing(kernel, single, spared_bytes, card, times)
    return sorted((x for x in gains if gains[x] > 0), key=gains.__getitem__, reverse=True)


def _pairs(one: Dot, other: Dot) -> Iterator[tuple[Dot, Dot]]:
    """Yields the forms in which one kernel can compute both dots, from one lhs, row-major."""
    for first, second in ((one, other), (one.swapped(), other.swapped())):
        shared = [(x.lhs, x.sizes, x.contraction, x.precision) for x in (first, second)]
        types = [(x.rhs.aval, x.out.aval) for x in (first, second)]
        dtypes = {first.lhs.aval.dtype, first.rhs.aval.dtype}
        last = [x for x in first.contraction.out if first.size(x) > 1][-1:]
        is_alike = shared[0] == shared[1] and types[0] == types[1]
        is_plain = len(dtypes) == 1 and dtypes <= {*HALVES, F32}
        if is_alike and is_plain and last and last == first.column_axes[-1:]:
            yield first, second


def _gated(pair: tuple[Dot, Dot], program: Program, card: Target) -> Kernel | None:
    """Returns one kernel for both dots, if they meet in an array that it should write."""
    first, second = pair
    if program.waits_for(second.rhs) >= program.graph.position[first.step]:
        return None
    region = Region(program, [first.out, second.out])
    results = fusing.choose(region, first)
    ancestors = (postorder([x], region.parents.__getitem__) for x in results)
    if not any(first.out in x and second.out in x for x in ancestors):
        return None
    kernel = Kernel.fused(pair, region, results)
    return None if _refusal(kernel, program, card) else kernel


def _refusal(kernel: Kernel, program: Program, card: Target) -> str | None:
    """Returns why a kernel cannot have its epilogue. If it can, it is given the translation."""
    dot = kernel.dots[0]
    if GROUP in dot.contraction.out and (kernel.leaves or len(kernel.dots) > 1):
        return "that of a sum over ragged groups can read no other array"
    if any(x.out in program.column_major for x in kernel.dots):
        return "it would write row-major what a solver keeps column-major"
    if any(x.aval.weak_type for x in kernel.outputs):
        return "an epilogue's results cannot be weakly typed"
    if dot.arithmetic(card, kernel.accumulator) != dot.arithmetic(card):
        return "its unrounded product would take another kernel"
    if kernel.key not in program.translations:  # A model's layers have the same epilogues.
        program.translations[kernel.key] = kernel.translate()
    if isinstance(found := program.translations[kernel.key], Unfused):
        return found.reason
    kernel.translation = found
    return None
