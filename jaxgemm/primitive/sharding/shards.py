"""One device's part of a partitioned product: its arrays' moves, the primitive, and any sum."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgemm.primitive.contraction import RAGGED, Labels
from jaxgemm.primitive.core import bind, bind_fused
from jaxgemm.primitive.operands import Operands
from jaxgemm.primitive.sharding import parts, routes, splits
from jaxgemm.primitive.sharding.grid import Grid, Tiling
from jaxgemm.primitive.sharding.routes import Route
from jaxgemm.primitive.sharding.whole import Whole


class Shard:
    """A function from one device's arrays to its results.

    `given` is how the arrays lie, and `wanted` how the results should. It takes the arrays as
    `taken` says and leaves the results as `left` says. XLA makes up any difference.
    """

    def __init__(self, whole: Whole, grid: Grid, given: Sequence[Tiling], wanted: Tiling) -> None:
        self.whole = whole
        self.split = split = splits.choose(whole, grid, given[0], given[1], wanted)
        self.left = wanted if split.outward.is_even else split.produced
        self._outward = split.outward if split.outward.is_even else Route()
        self.taken: list[Tiling] = []
        self._inward: list[Route] = []
        for aval, order, before, after in zip(
            whole.types.flat, whole.orders, given, self._needed(), strict=True
        ):
            route = routes.between(grid, tuple(aval.shape[i] for i in order), before, after)
            is_ours = route.is_even and not route.is_obvious
            self.taken.append(before if is_ours else after)
            self._inward.append(route if is_ours else Route())

    def _needed(self) -> list[Tiling]:
        """How each array must lie when it is used."""
        whole, split = self.whole, self.split
        labels, count = whole.labels(split.shard_sizes), len(whole.types.factors)
        at_epilogue = split.produced if split.is_fused else self.left
        axes: dict[int | None, Any] = dict(zip(whole.contraction.out, at_epilogue, strict=True))
        inputs = [tuple(axes.get(label, ()) for label in x) for x in labels[count:]]
        return [*map(split.tiling, labels[:count]), *inputs]

    def __call__(self, *taken: jax.Array) -> list[jax.Array]:
        stored = [route(x) for route, x in zip(self._inward, taken, strict=True)]
        if not self.split.is_fused:
            return self._unfused(*stored)
        # In a function of its own, an operand counts as free to overwrite.
        fused = jax.jit(self._fused) if self.whole.in_place else self._fused
        return [*map(self._outward, fused(*stored))]

    def _fused(self, *stored: jax.Array) -> list[jax.Array]:
        whole = self.whole
        operands, _ = parts.own_operands(self.split, stored)
        if whole.function is None:
            return self._products(operands, whole.contraction.out, whole.params["dtype"])
        return bind_fused(
            whole.contraction, operands, whole.function, in_place=whole.in_place, **whole.params
        )

    def _unfused(self, *stored: jax.Array) -> list[jax.Array]:
        """The products are summed and sent to their devices. XLA then applies any epilogue."""
        whole, split = self.whole, self.split
        operands, rows = parts.own_operands(split, stored)
        out = whole.contraction.out
        if not whole.contraction.is_ragged:  # A sum is scattered along its slowest axis.
            out = tuple(sorted(out, key=lambda label: label != split.scattered))
        terms = self._products(operands, out, whole.sent_dtype)
        if rows is not None:
            terms = [parts.put_back(x, out.index(RAGGED), rows) for x in terms]
        order = [*map(out.index, whole.contraction.out)]
        sums = (x.transpose(order) for x in self._summed(terms, out))
        products = [self._outward(x).astype(whole.params["dtype"]) for x in sums]
        return whole.function(*products, *operands.extra) if whole.function else products

    def _summed(self, terms: list[jax.Array], out: Labels) -> list[jax.Array]:
        axes, scattered = self.split.summed, self.split.scattered
        if not axes:
            return terms
        if self.whole.params["options"].batch_invariant:
            raise NotImplementedError(
                "jaxgemm cannot fix the order of a sum over several devices. Shard another axis "
                "than K, or lift batch_invariant=True around this matmul."
            )
        if scattered is None:
            return lax.psum(terms, axes)
        return lax.psum_scatter(terms, axes, scatter_dimension=out.index(scattered), tiled=True)

    def _products(self, operands: Operands, out: Labels, dtype: np.dtype) -> list[jax.Array]:
        contraction = replace(self.whole.contraction, out=out)
        params = self.whole.params | {"dtype": dtype}
        return [bind(contraction, operands.lhs, x, operands.sizes, **params) for x in operands.rhs]
