"""Estimates the times of a kernel, and of XLA's dot and the same steps after it.

Both find their operands in memory. A kernel's time is that of the cost model. XLA's is a roofline,
with the known cases in which its libraries fall short of that.
"""

import functools
import math
from dataclasses import dataclass, replace

from jaxgemm.dtypes import BF16, is_float8
from jaxgemm.epilogue.translation import Fused
from jaxgemm.jaxpr.dataflow import Array
from jaxgemm.kernels import fusion, mma, plan
from jaxgemm.kernels.config import Config
from jaxgemm.kernels.tiny import TINY, is_tiny
from jaxgemm.lowering import ragged_layout, scale_layout
from jaxgemm.lowering.layout import Arrangement, Task, arrange
from jaxgemm.primitive.arithmetic import Arithmetic
from jaxgemm.problem import Algorithm, Matrix, Problem
from jaxgemm.select import choose, quantizing, symmetry
from jaxgemm.settings import Options
from jaxgemm.target import CACHE_LINE_BYTES, CHUNK_BYTES, TENSOR_FAMILIES, Target
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.graph import nbytes
from jaxgemm.transform.accelerate.kernel import Kernel

LAUNCH_US = 1.3
_LAUNCH_ON_CUDA_CORES_US = 1.9  # The cost model underrates the very shortest of those kernels.
_SHARE_OF_BANDWIDTH = 0.92
_SHARE_OF_PEAK = 0.81
_LARGE_SIDE = 8192
# A dot into which XLA has fused other steps is Triton's, and reaches this share of cuBLAS's rate.
# It comes closer on a card where mma.sync is all that cuBLAS has.
_SHARE_WHEN_FUSED, _SHARE_WHEN_FUSED_ON_MMA = 0.6, 0.8
# XLA's product of float32 in parts takes as long as this many products of 16 bits.
_PASSES = {
    Algorithm.BF16_X3: 4.5,
    Algorithm.BF16_X6: 9,
    Algorithm.BF16_X9: 13,
    Algorithm.TF32_X3: 9,
}
# cuBLAS has slower kernels for rows that are not aligned, and for layouts that wgmma cannot read.
_UNALIGNED_SLOWDOWN, _TRANSPOSED_SLOWDOWN = 2.5, 1.5
# XLA takes at least so much longer than memory does over tiny matrices, thin ones on the CUDA
# cores, and float32 on the tensor cores once every side is this long.
_MEMORY_SLOWDOWN, _WIDE_SIDE = 1.25, 96
# Where memory sets a kernel's time, an epilogue's instructions add to that, at their peak rate.
_SM_INSTRUCTIONS_A_CYCLE = 111
# The cost model underrates a K of less than a cache line, of which TMA loads only short rows.
_SHORT_K_SLOWDOWN = 1.5
# A roofline leaves out what any GEMM on tensor cores loses: the time to fill its pipeline, and a
# share of its arithmetic or its traffic in the last wave.
_FILLING_US, _IDLE_SHARE_OF_MATH, _IDLE_SHARE_OF_MEMORY = 2.5, 0.07, 0.05


def memory_us(count: float, card: Target) -> float:
    """Returns the time to move so many bytes."""
    return count / (_SHARE_OF_BANDWIDTH * card.bytes_per_us)


@dataclass(frozen=True)
class Ours:
    """The times of a kernel."""

    problem: Problem
    config: Config
    us: float
    modelled_us: float  # This is the cost model's own time, which has no floor.
    preparing_us: float  # Passes spend this much of `us` to repack or transpose operands.
    reordered: tuple[bool, ...]  # Whether XLA must copy lhs, rhs and the result for it.
    # It says why passes quantize the results, and not the kernel. `us` then includes those.
    unquantized: str | None = None


@dataclass(frozen=True)
class Xla:
    """The times of one bare dot."""

    math_us: float
    memory_us: float
    is_a_loop: bool  # Whether it multiplies and sums in an ordinary fusion, and has no GEMM.
    share_when_fused: float = 1

    @property
    def busy_us(self) -> float:
        return max(self.math_us, self.memory_us)

    @property
    def fused_math_us(self) -> float:
        return self.math_us / self.share_when_fused

    @property
    def fusing_us(self) -> float:
        """The time that it costs XLA to compute other steps inside the dot."""
        return max(self.fused_math_us - self.busy_us, 0)


def arranged(
    dot: Dot, card: Target, fused: Fused | None = None, keeps_symmetry: bool = False
) -> Arrangement:
    """Lays out a dot as lowering would, if all of its arrays are row-major."""
    arithmetic = dot.arithmetic(card)
    assert isinstance(arithmetic, Arithmetic)
    row_major = [range(len(labels)) for labels in dot.contraction.arrays]
    task = Task(dot.contraction, dot.extents, row_major, arithmetic, dot.out.aval.dtype, fused)
    task = replace(task, twins=dot.twins, keeps_symmetry=keeps_symmetry)
    found = ragged_layout.arrange(task) if dot.sizes else arrange(task)
    return ((stored := dot.stored) and scale_layout.add(found, stored)) or found


def on_a_kernel(kernel: Kernel, card: Target) -> Ours | None:
    """Returns the kernel's time, or None if no kernel computes the product."""
    fused = kernel.translation
    found = arranged(kernel.dots[0], card, fused, kernel.keeps_symmetry)
    problem, unquantized, passes_us = symmetry.settled(found.problem, card, Options()), None, 0.0
    if fused and fused.quantizations:
        unquantized = quantizing.objection(problem, len(fused.quantizations), card, Options())
    if fused and unquantized:
        problem, size = quantizing.storing(problem), kernel.dots[0].out.size
        for x, dtype in zip(fused.quantizations, fused.dtypes[fused.stored :], strict=False):
            passes_us += quantizing.pass_us(size, dtype, len(x.copies), card)
    if (best := choose.fastest(problem, card, Options())) is None:
        return None
    config, us = best
    prepared = config.prepared(problem)
    copied = [x for x, y in ((problem.a, prepared.a), (problem.b, prepared.b)) if x != y]
    preparing_us = sum(LAUNCH_US + memory_us(2 * x.nbytes, card) for x in copied)
    launch_us = LAUNCH_US if config.family in TENSOR_FAMILIES else _LAUNCH_ON_CUDA_CORES_US
    least_us = launch_us + preparing_us + _least_us(problem, config, card)
    reordered = tuple([*order] != sorted(order) for order in found.axis_orders)
    return Ours(
        problem, config, max(us, least_us) + passes_us, us, preparing_us, reordered, unquantized
    )


def _least_us(problem: Problem, config: Config, card: Target) -> float:
    """Returns a floor under the cost model, which counts on L2 where XLA's roofline does not."""
    moving_us = memory_us(problem.read_bytes + problem.written_bytes, card)
    if config.uses_tma and problem.k * problem.bits < 8 * CACHE_LINE_BYTES:
        moving_us *= _SHORT_K_SLOWDOWN
    instructions = fusion.counts(problem).instructions
    elements = problem.batch * problem.m * problem.n
    applying_us = (
        instructions * elements / card.sm_count / _SM_INSTRUCTIONS_A_CYCLE / card.cycles_per_us
    )
    flops = problem.flops / (2 if config.mirrors(problem) else 1)
    math_us = tensor_us(flops, problem.bits, card) / mma.speedup(problem, card)
    return max(moving_us + applying_us, math_us)


def on_xla(dot: Dot, problem: Problem, card: Target) -> Xla:
    if dot.narrow and dot.narrow.wide:
        bare, us = on_xla(dot.narrow.wide, problem, card), dot.narrow.spared_us
        return replace(bare, math_us=bare.math_us + max(us, 0), memory_us=bare.memory_us + us)
    flops, is_a_loop = problem.flops / problem.products, 1 in dot.sides
    moving_us = memory_us(sum(map(nbytes, (dot.lhs, dot.rhs, dot.out))), card)
    is_exact = problem.algorithm in (Algorithm.FMA, Algorithm.HIGHEST)
    is_awkward = is_tiny(*dot.sides) and (is_exact or max(dot.sides) <= TINY)
    is_wide = problem.bits == 32 and min(dot.sides) >= _WIDE_SIDE
    if not is_a_loop and (is_awkward or is_wide):
        moving_us *= _MEMORY_SLOWDOWN
    share = _SHARE_WHEN_FUSED_ON_MMA if card.peaks_with_mma else _SHARE_WHEN_FUSED
    if is_a_loop or is_exact:
        rate = card.cublas_fma_flops_per_us
        return Xla(flops / (rate * card.sm_count), moving_us, is_a_loop, 1 if is_a_loop else share)
    bits = 8 if is_float8_to_xla(dot, card) else 16 * _PASSES.get(problem.algorithm, 0)
    math_us = tensor_us(flops, bits or problem.bits, card) * _slowdown(dot, problem, card)
    return Xla(math_us / mma.speedup(problem, card), moving_us, is_a_loop, share)


def excess_us(kernel: Kernel, ours: Ours, xla: Xla, card: Target) -> float:
    """Returns how much longer the kernel takes than XLA's dots and steps. A gain is negative."""
    excess = ours.us - _with_epilogue_us(kernel, ours.problem, xla, card)
    if xla.is_a_loop:  # It may share its launch with a neighbour.
        return excess + LAUNCH_US / 2
    if ours.config.family not in TENSOR_FAMILIES or ours.problem.algorithm == Algorithm.PROMOTED:
        return excess
    shared = _FILLING_US + _IDLE_SHARE_OF_MATH * xla.math_us + _IDLE_SHARE_OF_MEMORY * xla.memory_us
    if (splits := ours.config.splits) > 1:  # XLA must then write and read partial sums too.
        shared += 2 * LAUNCH_US + memory_us(2 * splits * plan.partial_bytes(ours.problem), card)
    return excess - min(shared, max(excess - ours.preparing_us, 0))


def _with_epilogue_us(kernel: Kernel, problem: Problem, xla: Xla, card: Target) -> float:
    """Returns XLA's time. An epilogue takes its own pass, or if simple may join a slower dot."""
    dot, count = kernel.dots[0], len(kernel.dots)
    if not kernel.has_epilogue:
        return LAUNCH_US + xla.busy_us
    inputs = problem.read_bytes - problem.a.nbytes - count * problem.b.nbytes
    others = sum(nbytes(x) for x in kernel.outputs if all(x is not y.out for y in kernel.dots))
    own_pass = LAUNCH_US + memory_us(count * nbytes(dot.out) + inputs + others, card)
    apart = count * (LAUNCH_US + xla.busy_us) + own_pass
    if count > 1 or not (xla.is_a_loop or _is_simple(kernel)):
        return apart
    moving_us = xla.memory_us + memory_us(inputs + others - nbytes(dot.out), card)
    # cuBLAS scales a product of float8 at no cost.
    math_us = xla.math_us if is_float8_to_xla(dot, card) else xla.fused_math_us
    return min(apart, LAUNCH_US + max(math_us, moving_us))


def _is_simple(kernel: Kernel) -> bool:
    """Says whether the epilogue has one result, and only adds any array of that size."""
    large = {x for x in kernel.leaves if x.is_large}
    readers = (x.array.step for x in kernel.steps if not large.isdisjoint(x.inputs()))
    has_one_result = len(kernel.written) == 1 and not kernel.reductions
    return has_one_result and all(x and x.name in ("add", "add_any") for x in readers)


def tensor_us(flops: float, bits: float, card: Target) -> float:
    """Returns the least time on the tensor cores, which are slower on wider operands."""
    return flops * bits / 16 / _best_flops_per_us(card)


@functools.cache
def _best_flops_per_us(card: Target) -> float:
    """Where cuBLAS has only mma.sync, it runs the same tiles as we do, into the same limits."""
    square = Matrix(BF16, _LARGE_SIDE, _LARGE_SIDE, column_major=False, stride=_LARGE_SIDE)
    large = Problem(square, square, square)
    if card.peaks_with_mma and (best := choose.fastest(large, card, Options())):
        return large.flops / best[1]
    return _SHARE_OF_PEAK * card.flops_per_us


def is_float8_to_xla(dot: Dot, card: Target) -> bool:
    """Says whether XLA finds two float8 arrays behind the operands, and multiplies those."""
    return card.multiplies_float8 and all(map(_comes_of_float8, dot.for_xla.operands[:2]))


def _comes_of_float8(array: Array) -> bool:
    """XLA looks through casts, moves, and a scale for the whole array."""
    while not is_float8(array.aval.dtype) and (step := array.step):
        others = [x for x in step.inputs if kinds.before_moves(x).aval.size > 1]
        is_scaling = step.name in ("convert_element_type", "div", "mul") or kinds.only_moves(step)
        if not is_scaling or len(others) != 1:
            return False
        array = others[0]
    return is_float8(array.aval.dtype)


def _slowdown(dot: Dot, problem: Problem, card: Target) -> float:
    """XLA copies arrays to merge their axes, so only the whole M, N or K can misalign its rows."""
    matrices = problem.a, problem.b, problem.out
    is_odd = any(side * problem.bits % (8 * CHUNK_BYTES) for side in dot.sides)
    if problem.bits == 16 and is_odd and not all(x.aligned for x in matrices):
        return _UNALIGNED_SLOWDOWN
    if kinds.is_lazy(dot.lhs.step) or kinds.is_lazy(dot.rhs.step):
        return 1  # XLA transposes an operand as it computes it.
    if problem.bits == 32 and card.peaks_with_mma:
        return 1
    transposed = problem.a.column_major + problem.b.column_major
    return _TRANSPOSED_SLOWDOWN if transposed >= {8: 1, 32: 2}.get(problem.bits, math.inf) else 1
