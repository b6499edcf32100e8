"""Automatic mesh axes. XLA settles the shardings while it compiles, then asks for a `Shard`."""

import hashlib
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgemm.primitive import splits
from jaxgemm.primitive.meshes import Reader
from jaxgemm.primitive.shards import Shard, SomeLabels, Whole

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
    mesh, all_devices, found = reader.read([*arrays[:2], results[0]])
    labels: list[Any] = [*whole.labels()[:2], whole.contraction.out]
    placements = [dict(zip(*pair, strict=True)) for pair in zip(labels, found, strict=True)]
    split = splits.choose(whole.contraction, whole.extents, mesh.shape, placements)
    specs, result_spec = whole.specs(split)

    def shard(*stored: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(NO_MESH):  # Not that of whoever is compiling.
            return Shard(whole, split)(*stored)

    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    return all_devices, shard, [jax.NamedSharding(mesh, result_spec)] * len(results), shardings
