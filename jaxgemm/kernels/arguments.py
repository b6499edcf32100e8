"""The C++ types and arguments that several kernels share. Keys are the CUDA structs' members."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxgemm.dtypes import ELEMENT_TYPES
from jaxgemm.problem import (
    Gather,
    Input,
    Matrix,
    Problem,
    Quantization,
    Ragged,
    Reduction,
    Role,
    ceil_div,
)
from jaxgemm.runtime.launch import Argument, Integer, Pointer
from jaxgemm.target import CHUNK_BYTES

WARP_SIZE = 32
_CUDA_TYPES = ELEMENT_TYPES | {
    "float64": "double",
    "float8_e8m0fnu": "f8e8m0",
    "int4": "i4x2",
    "uint4": "u4x2",
    "float4_e2m1fn": "f4x2",
}
_POINTERS = {Role.SCALE: "data", Role.ZERO_POINT: "zero_points"}  # These are members of `Scales`.


class TileList(NamedTuple):
    """Where a kernel has listed the indices of some of a scheduler's tiles."""

    length: Pointer
    indices: Pointer


@dataclass(frozen=True)
class Buffers:
    """The numbers of the custom call's buffers that hold a problem's arrays, by role and side."""

    numbers: Mapping[tuple[Role, int | None], tuple[int, ...]]
    counter: int | None = None  # This scratch counts the tiles that have been claimed.
    tiles: TileList | None = None  # With this, a GEMM computes only the listed tiles.

    def of(self, role: Role, side: int | None = None) -> tuple[int, ...]:
        return self.numbers.get((role, side), ())

    @property
    def a(self) -> int:
        return self.of(Role.FACTOR, 0)[0]

    @property
    def b(self) -> tuple[int, ...]:
        return self.of(Role.FACTOR, 1)

    @property
    def results(self) -> tuple[int, ...]:
        return self.of(Role.RESULT)

    def moved(self, role: Role, numbers: tuple[int, ...], side: int | None = None) -> "Buffers":
        """Returns the numbering once these buffers hold the arrays of one role and side."""
        return replace(self, numbers={**self.numbers, (role, side): numbers})

    def transposed(self) -> "Buffers":
        other = {0: 1, 1: 0, None: None}
        return replace(self, numbers={(r, other[side]): x for (r, side), x in self.numbers.items()})


def cuda_type(array: Matrix | Input | Reduction | Quantization) -> str:
    return _CUDA_TYPES[array.dtype.name]


def cuda_bool(value: object) -> str:
    return "true" if value else "false"


def template(name: str, *parameters: str | int | None) -> str:
    """Returns a C++ type. Its last parameters may be None, for their defaults."""
    return f"{name}<{', '.join(str(x) for x in parameters if x is not None)}>"


def operand_tiles(
    problem: Problem, tile: tuple[int, int, int], panels: tuple[int | None, ...] = (None, None)
) -> str:
    """Defines the C++ types A and B, with all the wrappers of tile/operands.cuh that apply.

    `tile` has a's rows, b's rows and a block of K. A panel is widest unless its width is given.
    """
    block_k, definitions = tile[2], ""
    for side, (name, matrix) in enumerate((("A", problem.a), ("B", problem.b))):
        rows, order = tile[side], cuda_bool(matrix.column_major)
        kind = template("OperandTile", cuda_type(matrix), rows, block_k, order, panels[side])
        if matrix.slab_order:
            slabs = sum(slab << 2 * place for place, slab in enumerate(matrix.slab_order))
            kind = f"Reordered<{kind}, {slabs:#b}>"
        if side:
            kind = for_each_product(kind, problem)
        if problem.is_ragged((Ragged.ROWS, Ragged.COLUMNS)[side]) or problem.cuts_blocks_of_k:
            kind = f"Ragged<{kind}>"
        if gather := problem.gathers[side]:
            kind = f"Gathered<{kind}, {cuda_bool(gather.has_fill)}>"
        if scales := problem.scales[side]:
            is_uniform = cuda_bool(problem.has_uniform_scales(side, rows))
            stored, *zero = (_CUDA_TYPES[dtype.name] for _, dtype in scales.dtypes)
            entries = template("Scales", stored, scales.run(block_k), is_uniform, *zero)
            kind = f"Scaled<{kind}, {entries}>"
        definitions += f"using {name} = {kind};\n"
    return definitions


def scale_registers(problem: Problem, side: int, rows: int, block_k: int, own_rows: int) -> int:
    """Returns the registers that a thread needs to scale its `own_rows` of a tile. Each row has an
    offset, and entries for the current block, the current round and the next round."""
    if (scales := problem.scales[side]) is None:
        return 0
    held_rows = 1 if problem.has_uniform_scales(side, rows) else own_rows
    return held_rows * (1 + 3 * len(scales.dtypes) * block_k // scales.run(block_k))


def for_each_product(tile: str, problem: Problem) -> str:
    """Returns the C++ type of B, given that of one of its tiles."""
    return tile if problem.products == 1 else f"Dual<{tile}>"


# A `Divisor` whose quotient the compiler knows to be 0, so that it drops what depends on that.
NO_DIVISOR: Argument = {"value": 0, "multiplier": 0, "shift": 0}


def divisor(value: int) -> Argument:
    """Returns a `Divisor`. The reciprocal errs by less than 2^-31 / value, too little to carry."""
    shift = 31 + (value - 1).bit_length()
    return {
        "value": Integer(value),
        "multiplier": Integer(ceil_div(1 << shift, value), "unsigned"),
        "shift": Integer(shift),
    }


def tensor(matrix: Matrix, buffer: int, *, const: bool) -> Argument:
    """Returns a `GlobalTensor`."""
    return {
        "data": Pointer(buffer, f"{'const ' if const else ''}{cuda_type(matrix)}*"),
        "outer": Integer(matrix.outer),
        "inner": Integer(matrix.stored(matrix.inner)),
        "stride": Integer(matrix.stored(matrix.stride), "long long"),
        "stack_stride": [Integer(matrix.stored(x), "long long") for x in matrix.stack_strides],
    }


def operands(
    problem: Problem, buffers: Buffers, block_k: int, has_slabs: bool = True
) -> dict[str, Argument]:
    """Returns `GlobalOperands`, for blocks of K of this length. Unless `has_slabs`, the kernel has
    no code to move from slab to slab."""
    # An empty group reads the block past the end of K, which must not count as a new slab.
    blocks_per_slab = ceil_div(problem.k, block_k) + (problem.groups is not None)
    b, *second_b = buffers.b
    members: dict[str, Argument] = {
        "a": tensor(problem.a, buffers.a, const=True),
        "b": tensor(problem.b, b, const=True),
        "blocks_per_slab": divisor(blocks_per_slab) if has_slabs else NO_DIVISOR,
    }
    if second_b:
        members["second_b"] = Pointer(second_b[0], f"const {cuda_type(problem.b)}*")
    for side, (scales, rows) in enumerate(zip(problem.scales, (problem.m, problem.n), strict=True)):
        if scales:
            pointers: dict[str, Argument] = {
                _POINTERS[role]: Pointer(buffers.of(role, side)[0], f"const {_CUDA_TYPES[x.name]}*")
                for role, x in scales.dtypes
            }
            members[f"{'ab'[side]}_scales"] = pointers | {
                "rows": Integer(rows),
                "k": Integer(problem.k),
                "block_rows": divisor(scales.block_rows),
                "block_k": divisor(scales.block_k),
                "row_stride": Integer(scales.row_stride),
                "k_stride": Integer(scales.k_stride),
                "batch_stride": [Integer(stride, "long long") for stride in scales.batch_strides],
            }
    for side, (gather, x) in enumerate(zip(problem.gathers, (problem.a, problem.b), strict=True)):
        if gather:
            numbers = *buffers.of(Role.INDICES, side), *buffers.of(Role.FILL, side)
            members[f"{'ab'[side]}_gather"] = gathering(gather, x, *numbers)
    return members


def gathering(gather: Gather, matrix: Matrix, indices: int, *fill: int) -> Argument:
    """Returns a `Gather`, given the buffers of its indices and of any fill."""
    return {
        "indices": Pointer(indices, "const int*"),
        "rows": Integer(gather.rows),
        **({"fill": Pointer(fill[0], f"const {cuda_type(matrix)}*")} if fill else {}),
    }


def results(problem: Problem, buffers: Buffers) -> list[Argument]:
    """Returns a `GlobalTensor` for each result."""
    pairs = zip(problem.results, buffers.results, strict=True)
    return [tensor(matrix, buffer, const=False) for matrix, buffer in pairs]


def sinks(
    problem: Problem, buffers: Buffers
) -> Iterator[tuple[Matrix | Reduction | Quantization, tuple[int, ...]]]:
    """Yields each of the functor's sinks, with its buffers: a result's, one for each word of a
    state, or two for each quantized copy."""
    results, words, copies = (
        iter(buffers.of(x)) for x in (Role.RESULT, Role.REDUCED, Role.QUANTIZED)
    )
    for x in problem.sinks:
        if isinstance(x, Quantization):
            yield x, tuple(itertools.islice(copies, 2 * len(x.over_rows)))
        elif isinstance(x, Reduction):
            yield x, tuple(itertools.islice(words, len(x.dtypes)))
        else:
            yield x, (next(results),)


def chunk_grid(matrix: Matrix, length: int) -> tuple[int, Argument]:
    """Returns how many chunks cover `length` elements of each stored row, and their `ChunkGrid`."""
    return cell_grid(matrix, ceil_div(length * matrix.dtype.itemsize, CHUNK_BYTES), matrix.outer)


def cell_grid(matrix: Matrix, per_row: int, rows: int) -> tuple[int, Argument]:
    """Returns what `chunk_grid` does, for any cells: `rows` of `per_row` cells in each matrix."""
    count = per_row * rows * math.prod(matrix.stack)
    return count, {
        "count": Integer(count),
        "per_row": divisor(per_row),
        "rows": divisor(rows),
        "slabs": divisor(matrix.stack[0]),
        "first_batch_axis": divisor(matrix.stack[1]),
    }
