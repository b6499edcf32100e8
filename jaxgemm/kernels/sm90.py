"""The family for Hopper: TMA and wgmma in persistent blocks (kernel/sm90_gemm.cuh)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxgemm.kernels import arguments, fusion
from jaxgemm.kernels.arguments import cuda_bool, cuda_type, operand_tile
from jaxgemm.kernels.config import Buffers, Config
from jaxgemm.problem import CHUNK_BYTES, LINE_BYTES, Input, Matrix, Problem, ceil_div, round_up
from jaxgemm.runtime.launch import Argument, Launch
from jaxgemm.target import KIB, Target

_THREADS = 384
_WARPS_PER_GROUP = 4
_WARPGROUP_SIZE = _WARPS_PER_GROUP * arguments.WARP_SIZE
WGMMA_ROWS = 64
PANEL = 64  # Elements in a line of an operand's shared tile: the 128 bytes of the swizzle.
_BUFFER_BYTES = 16 * KIB  # One staging buffer for each of the eight consumer warps.
_BARRIER_BYTES_PER_STAGE = 16
_SHORTEST_SWIZZLE_BYTES = 32
_MAX_STAGES = 12
_WELL_REUSED = 4096  # The M and N from which each operand is read many times.
MOST_STAGED_INPUTS = 2  # Their buffers must leave room for three stages.
_TILES_PER_SHORT_LIVED_BLOCK = 4

# By the most accumulators a thread: the consumers' registers, and how many unaligned chunks the
# producer can hold with the rest.
_REGISTER_BUDGETS = {96: (168, 8), 128: (192, 4), 176: (224, 1), 192: (232, 1)}
_PAIRED_REGISTER_BUDGET = (80, 4)
_MOST_PAIRED_VALUES = 48
_SLACK_REGISTERS = 8

# Hopper's encodings of L2 eviction policies. The default is not what `createpolicy` makes of
# evict_normal, which halves the bandwidth of L2 hits.
_EVICT_NORMALLY, _EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48

Box = tuple[int, int]  # What one TMA instruction moves: the length of a line, and how many.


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

    def fusion_refusal(self, problem: Problem) -> str | None:
        if problem.products > 1 and (self.transposed or self.tile_n % PANEL):
            return "its tile does not divide into two products"
        narrowest = min(x.dtype.itemsize for x in problem.results)
        if not self.transposed and self._grain(problem) * narrowest < _SHORTEST_SWIZZLE_BYTES:
            return "its tile ends in a piece that is too narrow for a result of one byte"
        return None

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
        most = _MOST_PAIRED_VALUES if self.paired else max(_REGISTER_BUDGETS) + _SLACK_REGISTERS
        return most - self.accumulators

    def register_budget(self, for_fusion: int = 0) -> tuple[int, int]:
        if self.paired:
            return _PAIRED_REGISTER_BUDGET
        wanted = min(self.accumulators + for_fusion, max(_REGISTER_BUDGETS))
        return next(budget for most, budget in _REGISTER_BUDGETS.items() if wanted <= most)

    def memory(self, problem: Problem, target: Target) -> Memory:
        inputs = len(self.staged_inputs(problem))
        room = target.shared_bytes_each(self.blocks_per_sm(target)) - inputs * _BUFFER_BYTES
        b_rows = round_up(self.tile_n, self._b_panel(problem) if problem.b.column_major else 1)
        stage_bytes = (self.tile_m + b_rows) * LINE_BYTES + _BARRIER_BYTES_PER_STAGE
        stages = min((room - 2 * _BUFFER_BYTES) // stage_bytes, _MAX_STAGES)
        if self._stages_whole_tiles(problem):
            stages = 3
        elif stages < 4:  # Then a stage is worth more than a second buffer.
            stages = (room - _BUFFER_BYTES) // stage_bytes
        buffers = min(
            (room - stages * stage_bytes) // _BUFFER_BYTES, 4 if _uses_tma(problem) else 1
        )
        return Memory(stages, buffers, stages * stage_bytes + (inputs + buffers) * _BUFFER_BYTES)

    def _stages_whole_tiles(self, problem: Problem) -> bool:
        """Whether to give a stage for buffers, so that no consumer waits for its stores to drain.
        Three stages suffice where nearly all loads hit L2."""
        is_largest = (self.tile_m, self.tile_n, self.pingpong) == (128, 256, False)
        return is_largest and not problem.fusion and min(problem.m, problem.n) >= _WELL_REUSED

    def staged_inputs(self, problem: Problem) -> list[int]:
        return fusion.stageable(problem)[: 1 if self.paired else MOST_STAGED_INPUTS]

    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        if self.transposed:
            problem, buffers = problem.transposed(), buffers.transposed()
        cluster = self.cluster_m * self.cluster_n
        span_m, span_n = self.tile_m * self.cluster_m, self.columns(problem) * self.cluster_n
        clusters = target.clusters(cluster) * self.blocks_per_sm(target)
        tiles, scheduler = arguments.schedule(
            problem, span_m, span_n, self.tile_k, clusters, cluster > 1
        )
        if not self.persistent:
            clusters = max(clusters, ceil_div(tiles, _TILES_PER_SHORT_LIVED_BLOCK))
        elif not self.pingpong:
            # No more blocks than the same number of waves needs. Equal waves stay in step in L2.
            clusters = ceil_div(tiles, ceil_div(tiles, clusters))
        memory = self.memory(problem, target)
        a_box, b_box = self._operand_boxes(problem)
        result_boxes = [self._result_box(problem, x) for x in problem.results]
        boxes = {
            "Producer::CopyA": a_box,
            "Producer::CopyB": b_box,
        }
        if _uses_tma(problem):
            boxes |= {f"Store{i}": box for i, box in enumerate(result_boxes)}
        a_policy, b_policy = _operand_policies(problem, span_m, span_n, target)
        blocks_per_layer = arguments.divisor(ceil_div(problem.k, self.tile_k))
        producer = {
            "operands": arguments.operands(problem, buffers, blocks_per_layer),
            "a_view": _operand_view(problem.a, buffers.a, a_box, a_policy),
            "b_views": [_operand_view(problem.b, x, b_box, b_policy) for x in buffers.b],
        }
        stores: list[Argument] = [
            {"tensor": arguments.tensor(result, buffer, const=False)}
            | ({"view": _result_view(result, buffer, box, target)} if _uses_tma(problem) else {})
            for result, buffer, box in zip(
                problem.results, buffers.results, result_boxes, strict=True
            )
        ]
        staged = {i: _piece(problem, problem.inputs[i]) for i in self.staged_inputs(problem)}
        fused = fusion.fused(problem, buffers, staged)
        schedule = "pingpong" if self.pingpong else "cooperative"
        return Launch(
            entry=f"jaxgemm_sm90_{self.tile_m}x{self.tile_n}_{schedule}",
            arch=f"{target.arch}a",
            header="kernel/sm90_gemm.cuh",
            definitions=fused.definitions + self._definitions(problem, memory),
            arguments={
                "scheduler": scheduler,
                "producer": producer,
                "epilogue": {"fusion": fused.argument, "stores": stores},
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
        registers, chunks = self.register_budget(fusion.registers(problem))
        depth, panel = self.tile_k, self._b_panel(problem)
        stores = {
            f"Store{i}": self._store_type(problem, x, memory) for i, x in enumerate(problem.results)
        }
        aliases = "".join(f"using {name} = {store};\n" for name, store in stores.items())
        return f"""\
using A = {operand_tile(problem.a, self.tile_m, depth, PANEL)};
using B = {operand_tile(problem.b, self.columns(problem), depth, panel, parts=problem.products)};
using Blocks = Cluster<{self.cluster_m}, {self.cluster_n}>;
using Producer = TmaProducer<A, B, Blocks, {memory.stages}, {chunks}>;
{aliases}\
using Kernel = Sm90Gemm<
    BandScheduler<A::kRows, B::kRows, Blocks>, Producer, WgmmaConsumer<A, B, Blocks, {self.groups}>,
    Epilogue<Fused, {", ".join(stores)}>, {registers}>;
"""

    def _store_type(self, problem: Problem, result: Matrix, memory: Memory) -> str:
        if _uses_tma(problem):
            piece = _piece(problem, result, self._grain(problem))
            return f"TmaStore<{piece}, {memory.staging_buffers}>"
        lines = 4 if self.paired or self.accumulators == max(_REGISTER_BUDGETS) else 8
        return fusion.clipped_store(_piece(problem, result), result, lines)

    def _b_panel(self, problem: Problem) -> int:
        return self.column_major_panel(problem.products) if problem.b.column_major else PANEL

    def _grain(self, problem: Problem) -> int:
        return math.gcd(fusion.piece_width(problem), self.columns(problem))

    def _operand_boxes(self, problem: Problem) -> tuple[Box, Box]:
        a_lines = self.tile_k if problem.a.column_major else self.tile_m
        b_lines = self.tile_k if problem.b.column_major else self.columns(problem)
        return (
            (PANEL, a_lines // self.cluster_n),
            (self._b_panel(problem), b_lines // self.cluster_m),
        )

    def _result_box(self, problem: Problem, result: Matrix) -> Box:
        line = min(LINE_BYTES // result.dtype.itemsize, WGMMA_ROWS)
        grain = self._grain(problem)
        return (line, grain) if result.column_major else (grain, WGMMA_ROWS)


def _operand_view(operand: Matrix, buffer: int, box: Box, policy: int) -> Argument:
    """Lines past the end of K must arrive as zeros. Those past the last row need not arrive."""
    return arguments.tma_view(operand, buffer, box, policy, edge=not operand.column_major)


def _piece(problem: Problem, array: Matrix | Input, *grain: int) -> str:
    out = problem.out
    warps = _WARPS_PER_GROUP if _uses_tma(problem) or out.column_major else 1
    parameters = (fusion.piece_width(problem), "true", warps, cuda_bool(out.column_major), *grain)
    return f"Piece<{cuda_type(array)}, {', '.join(map(str, parameters))}>"


def _uses_tma(problem: Problem) -> bool:
    """For the results. They share their buffers, so all have one kind of store."""
    return all(result.aligned for result in problem.results)


def _result_view(result: Matrix, buffer: int, box: Box, target: Target) -> Argument:
    # A line that leaves L2 half written costs memory a second visit.
    whole_lines = result.alignment == box[0] * result.dtype.itemsize == LINE_BYTES
    policy = _EVICT_FIRST if whole_lines and result.nbytes > target.l2_bytes else _EVICT_NORMALLY
    return arguments.tma_view(result, buffer, box, policy)


def _operand_policies(problem: Problem, span_m: int, span_n: int, target: Target) -> list[int]:
    """For a and b: what passes through L2 once should not push out what is needed again. With a
    result of more than a few megabytes, though, the hint costs more than it saves."""
    l2 = target.l2_bytes
    a_bytes, b_bytes = problem.a.nbytes, problem.b.nbytes * problem.products

    def policy(read_once: bool, own: int, other: int) -> int:
        streams = read_once and own > l2 and other <= l2 // 2 and problem.out.nbytes <= l2 // 16
        return _EVICT_FIRST if streams else _EVICT_NORMALLY

    return [
        policy(problem.n <= span_n, a_bytes, b_bytes),
        policy(problem.m <= span_m, b_bytes, a_bytes),
    ]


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
    # Fours leave some SMs unused, but free middling tiles from the limit of L2's bandwidth.
    *_tiles(64, (96, 144, 192), pingpong=True, cluster_m=4),
    *_tiles(128, (144, 160), cluster_m=2, cluster_n=2),
    # For problems that wait on memory.
    *_tiles(128, (16, 32, 64), paired=True),
    *_tiles(64, (64,), pingpong=True, paired=True),
    *_tiles(64, (64,), pingpong=True, paired=True, persistent=False),
    *_tiles(128, (64,), paired=True, persistent=False),
    *_tiles(128, (128,), pingpong=True, persistent=False),
)
