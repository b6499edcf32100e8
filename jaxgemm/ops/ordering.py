"""Products with a quantized factor whose rows or columns are stored in another order."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from jaxgemm.epilogue import views
from jaxgemm.ops.operands import Factor, Scaled, default_dtype
from jaxgemm.primitive import groups
from jaxgemm.primitive.quantization import gathered
from jaxgemm.primitive.spec import GROUP, RAGGED, Contraction, Operands, Side


def without_orders(
    contraction: Contraction, given: Sequence[Factor], grouping: Operands[jax.Array]
) -> list[Factor]:
    """Returns factors that have the same product, and no order.

    Along a summed axis, the other factor is gathered into the same order, so the values stay where
    they are. Otherwise the factor is dequantized.
    """
    factors = [*given]
    for side in Side:
        own, other = factors[side], factors[side.other]
        if not isinstance(own, Scaled) or own.order is None:
            continue
        order, labels = own.order, own.stored(contraction.arrays[side])
        label, others = labels[own.ordered_axis], contraction.arrays[side.other]
        if grouping and labels[0] == GROUP and order.shape[0] > 1:
            rows = other.shape[others.index(RAGGED)]
            order, labels = groups.by_row(order, grouping, rows), (RAGGED, *labels[1:])
        varying = [x for x, size in zip(labels, order.shape, strict=True) if size != 1]
        if label in contraction.out or isinstance(other, Scaled) or not {*varying} <= {*others}:
            factors[side] = own.astype(default_dtype(*given))
        else:
            indices = views.align(order, [*map(others.index, varying)], len(others))
            factors[side.other] = gathered(other, indices, others.index(label))
            factors[side] = replace(own, order=None)
    return factors
