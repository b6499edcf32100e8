"""The formats of A and B other than the result's dtype: mixed, narrow, or quantized."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

import jaxgemm

Operand = Any  # An array or a `jaxgemm.Quantized`, or the same of `jax.ShapeDtypeStruct`s.

_E4M3, _E5M2, _E2M1 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"


@dataclass(frozen=True)
class Format:
    dtype: str
    # The extents that share a scale: along M or N, then along K. None spans the axis, and any other
    # must divide it. Without a block, the operand is a plain array.
    block: tuple[int | None, int | None] | None = None
    scale_dtype: str = "float32"

    @property
    def has_scales_along_k(self) -> bool:
        return self.block is not None and self.block[1] is not None

    def encode(self, x: jax.Array, k_first: bool) -> Operand:
        if self.block is not None:
            rounded = jaxgemm.quantize(x, self.dtype, block=self.block[:: -1 if k_first else 1])
            # Without the barrier, XLA would skip the scales' cast for whatever widens them again.
            return jax.lax.optimization_barrier(_with_scales_in(self.scale_dtype, rounded))
        if jnp.dtype(self.dtype).itemsize == 1:  # Spread over the dtype's range, as in a model.
            return jaxgemm.quantize(x, self.dtype).values
        return x.astype(self.dtype)


def _with_scales_in(dtype: str, x: jaxgemm.Quantized) -> jaxgemm.Quantized:
    """Rounds the scales. Those of e4m3 need a second scale, which brings them into its range."""
    if dtype != _E4M3:
        return replace(x, scale=x.scale.astype(dtype))
    scale = jaxgemm.quantize(x.scale, dtype)
    return replace(x, scale=scale.values, tensor_scale=scale.scale)


# The formats of A and of B.
STORAGE = {
    "f32 x bf16": (Format("float32"), Format("bfloat16")),
    "e4m3": (Format(_E4M3), Format(_E4M3)),
    "e5m2": (Format(_E5M2), Format(_E5M2)),
    "e4m3 x e5m2": (Format(_E4M3, (None, None)), Format(_E5M2, (None, None))),
    "e4m3 blocks": (Format(_E4M3, (1, 128)), Format(_E4M3, (128, 128))),
    "int8": (Format("int8"), Format("int8")),
    "int8 blocks": (Format("int8", (1, 128)), Format("int8", (128, 128))),
    "int8 weights": (Format("bfloat16"), Format("int8", (1, None))),
    "int4 weights": (Format("bfloat16"), Format("int4", (1, 128))),
    "uint4 weights": (
        Format("bfloat16"),
        Format("uint4", (1, 128), "float16"),
    ),  # With zero points.
    "e4m3 weights": (Format("bfloat16"), Format(_E4M3, (128, 128))),
    "MXFP4 weights": (Format("bfloat16"), Format(_E2M1, (1, 32), "float8_e8m0fnu")),
    "NVFP4 weights": (Format("bfloat16"), Format(_E2M1, (1, 16), _E4M3)),
}


def decode(x: Operand, dtype: Any) -> jax.Array:
    """Computes the values that an operand stands for in plain JAX, for baselines and references."""
    if not isinstance(x, jaxgemm.Quantized):
        return x.astype(dtype)

    def spread(entries: jax.Array) -> jax.Array:
        for axis, count in enumerate(entries.shape):
            if count > 1:
                entries = jnp.repeat(entries, x.values.shape[axis] // count, axis)
        return entries

    scale, values = x.scale, x.values.astype(dtype)
    if x.tensor_scale is not None:
        scale = scale.astype(jnp.promote_types(dtype, jnp.float32)) * x.tensor_scale
    if x.zero_point is not None:
        values -= spread(x.zero_point.astype(dtype))
    return values * spread(scale.astype(dtype))
