"""A tile on Hopper: the problems that it takes, its registers, and the tiles that are shipped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from jaxgemm.kernels import arguments, fusion, quantizing, triangle
from jaxgemm.kernels.arguments import Buffers
from jaxgemm.kernels.config import PANEL, STRIP_ROWS, TensorConfig, Transposable
from jaxgemm.kernels.cost import tiling
from jaxgemm.kernels.cost.table import Pipeline
from jaxgemm.kernels.cost.tiled import ModelledConfig
from jaxgemm.kernels.sm90 import launch, pipelines, runs, shared_memory
from jaxgemm.kernels.sm90.consumers import WIDEST_WGMMA, Consumer
from jaxgemm.kernels.sm90.launch import WARPGROUP_SIZE, WARPS_PER_GROUP, WGMMA_ROWS
from jaxgemm.problem import QUANTIZED_BLOCK, Algorithm, Problem, Ragged, Reduction, ceil_div
from jaxgemm.runtime.launch import Launch
from jaxgemm.settings import Options
from jaxgemm.target import CACHE_LINE_BYTES, Target

_FIRST_TEAM_BARRIER = 5  # The block, the turns and the subtiles have the named barriers below.
_CRAMPED_STAGE_ROWS = 512  # Stages with this many rows leave room for only one staged input.

# A key is the most values in a thread. It maps to the registers that consumers get, and how many
# unaligned chunks the producer can hold in those that are left.
_REGISTER_BUDGETS = {96: (168, 8), 128: (192, 4), 176: (224, 1), 192: (232, 1)}
_PAIRED_REGISTER_BUDGET = (80, 4)
# A thread can hold this many accumulators and fused inputs without spilling.
_MOST_VALUES, _MOST_PAIRED_VALUES = 200, 48
_MOST_MAINLOOP_VALUES = 212  # It can hold this many accumulators and values of the mainloop.

# Clearing the counter and the first claim delay every call, which a shorter one would notice.
_DYNAMIC_FROM_US = 50


@dataclass(frozen=True, kw_only=True)
class Sm90Config(TensorConfig, ModelledConfig):
    families = ("sm90",)
    saved_fields = (
        *("tile_m", "tile_n", "tile_k", "pingpong", "cluster_m", "cluster_n"),
        *("transposed", "paired", "persistent"),
    )
    uses_tma = True
    can_gather = True
    can_quantize = True

    pingpong: bool = False
    cluster_m: int = 1
    cluster_n: int = 1
    # Split-K without a second kernel: each tile has a cluster of at most this many blocks along K.
    cluster_k: int = 1
    # Whether the clusters of two turn along K for a last wave that is at most half full.
    splits_last_wave: bool = False
    # Whether it computes out.T = b @ a.T, to which the tile and the cluster then refer. wgmma's M
    # comes in steps of 64 and its N in steps of 16, so this decides which axis gets the finer
    # steps.
    transposed: bool = False
    paired: bool = False  # Two blocks share an SM, which doubles the producers.
    # SMs get unequal shares of the memory's bandwidth. Blocks that exit after a few tiles let the
    # hardware even that out.
    persistent: bool = True
    uses_mma: bool = False  # Whether mma.sync multiplies. The tile tells that in a tuning file.
    # Whether clusters claim their tiles as they go (kernel/dealer.cuh). This is not tuned: it
    # follows from whether other kernels may hold some SMs, or tiles take unequal times.
    dynamic: bool = False

    @classmethod
    def shipped(cls, family: str) -> Sequence["Sm90Config"]:
        return CONFIGS

    @classmethod
    def applies(cls, problem: Problem, options: Options) -> bool:
        return problem.bits != 32 or not problem.is_ragged(Ragged.K)

    @classmethod
    def run_length(cls, problem: Problem) -> float:
        return problem.n if runs.suits(problem, problem.n) else math.inf

    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        return launch.build(self, problem, target, buffers)

    @property
    def needs_counter(self) -> bool:
        return self.dynamic

    @property
    def keeps_bits(self) -> bool:
        has_segments = self.cluster_k > 1 or self.splits_last_wave
        return super().keeps_bits and not (has_segments or self.uses_mma)

    def saved(self) -> dict[str, int]:
        """Fields that release 0.1 lacks are saved only where they matter."""
        later = {"cluster_k": self.cluster_k} if self.cluster_k > 1 else {}
        return (
            super().saved() | later | ({"splits_last_wave": True} if self.splits_last_wave else {})
        )

    def refusal(self, target: Target) -> str | None:
        if self.cluster_k > 1 and (self.cluster > 1 or self.dynamic):
            return "a cluster along K takes one tile, and has no blocks along M or N"
        if self.splits_last_wave and (self.cluster != 2 or self.dynamic):
            return "only clusters of two, with tiles dealt in advance, can split the last wave"
        return None

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def cluster_shape(self) -> tuple[int, int]:
        return self.cluster_m, self.cluster_n

    @property
    def warpgroups(self) -> int:
        """The number of consumer warpgroups that share a tile."""
        return 1 if self.pingpong else 2

    @property
    def accumulators(self) -> int:
        return self.tile_m * self.tile_n // (self.warpgroups * WARPGROUP_SIZE)

    def blocks_per_sm(self, target: Target) -> int:
        return 2 if self.paired else 1

    def problem_refusal(self, problem: Problem) -> str | None:
        if problem.products > 1 and (self.transposed or self.tile_n % PANEL):
            return "its tile does not divide into two products"
        if not (self.transposed or launch.can_stage(problem, self.columns(problem))):
            return "its tile ends in a subtile that is too narrow for a result of one byte"
        return self._operand_refusal(self.oriented(problem)) or super().problem_refusal(problem)

    def _operand_refusal(self, problem: Problem) -> str | None:
        if problem.b.bits < problem.a.bits:
            return "it has the weights on the side that wgmma cannot take from registers"
        if problem.cuts_blocks_of_k and problem.bits != 16:
            return "wgmma cannot read these operands along ragged K"
        if any(problem.gathers) and problem.bits == 32:
            return "TMA must round its operands to TF32, and cannot gather"
        if self.tile_n > WIDEST_WGMMA and problem.gathers[1]:
            return "its producer has too few registers to gather so many rows"
        if self.tile_k > PANEL and not problem.has_weights:
            return "its blocks of K are only for quantized weights"
        if self.uses_mma and (problem.a.column_major or problem.b.column_major):
            return "it takes only operands that are contiguous along K"
        if self.tile_n > WIDEST_WGMMA and self.consumer(problem) != Consumer.PLAIN:
            return "its tile is too wide for these operands"
        most = _MOST_PAIRED_VALUES if self.paired else _MOST_MAINLOOP_VALUES
        if self.accumulators + self.mainloop_registers(problem) > most:
            return "it has too few registers for these operands"
        return None

    def quantizing_refusal(self, problem: Problem, target: Target) -> str | None:
        if (
            self.splits > 1
            or self.cluster_k > 1
            or self.splits_last_wave
            or self.uses_parts(problem)
        ):
            return "it cannot quantize a sum that it makes in parts"
        if reason := self.problem_refusal(problem):
            return reason
        problem = self.oriented(self.prepared(problem))
        if reason := self.team(problem).refusal(problem):
            return reason
        has_room = self.memory(problem, target).stages >= shared_memory.FEWEST_STAGES
        return None if has_room else "it has too little shared memory to hold what it quantizes"

    def team(self, problem: Problem) -> quantizing.Team:
        """Returns the warps that quantize together: one consumer, unless its rows cut a block."""
        rows = self.tile_m // self.warpgroups
        is_cut = True in quantizing.ways(problem) and rows % QUANTIZED_BLOCK > 0
        joined = self.warpgroups if is_cut else 1
        shape = joined * rows, self.columns(problem)
        return quantizing.Team(*shape, joined * WARPS_PER_GROUP, 2 // joined, _FIRST_TEAM_BARRIER)

    def is_candidate(self, problem: Problem, target: Target) -> bool:
        """Leaves out what hardly ever wins, and only seems to. Tuning files may still name it."""
        if self.uses_mma and self.cluster_k == 1:
            # Weights of 8 bits are faster in the deep tile, and experts of 4 bits in the tall one.
            is_tall, bits = self.tile_m > self.tile_k, min(problem.a.bits, problem.b.bits)
            return not is_tall if bits == 8 else is_tall or not problem.groups
        is_slender = (self.tile_m, self.tile_n) == (128, 48)
        is_short_lived = not (self.persistent or self.paired)
        return not (is_slender or is_short_lived or (self.paired and problem.has_weights))

    def mirrors(self, problem: Problem) -> bool:
        return triangle.suits(problem, self.tile_m, self.tile_n)

    def mirrors_results(self, problem: Problem) -> bool:
        return self.mirrors(problem) and problem.has_symmetric_results

    def oriented(self, x: Transposable) -> Transposable:
        return x.transposed() if self.transposed else x

    def span(self, problem: Problem) -> tuple[int, int]:
        rows, columns = self.own_span(problem)
        return (columns, rows) if self.transposed else (rows, columns)

    def skips_half_tiles(self, problem: Problem) -> bool:
        is_plain = self.consumer(problem) == Consumer.PLAIN
        return is_plain and problem.is_ragged(Ragged.ROWS) and not self.pingpong

    def reduction_span(self, problem: Problem, reduction: Reduction) -> int:
        return STRIP_ROWS if reduction.over_rows != self.transposed else self.columns(problem)

    def transposes(self, problem: Problem) -> tuple[bool, bool]:
        """wgmma transposes only 16-bit elements, but an A from registers may have either layout."""
        problem = self.oriented(problem)
        a, b = (x.column_major and problem.bits != 16 for x in (problem.a, problem.b))
        a = a and self.consumer(problem) != Consumer.REGISTERS
        return (b, a) if self.transposed else (a, b)

    def consumer(self, problem: Problem) -> Consumer:
        if self.uses_mma:
            return Consumer.MMA
        if problem.algorithm == Algorithm.PROMOTED:
            return Consumer.PROMOTING
        if problem.has_weights or (problem.bits == 32 and problem.a.column_major):
            return Consumer.REGISTERS
        return Consumer.PLAIN

    def mainloop_registers(self, problem: Problem) -> int:
        """Returns how many registers a thread's mainloop holds beside its accumulators."""
        block_k, strips = self.block_k(problem), self.tile_m // self.warpgroups // WGMMA_ROWS
        fragments = strips * block_k * problem.bits // 64
        held = {
            Consumer.PLAIN: 0,
            Consumer.PROMOTING: self.tile_n // 2,
            Consumer.REGISTERS: 3 * fragments // 2,  # It holds all as loaded, and half finished.
            Consumer.MMA: self.tile_n + 2 * strips * problem.a.bits,  # These are its runs.
        }
        return held[self.consumer(problem)] + self.scale_registers(problem)

    def scale_registers(self, problem: Problem) -> int:
        block_k, strips = self.block_k(problem), self.tile_m // self.warpgroups // WGMMA_ROWS
        for_a = arguments.scale_registers(problem, 0, self.tile_m, block_k, 2 * strips)
        return for_a + arguments.scale_registers(problem, 1, self.tile_n, block_k, self.tile_n // 4)

    def column_major_panel(self, products: int = 1) -> int:
        """Returns the elements in a stored row of a column-major B's shared tile. Whole panels are
        loaded, so it takes narrow ones where they waste less."""
        return PANEL // 2 if 0 < self.tile_n // products % PANEL <= PANEL // 2 else PANEL

    @property
    def spare_registers(self) -> int:
        """The registers that a fused function's inputs can have before the consumers spill."""
        return (_MOST_PAIRED_VALUES if self.paired else _MOST_VALUES) - self.accumulators

    @property
    def is_short_of_registers(self) -> bool:
        return self.paired or self.accumulators == max(_REGISTER_BUDGETS)

    def register_budget(self, others: int = 0) -> tuple[int, int]:
        """Returns one of `_REGISTER_BUDGETS`, for a consumer with `others` beside its sums."""
        if self.paired:
            return _PAIRED_REGISTER_BUDGET
        wanted = min(self.accumulators + others, max(_REGISTER_BUDGETS))
        return next(budget for most, budget in _REGISTER_BUDGETS.items() if wanted <= most)

    def memory(self, problem: Problem, target: Target) -> shared_memory.Memory:
        return shared_memory.divide(self, problem, target)

    def most_segments(self, problem: Problem, target: Target) -> int:
        return shared_memory.most_segments(self, problem, target)

    def staged_inputs(self, problem: Problem) -> list[int]:
        """Returns the numbers of the fusion's inputs that come through shared memory."""
        is_cramped = self.paired or self.tile_m + self.tile_n >= _CRAMPED_STAGE_ROWS
        return fusion.stageable(problem)[: 1 if is_cramped else fusion.MOST_STAGED_INPUTS]

    def b_panel(self, problem: Problem) -> int:
        """Returns the elements in a stored row of B's shared tile."""
        if problem.b.column_major:
            return self.column_major_panel(problem.products)
        return CACHE_LINE_BYTES // problem.b.dtype.itemsize

    def beside_collectives(self, problem: Problem, target: Target, us: float) -> Self:
        """Returns the same tiles, claimed as SMs come free. Then no wave is the last."""
        if us < _DYNAMIC_FROM_US or self.cluster_k > 1:
            return self
        rows, columns = self.span(problem)
        tiles = tiling.tile_rows(problem, rows) * ceil_div(problem.n, columns) * problem.batch
        wave = target.clusters(self.cluster) * self.blocks_per_sm(target)
        if tiles * self.splits <= wave:  # There is already a cluster for each tile.
            return self
        return replace(self, dynamic=True, splits_last_wave=False)

    def balanced(self, problem: Problem, target: Target, us: float) -> Self:
        """If tiles were dealt in advance, all blocks would wait for the one that skips least."""
        if not self.skips_half_tiles(self.oriented(problem)):
            return self
        return self.beside_collectives(problem, target, us)

    def pipeline(self, problem: Problem, target: Target) -> Pipeline:
        return pipelines.describe(self, problem, target)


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
    # Clusters of two blocks share the larger operand.
    *_tiles(64, (64, 256), pingpong=True, cluster_m=2),
    *_tiles(128, (128, 160, 176, 192), pingpong=True, cluster_m=2),
    *_tiles(128, (96, 160, 192, 208, 224, 240, 256), cluster_m=2),
    *_tiles(128, (64, 128), cluster_n=2),
    *_tiles(256, (64, 128, 144, 160, 176, 192), cluster_n=2),
    # These are wider than one wgmma. They load the least for each product.
    *_tiles(128, (320, 384), cluster_m=2),
    # Clusters of four leave some SMs unused, but L2's bandwidth no longer limits medium tiles.
    *_tiles(64, (96, 144, 192), pingpong=True, cluster_m=4),
    *_tiles(128, (144, 160), cluster_m=2, cluster_n=2),
    # These are for problems that wait on memory.
    *_tiles(128, (16, 32, 64), paired=True),
    *_tiles(64, (64,), pingpong=True, paired=True),
    *_tiles(64, (64,), pingpong=True, paired=True, persistent=False),
    *_tiles(128, (64,), paired=True, persistent=False),
    *_tiles(128, (128,), pingpong=True, persistent=False),
    # Quantized weights are small, so a block of them must be long to be worth its barriers.
    *_tiles(128, (16, 32, 64), tile_k=128),
    *_tiles(256, (16, 32), tile_k=128, uses_mma=True),
    *_tiles(128, (16, 32), tile_k=256, uses_mma=True),
    # These split K within a cluster. Its blocks then share no loads, so that pays only for small
    # tiles, or after several whole waves.
    *(x for k in (2, 3, 4) for x in _tiles(64, (16, 32), pingpong=True, cluster_k=k)),
    *_tiles(64, (16,), pingpong=True, cluster_k=8),
    *(x for k in (2, 3, 4) for x in _tiles(128, (16,), tile_k=256, uses_mma=True, cluster_k=k)),
    *_tiles(128, (192, 224, 256), cluster_m=2, splits_last_wave=True),
)
