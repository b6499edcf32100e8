"""Gives a custom call's arrays the shapes that XLA's own dot would have.

XLA merges a dot's axes into one of each kind before it assigns layouts. A call that kept all axes
would pass its layouts on to its neighbours in another order, and XLA would then transpose and fuse
the rest of the program otherwise than around its own dot. A kernel sees the same bytes either way.
"""

import itertools
import math
from typing import NamedTuple

import jax

from jaxgemm.dtypes import C64
from jaxgemm.lowering.decision import UseKernel
from jaxgemm.lowering.layout import Order
from jaxgemm.lowering.modes import kind_of
from jaxgemm.primitive.spec import Aval, Slot
from jaxgemm.problem import Role


class Flat(NamedTuple):
    aval: Aval
    order: Order


def flattened(aval: Aval, slot: Slot, use: UseKernel) -> Flat:
    """Returns an array's type in the call. If it is row-major, neighbours of one kind merge.

    A complex array stays so. The kernel takes its parts for one more axis, which is the fastest.
    """
    if slot.role == Role.QUANTIZED:
        return Flat(aval.update(shape=(math.prod(aval.shape[:-1]), aval.shape[-1])), (0, 1))
    buffer, arrays = use.buffers[slot], use.candidate.spec.contraction.arrays
    labels, order = slot.labels, buffer.order
    if aval.dtype == C64:
        assert order[-1] == aval.ndim
        labels, order = labels[:-1], order[:-1]
    else:
        aval = aval.update(dtype=buffer.dtype)
    if [*order] != [*range(len(labels))]:
        return Flat(aval, order)
    axes = zip(labels, aval.shape, strict=True)
    runs = itertools.groupby(axes, lambda axis: kind_of(axis[0], arrays))
    shape = tuple(math.prod(size for _, size in run) for _, run in runs)
    flat = aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()))
    return Flat(flat, range(len(shape)))
