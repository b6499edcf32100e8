"""The description of a call, which is the primitive's only parameter.

Each array of a call has a `Slot`, which gives its role and labels its axes. The rules and the
lowering loop over the slots, so none of them counts positions in a list of operands.
"""

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from jaxgemm.epilogue.function import Epilogue
from jaxgemm.kernels.config import Config
from jaxgemm.problem import Role
from jaxgemm.settings import Options

Labels = tuple[int, ...]
# Pairs of a label along M and one along N. If each trades places with its twin, no term of any sum
# changes, and so the product is symmetric.
Twins = tuple[tuple[int, int], ...]
DimensionNumbers = tuple[tuple[Labels, Labels], tuple[Labels, Labels]]

# Reserved labels, which make a product ragged. One array is a stack with a matrix for each group,
# along its first axis, GROUP. The other two arrays have the axis that is cut into groups, RAGGED.
GROUP, RAGGED = -1000, -1001


T = TypeVar("T")
U = TypeVar("U")

Aval = jax.core.ShapedArray
Block = tuple[int, ...]
# A precision as JAX settles it while tracing.
Precision = tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset | None


class Side(enum.IntEnum):
    """Which of a product's two factors an array is, or belongs to."""

    LEFT = 0
    RIGHT = 1

    @property
    def other(self) -> "Side":
        return Side(1 - self)

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True, order=True, repr=False)
class Slot:
    """One array of a call. Slots sort in the order in which the primitive takes their arrays."""

    role: Role
    side: Side | None = None
    number: int = 0  # It tells apart the arrays that have one role and side.
    # The label of each axis, in the array's own order. An epilogue may use its inputs and shape its
    # results in any way, so those have labels only once they are lined up with the product.
    labels: Labels = ()
    # If it is set, one entry serves this many elements along each axis, or all if it is alone.
    block: Block | None = None

    def with_axis(self, axis: int, label: int) -> "Slot":
        """Returns the slot of a stack of such arrays, along a new axis."""
        labels = (*self.labels[:axis], label, *self.labels[axis:])
        block = None if self.block is None else (*self.block[:axis], 1, *self.block[axis:])
        return replace(self, labels=labels, block=block)

    def __repr__(self) -> str:
        side = "" if self.side is None else f"{self.side} "
        block = "" if self.block is None else f" in blocks of {self.block}"
        return f"{side}{self.role.name.lower()}{list(self.labels) or ''}{block}"


GROUP_SIZES = Slot(Role.GROUP_SIZES, labels=(GROUP,))
GROUP_START = Slot(Role.GROUP_START)  # It is a scalar, which `vmap` maps only with the sizes.


@jax.tree_util.register_pytree_node_class
class Operands(dict[Slot, T]):
    """Something for each array of a call, in the slots' order: its value, type, tangent or axis."""

    def __init__(self, pairs: Mapping[Slot, T] | Iterable[tuple[Slot, T]] = ()) -> None:
        super().__init__(sorted(dict(pairs).items(), key=lambda pair: pair[0]))

    @property
    def flat(self) -> list[T]:
        return [*self.values()]

    def slot(self, role: Role, side: Side) -> Slot:
        return next(x for x in self if (x.role, x.side) == (role, side))

    def factor(self, side: Side) -> T:
        """Returns a side's factor. Two on the right have one shape and dtype, and no scales."""
        return self[self.slot(Role.FACTOR, side)]

    @property
    def lhs(self) -> T:
        return self.factor(Side.LEFT)

    @property
    def rhs(self) -> T:
        return self.factor(Side.RIGHT)

    @property
    def inputs(self) -> list[T]:
        return self.having(Role.INPUT).flat

    def where(self, is_kept: Callable[[Slot], bool]) -> "Operands[T]":
        return Operands((slot, x) for slot, x in self.items() if is_kept(slot))

    def having(self, role: Role) -> "Operands[T]":
        return self.where(lambda slot: slot.role == role)

    def without(self, role: Role) -> "Operands[T]":
        return self.where(lambda slot: slot.role != role)

    def on(self, side: Side) -> "Operands[T]":
        return self.where(lambda slot: slot.side == side)

    def map(self, function: Callable[[T], U]) -> "Operands[U]":
        return Operands((slot, function(x)) for slot, x in self.items())

    def updated(self, changes: Mapping[Slot, T]) -> "Operands[T]":
        return Operands({**self, **changes})

    def with_inputs(self, inputs: Iterable[T], like: Slot = Slot(Role.INPUT)) -> "Operands[T]":
        """Returns the operands with these inputs for the epilogue, in place of any others."""
        numbered = {replace(like, number=i): x for i, x in enumerate(inputs)}
        return self.without(Role.INPUT).updated(numbered)

    def by_product(self) -> list["Operands[T]"]:
        """Returns the operands of each plain product that the epilogue receives."""
        right = self.having(Role.FACTOR).on(Side.RIGHT)
        shared = self.where(lambda slot: slot not in right and slot.role != Role.INPUT)
        return [shared.updated({slot: x}) for slot, x in right.items()]

    def tree_flatten(self) -> tuple[list[T], tuple[Slot, ...]]:
        return self.flat, tuple(self)

    @classmethod
    def tree_unflatten(cls, slots: Sequence[Slot], flat: Sequence[Any]) -> "Operands[Any]":
        return cls(zip(slots, flat, strict=True))


@dataclass(frozen=True)
class Contraction:
    """The labels of a product's factors and result, as in einsum.

    Every label but GROUP is on two of the arrays, or on all three.
    """

    lhs: Labels
    rhs: Labels
    out: Labels

    @classmethod
    def of(
        cls, lhs_ndim: int, rhs_ndim: int, dimension_numbers: DimensionNumbers, permutation: Labels
    ) -> "Contraction":
        """Labels a `dot_general` that is followed by a `transpose` with this permutation."""
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
        partners = dict(zip(rhs_summed + rhs_batch, lhs_summed + lhs_batch, strict=True))
        lhs = tuple(range(lhs_ndim))
        rhs = tuple(partners.get(axis, lhs_ndim + axis) for axis in range(rhs_ndim))
        product = (*lhs_batch, *_without(lhs, rhs), *_without(rhs, lhs))
        return cls(lhs, rhs, tuple(product[axis] for axis in permutation))

    def as_dot_general(self) -> tuple[DimensionNumbers, Labels]:
        """Returns the dimension numbers and the permutation of `of`, for one group if ragged."""
        lhs, rhs, out = (_without(labels, (GROUP,)) for labels in self.arrays)
        batch = tuple(label for label in out if label in lhs and label in rhs)
        product = (*batch, *_without(lhs, rhs), *_without(rhs, lhs))

        def axes(labels: Labels) -> tuple[Labels, Labels]:
            return tuple(map(lhs.index, labels)), tuple(map(rhs.index, labels))

        return (axes(_without(lhs, out)), axes(batch)), tuple(map(product.index, out))

    @property
    def arrays(self) -> tuple[Labels, ...]:
        return self.lhs, self.rhs, self.out

    @property
    def is_ragged(self) -> bool:
        return any(GROUP in labels for labels in self.arrays)

    def twins(self, lhs: Sequence[int], rhs: Sequence[int]) -> Twins:
        """Returns the twins, if the factors are one array whose long axes get these labels."""
        pairs = tuple((x, y) for x, y in zip(lhs, rhs, strict=True) if x != y)
        return pairs if all(x not in self.rhs and y not in self.lhs for x, y in pairs) else ()

    def k(self, lhs_shape: Sequence[int]) -> int:
        """Returns the number of terms in each sum."""
        axes = zip(self.lhs, lhs_shape, strict=True)
        return math.prod(size for label, size in axes if label not in (*self.out, GROUP))


def _without(labels: Labels, others: Labels) -> Labels:
    return tuple(label for label in labels if label not in others)


@dataclass(frozen=True)
class Note:
    """What `accelerate` merged into a dot's kernel, for `explain`.

    A note changes no result, so all notes are equal, and calls that differ only in their notes
    share their traces and executables.
    """

    folded: tuple[str, ...] = field(default=(), compare=False)
    fused: tuple[str, ...] = field(default=(), compare=False)  # The steps of the epilogue.
    declined: str | None = field(default=None, compare=False)  # Why there is no epilogue.
    remark: str | None = field(default=None, compare=False)  # Why XLA dequantizes an operand.


@dataclass(frozen=True)
class Spec:
    """A call: one or two products of the same shape, and perhaps an epilogue of them."""

    operands: tuple[Slot, ...]
    product: Labels
    dtype: np.dtype  # The product's: that of the result, or the one that an epilogue receives.
    weak_type: bool
    out_sharding: jax.NamedSharding | None  # The product's, if the caller asked for one.
    precision: Precision
    options: Options
    epilogue: Epilogue | None = None
    config: Config | None = None  # The user's choice of kernel.
    note: Note | None = None  # What `accelerate` tells `explain`, if it made the call.
    spares_memory: bool = False  # Whether it may take longer, to take no more scratch than XLA.
    # Only lowering and `accelerate`'s rewriting set these. No transformation follows them.
    twins: Twins = field(default=(), repr=False)
    keeps_symmetry: bool = field(default=False, repr=False)  # The results have the twins too.
    # Whether no scale may wait for the sum, which could then overflow where the program's does not.
    scales_terms: bool = field(default=False, repr=False)

    def name(self, flat: Iterable[T]) -> Operands[T]:
        """Pairs the primitive's flat operands, or one thing for each, with their slots."""
        return Operands(zip(self.operands, flat, strict=True))

    def taking(self, operands: Operands[T]) -> "Spec":
        return replace(self, operands=tuple(operands))

    @cached_property
    def contraction(self) -> Contraction:
        labels = self.name(slot.labels for slot in self.operands)
        return Contraction(labels.lhs, labels.rhs, self.product)

    def extents(self, arrays: Operands[Any]) -> dict[int, int]:
        """Returns the size of each label, given the call's arrays or their types."""
        full = ((slot.labels, x.shape) for slot, x in arrays.items() if slot.block is None)
        return dict(pair for labels, shape in full for pair in zip(labels, shape, strict=False))

    @property
    def lined_up_input(self) -> Slot:
        """The slot of an epilogue's input that has the product's axes, or 1 along some of them."""
        return Slot(Role.INPUT, labels=self.product, block=(1,) * len(self.product))

    @property
    def is_quantized(self) -> bool:
        return any(slot.role == Role.SCALE for slot in self.operands)
