"""How the tiny kernel cuts a problem into tiles, and lays those out (tile/box.cuh)."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxgemm.problem import Matrix, Problem, ceil_div, round_up
from jaxgemm.target import CHUNK_BYTES

TINY = 32  # An axis up to this long is never cut.


class Axis(enum.IntEnum):
    SLAB = 0
    BATCH0 = 1
    BATCH1 = 2
    ROW = 3
    COLUMN = 4
    K = 5

    @property
    def cuda(self) -> str:
        return f"Axis::k{self.name.title()}"


SUMMED = (Axis.SLAB, Axis.K)

Point = tuple[int, ...]  # A point has a number for each `Axis`.


class Strided(NamedTuple):
    dtype: np.dtype
    strides: Point  # They are 0 along the axes that the array lacks, and those of size 1.
    lacks: Axis  # The array does not have this one of the rows, the columns and K.

    def axes(self, extents: Point) -> list[Axis]:
        """Returns the axes along which the array's box has several elements, innermost first."""
        axes = (axis for axis in Axis if self.strides[axis] and extents[axis] > 1)
        return sorted(axes, key=self.strides.__getitem__)

    def nbytes(self, extents: Point) -> int:
        return self.dtype.itemsize * math.prod(extents[axis] for axis in self.axes(extents))


class Arrays(NamedTuple):
    a: Strided
    b: Strided
    sums: Strided  # The sums are laid out as the results.


def sizes(problem: Problem) -> Point:
    return (problem.slabs, *problem.out.stack[1:], problem.m, problem.n, problem.k)


def arrays(problem: Problem) -> Arrays:
    def array(matrix: Matrix, dtype: np.dtype, lacks: Axis) -> Strided:
        strides = [0, *matrix.strides[1:]] if lacks == Axis.K else list(matrix.strides)
        strides.insert(lacks, 0)
        pairs = zip(strides, sizes(problem), strict=True)
        return Strided(dtype, tuple(stride * (size > 1) for stride, size in pairs), lacks)

    a, b = problem.a, problem.b
    return Arrays(
        array(a, a.dtype, Axis.COLUMN),
        array(b, b.dtype, Axis.ROW),
        array(problem.out, problem.sum_dtype, Axis.K),
    )


class Side(NamedTuple):
    axis: Axis
    extent: int
    pitch: int


@dataclass(frozen=True)
class Box:
    """An array's part of a tile, as it lies in shared memory."""

    dtype: np.dtype
    run: Side
    others: tuple[Side, ...]

    @property
    def run_length(self) -> int:
        return self.run.extent * self.run.pitch

    @property
    def nbytes(self) -> int:
        span = 1 + sum((side.extent - 1) * side.pitch for side in (self.run, *self.others))
        return round_up(span * self.dtype.itemsize, CHUNK_BYTES)

    @cached_property
    def pitches(self) -> Point:
        by_axis = {side.axis: side.pitch for side in (self.run, *self.others)}
        return tuple(by_axis.get(axis, 0) for axis in Axis)

    def alignment(self, array: Strided) -> int:
        """Returns the bytes to which the box's runs are aligned in the array, if its start is."""
        outer = (array.strides[x.axis] for x in self.others if x.pitch >= self.run.pitch)
        return math.gcd(self.run_length, *outer) * self.dtype.itemsize

    def is_in_chunks(self, array: Strided) -> bool:
        return self.alignment(array) % CHUNK_BYTES == 0

    def packet_size(self, axis: Axis, most: int) -> int:
        """Returns how many of `most` neighbours along an axis one access can take."""
        pitches = list(self.pitches)
        if pitches.pop(axis) != 1:
            return 1
        return math.gcd(most, CHUNK_BYTES // self.dtype.itemsize, *pitches)


def box(array: Strided, tile: Point, size: Point, padded: Axis | None = None) -> Box:
    """Returns an array's box for a tile, with a spare chunk after each step along `padded`."""
    sides = [Side(array.lacks, 1, 1)]  # This is the run if no axis is contiguous.
    run = 0
    for axis in array.axes(tile):
        last = sides[-1]
        pitch = last.extent * last.pitch + (axis == padded) * CHUNK_BYTES // array.dtype.itemsize
        is_whole = last.axis == array.lacks or last.extent == size[last.axis]
        if run == len(sides) - 1 and is_whole and axis != padded and pitch == array.strides[axis]:
            run += 1
        sides.append(Side(axis, tile[axis], pitch))
    return Box(array.dtype, sides[run], (*sides[1:run], *sides[run + 1 :]))


def paddings(array: Strided, tile: Point, size: Point) -> Iterator[Box]:
    """Yields each padded box whose runs are whole chunks, so that rows meet other banks."""
    dense, chunk = box(array, tile, size), CHUNK_BYTES // array.dtype.itemsize
    for axis in array.axes(tile)[1:]:
        padded = box(array, tile, size, axis)
        # With an odd number of chunks between them, they do already.
        if dense.pitches[axis] % (2 * chunk) == 0 and padded.run_length % chunk == 0:
            yield padded


def tile(problem: Problem, most_bytes: int, most_sums: int, sliced: bool) -> Point:
    """Returns the tile. Tiny axes are whole. The others double while the tile fits, the most
    contiguous first.

    Unless threads share the summed axes (`sliced`), those come last, as they add no parallel work.
    """
    size, (a, b, sums) = sizes(problem), arrays(problem)
    by_bytes = sorted((a, b, sums), key=lambda x: -x.nbytes(size))
    order = list(dict.fromkeys(axis for x in by_bytes for axis in x.axes(size)))
    if not sliced:
        order.sort(key=SUMMED.__contains__)

    def load(extents: Point) -> float:
        operands = a.nbytes(extents) + problem.products * b.nbytes(extents)
        results = problem.products * sums.nbytes(extents)
        return max(max(operands, results) / most_bytes, results / sums.dtype.itemsize / most_sums)

    def doubled(extents: Point, axis: Axis) -> Point:
        return (*extents[:axis], min(2 * extents[axis], size[axis]), *extents[axis + 1 :])

    def has_broken_chunks(extents: Point, axis: Axis) -> bool:
        boxes = (box(x, extents, size) for x in (a, b, sums))
        runs = (x.run_length * x.dtype.itemsize for x in boxes if x.run.axis == axis)
        return extents[axis] < size[axis] and any(x % CHUNK_BYTES for x in runs)

    extents = tuple(min(size[axis], TINY) if axis >= Axis.ROW else 1 for axis in Axis)
    for axis in order:
        while extents[axis] < size[axis]:
            # Aligned copies are worth a tile of twice the size.
            allowed = 2 if has_broken_chunks(extents, axis) else 1
            if load(doubled(extents, axis)) > allowed:
                break
            extents = doubled(extents, axis)
    return extents


def tiles(problem: Problem, tile: Point) -> int:
    """Returns how many tiles cover the result."""
    size = sizes(problem)
    return math.prod(ceil_div(size[axis], tile[axis]) for axis in Axis if axis not in SUMMED)
