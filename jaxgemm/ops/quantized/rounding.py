"""`jaxgemm.quantize`."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm.dtypes import WEIGHTS
from jaxgemm.epilogue.forms import Form
from jaxgemm.ops.operands import as_array
from jaxgemm.ops.quantized.checks import as_block, by_axis
from jaxgemm.ops.quantized.operand import Quantized
from jaxgemm.primitive import quantizing, rounding
from jaxgemm.primitive.straight_through import guarded


def quantize(
    x: ArrayLike, dtype: DTypeLike, *, block: Sequence[int | None] | None = None
) -> Quantized:
    """Rounds `x` to a narrow dtype, with a float32 scale for each block.

    A scale maps its block's largest magnitude to the dtype's largest value. That of a block of
    zeros is 1. The scales have the rank of `x`, and each matrix of a stack has its own, so that
    stacked weights pass through `vmap` and `scan`. With an unsigned dtype, each block also has a
    zero point, and its range, widened to hold 0, is mapped to the dtype's.

    The derivative is straight-through: `x` receives the gradient of the dequantized array, if the
    result itself goes to a product or to `dequantize`. Its leaves cannot hold that gradient, so
    `grad` raises if the result has passed into or out of a transformed function on the way.

    Args:
      x: A real array of shape `(..., rows, columns)`, or a vector.
      dtype: int8, int4, uint8, uint4, float8_e4m3fn, float8_e5m2 or float4_e2m1fn.
      block: The shape of a block over the last two axes, where None spans an axis: `(None, 1)`
        gives a scale for each column. By default, a whole matrix is one block.
    """
    x, dtype = as_array(x, "quantize"), np.dtype(dtype)
    if dtype.name not in WEIGHTS:
        raise TypeError(f"quantize rounds to {', '.join(WEIGHTS)}, not to {dtype}")
    if jnp.iscomplexobj(x):
        raise TypeError(f"quantize takes a real array, not one of {x.dtype}")
    if x.ndim == 0:
        raise ValueError("quantize takes a vector, a matrix or a stack of them, not a scalar")
    block = as_block(block) or (None, None)
    broadcasts = all(size in (1, None) for size in block)
    if not broadcasts and x.ndim > 1:
        block = tuple(size or max(n, 1) for size, n in zip(block, x.shape[-2:], strict=True))
    fixed, extents, zero_point = lax.stop_gradient(x), by_axis(block, x.shape), None
    if jnp.issubdtype(dtype, jnp.unsignedinteger):
        values, scale, zero_point = rounding.unsigned(fixed, dtype, extents)
    else:
        values, scale = quantizing.bind(fixed, dtype, [Form(extents)])
    rounded = Quantized(values, scale, block=None if broadcasts else block, zero_point=zero_point)
    return with_source(rounded, x)


def with_source(rounded: Quantized, x: jax.Array) -> Quantized:
    """Returns the same operand, with a derivative that goes straight through to `x`."""
    if not (isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)):
        return rounded  # Nothing differentiates x, and the result must not keep it in memory.
    result = jax.tree.map(lambda part: guarded(part, x), rounded)
    vars(result).update(_with_source=replace(rounded._checked(), source=x))
    return result
