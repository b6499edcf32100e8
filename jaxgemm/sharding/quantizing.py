"""An epilogue's quantized copies on several devices. Each quantizes its tile, of whole blocks."""

from collections.abc import Iterator

import jax

from jaxgemm.epilogue.forms import AxisQuantization, Form
from jaxgemm.epilogue.reduction import Shape
from jaxgemm.primitive import quantizing
from jaxgemm.problem import QUANTIZED_BLOCK
from jaxgemm.sharding.grid import Grid, Tiling
from jaxgemm.sharding.whole import Whole


def can_divide(quantization: AxisQuantization, product: Shape) -> bool:
    """Says whether each block lies along a single axis of the product."""
    return all(
        len(x.run) == 1 or product[x.run[-1]] % QUANTIZED_BLOCK == 0 for x in quantization.copies
    )


def in_whole_blocks(whole: Whole, grid: Grid, tiling: Tiling) -> Tiling:
    """Returns the product's tiling without the mesh axes that would cut a block."""
    blocked = {x.blocked for x in whole.results}
    return tuple(
        () if axis in blocked and size % (QUANTIZED_BLOCK * grid.count(names)) else names
        for axis, (size, names) in enumerate(zip(whole.shape, tiling, strict=True))
    )


def copies(whole: Whole, how: AxisQuantization, tile: jax.Array) -> Iterator[jax.Array]:
    """Yields the values and the scales of each copy of a tile, as `Whole.results` has them.

    They are written as `epilogue/quantizing.py` recognises them, so a kernel can compute them.
    """
    for copy in how.copies:
        order = whole.order_of(copy)
        x, last = tile.transpose(order), order.index(copy.run[-1])
        first = last + 1 - len(copy.run)
        merged = jax.lax.collapse(x, first, last + 1)
        form = Form(tuple(QUANTIZED_BLOCK if axis == first else 1 for axis in range(merged.ndim)))
        for part in quantizing.bind(merged, how.narrow, [form], whole.spec.options):
            yield part.reshape(*x.shape[:last], -1, *x.shape[last + 1 :])
