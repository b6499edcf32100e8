"""Turns a ragged dot with batch axes, as `vmap` makes it, into a loop of those that kernels take.

XLA would multiply every row by every group's weights. A loop pays for each of its steps instead.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.settings import Options
from jaxgemm.target import Target
from jaxgemm.transform.accelerate import dots, routing
from jaxgemm.transform.accelerate.graph import Graph

_STEP_US = 20  # A step's counter, slices and table of groups take at most this long.


def rewrite(graph: Graph, card: Target, options: Options) -> None:
    if graph.is_spread:  # XLA may shard the batch, which a loop would have it gather.
        return
    batches = [_Batch(step) for step in graph.steps if _is_a_batch(step)]
    changes: dict[Array, Array] = {}
    for batch in batches:
        (example,) = graph.trace(batch.first, batch.step.inputs, batch.step)
        assert example.step
        dot = dots.describe(example.step)
        if isinstance(dot, str) or routing.refusal(dot, card, options):
            continue
        if options.family or options.batch_invariant or _wasted_us(dot, card) > _STEP_US:
            (looped,) = graph.trace(batch.each, batch.step.inputs, batch.step)
            changes[batch.step.outputs[0]] = looped
    if batches:
        graph.replace(changes)


def _is_a_batch(step: Step) -> bool:
    """Says whether a step is a ragged dot with batch axes, each of whose examples has groups."""
    if step.name != "ragged_dot_general" or equations.is_annotated(step.equation):
        return False
    numbers, avals = step.params["ragged_dot_dimension_numbers"], [x.aval for x in step.inputs]
    _, (batch, _) = numbers.dot_dimension_numbers
    are_fixed = not any(jax.export.is_symbolic_dim(n) or n == 0 for x in avals for n in x.shape)
    is_placed = step.params["out_sharding"] or any(any(x.sharding.spec.partitions) for x in avals)
    has_groups = numbers.lhs_ragged_dimensions[0] not in batch
    return bool(batch) and has_groups and are_fixed and not is_placed


def _wasted_us(dot: dots.Dot, card: Target) -> float:
    """Returns how long XLA multiplies zeros, at the tensor cores' peak."""
    assert dot.sizes
    flops = 2 * dot.size(*dot.extents) * (1 - 1 / dot.sizes.size)
    return flops / card.flops_per_us


@dataclass(frozen=True)
class _Batch:
    step: Step

    def first(self, *operands: jax.Array) -> list[jax.Array]:
        return [self._example([x[0] for x in self._stacked(*operands)])]

    def each(self, *operands: jax.Array) -> list[jax.Array]:
        stack = lax.map(self._example, self._stacked(*operands))
        # A sum over the ragged axis has its groups before its batch.
        has_groups_first = not self._numbers.rhs_group_dimensions
        stack = stack.swapaxes(0, 1) if has_groups_first else stack
        return [stack.reshape(self.step.outputs[0].aval.shape)]

    @property
    def _numbers(self) -> lax.RaggedDotDimensionNumbers:
        return self.step.params["ragged_dot_dimension_numbers"]

    def _stacked(self, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        """Gives each operand one batch axis, its first."""
        _, batches = self._numbers.dot_dimension_numbers
        shape = [lhs.shape[i] for i in batches[0]]
        sizes = jnp.broadcast_to(sizes, (*shape, sizes.size)) if sizes.ndim == 1 else sizes
        pairs = zip((lhs, rhs), batches, strict=True)
        moved = [*(jnp.moveaxis(x, axes, range(len(shape))) for x, axes in pairs), sizes]
        return [x.reshape(math.prod(shape), *x.shape[len(shape) :]) for x in moved]

    def _example(self, operands: Sequence[jax.Array]) -> jax.Array:
        summed, (left, right) = self._numbers.dot_dimension_numbers
        numbers = lax.RaggedDotDimensionNumbers(
            ((_without(summed[0], left), _without(summed[1], right)), ((), ())),
            _without(self._numbers.lhs_ragged_dimensions, left),
            _without(self._numbers.rhs_group_dimensions, right),
        )
        (out,) = equations.bind(self.step.equation, operands, ragged_dot_dimension_numbers=numbers)
        return out


def _without(axes: Iterable[int], removed: Sequence[int]) -> tuple[int, ...]:
    """Returns where some axes are once others are gone."""
    return tuple(axis - sum(x < axis for x in removed) for axis in axes)
