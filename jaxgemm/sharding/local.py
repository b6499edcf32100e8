"""Makes one device's tiles into operands: without padding, and with their own scales and groups.

XLA pads an axis that its devices do not divide, with arbitrary values. They are cleared along K.
Elsewhere they only reach the product's own padding, which reducing.py keeps out of reductions.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm.primitive import groups
from jaxgemm.primitive.spec import GROUP, RAGGED, Operands, Side, Slot
from jaxgemm.problem import Role
from jaxgemm.sharding.partition import Partition

Index = jax.Array | int


def own_operands(partition: Partition, stored: Sequence[jax.Array]) -> Operands[jax.Array]:
    """Returns a device's operands."""
    tiles = zip(stored, partition.whole.orders.flat, strict=True)
    arrays = partition.whole.spec.name(x.transpose(np.argsort(order)) for x, order in tiles)
    return _with_own_groups(partition, Operands(_own(partition, *x) for x in arrays.items()))


def _own(partition: Partition, given: Slot, x: jax.Array) -> tuple[Slot, jax.Array]:
    """Cuts a factor or its scale to this device's share, without padding along summed axes."""
    whole, slot = partition.whole, given
    for axis, label in enumerate(slot.labels if slot.side is not None else ()):
        if not (axes := partition.axes[label]):
            continue
        extent, size = whole.extents[label], partition.shard_sizes[label]
        is_padded = label not in whole.spec.product and extent % partition.grid.count(axes) > 0
        # A cleared value stands for zero only if its zero point is cleared too. One side will do.
        is_by_element = is_padded and (slot.role, slot.side) == (Role.ZERO_POINT, Side.LEFT)
        is_by_element = is_by_element and len(whole.types.having(Role.ZERO_POINT)) > 1
        is_cut = not whole.follows(given, axis, size) and x.shape[axis] > 1
        if slot.block and (is_cut or is_by_element):
            # The new blocks straddle neither a shard nor an old block.
            step = 1 if is_by_element else math.gcd(slot.block[axis], size)
            starts = _start(partition, label) + np.arange(0, size, step, dtype=np.int32)
            slot, x = _reblocked(slot, x, axis, starts, step)
        if is_padded:
            index = lax.broadcasted_iota(np.int32, x.shape, axis)
            starts = index * slot.block[axis] if slot.block else index
            # Not every dtype of a scale has a zero.
            filler = jnp.full_like(x, slot.role == Role.SCALE)
            x = lax.select(starts < extent - _start(partition, label), x, filler)
    return slot, x


def _with_own_groups(partition: Partition, operands: Operands[jax.Array]) -> Operands[jax.Array]:
    """Gives the operands this device's groups, within its rows."""
    if not (partition.axes.get(RAGGED) or partition.axes.get(GROUP)):
        return operands
    edges = groups.edges_of(operands, partition.whole.extents[RAGGED])
    edges = (edges - _start(partition, RAGGED)).clip(0, partition.shard_sizes[RAGGED])
    own = groups.taken(edges, _start(partition, GROUP), partition.shard_sizes[GROUP])
    return operands.updated(own)


def _start(partition: Partition, label: int) -> Index:
    axes = partition.axes[label]
    return lax.axis_index(axes) * partition.shard_sizes[label] if axes else 0


def _reblocked(
    slot: Slot, x: jax.Array, axis: int, starts: jax.Array | np.ndarray, size: int
) -> tuple[Slot, jax.Array]:
    """Gives an array that has an entry for each block new blocks, which start at these elements."""
    assert slot.block
    block = (*slot.block[:axis], size, *slot.block[axis + 1 :])
    return replace(slot, block=block), jnp.take(x, starts // slot.block[axis], axis, mode="clip")
