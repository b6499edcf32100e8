"""From a contraction of arrays to a problem of strided matrices, with as few copies as can be.

Axes that lie next to each other in every array that has them merge into one mode. One mode each
becomes M, N and K. Of the rest, a summed mode becomes the layers, and the others become batch axes,
along which an operand that lacks them has stride 0. If that does not work out, XLA is asked to
store some of the arrays in another order, smallest first.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxgemm.primitive.contraction import Contraction, Labels
from jaxgemm.problem import CHUNK_BYTES, Matrix, Problem, round_up

_LHS, _RHS, _OUT = range(3)

# A kind of axis is known by the arrays that have it.
Kind = tuple[int, ...]
_M, _N, _K, _BATCH = (_LHS, _OUT), (_RHS, _OUT), (_LHS, _RHS), (_LHS, _RHS, _OUT)
_KINDS: tuple[Kind, ...] = (_BATCH, _M, _N, _K)

# Tiles are about this wide, so a thinner mode wastes most of each. Once a call does enough padded
# multiplications to outlast a copy's launch, merging such a mode with its siblings pays.
_TILE = 64
_WORTH_A_COPY = 2**30


@dataclass(frozen=True)
class Arrangement:
    problem: Problem
    swapped: bool  # Whether the problem's `a` is the right-hand operand.
    axis_orders: tuple[tuple[int, ...], ...]  # Of lhs, rhs and out, slowest axis first.


@dataclass(frozen=True, eq=False)
class _Mode:
    size: int
    strides: Mapping[int, int]  # By array.

    @property
    def kind(self) -> Kind:
        return tuple(self.strides)


def arrange(
    contraction: Contraction,
    sizes: Mapping[int, int],
    dtypes: Sequence[np.dtype],
    axis_orders: Sequence[Sequence[int]],
    fixed_sum: bool = False,
) -> Arrangement:
    """`sizes` is by label. `axis_orders` says how lhs, rhs and out are stored at no cost.

    With `fixed_sum`, several summed axes become one K in an order that no size affects.
    """
    arrays = (contraction.lhs, contraction.rhs, contraction.out)
    stored = [
        tuple(labels[axis] for axis in order)
        for labels, order in zip(arrays, axis_orders, strict=True)
    ]
    nbytes = [math.prod(map(sizes.__getitem__, arrays[i])) * dtypes[i].itemsize for i in range(3)]
    summed = [label for label in contraction.lhs if _kind(label, stored) == _K and sizes[label] > 1]
    subsets = [moved for count in range(4) for moved in itertools.combinations(range(3), count)]
    for moved in sorted(subsets, key=lambda moved: sum(nbytes[i] for i in moved)):
        # A moved array follows one that stays, in the order of each kind's axes.
        models = {kind: stored[min(kind, key=moved.__contains__)] for kind in _KINDS}
        if fixed_sum:
            models[_K] = contraction.lhs
        orders = [_grouped(i, stored, models) if i in moved else stored[i] for i in range(3)]
        found = _express(_modes(orders, sizes), dtypes)
        in_order = [label for label in orders[_LHS] if label in summed] == summed
        if found and (not fixed_sum or (in_order and found[0].layers == 1)):
            axes = tuple(tuple(map(arrays[i].index, orders[i])) for i in range(3))
            return Arrangement(*found, axes)
    raise AssertionError("with every array reordered, each kind of axis merges into one mode")


def _kind(label: int, orders: Sequence[Labels]) -> Kind:
    return tuple(i for i in range(3) if label in orders[i])


def _grouped(array: int, stored: Sequence[Labels], models: Mapping[Kind, Labels]) -> Labels:
    """The array's labels kind by kind, each kind in the order of its model."""
    kinds = list(_KINDS)
    if stored[array] and (last := _kind(stored[array][-1], stored)) != _BATCH:
        kinds.sort(key=lambda kind: kind == last)  # A copy that keeps its lines whole is cheaper.
    return tuple(
        label
        for kind in kinds
        if array in kind
        for label in models[kind]
        if _kind(label, stored) == kind
    )


def _modes(orders: Sequence[Labels], sizes: Mapping[int, int]) -> list[_Mode]:
    def axis(label: int) -> _Mode:
        faster = {i: orders[i][orders[i].index(label) + 1 :] for i in _kind(label, orders)}
        return _Mode(
            sizes[label], {i: math.prod(map(sizes.__getitem__, faster[i])) for i in faster}
        )

    axes = [axis(label) for label in sizes if sizes[label] > 1]
    modes: list[_Mode] = []
    for new in sorted(axes, key=lambda mode: (mode.kind, mode.strides[mode.kind[0]])):
        if modes and new.strides == {i: s * modes[-1].size for i, s in modes[-1].strides.items()}:
            modes[-1] = _Mode(modes[-1].size * new.size, modes[-1].strides)
        else:
            modes.append(new)
    return modes


def _express(modes: list[_Mode], dtypes: Sequence[np.dtype]) -> tuple[Problem, bool] | None:
    def pick(kind: Kind) -> _Mode:
        """A mode that is contiguous somewhere must be a matrix axis. Otherwise the largest is."""
        return max(
            (mode for mode in modes if mode.kind == kind),
            key=lambda mode: (1 in mode.strides.values(), mode.size),
            default=_Mode(1, {}),
        )

    m, n, k = pick(_M), pick(_N), pick(_K)
    rest = [mode for mode in modes if mode not in (m, n, k)]
    layers = [mode for mode in rest if mode.kind == _K]
    batch = [mode for mode in rest if mode.kind != _K]
    if len(layers) > 1 or len(batch) > 2 or _wastes_tiles((m, n, k), rest):
        return None
    absent = _Mode(1, {})
    stack = [*layers, absent][:1] + [*batch, absent, absent][:2]

    a, b, out = (
        _matrix(i, dtypes[i], rows, columns, stack)
        for i, (rows, columns) in enumerate([(m, k), (n, k), (m, n)])
    )
    if a is None or b is None or out is None:
        return None
    problem = Problem(a, b, out)
    return (problem.transposed(), True) if out.column_major else (problem, False)


def _wastes_tiles(chosen: Sequence[_Mode], rest: Sequence[_Mode]) -> bool:
    thin = any(mode.size < _TILE and mode.kind == other.kind for mode in chosen for other in rest)
    padded = [max(mode.size, _TILE) for mode in chosen] + [mode.size for mode in rest]
    return thin and math.prod(padded) >= _WORTH_A_COPY


def _matrix(
    array: int, dtype: np.dtype, rows: _Mode, columns: _Mode, stack: Sequence[_Mode]
) -> Matrix | None:
    """None if neither axis is contiguous."""
    contiguous = [mode for mode in (columns, rows) if mode.strides.get(array) == 1]
    missing = [mode for mode in (columns, rows) if mode.size == 1]
    # An axis of extent 1 is contiguous too, but reading an operand that way would be slow.
    if not contiguous and not (len(missing) == 2 or (missing and array == _OUT)):
        return None
    column_major = (contiguous or missing)[0] is rows
    inner, outer = (rows, columns) if column_major else (columns, rows)
    # The stride of a single line is ours to choose. TMA may read a partial chunk, not write one.
    free_stride = inner.size if array == _OUT else round_up(inner.size, CHUNK_BYTES)
    return Matrix(
        dtype,
        rows.size,
        columns.size,
        column_major,
        outer.strides.get(array, free_stride),
        tuple(mode.size if array in mode.strides else 1 for mode in stack),
        tuple(mode.strides.get(array, 0) for mode in stack),
    )
