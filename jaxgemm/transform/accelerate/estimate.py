"""Decides whether a kernel is worth taking, by summing what it costs and saves against XLA.

Each term is a difference in microseconds, with the reason that `explain` gives if it is the
largest. Where XLA may or may not fuse or merge something, a term assumes that it does.
"""

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.primitive.spec import Labels
from jaxgemm.target import Target
from jaxgemm.transform.accelerate import kinds, memory, merging, products, prologue, storage
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.graph import nbytes
from jaxgemm.transform.accelerate.kernel import Kernel
from jaxgemm.transform.accelerate.products import LAUNCH_US, Ours, Xla, memory_us
from jaxgemm.transform.accelerate.program import Program

# The estimate cannot tell so small a difference from none.
_TIE_US, _TIE_SHARE = 0.5, 0.01
# Against a single query, XLA reads a cache where it lies, in so many times the usual time.
_SLOWDOWN_OF_A_STRIDED_SUM = 1.5
# Outside a CUDA graph, the host takes so much longer to launch a custom call than XLA's kernel.
_HOST_US = 5


Times = dict[Hashable, Ours | None]  # It caches kernels' times by key.


class Cost(NamedTuple):
    us: float  # It is negative for a saving.
    reason: str = ""
    partners: frozenset[Step] = frozenset()  # It assumes that XLA keeps one of these dots.


def objection(kernel: Kernel, program: Program, card: Target, times: Times) -> list[Cost] | None:
    """Returns a kernel's costs if XLA would be faster, or would need far less memory."""
    first = kernel.dots[0]
    if first.sizes:  # XLA multiplies all rows by every group's matrix.
        return None
    if first.scales:  # Its values must not depend on an estimate.
        return None
    if (ours := _time(kernel, card, times)) is None:
        return [Cost(math.inf, "no kernel covers its shape")]
    xla = products.on_xla(first, ours.problem, card)
    tie = Cost(-max(_TIE_US, _TIE_SHARE * xla.math_us))
    comparison = _Comparison(first, ours, xla, kernel, program, card)
    if reason := memory.objection(comparison.extra_bytes(), program.graph):
        return [Cost(math.inf, reason)]
    costs = [*comparison.costs(), tie]
    return costs if sum(x.us for x in costs) > 0 else None


def without_merges(costs: list[Cost], taken: set[Step]) -> list[Cost] | None:
    """Returns what is left of an objection once kernels have taken these dots, if it stands."""
    real = [x for x in costs if not (x.partners and x.partners <= taken)]
    return real if sum(x.us for x in real) > 0 else None


def gain_by_reducing(
    kernel: Kernel, other: Kernel, spared_bytes: float, card: Target, times: Times
) -> float:
    """Returns the time that a kernel saves over another, which leaves more to XLA to reduce.

    Its reductions take launches and instructions, and their registers may force a smaller tile.
    """
    ours, theirs = _time(kernel, card, times), _time(other, card, times)
    if ours is None or theirs is None or not _reduces_in_registers(kernel, ours):
        return 0
    added_us = max(ours.us - theirs.us, ours.modelled_us - theirs.modelled_us, LAUNCH_US)
    return LAUNCH_US + memory_us(spared_bytes, card) - added_us - _TIE_US - _TIE_SHARE * theirs.us


def gain_by_quantizing(kernel: Kernel, other: Kernel, card: Target, times: Times) -> float:
    """Returns the time that a kernel saves over another, which leaves one more array to a pass."""
    ours, theirs = _time(kernel, card, times), _time(other, card, times)
    assert kernel.translation
    if ours is None or theirs is None or ours.unquantized or kernel.translation.unquantized:
        return 0
    last = kernel.quantized[-1]
    pass_us = LAUNCH_US + memory_us(sum(map(nbytes, (last.member, *last.outputs))), card)
    return theirs.us + pass_us - ours.us


def _reduces_in_registers(kernel: Kernel, ours: Ours) -> bool:
    """Some kernels, and some axes, have the values stored and reduced in a pass after all."""
    assert kernel.translation
    spans = [ours.config.reduction_span(ours.problem, x) for x in ours.problem.reductions]
    return (
        len(spans) == len(kernel.translation.reductions) and all(spans) and ours.config.splits == 1
    )


def _time(kernel: Kernel, card: Target, times: Times) -> Ours | None:
    return times.get(kernel.key) or times.setdefault(kernel.key, products.on_a_kernel(kernel, card))


class _Comparison(NamedTuple):
    dot: Dot  # This is the kernel's first. Any other has the same lhs, and the same types.
    ours: Ours
    xla: Xla
    kernel: Kernel
    program: Program
    card: Target

    def costs(self) -> Iterator[Cost]:
        yield self._product()
        if self.program.is_paced_by_the_host and self.ours.us < 2 * _HOST_US:
            yield Cost(_HOST_US, "it is short, and a solver beside it keeps it out of CUDA graphs")
        yield from self._result_layout()
        for side, dot in self._operands:
            name = ("left", "right")[side]
            yield from self._conversion(dot, name)
            yield from self._prologue(dot, name)
            yield from self._operand_layout(dot, side, name)
            yield from self._merging(dot)

    def extra_bytes(self) -> int:
        """Returns the memory that the kernel needs, and XLA's dot does not."""
        total = memory.scratch_bytes(self.ours.problem, self.ours.config, self.card)
        total += self.ours.reordered[2] * nbytes(self.dot.out)
        total -= (not self.kernel.written) * nbytes(self.dot.out)  # XLA stores what it reduces.
        return total + sum(self._copied_bytes(x, side) for side, x in self._operands)

    @property
    def _operands(self) -> list[tuple[int, Dot]]:
        """Each operand's side, and a dot that has it as lhs. `x @ x.T` stores its one only once."""
        apart = (x for x in self.kernel.dots if x.rhs is not x.lhs or any(self.ours.reordered[:2]))
        return [(0, self.dot), *((1, x.swapped()) for x in apart)]

    def _copied_bytes(self, dot: Dot, side: int) -> int:
        """Returns the size of an lhs that XLA would store only for the kernel."""
        arithmetic = dot.arithmetic(self.card)
        assert not isinstance(arithmetic, str)
        if self.ours.reordered[side] or arithmetic.dtypes[0] != dot.lhs.aval.dtype:
            return dot.lhs.aval.size * arithmetic.dtypes[0].itemsize
        if storage.is_stored_anyway(dot, self.program):
            return 0
        return max(nbytes(dot.lhs) - prologue.stored_bytes(dot, self.program.graph), 0)

    def _product(self) -> Cost:
        dot, excess = self.dot, products.excess_us(self.kernel, self.ours, self.xla, self.card)
        if dot.k == 1 or not (dot.row_axes or dot.column_axes):
            # The dot then joins a fusion that XLA runs anyway, and its result need not be stored.
            excess = max(excess, 0) + self._pass_us(dot.out)
            if dot.k == 1:
                return Cost(excess, "it is an outer product, which XLA fuses as a multiplication")
            return Cost(excess, "it is a product of vectors, which XLA fuses as a sum")
        if dot.narrow and dot.narrow.is_fused:
            return Cost(excess, "XLA dequantizes an operand inside its own dot")
        if self.xla.is_a_loop:
            return Cost(excess, "it is a product with a vector, which XLA fuses as a sum")
        if products.is_float8_to_xla(dot, self.card):
            return Cost(excess, "XLA multiplies its float8 operands faster")
        if self.ours.preparing_us > excess / 2:
            return Cost(excess, "a kernel would first repack or transpose an operand")
        return Cost(excess, "XLA's own dot is estimated to be faster at this shape")

    def _conversion(self, dot: Dot, name: str) -> Iterator[Cost]:
        arithmetic = dot.arithmetic(self.card)
        assert not isinstance(arithmetic, str)
        if arithmetic.dtypes[0] != dot.lhs.aval.dtype and prologue.can_fuse(dot):
            if storage.is_computed_for_dots(dot, self.program):
                return  # The pass that stores it converts it too.
            written = dot.lhs.aval.size * arithmetic.dtypes[0].itemsize
            us = LAUNCH_US + memory_us(nbytes(dot.lhs) + written, self.card) - self.xla.fusing_us
            yield Cost(max(us, 0), f"XLA converts its {name} operand without storing it")

    def _prologue(self, dot: Dot, name: str) -> Iterator[Cost]:
        """XLA's dot can compute lhs as it goes, and a kernel needs it in memory."""
        operand = storage.before_aliases(dot.lhs)
        if not dot.column_axes and storage.updates_a_slice(operand, self.program.graph):
            reason = f"a kernel would need a copy of its {name} operand, an updated slice"
            yield Cost(self._pass_us(operand), reason)
        if operand.step is None or storage.is_stored_anyway(dot, self.program):
            return
        stored = prologue.stored_bytes(dot, self.program.graph)
        us = memory_us(2 * (nbytes(operand) - stored), self.card) + LAUNCH_US * (not stored)
        sharers = sum(map(kinds.is_dot, self.program.users(operand)))
        reason = f"XLA can fuse the {operand.step.name} that makes its {name} operand"
        yield Cost(max(us / max(sharers, 1) - self.xla.fusing_us, 0), reason)

    def _operand_layout(self, dot: Dot, side: int, name: str) -> Iterator[Cost]:
        """XLA's dot has one batch axis, so it copies an array whose batch axes lie apart.

        It can lay out an array that it computes as the dot needs it, and a custom call cannot.
        """
        is_settled = storage.is_in_place(dot.lhs) or self._reads_heads(dot)
        if self.ours.reordered[side]:
            if not is_settled:
                yield Cost(self._pass_us(dot.lhs), f"a kernel would need its {name} operand copied")
        elif not is_settled:
            yield from self._open_layout(dot.lhs)
            if storage.follows_a_transpose(dot.lhs, self.program):
                cause = "is made from a transpose, which XLA need not carry out"
                yield Cost(self._pass_us(dot.lhs), f"its {name} operand {cause}")
        elif _are_apart(dot, dot.contraction.lhs):
            passes = 2 if dot.column_axes else _SLOWDOWN_OF_A_STRIDED_SUM - 1
            yield Cost(-memory_us(passes * nbytes(dot.lhs), self.card))

    def _result_layout(self) -> Iterator[Cost]:
        out = self.dot.out
        if self.ours.reordered[2]:
            yield Cost(self._pass_us(out), "a kernel's result would need a copy")
        elif self._is_attention and _are_apart(self.dot, self.dot.contraction.out):
            yield Cost(-memory_us(2 * nbytes(out), self.card))
        elif not self.program.is_returned(out):
            yield from self._open_layout(out)

    def _open_layout(self, array: Array) -> Iterator[Cost]:
        dot, batch = self.dot, self.dot.batch_axes
        leading = (next((x for x in y if dot.size(x) > 1), None) for y in dot.contraction.arrays)
        if batch and not self._is_attention and any([label] != batch for label in leading):
            reason = "its batch axes, like attention's, need the layouts that XLA is free to choose"
            yield Cost(memory_us(2 * nbytes(array), self.card), reason)

    @property
    def _is_attention(self) -> bool:
        """Whether XLA would have to transpose heads, to get the layouts that it wants."""
        return self._reads_heads(self.dot) or self._reads_heads(self.dot.swapped())

    def _reads_heads(self, dot: Dot) -> bool:
        """Says whether lhs is like attention's values, as a kernel wrote or a scan saved them."""
        array, program = storage.before_aliases(dot.lhs), self.program
        is_fixed = array in program.by_kernels or array in program.graph.scanned
        return is_fixed and _are_apart(dot, dot.contraction.lhs)

    def _merging(self, dot: Dot) -> Iterator[Cost]:
        """One dot in the place of several saves launches, and reads their shared operand once."""
        own, side = [x.step for x in self.kernel.dots], dot.step.inputs.index(dot.lhs)
        others = merging.partners(dot.step, side, self.program.graph).difference(own)
        is_scaled = dot.narrow and dot.narrow.arrays  # XLA stores such weights to join them.
        if dot.batch_axes or is_scaled or not others:
            return
        xla, share = self.xla, len(others) / (len(others) + len(own))
        reading = max(xla.memory_us - share * memory_us(nbytes(dot.lhs), self.card), xla.math_us)
        joining = min(xla.fusing_us, self._pass_us(dot.rhs))
        us = share * 2 * LAUNCH_US + xla.busy_us - reading - joining
        yield Cost(max(us, 0), "XLA can merge it with other products of the same operand", others)

    def _pass_us(self, array: Array) -> float:
        """Returns the time of one more kernel, which writes the array for another to read."""
        return LAUNCH_US + memory_us(2 * nbytes(array), self.card)


def _are_apart(dot: Dot, axes: Labels) -> bool:
    """Says whether an array's batch axes lie apart, as in (batch, position, head, feature)."""
    labels = [x for x in axes if dot.size(x) > 1]
    places = [labels.index(x) for x in dot.batch_axes]
    return bool(places) and max(places) - min(places) >= len(places)
