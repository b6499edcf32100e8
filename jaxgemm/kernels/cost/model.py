"""Turns a demand into microseconds, for every kind of kernel and every card.

A call takes a launch, its waves of tiles, and any passes. A wave takes as long as its SMs, L2 or
memory, whichever is slowest, and somewhat longer if they come close. The card gives the rates.
The weights say what a count costs, and `python -m tools.fit` fits them to measurements.
"""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgemm.kernels.cost.demand import Demand
from jaxgemm.target import CACHE_LINE_BYTES, Target

WEIGHTS_FILE = Path(__file__).with_name("weights.json")

_WARP, _LANES = 32, 128  # An SM issues an instruction for four warps in each cycle.
_SPILL = 0.1  # A spilled register costs each element about this many instructions.
# An SM takes in a line in so many cycles. If a card's L2 is slower, a share of the excess always
# shows. No timing backs that share. It gives large products the tiles that CUTLASS uses there.
_PORT_CYCLES, _SHOWING_OF_L2 = 2, 0.3
_SPREADING_WAVES = 8  # After so many, blocks that started together are out of step.
_CUT_WAVE = 0.45  # Splitting the last wave saves this share of it.
# SMs get unequal shares of the bandwidth, so a stream whose tiles are dealt in advance loses this.
_DRIFT = 0.05


class Weights(NamedTuple):
    # These are microseconds.
    launch: float
    launch_with_tma: float
    launch_on_every_sm: float
    launch_in_clusters: float
    launch_reading_sizes: float
    pass_launch: float
    copy_launch: float  # A pass that copies operands takes this much longer.
    partial_load: float
    # These are an SM's cycles.
    shared_line: float
    line: float
    straddle: float
    cut_row: float
    exposed_line: float
    shifted_line: float
    trip: float  # This is to L2 and back.
    miss: float  # A miss takes this much longer.
    busy_trip: float  # A miss takes this long while memory runs at its limit.
    thread_trip: float
    wait: float
    tile: float
    subtile: float
    turned_line: float
    sent_line: float
    last_line: float
    narrow_store: float
    lone_instruction: float  # A warp takes this long over one, if no other fills its pauses.
    # These are the cycles for which a request queues on its way to L2, if all SMs make one.
    partial_request: float
    store_request: float
    staged_line: float
    # These are instructions.
    instruction: float
    weight: float
    scale: float
    copy: float
    thread: float
    element: float
    input_load: float
    # These are bytes at memory's bandwidth.
    byte: float
    edge_byte: float
    narrow_byte: float
    refetched_byte: float
    copied_byte: float
    partial_byte: float
    # These are shares.
    power: float  # Busy tensor cores lower the clock by this much, even if memory hides them.
    end_power: float  # This much of the instructions that end a tile delays wgmma likewise.
    tail: float  # Blocks that are not persistent end this much of a wave apart.
    # These are orders of norms. Under the order 1 times add up, and under a high one they overlap.
    step_with_tma: float
    step_with_threads: float
    latency_with_tma: float
    latency_with_threads: float
    among_turns: float
    among_blocks: float
    with_queues: float
    with_rooflines: float


@functools.cache
def fitted() -> Weights:
    return Weights(**json.loads(WEIGHTS_FILE.read_text()))


def estimate_us(d: Demand, target: Target, weights: Weights | None = None) -> Any:
    w = weights or fitted()
    misses = np.minimum(d.held_bytes / target.l2_bytes, 1)
    launch = (
        w.launch
        + w.launch_with_tma * d.uses_tma
        + w.launch_on_every_sm * np.minimum(d.tiles / target.sm_count, 1)
        + w.launch_in_clusters * d.clustered
        + w.launch_reading_sizes * (1 - d.fixed_shape)
    )
    moved = (w.copied_byte * d.copied_bytes + w.partial_byte * d.partial_bytes) * (1 + misses) / 2
    passes = (
        w.pass_launch * d.passes
        + w.copy_launch * (d.copied_bytes > 0)
        + w.partial_load * d.partial_loads
        + moved / target.bytes_per_us
    )
    return launch + _waves_us(d, target, w, misses) + passes


def pass_us(nbytes: float, target: Target) -> float:
    """Returns the time of a kernel that only reads and writes so many bytes in all."""
    w = fitted()
    return w.pass_launch + w.copied_byte * nbytes / target.bytes_per_us


class _Tile(NamedTuple):
    """The cycles that a tile takes."""

    alone: Any  # A block that has its SM to itself takes this long for each.
    busy: Any  # For this long, no other block could use the SM.
    ends: Any  # A block's first and last tile together take this much longer.
    throttling: Any  # The power that it draws delays all else by this much.


class _Step(NamedTuple):
    """The cycles that a step takes, as for a tile."""

    alone: Any
    busy: Any
    issuing: Any  # Its instructions take this long.


def _waves_us(d: Demand, target: Target, w: Weights, misses: Any) -> Any:
    most = d.sms * d.resident
    waves = np.ceil(d.tiles / most)
    # Persistent cooperative blocks are launched in such a number that their waves are equal.
    full = np.where(d.persistent > d.pingpong + d.splits_last_wave, d.tiles / waves, most)
    tiles = np.stack([full, d.tiles - (waves - 1) * full])  # These are a full wave, and the last.

    tile, order = _tile(d, target, w, misses), w.among_blocks
    others = np.ceil(tiles / d.sms - 1e-4) ** order - 1
    cycles = tile.alone * (1 + others * (tile.busy / tile.alone) ** order) ** (1 / order)
    cycles = cycles * np.stack([np.ones_like(waves), 1 - _CUT_WAVE * d.splits_last_wave])
    line_cycles = CACHE_LINE_BYTES * target.cycles_per_us / target.sm_l2_bytes_per_us
    queueing = d.steps * w.partial_request * d.partial_requests + w.staged_line * d.staged_lines
    queueing = queueing + w.store_request * d.store_requests
    sms = _norm(w.with_queues, cycles, tiles * (queueing / target.sm_count)) / target.cycles_per_us
    l2 = d.steps * d.requests * (line_cycles / target.cycles_per_us / target.sm_count)
    memory, trips = _memory_us(d, target, w, misses, waves)
    each, last = _norm(w.with_rooflines, sms, tiles * l2, tiles * memory, trips)
    tail = w.tail * np.minimum((waves - 1) / _SPREADING_WAVES, 1) * (1 - d.persistent)
    waiting = _SHOWING_OF_L2 * (line_cycles - _PORT_CYCLES) * d.steps * d.requests
    more_cycles = tile.ends + (tile.throttling + waiting) * d.tiles / target.sm_count
    return (waves - 1 + tail) * each + last + more_cycles / target.cycles_per_us


def _memory_us(d: Demand, target: Target, w: Weights, misses: Any, waves: Any) -> tuple[Any, Any]:
    """Returns a tile's time at memory's bandwidth, and that of its trips through a busy memory."""
    loaded_bytes = d.tiles * d.steps * (d.lines + d.shifted_lines) * CACHE_LINE_BYTES
    streamed = misses * np.minimum(d.read_bytes / loaded_bytes, 1)
    missed = w.byte * (d.read_bytes + d.written_bytes) + w.edge_byte * d.edge_bytes
    # A kernel with TMA has too few warps to keep memory busy with narrow stores.
    missed = missed + w.narrow_byte * d.written_bytes * (d.narrow_stores > 0) * d.uses_tma
    nbytes = misses * missed + w.refetched_byte * d.refetched_bytes
    nbytes = nbytes * (1 + _DRIFT * np.minimum(2 * streamed, 1) * d.persistent * (waves > 1))
    trips = streamed * (d.stages > 1) * d.steps / np.maximum(d.stages - 1, 1)
    return nbytes / d.tiles / target.bytes_per_us, trips * (w.busy_trip / target.cycles_per_us)


def _tile(d: Demand, target: Target, w: Weights, misses: Any) -> _Tile:
    trip, threads = w.trip + w.miss * misses, d.warps * _WARP
    multiplying = d.mma_us * target.cycles_per_us
    step = _step(d, w, multiplying, trip)
    steps, filling = d.steps * step.alone + w.tile * d.uses_tma, trip * (d.stages > 1)

    finishing = (
        w.instruction * d.end_instructions
        + w.element * d.elements
        + w.input_load * d.input_loads
        + _SPILL * d.spills
    )
    instructions = finishing + w.thread * d.started_threads
    end = w.lone_instruction / threads * instructions
    end = end + w.subtile * d.subtiles + w.turned_line * d.turned_lines
    sending = w.sent_line * d.store_requests + w.narrow_store * d.narrow_stores
    issuing = d.steps * step.issuing + instructions / _LANES

    in_order, stays = steps + end + sending, np.maximum(d.persistent, d.pingpong)
    in_turns = _norm(w.among_turns, steps, in_order / 2)
    in_turns = np.where(d.tiles > d.sms * d.resident, in_turns, steps)
    alone = np.maximum(np.where(d.pingpong, in_turns, in_order + filling * (1 - stays)), issuing)
    draining = w.last_line * (d.out_lines + d.exchanged_lines)
    return _Tile(
        alone=alone,
        busy=np.minimum(np.maximum(d.steps * step.busy, issuing) + sending, alone),
        ends=filling * stays + end * d.pingpong + draining + w.subtile * (d.exchanged_lines > 0),
        throttling=w.power * d.steps * multiplying + w.end_power / _LANES * finishing * d.uses_tma,
    )


def _step(d: Demand, w: Weights, multiplying: Any, trip: Any) -> _Step:
    # Without waits, wgmma runs beside the warps that start it.
    is_serial = np.ceil(d.waits) >= d.uses_tma
    instructions = w.instruction * d.instructions + w.copy * d.copies + w.scale * d.scales
    issuing = (instructions) / _LANES
    receiving = w.line * (d.lines + d.shifted_lines) + w.cut_row * d.cut_rows
    receiving = receiving + w.straddle * d.straddles
    order = np.where(d.uses_tma, w.step_with_tma, w.step_with_threads)
    busy = _norm(order, multiplying, issuing, w.shared_line * d.shared_lines, receiving)
    busy = busy + w.weight / _LANES * d.weights + w.exposed_line * d.exposed_lines
    # A warp has one of the SM's four tensor cores.
    own = np.maximum(busy, is_serial * multiplying * 4 / d.warps + w.wait * d.waits)
    # Shifted lines are loaded only a pass ahead, so each pass waits for memory if they miss.
    thread_trip = w.thread_trip + (trip - w.trip) * (d.shifted_lines > 0)
    fetching = thread_trip * d.trips + w.shifted_line * d.shifted_lines
    arriving = trip / np.maximum(d.stages - 1, 1)
    # With TMA, other warps do the fetching. With a single stage, nothing overlaps.
    order = np.where(d.stages > 1, w.latency_with_threads, 1)
    order = np.where(d.uses_tma, w.latency_with_tma, order)
    alone = _norm(order, own, arriving, fetching * d.uses_tma) + fetching * (1 - d.uses_tma)
    return _Step(alone, busy, issuing)


def _norm(order: Any, *times: Any) -> Any:
    longest = functools.reduce(np.maximum, times)
    return longest * sum((x / longest + 1e-4) ** order for x in times) ** (1 / order)
