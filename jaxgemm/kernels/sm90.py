"""The family for Hopper: TMA and wgmma in persistent blocks (kernel/sm90_gemm.cuh)."""

import math
from dataclasses import dataclass

from jaxgemm.kernels import arguments
from jaxgemm.kernels.arguments import cuda_bool, cuda_type
from jaxgemm.kernels.config import Buffers, Config
from jaxgemm.problem import Matrix, Problem, ceil_div, round_up
from jaxgemm.runtime.launch import Launch
from jaxgemm.target import KIB, Target

_THREADS = 384
_WARPGROUP_SIZE = 128
_PANEL = 64  # Elements in a line of an operand's shared tile: the 128 bytes of the swizzle.
_LINE_BYTES = 128
_BUFFER_BYTES = 16 * KIB  # One staging buffer for each of the eight consumer warps.
_BARRIER_BYTES_PER_STAGE = 16
_MAX_STAGES = 12


@dataclass(frozen=True, kw_only=True)
class Sm90Config(Config):
    family = "sm90"

    pingpong: bool = False
    cluster_m: int = 1
    cluster_n: int = 1
    # Computes out.T = b @ a.T, to which the tile and the cluster then refer. wgmma's M comes in
    # steps of 64 and its N in steps of 16, so this decides which axis gets the finer steps.
    transposed: bool = False

    @property
    def groups(self) -> int:
        """The number of consumer warpgroups that share a tile."""
        return 1 if self.pingpong else 2

    @property
    def accumulators(self) -> int:
        return self.tile_m * self.tile_n // (self.groups * _WARPGROUP_SIZE)

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def memory(self, b: Matrix, target: Target) -> tuple[int, int, int]:
        """The number of stages, of staging buffers, and of bytes that they take."""
        b_rows = round_up(self.tile_n, _PANEL) if b.column_major else self.tile_n
        stage_bytes = (self.tile_m + b_rows) * _LINE_BYTES + _BARRIER_BYTES_PER_STAGE
        stages = min((target.shared_bytes - 2 * _BUFFER_BYTES) // stage_bytes, _MAX_STAGES)
        if stages < 4:  # Then a stage is worth more than a second buffer.
            stages = (target.shared_bytes - _BUFFER_BYTES) // stage_bytes
        buffers = min((target.shared_bytes - stages * stage_bytes) // _BUFFER_BYTES, 4)
        return stages, buffers, stages * stage_bytes + buffers * _BUFFER_BYTES

    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        if self.transposed:
            problem, buffers = problem.transposed(), Buffers(buffers.b, buffers.a, buffers.out)
        a, b, out = problem.a, problem.b, problem.out
        cluster = self.cluster_m * self.cluster_n
        clusters = target.sm_count // cluster
        tiles, scheduler = arguments.schedule(
            problem,
            self.tile_m * self.cluster_m,
            self.tile_n * self.cluster_n,
            self.tile_k,
            clusters,
        )
        stages, staging_buffers, shared_bytes = self.memory(b, target)
        boxes = {
            "Producer::CopyA": self._operand_box(a, self.tile_m, self.cluster_n),
            "Producer::CopyB": self._operand_box(b, self.tile_n, self.cluster_m),
            "Store": self._output_box(out),
        }
        a_box, b_box, out_box = boxes.values()
        schedule = "pingpong" if self.pingpong else "cooperative"
        return Launch(
            entry=f"jaxgemm_sm90_{self.tile_m}x{self.tile_n}_{schedule}",
            arch=f"{target.arch}a",
            header="kernel/sm90_gemm.cuh",
            definitions=self._definitions(problem, stages, staging_buffers),
            arguments={
                "scheduler": scheduler,
                "producer": {
                    "a": arguments.mapped_tensor(a, buffers.a, a_box, const=True),
                    "b": arguments.mapped_tensor(b, buffers.b, b_box, const=True),
                    "blocks_per_layer": arguments.divisor(ceil_div(problem.k, self.tile_k)),
                },
                "out": arguments.mapped_tensor(out, buffers.out, out_box, const=False),
            },
            blocks=min(tiles, clusters) * cluster,
            threads=_THREADS,
            shared_bytes=shared_bytes,
            cluster=cluster,
            checks={
                f"{user}::kBox{axis}": extent
                for user, box in boxes.items()
                for axis, extent in zip(("Inner", "Outer"), box, strict=True)
            },
        )

    def _definitions(self, problem: Problem, stages: int, staging_buffers: int) -> str:
        a, b, out = problem.a, problem.b, problem.out
        # What the consumers leave the producer limits how many unaligned chunks it can hold.
        registers, batch = next(
            (registers, batch)
            for most, registers, batch in ((96, 168, 8), (128, 192, 4), (192, 232, 1))
            if self.accumulators <= most
        )
        depth = self.tile_k
        return f"""\
using A = OperandTile<{cuda_type(a)}, {self.tile_m}, {depth}, {cuda_bool(a.column_major)}, {_PANEL}>;
using B = OperandTile<{cuda_type(b)}, {self.tile_n}, {depth}, {cuda_bool(b.column_major)}, {_PANEL}>;
using Blocks = Cluster<{self.cluster_m}, {self.cluster_n}>;
using Producer = TmaProducer<A, B, Blocks, {stages}, {batch}>;
using Store = TmaStore<
    Piece<{cuda_type(out)}, B::kRows, {cuda_bool(out.column_major)}, true>, {staging_buffers}>;
using Kernel = Sm90Gemm<
    BandScheduler<A::kRows, B::kRows, Blocks>,
    Producer, WgmmaConsumer<A, B, Blocks, {self.groups}>, Epilogue<Store>, {registers}>;
"""

    def _operand_box(self, operand: Matrix, rows: int, sharers: int) -> tuple[int, int]:
        return _PANEL, (self.tile_k if operand.column_major else rows) // sharers

    def _output_box(self, out: Matrix) -> tuple[int, int]:
        line = _LINE_BYTES // out.dtype.itemsize
        grain = math.gcd(line, self.tile_n)
        return (line, grain) if out.column_major else (grain, 16)
