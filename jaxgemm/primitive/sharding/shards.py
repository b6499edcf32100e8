"""One device's part of a partitioned product: the primitive on its shards, then any sum.

XLA pads an axis that its devices do not divide, with arbitrary values. They are cleared where they
would be summed, and elsewhere they only reach the result's own padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm.epilogue.pointwise import Pointwise
from jaxgemm.primitive import groups
from jaxgemm.primitive.contraction import GROUP, RAGGED, Contraction, Labels
from jaxgemm.primitive.core import bind, bind_fused
from jaxgemm.primitive.dtypes import HALVES
from jaxgemm.primitive.operands import Operands
from jaxgemm.primitive.scaled import Scaled
from jaxgemm.primitive.sharding.splits import Axes, Split

SomeLabels = tuple[int | None, ...]  # None marks an axis that every device needs whole.


@dataclass(frozen=True)
class Whole:
    """The product to be partitioned. Its arrays come flat, each with its axes in stored order."""

    contraction: Contraction
    types: Operands  # `extra` are the inputs of `function`.
    orders: Sequence[Sequence[int]]  # Of each array's axes.
    function: Pointwise | None
    in_place: bool
    params: dict[str, Any]

    @cached_property
    def extents(self) -> dict[int, int]:
        lhs, (rhs, *_), _, sizes = self.types
        labels = self.contraction.lhs + self.contraction.rhs
        extents = dict(zip(labels, lhs.shape + rhs.shape, strict=True))
        return extents if sizes is None else extents | {GROUP: sizes.shape[0]}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.extents[label] for label in self.contraction.out)

    def labels(self, split: Split | None = None) -> list[SomeLabels]:
        """Of each array. Without a split, scales in blocks are not tied to their values."""

        def of_factor(x: Any, labels: Labels) -> Any:
            if not isinstance(x, Scaled):
                return labels
            follows = (self.follows(x, axis, label, split) for axis, label in enumerate(labels))
            return replace(x, values=labels, scale=_where(follows, labels))

        lhs, rhs, extra, sizes = self.types
        flat = Operands(
            of_factor(lhs, self.contraction.lhs),
            [of_factor(x, self.contraction.rhs) for x in rhs],
            [_where((size > 1 for size in x.shape), self.contraction.out) for x in extra],
            None if sizes is None else (None,),
        ).flat
        return [tuple(x[i] for i in order) for x, order in zip(flat, self.orders, strict=True)]

    def follows(self, x: Scaled, axis: int, label: int, split: Split | None) -> bool:
        """Whether a scale can be split as its values are, because every shard is whole blocks."""
        if x.scale.shape[axis] == 1 or x.block[axis] == 1:
            return x.scale.shape[axis] > 1
        return split is not None and self.shard_size(label, split) % x.block[axis] == 0

    def shard_size(self, label: int, split: Split) -> int:
        """With any padding."""
        return -(-self.extents[label] // split.count(split.of_factor(label)))

    def axes(self, split: Split) -> tuple[list[list[Axes]], list[Axes]]:
        """The mesh axes that split each axis of each array, and of the results."""
        labels, factors = self.labels(split), len(self.types.factors)
        arrays = [[*map(split.of_factor, x)] for x in labels[:factors]]
        arrays += [[*map(split.of_result, x)] for x in labels[factors:]]
        return arrays, [*map(split.of_result, self.contraction.out)]


def _where(conditions: Any, labels: Labels) -> SomeLabels:
    return tuple(label if holds else None for holds, label in zip(conditions, labels, strict=True))


@dataclass(frozen=True)
class Shard:
    """A function from one device's arrays to its results."""

    whole: Whole
    split: Split

    def __call__(self, *stored: jax.Array) -> list[jax.Array]:
        whole, split = self.whole, self.split
        if split.summed:
            _check_sum(whole.params)
            return self._with_sum(self._operands(stored))
        # In a function of its own, an operand counts as free to overwrite.
        return jax.jit(self._alone)(*stored) if whole.in_place else self._alone(*stored)

    def _alone(self, *stored: jax.Array) -> list[jax.Array]:
        whole = self.whole
        operands, _ = self._with_own_groups(self._operands(stored))
        if whole.function is None:
            return self._products(operands, whole.contraction.out, whole.params["dtype"])
        return bind_fused(
            whole.contraction, operands, whole.function, in_place=whole.in_place, **whole.params
        )

    def _with_sum(self, operands: Operands) -> list[jax.Array]:
        whole, split = self.whole, self.split
        operands, rows = self._with_own_groups(operands)
        out = whole.contraction.out
        if not whole.contraction.is_ragged:  # A sum is scattered along its slowest axis.
            out = tuple(sorted(out, key=lambda label: label != split.scattered))
        terms = self._products(operands, out, _dtype_of_terms(whole))
        if rows is not None:
            axis = out.index(RAGGED)
            terms = [_cleared(jnp.roll(x, rows[0], axis), axis, *rows) for x in terms]
        if split.scattered is None:
            sums = lax.psum(terms, split.summed)
        else:
            axis = out.index(split.scattered)
            sums = lax.psum_scatter(terms, split.summed, scatter_dimension=axis, tiled=True)
        order = [*map(out.index, whole.contraction.out)]
        products = [x.transpose(order).astype(whole.params["dtype"]) for x in sums]
        return whole.function(*products, *operands.extra) if whole.function else products

    def _products(self, operands: Operands, out: Labels, dtype: np.dtype) -> list[jax.Array]:
        contraction = replace(self.whole.contraction, out=out)
        params = self.whole.params | {"dtype": dtype}
        return [bind(contraction, operands.lhs, x, operands.sizes, **params) for x in operands.rhs]

    def _operands(self, stored: Sequence[jax.Array]) -> Operands:
        whole = self.whole
        flat = [x.transpose(np.argsort(y)) for x, y in zip(stored, whole.orders, strict=True)]
        operands = _arranged_like(whole.types, flat)
        return operands._replace(
            lhs=self._factor(operands.lhs, whole.types.lhs, whole.contraction.lhs),
            rhs=[self._factor(x, whole.types.rhs[0], whole.contraction.rhs) for x in operands.rhs],
        )

    def _factor(self, x: Any, whole: Any, labels: Labels) -> Any:
        """With its own scales, and without padding along the labels that are summed."""
        for axis, label in enumerate(labels):
            axes, extent = self.split.of_factor(label), whole.shape[axis]
            if not axes:
                continue
            if isinstance(x, Scaled) and not self.whole.follows(whole, axis, label, self.split):
                x = _with_own_scales(x, axis, self._start(label))
            if label not in self.whole.contraction.out and extent % self.split.count(axes):
                x = _without_padding(x, axis, extent - self._start(label))
        return x

    def _with_own_groups(self, operands: Operands) -> tuple[Operands, tuple[Any, Any] | None]:
        """With the sizes of this device's groups, within its rows.

        If it lacks some groups, its own are moved to the first row. Where they were is then given.
        """
        contraction, split = self.whole.contraction, self.split
        if not (split.of_factor(RAGGED) or split.of_factor(GROUP)):
            return operands, None
        rows, count = (self.whole.shard_size(label, split) for label in (RAGGED, GROUP))
        ends = groups.ends_of(operands.sizes, self.whole.extents[RAGGED])
        bounds = jnp.pad(ends - self._start(RAGGED), (1, 0)).clip(0, rows)
        own = bounds.at[self._start(GROUP) + jnp.arange(count + 1)].get(mode="clip")
        operands = operands._replace(sizes=jnp.diff(own))
        if not split.of_factor(GROUP):
            return operands, None
        lhs = _rolled(operands.lhs, contraction.lhs, -own[0])
        rhs = [_rolled(x, contraction.rhs, -own[0]) for x in operands.rhs]
        has_rows = RAGGED in contraction.out
        return operands._replace(lhs=lhs, rhs=rhs), (own[0], own[-1]) if has_rows else None

    def _start(self, label: int) -> Any:
        axes = self.split.of_factor(label)
        return lax.axis_index(axes) * self.whole.shard_size(label, self.split) if axes else 0


def _arranged_like(types: Operands, flat: Sequence[Any]) -> Operands:
    factors = len(types.factors)
    lhs, *rhs = flat[: 1 + len(types.rhs)]
    rest = iter(flat[1 + len(types.rhs) : factors])
    lhs, *rhs = (
        Scaled(x, next(rest), like.block) if isinstance(like, Scaled) else x
        for x, like in zip([lhs, *rhs], [types.lhs, *types.rhs], strict=True)
    )
    return Operands(lhs, rhs, [*flat[factors:]], next(rest, None))


def _dtype_of_terms(whole: Whole) -> np.dtype:
    """As for XLA's dot, the product's own, unless that has only 8 bits."""
    dtype = whole.params["dtype"]
    if dtype.itemsize == 1:
        return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)
    # An epilogue that only rounds the product is given what XLA's dot would give it.
    cast = whole.function.first_cast if whole.function else None
    return cast if cast is not None and cast in HALVES and dtype == np.float32 else dtype


def _check_sum(params: dict[str, Any]) -> None:
    if params["options"].batch_invariant:
        raise NotImplementedError(
            "jaxgemm cannot fix the order of a sum over several devices. Shard another axis than "
            "K, or lift batch_invariant=True around this matmul."
        )


def _with_own_scales(x: Scaled, axis: int, start: Any) -> Scaled:
    """From all scales along an axis. The new blocks straddle neither a shard nor an old block."""
    if x.scale.shape[axis] == 1:
        return x
    size = math.gcd(x.block[axis], x.shape[axis])
    indices = (start + np.arange(0, x.shape[axis], size, dtype=np.int32)) // x.block[axis]
    block = (*x.block[:axis], size, *x.block[axis + 1 :])
    return Scaled(x.values, jnp.take(x.scale, indices, axis, mode="clip"), block)


def _without_padding(x: Any, axis: int, end: Any) -> Any:
    if not isinstance(x, Scaled):
        return _cleared(x, axis, 0, end)
    starts = lax.broadcasted_iota(np.int32, x.scale.shape, axis) * x.block[axis]
    scale = lax.select(starts < end, x.scale, jnp.ones_like(x.scale))  # Not every dtype has a zero.
    return Scaled(_cleared(x.values, axis, 0, end), scale, x.block)


def _cleared(x: jax.Array, axis: int, start: Any, end: Any) -> jax.Array:
    """Zeros outside a range."""
    index = lax.broadcasted_iota(np.int32, x.shape, axis)
    return lax.select((start <= index) & (index < end), x, jnp.zeros_like(x))


def _rolled(x: Any, labels: Labels, shift: Any) -> Any:
    """Along the ragged axis, if it has that."""
    if RAGGED not in labels:
        return x
    axis = labels.index(RAGGED)
    if not isinstance(x, Scaled):
        return jnp.roll(x, shift, axis)
    scale, block = x.scale, x.block
    if scale.shape[axis] > 1:
        rows = (np.arange(x.shape[axis], dtype=np.int32) - shift) % x.shape[axis]
        scale = jnp.take(scale, rows // block[axis], axis, mode="clip")
        block = (*block[:axis], 1, *block[axis + 1 :])
    return Scaled(jnp.roll(x.values, shift, axis), scale, block)
