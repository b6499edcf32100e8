"""What a kernel computes: a batch of products of strided matrices."""

import math
from dataclasses import dataclass, replace

import numpy as np

CHUNK_BYTES = 16  # The alignment that cp.async and TMA need.
SECTOR_BYTES = 32  # The least that memory reads or writes.
LINE_BYTES = 128  # Of L2, and of the widest swizzle.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@dataclass(frozen=True)
class Matrix:
    """A stack of matrices in one buffer. Strides count elements.

    The stack has three axes: layers, which are summed over, then two batch axes. Along an axis that
    it lacks or is shared over, the extent is 1 and the stride 0.
    """

    dtype: np.dtype
    rows: int
    columns: int
    column_major: bool
    stride: int
    stack: tuple[int, ...] = (1, 1, 1)
    stack_strides: tuple[int, ...] = (0, 0, 0)

    @property
    def inner(self) -> int:
        """The length of a stored line."""
        return self.rows if self.column_major else self.columns

    @property
    def outer(self) -> int:
        """The number of stored lines in one matrix."""
        return self.columns if self.column_major else self.rows

    @property
    def strides(self) -> tuple[int, ...]:
        """Of the stack's axes, the rows and the columns."""
        steps = (1, self.stride) if self.column_major else (self.stride, 1)
        return (*self.stack_strides, *steps)

    @property
    def nbytes(self) -> int:
        return math.prod(self.stack) * self.rows * self.columns * self.dtype.itemsize

    @property
    def span_bytes(self) -> int:
        """The same with the padding of each line."""
        return math.prod(self.stack) * self.outer * self.stride * self.dtype.itemsize

    @property
    def alignment(self) -> int:
        """The bytes, up to a cache line, that every line is aligned to if the first one is."""
        strides = math.gcd(self.stride, *self.stack_strides)
        return math.gcd(strides * self.dtype.itemsize, LINE_BYTES)

    @property
    def aligned(self) -> bool:
        return self.alignment >= CHUNK_BYTES

    def transposed(self) -> "Matrix":
        return replace(
            self, rows=self.columns, columns=self.rows, column_major=not self.column_major
        )

    def packed(self, stride: int) -> "Matrix":
        """The same matrices one after the other, with lines this far apart."""
        strides = [
            self.outer * stride * math.prod(self.stack[:axis]) if extent > 1 else 0
            for axis, extent in enumerate(self.stack)
        ]
        return replace(self, stride=stride, stack_strides=tuple(strides))


@dataclass(frozen=True)
class Problem:
    """out = sum over layers of a @ b.T: `a` is M x K and `b` is N x K. No extent is 0."""

    a: Matrix
    b: Matrix
    out: Matrix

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
    def layers(self) -> int:
        return self.a.stack[0]

    @property
    def batch(self) -> int:
        return math.prod(self.out.stack[1:])

    def k_blocks(self, depth: int) -> int:
        """How many blocks of this depth cover K. Each layer starts a new one."""
        return self.layers * ceil_div(self.k, depth)

    def transposed(self) -> "Problem":
        """The same work as out.T = b @ a.T."""
        return Problem(self.b, self.a, self.out.transposed())

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        k = f"({self.layers}x{self.k})" if self.layers > 1 else self.k
        layout = "NT"[self.a.column_major] + "TN"[self.b.column_major]
        return f"{batch}{self.m}x{self.n}x{k} {layout} {self.a.dtype} -> {self.out.dtype}"
