"""The time of a direct kernel. Nothing in one overlaps, so it is a plain weighted sum."""

import functools
from dataclasses import replace

import numpy as np

from jaxgemm.kernels import direct, mma
from jaxgemm.kernels.config import Config
from jaxgemm.kernels.passes import prepared
from jaxgemm.problem import LINE_BYTES, Algorithm, Problem
from jaxgemm.select import cost, fused_counts
from jaxgemm.target import TARGETS, Target

_LONGEST_K = 1024  # Beyond this they lose to a pipeline, and were not fitted.
_LEAST_US_TO_REPACK = 10  # A shorter call cannot win back a second launch.
# The config for `_only_stores`, and its measured time over that of the result at peak bandwidth.
_STORING = [(c.tile_m, c.tile_n) for c in direct.CONFIGS["sm80"]].index((64, 128))
_STORING_SLOWDOWN = 1.6


def applies(problem: Problem) -> bool:
    return (
        problem.k * problem.layers * max(problem.bits, 16) <= 16 * _LONGEST_K
        and problem.products == 1
    )


def candidates(problem: Problem, target: Target, family: str) -> tuple[list[Config], np.ndarray]:
    """The family's direct configs, and their times."""
    configs: list[Config] = list(direct.CONFIGS[family])
    operands = problem.a, problem.b
    turning = configs[0].turned(problem)
    repacking = [not (x.aligned or turns) for x, turns in zip(operands, turning, strict=True)]

    def after_copies(repacks: bool) -> np.ndarray:
        after = prepared(problem, turning, (repacks, repacks))
        pairs = zip(operands, (after.a, after.b), strict=True)
        copied = sum(x.nbytes for x, copy in pairs if copy is not x)
        copying = cost.repack_us(cost.fitted(family), copied / target.bytes_per_us)
        return _estimate_us(after, target) + copying

    times = after_copies(repacks=False)
    if any(repacking) and times.min() > _LEAST_US_TO_REPACK:
        configs += [replace(x, repack_a=repacking[0], repack_b=repacking[1]) for x in configs]
        times = np.concatenate([times, after_copies(repacks=True)])
    if problem.has_weights or problem.algorithm != Algorithm.FASTEST:  # Scales imply either.
        times[[bool(config.problem_refusal(problem)) for config in configs]] = np.inf
    return configs, times


def _estimate_us(problem: Problem, target: Target) -> np.ndarray:
    weights = cost.saved_weights("direct")
    times = sum((weights[name] * x for name, x in counts(problem, target).items()), np.zeros(1))
    times += _slower_mma_us(problem, target)
    if _only_stores(problem, target):
        times[_STORING] = _STORING_SLOWDOWN * problem.out.nbytes / target.bytes_per_us
    return times


def _slower_mma_us(problem: Problem, target: Target) -> float:
    """The weights include an H100's time on the tensor cores. Other cards take this much longer."""
    fitted_rate = TARGETS["h100"].sm_flops_per_us * mma.SHARE_OF_HOPPER_PEAK
    us_per_flop = max(1 / target.sm_flops_per_us - 1 / fitted_rate, 0)
    return problem.flops * problem.bits / 16 / target.sm_count * us_per_flop


def _only_stores(problem: Problem, target: Target) -> bool:
    """One block of K into a large unaligned result. Then the blocks of an SM do overlap, and their
    many warps store it faster than a pipeline's eight."""
    a, b, out = problem.a, problem.b, problem.out
    is_shallow = problem.layers == 1 and problem.k <= direct.CONFIGS["sm80"][_STORING].tile_k
    is_large = out.nbytes > max(target.l2_bytes, 8 * (a.nbytes + b.nbytes))
    is_plain = problem.fusion is None and a.bits == b.bits == 16 and a.aligned and b.aligned
    return is_plain and is_shallow and is_large and not out.aligned


def counts(problem: Problem, target: Target) -> dict[str, np.ndarray]:
    tile_m, tile_n, tile_k, threads, staged, blocks_per_sm = _columns(target)
    a, b, out = problem.a, problem.b, problem.out
    all_tiles = np.ceil(problem.m / tile_m) * np.ceil(problem.n / tile_n) * problem.batch
    tiles = np.ceil(all_tiles / target.sm_count)  # Of the busiest SM.
    waves = np.ceil(tiles / blocks_per_sm)
    k_blocks = np.ceil(problem.k * max(problem.bits / 16, 1) / tile_k) * problem.layers
    elements = (tile_m + tile_n) * tile_k * k_blocks
    unaligned = not (a.aligned and b.aligned)
    # The share of its own size that a tile reads, or writes, within the matrices.
    filled = problem.m * problem.n * problem.batch / (all_tiles * tile_m * tile_n)
    out_lines = (
        tile_m * tile_n * filled * sum(x.dtype.itemsize for x in problem.results) / LINE_BYTES
    )
    clipped = staged * (not out.aligned)
    nbytes = fused_counts.read_bytes(problem) + sum(x.nbytes for x in problem.results)
    fused = fused_counts.counts(problem, stages_inputs=False)
    return {
        # One after the other, in a wave.
        "launch": np.ones_like(tiles),
        "wave": waves,
        "block": waves * k_blocks,
        "chunk_a_thread": waves * elements / threads,
        "element_a_thread": waves * elements / threads * unaligned,
        "staging": waves * staged,
        "clipped_piece": waves * clipped * tile_m * tile_n / threads,
        # Shared by an SM's blocks.
        "tile": tiles,
        "chunk": tiles * elements,
        "element": tiles * elements * unaligned,
        "scattered_line": tiles * out_lines * (1 - staged),
        "staged_line": tiles * out_lines * staged,
        "clipped_line": tiles * out_lines * clipped,
        "instruction": tiles * tile_m * tile_n * fused.instructions,
        "input": tiles * tile_m * tile_n * (fused.row_loads / 4 + fused.scattered_loads),
        "memory": np.full_like(tiles, max(nbytes - target.l2_bytes / 2, 0) / target.bytes_per_us),
    }


@functools.cache
def _columns(target: Target) -> np.ndarray:
    return np.array(
        [
            (c.tile_m, c.tile_n, c.tile_k, c.threads, c.staged, c.blocks_per_sm(target))
            for c in direct.CONFIGS["sm80"]  # The families have the same shapes.
        ],
        float,
    ).T
