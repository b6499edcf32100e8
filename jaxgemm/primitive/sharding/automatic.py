"""Automatic mesh axes. XLA settles the shardings while it compiles, then asks for a `Shard`."""

import hashlib
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgemm.primitive.sharding.grid import Grid, spec
from jaxgemm.primitive.sharding.meshes import Reader
from jaxgemm.primitive.sharding.shards import Shard
from jaxgemm.primitive.sharding.whole import SomeLabels, Whole

NO_MESH = jax.sharding.AbstractMesh((), ())


def call(whole: Whole, reader: Reader, name: str, *arrays: jax.Array) -> list[jax.Array]:
    """`name` must differ for products that compute something else."""

    @custom_partitioning
    def partitioned(*_: jax.Array) -> list[jax.Array]:
        return [jnp.zeros(whole.shape, dtype) for dtype in whole.dtypes]  # Only the types are used.

    partitioned.def_partition(
        partial(_partition, whole, reader),
        decode_shardings=False,
        sharding_rule=_rule(whole),
    )
    # The program holds only the callback's address, which tells JAX's persistent cache nothing.
    with set_xla_metadata(jaxgemm=hashlib.sha256(name.encode()).hexdigest()):
        return partitioned(*arrays)


def _rule(whole: Whole) -> SdyShardingRule:
    """How shardings propagate: as through `dot_general`."""
    names = {label: f"f{i}" for i, label in enumerate(whole.extents)}
    unrelated = (f"u{i}" for i in itertools.count())

    def mapping(labels: SomeLabels) -> ArrayMapping:
        return ArrayMapping(*(next(unrelated) if x is None else names[x] for x in labels))

    return SdyShardingRule(
        tuple(map(mapping, whole.labels({}))),
        (mapping(whole.contraction.out),) * len(whole.dtypes),
        reduction_factors=tuple(names[x] for x in names if x not in whole.contraction.out),
    )


def _partition(
    whole: Whole, reader: Reader, _: Any, arrays: Sequence[Any], results: Sequence[Any]
) -> tuple[Any, ...]:
    mesh, all_devices, (*given, wanted) = reader.read([*arrays, results[0]])
    shard = Shard(whole, Grid.of(mesh), given, wanted)

    def compute(*taken: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(NO_MESH):  # Not that of whoever is compiling.
            return shard(*taken)

    left, *taken = (jax.NamedSharding(mesh, spec(x)) for x in (shard.left, *shard.taken))
    return all_devices, compute, [left] * len(results), tuple(taken)
