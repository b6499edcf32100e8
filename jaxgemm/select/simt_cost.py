"""The time of the CUDA cores' GEMM, for each tile and number of splits.

The constants are fitted to an H100. Other cards differ only in their SMs, lanes and bandwidth.
"""

import functools
from dataclasses import replace

import numpy as np

from jaxgemm.kernels import plan, simt
from jaxgemm.kernels.arguments import WARP_SIZE
from jaxgemm.kernels.config import Config
from jaxgemm.problem import Matrix, Problem, ceil_div
from jaxgemm.target import Target

_SPLITS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256], float)
_SCHEDULERS = 4  # Of an SM. Each issues one warp's instruction a cycle.
_CYCLES_PER_US = 1980
_BANDWIDTH_SHARE = 0.85
_LAUNCH_US = 1.7
_REDUCE_US = 1.5
# The cycles that a scheduler spends on one float of each lane. Those for copies stand for all the
# work that grows with a tile's sides, and not with its area.
_PER_FMA = 1.06
_PER_COPY = 11.5
_PER_SINGLE_COPY = 16.5  # Unaligned, or at an edge.
_PER_RESULT = 32.0
_STALL_PER_BLOCK = 160.0  # The cycles that no other warp hides.


def candidates(
    problem: Problem, target: Target, may_split: bool
) -> tuple[list[Config], np.ndarray]:
    """Each tile that can compute the problem, whole and at its best split, with microseconds."""
    times = _estimate_us(problem, target, _SPLITS if may_split else _SPLITS[:1])
    chosen = [
        (number, column)
        for number, best in enumerate(times.argmin(axis=1).tolist())
        if not simt.CONFIGS[number].problem_refusal(problem)
        for column in dict.fromkeys((0, best))
    ]
    return [_config(*at) for at in chosen], np.array([times[at] for at in chosen])


@functools.cache
def _config(number: int, column: int) -> Config:
    return replace(simt.CONFIGS[number], splits=int(_SPLITS[column]))


def _estimate_us(problem: Problem, target: Target, splits: np.ndarray) -> np.ndarray:
    """A row for each config, and a column for each number of splits."""
    table = np.array([_counts(problem, target, config) for config in simt.CONFIGS], float)
    tiles, warps_per_tile, k_blocks, per_block, per_epilogue = table.T[..., None]
    tiles = np.ceil(tiles * splits / target.sm_count)  # Of the busiest SM.
    warps = np.ceil(tiles * warps_per_tile / _SCHEDULERS)  # Of its busiest scheduler.
    k_blocks = np.ceil(k_blocks / splits)
    cycles = warps * (k_blocks * per_block + per_epilogue) + k_blocks * _STALL_PER_BLOCK

    bandwidth = _BANDWIDTH_SHARE * target.bytes_per_us
    nbytes = problem.a.nbytes + problem.products * problem.b.nbytes + problem.out.nbytes
    partials = splits * float(plan.partial_bytes(problem))
    reducing = _REDUCE_US + partials / bandwidth
    reducing[partials > plan.MAX_PARTIAL_BYTES] = np.inf
    reducing[splits == 1] = 0
    return np.maximum(cycles / _CYCLES_PER_US, nbytes / bandwidth) + (_LAUNCH_US + reducing)


def _counts(problem: Problem, target: Target, config: simt.SimtConfig) -> tuple[float, ...]:
    """Tiles, their warps and blocks of K, and a warp's cycles for a block and for its epilogue."""
    tile_m, tile_n, threads = config.tile_m, config.tile_n, config.threads
    columns = config.columns(problem)
    sums = tile_m * tile_n / threads
    per_fma = 2 if target.capability == 80 else _PER_FMA  # The A100 has half the lanes.
    copying = tile_m * _per_copy(problem.a, tile_m) + tile_n * _per_copy(problem.b, columns)
    return (
        ceil_div(problem.m, tile_m) * ceil_div(problem.n, columns) * problem.batch,
        threads / WARP_SIZE,
        problem.k_blocks(config.tile_k),
        config.tile_k * (per_fma * sums + copying / threads),
        _PER_RESULT * sums,
    )


def _per_copy(operand: Matrix, tile_rows: int) -> float:
    return _PER_COPY if operand.rows >= tile_rows and operand.aligned else _PER_SINGLE_COPY
