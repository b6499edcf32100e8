"""A product of two arrays, in einsum's terms. Batching and transposing it only move labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Labels = tuple[int, ...]
DimensionNumbers = tuple[tuple[Labels, Labels], tuple[Labels, Labels]]

# Reserved labels, which make a product ragged. One array is a stack with a matrix for each group,
# along its first axis, GROUP. The other two arrays have the axis that is cut into groups, RAGGED.
GROUP, RAGGED = -1000, -1001


@dataclass(frozen=True)
class Contraction:
    """A label for each axis. Every label but GROUP is on two of the arrays, or on all three."""

    lhs: Labels
    rhs: Labels
    out: Labels

    @classmethod
    def of(
        cls, lhs_ndim: int, rhs_ndim: int, dimension_numbers: DimensionNumbers, permutation: Labels
    ) -> "Contraction":
        """`dot_general` with these dimension numbers, then `transpose` with this permutation."""
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
        partners = dict(zip(rhs_summed + rhs_batch, lhs_summed + lhs_batch, strict=True))
        lhs = tuple(range(lhs_ndim))
        rhs = tuple(partners.get(axis, lhs_ndim + axis) for axis in range(rhs_ndim))
        product = (*lhs_batch, *_without(lhs, rhs), *_without(rhs, lhs))
        return cls(lhs, rhs, tuple(product[axis] for axis in permutation))

    @property
    def arrays(self) -> tuple[Labels, ...]:
        return self.lhs, self.rhs, self.out

    @property
    def is_ragged(self) -> bool:
        return any(GROUP in labels for labels in self.arrays)

    def extents(self, lhs_shape: Sequence[int], rhs_shape: Sequence[int]) -> dict[int, int]:
        """The size of each label that is on an operand."""
        return dict(zip(self.lhs + self.rhs, (*lhs_shape, *rhs_shape), strict=True))

    def depth(self, lhs_shape: Sequence[int]) -> int:
        """The number of terms in each sum."""
        axes = zip(self.lhs, lhs_shape, strict=True)
        return math.prod(size for label, size in axes if label not in (*self.out, GROUP))

    def params(self) -> dict[str, Any]:
        """The primitive's parameters: the inverse of `of`. If ragged, they describe one group."""
        if self.is_ragged:
            one_group = Contraction(*(_without(labels, (GROUP,)) for labels in self.arrays))
            return one_group.params() | {"ragged": self}
        batch = tuple(label for label in self.out if label in self.lhs and label in self.rhs)
        summed = _without(self.lhs, self.out)
        product = (*batch, *_without(self.lhs, self.rhs), *_without(self.rhs, self.lhs))
        return {
            "dimension_numbers": tuple(
                (tuple(map(self.lhs.index, labels)), tuple(map(self.rhs.index, labels)))
                for labels in (summed, batch)
            ),
            "permutation": tuple(map(product.index, self.out)),
            "ragged": None,
        }

    def batched(self, lhs_axis: int | None, rhs_axis: int | None) -> "Contraction":
        """With a new axis at these places in the operands, and at the front of the result."""
        new = 1 + max((*self.lhs, *self.rhs), default=0)

        def insert(labels: Labels, axis: int | None) -> Labels:
            return labels if axis is None else (*labels[:axis], new, *labels[axis:])

        return Contraction(insert(self.lhs, lhs_axis), insert(self.rhs, rhs_axis), (new, *self.out))


def _without(labels: Labels, others: Labels) -> Labels:
    return tuple(label for label in labels if label not in others)
