"""Counts the demand of tiled configs, from the problem's shapes and their table."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxgemm.kernels import fusion, plan, scheduling
from jaxgemm.kernels.arguments import WARP_SIZE
from jaxgemm.kernels.config import Candidates
from jaxgemm.kernels.cost import l2, table, tiling
from jaxgemm.kernels.cost.demand import COMBINE_PASSES, Demand
from jaxgemm.kernels.cost.table import Side, Table
from jaxgemm.problem import Matrix, Problem, Ragged
from jaxgemm.target import CACHE_LINE_BYTES, CHUNK_BYTES, SECTOR_BYTES, WORD_BYTES, Target

_REDUCING = 8  # After split-K, passes store the values and reduce them. That equals so many splits.
_CUT_BETWEEN_SECTORS = 0.25  # Such a row costs this share of one that is cut within a sector.


def demand(problem: Problem, target: Target, candidates: Candidates, kind: Any) -> Demand:
    found = table.of(candidates.configs, table.sizeless(problem), target, candidates.numbers)
    (pipeline, a, b, tile), uses_tma = found, kind.uses_tma
    tiles = tiling.tiles(problem, found)
    steps, splits = tiling.ranges(problem, found, candidates.splits)
    is_split = splits > 1

    repacks = candidates.repack_a > problem.a.aligned, candidates.repack_b > problem.b.aligned
    copies_a, copies_b = np.maximum(repacks[0], a.copied), np.maximum(repacks[1], b.copied)
    copied_bytes = copies_a * problem.a.nbytes + copies_b * (problem.b.nbytes * problem.products)
    # Each transposed copy has its own launch, and all repacked ones share one.
    copying = a.copied + b.copied * problem.products
    copying = copying + ((repacks[0] > a.copied) | (repacks[1] > b.copied))
    operands = _operands(problem, target, found, (copies_a, copies_b), uses_tma)
    loads = _Loads(*map(np.add, *operands))
    read, written = problem.read_bytes, problem.written_bytes
    wave_elements = tile.sms * tile.resident * tile.elements / splits
    tiles_a_block = scheduling.TILES_PER_SHORT_LIVED_BLOCK if uses_tma else 1
    return Demand(
        tiles=tiles * splits * pipeline.segments,
        sms=tile.sms,
        resident=tile.resident,
        warps=pipeline.warps,
        steps=np.ceil(steps / pipeline.segments),
        stages=pipeline.stages,
        uses_tma=uses_tma,
        pingpong=pipeline.pingpong,
        persistent=pipeline.persistent,
        clustered=tile.cluster * pipeline.segments > 1,
        splits_last_wave=pipeline.splits_last_wave,
        started_threads=pipeline.warps * WARP_SIZE * (1 - pipeline.persistent) / tiles_a_block,
        mma_us=pipeline.mma_us,
        instructions=pipeline.instructions,
        weights=pipeline.weights,
        scales=pipeline.scales,
        waits=pipeline.waits,
        shared_lines=tile.shared_lines,
        **loads._asdict(),
        # In a stream from memory, an SM's blocks drift apart and fill each other's pauses.
        exposed_lines=loads.lines * (pipeline.stages == 1) * (read + written < target.l2_bytes / 2),
        **_stores(problem, found, tiles, is_split, kind.run_length(problem)),
        **_function(problem, found, is_split, uses_tma),
        read_bytes=read + _repeated_bytes(problem) - _unread_bytes(problem),
        written_bytes=written,
        refetched_bytes=l2.refetched_bytes(problem, target, wave_elements),
        edge_bytes=written * _share_at_edges(problem, found),
        held_bytes=read + written + copied_bytes,
        passes=copying
        + is_split
        + (COMBINE_PASSES * len(problem.reductions) + bool(problem.groups)),
        copied_bytes=2 * copied_bytes,
        partial_bytes=is_split
        * (splits + _REDUCING * len(problem.reductions))
        * plan.partial_bytes(problem),
        partial_loads=is_split * splits,
    )


def fused(problem: Problem, found: Table, stages_inputs: bool) -> Any:
    """Returns each config's `fusion.Counts`."""
    counts: Any = fusion.counts(problem, stages_inputs)
    if problem.fusion is None:
        return counts
    if np.any(transposed := found.pipeline.transposed):
        swapped = fusion.counts(problem.transposed(), stages_inputs)
        counts = counts._make(np.where(transposed, *x) for x in zip(swapped, counts, strict=True))
    columns = np.where(transposed, found.a.rows, found.b.rows)
    narrow = fusion.narrow_instructions(counts.row_states, columns)
    return counts._replace(instructions=counts.instructions + narrow)


class _Loads(NamedTuple):
    lines: Any
    requests: Any
    partial_requests: Any
    straddles: Any
    cut_rows: Any
    copies: Any
    shifted_lines: Any
    trips: Any


def _operands(
    problem: Problem, target: Target, found: Table, copied: Any, uses_tma: bool
) -> list[_Loads]:
    """Returns a's loads and b's. Neighbouring SMs that ask for the same lines share the request.

    They take neighbouring columns of the kernel's tiles, or rows too if there are few columns.
    """
    pipeline, a, b, tile = found
    along_a, along_b = np.ceil(problem.m / a.rows), np.ceil(problem.n / b.rows)
    transposed, apart = (
        pipeline.transposed > 0,
        (tile.cluster * pipeline.segments == 1) & target.joins_requests,
    )
    pairs_a = apart & (along_b > 1) & (~transposed | (along_a <= 2))
    pairs_b = apart & (along_a > 1) & (transposed | (along_b <= 2))
    return [
        _loads(problem.a, a, along_a, copied[0], pairs_a, found, uses_tma),
        _loads(problem.b, b, along_b, copied[1], pairs_b, found, uses_tma),
    ]


def _loads(
    matrix: Matrix, side: Side, tiles: Any, copied: Any, paired: Any, found: Table, uses_tma: bool
) -> _Loads:
    stored: Any = matrix.alignment
    column_major: Any = matrix.column_major
    if np.any(copied):
        turned = replace(matrix, column_major=False).in_scratch().alignment
        stored = np.where(
            side.copied, turned, np.where(copied, matrix.in_scratch().alignment, stored)
        )
        column_major = column_major > side.copied
    inside = side.lines * np.minimum(matrix.rows / side.rows, 1)  # Rows past the edge are skipped.
    shifts, block_k = found.pipeline.shifted_lines, found.tile.block_k
    is_shifted = (stored < CHUNK_BYTES) & (shifts > 0)
    is_plain = ~is_shifted
    own = np.where(is_shifted, inside, inside / side.sharers)
    alignment = np.minimum(side.alignment, stored)
    # Short rows that lie side by side, and in one block of K, fill whole lines.
    is_run = (matrix.stride <= block_k) & (not matrix.column_major)
    parts = np.where(is_run, 1, side.parts)
    straddling = is_plain * np.maximum(parts * (1 - parts * alignment / CACHE_LINE_BYTES), 0)
    cut_rows = copies = 0
    if not uses_tma:
        width = np.clip(stored, matrix.dtype.itemsize, CHUNK_BYTES)
        copies = is_plain * side.lines * CACHE_LINE_BYTES / width
    else:
        own_share = _cut_share(matrix) if matrix.aligned else 0
        share = np.where(copied, _cut_share(matrix.in_scratch()), own_share) * (1 - side.copied)
        rows = block_k if matrix.column_major else matrix.rows / np.ceil(matrix.columns / block_k)
        cut_rows = share * rows / tiles / side.sharers
    return _Loads(
        lines=is_plain * np.where(column_major, side.lines, inside),
        requests=own * (1 + straddling) / (1 + paired),
        partial_requests=is_plain * own * (parts - 1 + (alignment == CHUNK_BYTES)),
        straddles=uses_tma * own * straddling,
        cut_rows=cut_rows,
        copies=copies,
        shifted_lines=is_shifted * side.lines,
        trips=is_shifted * np.ceil(side.lines / np.maximum(shifts, 1)),
    )


def _cut_share(matrix: Matrix) -> float:
    """Returns what TMA takes to fill a row's last line with zeros, as a share of the most."""
    nbytes = (matrix.stride if matrix.padded else matrix.inner) * matrix.bits // 8
    if nbytes % SECTOR_BYTES or (matrix.column_major and nbytes <= SECTOR_BYTES):
        return 1
    return _CUT_BETWEEN_SECTORS * (nbytes % CACHE_LINE_BYTES > 0)


def _stores(
    problem: Problem, found: Table, tiles: Any, is_split: Any, run: float
) -> dict[str, Any]:
    pipeline, tile, results = found.pipeline, found.tile, problem.results
    elements = tile.elements * tile.images
    stored = sum(x.dtype.itemsize for x in (*results, *problem.copies[::2]))
    size = np.where(is_split, WORD_BYTES * problem.products, stored)
    lines = elements * size / CACHE_LINE_BYTES
    inside = np.minimum(problem.m * problem.n * problem.batch / (tiles * elements), 1)
    is_clipped = ~is_split & (run > pipeline.longest_run) & (not problem.out.aligned)
    is_narrow = (pipeline.staged == 0) | is_clipped
    others = pipeline.segments + pipeline.splits_last_wave - 1
    sums = tile.elements * problem.products * WORD_BYTES / CACHE_LINE_BYTES
    # Tiles at an edge store less. If they are dealt in advance, some SMs get few of those.
    narrow = (
        is_narrow
        * pipeline.narrow_store_cost
        * elements
        * inside ** np.where(pipeline.persistent, 0.33, 0.75)
        * len(results)
    )
    return {
        "elements": elements,
        "subtiles": pipeline.subtiles,
        "out_lines": lines,
        "exchanged_lines": others * sums * 4 / pipeline.warps,  # Warpgroups send side by side.
        "turned_lines": lines * np.where(tile.images > 1, 0.5, pipeline.transposed),
        "store_requests": lines * inside * np.sqrt(tile.store_parts),
        "narrow_stores": narrow,
    }


def _function(problem: Problem, found: Table, is_split: Any, stages_inputs: bool) -> dict[str, Any]:
    """Returns the counts of the fused function. With split-K, it falls to the second kernel."""
    if problem.fusion is None:
        return {}
    counts = fused(problem, found, stages_inputs)
    elements = found.tile.elements * found.tile.fused_images * ~is_split
    return {
        "end_instructions": counts.instructions * elements * found.tile.subtile_waste,
        "input_loads": (counts.row_loads + counts.scattered_loads) * elements,
        "staged_lines": counts.staged_lines * elements * found.tile.subtile_waste,
        "spills": np.maximum(counts.registers - found.pipeline.spare_registers, 0) * elements,
    }


def _share_at_edges(problem: Problem, found: Table) -> Any:
    """Returns the share of a result's sectors that two tiles write, as a share of its lines."""
    out = problem.out
    if out.alignment >= SECTOR_BYTES:
        return 0
    width = found.a.rows if out.column_major else found.b.rows
    return (width < out.inner) * (CACHE_LINE_BYTES / out.dtype.itemsize) / width


def _repeated_bytes(problem: Problem) -> float:
    """A slab that is summed several times, as a part of float32 is, is read as many times."""
    operands = (problem.a, *[problem.b] * problem.products)
    return sum(x.nbytes * (len(x.slab_order) / x.stack[0] - 1) for x in operands if x.slab_order)


def _unread_bytes(problem: Problem) -> float:
    """With few rows for each group, some groups are empty, and their matrices are not read."""
    if not (problem.groups and problem.is_ragged(Ragged.ROWS)):
        return 0
    return problem.b.nbytes * np.exp(-problem.m / problem.groups.count)
