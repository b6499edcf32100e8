"""The kernel arguments that several kernels share. Keys are the members of the CUDA structs."""

import math

from jaxgemm.problem import CHUNK_BYTES, Matrix, Problem, ceil_div
from jaxgemm.runtime.launch import Argument, Integer, Pointer, TensorMap

CUDA_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "float"}
WARP_SIZE = 32


def cuda_type(matrix: Matrix) -> str:
    return CUDA_TYPES[matrix.dtype.name]


def cuda_bool(value: bool) -> str:
    return str(value).lower()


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
        "inner": Integer(matrix.inner),
        "stride": Integer(matrix.stride, "long long"),
        "stack_stride": [Integer(stride, "long long") for stride in matrix.stack_strides],
    }


def mapped_tensor(
    matrix: Matrix, buffer: int, box: tuple[int, int], policy: int, *, const: bool
) -> Argument:
    """A `MappedTensor` whose boxes measure (inner, outer)."""
    size = matrix.dtype.itemsize
    # The driver forbids stride 0. Such an axis has the extent 1, so any other stride will do.
    strides = [stride * size or CHUNK_BYTES for stride in (matrix.stride, *matrix.stack_strides)]
    extents = (matrix.inner, matrix.outer, *matrix.stack)
    return {
        "tensor": tensor(matrix, buffer, const=const),
        "map": TensorMap(buffer, size, extents, tuple(strides), (*box, 1, 1, 1)),
        "policy": Integer(policy, "unsigned long long"),
    }


def schedule(
    problem: Problem, tile_m: int, tile_n: int, tile_k: int, concurrent: int
) -> tuple[int, Argument]:
    """The number of tiles, and a `BandScheduler` for when `concurrent` of them run at a time."""
    rows, columns = ceil_div(problem.m, tile_m), ceil_div(problem.n, tile_n)
    square_wave_rows = math.sqrt(concurrent * tile_n / tile_m)
    band_rows = ceil_div(rows, min(rows, max(1, round(rows / square_wave_rows))))
    last_band = (rows - 1) // band_rows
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
        "columns": Integer(columns),
        "splits": divisor(splits),
        "first_batch_axis": divisor(first_batch_axis),
        "blocks_per_split": Integer(ceil_div(k_blocks, splits)),
        "k_blocks": Integer(k_blocks),
    }


def chunk_grid(matrix: Matrix, length: int) -> tuple[int, Argument]:
    """The number of chunks that cover `length` elements of every line, and their `ChunkGrid`."""
    per_line = ceil_div(length * matrix.dtype.itemsize, CHUNK_BYTES)
    count = per_line * matrix.outer * math.prod(matrix.stack)
    return count, {
        "count": Integer(count),
        "per_line": divisor(per_line),
        "lines": divisor(matrix.outer),
        "layers": divisor(matrix.stack[0]),
        "first_batch_axis": divisor(matrix.stack[1]),
    }
