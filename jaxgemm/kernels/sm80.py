"""The multistage kernel, for Ampere and Ada: cp.async, ldmatrix and mma.sync.

On Hopper it takes what wgmma cannot read: float32 with K contiguous in neither operand.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxgemm.kernels import float32_parts, mma, scheduling, triangle
from jaxgemm.kernels.arguments import Buffers
from jaxgemm.kernels.cost.table import Pipeline
from jaxgemm.kernels.mma import MmaConfig
from jaxgemm.problem import Algorithm, Problem, Ragged
from jaxgemm.runtime.launch import Launch
from jaxgemm.settings import Options
from jaxgemm.target import CACHE_LINE_BYTES, CHUNK_BYTES, Target

_UNALIGNED_CHUNKS_PER_THREAD = 2
_SPARE_REGISTERS = 64  # The fragments' registers are free after the mainloop.
# Sums wait in registers to be promoted. This limits a thread's accumulators times `tile_k`.
_MOST_PROMOTED = 64 * 32
_INTEGER_BLOCK_K = 128


@dataclass(frozen=True, kw_only=True)
class Sm80Config(MmaConfig):
    saved_fields = ("tile_m", "tile_n", "tile_k", "warps_m", "warps_n", "stages")
    can_gather = True
    can_quantize = True

    stages: int

    @classmethod
    def shipped(cls, family: str) -> Sequence["Sm80Config"]:
        return [replace(config, family=family) for config in CONFIGS]

    @classmethod
    def applies(cls, problem: Problem, options: Options) -> bool:
        """Serves the sm90 family only where wgmma needs a transposed copy or a ragged K."""
        if options.family == "sm80":
            return True
        if problem.bits != 32 or problem.groups:
            return problem.bits == 32 and problem.is_ragged(Ragged.K)
        is_strided = problem.a.column_major and problem.b.column_major
        in_parts = problem.algorithm in float32_parts.SCHEMES
        return is_strided and not (options.batch_invariant or in_parts or problem.symmetric)

    def mirrors(self, problem: Problem) -> bool:
        return triangle.suits(problem, self.tile_m, self.tile_n)

    def quantizing_refusal(self, problem: Problem, target: Target) -> str | None:
        if self.splits > 1 or self.uses_parts(problem):
            return "it cannot quantize a sum that it makes in parts"
        if self._ending_bytes(problem) > target.shared_bytes:
            return "it has too little shared memory to hold what it quantizes"
        return self.team(problem).refusal(problem)

    def problem_refusal(self, problem: Problem) -> str | None:
        if mma.sums_blocks(problem) and self.block_k(problem) < _INTEGER_BLOCK_K:
            return "it would round sums of integers more often than its family does"
        return super().problem_refusal(problem)

    def is_candidate(self, problem: Problem, target: Target) -> bool:
        """Hopper chooses among the configs timed on it. Other cards, and promoted sums of 8 bits,
        choose among those without spills."""
        has_fewer_sums = replace(self, family="sm80") in _WITH_FEWER_SUMS
        is_promoted = problem.algorithm == Algorithm.PROMOTED
        if target.capability == 90 and not (is_promoted and problem.bits == 8):
            # One block on each SM was measured slower for these.
            is_awkward = problem.is_ragged(Ragged.K) or (
                problem.bits == 32 and problem.a.column_major
            )
            return not (has_fewer_sums or (is_awkward and self.tile_n > 128))
        needs_registers = problem.has_weights or is_promoted
        return (needs_registers or not has_fewer_sums) and not self._may_spill(problem, target)

    def _may_spill(self, problem: Problem, target: Target) -> bool:
        """These limits are ptxas's, which takes more registers for each later architecture."""
        is_full, is_blackwell = self.accumulators >= self.registers // 2, target.capability >= 100
        if problem.has_weights:
            return is_full
        if problem.algorithm != Algorithm.PROMOTED:
            is_strided = problem.bits == 32 and problem.a.column_major and problem.b.column_major
            return is_full and is_strided and is_blackwell
        waiting, has_scales = self.accumulators * self.tile_k, any(problem.scales)
        # Each of many blocks gets fewer registers, and on Blackwell a gather takes the spare ones.
        is_cramped = self.blocks_per_sm(target) > 2 or (is_blackwell and any(problem.gathers))
        if has_scales and is_cramped:
            return waiting >= _MOST_PROMOTED
        if mma.sums_blocks(problem):  # With fewer warps, each thread addresses more copies.
            return waiting > _MOST_PROMOTED and self.warps < 8 and target.capability > 80
        return waiting > _MOST_PROMOTED and (has_scales or target.capability >= 89)

    def pipeline(self, problem: Problem, target: Target) -> Pipeline:
        unaligned_bytes = self.threads * _UNALIGNED_CHUNKS_PER_THREAD * CHUNK_BYTES
        return (
            super()
            .pipeline(problem, target)
            ._replace(
                stages=self.stages,
                shifted_lines=unaligned_bytes // CACHE_LINE_BYTES,
                spare_registers=_SPARE_REGISTERS,
            )
        )

    def _shared_bytes(self, stage_bytes: int, subtiles_bytes: int) -> int:
        return max(self.stages * stage_bytes, subtiles_bytes)

    @property
    def registers(self) -> int:
        return 256 if self.accumulators > 32 else 128

    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        tile = (self.tile_m, self.columns(problem), self.block_k(problem))
        sizes = (problem.m, problem.n, problem.k)
        edges = bool(problem.groups) or any(
            size % step for size, step in zip(sizes, tile, strict=True)
        )
        ends = _edges(problem) if edges else "kNowhere"
        launch = self._compose(
            problem,
            target,
            buffers,
            name="multistage",
            mainloop=f"MultistageMainloop<Mma, {self.stages}, Edges::{ends}>",
            schedule=scheduling.schedule(problem, buffers, target, self),
            edges=edges,
            has_slabs=problem.slabs > 1,
        )
        return replace(launch, checks={"Mainloop::kUnalignedChunks": _UNALIGNED_CHUNKS_PER_THREAD})


def _edges(problem: Problem) -> str:
    """Returns where the operands' stored rows end (tile/copy/aligned.cuh)."""
    is_cut = any(
        x.inner * x.bits % (8 * CHUNK_BYTES) and not x.padded for x in (problem.a, problem.b)
    )
    return "kAnywhere" if is_cut else "kBetweenChunks"


def _config(m: int, n: int, k: int, warps_m: int, warps_n: int, stages: int) -> Sm80Config:
    return Sm80Config(tile_m=m, tile_n=n, tile_k=k, warps_m=warps_m, warps_n=warps_n, stages=stages)


# Eight warps leave registers for promoted sums and for scales, on a tile that spares L2.
_WITH_FEWER_SUMS = (_config(128, 128, 64, 2, 4, 3), _config(128, 128, 32, 2, 4, 4))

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
    *_WITH_FEWER_SUMS,
)
