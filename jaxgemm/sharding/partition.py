"""How a product is divided among devices: which mesh axes partition each of its labels."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxgemm.dtypes import bits_of
from jaxgemm.primitive.spec import GROUP, Labels
from jaxgemm.sharding import quantizing, routes
from jaxgemm.sharding.grid import Axes, Grid, Tiling, extends
from jaxgemm.sharding.routes import Route
from jaxgemm.sharding.whole import SomeLabels, Whole

Placement = Mapping[int, Axes]  # For each label of an array, the mesh axes that divide it.


@dataclass(frozen=True)
class Partition:
    whole: Whole
    grid: Grid
    axes: Placement  # How the labels are divided while the devices multiply.
    wanted: Tiling  # How the results should lie.
    summed: Axes  # Along these, devices have terms of one sum.
    scattered: int | None = None  # The label along which they then share out that sum, if any.

    def tiling(self, labels: SomeLabels) -> Tiling:
        """Returns how a factor with these labels lies while the devices multiply."""
        return tuple(() if label is None else self.axes[label] for label in labels)

    @cached_property
    def shard_sizes(self) -> dict[int, int]:
        """The extent of each label on one device, including XLA's padding."""
        extents = self.whole.extents
        return {x: -(-extents[x] // self.grid.count(axes)) for x, axes in self.axes.items()}

    @property
    def produced(self) -> Tiling:
        """The products' tiling, after any sum."""
        out = self.whole.spec.product
        return tuple(self.axes[x] + (self.summed if x == self.scattered else ()) for x in out)

    @property
    def outward(self) -> Route:
        return routes.between(self.grid, self.whole.shape, self.produced, self.wanted)

    @property
    def cuts_blocks(self) -> bool:
        """Whether a device would have a part of a block to quantize. The results stay where they
        are produced if their route is uneven."""
        if not self.whole.quantizations or self.outward.is_even:
            return False
        return quantizing.in_whole_blocks(self.whole, self.grid, self.produced) != self.produced

    @cached_property
    def is_fused(self) -> bool:
        """Whether the results come from the kernel. If not, the products are first sent on."""
        whole, outward = self.whole, self.outward
        if self.summed:
            return False
        if whole.function is None or not outward.moves or not outward.is_even:
            return True
        if whole.reductions or whole.quantizations:
            return False
        # The inputs are likely to lie as the results should. Neither they nor the results may cost
        # more to move than the products would.
        keeps_inputs = not whole.types.inputs or all(map(extends, self.produced, self.wanted))
        products = whole.products * whole.sent_dtype.itemsize
        return keeps_inputs and len(whole.dtypes) == 1 and whole.dtypes[0].itemsize <= products


def choose(whole: Whole, grid: Grid, lhs: Tiling, rhs: Tiling, wanted: Tiling) -> Partition:
    """Returns the cheapest partition, given how lhs and rhs lie and how the results should."""
    stored, wanted = whole.labels({}), quantizing.in_whole_blocks(whole, grid, wanted)
    labels: list[Any] = [stored.lhs, stored.rhs, whole.spec.product]
    placements = [dict(zip(*x, strict=True)) for x in zip(labels, (lhs, rhs, wanted), strict=True)]
    candidates = (
        partition
        for placement in _divisions(whole, placements)
        if not (whole.spec.options.batch_invariant and _adds_a_sum(whole, placement, placements))
        for partition in _with_sums(whole, grid, placement, wanted)
        if not partition.cuts_blocks
    )
    return min(candidates, key=lambda partition: _cost(partition, placements[0], placements[1]))


def _divisions(whole: Whole, placements: Sequence[Placement]) -> Iterator[Placement]:
    """Each label is divided as one of its arrays has it, or by the first of those mesh axes."""
    given = [axes for placement in placements for axes in placement.values() if axes]
    firsts, lasts = {axes[0] for axes in given}, {axes[-1] for axes in given}

    def starts(axes: Axes) -> list[Axes]:
        """Mesh axes that appear only together stay together."""
        cuts = (n for n in range(len(axes), 0, -1) if axes[n - 1] in lasts or axes[n] in firsts)
        return [axes[:n] for n in cuts]

    options = {
        label: dict.fromkeys([*(y for x in placements for y in starts(x.get(label, ()))), ()])
        for label in whole.extents
    }
    for choice in itertools.product(*options.values()):
        if len({*itertools.chain(*choice)}) == sum(map(len, choice)):  # No axis serves twice.
            yield dict(zip(options, choice, strict=True))


def _adds_a_sum(whole: Whole, placement: Placement, placements: Sequence[Placement]) -> bool:
    """Says whether devices would share a sum in a way that no operand's sharding asks for."""
    shared = [label for label in placement if label not in whole.spec.product and placement[label]]
    return any(x[label] != placement[label] for label in shared for x in placements if label in x)


def _with_sums(
    whole: Whole, grid: Grid, placement: Placement, wanted: Tiling
) -> Iterator[Partition]:
    """Every device gets all of a sum, or they share it out along an axis of the result."""
    out = whole.spec.product
    summed = tuple(axis for label in placement if label not in out for axis in placement[label])
    yield (partition := Partition(whole, grid, placement, wanted, summed))
    for label, axes in zip(out, wanted, strict=True) if summed else ():
        in_order = tuple(x for x in dict.fromkeys(axes + summed) if x in summed)
        if whole.extents[label] % grid.count(placement[label] + summed) == 0:
            yield replace(partition, summed=in_order, scattered=label)


class _Cost(NamedTuple):
    collectives: int
    bits: float  # What a device receives.
    work: int  # A device's multiplications.


def _cost(partition: Partition, lhs: Placement, rhs: Placement) -> _Cost:
    whole, types, grid = partition.whole, partition.whole.types, partition.grid
    contraction, products = whole.spec.contraction, whole.products

    def inward(placement: Placement, labels: Labels) -> Route:
        given = tuple(placement[label] for label in labels)
        return routes.between(grid, whole.shape_of(labels), given, partition.tiling(labels))

    sent = whole.dtypes if partition.is_fused else [whole.sent_dtype] * products
    moves = [
        (inward(lhs, contraction.lhs), _bits(types.lhs.shape, types.lhs.dtype)),
        *[(inward(rhs, contraction.rhs), _bits(types.rhs.shape, types.rhs.dtype))] * products,
        *((partition.outward, _bits(whole.shape, dtype)) for dtype in sent),
    ]
    collectives = sum(route.collectives for route, _ in moves)
    bits = sum(route.received * size for route, size in moves)
    if partition.summed:
        collectives += products
        # Experts are sharded because they are too large to gather, whatever that would save.
        bits += 0 if partition.axes.get(GROUP) else products * _bits_of_sum(partition)
    return _Cost(collectives, bits, math.prod(partition.shard_sizes.values()))


def _bits_of_sum(partition: Partition) -> float:
    """An all-reduce is a reduce-scatter and then an all-gather."""
    whole = partition.whole
    terms = _bits([partition.shard_sizes[x] for x in whole.spec.product], whole.sent_dtype)
    passes = 2 if partition.scattered is None else 1
    return passes * (1 - 1 / partition.grid.count(partition.summed)) * terms


def _bits(shape: Sequence[int], dtype: np.dtype) -> int:
    return math.prod(shape) * bits_of(dtype)
