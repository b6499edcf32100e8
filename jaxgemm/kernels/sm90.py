"""The family for Hopper: TMA and wgmma in persistent blocks (kernel/sm90_gemm.cuh)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxgemm.kernels import arguments
from jaxgemm.kernels.arguments import cuda_bool, cuda_type
from jaxgemm.kernels.config import Buffers, Config
from jaxgemm.problem import CHUNK_BYTES, LINE_BYTES, Matrix, Problem, ceil_div, round_up
from jaxgemm.runtime.launch import Launch
from jaxgemm.target import KIB, Target

_THREADS = 384
_WARPGROUP_SIZE = 128
WGMMA_ROWS = 64
PANEL = 64  # Elements in a line of an operand's shared tile: the 128 bytes of the swizzle.
_BUFFER_BYTES = 16 * KIB  # One staging buffer for each of the eight consumer warps.
_BARRIER_BYTES_PER_STAGE = 16
_MAX_STAGES = 12
_TILES_PER_SHORT_LIVED_BLOCK = 4

# By the most accumulators a thread: the consumers' registers, and how many unaligned chunks the
# producer can hold with the rest.
_REGISTER_BUDGETS = {96: (168, 8), 128: (192, 4), 176: (224, 1), 192: (232, 1)}
_PAIRED_REGISTER_BUDGET = (80, 4)

# Hopper's encodings of L2 eviction policies. The default is not what `createpolicy` makes of
# evict_normal, which halves the bandwidth of L2 hits.
_EVICT_NORMALLY, _EVICT_FIRST, _EVICT_LAST = 0x1000 << 48, 0x12F0 << 48, 0x14F0 << 48


class Memory(NamedTuple):
    stages: int
    staging_buffers: int
    nbytes: int


@dataclass(frozen=True, kw_only=True)
class Sm90Config(Config):
    family = "sm90"

    pingpong: bool = False
    cluster_m: int = 1
    cluster_n: int = 1
    # Computes out.T = b @ a.T, to which the tile and the cluster then refer. wgmma's M comes in
    # steps of 64 and its N in steps of 16, so this decides which axis gets the finer steps.
    transposed: bool = False
    paired: bool = False  # Two blocks share an SM, which doubles the producers.
    # SMs get unequal shares of the memory's bandwidth. Blocks that exit after a few tiles let the
    # hardware even that out.
    persistent: bool = True

    @property
    def groups(self) -> int:
        """The number of consumer warpgroups that share a tile."""
        return 1 if self.pingpong else 2

    @property
    def accumulators(self) -> int:
        return self.tile_m * self.tile_n // (self.groups * _WARPGROUP_SIZE)

    def blocks_per_sm(self, target: Target) -> int:
        return 2 if self.paired else 1

    @property
    def column_major_panel(self) -> int:
        """The elements in a line of a column-major B's shared tile. Whole panels are loaded, so it
        takes narrow ones where they waste less."""
        return PANEL // 2 if 0 < self.tile_n % PANEL <= PANEL // 2 else PANEL

    @property
    def unaligned_lines_per_pass(self) -> int:
        _, chunks_per_thread = self.register_budget
        return _WARPGROUP_SIZE * chunks_per_thread * CHUNK_BYTES // LINE_BYTES

    @property
    def register_budget(self) -> tuple[int, int]:
        if self.paired:
            return _PAIRED_REGISTER_BUDGET
        return next(
            budget for most, budget in _REGISTER_BUDGETS.items() if self.accumulators <= most
        )

    def memory(self, b_column_major: bool, target: Target) -> Memory:
        room = target.shared_bytes_each(self.blocks_per_sm(target))
        b_rows = round_up(self.tile_n, self.column_major_panel) if b_column_major else self.tile_n
        stage_bytes = (self.tile_m + b_rows) * LINE_BYTES + _BARRIER_BYTES_PER_STAGE
        stages = min((room - 2 * _BUFFER_BYTES) // stage_bytes, _MAX_STAGES)
        if stages < 4:  # Then a stage is worth more than a second buffer.
            stages = (room - _BUFFER_BYTES) // stage_bytes
        buffers = min((room - stages * stage_bytes) // _BUFFER_BYTES, 4)
        return Memory(stages, buffers, stages * stage_bytes + buffers * _BUFFER_BYTES)

    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        if self.transposed:
            problem, buffers = problem.transposed(), Buffers(buffers.b, buffers.a, buffers.out)
        a, b, out = problem.a, problem.b, problem.out
        cluster = self.cluster_m * self.cluster_n
        span_m, span_n = self.tile_m * self.cluster_m, self.tile_n * self.cluster_n
        clusters = target.clusters(cluster) * self.blocks_per_sm(target)
        tiles, scheduler = arguments.schedule(problem, span_m, span_n, self.tile_k, clusters)
        if not self.persistent:
            clusters = max(clusters, ceil_div(tiles, _TILES_PER_SHORT_LIVED_BLOCK))
        elif not self.pingpong:
            # No more blocks than the same number of waves needs. Equal waves stay in step in L2.
            clusters = ceil_div(tiles, ceil_div(tiles, clusters))
        memory = self.memory(b.column_major, target)
        boxes = {
            "Producer::CopyA": (PANEL, self._lines(a, self.tile_m) // self.cluster_n),
            "Producer::CopyB": (
                self._b_panel(b),
                self._lines(b, self.tile_n) // self.cluster_m,
            ),
            "Store": self._output_box(out),
        }
        a_box, b_box, out_box = boxes.values()
        a_policy, b_policy, out_policy = _cache_policies(
            problem, span_m, span_n, out_box[0], target
        )
        schedule = "pingpong" if self.pingpong else "cooperative"
        return Launch(
            entry=f"jaxgemm_sm90_{self.tile_m}x{self.tile_n}_{schedule}",
            arch=f"{target.arch}a",
            header="kernel/sm90_gemm.cuh",
            definitions=self._definitions(problem, memory),
            arguments={
                "scheduler": scheduler,
                "producer": {
                    "a": arguments.mapped_tensor(a, buffers.a, a_box, a_policy, const=True),
                    "b": arguments.mapped_tensor(b, buffers.b, b_box, b_policy, const=True),
                    "blocks_per_layer": arguments.divisor(ceil_div(problem.k, self.tile_k)),
                },
                "out": arguments.mapped_tensor(out, buffers.out, out_box, out_policy, const=False),
            },
            blocks=min(tiles, clusters) * cluster,
            threads=_THREADS,
            shared_bytes=memory.nbytes,
            cluster=cluster,
            blocks_per_sm=self.blocks_per_sm(target),
            checks={
                f"{user}::kBox{axis}": extent
                for user, box in boxes.items()
                for axis, extent in zip(("Inner", "Outer"), box, strict=True)
            },
        )

    def _definitions(self, problem: Problem, memory: Memory) -> str:
        a, b, out = problem.a, problem.b, problem.out
        registers, chunks = self.register_budget
        depth, panel = self.tile_k, self._b_panel(b)
        return f"""\
using A = OperandTile<{cuda_type(a)}, {self.tile_m}, {depth}, {cuda_bool(a.column_major)}, {PANEL}>;
using B = OperandTile<{cuda_type(b)}, {self.tile_n}, {depth}, {cuda_bool(b.column_major)}, {panel}>;
using Blocks = Cluster<{self.cluster_m}, {self.cluster_n}>;
using Producer = TmaProducer<A, B, Blocks, {memory.stages}, {chunks}>;
using OutputPiece = Piece<{cuda_type(out)}, B::kRows, {cuda_bool(out.column_major)}, true>;
using Store = TmaStore<OutputPiece, {memory.staging_buffers}>;
using Kernel = Sm90Gemm<
    BandScheduler<A::kRows, B::kRows, Blocks>,
    Producer, WgmmaConsumer<A, B, Blocks, {self.groups}>, Epilogue<Store>, {registers}>;
"""

    def _b_panel(self, b: Matrix) -> int:
        return self.column_major_panel if b.column_major else PANEL

    def _lines(self, operand: Matrix, rows: int) -> int:
        return self.tile_k if operand.column_major else rows

    def _output_box(self, out: Matrix) -> tuple[int, int]:
        line = LINE_BYTES // out.dtype.itemsize
        grain = math.gcd(line, self.tile_n)
        return (line, grain) if out.column_major else (grain, WGMMA_ROWS)


def _cache_policies(
    problem: Problem, span_m: int, span_n: int, out_box_inner: int, target: Target
) -> list[int]:
    """For a, b and out: what passes through L2 once should not push out what is needed again."""
    l2 = target.l2_bytes
    operands = (problem.a, problem.b)
    policies = [_EVICT_NORMALLY] * 2
    for index, read_once in enumerate((problem.n <= span_n, problem.m <= span_m)):
        other = operands[1 - index]
        if read_once and operands[index].nbytes > l2 and other.nbytes <= l2 // 2:
            policies[index] = _EVICT_FIRST
            policies[1 - index] = _EVICT_LAST if other.nbytes <= l2 // 12 else _EVICT_NORMALLY
    # A line that leaves L2 half written costs memory a second visit.
    out = problem.out
    whole_lines = out.alignment == out_box_inner * out.dtype.itemsize == LINE_BYTES
    return [*policies, _EVICT_FIRST if whole_lines and out.nbytes > l2 else _EVICT_NORMALLY]


def _tiles(m: int, widths: tuple[int, ...], **fields: Any) -> list[Sm90Config]:
    return [
        Sm90Config(tile_m=m, tile_n=n, transposed=transposed, **fields)
        for n in widths
        for transposed in (False, True)
    ]


CONFIGS = (
    *_tiles(64, (16, 32, 48, 64, 96, 128, 256), pingpong=True),
    *_tiles(128, (64, 128, 144, 160, 176, 192), pingpong=True),
    *_tiles(128, (48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)),
    *_tiles(256, (96, 128, 144, 160, 176)),
    # Pairs of blocks share the larger operand.
    *_tiles(64, (64, 256), pingpong=True, cluster_m=2),
    *_tiles(128, (128, 160, 176, 192), pingpong=True, cluster_m=2),
    *_tiles(128, (96, 160, 192, 208, 224, 240, 256), cluster_m=2),
    *_tiles(128, (64, 128), cluster_n=2),
    *_tiles(256, (64, 128, 144, 160, 176, 192), cluster_n=2),
    # Fours leave some SMs unused, but free middling tiles from the limit of L2's bandwidth.
    *_tiles(64, (96, 144, 192), pingpong=True, cluster_m=4),
    *_tiles(128, (144, 160), cluster_m=2, cluster_n=2),
    # For problems that wait on memory.
    *_tiles(128, (16, 32, 64), paired=True),
    *_tiles(64, (64,), pingpong=True, paired=True),
    *_tiles(64, (64,), pingpong=True, paired=True, persistent=False),
    *_tiles(128, (128,), pingpong=True, persistent=False),
)
