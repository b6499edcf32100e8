"""The family for Ampere and Ada: cp.async, ldmatrix and mma.sync (kernel/sm80_gemm.cuh)."""

from dataclasses import dataclass

from jaxgemm.kernels import arguments
from jaxgemm.kernels.arguments import WARP_SIZE, cuda_bool, cuda_type
from jaxgemm.kernels.config import Buffers, Config
from jaxgemm.problem import CHUNK_BYTES, LINE_BYTES, Problem, ceil_div
from jaxgemm.runtime.launch import Launch
from jaxgemm.target import KIB, Target

SHARE_OF_HOPPER_PEAK = 0.62  # What mma.sync reaches there.
_REGISTERS_PER_SM = 65536
_UNALIGNED_CHUNKS_PER_THREAD = 2


@dataclass(frozen=True, kw_only=True)
class Sm80Config(Config):
    family = "sm80"

    warps_m: int
    warps_n: int
    stages: int

    @property
    def threads(self) -> int:
        return self.warps_m * self.warps_n * WARP_SIZE

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.tile_m + self.tile_n) * self.tile_k * 2

    @property
    def unaligned_lines_per_pass(self) -> int:
        return self.threads * _UNALIGNED_CHUNKS_PER_THREAD * CHUNK_BYTES // LINE_BYTES

    def blocks_per_sm(self, target: Target) -> int:
        accumulators = self.tile_m * self.tile_n // self.threads
        registers = 256 if accumulators > 32 else 128
        by_registers = _REGISTERS_PER_SM // (registers * self.threads)
        fits = range(1, by_registers + 1)
        return sum(self.shared_bytes <= target.shared_bytes_each(blocks) for blocks in fits)

    def refusal(self, target: Target) -> str | None:
        if self.shared_bytes > target.shared_bytes:
            return (
                f"it needs {self.shared_bytes // KIB} KiB of shared memory, "
                f"and {target.name} has {target.shared_bytes // KIB} KiB"
            )
        return None

    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        a, b, out = problem.a, problem.b, problem.out
        tile = (self.tile_m, self.tile_n, self.tile_k)
        edges = any(
            size % step for size, step in zip((a.rows, b.rows, a.columns), tile, strict=True)
        )
        blocks_per_sm = self.blocks_per_sm(target)
        tiles, scheduler = arguments.schedule(problem, *tile, target.sm_count * blocks_per_sm)
        definitions = f"""\
using A = OperandTile<{cuda_type(a)}, {self.tile_m}, {self.tile_k}, {cuda_bool(a.column_major)}>;
using B = OperandTile<{cuda_type(b)}, {self.tile_n}, {self.tile_k}, {cuda_bool(b.column_major)}>;
using Mma = WarpMma<A, B, {self.warps_m}, {self.warps_n}>;
constexpr bool kEdges = {cuda_bool(edges)};
using Kernel = Sm80Gemm<
    BandScheduler<A::kRows, B::kRows, Cluster<1, 1>>,
    MultistageMainloop<Mma, {self.stages}, kEdges, {_UNALIGNED_CHUNKS_PER_THREAD}>,
    Epilogue<VectorStore<Piece<{cuda_type(out)}, Mma::kColumns, false, false>, kEdges>>>;
"""
        return Launch(
            entry=f"jaxgemm_sm80_{self.tile_m}x{self.tile_n}x{self.tile_k}",
            arch=target.arch,
            header="kernel/sm80_gemm.cuh",
            definitions=definitions,
            arguments={
                "scheduler": scheduler,
                "mainloop": {
                    "a": arguments.tensor(a, buffers.a, const=True),
                    "b": arguments.tensor(b, buffers.b, const=True),
                    "blocks_per_layer": arguments.divisor(ceil_div(problem.k, self.tile_k)),
                },
                "out": arguments.tensor(out, buffers.out, const=False),
            },
            blocks=tiles,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            blocks_per_sm=blocks_per_sm,
        )


def _config(m: int, n: int, k: int, warps_m: int, warps_n: int, stages: int) -> Sm80Config:
    return Sm80Config(tile_m=m, tile_n=n, tile_k=k, warps_m=warps_m, warps_n=warps_n, stages=stages)


CONFIGS = (
    _config(128, 256, 64, 2, 4, 3),
    _config(128, 256, 32, 2, 4, 4),
    _config(128, 128, 32, 2, 2, 3),
    _config(128, 64, 64, 2, 2, 3),
    _config(64, 128, 64, 2, 2, 3),
    _config(64, 64, 64, 2, 2, 3),
    _config(32, 64, 64, 2, 2, 4),
    _config(16, 128, 64, 1, 4, 3),
    _config(128, 16, 64, 4, 1, 3),
)
