"""The direct kernel, for problems so small that starting a pipeline would take longer.

On Hopper too, setting up TMA costs more than it saves here.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxgemm.kernels import arguments, float32_parts
from jaxgemm.kernels.arguments import Buffers, cuda_bool, template
from jaxgemm.kernels.config import SHORTEST_ROW_BYTES
from jaxgemm.kernels.cost.table import Pipeline
from jaxgemm.kernels.mma import MmaConfig
from jaxgemm.kernels.scheduling import Schedule
from jaxgemm.problem import Algorithm, Matrix, Problem, ceil_div
from jaxgemm.runtime.launch import Argument, Integer, Launch
from jaxgemm.settings import Options
from jaxgemm.target import CHUNK_BYTES, Target

_LONGEST_K = 1024  # Beyond this K, the kernel loses to a pipeline, and was not fitted.


@dataclass(frozen=True, kw_only=True)
class DirectConfig(MmaConfig):
    saved_fields = ("tile_m", "tile_n", "tile_k", "warps_m", "warps_n", "staged")
    takes_tile_lists = False
    has_brief_blocks = True

    staged: bool = False  # Whether the output goes through shared memory.
    slices: int = 1  # So many grids of warps take the blocks of K in turn, and then add their sums.

    @classmethod
    def shipped(cls, family: str) -> Sequence["DirectConfig"]:
        return _in_family(family)

    @classmethod
    def applies(cls, problem: Problem, options: Options) -> bool:
        if options.batch_invariant or problem.groups or problem.products > 1:
            return False
        if problem.algorithm in float32_parts.SCHEMES:
            problem = float32_parts.of_parts(problem)
        return problem.k * problem.slabs * max(problem.bits, 16) <= 16 * _LONGEST_K

    @classmethod
    def ways_to_split(cls, problem: Problem, waves: np.ndarray) -> np.ndarray:
        return np.ones((1, 1))

    def pipeline(self, problem: Problem, target: Target) -> Pipeline:
        return super().pipeline(problem, target)._replace(staged=self.staged, slices=self.slices)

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
def _in_family(family: str) -> tuple[DirectConfig, ...]:
    return tuple(replace(x, family=family) for x in CONFIGS)
