"""Ragged products of rows that are gathered, which the kernel must do as it loads them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from unittest import mock

import numpy as np

from jaxgemm.lowering import gathered_layout
from tests.kernels.cases import Case

_FILL = 2
_ODD_SHARE = 1 / 8  # So many indices repeat a row, and as many are hostile.


class _Picked(NamedTuple):
    source: np.ndarray
    indices: np.ndarray


@dataclass(frozen=True)
class Gathered(Case):
    """`sides` has "a" for the rows, and for a "ragged gradient" may have "b" for the cotangent's.

    `mode` is JAX's for an index out of range. Each source has rows of NaN that no index picks.
    """

    sides: str = "a"
    mode: str = "clip"

    @classmethod
    def of(cls, case, **changes):
        return cls(**vars(case) | changes)

    def run(self, backend, arrays, seed):
        with mock.patch.object(gathered_layout, "_is_slower", return_value=False):
            return super().run(backend, arrays, seed)

    def _assert_unconverted(self, problem, target):
        super()._assert_unconverted(problem, target)
        fills = [x.has_fill for x in problem.gathers if x]
        assert fills == [self.mode == "fill"] * len(self.sides), f"XLA gathers for {problem}"

    def function(self, *arrays, config=None):
        arrays, fill = list(arrays), _FILL if self.mode == "fill" else None
        for side in reversed(self._picked):
            arrays[side] = arrays[side].at[arrays.pop()].get(mode=self.mode, fill_value=fill)
        return super().function(*arrays, config=config)

    @cached_property
    def arrays(self):
        arrays = Case.arrays.func(self)
        for side, picked in self._picked.items():
            arrays[side] = picked.source
        return [*arrays, *(x.indices for x in self._picked.values())]

    @cached_property
    def factors(self):
        factors = Case.factors.func(self)
        for side, (source, indices) in self._picked.items():
            indices = np.where(indices < 0, indices + np.int64(len(source)), indices)
            rows = source[indices.clip(0, len(source) - 1)]
            if self.mode == "fill":
                rows[(indices < 0) | (indices >= len(source))] = _FILL
            factors[side] = factors[side]._replace(values=rows)
        return factors

    @cached_property
    def _picked(self):
        drawn, rng = Case.factors.func(self), self._rng("indices")
        return {side: _shuffled(rng, drawn[side].values) for side in map("ab".index, self.sides)}


def _shuffled(rng, rows):
    """Returns a source with these rows, and indices that pick most of them in their order.

    The other indices pick finite rows, so that what is tainted stays in the groups that it was in.
    """
    count = len(rows) + len(rows) // 4 + 2
    source = np.full((count, rows.shape[1]), np.nan if rows.itemsize > 1 else 100, rows.dtype)
    source[0], source[-1] = 1, -1  # Indices are clamped to these.
    indices = 1 + rng.permutation(count - 2)[: len(rows)]
    source[indices] = rows
    is_finite = np.isfinite(rows.astype(np.float32)).all(1)
    repeats = rng.choice([0, *indices[is_finite]], len(rows))
    hostile = rng.choice([-1, -count, -count - 1, count, 2**24, -(2**31), 2**31 - 1], len(rows))
    kinds = rng.choice(3, len(rows), p=[1 - 2 * _ODD_SHARE, _ODD_SHARE, _ODD_SHARE]) * is_finite
    return _Picked(source, np.choose(kinds, [indices, repeats, hostile]).astype(np.int32))
