"""The time of the CUDA cores' GEMM, for each tile and number of splits."""

import functools
from dataclasses import replace

import numpy as np

from jaxgemm.kernels import plan, simt
from jaxgemm.kernels.config import Config
from jaxgemm.problem import Problem
from jaxgemm.target import Target

_SPLITS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256])
_SCHEDULERS = 4  # Of an SM. Each issues one warp's instruction a cycle.
_CYCLES_PER_US = 1750
_LAUNCH_US = 2.0
_REDUCE_US = 2.0
_BANDWIDTH_SHARE = 0.85
# In cycles of a scheduler, for one warp.
_PER_FMA = 1.1
_PER_FRAGMENT = 1.0  # Of one float.
_PER_COPY = 2.0
_PER_EDGE_COPY = 5.0
_PER_BLOCK = 30.0
_PER_RESULT = 12.0
_LATENCY = 700.0  # Of a block's loads.


def candidates(
    problem: Problem, target: Target, may_split: bool
) -> tuple[list[Config], np.ndarray]:
    """The configs that can compute the problem, and their estimated microseconds."""
    usable = [i for i, config in enumerate(simt.CONFIGS) if not config.problem_refusal(problem)]
    if not usable:
        return [], np.zeros(0)
    splits = _SPLITS[
        : np.searchsorted(_SPLITS, plan.most_splits(problem), "right") if may_split else 1
    ]
    times = _estimate_us(problem, target, splits)[usable]
    # Each tile with its best split, and with none.
    choices = [(row, j) for row, best in enumerate(times.argmin(1).tolist()) for j in {0, best}]
    configs = [_split(usable[row], int(splits[j])) for row, j in choices]
    return configs, np.array([times[at] for at in choices])


@functools.cache
def _split(number: int, splits: int) -> Config:
    return replace(simt.CONFIGS[number], splits=splits)


def _estimate_us(problem: Problem, target: Target, splits: np.ndarray) -> np.ndarray:
    """A row for each config, and a column for each number of splits."""
    tile_m, tile_n, tile_k, warps_m, warps_n, blocks_per_sm = _columns(target)
    warps = warps_m * warps_n
    columns = tile_n / problem.products
    tiles = np.ceil(problem.m / tile_m) * np.ceil(problem.n / columns) * problem.batch
    k_blocks = np.ceil(problem.k / tile_k) * problem.layers
    depth = np.ceil(k_blocks / splits)
    per_sm = np.ceil(tiles * splits / target.sm_count)

    sums = tile_m * tile_n / (32 * warps)
    fragments = tile_m / warps_m / 4 + tile_n / warps_n / 8
    a_copy = np.where(problem.a.aligned & (problem.m >= tile_m), _PER_COPY, _PER_EDGE_COPY)
    b_copy = np.where(problem.b.aligned & (problem.n >= columns), _PER_COPY, _PER_EDGE_COPY)
    copies = (tile_m * a_copy + tile_n * b_copy) / (32 * warps)
    per_fma = 2 if target.capability == 80 else _PER_FMA  # The A100 has half the lanes.
    block = tile_k * (per_fma * sums + _PER_FRAGMENT * fragments + copies) + _PER_BLOCK
    epilogue = _PER_RESULT * sums
    issuing = np.ceil(per_sm * warps / _SCHEDULERS) * (depth * block + epilogue)
    waves = np.ceil(per_sm / blocks_per_sm)
    cycles = np.maximum(issuing, waves * depth * _LATENCY) + waves * _LATENCY

    bandwidth = _BANDWIDTH_SHARE * target.bytes_per_us
    nbytes = problem.a.nbytes + problem.products * problem.b.nbytes + problem.out.nbytes
    reducing = (splits > 1) * (_REDUCE_US + splits * plan.partial_bytes(problem) / bandwidth)
    return _LAUNCH_US + np.maximum(cycles / _CYCLES_PER_US, nbytes / bandwidth) + reducing


@functools.cache
def _columns(target: Target) -> np.ndarray:
    table = [
        (c.tile_m, c.tile_n, c.tile_k, c.warps_m, c.warps_n, c.blocks_per_sm(target))
        for c in simt.CONFIGS
    ]
    return np.array(table, float).T[..., None]
