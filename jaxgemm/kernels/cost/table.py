"""The properties of tiled configs that no size affects, so that many problems share them."""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxgemm.kernels import fusion
from jaxgemm.kernels.config import PANEL
from jaxgemm.problem import Gather, Matrix, Problem, Scales, round_up
from jaxgemm.target import CACHE_LINE_BYTES, Target

_LINE_BITS = 8 * CACHE_LINE_BYTES
_NARROW_SUBTILE = 0.2


class Pipeline(NamedTuple):
    """What a config says about itself, for operands of given types and layouts."""

    stages: int
    warps: int
    a_readers: int  # A stage's A is read this many times.
    b_readers: int
    # These are for a block of K, as in `Demand`.
    mma_us: float = 0
    instructions: float = 0
    weights: float = 0
    scales: int = 0
    waits: float = 0
    # Threads shift so many lines of an unaligned operand for each trip to L2. Without any, they
    # copy it in narrow units.
    shifted_lines: int = 0
    subtiles: int = 0
    narrow_store_cost: float = 1
    staged: bool = True  # Whether results leave through shared memory.
    spare_registers: int = 256  # A fused function's inputs can have this many without spilling.
    panel: int = 1  # A column-major B is loaded in multiples of this many rows.
    pingpong: bool = False
    transposed: bool = False
    persistent: bool = False
    skips_half_tiles: bool = False
    longest_run: int = 0  # It stores an unaligned result in bulk, if its `run_length` is no more.
    # These split K without a second kernel: among the warps of a block, or the blocks of a cluster.
    slices: int = 1  # The counts above are for one slice.
    segments: int = 1
    splits_last_wave: bool = False


class Side(NamedTuple):
    """How a config loads a block of K of one of the problem's operands."""

    rows: Any
    span: Any  # A whole cluster has this many rows.
    lines: Any  # A block of K fills this many cache lines.
    parts: Any  # It asks for each line in so many.
    sharers: Any  # So many blocks of a cluster get the same.
    alignment: Any  # Tiles start at multiples of this many bytes within a stored row.
    copied: Any  # Whether it reads a transposed copy.


class Tile(NamedTuple):
    block_k: Any  # With slices, this is a block for each.
    elements: Any
    images: Any  # It is stored this many times: twice, if the config mirrors.
    fused_images: Any  # The fused function runs for so many of those.
    store_parts: Any  # A line of the result is stored in so many.
    subtile_waste: Any  # A narrow last subtile slows the fused function by this factor.
    shared_lines: Any
    cluster: Any
    sms: Any
    resident: Any


class Table(NamedTuple):
    """Each field of these has an entry for each config."""

    pipeline: Any
    a: Side
    b: Side
    tile: Tile


def of(configs: tuple[Any, ...], problem: Problem, target: Target, numbers: Any = ...) -> Table:
    """Returns the table of the configs with these numbers, for a problem that is `sizeless`."""
    columns = iter(_columns(configs, problem, target)[:, numbers])
    kinds: Any = (Pipeline, Side, Side, Tile)
    return Table(*(kind(*(next(columns) for _ in kind._fields)) for kind in kinds))


@functools.lru_cache(maxsize=16)
def sizeless(problem: Problem) -> Problem:
    """Returns the problem without its sizes and inputs. A table thus misses a stage that those
    cost a config."""

    def matrix(x: Matrix) -> Matrix:
        return Matrix(x.dtype, 1, 1, x.column_major, 1)

    def unstrided(x: Scales) -> Scales:
        return Scales(x.dtypes, x.block_rows, x.block_k, min(x.row_stride, 1), min(x.k_stride, 1))

    fused = problem.fusion and replace(problem.fusion, functor=fusion.IDENTITY, inputs=())
    a, b, out = map(matrix, (problem.a, problem.b, problem.out))
    scales = tuple(x and unstrided(x) for x in problem.scales)
    groups = problem.groups and replace(problem.groups, count=1)
    gathers = tuple(x and Gather(1) for x in problem.gathers)
    return Problem(a, b, out, fused, problem.algorithm, scales, groups, problem.symmetric, gathers)


@functools.lru_cache(maxsize=1024)
def _columns(configs: tuple[Any, ...], problem: Problem, target: Target) -> np.ndarray:
    return np.array([_row(x, problem, target) for x in configs], float).T.copy()


@functools.lru_cache(maxsize=16384)
def _row(config: Any, problem: Problem, target: Target) -> tuple[float, ...]:
    pipeline, block_k = config.pipeline(problem, target), config.block_k(problem)
    cluster_m, cluster_n = config.cluster_shape
    slices, step_k = pipeline.slices, pipeline.slices * block_k
    pipeline = pipeline._replace(
        **{x: slices * getattr(pipeline, x) for x in ("warps", "mma_us", "instructions")}
    )

    def side(matrix: Matrix, is_m: bool, copied: bool, gather: Gather | None) -> Side:
        column_major = matrix.column_major and not copied
        rows = config.tile_m if is_m else config.tile_n
        panel = pipeline.panel if column_major and not is_m else 1
        lines = round_up(rows, panel) * step_k * matrix.bits / _LINE_BITS
        rows //= 1 if is_m else problem.products
        run_bits = (rows if column_major else block_k) * matrix.bits
        return Side(
            rows=rows,
            span=rows * (cluster_m if is_m else cluster_n),
            lines=lines,
            parts=max(_LINE_BITS / run_bits, 2 if panel == PANEL // 2 else 1),
            sharers=1 if gather else cluster_n if is_m else cluster_m,
            alignment=math.gcd(run_bits // 8 * column_major, CACHE_LINE_BYTES),
            copied=copied,
        )

    are_m = not pipeline.transposed, pipeline.transposed
    a, b = map(side, (problem.a, problem.b), are_m, config.transposes(problem), problem.gathers)
    read_rows = pipeline.a_readers * config.tile_m + pipeline.b_readers * config.tile_n
    columns, images = config.columns(problem), 1 + config.mirrors(problem)
    cluster = cluster_m * cluster_n
    blocks = cluster * pipeline.segments
    tile = Tile(
        block_k=step_k,
        elements=config.tile_m * columns,
        images=images,
        fused_images=images - config.mirrors_results(problem),
        store_parts=1 if pipeline.transposed else PANEL / math.gcd(columns, PANEL),
        subtile_waste=1 + _NARROW_SUBTILE * (columns > PANEL and columns % PANEL > 0),
        shared_lines=read_rows * step_k * problem.bits / _LINE_BITS,
        cluster=cluster,
        sms=blocks * target.clusters(blocks),
        resident=config.blocks_per_sm(target),
    )
    return (*pipeline, *a, *b, *tile)
