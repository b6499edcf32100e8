"""Automatic mesh axes. XLA settles the shardings while it compiles, then asks for a `Shard`."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgemm.primitive.sharding import splits
from jaxgemm.primitive.sharding.meshes import Reader
from jaxgemm.primitive.sharding.shards import Shard, SomeLabels, Whole
from jaxgemm.primitive.sharding.splits import Axes, Split, spec

NO_MESH = jax.sharding.AbstractMesh((), ())


def call(
    whole: Whole, dtypes: Sequence[np.dtype], reader: Reader, name: str, *arrays: jax.Array
) -> list[jax.Array]:
    """Results of these dtypes. `name` must differ for products that compute something else."""

    @custom_partitioning
    def partitioned(*_: jax.Array) -> list[jax.Array]:
        return [jnp.zeros(whole.shape, dtype) for dtype in dtypes]  # Only the types are used.

    partitioned.def_partition(
        partial(_partition, whole, reader),
        decode_shardings=False,
        sharding_rule=_rule(whole, len(dtypes)),
    )
    # The program holds only the callback's address, which tells JAX's persistent cache nothing.
    with set_xla_metadata(jaxgemm=hashlib.sha256(name.encode()).hexdigest()):
        return partitioned(*arrays)


def _rule(whole: Whole, results: int) -> SdyShardingRule:
    """How shardings propagate: as through `dot_general`."""
    names = {label: f"f{i}" for i, label in enumerate(whole.extents)}
    unrelated = (f"u{i}" for i in itertools.count())

    def mapping(labels: SomeLabels) -> ArrayMapping:
        return ArrayMapping(*(next(unrelated) if x is None else names[x] for x in labels))

    return SdyShardingRule(
        tuple(map(mapping, whole.labels())),
        (mapping(whole.contraction.out),) * results,
        reduction_factors=tuple(names[x] for x in names if x not in whole.contraction.out),
    )


def _partition(
    whole: Whole, reader: Reader, _: Any, arrays: Sequence[Any], results: Sequence[Any]
) -> tuple[Any, ...]:
    mesh, all_devices, (*given, wanted) = reader.read([*arrays, results[0]])
    labels: list[Any] = [*whole.labels()[:2], whole.contraction.out]
    pairs = zip(labels, [*given[:2], wanted], strict=True)
    placements = [dict(zip(*pair, strict=True)) for pair in pairs]
    split = splits.choose(whole.contraction, whole.extents, mesh.shape, placements)
    needed, produced = whole.axes(split)
    inward = [_Move.of(split, x.shape, *way) for x, *way in zip(arrays, given, needed, strict=True)]
    outward = _Move.of(split, whole.shape, wanted, produced)

    def shard(*stored: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(NO_MESH):  # Not that of whoever is compiling.
            values = Shard(whole, split)(*map(_Move.inward, inward, stored))
            return [*map(outward.outward, values)]

    *shardings, result = (jax.NamedSharding(mesh, spec(x.outside)) for x in (*inward, outward))
    return all_devices, shard, [result] * len(results), tuple(shardings)


@dataclass(frozen=True)
class _Move:
    """Between an array as XLA hands it over or takes it, and as a `Shard` has it.

    XLA slices and gathers on its own. But where mesh axes pass from one axis of the array to
    another, it would gather the whole around a custom call, so that all-to-all is made here.
    """

    outside: Sequence[Axes]
    moving: Axes = ()
    outer_axis: int = 0
    inner_axis: int = 0

    @classmethod
    def of(
        cls, split: Split, shape: Sequence[int], outside: Sequence[Axes], inside: Sequence[Axes]
    ) -> "_Move":
        for i, j in itertools.permutations(range(len(shape)), 2):
            moving = outside[i][len(inside[i]) :]
            passes = outside[i] == inside[i] + moving and inside[j] == outside[j] + moving
            is_even = shape[i] % split.count(outside[i]) == shape[j] % split.count(inside[j]) == 0
            if moving and passes and is_even:
                axes = [outside[x] if x in (i, j) else own for x, own in enumerate(inside)]
                return cls(axes, moving, i, j)
        return cls(inside)

    def inward(self, x: jax.Array) -> jax.Array:
        return self._exchange(x, self.outer_axis, self.inner_axis)

    def outward(self, x: jax.Array) -> jax.Array:
        return self._exchange(x, self.inner_axis, self.outer_axis)

    def _exchange(self, x: jax.Array, source: int, target: int) -> jax.Array:
        return lax.all_to_all(x, self.moving, target, source, tiled=True) if self.moving else x
