"""How a product is divided among devices: which mesh axes split each of its labels."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxgemm.primitive.contraction import GROUP, Contraction, Labels

Axes = tuple[Any, ...]  # Names of mesh axes, slowest first.
Placement = Mapping[int, Axes]  # For each label of an array, the mesh axes that split it.


@dataclass(frozen=True)
class Split:
    """By default there is none, and one device has the whole product."""

    mesh_shape: Mapping[Any, int] = field(default_factory=dict)
    factors: Placement = field(default_factory=dict)  # While the devices multiply.
    summed: Axes = ()  # Along these, devices have terms of one sum.
    scattered: int | None = None  # The label along which they then share out that sum, if any.

    def of_factor(self, label: int | None) -> Axes:
        return () if label is None else self.factors.get(label, ())

    def of_result(self, label: int | None) -> Axes:
        is_scattered = label is not None and label == self.scattered
        return self.of_factor(label) + (self.summed if is_scattered else ())

    def count(self, axes: Axes) -> int:
        return math.prod(self.mesh_shape[axis] for axis in axes)


def spec(axes: Sequence[Axes]) -> jax.P:
    return jax.P(*(x or None for x in axes))


def choose(
    contraction: Contraction,
    extents: Mapping[int, int],
    mesh_shape: Mapping[Any, int],
    placements: Sequence[Placement],
) -> Split:
    """The cheapest split, given where lhs and rhs are and where the result should be."""
    options = {
        label: dict.fromkeys([*(x[label] for x in placements if label in x), ()])
        for label in extents
    }
    choices = (
        dict(zip(options, choice, strict=True))
        for choice in itertools.product(*options.values())
        if len({*itertools.chain(*choice)}) == sum(map(len, choice))  # No axis serves twice.
    )
    candidates = [_with_sum(contraction, extents, mesh_shape, x, placements[2]) for x in choices]
    return min(candidates, key=lambda split: _cost(split, contraction, extents, placements))


def _with_sum(
    contraction: Contraction,
    extents: Mapping[int, int],
    mesh_shape: Mapping[Any, int],
    factors: Placement,
    wanted: Placement,
) -> Split:
    summed = tuple(x for label in factors if label not in contraction.out for x in factors[label])
    for label in contraction.out if summed else ():
        own = factors[label]
        further = wanted[label][len(own) : len(own) + len(summed)]
        is_even = extents[label] % math.prod(mesh_shape[axis] for axis in own + further) == 0
        if _only_slices(own, wanted[label]) and {*further} == {*summed} and is_even:
            return Split(mesh_shape, factors, further, label)
    return Split(mesh_shape, factors, summed)


def _cost(
    split: Split,
    contraction: Contraction,
    extents: Mapping[int, int],
    placements: Sequence[Placement],
) -> tuple[float, ...]:
    """Collectives, then the elements that they move, then a device's work."""

    def elements(placement: Placement, labels: Labels) -> float:
        return math.prod(extents[label] / split.count(placement[label]) for label in labels)

    result = {label: split.of_result(label) for label in contraction.out}
    moves = (placements[0], split.factors), (placements[1], split.factors), (result, placements[2])
    steps = [
        elements(after, labels)
        for (before, after), labels in zip(moves, contraction.arrays, strict=True)
        for _ in range(_steps(split, [(before[x], after[x]) for x in labels]))
    ]
    sums = [elements(split.factors, contraction.out)] if split.summed else []
    # Experts are sharded because they are too large to gather, whatever that would save.
    moved = sum(steps) if split.of_factor(GROUP) else sum(steps + sums)
    return len(steps + sums), moved, elements(split.factors, (*extents,))


def _steps(split: Split, changes: Sequence[tuple[Axes, Axes]]) -> int:
    """How many collectives XLA is likely to need, given each axis of an array before and after."""
    moving = [(before, after) for before, after in changes if not _only_slices(before, after)]
    if all(split.count(after) % split.count(before) == 0 for before, after in moving):
        return min(len(moving), 1)  # Devices trade shards, or parts of them.

    def of_axis(before: Axes, after: Axes) -> int:
        """Its last mesh axes can be gathered, or handed together to another axis of the array."""
        lost = before[len(after) :]
        takers = [(old, new) for old, new in changes if {*lost} & {*new}]
        is_direct = all(new == old + lost for old, new in takers)
        return 1 if _only_slices(after, before) and is_direct else 2

    return sum(itertools.starmap(of_axis, moving))


def _only_slices(before: Axes, after: Axes) -> bool:
    """Whether each device already has what it needs."""
    return after[: len(before)] == before
