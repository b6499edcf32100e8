"""The forms in which an array is quantized, by an epilogue or by a pass of its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxgemm.problem import QUANTIZED_BLOCK, ceil_div

QUANTIZE = "jaxgemm_quantize"  # This is the primitive's name.


class Form(NamedTuple):
    """One quantized copy of an array.

    Attributes:
      block: The extent of a scale along each of the array's axes, where None spans the axis.
      transposed: Whether the values and the scales are stored with their last two axes swapped.
    """

    block: tuple[int | None, ...]
    transposed: bool = False


class Copy(NamedTuple):
    """A form that has a scale for each `QUANTIZED_BLOCK` neighbours, in terms of a product's axes.

    Its values and its scales each have an axis for every one of `order`, but a single one for all
    of `run`. Both leave out the product's axes of size 1.

    Attributes:
      run: The blocks lie along these axes, flattened. They are neighbours in `order`.
      order: The axes as the epilogue wants them, slowest first.
    """

    run: tuple[int, ...]
    order: tuple[int, ...]

    def axes(self, order: Sequence[int] | None = None) -> list[int]:
        """Returns the arrays' axes, of which the last of `run` stands for all. Given the `order` in
        which a product is stored, it returns those of the arrays that a kernel writes."""
        if order is None:
            return [x for x in self.order if x not in self.run[:-1]]
        return [*(x for x in order if x in self.order and x not in self.run), self.run[-1]]

    def length(self, product: Sequence[int]) -> int:
        return math.prod(product[x] for x in self.run)

    def shapes(
        self, product: Sequence[int], order: Sequence[int] | None = None
    ) -> list[tuple[int, ...]]:
        """Returns the shapes of the values and of the scales, with those `axes`."""
        axes, length = self.axes(order), self.length(product)
        lengths = length, ceil_div(length, QUANTIZED_BLOCK)
        return [tuple(n if x in self.run else product[x] for x in axes) for n in lengths]


class AxisQuantization(NamedTuple):
    """The copies that a kernel makes of an array that has the product's shape."""

    narrow: np.dtype
    copies: tuple[Copy, ...]
