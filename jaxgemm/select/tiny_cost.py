"""The time of the tiny kernel: that of memory, of the busiest SM, or of one block after another."""

from dataclasses import replace

import numpy as np

from jaxgemm.kernels import box_product, boxes, plan, tiny
from jaxgemm.kernels.config import Config
from jaxgemm.kernels.tiny import TinyConfig
from jaxgemm.problem import Problem, ceil_div
from jaxgemm.select import fused_counts
from jaxgemm.target import Target

_SMALL = 64  # If every axis is this short, none needs to be tiny.
_NARROW = 8  # Against so few rows or columns, a matrix is read faster than it is multiplied.
_LAUNCH_US = 2.0
_STEP_US = 0.8  # A round trip to memory.
_CYCLES_A_US = 1750
_SHARE_OF_BANDWIDTH = 0.88


def applies(problem: Problem) -> bool:
    _, middle, longest = sorted((problem.m, problem.n, problem.k))
    is_narrow = problem.a.bits == 32 and min(problem.m, problem.n) <= _NARROW
    return middle <= boxes.TINY or longest <= _SMALL or is_narrow


def candidates(
    problem: Problem, target: Target, may_split: bool
) -> tuple[list[Config], np.ndarray]:
    """The configs that can compute a tiny or thin problem, and their microseconds.

    Without `may_split`, all keep their bits.
    """
    if not applies(problem) or tiny.CONFIGS[0].problem_refusal(problem):
        return [], np.zeros(0)
    is_deep = may_split and problem.k * problem.layers > boxes.TINY
    configs = [x for x in tiny.CONFIGS if is_deep or not x.sliced]
    if is_deep:
        configs += [y for x in configs if (y := _filling(x, problem, target)).splits > 1]
    return [*configs], np.array([estimate_us(x, problem, target) for x in configs])


def _filling(config: TinyConfig, problem: Problem, target: Target) -> TinyConfig:
    """With as many splits as make one wave of blocks."""
    tile = config.product(problem).tile
    wave = target.sm_count * config.resident_blocks(problem, target)
    steps = box_product.steps(problem, tile)
    most = min(wave // tiny.tiles(problem, tile), steps, plan.most_splits(problem))
    return replace(config, splits=ceil_div(steps, ceil_div(steps, max(most, 1))))


def estimate_us(config: TinyConfig, problem: Problem, target: Target) -> float:
    product = config.product(problem)
    steps = ceil_div(box_product.steps(problem, product.tile), config.splits)  # Of a block.
    blocks = ceil_div(
        tiny.tiles(problem, product.tile) * config.splits, target.sm_count
    )  # Of an SM.
    waves = ceil_div(blocks, config.resident_blocks(problem, target))
    nbytes = fused_counts.read_bytes(problem) + sum(x.nbytes for x in problem.results)
    memory = nbytes / (_SHARE_OF_BANDWIDTH * target.bytes_per_us)
    busy = blocks * steps * product.cycles(steps) / _CYCLES_A_US
    latency = waves * steps * _STEP_US
    return _LAUNCH_US * (1 + (config.splits > 1)) + max(memory, busy, latency)
