"""The time of a direct kernel. Nothing in one overlaps, so it is a plain weighted sum."""

import functools

import numpy as np

from jaxgemm.kernels import direct
from jaxgemm.problem import LINE_BYTES, Problem
from jaxgemm.select import cost, fused_counts
from jaxgemm.target import Target

_LONGEST_K = 1024  # Beyond this they lose to a pipeline, and were not fitted.


def applies(problem: Problem) -> bool:
    return problem.k * problem.layers <= _LONGEST_K and problem.products == 1


def estimate_us(problem: Problem, target: Target) -> np.ndarray:
    """For each of a family's direct configs."""
    weights = cost.saved_weights("direct")
    return sum((weights[name] * x for name, x in counts(problem, target).items()), np.zeros(1))


def counts(problem: Problem, target: Target) -> dict[str, np.ndarray]:
    tile_m, tile_n, tile_k, threads, staged, blocks_per_sm = _columns(target)
    a, b, out = problem.a, problem.b, problem.out
    all_tiles = np.ceil(problem.m / tile_m) * np.ceil(problem.n / tile_n) * problem.batch
    tiles = np.ceil(all_tiles / target.sm_count)  # Of the busiest SM.
    waves = np.ceil(tiles / blocks_per_sm)
    k_blocks = np.ceil(problem.k / tile_k) * problem.layers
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
