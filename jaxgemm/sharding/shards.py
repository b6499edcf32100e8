"""One device's part of a partitioned product: its arrays' moves, the primitive, and any sum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import lax

from jaxgemm.epilogue.rounding import as_written
from jaxgemm.primitive.core import bind, bind_fused
from jaxgemm.primitive.spec import Labels, Operands, Spec
from jaxgemm.problem import Role
from jaxgemm.sharding import local, routes
from jaxgemm.sharding.grid import Axes, Grid, Tiling
from jaxgemm.sharding.partition import Partition, choose
from jaxgemm.sharding.reducing import Reducing
from jaxgemm.sharding.routes import Route
from jaxgemm.sharding.whole import Whole


@dataclass(frozen=True)
class Shard:
    """A function from one device's arrays to its results."""

    partition: Partition
    inward: Sequence[Route]  # Each array's way to where it is used.
    outward: Route  # The way of the results, or of the products that they are made from.

    @classmethod
    def of(cls, whole: Whole, grid: Grid, given: Operands[Tiling], wanted: Tiling) -> "Shard":
        """Plans a shard. `given` is how the arrays lie, and `wanted` how the results should."""
        partition = choose(whole, grid, given.lhs, given.rhs, wanted)
        outward = partition.outward if partition.outward.is_even else Route(partition.produced)
        at_epilogue = outward.start if partition.is_fused else outward.end
        axes: dict[int | None, Axes] = dict(zip(whole.spec.product, at_epilogue, strict=True))
        shapes = whole.stored(whole.types.map(lambda x: x.shape))
        inward = []
        for slot, labels in whole.labels(partition.shard_sizes).items():
            is_input = slot.role == Role.INPUT
            needed = (
                tuple(axes.get(x, ()) for x in labels) if is_input else partition.tiling(labels)
            )
            inward.append(routes.between(grid, shapes[slot], given[slot], needed))
        return cls(partition, inward, outward)

    @property
    def whole(self) -> Whole:
        return self.partition.whole

    @property
    def result_tilings(self) -> list[Tiling]:
        return [x.along(self.outward.end, ()) for x in self.whole.results]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        stored = [route(x) for route, x in zip(self.inward, arrays, strict=True)]
        if not self.partition.is_fused:
            return self._reducing.joined(self._unfused(*stored))
        # In a function of its own, an operand counts as free to overwrite.
        fused = jax.jit(self._fused) if self.whole.in_place else self._fused
        return self._reducing.joined([*map(self.outward, fused(*stored))])

    @property
    def _spec(self) -> Spec:
        """A shard of a symmetric product is symmetric if it has all of the rows and columns."""
        spec = self.whole.spec
        is_cut = any(self.partition.axes[label] for pair in spec.twins for label in pair)
        return replace(spec, twins=()) if is_cut else spec

    @property
    def _reducing(self) -> Reducing:
        return Reducing(self.whole, self.partition.grid, self.outward.end)

    def _fused(self, *stored: jax.Array) -> list[jax.Array]:
        whole = self.whole
        operands = local.own_operands(self.partition, stored)
        if whole.function is None:
            return self._products(operands, whole.spec.product, whole.spec.dtype)
        return bind_fused(self._spec, operands, self._reducing.function(), in_place=whole.in_place)

    def _unfused(self, *stored: jax.Array) -> list[jax.Array]:
        """The products are summed and sent to their devices. XLA then applies any epilogue."""
        whole, partition = self.whole, self.partition
        operands = local.own_operands(partition, stored)
        out = whole.spec.product
        if not whole.spec.contraction.is_ragged:  # A sum is scattered along its slowest axis.
            out = tuple(sorted(out, key=lambda label: label != partition.scattered))
        terms = self._products(operands, out, whole.sent_dtype)
        order = [*map(out.index, whole.spec.product)]
        sums = (x.transpose(order) for x in self._summed(terms, out))
        products = [self.outward(x).astype(whole.spec.dtype) for x in sums]
        if whole.function is None:
            return products
        return as_written(self._reducing.function(), *products, *operands.inputs)

    def _summed(self, terms: list[jax.Array], out: Labels) -> list[jax.Array]:
        axes, scattered = self.partition.summed, self.partition.scattered
        if not axes:
            return terms
        if self.whole.spec.options.batch_invariant:
            raise NotImplementedError(
                "jaxgemm cannot fix the order of a sum over several devices. Shard another axis "
                "than K, or lift batch_invariant=True around this matmul."
            )
        if scattered is None:
            return lax.psum(terms, axes)
        return lax.psum_scatter(terms, axes, scatter_dimension=out.index(scattered), tiled=True)

    def _products(
        self, operands: Operands[jax.Array], out: Labels, dtype: np.dtype
    ) -> list[jax.Array]:
        spec = replace(self._spec, product=out, dtype=dtype)
        return [bind(spec, x) for x in operands.by_product()]
