"""A kernel's scheduler (kernel/scheduler.cuh and its siblings), and its dealer (dealer.cuh)."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxgemm.kernels import triangle
from jaxgemm.kernels.arguments import WARP_SIZE, Buffers, cuda_bool, divisor, template
from jaxgemm.kernels.config import TiledConfig
from jaxgemm.problem import Problem, Ragged, Role, ceil_div
from jaxgemm.runtime.launch import Argument, Integer, Launch, Pointer
from jaxgemm.target import CHUNK_BYTES, Target

COUNTER_BYTES = 4
TILES_PER_SHORT_LIVED_BLOCK = 4
_STORING_BAND_ROWS = 2
# A group has one of these widths in tiles, the best first (kernel/scheduler.cuh).
_GROUP_COLUMNS = (4, 5, 3)


class Schedule(NamedTuple):
    tiles: int  # A tile is a whole cluster's. With ragged rows, this is the most that there can be.
    type: str
    argument: Argument


class Dealer(NamedTuple):
    type: str
    argument: Argument
    clear: tuple[int, ...] = ()  # These buffers must start as zeros.


def schedule(problem: Problem, buffers: Buffers, target: Target, config: TiledConfig) -> Schedule:
    """Returns the scheduler for a problem, which must already be transposed if the kernel is."""
    whole = all_tiles(problem, buffers, target, config, "A::kRows, B::kRows")
    if buffers.tiles is None:
        return whole
    return Schedule(whole.tiles, f"ListedScheduler<{whole.type}>", [whole.argument, *buffers.tiles])


def all_tiles(
    problem: Problem, buffers: Buffers, target: Target, config: TiledConfig, tile: str
) -> Schedule:
    """Returns the scheduler that a list would pick from. `tile` is a block's shape, in C++."""
    cluster, span = config.cluster_shape, config.own_span(problem)
    size, block_k = math.prod(cluster), config.block_k(problem)
    parameters = f"{tile}, Cluster<{cluster[0]}, {cluster[1]}>"
    # For the GEMM, the table that `list_groups` fills has taken the place of the groups' sizes.
    table = [Pointer(x, "const GroupEntry*") for x in buffers.of(Role.GROUP_SIZES)]
    if problem.groups and not problem.is_ragged(Ragged.K):
        transposed = problem.is_ragged(Ragged.COLUMNS)
        tiles = _most_tiles(problem, span)
        members: Argument = {
            "table": table[0],
            "groups": Integer(problem.groups.count),
            "k_blocks": Integer(problem.k_blocks(block_k)),
        }
        manner = f"{cuda_bool(transposed)}, {cuda_bool(config.skips_half_tiles(problem))}"
        return Schedule(tiles, f"RaggedRowScheduler<{parameters}, {manner}>", members)
    concurrent = target.clusters(size) * config.blocks_per_sm(target)
    if config.mirrors(problem):
        group = 1 if size > 1 else _GROUP_COLUMNS[0]
        side = triangle.band_side(*span, group, concurrent)
        tiles, members = _triangle(problem, *span, block_k, side)
        return Schedule(tiles, f"TriangleScheduler<{parameters}, {side}, {group}>", members)
    tiles, bands = _bands(problem, target, *span, block_k, concurrent, size > 1)
    kind = f"BandScheduler<{parameters}>"
    if problem.groups:
        in_blocks = "true" if problem.groups.in_blocks else None
        ragged = template("RaggedKScheduler", kind, block_k, in_blocks)
        return Schedule(tiles, ragged, [bands, *table])
    return Schedule(tiles, kind, bands)


def dealer(buffers: Buffers, cluster: str, stages: int) -> Dealer:
    """Returns the dealer of a persistent kernel. `cluster` names the type of its clusters."""
    if buffers.counter is None:
        return Dealer(f"StaticDealer<{cluster}>", {})
    members = {"counter": Pointer(buffers.counter, "uint32_t*")}
    return Dealer(f"DynamicDealer<{cluster}, {stages}>", members, (buffers.counter,))


def table_bytes(problem: Problem, config: TiledConfig) -> int:
    """Returns the scratch for the table that `list_groups` fills."""
    assert problem.groups
    if problem.is_ragged(Ragged.K):
        return CHUNK_BYTES * problem.groups.count
    return CHUNK_BYTES * (1 + _most_tiles(problem, config.span(problem)))


def list_groups(
    problem: Problem, config: TiledConfig, target: Target, buffers: Buffers, table: int
) -> Launch:
    """Fills the buffer `table` from the groups' sizes (kernel/group_table.cuh)."""
    assert problem.groups
    count, along_k = problem.groups.count, problem.is_ragged(Ragged.K)
    rows, columns = config.span(problem)
    concurrent = target.sm_count * config.blocks_per_sm(target) * config.tile_m * config.tile_n
    band_rows = _square_wave_rows(concurrent // (rows * columns), rows, columns)
    tiling = {
        "columns": Integer(ceil_div(problem.n, columns)),
        "most_band_rows": Integer(math.ceil(band_rows) or 1),
    }
    start = buffers.of(Role.GROUP_START)
    kernel = "ListGroups" if along_k else f"ListTiles<{rows}, {columns}>"
    return Launch(
        entry="jaxgemm_groups",
        arch=target.arch,
        header="kernel/group_table.cuh",
        definitions=f"using Kernel = {kernel};\n",
        arguments={
            "groups": {
                "sizes": Pointer(buffers.of(Role.GROUP_SIZES)[0], "const int*"),
                "count": Integer(count),
                "extent": Integer(problem.k if along_k else problem.m),
                **({"start": Pointer(start[0], "const int*")} if start else {}),
            },
            **({} if along_k else tiling),
            "table": Pointer(table, "GroupEntry*"),
        },
        blocks=count if along_k else count + 2,
        threads=WARP_SIZE,
    )


def _most_tiles(problem: Problem, span: tuple[int, int]) -> int:
    """Returns a bound on the tiles, for any sizes of the groups. Each group may end in a partial
    tile, and so may the rows before and after the groups."""
    assert problem.groups
    if problem.is_ragged(Ragged.COLUMNS):
        return _most_tiles(problem.transposed(), span[::-1])
    rows = min(
        ceil_div(problem.m, span[0]) + problem.groups.count + problem.groups.has_start, problem.m
    )
    return rows * ceil_div(problem.n, span[1])


def _square_wave_rows(concurrent: int, tile_m: int, tile_n: int) -> float:
    """Returns the rows of tiles in which `concurrent` of them cover a square of the result."""
    return math.sqrt(concurrent * tile_n / tile_m)


def rows_of_band(
    problem: Problem, target: Target, tile_m: int, tile_n: int, concurrent: int
) -> int:
    """Returns how many rows of tiles a band has, if `concurrent` tiles run at a time."""
    rows = ceil_div(problem.m, tile_m)
    square_wave_rows = _square_wave_rows(concurrent, tile_m, tile_n)
    wanted_rows = _STORING_BAND_ROWS if _waits_for_stores(problem, target) else square_wave_rows
    return ceil_div(rows, min(rows, max(1, round(rows / wanted_rows))))


def _bands(
    problem: Problem,
    target: Target,
    tile_m: int,
    tile_n: int,
    tile_k: int,
    concurrent: int,
    clustered: bool,
) -> tuple[int, Argument]:
    """Returns the number of tiles, and a `BandScheduler` for `concurrent` of them at a time."""
    rows, columns = ceil_div(problem.m, tile_m), ceil_div(problem.n, tile_n)
    band_rows = rows_of_band(problem, target, tile_m, tile_n, concurrent)
    last_band = (rows - 1) // band_rows
    # A narrow last group would be the slowest. Clusters gain nothing from groups.
    best = max(_GROUP_COLUMNS, key=lambda size: min((columns - 1) % size + 1, min(_GROUP_COLUMNS)))
    width = 1 if clustered else min(columns, best)
    last_group = (columns - 1) // width
    order = {
        "per_band": divisor(band_rows * columns),
        "band_rows": divisor(band_rows),
        "last_band_rows": divisor(rows - last_band * band_rows),
        "last_band": Integer(last_band),
        "group_columns": divisor(width),
        "last_group_columns": divisor(columns - last_group * width),
        "last_group": Integer(last_group),
        "columns": Integer(columns),
    }
    return _stacked(problem, rows * columns, order, tile_k)


def _triangle(
    problem: Problem, tile_m: int, tile_n: int, tile_k: int, side: int
) -> tuple[int, Argument]:
    """Returns the number of tiles, and a `TriangleScheduler` whose bands are `side` rows tall."""
    assert problem.m == problem.n, "only a square can be symmetric"
    last_band = (problem.m - 1) // side
    order = {
        "last_band_rows": divisor(ceil_div(problem.m - last_band * side, tile_m)),
        "last_band": Integer(last_band),
    }
    return _stacked(problem, int(triangle.tiles(problem.m, tile_m, tile_n)), order, tile_k)


def _stacked(
    problem: Problem, per_matrix: int, order: Mapping[str, Argument], tile_k: int
) -> tuple[int, Argument]:
    """Returns the same for all splits and batch entries, given the members that order a matrix."""
    splits, first_batch_axis, _ = problem.out.stack
    count = per_matrix * splits * problem.batch
    k_blocks = problem.k_blocks(tile_k)
    return count, {
        "count": Integer(count),
        "per_matrix": divisor(per_matrix),
        **order,
        "splits": divisor(splits),
        "first_batch_axis": divisor(first_batch_axis),
        "blocks_per_split": Integer(ceil_div(k_blocks, splits)),
        "k_blocks": Integer(k_blocks),
    }


def _waits_for_stores(problem: Problem, target: Target) -> bool:
    """Says whether storing an unaligned result limits the speed. Bands of few rows are then
    faster: they sooner finish the cache lines that neighbouring tiles share."""
    out, l2 = problem.out, target.l2_bytes
    if problem.a.slab_order:  # Parts make K long, and all schemes must number their tiles alike.
        return False
    operands_stay = problem.a.nbytes + problem.b.nbytes <= l2 // 8
    return operands_stay and out.nbytes > l2 and not out.aligned and not out.column_major
