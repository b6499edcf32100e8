"""What a kernel computes: a batch of products of strided matrices."""

import enum
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxgemm.dtypes import F32, INT32, bits_of
from jaxgemm.target import CACHE_LINE_BYTES, CHUNK_BYTES

QUANTIZED_BLOCK = 128  # Kernels compute a scale for so many neighbours.


class Algorithm(enum.StrEnum):
    """How products are made and summed. Tuning files hold these values."""

    FASTEST = "fastest"  # The tensor cores sum as they do natively, or more exactly.
    TF32 = "tf32"  # float32 operands are rounded to TF32, even where that is slower.
    PROMOTED = "promoted"  # Tensor cores truncate, so they only make short stretches of the sum.
    HALF_SUMS = "half sums"  # float16 is summed in float16, where that is faster.
    FMA = "fma"  # The CUDA cores multiply, in float32 or float64.
    HIGHEST = "highest"  # The result is as exact as FMA's in float32, by whatever is faster.
    # Each float32 is cut into narrower parts, and this many of their products are summed.
    BF16_X3 = "bf16 x3"
    BF16_X6 = "bf16 x6"
    BF16_X9 = "bf16 x9"
    TF32_X3 = "tf32 x3"


class Role(enum.IntEnum):
    """What an array is to a call. Arrays come in this order, and then by their side."""

    FACTOR = enum.auto()  # It is multiplied. The right side may have two.
    SCALE = enum.auto()  # It scales a quantized factor.
    ZERO_POINT = enum.auto()  # It is subtracted from a quantized factor, before the scale applies.
    TENSOR_SCALE = enum.auto()  # It is a second scale, which is constant along K.
    INDICES = enum.auto()  # It picks the rows of a gathered factor.
    FILL = enum.auto()  # It is the row that a gathered factor has where an index is out of range.
    GROUP_SIZES = enum.auto()  # It cuts a ragged product into groups.
    GROUP_START = enum.auto()  # It is the row at which the first group starts, if that is not 0.
    INPUT = enum.auto()  # An epilogue reads it, beside the products.
    SOURCE = enum.auto()  # A factor was quantized from it. Only derivatives see it.
    RESULT = enum.auto()
    REDUCED = enum.auto()  # It holds one word of a reduction's state, for each row or column.
    QUANTIZED = enum.auto()  # It holds the values or the scales of a quantized copy of a result.

    @property
    def is_written(self) -> bool:
        return self >= Role.RESULT


Dtypes = tuple[tuple[Role, np.dtype], ...]  # Several arrays' dtypes, by their roles.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@dataclass(frozen=True)
class Matrix:
    """A stack of matrices in one buffer. Strides count elements.

    The stack has three axes: slabs, which are summed over, then two batch axes. Along an axis that
    it lacks or is shared over, the extent is 1 and the stride 0.
    """

    dtype: np.dtype
    rows: int
    columns: int
    column_major: bool
    stride: int
    stack: tuple[int, ...] = (1, 1, 1)
    stack_strides: tuple[int, ...] = (0, 0, 0)
    padded: bool = False  # Whether stored rows fill their stride. Operands are padded with zeros.
    # These slabs are summed. If empty, each is, once and in order.
    slab_order: tuple[int, ...] = ()
    exponent: int = 0  # What is stored is 2 to this power times what it stands for.
    # The first element is aligned to this many bytes. A slice may have less.
    start_alignment: int = CACHE_LINE_BYTES

    @property
    def bits(self) -> int:
        return bits_of(self.dtype)

    def stored(self, elements: int) -> int:
        """Returns how many of the dtype's units in memory hold this many elements."""
        return ceil_div(elements * self.bits, 8 * self.dtype.itemsize)

    @property
    def inner(self) -> int:
        """The length of a stored row."""
        return self.rows if self.column_major else self.columns

    @property
    def outer(self) -> int:
        """The number of stored rows in one matrix."""
        return self.columns if self.column_major else self.rows

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stack, self.rows, self.columns)

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides of the stack's axes, the rows and the columns."""
        steps = (1, self.stride) if self.column_major else (self.stride, 1)
        return (*self.stack_strides, *steps)

    @property
    def nbytes(self) -> int:
        return math.prod(self.stack) * self.rows * self.columns * self.bits // 8

    @property
    def span_bytes(self) -> int:
        """The size of its buffer, with each stored row's padding. Matrices may be interleaved."""
        axes = zip((self.outer, *self.stack), (self.stride, *self.stack_strides), strict=True)
        return max(extent * stride for extent, stride in axes) * self.bits // 8

    @property
    def alignment(self) -> int:
        """The bytes, up to a cache line, that every stored row is aligned to if its buffer is."""
        strides = math.gcd(self.stride, *self.stack_strides)
        return math.gcd(strides * self.bits, 8 * self.start_alignment) // 8

    @property
    def aligned(self) -> bool:
        return self.alignment >= CHUNK_BYTES

    def transposed(self) -> "Matrix":
        return replace(
            self, rows=self.columns, columns=self.rows, column_major=not self.column_major
        )

    def first_slab(self) -> "Matrix":
        return replace(self, stack=(1, *self.stack[1:]), stack_strides=(0, *self.stack_strides[1:]))

    def packed(self, stride: int) -> "Matrix":
        """Returns the same matrices one after the other, with stored rows this far apart."""
        strides = [
            self.outer * stride * math.prod(self.stack[:axis]) if extent > 1 else 0
            for axis, extent in enumerate(self.stack)
        ]
        return replace(
            self, stride=stride, stack_strides=tuple(strides), start_alignment=CACHE_LINE_BYTES
        )

    def in_scratch(self) -> "Matrix":
        """Returns the layout of a copy in scratch. Its stored rows start on cache lines, which TMA
        reads twice as fast. Only rows that are far shorter than those are padded to mere chunks."""
        size = self.dtype.itemsize
        is_long = self.inner * size > CACHE_LINE_BYTES // 2
        stride = round_up(self.inner, (CACHE_LINE_BYTES if is_long else CHUNK_BYTES) // size)
        return replace(self.packed(stride), padded=True)


@dataclass(frozen=True)
class Functor:
    """An elementwise function, in CUDA.

    The source includes what it needs and defines `struct Function`. Its static `apply` takes two
    neighbours of each product and then of each input, and returns a `Tuple` with each result's.
    """

    source: str
    instructions: int  # The function takes about this many for an element.
    # The names of the JAX primitives that the user applies to the products, sorted and without
    # repeats. They describe the function, whatever source is generated for it.
    primitives: tuple[str, ...] = ()


@dataclass(frozen=True)
class Input:
    """An array that a functor reads. Its strides are by the result's axes, and 0 to broadcast."""

    dtype: np.dtype
    row_stride: int
    column_stride: int
    batch_strides: tuple[int, ...] = (0, 0)

    @property
    def strides(self) -> tuple[int, ...]:
        return (*self.batch_strides, self.row_stride, self.column_stride)

    def transposed(self) -> "Input":
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)


class Reducer(enum.StrEnum):
    """A way to reduce values. Its state is what it keeps of them, in one or two words."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"
    ARGMAX = "argmax"  # It keeps the maximum, and its index.
    ARGMIN = "argmin"
    LOGSUMEXP = "logsumexp"  # It keeps the maximum, and the sum of exp(value - maximum).

    def dtypes(self, dtype: np.dtype) -> tuple[np.dtype, ...]:
        """Returns the dtypes of a state's words, for values of this dtype."""
        second = {Reducer.ARGMAX: INT32, Reducer.ARGMIN: INT32, Reducer.LOGSUMEXP: dtype}
        return (dtype, second[self]) if self in second else (dtype,)


@dataclass(frozen=True)
class Reduction:
    """A functor's result that is reduced, in each matrix apart, and not stored."""

    reducer: Reducer
    dtype: np.dtype  # The values are float32 or int32.
    over_rows: bool  # If so, each column gets a state. Otherwise each row does.

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        return self.reducer.dtypes(self.dtype)

    def transposed(self) -> "Reduction":
        return replace(self, over_rows=not self.over_rows)

    def __str__(self) -> str:
        return f"{self.reducer} over {'M' if self.over_rows else 'N'}"


@dataclass(frozen=True)
class Quantization:
    """A functor's result that is stored as narrow values, with a scale for each block."""

    dtype: np.dtype  # The functor gives it in this one.
    narrow: np.dtype
    # It has a copy for each of these. If set, a block lies within a column, and else within a row.
    over_rows: tuple[bool, ...]

    def transposed(self) -> "Quantization":
        return replace(self, over_rows=tuple(not x for x in self.over_rows))

    def __str__(self) -> str:
        axes = " and ".join("M" if x else "N" for x in self.over_rows)
        return f"{self.dtype} as {self.narrow} along {axes}"


Sink = np.dtype | Reduction | Quantization  # A dtype says that a result is stored in it.


@dataclass(frozen=True)
class Fusion:
    """What becomes of the product before it is stored, reduced or quantized."""

    functor: Functor
    inputs: tuple[Input, ...]
    sinks: tuple[Sink, ...]  # Each result has one. What is stored is laid out as `out`.
    products: int = 1  # With two, `a` meets two matrices that are both laid out as `b`.
    has_roots: bool = False  # Whether the first two inputs scale the sums (float16_parts.py).
    keeps_symmetry: bool = False  # Whether all results are symmetric, if the product is.
    has_halves: bool = False  # Whether the first two results share each stored row of one array.

    def transposed(self) -> "Fusion":
        assert self.products == 1, "only `b` can come in pairs"
        sinks = tuple(
            x.transposed() if isinstance(x, Reduction | Quantization) else x for x in self.sinks
        )
        return replace(self, inputs=tuple(x.transposed() for x in self.inputs), sinks=sinks)


@dataclass(frozen=True)
class Scales:
    """The arrays that have an entry for each block of an operand. The last blocks may be partial.

    Strides count entries, and are 0 along an axis that has only one.
    """

    dtypes: Dtypes  # Those of the scales, and of any zero points.
    block_rows: int
    block_k: int
    row_stride: int
    k_stride: int
    batch_strides: tuple[int, ...] = (0, 0)

    @property
    def strides(self) -> tuple[int, ...]:
        return (*self.batch_strides, self.row_stride, self.k_stride)

    def run(self, block_k: int) -> int:
        """Returns for how many elements of a kernel's block of K a scale surely stays the same."""
        return math.gcd(self.block_k, block_k) if self.k_stride else block_k


GROUP_BLOCK = 128  # No kernel's block of K is longer, in operands of 8 bits.


class Ragged(enum.StrEnum):
    """The axis that is cut into groups."""

    ROWS = "rows"  # Each group of a's rows meets its own b. Rows of no group sum to zero.
    COLUMNS = "columns"  # This is the transpose of ROWS.
    K = "depth"  # Each group of K gives its own result.


@dataclass(frozen=True)
class Groups:
    """Consecutive runs of an axis, whose int32 sizes are in a buffer.

    A negative size counts as 0, and the groups end where the axis does. Whatever has one matrix for
    each group has them along its first batch axis, and nothing has another batch axis or slabs.
    The ragged axis is the strided one, in all matrices that have it, unless `in_blocks`.
    """

    count: int
    along: Ragged
    has_start: bool = False  # Whether another buffer says where the first group starts.
    # Whether the groups are of K, and start and end on multiples of `GROUP_BLOCK`. Then K is
    # contiguous, as operands of 8 bits need.
    in_blocks: bool = False

    def transposed(self) -> "Groups":
        other = {Ragged.ROWS: Ragged.COLUMNS, Ragged.COLUMNS: Ragged.ROWS}
        return replace(self, along=other.get(self.along, self.along))


@dataclass(frozen=True)
class Gather:
    """How an operand's stored rows are picked from a source as they are loaded.

    Stored row i is the source's stored row `indices[i]`, by int32 indices in a buffer. The
    operand's `Matrix` has the gathered extent, and the source's stride and alignment. It is one
    matrix, and the gathered axis is the ragged one.
    """

    rows: int  # The source has this many stored rows.
    # Whether an index outside them reads a buffer of one stored row. Otherwise it is clamped.
    has_fill: bool = False

    def source(self, x: Matrix) -> Matrix:
        """Returns the matrix that an operand is gathered from."""
        return replace(x, columns=self.rows) if x.column_major else replace(x, rows=self.rows)


class Buffer(NamedTuple):
    """One array that a problem reads or writes. Strides count elements."""

    role: Role
    side: int | None  # It is 0 for what belongs to a, 1 for b, and None for neither.
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start_alignment: int = CACHE_LINE_BYTES


@dataclass(frozen=True)
class Problem:
    """out = sum over slabs of a @ b.T: `a` is M x K and `b` is N x K. No extent is 0."""

    a: Matrix
    b: Matrix
    out: Matrix
    fusion: Fusion | None = None
    algorithm: Algorithm = Algorithm.FASTEST
    scales: tuple[Scales | None, ...] = (None, None)  # The first are a's, and the second b's.
    groups: Groups | None = None
    # Whether each matrix of sums equals its transpose, so that a kernel may compute one triangle.
    # The problem then has one product, and no groups or scales, and only stores. Inputs are free.
    symmetric: bool = False
    gathers: tuple[Gather | None, ...] = (None, None)  # The first is a's, and the second b's.

    @property
    def sources(self) -> tuple[Matrix, ...]:
        """What the buffers of a and b hold. That is the operand itself, unless it is gathered."""
        pairs = zip((self.a, self.b), self.gathers, strict=True)
        return tuple(gather.source(x) if gather else x for x, gather in pairs)

    @property
    def products(self) -> int:
        return self.fusion.products if self.fusion else 1

    @property
    def inputs(self) -> tuple[Input, ...]:
        return self.fusion.inputs if self.fusion else ()

    @property
    def sinks(self) -> tuple[Matrix | Reduction | Quantization, ...]:
        """What each of the functor's results goes into."""
        if self.fusion is None:
            return (self.out,)
        half, halves = replace(self.out, stride=2 * self.out.stride), 2 * self.fusion.has_halves
        return tuple(
            x
            if isinstance(x, Reduction | Quantization)
            else replace(half if i < halves else self.out, dtype=x)
            for i, x in enumerate(self.fusion.sinks)
        )

    @property
    def results(self) -> tuple[Matrix, ...]:
        """The matrices that are stored. There may be none, and `out` then gives only the shape."""
        return tuple(x for x in self.sinks if isinstance(x, Matrix))

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        sinks = self.fusion.sinks if self.fusion else ()
        return tuple(x for x in sinks if isinstance(x, Reduction))

    def reduced(self, reduction: Reduction) -> Matrix:
        """Returns where a word of a reduction's states goes: `out` with one row or one column.

        Its axes are stored in the order that `out` has them in, without gaps.
        """
        out = replace(self.out, rows=1) if reduction.over_rows else replace(self.out, columns=1)
        axes = [*zip(out.shape, out.strides, strict=True)]
        *stack, row, column = (
            math.prod(size for size, step in axes if step < stride) * (extent > 1)
            for extent, stride in axes
        )
        # Each state counts as a stored row, since they need not be neighbours.
        stride, column_major = max(row, column), reduction.over_rows
        placed = replace(out, column_major=column_major, stride=stride, stack_strides=(*stack,))
        return replace(placed, dtype=reduction.dtype)

    @property
    def quantizations(self) -> tuple[Quantization, ...]:
        sinks = self.fusion.sinks if self.fusion else ()
        return tuple(x for x in sinks if isinstance(x, Quantization))

    def quantized(self, quantization: Quantization) -> list[Matrix]:
        """Returns where the values and the scales of each copy go, in turn.

        Their stored rows run along the blocks. Other axes are in `out`'s order, without gaps.
        """

        def placed(out: Matrix, dtype: np.dtype, length: int) -> Matrix:
            axes = [*zip(out.shape, out.strides, strict=True)][:-1]
            *stack, row = (
                length * math.prod(size for size, step in axes if step < stride) * (extent > 1)
                for extent, stride in axes
            )
            return Matrix(dtype, out.rows, length, False, row or length, out.stack, (*stack,))

        found = []
        for over_rows in quantization.over_rows:
            out = self.out.transposed() if over_rows else self.out
            values = placed(out, quantization.narrow, out.columns)
            scales = placed(out, F32, ceil_div(out.columns, QUANTIZED_BLOCK))
            found += [x.transposed() if over_rows else x for x in (values, scales)]
        return found

    @property
    def copies(self) -> list[Matrix]:
        """The values and the scales of all quantizations."""
        return [x for quantization in self.quantizations for x in self.quantized(quantization)]

    @property
    def buffers(self) -> list[Buffer]:
        """The call's arrays, in the order of `Role`, and then a's before b's."""

        def matrix(role: Role, side: int | None, x: Matrix) -> Buffer:
            return Buffer(role, side, x.dtype, x.shape, x.strides, x.start_alignment)

        # Ragged rows have one result, but scales and inputs may differ by group.
        batch = (self.groups.count, 1) if self.groups else self.out.stack[1:]
        a, b = self.sources
        found = [matrix(Role.FACTOR, 0, a), *[matrix(Role.FACTOR, 1, b)] * self.products]
        for side, (factor, gather) in enumerate(zip((self.a, self.b), self.gathers, strict=True)):
            if gather:
                found.append(Buffer(Role.INDICES, side, INT32, (factor.outer,), (1,)))
            if gather and gather.has_fill:
                found.append(Buffer(Role.FILL, side, factor.dtype, (factor.inner,), (1,)))
        for side, (x, rows) in enumerate(zip(self.scales, (self.m, self.n), strict=True)):
            if x:
                shape = (*batch, ceil_div(rows, x.block_rows), ceil_div(self.k, x.block_k))
                found += [Buffer(role, side, dtype, shape, x.strides) for role, dtype in x.dtypes]
        if self.groups:
            found.append(Buffer(Role.GROUP_SIZES, None, INT32, (self.groups.count,), (1,)))
            found += [Buffer(Role.GROUP_START, None, INT32, (1,), (1,))] * self.groups.has_start
        shape = (*batch, self.m, self.n)
        found += [Buffer(Role.INPUT, None, x.dtype, shape, x.strides) for x in self.inputs]
        found += [matrix(Role.RESULT, None, x) for x in self.results]
        for reduction in self.reductions:
            word = matrix(Role.REDUCED, None, self.reduced(reduction))
            found += [word._replace(dtype=dtype) for dtype in reduction.dtypes]
        found += [matrix(Role.QUANTIZED, None, x) for x in self.copies]
        return sorted(found, key=lambda x: x.role)

    @property
    def factor_bytes(self) -> int:
        return self.a.nbytes + self.products * self.b.nbytes

    @property
    def read_bytes(self) -> int:
        """The size of the factors and of the fused function's inputs."""

        def nbytes(x: Input) -> int:
            axes = zip((*self.out.stack[1:], self.m, self.n), x.strides, strict=True)
            return x.dtype.itemsize * math.prod(extent for extent, stride in axes if stride)

        return self.factor_bytes + sum(map(nbytes, self.inputs))

    @property
    def written_bytes(self) -> int:
        states = (self.reduced(x).nbytes * len(x.dtypes) for x in self.reductions)
        return sum(x.nbytes for x in (*self.results, *self.copies)) + sum(states)

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.b.rows

    @property
    def k(self) -> int:
        return self.a.columns

    @property
    def slabs(self) -> int:
        return len(self.a.slab_order) or self.a.stack[0]

    @property
    def bits(self) -> int:
        """The width in which operands are multiplied. Weights are expanded to the other one's."""
        return max(self.a.bits, self.b.bits)

    @property
    def has_a_vector(self) -> bool:
        return min(self.m, self.n) == 1

    @property
    def has_weights(self) -> bool:
        return self.a.bits != self.b.bits

    @property
    def sum_dtype(self) -> np.dtype:
        if self.a.dtype == self.b.dtype == np.int8 and not any(self.scales):
            return np.dtype(np.int32)
        return np.dtype(np.float64 if self.bits == 64 else np.float32)

    @property
    def sum_exponent(self) -> int:
        """Sums of the stored operands' products are too large by 2 to this power."""
        return self.a.exponent + self.b.exponent

    @property
    def batch(self) -> int:
        return math.prod(self.out.stack[1:])

    @property
    def has_aligned_results(self) -> bool:
        return all(result.aligned for result in self.results)

    @property
    def has_symmetric_results(self) -> bool:
        """Whether the fused function, too, needs to run for only one triangle."""
        return self.symmetric and self.fusion is not None and self.fusion.keeps_symmetry

    @property
    def flops(self) -> int:
        sums = 1 if self.is_ragged(Ragged.K) else self.batch * self.slabs
        return 2 * self.products * sums * self.m * self.n * self.k

    def is_ragged(self, *along: Ragged) -> bool:
        return self.groups is not None and self.groups.along in along

    @property
    def cuts_blocks_of_k(self) -> bool:
        """Whether a group may start and end within a block of K."""
        return self.groups is not None and self.is_ragged(Ragged.K) and not self.groups.in_blocks

    def has_uniform_scales(self, side: int, rows: int) -> bool:
        """Says whether all rows of any tile this tall share their scale. A ragged group's tiles
        start anywhere, so they can cross from one block of rows into the next."""
        x, is_ragged = self.scales[side], self.is_ragged((Ragged.ROWS, Ragged.COLUMNS)[side])
        return not x or x.row_stride == 0 or (x.block_rows % rows == 0 and not is_ragged)

    def k_blocks(self, block_k: int) -> int:
        """Returns how many blocks of this length cover K. Each slab starts a new one."""
        return self.slabs * ceil_div(self.k, block_k)

    def transposed(self) -> "Problem":
        """Returns the same work as out.T = b @ a.T."""
        fusion = self.fusion and self.fusion.transposed()
        out, groups = self.out.transposed(), self.groups and self.groups.transposed()
        sides = replace(
            self, a=self.b, b=self.a, scales=self.scales[::-1], gathers=self.gathers[::-1]
        )
        return replace(sides, out=out, fusion=fusion, groups=groups)

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        if self.groups:
            batch = f"{self.groups.count} groups of the {self.groups.along} of "
        k = f"({self.slabs}x{self.k})" if self.slabs > 1 else self.k
        layout = "NT"[self.a.column_major] + "TN"[self.b.column_major]
        dtypes = " x ".join(dict.fromkeys(x.dtype.name for x in (self.a, self.b)))
        manner = "" if self.algorithm == Algorithm.FASTEST else f" ({self.algorithm})"
        if gathered := [name for name, x in zip("ab", self.gathers, strict=True) if x]:
            manner += f", {' and '.join(gathered)} gathered"
        others = map(str, (*self.quantizations, *self.reductions))
        results = [*(x.dtype.name for x in self.results[:1]), *others]
        return f"{batch}{self.m}x{self.n}x{k} {layout} {dtypes}{manner} -> {', '.join(results)}"
