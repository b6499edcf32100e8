"""The kernel arguments that several kernels share. Keys are the members of the CUDA structs."""

import math

from jaxgemm.kernels.config import Buffers
from jaxgemm.problem import CHUNK_BYTES, ELEMENT_TYPES, Input, Matrix, Problem, Scales, ceil_div
from jaxgemm.runtime.launch import Argument, Integer, Pointer
from jaxgemm.target import Target

WARP_SIZE = 32
_CUDA_TYPES = ELEMENT_TYPES | {"float64": "double", "int4": "i4x2"}
_STORING_BAND_ROWS = 2
_GROUP_COLUMNS = (4, 5, 3)  # Of tiles, the best first: see kernel/scheduler.cuh.


def cuda_type(array: Matrix | Input | Scales) -> str:
    return _CUDA_TYPES[array.dtype.name]


def cuda_bool(value: object) -> str:
    return "true" if value else "false"


def operand_tile(matrix: Matrix, rows: int, depth: int, *panel: int, parts: int = 1) -> str:
    """The C++ type of an operand's tile."""
    parameters = (cuda_type(matrix), rows, depth, cuda_bool(matrix.column_major), *panel)
    tile = f"OperandTile<{', '.join(map(str, parameters))}>"
    if matrix.layer_order:
        order = sum(layer << 2 * place for place, layer in enumerate(matrix.layer_order))
        tile = f"Reordered<{tile}, {order:#b}>"
    return tile if parts == 1 else f"Twins<{tile}>"


# A `Divisor` whose quotient the compiler knows to be 0, so that it drops what depends on that.
NO_DIVISOR: Argument = {"value": 0, "multiplier": 0, "shift": 0}


def divisor(value: int) -> Argument:
    """A `Divisor`. The reciprocal errs by less than 2^-31 / value, too little to carry."""
    shift = 31 + (value - 1).bit_length()
    return {
        "value": Integer(value),
        "multiplier": Integer(ceil_div(1 << shift, value), "unsigned"),
        "shift": Integer(shift),
    }


def tensor(matrix: Matrix, buffer: int, *, const: bool) -> Argument:
    """A `GlobalTensor`."""
    return {
        "data": Pointer(buffer, f"{'const ' if const else ''}{cuda_type(matrix)}*"),
        "outer": Integer(matrix.outer),
        "inner": Integer(matrix.stored(matrix.inner)),
        "stride": Integer(matrix.stored(matrix.stride), "long long"),
        "stack_stride": [Integer(matrix.stored(x), "long long") for x in matrix.stack_strides],
    }


def operands(problem: Problem, buffers: Buffers, blocks_per_layer: Argument) -> dict[str, Argument]:
    """`GlobalOperands`."""
    b, *twin = buffers.b
    members: dict[str, Argument] = {
        "a": tensor(problem.a, buffers.a, const=True),
        "b": tensor(problem.b, b, const=True),
        "blocks_per_layer": blocks_per_layer,
    }
    return members | ({"twin": Pointer(twin[0], f"const {cuda_type(problem.b)}*")} if twin else {})


def results(problem: Problem, buffers: Buffers) -> list[Argument]:
    """A `GlobalTensor` for each result."""
    pairs = zip(problem.results, buffers.results, strict=True)
    return [tensor(matrix, buffer, const=False) for matrix, buffer in pairs]


def schedule(
    problem: Problem,
    target: Target,
    tile_m: int,
    tile_n: int,
    tile_k: int,
    concurrent: int,
    clustered: bool = False,
) -> tuple[int, Argument]:
    """The number of tiles, and a `BandScheduler` for when `concurrent` of them run at a time."""
    rows, columns = ceil_div(problem.m, tile_m), ceil_div(problem.n, tile_n)
    square_wave_rows = math.sqrt(concurrent * tile_n / tile_m)
    wanted_rows = _STORING_BAND_ROWS if _waits_for_stores(problem, target) else square_wave_rows
    band_rows = ceil_div(rows, min(rows, max(1, round(rows / wanted_rows))))
    last_band = (rows - 1) // band_rows
    # A narrow last group would be the slowest. Clusters gain nothing from groups.
    best = max(_GROUP_COLUMNS, key=lambda size: min((columns - 1) % size + 1, min(_GROUP_COLUMNS)))
    width = 1 if clustered else min(columns, best)
    last_group = (columns - 1) // width
    splits, first_batch_axis, _ = problem.out.stack
    count = rows * columns * splits * problem.batch
    k_blocks = problem.k_blocks(tile_k)
    return count, {
        "count": Integer(count),
        "per_matrix": divisor(rows * columns),
        "per_band": divisor(band_rows * columns),
        "band_rows": divisor(band_rows),
        "last_band_rows": divisor(rows - last_band * band_rows),
        "last_band": Integer(last_band),
        "group_columns": divisor(width),
        "last_group_columns": divisor(columns - last_group * width),
        "last_group": Integer(last_group),
        "columns": Integer(columns),
        "splits": divisor(splits),
        "first_batch_axis": divisor(first_batch_axis),
        "blocks_per_split": Integer(ceil_div(k_blocks, splits)),
        "k_blocks": Integer(k_blocks),
    }


def _waits_for_stores(problem: Problem, target: Target) -> bool:
    """Then low bands are faster: they finish the lines that neighbouring tiles share sooner."""
    out, l2 = problem.out, target.l2_bytes
    operands_stay = problem.a.nbytes + problem.b.nbytes <= l2 // 8
    return operands_stay and out.nbytes > l2 and not out.aligned and not out.column_major


def chunk_grid(matrix: Matrix, length: int) -> tuple[int, Argument]:
    """The number of chunks that cover `length` elements of every line, and their `ChunkGrid`."""
    return cell_grid(matrix, ceil_div(length * matrix.dtype.itemsize, CHUNK_BYTES), matrix.outer)


def cell_grid(matrix: Matrix, per_line: int, lines: int) -> tuple[int, Argument]:
    """The same for any grid over each matrix of a stack."""
    count = per_line * lines * math.prod(matrix.stack)
    return count, {
        "count": Integer(count),
        "per_line": divisor(per_line),
        "lines": divisor(lines),
        "layers": divisor(matrix.stack[0]),
        "first_batch_axis": divisor(matrix.stack[1]),
    }
