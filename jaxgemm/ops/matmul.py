"""`jaxgemm.matmul`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from jaxgemm.ops.fused import Dtypes, with_epilogue
from jaxgemm.ops.product import INLINE, Keywords, Operand, describe
from jaxgemm.primitive.core import bind

_NO_ARGS = ()


def matmul(
    a: Operand,
    b: Operand,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | Dtypes | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = _NO_ARGS,
    config: object | None = None,
) -> Any:
    """`jnp.matmul`, on jaxgemm's kernels, with any elementwise function fused into it.

    Shapes, broadcasting, promotion and errors are those of `jnp.matmul`. On an NVIDIA GPU, there
    are kernels for bfloat16, float16, float32, float8, int8 and int4, and for small matrices of
    float64. Everything else goes to XLA; `explain` tells which and why.

    Args:
      a: An array or a `Quantized` of shape `(..., M, K)` or `(K,)`.
      b: An array or a `Quantized` of shape `(..., K, N)` or `(K,)`.
      transpose_a: Whether `a` is given as `(..., K, M)`. Costs no copy; a vector ignores it.
      transpose_b: Whether `b` is given as `(..., N, K)`, likewise.
      precision: As in `jnp.matmul`. For float32, "default" and "high" allow TF32, and "highest"
        is as exact as float32 arithmetic. A `DotAlgorithmPreset` does what its name says.
      preferred_element_type: The result's dtype. By default, that of the promoted operands; against
        a `Quantized`, that of the other operand, or bfloat16 if both are. With an epilogue, it may
        be a tuple with a dtype, or None, for each result.
      out_sharding: The product's sharding, under explicit mesh axes.
      epilogue: An elementwise JAX function, called as `epilogue(acc, *epilogue_args)` on the
        unrounded product: float32, or int32 for integers. It may return a tuple. A result that has
        the dtype of `acc` is cast to the result's dtype, and any other is kept.
      epilogue_args: Arrays, scalars or pytrees of them. Like the arrays that the epilogue closes
        over, they broadcast by NumPy's rules and receive gradients.
      config: A config from `explain`, to use instead of the default choice. It does not apply to
        derivatives.

    Returns:
      The product, of shape `(..., M, N)`, less the axis that a vector lacks. With an epilogue, what
      that returns.
    """
    # Each line on the way adds to the cost of an eager call, and so does each static argument.
    if epilogue is None and (epilogue_args is _NO_ARGS or not jax.tree.leaves(epilogue_args)):
        if precision is preferred_element_type is out_sharding is config is None and (
            transpose_a is transpose_b is False
        ):
            return _matmul(a, b)
        return _matmul(
            a, b, transpose_a, transpose_b, precision, preferred_element_type, out_sharding, config
        )

    # No jit here: it would know the epilogue by its identity, and freeze what it closes over.
    keywords = Keywords(
        transpose_a, transpose_b, precision, preferred_element_type, out_sharding, config
    )
    return with_epilogue(describe, a, b, keywords, epilogue, epilogue_args)


@functools.partial(jax.jit, static_argnums=range(2, 8), inline=INLINE)
def _matmul(a: Operand, b: Operand, *keywords: Any) -> jax.Array:
    contraction, lhs, rhs, params, _ = describe(a, b, Keywords(*keywords))
    return bind(contraction, lhs, rhs, **params)
