"""The simt kernel: float32 on the CUDA cores, by fused multiply-adds (kernel/simt_gemm.cuh)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxgemm.kernels import arguments, float32_parts, fusion, reductions, scheduling
from jaxgemm.kernels.arguments import Buffers, cuda_bool, cuda_type
from jaxgemm.kernels.config import WarpsConfig
from jaxgemm.kernels.cost.table import Pipeline
from jaxgemm.kernels.cost.tiled import ModelledConfig
from jaxgemm.problem import Algorithm, Matrix, Problem, Quantization, Reduction
from jaxgemm.runtime.launch import Argument, Launch
from jaxgemm.target import CACHE_LINE_BYTES, CHUNK_BYTES, WORD_BYTES, Target

_ALGORITHMS = (Algorithm.FMA, Algorithm.HIGHEST, Algorithm.FASTEST)
_PATCH_ROWS, _PATCH_COLUMNS = 16, 32  # A warp computes at least this (block/simt/warp_fma.cuh).
_SPLITS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256])
# A float of a stage takes about so many instructions: to be copied, and to be read by all lanes.
_INSTRUCTIONS_A_FLOAT = 10


@dataclass(frozen=True, kw_only=True)
class SimtConfig(WarpsConfig, ModelledConfig):
    families = ("simt",)
    saved_fields = ("tile_m", "tile_n", "tile_k", "warps_m", "warps_n")
    repacks = False

    @classmethod
    def shipped(cls, family: str) -> Sequence["SimtConfig"]:
        return CONFIGS

    @classmethod
    def ways_to_split(cls, problem: Problem, waves: np.ndarray) -> np.ndarray:
        """Offers more splits than fill the GPU, since "highest" may need them to be exact."""
        return _SPLITS[:, None]

    def pipeline(self, problem: Problem, target: Target) -> Pipeline:
        products = self.tile_m * self.tile_n * 128 / target.float32_lanes
        copying = (self.tile_m + self.tile_n) * _INSTRUCTIONS_A_FLOAT
        return Pipeline(
            stages=2,
            warps=self.warps,
            a_readers=self.warps_n,
            b_readers=self.warps_m,
            instructions=(products + copying) * self.tile_k,
        )

    @property
    def registers(self) -> int:
        return 256 if self.accumulators > 64 else 168 if self.accumulators > 32 else 128

    def shared_bytes(self, products: int) -> int:
        """Returns the room for two skewed stages, or for a padded strip of each warp's results."""
        stage = (self.tile_m + self.tile_n) * self.tile_k * WORD_BYTES
        row_bytes = self.tile_n // self.warps_n * WORD_BYTES + CHUNK_BYTES
        strips = self.warps * _PATCH_ROWS * row_bytes
        return max(2 * (stage + (1 + products) * CACHE_LINE_BYTES), strips)

    def blocks_per_sm(self, target: Target) -> int:
        return target.fitting_blocks(self.registers * self.threads, self.shared_bytes(products=2))

    def problem_refusal(self, problem: Problem) -> str | None:
        if problem.a.dtype != np.float32 or problem.b.dtype != np.float32:
            return "it multiplies only float32 by float32"
        if any(problem.scales):
            return "it cannot apply block scales"
        # Ragged groups cannot be multiplied in parts, so this family takes those algorithms too.
        takes_over = problem.groups and problem.algorithm in float32_parts.SCHEMES
        if problem.algorithm not in _ALGORITHMS and not takes_over:
            return f"the CUDA cores have no {problem.algorithm} algorithm"
        if self.columns(problem) < self.warps_n * _PATCH_COLUMNS:
            return "its tile is too narrow for two products"
        return None

    def reduction_span(self, problem: Problem, reduction: Reduction) -> int:
        rows, columns = self.span(problem)
        return rows // self.warps_m if reduction.over_rows else columns // self.warps_n

    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        schedule = scheduling.schedule(problem, buffers, target, self)
        fused = fusion.fused(problem, buffers)
        has_slabs = problem.slabs > 1
        operands = arguments.operands(problem, buffers, self.tile_k, has_slabs)
        b = self._tile(problem.b, self.columns(problem))
        sinks = [self._sink(problem, *x) for x in arguments.sinks(problem, buffers)]
        definitions = f"""\
{fused.definitions}\
using A = {self._tile(problem.a, self.tile_m)};
using B = {arguments.for_each_product(b, problem)};
using Mma = WarpFma<A, B, {self.warps_m}, {self.warps_n}>;
using Kernel = SimtGemm<
    {schedule.type},
    SimtMainloop<Mma, {cuda_bool(has_slabs)}>,
    SimtEpilogue<Mma::Acc, Fused, {", ".join(kind for kind, _ in sinks)}>>;
"""
        return Launch(
            entry=f"jaxgemm_simt_{self.tile_m}x{self.tile_n}x{self.tile_k}",
            arch=target.arch,
            header="kernel/simt_gemm.cuh",
            definitions=definitions,
            arguments={
                "scheduler": schedule.argument,
                "mainloop": {"operands": operands},
                "epilogue": {"fusion": fused.argument, "sinks": [x for _, x in sinks]},
            },
            blocks=schedule.tiles,
            threads=self.threads,
            shared_bytes=self.shared_bytes(problem.products),
            blocks_per_sm=self.blocks_per_sm(target),
        )

    def _sink(
        self, problem: Problem, sink: Matrix | Reduction | Quantization, buffers: tuple[int, ...]
    ) -> tuple[str, Argument]:
        """Returns a sink's C++ type and its argument."""
        if isinstance(sink, Matrix):
            tensor = arguments.tensor(sink, *buffers, const=False)
            return f"SimtStore<{cuda_type(sink)}>", {"tensor": tensor}
        assert isinstance(sink, Reduction), "this kind does not quantize"
        span = self.reduction_span(problem, sink)
        kind, argument = reductions.partials(problem, sink, span, buffers)
        return f"SimtReduction<Mma::Acc, {kind}>", argument

    def _tile(self, matrix: Matrix, rows: int) -> str:
        return f"SimtTile<{rows}, {self.tile_k}, {cuda_bool(matrix.column_major)}>"


def _config(m: int, n: int, k: int, warps_m: int, warps_n: int) -> SimtConfig:
    return SimtConfig(tile_m=m, tile_n=n, tile_k=k, warps_m=warps_m, warps_n=warps_n)


CONFIGS = (
    _config(128, 128, 8, 2, 2),
    _config(64, 128, 16, 2, 2),
    _config(64, 64, 16, 2, 2),
    _config(32, 128, 16, 2, 2),
    _config(32, 32, 32, 2, 1),
    _config(16, 128, 32, 1, 4),
    _config(128, 32, 16, 4, 1),
)
