"""`jaxgemm.quantize`."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm.dtypes import F32, INT8, WEIGHTS, holds, is_float
from jaxgemm.ops.operands import as_array
from jaxgemm.ops.quantized.checks import BlockShape, as_block, by_axis
from jaxgemm.ops.quantized.operand import Quantized
from jaxgemm.primitive.quantization import spread
from jaxgemm.primitive.straight_through import guarded
from jaxgemm.problem import ceil_div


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
    values, scale, zero_point = _quantize(x, dtype, by_axis(block, x.shape))
    rounded = Quantized(values, scale, block=None if broadcasts else block, zero_point=zero_point)
    if not (isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)):
        return rounded  # Nothing differentiates x, and the result must not keep it in memory.
    result = jax.tree.map(lambda part: guarded(part, x), rounded)
    vars(result).update(_with_source=replace(rounded._checked(), source=x))
    return result


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(
    x: jax.Array, dtype: np.dtype, block: BlockShape
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Returns the values, the scales and any zero points."""

    def largest(x: jax.Array) -> jax.Array:
        for axis, size in enumerate(block):
            x = _largest_of_each(x, axis, size)
        return x

    def at_each_element(entries: jax.Array) -> jax.Array:
        return spread(entries, tuple(size or 1 for size in block), x.shape)

    x = lax.stop_gradient(x).astype(F32)
    limit = float(jnp.finfo(dtype).max if is_float(dtype) else jnp.iinfo(dtype).max)
    if not jnp.issubdtype(dtype, jnp.unsignedinteger):
        reach = largest(jnp.abs(x))
        scale = _usable(reach / limit, is_zero=reach == 0)
        values = jnp.clip(_nearest(x / at_each_element(scale), dtype), -limit, limit)
        return values.astype(dtype), scale, None
    above, below = largest(jnp.maximum(x, 0)), largest(jnp.maximum(-x, 0))
    scale = _usable(above / limit + below / limit, is_zero=above + below == 0)
    zero_point = jnp.round(below / scale)
    values = jnp.clip(jnp.round(x / at_each_element(scale)) + at_each_element(zero_point), 0, limit)
    return values.astype(dtype), scale, zero_point.astype(INT8 if holds(INT8, dtype) else dtype)


def _nearest(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds to the dtype's grid. A cast would not do: on a GPU, XLA drops one to a float if a
    wider cast follows."""
    if not is_float(dtype):
        return jnp.round(x)
    info = jnp.finfo(dtype)
    step = float(info.smallest_subnormal)
    normal = lax.reduce_precision(x, jnp.finfo(F32).nexp, info.nmant)
    return jnp.where(jnp.abs(x) < float(info.tiny), jnp.round(x / step) * step, normal)


def _usable(scale: jax.Array, is_zero: jax.Array) -> jax.Array:
    """XLA would flush a subnormal scale to zero."""
    return jnp.where(is_zero, 1, jnp.maximum(scale, jnp.finfo(F32).tiny))


def _largest_of_each(magnitudes: jax.Array, axis: int, size: int | None) -> jax.Array:
    """Returns the maximum of each block of this size along the axis. None is the whole axis."""
    if size is None:
        return magnitudes.max(axis, keepdims=True, initial=0)
    if size == 1:
        return magnitudes
    shape = magnitudes.shape
    blocks = ceil_div(shape[axis], size)
    if missing := blocks * size - shape[axis]:
        magnitudes = jnp.pad(magnitudes, [(0, missing * (i == axis)) for i in range(len(shape))])
    return magnitudes.reshape(*shape[:axis], blocks, size, *shape[axis + 1 :]).max(axis + 1)
