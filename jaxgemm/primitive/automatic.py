"""Automatic mesh axes. XLA settles the shardings while it compiles, and then asks for a `Shard`.

Lowering is not told the mesh, and a program may have several. The shardings that XLA gives are
therefore read as those of a mesh of our own, whose axes have prime sizes.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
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
from jax.interpreters import mlir

from jaxgemm.primitive import splits
from jaxgemm.primitive.shards import Shard, SomeLabels, Whole
from jaxgemm.primitive.splits import Axes

NO_MESH = jax.sharding.AbstractMesh((), ())


def devices_of(ctx: mlir.LoweringRuleContext) -> tuple[Any, ...] | None:
    """As many as the program has. They only stand for positions, so any will do."""
    context: Any = ctx.module_context.axis_context
    backend = ctx.module_context.backend
    devices = (backend.devices() if backend else jax.devices())[: context.num_devices]
    return tuple(devices) if len(devices) == context.num_devices else None


def with_devices(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """`custom_partitioning` needs them, and JAX supplies them only if a jaxpr has that itself."""
    devices = devices_of(ctx)
    assert devices is not None
    context = mlir.ShardingContext(len(devices), devices)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def call(
    whole: Whole, dtypes: Sequence[np.dtype], devices: Sequence[Any], name: str, *arrays: jax.Array
) -> list[jax.Array]:
    """Results of these dtypes. `name` must differ for products that compute something else."""

    @custom_partitioning
    def partitioned(*_: jax.Array) -> list[jax.Array]:
        return [jnp.zeros(whole.shape, dtype) for dtype in dtypes]  # Only the types are used.

    partitioned.def_partition(
        partial(_partition, whole, devices),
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
    whole: Whole, devices: Sequence[Any], _: Any, arrays: Sequence[Any], results: Sequence[Any]
) -> tuple[Any, ...]:
    mesh, found = _read([_tiles(x, devices) for x in (*arrays[:2], results[0])], devices)
    labels: list[Any] = [*whole.labels()[:2], whole.contraction.out]
    placements = [dict(zip(*pair, strict=True)) for pair in zip(labels, found, strict=True)]
    split = splits.choose(whole.contraction, whole.extents, mesh.shape, placements)
    specs, result_spec = whole.specs(split)

    def shard(*stored: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(NO_MESH):  # Not that of whoever is compiling.
            return Shard(whole, split)(*stored)

    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    return mesh, shard, [jax.NamedSharding(mesh, result_spec)] * len(results), shardings


def _tiles(array: Any, devices: Sequence[Any]) -> list[np.ndarray]:
    """For each axis of an array, which of its tiles each device has."""
    count = len(devices)
    slices = array.sharding.devices_indices_map((count,) * array.ndim)
    ranges = [[range(count)[slices[x][axis]] for x in devices] for axis in range(array.ndim)]
    return [np.array([x.start // len(x) for x in along]) for along in ranges]


def _read(
    tiles: Sequence[Sequence[np.ndarray]], devices: Sequence[Any]
) -> tuple[jax.sharding.Mesh, list[list[Axes]]]:
    """A mesh, and its axes that split each axis of each array. What it cannot say is gathered."""

    def misses(shape: tuple[int, ...]) -> int:
        return sum(_axes(x.reshape(shape)) is None for x in itertools.chain(*tiles))

    shape = min(_factorizations(len(devices)), key=misses)
    mesh = jax.sharding.Mesh(np.reshape(devices, shape), tuple(map(_name, range(len(shape)))))
    return mesh, [[_axes(x.reshape(shape)) or () for x in array] for array in tiles]


def _axes(tiles: np.ndarray) -> Axes | None:
    """The mesh axes that number the tiles in this way, if any do."""
    steps = [tiles[tuple(unit)] for unit in np.eye(tiles.ndim, dtype=int)]
    axes = sorted((i for i in range(tiles.ndim) if steps[i]), key=lambda i: -steps[i])
    coordinates, numbers = np.indices(tiles.shape), np.zeros_like(tiles)
    for axis in axes:
        numbers = numbers * tiles.shape[axis] + coordinates[axis]
    return tuple(map(_name, axes)) if np.array_equal(numbers, tiles) else None


def _name(axis: int) -> str:
    return f"jaxgemm{axis}"


def _factorizations(count: int) -> Iterator[tuple[int, ...]]:
    """Into primes, in every order."""
    if count == 1:
        yield ()
    for factor in range(2, count + 1):
        if count % factor == 0 and all(factor % x for x in range(2, math.isqrt(factor) + 1)):
            yield from ((factor, *rest) for rest in _factorizations(count // factor))
