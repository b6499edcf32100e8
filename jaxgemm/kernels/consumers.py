"""Which of Hopper's consumers multiplies a problem, and the registers that this takes."""

import enum

from jaxgemm.kernels import scales
from jaxgemm.kernels.tma import WGMMA_ROWS
from jaxgemm.problem import Algorithm, Problem


class Consumer(enum.StrEnum):
    """The values are the names of the templates in block/sm90/."""

    PLAIN = "WgmmaConsumer"
    PROMOTING = "PromotingConsumer"
    REGISTERS = "RegisterConsumer"


def consumer(problem: Problem) -> Consumer:
    if problem.algorithm == Algorithm.PROMOTED:
        return Consumer.PROMOTING
    if problem.has_weights or (problem.bits == 32 and problem.a.column_major):
        return Consumer.REGISTERS
    return Consumer.PLAIN


def turned(problem: Problem) -> tuple[bool, bool]:
    """Whether a, and b, must be copied with K contiguous. wgmma can transpose only 16-bit elements,
    but an A that comes from registers may have either layout."""
    a, b = (x.column_major and problem.bits != 16 for x in (problem.a, problem.b))
    return a and consumer(problem) != Consumer.REGISTERS, b


def registers(problem: Problem, tile: tuple[int, int, int], warpgroups: int) -> int:
    """What a thread holds beside its accumulators, in a tile of this M, N and depth."""
    rows, columns, depth = tile
    strips = rows // warpgroups // WGMMA_ROWS
    for_scales = scales.registers(problem, 0, rows, depth, 2 * strips)
    for_scales += scales.registers(problem, 1, columns, depth, columns // 4)
    fragments = strips * depth * problem.bits // 64
    held = {
        Consumer.PLAIN: 0,
        Consumer.PROMOTING: columns // 2,
        Consumer.REGISTERS: 3 * fragments // 2,  # All as they are loaded, and half finished.
    }
    return held[consumer(problem)] + for_scales
