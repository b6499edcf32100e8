"""What quantizing means, in plain JAX. Kernels compute the same steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm.dtypes import BF16, F16, F32, INT8, holds, is_float
from jaxgemm.primitive.quantization import spread
from jaxgemm.problem import ceil_div

Block = tuple[int | None, ...]  # It has a size for each axis, and None spans one.


def limit_of(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).max if is_float(dtype) else jnp.iinfo(dtype).max)


def scales_for(maxima: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns the scales that map these magnitudes, in float32, to a signed dtype's largest."""
    return _usable(maxima * np.float32(1 / limit_of(dtype)), is_zero=maxima == 0)


def narrowed(quotients: jax.Array, dtype: np.dtype) -> jax.Array:
    limit = limit_of(dtype)
    return jnp.clip(_nearest(quotients, dtype), -limit, limit).astype(dtype)


def signed(
    x: jax.Array, dtype: np.dtype, block: Block, maxima: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the values and the scales. Only a scale is divided by, once for its whole block.

    `maxima` are the blocks' largest magnitudes, if those reach beyond x.
    """
    x = _widened(x)
    scale = scales_for(_largest(x, block) if maxima is None else maxima, dtype)
    return narrowed(x * _at_each_element(1 / scale, block, x), dtype), scale


@functools.partial(jax.jit, static_argnums=(1, 2))
def unsigned(x: jax.Array, dtype: np.dtype, block: Block) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the values, the scales and the zero points."""
    x, limit = _widened(x), limit_of(dtype)
    above, below = _largest(jnp.maximum(x, 0), block), _largest(jnp.maximum(-x, 0), block)
    scale = _usable(above / limit + below / limit, is_zero=above + below == 0)
    zero_point = jnp.round(below / scale)
    steps = jnp.round(x / _at_each_element(scale, block, x))
    values = jnp.clip(steps + _at_each_element(zero_point, block, x), 0, limit)
    return values.astype(dtype), scale, zero_point.astype(INT8 if holds(INT8, dtype) else dtype)


def magnitude_bits(x: jax.Array) -> jax.Array:
    """These are ordered as the magnitudes, with NaN last. XLA's maximum of floats may drop NaN."""
    return lax.bitcast_convert_type(jnp.abs(x.astype(F32)), np.uint32)


def _widened(x: jax.Array) -> jax.Array:
    """Returns x's own values in float32. XLA would skip their last rounding, if it fused that."""
    if x.dtype not in (BF16, F16):
        return x.astype(F32)
    return lax.reduce_precision(x.astype(F32), jnp.finfo(F32).nexp, jnp.finfo(x.dtype).nmant)


def _largest(x: jax.Array, block: Block) -> jax.Array:
    magnitudes = magnitude_bits(x)
    for axis, size in enumerate(block):
        magnitudes = largest_of_each(magnitudes, axis, size)
    return lax.bitcast_convert_type(magnitudes, F32)


def _at_each_element(entries: jax.Array, block: Block, x: jax.Array) -> jax.Array:
    return spread(entries, tuple(size or 1 for size in block), x.shape)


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


def largest_of_each(magnitudes: jax.Array, axis: int, size: int | None) -> jax.Array:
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
