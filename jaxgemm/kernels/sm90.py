"""The family for Hopper: TMA and wgmma in persistent blocks (kernel/sm90_gemm.cuh)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxgemm.kernels import arguments, consumers, fusion, scheduling, tma
from jaxgemm.kernels.config import Buffers
from jaxgemm.kernels.tensor import TensorConfig
from jaxgemm.problem import CHUNK_BYTES, LINE_BYTES, Problem, Ragged, ceil_div, round_up
from jaxgemm.runtime.launch import Launch
from jaxgemm.target import KIB, Target

_THREADS = 384
_WARPGROUP_SIZE = tma.WARPS_PER_GROUP * arguments.WARP_SIZE
PANEL = 64  # 16-bit elements in a line of an operand's shared tile: the 128 bytes of the swizzle.
_BUFFER_BYTES = 16 * KIB  # One staging buffer for each of the eight consumer warps.
_BARRIER_BYTES_PER_STAGE = 16
_MAX_STAGES = 12
_WIDEST_WGMMA = 256
# More of these in flight slow a stream from memory down.
_LARGE_STAGE_BYTES, _MAX_LARGE_STAGES = 32 * KIB, 5
_MAX_BUFFERS = 4
_WELL_REUSED = 4096  # The M and N from which each operand is read many times.
MOST_STAGED_INPUTS = 2  # Their buffers must leave room for three stages.
_TILES_PER_SHORT_LIVED_BLOCK = 4

# By the most accumulators a thread: the consumers' registers, and how many unaligned chunks the
# producer can hold with the rest.
_REGISTER_BUDGETS = {96: (168, 8), 128: (192, 4), 176: (224, 1), 192: (232, 1)}
_PAIRED_REGISTER_BUDGET = (80, 4)
# The accumulators and fused inputs that a thread can hold without spilling.
_MOST_VALUES, _MOST_PAIRED_VALUES = 200, 48
_MOST_MAINLOOP_VALUES = 212


class Memory(NamedTuple):
    stages: int
    staging_buffers: int
    nbytes: int


@dataclass(frozen=True, kw_only=True)
class Sm90Config(TensorConfig):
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
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def groups(self) -> int:
        """The number of consumer warpgroups that share a tile."""
        return 1 if self.pingpong else 2

    @property
    def accumulators(self) -> int:
        return self.tile_m * self.tile_n // (self.groups * _WARPGROUP_SIZE)

    def blocks_per_sm(self, target: Target) -> int:
        return 2 if self.paired else 1

    def problem_refusal(self, problem: Problem) -> str | None:
        if problem.products > 1 and (self.transposed or self.tile_n % PANEL):
            return "its tile does not divide into two products"
        if not (self.transposed or tma.can_stage(problem, self.columns(problem))):
            return "its tile ends in a piece that is too narrow for a result of one byte"
        return self._operand_refusal(self.seen(problem)) or super().problem_refusal(problem)

    def _operand_refusal(self, seen: Problem) -> str | None:
        if seen.b.bits < seen.a.bits:
            return "it has the weights on the side that wgmma cannot take from registers"
        if seen.is_ragged(Ragged.DEPTH) and seen.bits != 16:
            return "wgmma cannot read these operands along ragged K"
        if self.tile_k > PANEL and not seen.has_weights:
            return "its blocks of K are only for quantized weights"
        if self.tile_n > _WIDEST_WGMMA and consumers.consumer(seen) != consumers.Consumer.PLAIN:
            return "its tile is too wide for these operands"
        most = _MOST_PAIRED_VALUES if self.paired else _MOST_MAINLOOP_VALUES
        if self.accumulators + self._mainloop_registers(seen) > most:
            return "it has too few registers for these operands"
        return None

    def seen(self, problem: Problem) -> Problem:
        """As the kernel has it."""
        return problem.transposed() if self.transposed else problem

    def span(self, problem: Problem) -> tuple[int, int]:
        rows, columns = self._seen_span(problem)
        return (columns, rows) if self.transposed else (rows, columns)

    def _seen_span(self, problem: Problem) -> tuple[int, int]:
        return self.tile_m * self.cluster_m, self.columns(problem) * self.cluster_n

    def turned(self, problem: Problem) -> tuple[bool, bool]:
        a, b = consumers.turned(self.seen(problem))
        return (b, a) if self.transposed else (a, b)

    def _mainloop_registers(self, problem: Problem) -> int:
        tile = self.tile_m, self.tile_n, self.depth(problem)
        return consumers.registers(problem, tile, self.groups)

    def column_major_panel(self, products: int = 1) -> int:
        """The elements in a line of a column-major B's shared tile. Whole panels are loaded, so it
        takes narrow ones where they waste less."""
        return PANEL // 2 if 0 < self.tile_n // products % PANEL <= PANEL // 2 else PANEL

    @property
    def unaligned_lines_per_pass(self) -> int:
        _, chunks_per_thread = self.register_budget()
        return _WARPGROUP_SIZE * chunks_per_thread * CHUNK_BYTES // LINE_BYTES

    @property
    def spare_registers(self) -> int:
        """How many a fused function's inputs can have before the consumers spill."""
        return (_MOST_PAIRED_VALUES if self.paired else _MOST_VALUES) - self.accumulators

    def register_budget(self, others: int = 0) -> tuple[int, int]:
        if self.paired:
            return _PAIRED_REGISTER_BUDGET
        wanted = min(self.accumulators + others, max(_REGISTER_BUDGETS))
        return next(budget for most, budget in _REGISTER_BUDGETS.items() if wanted <= most)

    def memory(self, problem: Problem, target: Target) -> Memory:
        inputs = len(self.staged_inputs(problem))
        room = target.shared_bytes_each(self.blocks_per_sm(target)) - inputs * _BUFFER_BYTES
        b_rows = round_up(self.tile_n, self._b_panel(problem) if problem.b.column_major else 1)
        row_bits = self.tile_m * problem.a.bits + b_rows * problem.b.bits
        stage_bytes = row_bits * self.depth(problem) // 8 + _BARRIER_BYTES_PER_STAGE
        is_large = stage_bytes >= _LARGE_STAGE_BYTES or self.tile_k > PANEL
        most = _MAX_LARGE_STAGES if is_large else _MAX_STAGES
        stages = min((room - 2 * _BUFFER_BYTES) // stage_bytes, most)
        if self._stages_whole_tiles(problem):
            stages = 3
        elif stages < 4:  # Then a stage is worth more than a second buffer.
            stages = (room - _BUFFER_BYTES) // stage_bytes
        wanted = _MAX_BUFFERS if problem.has_aligned_results else 1
        buffers = min((room - stages * stage_bytes) // _BUFFER_BYTES, wanted)
        return Memory(stages, buffers, stages * stage_bytes + (inputs + buffers) * _BUFFER_BYTES)

    def _stages_whole_tiles(self, problem: Problem) -> bool:
        """Whether to give a stage for buffers, so that no consumer waits for its stores to drain.
        Three stages suffice where nearly all loads hit L2."""
        is_largest = (self.tile_m, self.tile_n, self.pingpong) == (128, 256, False)
        is_plain = not (problem.fusion or problem.groups) and problem.a.bits == problem.b.bits == 16
        return is_largest and is_plain and min(problem.m, problem.n) >= _WELL_REUSED

    def staged_inputs(self, problem: Problem) -> list[int]:
        return fusion.stageable(problem)[: 1 if self.paired else MOST_STAGED_INPUTS]

    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        if self.transposed:
            problem, buffers = problem.transposed(), buffers.transposed()
        span, cluster = self._seen_span(problem), (self.cluster_m, self.cluster_n)
        schedule = scheduling.schedule(problem, buffers, target, self, cluster)
        memory = self.memory(problem, target)
        a_box, b_box = self._operand_boxes(problem)
        producer = {
            "operands": self._operands(problem, buffers),
            **tma.operand_views(
                problem, buffers, (a_box, b_box), span, self.depth(problem), target
            ),
        }
        staged = {i: tma.piece(problem, problem.inputs[i]) for i in self.staged_inputs(problem)}
        fused = fusion.fused(problem, buffers, staged)
        stores = self._stores(problem, buffers, memory, target)
        boxes = {"Producer::CopyA": a_box, "Producer::CopyB": b_box}
        boxes |= {name: store.box for name, store in stores.items() if store.box}
        manner = "pingpong" if self.pingpong else "cooperative"
        return Launch(
            entry=f"jaxgemm_sm90_{self.tile_m}x{self.tile_n}_{manner}",
            arch=f"{target.arch}a",
            header="kernel/sm90_gemm.cuh",
            definitions=fused.definitions + self._definitions(problem, schedule, memory, stores),
            arguments={
                "scheduler": schedule.argument,
                "producer": producer,
                "epilogue": {
                    "fusion": fused.argument,
                    "stores": [store.argument for store in stores.values()],
                },
            },
            blocks=self._blocks(problem, schedule.tiles, target),
            threads=_THREADS,
            shared_bytes=memory.nbytes,
            cluster=self.cluster,
            blocks_per_sm=self.blocks_per_sm(target),
            checks={
                f"{user}::kBox{axis}": extent
                for user, box in boxes.items()
                for axis, extent in zip(("Inner", "Outer"), box, strict=True)
            },
        )

    def _blocks(self, problem: Problem, tiles: int, target: Target) -> int:
        clusters = target.clusters(self.cluster) * self.blocks_per_sm(target)
        if not self.persistent:
            clusters = max(clusters, ceil_div(tiles, _TILES_PER_SHORT_LIVED_BLOCK))
        elif not (self.pingpong or problem.groups):
            # No more blocks than the same number of waves needs. Equal waves stay in step in L2.
            clusters = ceil_div(tiles, ceil_div(tiles, clusters))
        return min(tiles, clusters) * self.cluster

    def _stores(
        self, problem: Problem, buffers: Buffers, memory: Memory, target: Target
    ) -> dict[str, tma.Store]:
        """By their names in C++."""
        is_short_of_registers = self.paired or self.accumulators == max(_REGISTER_BUDGETS)
        stores = tma.stores(
            problem,
            buffers,
            target,
            columns=self.columns(problem),
            turns=memory.staging_buffers,
            lines=4 if is_short_of_registers else 8,
        )
        return {f"Store{number}": store for number, store in enumerate(stores)}

    def _definitions(
        self,
        problem: Problem,
        schedule: scheduling.Schedule,
        memory: Memory,
        stores: dict[str, tma.Store],
    ) -> str:
        others = max(fusion.registers(problem), self._mainloop_registers(problem))
        registers, chunks = self.register_budget(others)
        (a_panel, _), (b_panel, _) = self._operand_boxes(problem)
        consumer = f"{consumers.consumer(problem)}<A, B, Blocks, {self.groups}>"
        aliases = "".join(f"using {name} = {store.type};\n" for name, store in stores.items())
        return f"""\
{self._scaled_tiles(problem, (a_panel,), (b_panel,))}\
using Blocks = Cluster<{self.cluster_m}, {self.cluster_n}>;
using Producer = TmaProducer<A, B, Blocks, {memory.stages}, {chunks}>;
{aliases}\
using Kernel = Sm90Gemm<
    {schedule.type}, Producer, {consumer},
    Epilogue<Fused, {", ".join(stores)}>, {registers}>;
"""

    def _b_panel(self, problem: Problem) -> int:
        if problem.b.column_major:
            return self.column_major_panel(problem.products)
        return LINE_BYTES // problem.b.dtype.itemsize

    def _operand_boxes(self, problem: Problem) -> tuple[tma.Box, tma.Box]:
        a, depth = problem.a, self.depth(problem)
        a_length, a_lines = (self.tile_m, depth) if a.column_major else (depth, self.tile_m)
        a_panel = math.gcd(a.stored(a_length), LINE_BYTES // a.dtype.itemsize)
        b_lines = depth if problem.b.column_major else self.columns(problem)
        return (
            (a_panel, a_lines // self.cluster_n),
            (self._b_panel(problem), b_lines // self.cluster_m),
        )


def _tiles(m: int, widths: tuple[int, ...], **fields: Any) -> list[Sm90Config]:
    return [
        Sm90Config(tile_m=m, tile_n=n, transposed=transposed, **fields)
        for n in widths
        for transposed in (False, True)
    ]


CONFIGS = (
    *_tiles(64, (16, 32, 48, 64, 96, 128, 256), pingpong=True),
    *_tiles(128, (64, 128, 144, 160, 176, 192), pingpong=True),
    *_tiles(192, (64, 80, 96, 112, 128), pingpong=True),
    *_tiles(128, (48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)),
    *_tiles(256, (96, 128, 144, 160, 176)),
    # Pairs of blocks share the larger operand.
    *_tiles(64, (64, 256), pingpong=True, cluster_m=2),
    *_tiles(128, (128, 160, 176, 192), pingpong=True, cluster_m=2),
    *_tiles(128, (96, 160, 192, 208, 224, 240, 256), cluster_m=2),
    *_tiles(128, (64, 128), cluster_n=2),
    *_tiles(256, (64, 128, 144, 160, 176, 192), cluster_n=2),
    # Wider than one wgmma. They draw the least power, since they load the least for each product.
    *_tiles(128, (320, 384), cluster_m=2),
    # Fours leave some SMs unused, but free middling tiles from the limit of L2's bandwidth.
    *_tiles(64, (96, 144, 192), pingpong=True, cluster_m=4),
    *_tiles(128, (144, 160), cluster_m=2, cluster_n=2),
    # For problems that wait on memory.
    *_tiles(128, (16, 32, 64), paired=True),
    *_tiles(64, (64,), pingpong=True, paired=True),
    *_tiles(64, (64,), pingpong=True, paired=True, persistent=False),
    *_tiles(128, (64,), paired=True, persistent=False),
    *_tiles(128, (128,), pingpong=True, persistent=False),
    # Quantized weights are small, so a block of them must be deep to be worth its barriers.
    *_tiles(128, (16, 32, 64), tile_k=128),
)
