"""The time that a workload takes.

A resource's time is a weighted sum of the workload's counts, and resources that work side by side
hide most of each other. The weights are fitted to measurements by `python -m bench.fit`.
"""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgemm.select.workload import Workload

WEIGHTS_FILE = Path(__file__).with_name("weights.json")


class Weights(NamedTuple):
    """In microseconds a count, or a factor on microseconds. The defaults are where a fit starts."""

    launch: float = 2.0
    cluster_launch: float = 0.5
    # A block of K, on the tensor cores. Moving data costs them time too, by drawing power.
    mma: float = 1.0
    mma_at_full_power: float = 0.1
    read_line_power: float = 2e-5
    transposed_line_power: float = 5e-6
    request_power: float = 5e-5
    read_line: float = 5e-4
    # A block of K, on its way in.
    line: float = 9e-4
    straddling_line: float = 7e-4
    request: float = 1e-4
    request_contention: float = 2e-4
    split_sector: float = 8e-4
    unaligned_block: float = 0.3
    unaligned_line: float = 4e-3
    cramped_line: float = 4e-3
    block_latency: float = 0.08
    # A tile.
    tile: float = 0.3
    out_line: float = 2e-3
    clipped_line: float = 6e-3
    store_request: float = 1e-3
    store_interference: float = 0.1
    idle_tile_saving: float = 0.2
    # Memory, and the other kernels.
    memory: float = 1.1
    static_imbalance: float = 0.03
    repack_launch: float = 2.0
    repack: float = 1.1
    reduce_launch: float = 2.0
    reduce_split: float = 0.02
    partials: float = 1.2
    # How much of the shorter of two overlapping times shows, when they are equally long.
    show_reads: float = 0.1
    show_loads: float = 0.1
    show_latency: float = 0.2
    show_chain: float = 0.05
    show_memory: float = 0.15


@functools.cache
def fitted(family: str) -> Weights:
    return Weights(**json.loads(WEIGHTS_FILE.read_text())[family])


def estimate_us(load: Workload, w: Weights) -> Any:
    multiplying = _overlap(
        w.mma * load.mma_us, w.read_line * load.read_lines, w.show_reads
    ) + load.busy_share * (
        w.mma_at_full_power * load.mma_us
        + w.read_line_power * load.read_lines
        + w.transposed_line_power * load.transposed_lines
        + w.request_power * load.requests
    )
    loading = (
        w.line * load.lines
        + w.straddling_line * load.straddling_lines
        + w.split_sector * load.split_sectors
        + (w.request + w.request_contention * load.busy_share) * load.requests
    )
    block = _overlap(multiplying, loading, w.show_loads)
    copying = (
        w.block_latency
        + w.unaligned_block * (load.unaligned_lines > 0)
        + (w.unaligned_line + w.cramped_line * load.cramped) * load.unaligned_lines
    )
    storing = (
        w.tile
        + w.out_line * load.out_lines
        + w.clipped_line * load.clipped_lines
        + w.store_request * load.store_requests
    )

    # An SM is as slow as what its blocks share, or as one block, or as one of a block's consumers.
    tiles = load.tiles - w.idle_tile_saving * load.idle_tiles * (load.tiles > 1)
    shared = tiles * (load.k_blocks * block + w.store_interference * storing) + storing
    mainloop = load.k_blocks * _overlap(block, copying, w.show_latency)
    turns = np.ceil(load.tiles / load.blocks_per_sm) * (tiles / load.tiles)
    in_turns = turns * mainloop + storing
    stores_hidden = _overlap(
        in_turns, (turns + 1) / 2 * storing + turns / 2 * mainloop, w.show_chain
    )
    one_block = np.where(load.pingpong, stores_hidden, turns * (mainloop + storing))
    memory = w.memory * load.memory_us * (1 + w.static_imbalance * load.static)
    gemm = _overlap(np.maximum(shared, one_block), memory, w.show_memory)

    repack = w.repack_launch * load.repacks + w.repack * load.repack_us
    reduce = (load.splits > 1) * (w.reduce_launch + w.reduce_split * load.splits)
    launch = w.launch + w.cluster_launch * load.clustered
    return launch + gemm + repack + reduce + w.partials * load.partials_us


def _overlap(first: Any, second: Any, showing: float) -> Any:
    longer, shorter = np.maximum(first, second), np.minimum(first, second)
    return longer + showing * shorter * shorter / longer
