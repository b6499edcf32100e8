"""The time that a workload takes.

A resource's time is a weighted sum of the workload's counts, and resources that work side by side
hide most of each other. The weights are fitted to measurements by `python -m tools.fit`.
"""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgemm.kernels import float32_parts
from jaxgemm.kernels.config import Estimates
from jaxgemm.kernels.cost import workload
from jaxgemm.kernels.cost.workload import PipelinedConfig, Workload
from jaxgemm.problem import Problem
from jaxgemm.settings import Options
from jaxgemm.target import Target

WEIGHTS_FILE = Path(__file__).with_name("weights.json")

# The tensor cores' weights are for kernels that read their sizes. One that knows them starts this
# much sooner.
FIXED_SHAPE_SAVING_US = 0.6
WEIGHT_US = 2.5e-5  # An SM takes this long to expand one quantized weight.
# Parts add a clearing, a second pass and the fallback to a repack's launch.
_LAUNCHES_FOR_PARTS = 3
_EXCHANGE_US, _EXCHANGED_LINE_US = 0.8, 4e-3  # A cluster takes this long to add its segments of K.
_MOST_REREADS = 4  # Beyond this, L2 and not memory is what a kernel waits for.


class Weights(NamedTuple):
    """A weight is microseconds a count, or a factor on those. A fit starts at the defaults."""

    launch: float = 2.5
    launch_on_every_sm: float = 0.3
    cluster_launch: float = 0.3
    # These weigh a block of K on the tensor cores, which slow down as they draw more power.
    mma: float = 0.95
    mma_power: float = 0.1
    transposed_line_power: float = 3e-6
    request_power: float = 4e-5
    shallow_ring: float = 0.012
    read_line: float = 6e-4
    # These weigh a block of K on its way in.
    line: float = 8e-4
    short_line: float = 2e-3
    split_sector: float = 4e-4
    multicast_block: float = 0.03
    multicast_line: float = 2e-4
    request: float = 1.1e-3
    halved_request: float = 6e-4
    straddling_request: float = 1.4e-3
    block_latency: float = 0.07
    l2_latency: float = 0.6
    memory_latency: float = 0.4
    unaligned_block: float = 0.3
    unaligned_line: float = 2e-3
    unaligned_pass: float = 0.1
    # These weigh a tile.
    tile: float = 0.2
    unaligned_tile: float = 0.2
    relaunch_line: float = 2e-3
    out_line: float = 1e-3
    transposed_out_line: float = 3e-4
    last_out_line: float = 1e-3
    store_request: float = 4e-4
    transposed_store_request: float = 3e-4
    clipped_line: float = 3e-3
    idle_tile_saving: float = 0.3
    # These weigh a tile's fused function.
    instruction: float = 8e-6
    row_load: float = 2e-5
    staged_line: float = 3e-3
    scattered_load: float = 1.5e-4
    spill: float = 2e-6
    function_alone: float = 1.0  # One warpgroup takes this much longer than two.
    function_power: float = 0.15
    staged_request: float = 1e-3
    scattered_request: float = 1.4e-4
    # These weigh memory, and the other kernels.
    memory: float = 1.05
    memory_writes: float = 0.1
    memory_scattered_writes: float = 0.1
    memory_rereads: float = 0.03
    memory_static: float = 0.03
    memory_clustered: float = 0.01
    memory_unpaired: float = 0.01
    memory_partials: float = 0.4
    memory_clipped_writes: float = 2.6
    repack_launch: float = 2.3
    repack: float = 1.3
    reduce_launch: float = 1.4
    reduce_split: float = 0.025
    partials: float = 1.2
    # This much of the shorter of two overlapping times shows, when they are equally long.
    show_reads: float = 0.05
    show_requests: float = 0.2
    show_loads: float = 0.07
    show_latency: float = 0.4
    show_stores: float = 0.05
    show_memory: float = 0.1
    show_memory_at_full_power: float = 0.2
    show_memory_when_clipped: float = 0.3


@functools.cache
def saved_weights(name: str) -> dict[str, float]:
    return json.loads(WEIGHTS_FILE.read_text())[name]


@functools.cache
def fitted(family: str) -> Weights:
    return Weights(**saved_weights(family))


def estimates(
    kind: type[PipelinedConfig], problem: Problem, target: Target, options: Options
) -> Estimates:
    """Returns the times of a kind's configs, with each way to repack and to split K."""
    weights = fitted(kind.families[0])
    problem, before_us = on_tensor_cores(problem, target, weights)
    found = workload.candidates(kind, problem, target, splits_k=not options.batch_invariant)
    if found is None:  # None has the registers for such scales.
        return Estimates(np.array([np.inf]), kind.shipped(kind.families[0]).__getitem__)
    times = np.where(found.usable, estimate_us(found.workload, weights), np.inf)
    return Estimates(times.ravel() + before_us, found.config)


def on_tensor_cores(problem: Problem, target: Target, w: Weights) -> tuple[Problem, float]:
    """Returns the problem that the tensor cores get, and what to add to that problem's estimate."""
    if problem.algorithm not in float32_parts.SCHEMES:
        # Kernels know their shapes wherever this matters, as the CUDA cores' estimates assume.
        return problem, -FIXED_SHAPE_SAVING_US
    parts = float32_parts.of_parts(problem)
    moving_us = repack_us(w, (problem.factor_bytes + parts.factor_bytes) / target.bytes_per_us)
    return parts, moving_us + _LAUNCHES_FOR_PARTS * w.reduce_launch


def estimate_us(load: Workload, w: Weights) -> Any:
    storing = (w.out_line + w.transposed_out_line * load.transposed) * load.out_lines
    storing = storing + _function_us(load, w) * (1 + w.function_alone * load.pingpong)
    storing = storing * load.clock_slowdown
    computing = _busiest_sm_us(load, w, storing)
    slowdown = (
        1
        + (w.memory_writes + w.memory_scattered_writes * load.scatter) * load.write_share
        + w.memory_clustered * load.clustered
        + w.memory_unpaired * (load.blocks_per_sm == 1)
        + w.memory_rereads * np.minimum(load.rereads, _MOST_REREADS)
        + w.memory_static * load.static
    )
    memory = load.misses * (
        w.memory * load.memory_us * slowdown + w.memory_partials * load.partials_us
    )
    # Products draw power that memory could use, so even those that it hides are not free.
    memory = memory + w.mma_power * load.tiles * load.k_blocks * load.slower_mma_us
    tensor_share = np.minimum(load.tiles * load.k_blocks * load.mma_us / computing, 1)
    showing = (
        w.show_memory
        + w.show_memory_when_clipped * load.write_share * (load.clipped_lines > 0)
        + w.show_memory_at_full_power * tensor_share * tensor_share
    )
    launch = w.launch + w.cluster_launch * load.clustered + w.launch_on_every_sm * load.busy_share
    last_store = storing + w.last_out_line * load.out_lines
    total = launch + last_store + _other_kernels_us(load, w) + _overlap(computing, memory, showing)
    return _overlap(total, _clipped_writes_us(load, w), w.show_memory)


def repack_us(w: Weights, reading_us: Any) -> Any:
    """Returns the time to copy operands that take this long to read, or 0 if there are none."""
    return w.repack_launch * (reading_us > 0) + w.repack * reading_us


def _clipped_writes_us(load: Workload, w: Weights) -> Any:
    """A pipeline has few warps, and their stores of single elements cannot keep memory busy."""
    writes_us = load.misses * load.write_share * load.memory_us
    return w.memory_clipped_writes * writes_us * (load.clipped_lines > 0)


def _function_us(load: Workload, w: Weights) -> Any:
    return (
        w.instruction * load.instructions
        + w.row_load * load.row_loads
        + w.staged_line * load.staged_lines
        + w.scattered_load * load.scattered_loads
        + w.spill * load.spills
    )


def _other_kernels_us(load: Workload, w: Weights) -> Any:
    reduce = (load.splits > 1) * (w.reduce_launch + w.reduce_split * load.splits)
    exchange = (load.exchanged_lines > 0) * _EXCHANGE_US + load.exchanged_lines * _EXCHANGED_LINE_US
    return reduce + exchange + w.partials * load.partials_us + repack_us(w, load.repack_us)


def _busiest_sm_us(load: Workload, w: Weights, storing: Any) -> Any:
    """An SM is as slow as what its blocks share, or as one block, or as one of its consumers."""
    is_unaligned = load.unaligned_lines > 0
    copying = load.clock_slowdown * (
        w.unaligned_block * is_unaligned
        + w.unaligned_line * load.unaligned_lines
        + w.unaligned_pass * load.unaligned_passes
    )
    block = _overlap(_multiply_us(load, w), np.maximum(_load_us(load, w), copying), w.show_loads)
    # Stores share the path to L2 with loads, so they delay a mainloop even when hidden behind it.
    per_request = w.store_request + w.transposed_store_request * load.transposed
    sending = load.load_slowdown * (
        per_request * load.store_requests
        + w.clipped_line * load.clipped_lines
        + w.staged_request * load.staged_lines
        + w.scattered_request * load.scattered_loads
        + w.function_power * w.instruction * load.instructions
    )
    # With SMs idle in the last wave, the others run faster.
    tiles = load.tiles - w.idle_tile_saving * load.idle_tiles * (load.tiles > 1)
    shared = tiles * (load.k_blocks * block + sending)

    # One stage is being read, and only the others can hide the trip to memory.
    trip = (w.l2_latency + w.memory_latency * load.misses) / (load.stages - 1)
    mainloop = (
        load.k_blocks * _overlap(block, np.maximum(copying + w.block_latency, trip), w.show_latency)
        + w.tile
        + w.unaligned_tile * is_unaligned
        + w.relaunch_line * load.relaunches * load.out_lines
    )
    rounds = np.ceil(load.tiles / load.blocks_per_sm) * (tiles / load.tiles)
    mainloops, stores = rounds * mainloop, (rounds - 1) * storing
    pingpong = _overlap(
        mainloops, (mainloops + stores + mainloop) / 2 * (stores > 0), w.show_stores
    )
    return np.maximum(
        shared, np.where(load.pingpong, pingpong, mainloops + (stores + rounds * sending))
    )


def _multiply_us(load: Workload, w: Weights) -> Any:
    power = (
        (w.mma_power + w.shallow_ring * (load.stages < 4)) * load.mma_us
        + w.transposed_line_power * load.transposed_lines
        + w.request_power * (load.requests + load.straddling_requests + load.halved_requests)
    )
    reading = w.read_line * load.read_lines * load.clock_slowdown
    unthrottled = _overlap(w.mma * load.mma_us, reading, w.show_reads)
    return unthrottled + load.busy_share * power


def _load_us(load: Workload, w: Weights) -> Any:
    receiving = (
        (w.line + w.multicast_line * load.clustered) * load.lines
        + w.multicast_block * load.clustered
        + w.short_line * load.short_lines
        + w.split_sector * load.split_sectors
    )
    serving = (
        w.request * load.requests
        + w.halved_request * load.halved_requests
        + w.straddling_request * load.straddling_requests
    )
    return load.load_slowdown * _overlap(receiving, load.busy_share * serving, w.show_requests)


def _overlap(first: Any, second: Any, showing: Any) -> Any:
    longer = np.maximum(first, second)
    ratio = np.minimum(first, second) / longer
    return longer * (1 + showing * np.square(np.square(ratio)))
