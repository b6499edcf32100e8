"""Explicit mesh axes. The types say how everything is sharded, so `shard_map` runs a `Shard`."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxgemm.primitive.sharding.grid import Grid, Tiling, spec
from jaxgemm.primitive.sharding.shards import Shard
from jaxgemm.primitive.sharding.whole import Whole


def shard_of(whole: Whole, mesh: Any, product: Any) -> Shard:
    """`product` is the type that the results should have."""
    grid = Grid.of(mesh)
    pairs = zip(whole.types.flat, whole.orders, strict=True)
    given = [tuple(_tiling(aval, grid)[axis] for axis in order) for aval, order in pairs]
    return Shard(whole, grid, given, _tiling(product, grid))


def call(shard: Shard, mesh: Any, stored: Sequence[jax.Array]) -> list[jax.Array]:
    specs = [*map(spec, shard.taken)]
    with jax.sharding.use_abstract_mesh(mesh):
        # JAX does not tell XLA the sharding of a loop's carry, which would then take on ours.
        pinned = [jax.reshard(x, spec(_tiling(jax.typeof(x), shard.split.grid))) for x in stored]
        return jax.shard_map(
            shard,
            in_specs=tuple(specs),
            out_specs=spec(shard.left),
            axis_names={*mesh.axis_names} - {*mesh.manual_axes},
            check_vma=False,
        )(*jax.reshard(pinned, specs))


def _tiling(aval: Any, grid: Grid) -> Tiling:
    partitions = dict(enumerate(aval.sharding.spec.partitions))
    return tuple(
        tuple(name for name in jax.tree.leaves(partitions.get(axis)) if name in grid.names)
        for axis in range(aval.ndim)
    )
