"""What each candidate config would ask of the GPU, counted from the shapes alone.

Counts are arrays that broadcast to (ways to repack, ways to split K, the family's configs), so that
a thousand candidates cost little more than one.
"""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxgemm.kernels import fusion, plan, scheduling, triangle
from jaxgemm.kernels.config import PANEL, Config, TensorConfig
from jaxgemm.kernels.cost import l2, slowdown
from jaxgemm.problem import Matrix, Problem, Ragged, Scales
from jaxgemm.target import CACHE_LINE_BYTES, SECTOR_BYTES, Target

# Split-K fills this many waves. 0 leaves K whole.
_WAVES_TO_FILL = np.array([[0], [0.5], [1], [2], [3]])
# Over more tiles than this, SMs drift apart, because they get unequal shares of the bandwidth.
# The tiles of an SM that has so many blocks of K in all count double.
_DRIFTING_TILES, _DRIFTING_BLOCKS = 8, 128
_LAST_WAVE_SAVING = 0.28  # It is less than half a wave, since idle SMs lend others their power.
_TOLERABLE_SPILLS = 16  # A thread may spill this many registers.


class Pipeline(NamedTuple):
    """What the model needs to know about a config, for operands of given types and layouts."""

    stages: int
    mma_us: float  # The tensor cores take this long over a block of K.
    readers: tuple[int, int]  # A stage's A, and its B, are each read this many times.
    unaligned_lines_per_pass: int
    spare_registers: int  # A fused function's inputs can have this many without spilling.
    cluster: tuple[int, int]
    panel: int  # A column-major B is loaded in multiples of this many rows.
    pingpong: bool
    transposed: bool
    persistent: bool
    cluster_k: int = 1
    splits_last_wave: bool = False


class PipelinedConfig(TensorConfig):
    """A config whose loads run several blocks of K ahead of its products."""

    @abstractmethod
    def pipeline(self, problem: Problem, target: Target) -> Pipeline:
        """Describes the config to the model, for a problem that has no real sizes."""

    def mirrors(self, problem: Problem) -> bool:
        return problem.symmetric and self.tile_m % triangle.CELL == self.tile_n % triangle.CELL == 0

    def mirrors_results(self, problem: Problem) -> bool:
        """Says whether it also applies the fused function to only one triangle."""
        return False

    def is_candidate(self, problem: Problem, target: Target) -> bool:
        """Says whether the model may choose the config for a problem and a GPU that it fits."""
        return True


class Workload(NamedTuple):
    # These describe the busiest SM.
    tiles: Any
    idle_tiles: Any  # The average SM has this many fewer.
    blocks_per_sm: Any
    pingpong: Any
    transposed: Any  # This share of the result is stored transposed.
    stages: Any
    clustered: Any
    static: Any  # Whether many tiles are dealt out in advance.
    relaunches: Any  # Whether blocks exit to make room for others.
    # These describe a tile. Lines are cache lines, of 128 bytes.
    k_blocks: Any
    out_lines: Any
    clipped_lines: Any  # These of the `out_lines` leave element by element.
    store_requests: Any
    instructions: Any  # The fused function runs these. The next four are for its inputs.
    row_loads: Any
    staged_lines: Any
    scattered_loads: Any
    spills: Any
    # These describe a block of K.
    mma_us: Any
    read_lines: Any  # The tensor cores read these from shared memory.
    transposed_lines: Any  # These of the `read_lines` are B's and column-major.
    lines: Any  # These arrive by TMA, or by plain cp.async.
    requests: Any  # These go to L2. Multicast shares them.
    straddling_requests: Any  # These further requests fetch the second part of a line.
    halved_requests: Any  # These of the `requests` are made in two halves.
    short_lines: Any  # These are of a column-major operand with fewer rows than half a panel.
    split_sectors: Any  # These requested lines start within a sector.
    unaligned_lines: Any  # Threads copy and shift these.
    unaligned_passes: Any
    # These describe the call.
    busy_share: Any  # This share of the SMs has work.
    memory_us: Any  # Memory would take this long if everything missed L2.
    misses: Any  # This share misses L2.
    write_share: Any
    rereads: Any  # L2 serves this many bytes for each that memory moves.
    scatter: Any  # It is 1 where blocks that are out of step write single lines.
    repack_us: Any
    splits: Any
    partials_us: Any
    exchanged_lines: Any  # A block gets these from the others, if its cluster splits K.
    # These describe the card, beside the one that the weights were fitted on.
    clock_slowdown: Any
    load_slowdown: Any
    slower_mma_us: Any  # A block of K keeps the tensor cores busy this much longer.


def _fields(first: str, last: str) -> tuple[str, ...]:
    names = Workload._fields
    return names[names.index(first) : names.index(last) + 1]


_FUSED_COUNTS = _fields("instructions", "spills")
_LOAD_COUNTS = _fields("lines", "unaligned_passes")


class _Side(NamedTuple):
    """How the configs load a block of K of one of the problem's operands."""

    rows: np.ndarray
    span: np.ndarray  # A whole cluster has this many rows.
    lines: np.ndarray  # A block of K fills this many cache lines.
    narrow: np.ndarray  # Whether it asks for half cache lines.
    sharers: np.ndarray
    alignment: np.ndarray  # Tiles start at multiples of this many bytes within a stored row.
    unaligned_passes: np.ndarray
    copied: np.ndarray  # Whether it reads a transposed copy.


class _Table(NamedTuple):
    configs: list[PipelinedConfig]
    a: _Side
    b: _Side
    pipelines: Pipeline  # Each of its fields is an array.
    block_k: np.ndarray
    tile_elements: np.ndarray
    cluster: np.ndarray
    sms: np.ndarray  # A config's clusters can use this many.
    blocks_per_sm: np.ndarray
    read_lines: np.ndarray
    transposed_lines: np.ndarray
    requests_per_out_line: np.ndarray
    copies: np.ndarray  # A tile is stored this many times: twice, if the config mirrors.
    fused_elements: np.ndarray  # The fused function runs for so many elements of a tile.


class Candidates(NamedTuple):
    workload: Workload
    shape: tuple[int, int, int]
    # It is false where a fused function would spill so much that compiling takes minutes.
    usable: Any
    config: Callable[[int], Config]  # This makes the candidate at a flat index.


def candidates(
    kind: type[PipelinedConfig], problem: Problem, target: Target, splits_k: bool
) -> Candidates | None:
    a, b, out = problem.a, problem.b, problem.out
    if (configs := _table(kind, _sizeless(problem), target)) is None:
        return None
    repacks = list(itertools.product(*([False] if x.aligned else [False, True] for x in (a, b))))
    repack_a, repack_b = zip(*repacks, strict=True)

    clusters = tile_rows(problem, configs.a.span) * np.ceil(problem.n / configs.b.span)
    if problem.symmetric:
        halved = triangle.tiles(problem.m, configs.a.span, configs.b.span)
        clusters = np.where(configs.copies > 1, halved, clusters)
    stored = configs.tile_elements * configs.copies
    whole_tiles = clusters * configs.cluster * problem.batch
    cluster_k, last_wave = configs.pipelines.cluster_k, configs.pipelines.splits_last_wave
    k_blocks, splits = _ways_to_split(problem, configs, whole_tiles, splits_k)
    is_split = splits > 1
    mean_tiles = whole_tiles * splits * cluster_k / target.sm_count
    tiles = np.ceil(waves := whole_tiles * splits * cluster_k / configs.sms)
    segments = cluster_k + last_wave
    can_cut = splits_k and not (problem.groups or problem.symmetric or problem.a.slab_order)
    fills = np.where(last_wave, (tiles - waves >= 0.5) & (tiles > 1), tiles == 1)
    is_sound = (segments == 1) | (can_cut & fills & ~is_split & (k_blocks >= 2 * segments))
    k_blocks = np.ceil(k_blocks / cluster_k) * (1 - last_wave * _LAST_WAVE_SAVING / tiles)
    relaunches = ~configs.pipelines.persistent & (tiles > configs.blocks_per_sm)
    drifts = tiles * (1 + (tiles * k_blocks >= _DRIFTING_BLOCKS)) > _DRIFTING_TILES
    fits_at_once = tiles <= scheduling.TILES_PER_SHORT_LIVED_BLOCK * configs.blocks_per_sm

    both = _load(a, configs.a, repack_a) + _load(b, configs.b, repack_b)
    loads = dict(zip(_LOAD_COUNTS, both, strict=True))
    result_size = sum(result.dtype.itemsize for result in problem.results)
    out_lines = stored / CACHE_LINE_BYTES * np.where(is_split, 4 * problem.products, result_size)
    inside = problem.m * problem.n * problem.batch / (whole_tiles * stored)
    out_straddles = 1 - out.alignment / CACHE_LINE_BYTES
    nbytes = problem.read_bytes + problem.written_bytes
    repack_bytes = sum(
        (np.array(repacked)[:, None, None] | side.copied) * size
        for repacked, side, size in (
            (repack_a, configs.a, a.nbytes),
            (repack_b, configs.b, b.nbytes * problem.products),
        )
    )
    misses = l2.misses(nbytes + repack_bytes, target)
    moved_bytes = nbytes + _repeated_bytes(problem) + _refetched_bytes(problem, configs, target)
    busy_share, slower = np.minimum(mean_tiles, 1), slowdown.of(target)
    workload = Workload(
        tiles=tiles,
        idle_tiles=tiles - mean_tiles,
        blocks_per_sm=configs.blocks_per_sm,
        pingpong=configs.pipelines.pingpong,
        transposed=np.where(configs.copies > 1, 0.5, configs.pipelines.transposed),
        stages=configs.pipelines.stages,
        clustered=configs.cluster > 1,
        static=drifts & (configs.pipelines.persistent | fits_at_once),
        relaunches=relaunches,
        k_blocks=k_blocks,
        out_lines=out_lines,
        clipped_lines=out_lines * np.sqrt(inside) * (~is_split & (not out.aligned)),
        store_requests=out_lines * (inside * (configs.requests_per_out_line + out_straddles)),
        **_fused(problem, configs, is_split, kind.uses_tma),
        mma_us=configs.pipelines.mma_us,
        read_lines=configs.read_lines,
        transposed_lines=configs.transposed_lines,
        **loads,
        busy_share=busy_share,
        memory_us=moved_bytes / target.bytes_per_us,
        misses=misses,
        rereads=mean_tiles
        * k_blocks
        * loads["requests"]
        * (target.sm_count * CACHE_LINE_BYTES / nbytes * slower.l2 / slower.memory),
        write_share=problem.written_bytes / nbytes,
        scatter=(relaunches | (configs.blocks_per_sm > 1))
        * (configs.b.rows < problem.n)
        * np.square(64 / configs.b.rows),
        repack_us=repack_bytes * (1 + misses) / target.bytes_per_us,
        splits=splits,
        partials_us=is_split * splits * (plan.partial_bytes(problem) / target.bytes_per_us),
        exchanged_lines=(segments - 1)
        * stored
        * problem.products
        * 4
        / CACHE_LINE_BYTES
        / (2 - configs.pipelines.pingpong),
        clock_slowdown=slower.clock,
        load_slowdown=slower.of_loads(busy_share),
        slower_mma_us=slowdown.excess(slower.mma) * configs.pipelines.mma_us,
    )
    shape = (len(repacks), len(splits), len(configs.configs))

    def config(index: int) -> Config:
        r, s, c = map(int, np.unravel_index(index, shape))
        return replace(
            configs.configs[c], splits=int(splits[s, c]), repack_a=repack_a[r], repack_b=repack_b[r]
        )

    return Candidates(workload, shape, _usable(workload, configs) & is_sound, config)


def tile_rows(problem: Problem, rows: Any) -> Any:
    """Returns how many tiles of this height cover M."""
    if problem.groups is None or not problem.is_ragged(Ragged.ROWS):
        return np.ceil(problem.m / rows)
    used = min(problem.groups.count, problem.m)
    return used * _covering(problem.m / used, rows)


def k_blocks_of_tile(problem: Problem, block_k: Any) -> Any:
    """Returns how many blocks of this length one tile sums."""
    if problem.groups is None or not problem.is_ragged(Ragged.K):
        return problem.slabs * np.ceil(problem.k / block_k)
    return _covering(problem.k / problem.groups.count, block_k)


def _covering(mean: float, step: Any) -> Any:
    """Returns the mean number of steps that cover a group, if sizes are spread exponentially. That
    is one for small groups, and half a step too many for large ones."""
    return -1 / np.expm1(-step / mean)


def _sizeless(problem: Problem) -> Problem:
    """Returns the problem without its sizes and inputs, so that many problems share one table.
    The table thus misses a stage that those cost a config."""

    def matrix(x: Matrix) -> Matrix:
        return Matrix(x.dtype, 1, 1, x.column_major, 1)

    def unstrided(x: Scales) -> Scales:
        return Scales(x.dtypes, x.block_rows, x.block_k, min(x.row_stride, 1), min(x.k_stride, 1))

    fused = problem.fusion and replace(problem.fusion, functor=fusion.IDENTITY, inputs=())
    a, b, out = map(matrix, (problem.a, problem.b, problem.out))
    scales = tuple(x and unstrided(x) for x in problem.scales)
    groups = problem.groups and replace(problem.groups, count=1)
    return Problem(a, b, out, fused, problem.algorithm, scales, groups, problem.symmetric)


@functools.cache
def _table(kind: type[PipelinedConfig], problem: Problem, target: Target) -> _Table | None:
    shipped = [x for x in kind.shipped(kind.families[0]) if x.is_candidate(problem, target)]
    configs = [x for x in shipped if not (x.refusal(target) or x.problem_refusal(problem))]
    if not configs:
        return None
    described = (x.pipeline(problem, target) for x in configs)
    pipes: Any = Pipeline._make(map(np.array, zip(*described, strict=True)))
    tiles = np.array([(x.tile_m, x.tile_n, x.block_k(problem)) for x in configs])
    (tile_m, tile_n, block_k), (cluster_m, cluster_n) = tiles.T, pipes.cluster.T
    copied = np.array([x.transposes(problem) for x in configs]).T
    column_major = ~copied & [[problem.a.column_major], [problem.b.column_major]]
    lines_per_row = block_k * problem.bits / 8 / CACHE_LINE_BYTES

    def side(number: int, matrix: Matrix, is_m: np.ndarray) -> _Side:
        rows: Any = np.where(is_m, tile_m, tile_n)
        panel = np.where(column_major[number] & ~is_m, pipes.panel, 1)
        lines = np.ceil(rows / panel) * panel * lines_per_row * (matrix.bits / problem.bits)
        rows = rows // np.where(is_m, 1, problem.products)
        return _Side(
            rows=rows,
            span=rows * np.where(is_m, cluster_m, cluster_n),
            lines=lines,
            narrow=panel == PANEL // 2,
            sharers=np.where(is_m, cluster_n, cluster_m),
            alignment=np.gcd(rows * matrix.bits // 8 * column_major[number], CACHE_LINE_BYTES),
            unaligned_passes=np.ceil(lines / pipes.unaligned_lines_per_pass),
            copied=copied[number],
        )

    a_reads, b_reads = pipes.readers.T * (tile_m, tile_n) * lines_per_row
    elements = tile_m * tile_n // problem.products
    copies = np.array([1 + x.mirrors(problem) for x in configs])
    out_requests = PANEL / np.gcd(tile_n // problem.products, PANEL)
    return _Table(
        configs=configs,
        a=side(0, problem.a, ~pipes.transposed),
        b=side(1, problem.b, pipes.transposed),
        pipelines=pipes,
        block_k=block_k,
        tile_elements=elements,
        cluster=cluster_m * cluster_n,
        sms=np.array(
            [size * target.clusters(size) for size in cluster_m * cluster_n * pipes.cluster_k]
        ),
        blocks_per_sm=np.array([config.blocks_per_sm(target) for config in configs]),
        read_lines=a_reads + b_reads,
        transposed_lines=b_reads * np.where(pipes.transposed, *column_major),
        requests_per_out_line=np.where(pipes.transposed, 1, out_requests),
        copies=copies,
        fused_elements=elements * (copies - [x.mirrors_results(problem) for x in configs]),
    )


def _refetched_bytes(problem: Problem, configs: _Table, target: Target) -> Any:
    """The weights include the time that Hopper's memory takes over these, so the rest counts."""
    if not (share := slowdown.excess(slowdown.of(target).memory)):
        return 0
    wave_elements = configs.sms * configs.blocks_per_sm * configs.tile_elements
    return share * l2.refetched_bytes(problem, target, wave_elements)


def _repeated_bytes(problem: Problem) -> float:
    """A slab that is summed several times, as a part of float32 is, is read as many times."""
    operands = (problem.a, *[problem.b] * problem.products)
    return sum(x.nbytes * (len(x.slab_order) / x.stack[0] - 1) for x in operands if x.slab_order)


def _ways_to_split(
    problem: Problem, configs: _Table, whole_tiles: Any, splits_k: bool
) -> tuple[Any, Any]:
    """Returns each range's blocks of K, and the splits, with a row for each of `_WAVES_TO_FILL`."""
    all_blocks = k_blocks_of_tile(problem, configs.block_k)
    is_long = problem.slabs * problem.k > plan.SHORTEST_SPLIT_K
    most_splits = plan.most_splits(problem) if splits_k and is_long else 1
    waves = _WAVES_TO_FILL if most_splits > 1 else _WAVES_TO_FILL[:1]
    wanted = np.floor(waves * (configs.sms * configs.blocks_per_sm) / whole_tiles)
    parts = np.minimum(np.maximum(wanted, 1), most_splits)
    k_blocks = np.minimum(np.ceil(all_blocks / parts), all_blocks)
    return k_blocks, np.ceil(all_blocks / k_blocks)


def _fused(problem: Problem, configs: _Table, is_split: Any, stages_inputs: bool) -> dict[str, Any]:
    """Returns the `_FUSED_COUNTS`. With split-K, they fall to the reduction."""
    if problem.fusion is None:
        return dict.fromkeys(_FUSED_COUNTS, 0)
    counts: Any = fusion.counts(problem, stages_inputs)
    if np.any(configs.pipelines.transposed):
        swapped = fusion.counts(problem.transposed(), stages_inputs=True)
        counts = counts._make(
            np.where(configs.pipelines.transposed, *x) for x in zip(swapped, counts, strict=True)
        )
    per_element = counts._asdict()
    columns = np.where(configs.pipelines.transposed, configs.a.rows, configs.b.rows)
    narrow = fusion.narrow_instructions(per_element.pop("row_states"), columns)
    per_element["instructions"] = per_element["instructions"] + narrow
    per_element["spills"] = np.maximum(
        per_element.pop("registers") - configs.pipelines.spare_registers, 0
    )
    elements = configs.fused_elements * ~is_split
    return {name: count * elements for name, count in per_element.items()}


def _usable(workload: Workload, configs: _Table) -> Any:
    shortfall = workload.spills / configs.fused_elements
    # Row 0 has no split-K.
    return shortfall <= max(_TOLERABLE_SPILLS, np.atleast_2d(shortfall)[0].min())


def _load(matrix: Matrix, side: _Side, repacked: tuple[bool, ...]) -> np.ndarray:
    """Returns an operand's share of the `_LOAD_COUNTS`."""
    inside = side.lines * np.minimum(matrix.rows / side.rows, 1)
    none = np.zeros_like(inside)

    def counts(stored: Matrix) -> list[np.ndarray]:
        if not stored.aligned:
            return [none, inside, none, none, none, none, side.lines, side.unaligned_passes]
        arriving = side.lines if stored.column_major else inside  # Rows past the edge are skipped.
        alignment = np.minimum(side.alignment, stored.alignment)
        own = inside / side.sharers
        parts = 1 + side.narrow
        straddling = own * parts * np.maximum(1 - parts * alignment / CACHE_LINE_BYTES, 0)
        short = (stored.column_major and stored.rows < PANEL // 2) * PANEL / side.sharers
        split = own * (alignment < SECTOR_BYTES)
        return [arriving, own, straddling, own * side.narrow, short, split, none, none]

    by_choice = {
        choice: counts(matrix.in_scratch() if choice else matrix) for choice in set(repacked)
    }
    loads = np.array([by_choice[choice] for choice in repacked])
    if side.copied.any():
        loads = np.where(
            side.copied, counts(replace(matrix, column_major=False).in_scratch()), loads
        )
    return loads.swapaxes(0, 1)[:, :, None]
