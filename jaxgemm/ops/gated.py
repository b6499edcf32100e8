"""`jaxgemm.gated_matmul`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm.ops.fused import fuse
from jaxgemm.ops.product import INLINE, Keywords, as_array, describe


def gated_matmul(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    config: object | None = None,
) -> jax.Array:
    """`activation(x @ w_gate) * (x @ w_up)`, as in SwiGLU and GeGLU, in one kernel.

    Neither product is rounded, or written to memory unless a derivative needs it. Arguments that
    are not listed here are those of `matmul`.

    Args:
      x: An array of shape `(..., M, K)` or `(K,)`.
      w_gate: An array of shape `(..., K, N)` or `(K,)`.
      w_up: Another of that shape.
      activation: An elementwise JAX function. It is traced and fused as an epilogue is.
      transpose_b: Whether both weights are given as `(..., N, K)`.
    """
    if not callable(activation):
        raise TypeError(f"activation must be a function, such as jax.nn.gelu, not {activation!r}")
    keywords = Keywords(
        transpose_a, transpose_b, precision, preferred_element_type, out_sharding, config
    )
    # A jit makes an eager call cheap, but would freeze what a user's own activation closes over.
    is_stateless = getattr(jax.nn, getattr(activation, "__name__", ""), None) is activation
    return (_jitted if is_stateless else _gated)(x, w_gate, w_up, activation, keywords)


def _gated(x: Any, w_gate: Any, w_up: Any, activation: Any, keywords: Keywords) -> jax.Array:
    x, w_gate, w_up = (as_array(array, "gated_matmul") for array in (x, w_gate, w_up))
    if w_gate.shape != w_up.shape:
        raise ValueError(
            f"gated_matmul needs weights of one shape, but w_gate has {w_gate.shape} and w_up has "
            f"{w_up.shape}"
        )
    if w_gate.dtype != w_up.dtype:
        dtype = jnp.result_type(w_gate, w_up)
        w_gate, w_up = w_gate.astype(dtype), w_up.astype(dtype)
    products = [describe(x, w, keywords) for w in (w_gate, w_up)]

    def gating(gate: jax.Array, up: jax.Array) -> jax.Array:
        return as_array(activation(gate), "an activation's result") * up

    return fuse(products, gating, ())


_jitted = jax.jit(_gated, static_argnames=("activation", "keywords"), inline=INLINE)
