"""The dtypes that kernels know."""

import functools

import numpy as np

# The dtypes that a fusion may read and write, and their names in CUDA (math/number.cuh).
ELEMENT_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "float",
    "float8_e4m3fn": "f8e4m3",
    "float8_e5m2": "f8e5m2",
    "bool": "bool",
    "int8": "signed char",
    "uint8": "uint8_t",
    "int16": "short",
    "uint16": "uint16_t",
    "int32": "int",
    "uint32": "uint32_t",
}
FLOAT8 = ("float8_e4m3fn", "float8_e5m2")
WEIGHTS = ("int8", "int4")  # What kernels expand in registers, to meet a 16-bit operand.


@functools.cache  # NumPy spells out a dtype's name anew each time.
def bits_of(dtype: np.dtype) -> int:
    """On a GPU, XLA packs int4 two to a byte, with the first in the low bits."""
    return 4 if dtype.name == "int4" else 8 * dtype.itemsize
