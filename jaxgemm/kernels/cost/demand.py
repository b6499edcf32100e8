"""What a call asks of the GPU. Every kind of kernel describes its candidates in these terms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

COMBINE_PASSES = 1.7  # The kernel that finishes a reduction takes as long as so many short passes.


class Demand(NamedTuple):
    """Each field is a number, or an array with an entry for each candidate.

    A block sums its tile in steps, and then stores it. Lines are cache lines, of 128 bytes.
    Instructions and accesses are summed over the threads.
    """

    # These describe the grid.
    tiles: Any  # With split-K, each range of K counts as a tile.
    sms: Any  # The kernel's clusters can use this many.
    resident: Any  # An SM holds this many blocks.
    warps: Any  # So many work on one tile.
    steps: Any
    stages: Any = 1  # All but one of these load while the warps multiply.
    uses_tma: Any = False  # If so, the warps that multiply neither load nor wait for products.
    pingpong: Any = False  # Whether a block has two tiles, and stores one during the other's steps.
    persistent: Any = False  # Whether a block loads its next tile while it stores the last.
    clustered: Any = False
    splits_last_wave: Any = False  # Whether two blocks share each tile of the last wave.
    fixed_shape: Any = True
    # These describe a step.
    mma_us: Any = 0  # The tensor cores take this long at their peak.
    instructions: Any = 0
    weights: Any = 0  # So many quantized weights are expanded.
    scales: Any = 0  # Threads make so many loads of scales.
    waits: Any = 0  # The warps wait so many times for their own products.
    shared_lines: Any = 0  # The warps read these from shared memory.
    lines: Any = 0  # These arrive in the SM.
    exposed_lines: Any = 0  # The tensor cores wait for these of them, for lack of a second stage.
    requests: Any = 0  # These go to L2. SMs share some, and a misaligned row needs more.
    partial_requests: Any = 0  # These fetch a line in parts, or start within a sector.
    straddles: Any = 0  # TMA makes so many more requests for rows that cross into another line.
    cut_rows: Any = 0  # TMA fills so many rows with zeros from the middle of a sector.
    copies: Any = 0  # Threads make so many accesses to copy the lines.
    shifted_lines: Any = 0  # Threads load these in aligned chunks, and shift them into place.
    trips: Any = 0  # Threads wait for so many loads in a row, which no stage hides.
    # These describe the end of a tile.
    started_threads: Any = 0  # So many start and exit for each tile.
    elements: Any = 0
    subtiles: Any = 0  # Each warp hands so many to TMA, one after the other.
    out_lines: Any = 0
    exchanged_lines: Any = 0  # A block gets these sums from its cluster, in the last wave.
    turned_lines: Any = 0  # These of the `out_lines` are transposed on their way.
    store_requests: Any = 0
    narrow_stores: Any = 0  # Threads make so many stores of less than a chunk.
    end_instructions: Any = 0
    input_loads: Any = 0  # Threads make these for a fused function's inputs that are not staged.
    staged_lines: Any = 0
    spills: Any = 0  # This is the registers that a thread lacks, times the tile's elements.
    # These describe the GEMM's traffic with memory.
    read_bytes: Any = 0
    written_bytes: Any = 0
    refetched_bytes: Any = 0  # L2 loses these between one wave and the next.
    edge_bytes: Any = 0  # These are written in lines that two tiles share.
    held_bytes: Any = 0  # L2 would need this size to hold all arrays of the call.
    # These describe the other kernels of the call.
    passes: Any = 0
    copied_bytes: Any = 0  # They read and write so many to prepare the operands.
    partial_bytes: Any = 0  # They read so many of partial sums.
    partial_loads: Any = 0  # One of their threads makes so many loads of those.


def joined(demands: Sequence[Demand]) -> Demand:
    """Returns the candidates of all these demands, one after the other."""
    ends = np.cumsum([np.size(x.tiles) for x in demands])
    counts = np.empty((len(Demand._fields), ends[-1]))
    for demand, part in zip(demands, np.split(counts, ends[:-1], axis=1), strict=True):
        for row, count in enumerate(demand):
            part[row] = count
    return Demand(*counts)
