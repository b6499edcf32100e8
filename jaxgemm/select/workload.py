"""What each candidate config would ask of the GPU, counted from the shapes alone.

Everything is an array over (ways to repack, ways to split K, the family's configs), so that a
thousand candidates cost no more than one.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from jaxgemm.kernels import sm80, sm90
from jaxgemm.kernels.config import Config
from jaxgemm.kernels.plan import MAX_PARTIAL_BYTES, padded
from jaxgemm.problem import LINE_BYTES, Matrix, Problem
from jaxgemm.target import Target

CONFIGS: dict[str, tuple[Config, ...]] = {"sm80": sm80.CONFIGS, "sm90": sm90.CONFIGS}

_SECTOR_BYTES = 32
_WAVES_TO_FILL = np.array([[0], [0.5], [1], [2], [3]])  # By splitting K. 0 leaves it whole.


class Workload(NamedTuple):
    # Of the busiest SM.
    tiles: Any
    idle_tiles: Any  # How many fewer the average SM has.
    blocks_per_sm: Any
    pingpong: Any
    cramped: Any  # Whether the producer is short of registers.
    clustered: Any
    static: Any  # Whether many tiles are dealt out in advance.
    # Of a tile.
    k_blocks: Any
    out_lines: Any
    clipped_lines: Any  # Those of them that leave element by element.
    store_requests: Any
    # Of a block of K. A line is 128 bytes.
    mma_us: Any
    read_lines: Any  # From shared memory into the tensor cores.
    transposed_lines: Any  # Those of them that are B's and column-major.
    lines: Any  # Arriving in shared memory.
    straddling_lines: Any  # Those of them that lie across two cache lines.
    requests: Any  # To L2. Multicast shares them.
    split_sectors: Any  # Requests that start within a sector.
    unaligned_lines: Any  # Copied and shifted by threads.
    # Of the call.
    busy_share: Any  # Of the SMs.
    memory_us: Any
    repacks: Any
    repack_us: Any
    splits: Any
    partials_us: Any


@dataclass(frozen=True)
class Candidates:
    workload: Workload
    shape: tuple[int, int, int]
    config: Callable[[int], Config]  # By flat index.


def candidates(problem: Problem, target: Target, family: str, may_split: bool) -> Candidates:
    a, b, out = problem.a, problem.b, problem.out
    table = _table(family, target, a.column_major, b.column_major)
    repacks = list(itertools.product(*([False] if x.aligned else [False, True] for x in (a, b))))

    clusters = np.ceil(problem.m / table.a.span) * np.ceil(problem.n / table.b.span)
    whole_tiles = clusters * table.cluster * problem.batch
    all_blocks = problem.layers * np.ceil(problem.k / table.tile_k)
    partial_bytes = padded(replace(out, dtype=np.dtype(np.float32))).span_bytes
    most_splits = max(MAX_PARTIAL_BYTES // partial_bytes, 1) if may_split else 1
    slots = table.sms * table.blocks_per_sm
    wanted = _WAVES_TO_FILL[: None if most_splits > 1 else 1] * slots // whole_tiles
    k_blocks = np.ceil(all_blocks / np.minimum(np.maximum(wanted, 1), most_splits))
    splits = np.ceil(all_blocks / k_blocks)
    is_split = splits > 1
    mean_tiles = whole_tiles * splits / target.sm_count
    tiles = np.ceil(whole_tiles * splits / table.sms)

    loads = _load(a, table.a, [r[0] for r in repacks]) + _load(b, table.b, [r[1] for r in repacks])
    out_lines = table.tile_elements / LINE_BYTES * np.where(is_split, 4, out.dtype.itemsize)
    inside = problem.m * problem.n * problem.batch / (whole_tiles * table.tile_elements)
    out_straddles = 1 - _alignment(out) / LINE_BYTES
    repack_bytes = np.array([r[0] * a.nbytes + r[1] * b.nbytes for r in repacks])[:, None, None]
    nbytes = a.nbytes + b.nbytes + out.nbytes
    # L2 is two halves that each keep their own copy, so it starts to miss well before it is full.
    misses = np.minimum(np.maximum((nbytes + repack_bytes) / target.l2_bytes - 0.4, 0), 1)
    workload = Workload(
        tiles=tiles,
        idle_tiles=tiles - mean_tiles,
        blocks_per_sm=table.blocks_per_sm,
        pingpong=table.pingpong,
        cramped=table.cramped,
        clustered=table.cluster > 1,
        static=table.persistent & (tiles > 8),
        k_blocks=k_blocks,
        out_lines=out_lines,
        clipped_lines=out_lines * np.sqrt(inside) * (~is_split & (not out.aligned)),
        store_requests=out_lines * inside * (table.requests_per_out_line + out_straddles),
        mma_us=table.mma_us,
        read_lines=table.read_lines,
        transposed_lines=table.transposed_lines,
        lines=loads[0],
        straddling_lines=loads[1],
        requests=loads[2],
        split_sectors=loads[3],
        unaligned_lines=loads[4],
        busy_share=np.minimum(mean_tiles, 1),
        memory_us=nbytes * misses / target.bytes_per_us,
        repacks=repack_bytes > 0,
        repack_us=repack_bytes * (1 + misses) / target.bytes_per_us,
        splits=splits,
        partials_us=is_split * splits * (partial_bytes / target.bytes_per_us),
    )
    shape = (len(repacks), len(splits), len(table.configs))

    def config(index: int) -> Config:
        r, s, c = map(int, np.unravel_index(index, shape))
        repack_a, repack_b = repacks[r]
        return replace(
            table.configs[c], splits=int(splits[s, c]), repack_a=repack_a, repack_b=repack_b
        )

    return Candidates(workload, shape, config)


class _Side(NamedTuple):
    """How the configs load one of the problem's operands."""

    rows: np.ndarray
    span: np.ndarray  # The rows of a whole cluster.
    lines: np.ndarray
    narrow: np.ndarray  # Whether it asks for half lines.
    sharers: np.ndarray
    alignment: np.ndarray  # In bytes, of where tiles start within a stored line.


class _Table(NamedTuple):
    """What does not depend on the sizes, an entry a config."""

    configs: list[Config]
    a: _Side
    b: _Side
    tile_k: np.ndarray
    tile_elements: np.ndarray
    cluster: np.ndarray
    sms: np.ndarray  # That its clusters can use.
    cramped: np.ndarray
    blocks_per_sm: np.ndarray
    pingpong: np.ndarray
    persistent: np.ndarray
    mma_us: np.ndarray
    read_lines: np.ndarray
    transposed_lines: np.ndarray
    requests_per_out_line: np.ndarray


@functools.cache
def _table(family: str, target: Target, a_column_major: bool, b_column_major: bool) -> _Table:
    configs = [config for config in CONFIGS[family] if config.refusal(target) is None]

    def column(name: str, default: object = None) -> np.ndarray:
        return np.array([getattr(config, name, default) for config in configs])

    tile_m, tile_n, tile_k = column("tile_m"), column("tile_n"), column("tile_k")
    cluster_m, cluster_n = column("cluster_m", 1), column("cluster_n", 1)
    transposed = column("transposed", False)
    lines_per_row = tile_k * 2 / LINE_BYTES

    def side(is_m: np.ndarray, column_major: bool) -> _Side:
        rows = np.where(is_m, tile_m, tile_n)
        panel = np.ones_like(rows)
        if column_major and family == "sm90":
            b_panel = [cast(sm90.Sm90Config, config).b_panel(True) for config in configs]
            panel = np.where(is_m, sm90.PANEL, b_panel)
        return _Side(
            rows=rows,
            span=rows * np.where(is_m, cluster_m, cluster_n),
            lines=np.ceil(rows / panel) * panel * lines_per_row,
            narrow=panel == sm90.PANEL // 2,
            sharers=np.where(is_m, cluster_n, cluster_m),
            alignment=np.gcd(2 * rows if column_major else LINE_BYTES + 0 * rows, LINE_BYTES),
        )

    # A warp reads all of its tile's rows and columns; wgmma does so for 64 rows at a time.
    across_m = column("warps_m") if family == "sm80" else tile_m // 64
    b_reads = across_m * tile_n * lines_per_row
    flops_per_us = target.sm_flops_per_us
    if family == "sm80" and target.capability == 90:
        flops_per_us *= sm80.SHARE_OF_HOPPER_PEAK
    return _Table(
        configs=configs,
        a=side(~transposed, a_column_major),
        b=side(transposed, b_column_major),
        tile_k=tile_k,
        tile_elements=tile_m * tile_n,
        cluster=cluster_m * cluster_n,
        sms=np.array([size * target.clusters(size) for size in cluster_m * cluster_n]),
        cramped=column("accumulators", 0) > 128,
        blocks_per_sm=np.array([config.blocks_per_sm(target) for config in configs]),
        pingpong=column("pingpong", False),
        persistent=column("persistent", False),
        mma_us=2 * tile_m * tile_n * tile_k / flops_per_us,
        read_lines=column("warps_n", 1) * tile_m * lines_per_row + b_reads,
        transposed_lines=b_reads * np.where(transposed, a_column_major, b_column_major),
        requests_per_out_line=np.where(transposed, 1, sm90.PANEL / np.gcd(tile_n, sm90.PANEL)),
    )


def _alignment(matrix: Matrix) -> int:
    strides = (matrix.stride if matrix.outer > 1 else 0, *matrix.stack_strides)
    return math.gcd(math.gcd(*strides) * matrix.dtype.itemsize, LINE_BYTES)


def _load(matrix: Matrix, side: _Side, repacked: list[bool]) -> np.ndarray:
    """An operand's part of the workload's five counts, from `lines` to `unaligned_lines`."""

    def counts(stored: Matrix) -> np.ndarray:
        none = 0 * side.lines
        if not stored.aligned:
            return np.array([none, none, inside, none, side.lines])
        alignment = np.minimum(side.alignment, _alignment(stored))
        straddling = inside * (1 - alignment / LINE_BYTES + side.narrow / 2)
        split = inside * (alignment < _SECTOR_BYTES)
        requests = (inside + straddling) / side.sharers
        return np.array([side.lines, straddling, requests, split / side.sharers, none])

    inside = side.lines * np.minimum(matrix.rows / side.rows, 1)
    by_choice = {choice: counts(padded(matrix) if choice else matrix) for choice in set(repacked)}
    return np.stack([by_choice[choice] for choice in repacked], axis=1)[:, :, None]
