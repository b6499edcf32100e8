"""Describes a tile on Hopper to the cost model."""

from typing import TYPE_CHECKING

from jaxgemm.kernels.config import PANEL
from jaxgemm.kernels.cost.table import Pipeline
from jaxgemm.kernels.sm90.consumers import WIDEST_WGMMA, Consumer
from jaxgemm.kernels.sm90.launch import WARPGROUP_SIZE, WARPS_PER_GROUP, WGMMA_ROWS
from jaxgemm.problem import Algorithm, Problem
from jaxgemm.target import CACHE_LINE_BYTES, CHUNK_BYTES, Target

if TYPE_CHECKING:
    from jaxgemm.kernels.sm90.config import Sm90Config

_CRAMPED_STORE = 1.2  # With half the rows in flight, a clipped store takes this much longer.
_PROMOTION_SLOWDOWN = 1.1  # The tensor cores slow down even if another warpgroup fills the pauses.
_SHOWING_BESIDE_WIDEST = 0.3  # The widest wgmma hides all but this share of an expansion.
# Weights that are read in runs take this share of the instructions to expand, by a warp's strips.
# Two strips share their loads of B.
_RUNS_SHARES = {1: 0.72, 2: 0.5}
_MORE_INDICES = 5  # A cluster, or a third strip of rows, takes about so many registers.
_GATHERING_CYCLES, _GATHERED_LINE_CYCLES = 60, 0.3  # These are for a block of K, and for a line.
_WAITS_BESIDE_QUANTIZING = 0.5  # Only this share of them shows while the other warpgroup quantizes.


def describe(config: "Sm90Config", problem: Problem, target: Target) -> Pipeline:
    _, chunks_per_thread = config.register_budget()
    unaligned_bytes = WARPGROUP_SIZE * chunks_per_thread * CHUNK_BYTES
    memory = config.memory(config.oriented(config.prepared(problem)), target)
    area, strips = config.tile_m * config.tile_n, config.tile_m // WGMMA_ROWS
    columns, oriented = config.columns(problem), config.oriented(problem)
    promotes = problem.algorithm == Algorithm.PROMOTED
    scales = config.scale_registers(oriented) * config.warpgroups * WARPGROUP_SIZE
    from_registers = config.consumer(oriented) == Consumer.REGISTERS
    flops = 2 * area * config.tile_k  # The tensor cores take as long over a block in any type.
    mma_us = flops / (target.mma_flops_per_us if config.uses_mma else target.sm_flops_per_us)
    # mma.sync takes the turns of other instructions, which wgmma does not.
    issuing = config.uses_mma * mma_us * target.cycles_per_us * target.float32_lanes
    # A lone warpgroup expands at half the rate of two.
    weights = problem.has_weights * config.tile_m * config.block_k(problem) * 2 / config.warpgroups
    weights *= _SHOWING_BESIDE_WIDEST if config.tile_n == WIDEST_WGMMA else 1
    gathering_us = _gathering_cycles(config, oriented) / target.cycles_per_us
    has_more_indices = config.cluster > 1 or strips > 2 * config.warpgroups
    return Pipeline(
        stages=memory.stages,
        warps=config.warpgroups * WARPS_PER_GROUP,
        a_readers=1,
        b_readers=strips,
        mma_us=mma_us * (_PROMOTION_SLOWDOWN if promotes else 1) + gathering_us,
        instructions=issuing + promotes * area,
        scales=scales,
        weights=weights * (_RUNS_SHARES[strips // config.warpgroups] if config.uses_mma else 1),
        waits=_promoting_waits(config, problem) if promotes else from_registers,
        shifted_lines=unaligned_bytes // CACHE_LINE_BYTES,
        subtiles=strips // config.warpgroups * (columns // PANEL + (columns % PANEL).bit_count()),
        narrow_store_cost=_CRAMPED_STORE if config.is_short_of_registers else 1,
        spare_registers=config.spare_registers - _MORE_INDICES * has_more_indices,
        panel=config.column_major_panel(problem.products),
        pingpong=config.pingpong,
        transposed=config.transposed,
        persistent=config.persistent,
        longest_run=columns * (memory.fits_strips and not config.transposed),
        skips_half_tiles=config.skips_half_tiles(oriented),
        segments=config.cluster_k,
        splits_last_wave=config.splits_last_wave,
    )


def _promoting_waits(config: "Sm90Config", problem: Problem) -> float:
    """Returns how often a warpgroup waits for its own products in a block of K."""
    strips = config.tile_m // WGMMA_ROWS // config.warpgroups
    return strips * (_WAITS_BESIDE_QUANTIZING if config.pingpong and problem.quantizations else 1)


def _gathering_cycles(config: "Sm90Config", problem: Problem) -> float:
    """Returns for how long a producer that gathers delays the MMAs of a block of K."""
    pairs = zip((config.tile_m, config.tile_n), problem.gathers, strict=True)
    lines = sum(rows for rows, gather in pairs if gather) * config.tile_k / PANEL
    return lines and _GATHERING_CYCLES + _GATHERED_LINE_CYCLES * lines
