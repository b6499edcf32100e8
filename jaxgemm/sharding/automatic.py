"""Automatic mesh axes. XLA settles the shardings while it compiles, then asks for a `Shard`."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgemm.primitive.spec import Operands, Side, Slot
from jaxgemm.problem import QUANTIZED_BLOCK, Role
from jaxgemm.sharding.grid import Grid, Tiling, spec
from jaxgemm.sharding.meshes import Reader
from jaxgemm.sharding.moves import Gather, Keep, Permute
from jaxgemm.sharding.routes import Route
from jaxgemm.sharding.shards import Shard
from jaxgemm.sharding.whole import Result, SomeLabels, Whole

NO_MESH = jax.sharding.AbstractMesh((), ())


def call(
    whole: Whole, reader: Reader, name: str, metadata: Mapping[str, Any], *arrays: jax.Array
) -> list[jax.Array]:
    """Runs a product, whose `name` must tell it from any other. `metadata` is the user's."""

    @custom_partitioning
    def partitioned(*_: jax.Array) -> list[jax.Array]:
        # Only the types are used.
        return [jnp.zeros(x.shape(whole.shape), x.dtype) for x in whole.results]

    partitioned.def_partition(
        partial(_partition, whole, reader, metadata),
        decode_shardings=False,
        sharding_rule=_rule(whole),
    )
    # The program holds only the callback's address, which tells JAX's persistent cache nothing.
    with set_xla_metadata(jaxgemm=hashlib.sha256(name.encode()).hexdigest()):
        return partitioned(*arrays)


def _rule(whole: Whole) -> SdyShardingRule:
    """Makes shardings propagate as they do through `dot_general`."""
    names = {label: f"f{i}" for i, label in enumerate(whole.extents)}
    unrelated = (f"u{i}" for i in itertools.count())
    # An axis of several whole quantized blocks has two factors, of which the scales have the first.
    blocked = {whole.spec.product[x.blocked] for x in whole.results if x.blocked is not None}
    inner = {
        x: f"b{names[x]}"
        for x in sorted(blocked)
        if whole.extents[x] % QUANTIZED_BLOCK == 0 and whole.extents[x] > QUANTIZED_BLOCK
    }
    sizes: dict[str, Any] = dict.fromkeys(inner.values(), QUANTIZED_BLOCK)

    def factors(label: int | None) -> Any:
        if label is None:
            return next(unrelated)
        return CompoundFactor(names[label], inner[label]) if label in inner else names[label]

    def mapping(labels: SomeLabels) -> ArrayMapping:
        return ArrayMapping(*map(factors, labels))

    def of_result(result: Result) -> ArrayMapping:
        by_axis = [*map(factors, whole.spec.product)]
        if result.blocked is not None:
            label = whole.spec.product[result.blocked]
            by_axis[result.blocked] = names[label] if label in inner else None
        return ArrayMapping(*(x or next(unrelated) for x in result.along(by_axis, None)))

    # A bias would take on the sharding of a weight's columns, only to be gathered as that is.
    def propagated(slot: Slot, labels: SomeLabels) -> SomeLabels:
        is_small = slot.role == Role.INPUT and whole.types[slot].shape != whole.shape
        return (None,) * len(labels) if is_small else labels

    return SdyShardingRule(
        tuple(mapping(propagated(*pair)) for pair in whole.labels({}).items()),
        tuple(map(of_result, whole.results)),
        reduction_factors=tuple(names[x] for x in names if x not in whole.spec.product),
        **sizes,
    )


def _partition(
    whole: Whole,
    reader: Reader,
    metadata: Mapping[str, Any],
    _: Any,
    arrays: Sequence[Any],
    results: Sequence[Any],
) -> tuple[Any, ...]:
    mesh, all_devices, (*given, wanted) = reader.read([*arrays, results[0]])
    tilings = whole.spec.name(given)
    shard = Shard.of(whole, Grid.of(mesh), tilings, _of_the_product(whole, wanted, tilings))
    shard = replace(shard, inward=[*map(_after_xla, shard.inward)])

    def compute(*arrays: jax.Array) -> list[jax.Array]:
        # Not the mesh of whoever is compiling.
        with jax.sharding.use_abstract_mesh(NO_MESH), set_xla_metadata(**metadata):
            return shard(*arrays)

    operands = tuple(jax.NamedSharding(mesh, spec(route.start)) for route in shard.inward)
    shardings = [jax.NamedSharding(mesh, spec(tiling)) for tiling in shard.result_tilings]
    return all_devices, compute, shardings, operands


def _of_the_product(whole: Whole, first: Tiling, operands: Operands[Tiling]) -> Tiling:
    """Returns how the product should lie, given how the first result should.

    Along an axis which that result has reduced, the product lies as a factor does, if it can.
    """
    order, labels = whole.results[0].order or range(len(first)), whole.labels({})
    wanted = [first[order.index(axis)] for axis in range(len(first))]
    for axis, side in itertools.product(whole.results[0].reduced, Side):
        placement = dict(zip(labels.factor(side), operands.factor(side), strict=True))
        axes = placement.get(whole.spec.product[axis], ())
        if not wanted[axis] and {*axes}.isdisjoint(itertools.chain(*wanted)):
            wanted[axis] = axes
    return tuple(wanted)


def _after_xla(route: Route) -> Route:
    """Drops a route's first moves, as far as XLA makes the same on its own.

    It makes those once for all that need the array so, such as a forward and a backward pass. Left
    any other move, it often gathers the whole array instead.
    """
    moves = [*route.moves] if route.is_even else []
    match moves:
        case [Permute(grid, before, after)] if grid.tiles(before) == grid.tiles(after):
            moves = []
        case [Keep(), *rest]:
            moves = rest
    return Route(route.end, tuple(itertools.dropwhile(lambda x: isinstance(x, Gather), moves)))
