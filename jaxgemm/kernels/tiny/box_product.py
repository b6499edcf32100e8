"""How a block's threads share the product of two boxes (block/tiny/box_product.cuh)."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxgemm.kernels.arguments import WARP_SIZE
from jaxgemm.kernels.tiny import boxes
from jaxgemm.kernels.tiny.boxes import Axis, Box, Point
from jaxgemm.problem import Algorithm, Problem, ceil_div
from jaxgemm.target import CACHE_LINE_BYTES, WORD_BYTES

_WIDEST_GROUP = 4
_PATCH_SIDES = (1, 2, 3, 4, 6, 8)
_MOST_PATCH_WORDS = 80  # A thread holds this many words of sums and operands.
ISSUED_A_CYCLE = 4
_SHUFFLE_CYCLES = 2
# Padding slows an operand's copy, so it must save this many cycles for each of its bytes.
_PADDING_PAYS = 0.01
_HIDDEN_CYCLES_A_BYTE = 0.03  # So much work hides behind the time that a tile spends in memory.
_CARRY_EVERY, _CARRY_INSTRUCTIONS = 8, 5
_LONGEST_UNCARRIED = 64  # Up to here, cuBLAS too multiplies matrices in a single chain.


class AxisShare(NamedTuple):
    """An axis is dealt to threads in rotation, in groups of `width` neighbours."""

    extent: int
    width: int
    threads: int

    @property
    def groups(self) -> int:
        return ceil_div(self.extent, self.width * self.threads)

    @property
    def size(self) -> int:
        return self.groups * self.width


class Sharing(NamedTuple):
    """Neighbouring threads differ along the first of these axes, and so on."""

    k: AxisShare
    slabs: AxisShare
    columns: AxisShare
    rows: AxisShare
    entries: AxisShare


class _Access(NamedTuple):
    times: int  # A warp makes the access this often for one tile.
    packet_bytes: int


@dataclass(frozen=True)
class BoxProduct:
    tile: Point
    a: Box
    b: Box
    sums: Box
    products: int
    sharing: Sharing
    carry_every: int  # A chain has this many terms before it is carried into a total, or 0.

    @property
    def slices(self) -> int:
        return self.sharing.k.threads * self.sharing.slabs.threads

    @property
    def shared_bytes(self) -> int:
        staged = self.products * ceil_div(self.slices, WARP_SIZE) * self.sums.nbytes
        return max(self.a.nbytes + self.products * self.b.nbytes, staged)

    @property
    def warps(self) -> int:
        """The number of the block's warps that multiply."""
        return ceil_div(math.prod(share.threads for share in self.sharing), WARP_SIZE)

    @property
    def thread_sums(self) -> int:
        _, _, columns, rows, entries = self.sharing
        return self.products * entries.size * rows.size * columns.size

    @property
    def thread_fmas(self) -> int:
        return self.thread_sums * self.sharing.k.size * self.sharing.slabs.size

    @property
    def registers(self) -> int:
        """The number of a thread's registers that hold sums and operands."""
        k, _, columns, rows, _ = self.sharing
        values = (
            self.thread_sums * (2 if self.carry_every else 1) + (rows.size + columns.size) * k.width
        )
        return values * self.sums.dtype.itemsize // WORD_BYTES

    @property
    def thread_instructions(self) -> float:
        return self.thread_fmas * (1 + bool(self.carry_every) * _CARRY_INSTRUCTIONS / _CARRY_EVERY)

    def wavefronts(self, conflicts: bool = True) -> list[int]:
        """Returns a warp's passes through shared memory: for a, for b and for the sums."""
        return [
            access.times * (self._wavefronts(box, access) if conflicts else _least(access))
            for box, access in zip((self.a, self.b, self.sums), self._accesses(), strict=True)
        ]

    @property
    def shuffle_cycles(self) -> float:
        """A warp takes this long to add up its slices of the sums."""
        return self.thread_sums * math.log2(min(self.slices, WARP_SIZE)) * _SHUFFLE_CYCLES

    def cycles(self, steps: int, conflicts: bool = True) -> float:
        """Returns an SM's cycles for FMAs and shared memory, in one of a sum's `steps`."""
        a, b, sums = self.wavefronts(conflicts)
        issuing = self.thread_instructions / ISSUED_A_CYCLE
        return self.warps * (issuing + a + b + (sums + self.shuffle_cycles) / steps)

    def _accesses(self) -> Iterator[_Access]:
        k, slabs, columns, rows, entries = self.sharing
        along = {Axis.K: k, Axis.COLUMN: columns, Axis.ROW: rows}
        for box, repeats, axes in (
            (self.a, slabs.size, (Axis.ROW, Axis.K)),
            (self.b, slabs.size * self.products, (Axis.COLUMN, Axis.K)),
            (self.sums, self.products, (Axis.ROW, Axis.COLUMN)),
        ):
            packet = math.prod(box.packet_size(axis, along[axis].width) for axis in axes)
            elements = repeats * entries.size * math.prod(along[axis].size for axis in axes)
            yield _Access(elements // packet, packet * box.dtype.itemsize)

    def _wavefronts(self, box: Box, access: _Access) -> int:
        """Returns how many passes shared memory takes for the first warp's first access. Lanes that
        want different words of one bank need a pass each."""
        pitches, unit = box.pitches, max(access.packet_bytes, WORD_BYTES)
        units = [
            sum(x * pitch for x, pitch in zip(self._first(lane), pitches, strict=True))
            * box.dtype.itemsize
            // unit
            for lane in range(WARP_SIZE)
        ]
        together = CACHE_LINE_BYTES // unit
        phases = (set(units[i : i + together]) for i in range(0, WARP_SIZE, together))
        return sum(max(Counter(x % together for x in phase).values()) for phase in phases)

    def _first(self, thread: int) -> Point:
        """Returns where a thread's first element lies in the tile."""
        places = []
        for share in self.sharing:
            thread, digit = divmod(thread, share.threads)
            places.append(digit * share.width)
        k, slab, column, row, entry = places
        batch1, batch0 = divmod(entry, self.tile[Axis.BATCH0])
        return slab, batch0, batch1, row, column, k


def _least(access: _Access) -> int:
    """Returns an access's wavefronts without bank conflicts."""
    return ceil_div(access.packet_bytes, WORD_BYTES)


def steps(problem: Problem, tile: Point) -> int:
    """Returns how many tiles a whole sum takes."""
    return ceil_div(problem.slabs, tile[Axis.SLAB]) * ceil_div(problem.k, tile[Axis.K])


def carry_every(problem: Problem, sliced: bool) -> int:
    """Returns the terms in a chain, if the sum may be cut up and a single chain of FMAs would be
    less exact than XLA's sum. Otherwise it returns 0.

    XLA sums a float32 product with a vector as a tree, at the default precision too.
    """
    is_default = problem.algorithm == Algorithm.FASTEST and problem.bits == 32
    is_exact = problem.algorithm == Algorithm.HIGHEST or (is_default and problem.has_a_vector)
    longest = _CARRY_EVERY if problem.has_a_vector else _LONGEST_UNCARRIED
    is_too_long = is_exact and problem.slabs * problem.k > longest
    return _CARRY_EVERY if sliced and is_too_long else 0


@functools.lru_cache(maxsize=1024)
def design(problem: Problem, tile: Point, threads: int, sliced: bool) -> BoxProduct:
    """Returns each thread's patch that takes the fewest cycles, then the padding that does."""
    size, arrays, count = boxes.sizes(problem), boxes.arrays(problem), steps(problem, tile)
    a, b, sums = (boxes.box(x, tile, size) for x in arrays)
    chain = carry_every(problem, sliced)
    best = min(
        (
            BoxProduct(tile, a, b, sums, problem.products, sharing, chain)
            for sharing in _sharings(tile, a, b, threads, sliced)
        ),
        key=lambda x: (
            max(x.registers, _MOST_PATCH_WORDS),
            x.cycles(count, conflicts=False) / math.sqrt(x.warps),  # Few warps hide no latency.
        ),
    )
    hidden = _HIDDEN_CYCLES_A_BYTE * sum(x.nbytes(tile) for x in arrays)
    for name, array in reversed(arrays._asdict().items()):
        if array is not arrays.sums and best.cycles(count) <= hidden:
            break
        changes: list[dict[str, Any]] = [{name: x} for x in boxes.paddings(array, tile, size)]
        padded = [replace(best, **change) for change in changes]
        rival = min(padded, key=lambda x: x.cycles(count), default=best)
        if best.cycles(count) - rival.cycles(count) > _PADDING_PAYS * array.nbytes(tile):
            best = rival
    return best


def _sharings(tile: Point, a: Box, b: Box, threads: int, sliced: bool) -> Iterator[Sharing]:
    def shares(box: Box, axis: Axis) -> list[AxisShare]:
        """Long axes may need more elements a thread than a patch's side."""
        extent = tile[axis]
        sides = (*_PATCH_SIDES, *(2**i for i in range(4, extent.bit_length() + 1)))
        widths = (box.packet_size(axis, math.gcd(extent, x, _WIDEST_GROUP)) for x in sides)
        found = (
            AxisShare(extent, w, ceil_div(extent, x)) for x, w in zip(sides, widths, strict=True)
        )
        return list(dict.fromkeys(found))

    entries, k = tile[Axis.BATCH0] * tile[Axis.BATCH1], tile[Axis.K]
    width = max(x.packet_size(Axis.K, math.gcd(k, _WIDEST_GROUP)) for x in (a, b))
    for rows, columns in itertools.product(shares(a, Axis.ROW), shares(b, Axis.COLUMN)):
        if not (room := threads // (rows.threads * columns.threads)):
            continue
        entry_threads = ceil_div(entries, ceil_div(entries, room))
        room = room // entry_threads if sliced else 1
        slab_threads = _floor_power_of_two(min(room, tile[Axis.SLAB]))
        k_threads = _floor_power_of_two(min(room // slab_threads, k // width))
        yield Sharing(
            AxisShare(k, width, k_threads),
            AxisShare(tile[Axis.SLAB], 1, slab_threads),
            columns,
            rows,
            AxisShare(entries, 1, entry_threads),
        )


def _floor_power_of_two(number: int) -> int:
    return 1 << number.bit_length() - 1
