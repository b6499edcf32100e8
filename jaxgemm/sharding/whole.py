"""The product to be partitioned, and the labels of its arrays' axes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgemm.dtypes import F32, HALVES
from jaxgemm.epilogue.forms import AxisQuantization, Copy
from jaxgemm.epilogue.pointwise import Pointwise
from jaxgemm.epilogue.reduction import Axes, AxisReduction
from jaxgemm.primitive.spec import GROUP_SIZES, Aval, Labels, Operands, Slot, Spec, T
from jaxgemm.problem import QUANTIZED_BLOCK, ceil_div

SomeLabels = tuple[int | None, ...]  # None marks an axis that every device needs whole.


class Result(NamedTuple):
    dtype: np.dtype
    reduced: Axes = ()  # It has size 1 along these axes of the product.
    order: Axes = ()  # It has the product's axes in this order, if that is given.
    blocked: int | None = None  # It has an entry for each block along this axis of the product.

    def along(self, by_axis: Sequence[T], if_reduced: T) -> tuple[T, ...]:
        """Returns something for each of its axes, given that of the product's."""
        axes = self.order or range(len(by_axis))
        return tuple(if_reduced if i in self.reduced else by_axis[i] for i in axes)

    def shape(self, product: Sequence[int]) -> tuple[int, ...]:
        return self.along(
            [
                ceil_div(x, QUANTIZED_BLOCK) if i == self.blocked else x
                for i, x in enumerate(product)
            ],
            1,
        )


@dataclass(frozen=True)
class Whole:
    """A call on all devices together. Its arrays reach them with their axes in stored order."""

    spec: Spec  # It has no epilogue, and its inputs are those of `function`.
    types: Operands[Aval]
    orders: Operands[Sequence[int]]  # Each array's axes as they are stored, slowest first.
    function: Pointwise | None
    dtypes: Sequence[np.dtype]  # They are the products', or those of what `function` gives.
    in_place: bool

    @cached_property
    def extents(self) -> dict[int, int]:
        return self.spec.extents(self.types)

    def shape_of(self, labels: Labels) -> tuple[int, ...]:
        return tuple(self.extents[label] for label in labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_of(self.spec.product)

    @property
    def products(self) -> int:
        return len(self.types.by_product())

    @property
    def reductions(self) -> tuple[AxisReduction, ...]:
        return self.function.reductions if self.function else ()

    @property
    def quantizations(self) -> tuple[AxisQuantization, ...]:
        return self.function.quantizations if self.function else ()

    @property
    def elementwise(self) -> int:
        """The number of results that are neither quantized nor reduced."""
        return self.function.stored if self.function else len(self.dtypes)

    def order_of(self, copy: Copy) -> Axes:
        """Returns the order of all the product's axes in a quantized copy."""
        return (*(x for x in range(len(self.shape)) if x not in copy.order), *copy.order)

    @property
    def results(self) -> list[Result]:
        """What the devices return: the elementwise results, the words of each state, and then the
        values and the scales of each quantized copy."""
        words = (Result(dtype, x.axes) for x in self.reductions for dtype in x.dtypes)
        copies = (
            Result(dtype, order=self.order_of(copy), blocked=blocked)
            for x in self.quantizations
            for copy in x.copies
            for dtype, blocked in ((x.narrow, None), (F32, copy.run[-1]))
        )
        return [*map(Result, self.dtypes[: self.elementwise]), *words, *copies]

    def grouped(self, results: Sequence[T]) -> tuple[list[T], list[list[T]], list[T]]:
        """Parts something for each of `results` into the elementwise ones, states and copies."""
        flat = iter(results)
        stored = [*islice(flat, self.elementwise)]
        return stored, [[*islice(flat, len(x.dtypes))] for x in self.reductions], [*flat]

    def stored(self, by_axis: Mapping[Slot, Sequence[T]]) -> Operands[tuple[T, ...]]:
        """Puts something that each array has for each of its axes into stored order."""
        return Operands((x, tuple(y[i] for i in self.orders[x])) for x, y in by_axis.items())

    @cached_property
    def sent_dtype(self) -> np.dtype:
        """The dtype in which products pass between devices: their own, unless that has 8 bits."""
        dtype = self.spec.dtype
        if dtype.itemsize == 1:
            return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)
        # An epilogue that only rounds the product is given what XLA's dot would give it.
        cast = self.function.first_cast if self.function else None
        return cast if cast is not None and cast in HALVES and dtype == np.float32 else dtype

    def labels(self, shard_sizes: Mapping[int, int]) -> Operands[SomeLabels]:
        """Returns each array's labels in stored order, with None where it cannot be divided."""

        def divisible(slot: Slot) -> SomeLabels:
            axes = enumerate(slot.labels)
            return tuple(x if self.follows(slot, i, shard_sizes.get(x)) else None for i, x in axes)

        return self.stored({slot: divisible(slot) for slot in self.types})

    def follows(self, slot: Slot, axis: int, shard_size: int | None) -> bool:
        """Says whether an axis can be divided as its label is: no shard may end within a block."""
        if slot.block is None:
            return slot != GROUP_SIZES  # A device needs the sizes of all groups before its own.
        if self.types[slot].shape[axis] == 1 or slot.block[axis] == 1:
            return self.types[slot].shape[axis] > 1
        return shard_size is not None and shard_size % slot.block[axis] == 0
