"""The direct kernel, for problems so small that starting a pipeline would take longer.

On Hopper too, setting up TMA costs more than it saves here. Nothing in the kernel overlaps, so its
time is a plain weighted sum.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxgemm.kernels import arguments, float32_parts, fusion, mma
from jaxgemm.kernels.arguments import Buffers, cuda_bool, template
from jaxgemm.kernels.config import SHORTEST_ROW_BYTES, Estimates
from jaxgemm.kernels.cost import pipelined, slowdown
from jaxgemm.kernels.mma import MmaConfig
from jaxgemm.kernels.scheduling import Schedule
from jaxgemm.problem import Algorithm, Matrix, Problem, ceil_div
from jaxgemm.runtime.launch import Argument, Integer, Launch
from jaxgemm.settings import Options
from jaxgemm.target import CACHE_LINE_BYTES, CHUNK_BYTES, SECTOR_BYTES, WORD_BYTES, Target

_LONGEST_K = 1024  # Beyond this K, the kernel loses to a pipeline, and was not fitted.
_LEAST_US_TO_REPACK = 10  # A shorter call cannot win back a second launch.
_INSTRUCTIONS_A_LOAD = 6  # An input of a fused function costs this many.
_MOST_SHARE_OF_BANDWIDTH = 0.88


@dataclass(frozen=True, kw_only=True)
class DirectConfig(MmaConfig):
    saved_fields = ("tile_m", "tile_n", "tile_k", "warps_m", "warps_n", "staged")
    takes_tile_lists = False
    has_brief_blocks = True

    staged: bool = False  # Whether the output goes through shared memory.
    slices: int = 1  # So many grids of warps take the blocks of K in turn, and then add their sums.

    @classmethod
    def shipped(cls, family: str) -> Sequence["DirectConfig"]:
        return _variants(family, False, False)

    @classmethod
    def applies(cls, problem: Problem, options: Options) -> bool:
        if options.batch_invariant or problem.groups or problem.products > 1:
            return False
        if problem.algorithm in float32_parts.SCHEMES:
            problem = float32_parts.of_parts(problem)
        return problem.k * problem.slabs * max(problem.bits, 16) <= 16 * _LONGEST_K

    @classmethod
    def estimates(cls, problem: Problem, target: Target, options: Options) -> Estimates:
        family = str(options.family)
        weights = pipelined.fitted(family)
        problem, before_us = pipelined.on_tensor_cores(problem, target, weights)
        configs, operands = _variants(family, False, False), (problem.a, problem.b)

        def with_copies_us(config: DirectConfig) -> np.ndarray:
            after = config.prepared(problem)
            pairs = zip(operands, (after.a, after.b), strict=True)
            copied = sum(x.nbytes for x, copy in pairs if copy is not x)
            copying_us = pipelined.repack_us(weights, copied / target.bytes_per_us)
            return _estimate_us(after, target) + copying_us

        times = with_copies_us(configs[0])
        pairs = zip(operands, configs[0].transposes(problem), strict=True)
        repacks = [not (x.aligned or is_copied) for x, is_copied in pairs]
        if any(repacks) and times.min() > _LEAST_US_TO_REPACK:
            configs += _variants(family, *repacks)
            times = np.concatenate([times, with_copies_us(configs[-1])])
        # Scales imply one of the first two.
        is_plain = not problem.has_weights and problem.algorithm == Algorithm.FASTEST
        if not is_plain or problem.bits == 8 or problem.reductions:
            times[[bool(config.problem_refusal(problem)) for config in configs]] = np.inf
        return Estimates(times + before_us, configs.__getitem__)

    def saved(self) -> dict[str, int]:
        return super().saved() | ({"slices": self.slices} if self.slices > 1 else {})

    @property
    def threads(self) -> int:
        return self.slices * super().threads

    def _shared_bytes(self, stage_bytes: int, subtiles_bytes: int) -> int:
        return max(self.slices * stage_bytes, self.staged * subtiles_bytes)

    def block_k(self, problem: Problem) -> int:
        """Returns at most `tile_k`, as unaligned copies take a register even for each byte."""
        return min(super().block_k(problem), self.tile_k)

    @property
    def registers(self) -> int:
        return 168 if self.slices * self.stage_bytes // self.threads > 128 else 128

    @property
    def keeps_bits(self) -> bool:
        return False  # Nothing promises that mma.sync rounds as wgmma does.

    def refusal(self, target: Target) -> str | None:
        return "it cannot split K" if self.splits > 1 else super().refusal(target)

    def problem_refusal(self, problem: Problem) -> str | None:
        if problem.products > 1 or problem.groups:
            return "it computes only one product, of whole matrices"
        if problem.reductions and not self.staged:
            return "its lanes store their own values, and reduce none"
        if self.block_k(problem) * problem.bits < 8 * SHORTEST_ROW_BYTES:
            return "its blocks of K are too short for these operands"
        if self.slices > 1 and self.staged:
            return "its slices' sums lie where it would stage the result"
        if self.slices > 1 and (problem.algorithm != Algorithm.FASTEST or problem.has_weights):
            return "its slices add up only plain products"
        return super().problem_refusal(problem)

    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        rows, columns = ceil_div(problem.m, self.tile_m), ceil_div(problem.n, self.tile_n)
        tiles = rows * columns * problem.batch
        # Indexing the stack of matrices would be a large share of the instructions.
        stacked = problem.batch * problem.slabs > 1
        scheduler: Argument = {
            "per_matrix": arguments.divisor(rows * columns) if stacked else arguments.NO_DIVISOR,
            "columns": arguments.divisor(columns),
            "first_batch_axis": arguments.divisor(problem.out.stack[1]),
            "k_blocks": Integer(problem.k_blocks(self.block_k(problem))),
        }
        block_k, tile = self.block_k(problem), (self.tile_m, self.tile_n)
        edges = any(
            x % y for x, y in zip((problem.m, problem.n, problem.k), (*tile, block_k), strict=True)
        )
        alignments = _access_bytes(problem.a), _access_bytes(problem.b)
        mainloop = template("DirectMainloop", "Mma", *alignments, cuda_bool(edges))
        if self.slices > 1:
            mainloop = template("SlicedMainloop", mainloop, self.slices)
        return self._compose(
            problem,
            target,
            buffers,
            name="direct",
            mainloop=mainloop,
            schedule=Schedule(tiles, "RowScheduler<A::kRows, B::kRows>", scheduler),
            staged=self.staged,
            edges=edges,
            has_slabs=stacked,
        )


def _access_bytes(operand: Matrix) -> int:
    """Returns how much of an operand a thread can copy at a time. Rows are made of such units."""
    length = operand.stride if operand.padded else operand.inner
    return math.gcd(operand.alignment, operand.stored(length) * operand.dtype.itemsize, CHUNK_BYTES)


# Each has the tile's M, N and K, the warps along M and N, and whether the output is staged.
_SHAPES = (
    (16, 32, 32, 1, 2, False),
    (16, 32, 64, 1, 2, False),
    (32, 32, 32, 2, 2, False),
    (32, 32, 64, 2, 2, False),
    (32, 32, 128, 2, 2, True),
    (32, 64, 64, 2, 2, True),
    (32, 64, 128, 2, 2, True),
    (64, 64, 32, 4, 1, True),
    (64, 64, 64, 4, 1, True),
    (64, 128, 16, 2, 2, True),
    (64, 128, 64, 2, 2, True),
    (64, 128, 32, 2, 2, True),
    (128, 128, 64, 4, 2, True),
    (32, 128, 32, 2, 2, True),
)

# Each has the tile's N and K, and the slices. A slice is a row of warps, each with 16 x 16.
_SLICED = ((16, 32, 8), (32, 64, 4), (32, 64, 8), (16, 64, 16))

CONFIGS = (
    *(
        DirectConfig(tile_m=m, tile_n=n, tile_k=k, warps_m=warps_m, warps_n=warps_n, staged=staged)
        for m, n, k, warps_m, warps_n, staged in _SHAPES
    ),
    *(
        DirectConfig(tile_m=16, tile_n=n, tile_k=k, warps_m=1, warps_n=n // 16, slices=slices)
        for n, k, slices in _SLICED
    ),
)


@functools.cache
def _variants(family: str, repack_a: bool, repack_b: bool) -> tuple[DirectConfig, ...]:
    return tuple(replace(x, family=family, repack_a=repack_a, repack_b=repack_b) for x in CONFIGS)


def _estimate_us(problem: Problem, target: Target) -> np.ndarray:
    weights, found = pipelined.saved_weights("direct"), counts(problem, target)
    times = np.dot([weights[name] for name in found], list(found.values()))
    times += _slower_card_us(problem, target, found["mma"] * min(problem.bits / 16, 1))
    # This keeps the configs' order.
    return times + max(_least_us(problem, target) - times.min(), 0)


def _least_us(problem: Problem, target: Target) -> float:
    """Returns memory's time for operands that L2 cannot hold, to which no weight was fitted."""
    read = problem.read_bytes
    if read <= target.l2_bytes:
        return 0
    return (read + problem.written_bytes) / (_MOST_SHARE_OF_BANDWIDTH * target.bytes_per_us)


def _slower_card_us(problem: Problem, target: Target, multiply_adds: np.ndarray) -> np.ndarray:
    """Returns how much longer the busiest SM's products and loads take than on Hopper.

    Its multiply-adds count as those of 16 bits that would cover as many bytes of K.
    """
    tile_m, tile_n, *_ = _columns(target)
    slower = slowdown.of(target)
    multiplying = 2 * multiply_adds / mma.flops_per_us(problem, target)
    loading = 2 * multiply_adds * (1 / tile_m + 1 / tile_n) / target.sm_l2_bytes_per_us
    return slowdown.excess(slower.mma) * multiplying + slowdown.excess(slower.l2) * loading


def counts(problem: Problem, target: Target) -> dict[str, np.ndarray]:
    tile_m, tile_n, tile_k, threads, staged, slices, blocks_per_sm = _columns(target)
    area, out, written = tile_m * tile_n, problem.out, problem.written_bytes
    all_tiles = np.ceil(problem.m / tile_m) * np.ceil(problem.n / tile_n) * problem.batch
    tiles = np.ceil(all_tiles / target.sm_count)  # The busiest SM has this many.
    waves = np.ceil(tiles / blocks_per_sm)
    k_blocks = np.ceil(problem.k * max(problem.bits / 16, 1) / tile_k) * problem.slabs
    padded_k = tile_k * k_blocks
    sides = (tile_m, _access_bytes(problem.a)), (tile_n, _access_bytes(problem.b))
    in_elements = sum(rows for rows, size in sides if size < WORD_BYTES)
    in_words = sum(rows / size for rows, size in sides if WORD_BYTES <= size < CHUNK_BYTES)
    out_lines = tiles / all_tiles * (written / CACHE_LINE_BYTES)
    clipped = staged * (not out.aligned)
    splits_sectors = out.aligned and out.alignment < SECTOR_BYTES
    missing = max(problem.read_bytes + written - target.l2_bytes / 2, 0)
    fused = fusion.counts(problem)
    loads = fused.row_loads / 4 + fused.scattered_loads
    once = np.ones(len(tiles))
    return {
        # These happen one after the other, in a wave.
        "block": waves * np.ceil(k_blocks / slices),
        "chunk_a_thread": waves * (tile_m + tile_n) * padded_k / threads,
        "staging": waves * staged,
        "clipped_subtile": waves * clipped * area / threads,
        # An SM's blocks share these.
        "thread": tiles * threads,
        "mma": tiles * area * padded_k,
        "element": tiles * in_elements * padded_k,
        "word": tiles * in_words * padded_k,
        "scattered_line": out_lines * (1 - staged),
        "clipped_line": out_lines * clipped,
        "split_line": out_lines * splits_sectors,
        "instruction": tiles * area * (fused.instructions + _INSTRUCTIONS_A_LOAD * loads),
        # These count once for the call.
        "launch": once,
        "writes": once * (written / target.bytes_per_us),
        "memory": once * (missing / target.bytes_per_us),
    }


@functools.cache
def _columns(target: Target) -> np.ndarray:
    return np.array(
        [
            (c.tile_m, c.tile_n, c.tile_k, c.threads, c.staged, c.slices, c.blocks_per_sm(target))
            for c in CONFIGS
        ],
        float,
    ).T
