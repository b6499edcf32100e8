"""The tiles of a symmetric product: those of one triangle (kernel/triangle_scheduler.cuh)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxgemm.problem import Problem

CELL = 64  # Such tiles measure a multiple of this each way (block/epilogue/mirrored.cuh).


def suits(problem: Problem, rows: int, columns: int) -> bool:
    """Says whether tiles of this size can compute only one triangle of the problem."""
    return problem.symmetric and rows % CELL == columns % CELL == 0


def tiles(side: int, rows: Any, columns: Any) -> Any:
    """Returns how many tiles of these sizes reach the diagonal of a matrix, or lie below it."""

    def count(rows: int, columns: int) -> int:
        ends = np.minimum(np.arange(rows, side + rows, rows), side)
        return int(np.sum(-(-ends // columns)))

    return np.vectorize(count)(rows, columns)


def image(problem: Problem) -> Problem:
    """Returns the problem as the epilogue of a mirror image has it.

    Roots undo how the operands were scaled, so they stay with the sum, which crosses the diagonal.
    """
    if not (problem.fusion and problem.fusion.has_roots):
        return problem
    of_a, of_b, *others = problem.inputs
    inputs = of_a.transposed(), of_b.transposed(), *others
    return replace(problem, fusion=replace(problem.fusion, inputs=inputs))


def band_side(rows: int, columns: int, group: int, concurrent: int) -> int:
    """Returns the side of a square of about `concurrent` tiles, in whole groups of columns."""
    step = math.lcm(rows, group * columns)
    return step * max(round(math.sqrt(concurrent * rows * columns) / step), 1)
