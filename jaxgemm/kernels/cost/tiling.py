"""How many tiles cover a problem, and how many blocks of K each of them sums."""

from typing import Any

import numpy as np

from jaxgemm.kernels import triangle
from jaxgemm.kernels.cost.table import Table
from jaxgemm.problem import GROUP_BLOCK, Problem, Ragged

_SKIPPED = 0.4  # Skipping half of a tile saves this share of that half's time.


def tiles(problem: Problem, table: Table) -> Any:
    """Returns each config's tiles without split-K, with those that only fill up a cluster."""
    rows, columns = table.a.span, table.b.span
    down = tile_rows(problem, rows)
    if problem.groups:  # A half that lies past its group is loaded, but not multiplied.
        own = table.a.rows
        idle = (tile_rows(problem, own) - tile_rows(problem, own / 2) / 2) * own / rows
        down = down - _SKIPPED * table.pipeline.skips_half_tiles * idle * (
            problem.m > own * problem.groups.count
        )
    clusters = down * np.ceil(problem.n / columns)
    if problem.symmetric:
        own = np.where(table.pipeline.transposed, [columns, rows], [rows, columns])
        halved = triangle.tiles(problem.m, *own.astype(int))
        clusters = np.where(table.tile.images > 1, halved, clusters)
    return clusters * table.tile.cluster * problem.batch


def ranges(problem: Problem, table: Table, splits: Any) -> tuple[Any, Any]:
    """Returns the blocks in a range of K, and the ranges: at most `splits`, and none empty."""
    blocks = _k_blocks(problem, table.tile.block_k)
    steps = np.minimum(np.ceil(blocks / splits), blocks)
    return steps, np.ceil(blocks / steps)


def tile_rows(problem: Problem, rows: Any) -> Any:
    """Returns how many tiles of this height cover M."""
    if problem.groups is None or not problem.is_ragged(Ragged.ROWS):
        return np.ceil(problem.m / rows)
    used = min(problem.groups.count, problem.m)
    return used * _covering(problem.m / used, rows)


def _k_blocks(problem: Problem, block_k: Any) -> Any:
    """Returns how many blocks of this length one tile sums."""
    if problem.groups is None or not problem.is_ragged(Ragged.K):
        return problem.slabs * np.ceil(problem.k / block_k)
    mean = problem.k / problem.groups.count
    if problem.groups.in_blocks:  # About half of what K has for padding stays unused.
        return np.maximum(mean - GROUP_BLOCK / 2, GROUP_BLOCK) / block_k
    return _covering(mean, block_k)


def _covering(mean: float, step: Any) -> Any:
    """Returns the mean number of steps that cover a group, if sizes are spread exponentially. That
    is one for small groups, and half a step too many for large ones."""
    return -1 / np.expm1(-step / mean)
