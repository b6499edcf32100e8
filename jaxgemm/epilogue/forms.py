"""The forms in which an array is quantized, by an epilogue or by a pass of its own."""

from typing import NamedTuple

QUANTIZE = "jaxgemm_quantize"  # This is the primitive's name.
BLOCK = 128  # Kernels compute a scale for so many neighbours.


class Form(NamedTuple):
    """One quantized copy of an array.

    Attributes:
      block: The extent of a scale along each of the array's axes, where None spans the axis.
      transposed: Whether the values and the scales are stored with their last two axes swapped.
    """

    block: tuple[int | None, ...]
    transposed: bool = False
