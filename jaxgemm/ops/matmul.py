"""`jaxgemm.matmul`."""

import functools
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm import settings
from jaxgemm.kernels.config import Config
from jaxgemm.primitive.contraction import Contraction
from jaxgemm.primitive.core import bind

# Labels of the matrix axes. Batch axes count down from -1, as they line up from the right.
_M, _N, _K = range(3)

# Inlined while tracing, or lowering could not see the transpose in `matmul(x, w.T)`.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
_STATIC = (
    "transpose_a",
    "transpose_b",
    "precision",
    "preferred_element_type",
    "out_sharding",
    "config",
)


# Any Python in front of the jit would add a tenth to the cost of an eager call.
@functools.partial(jax.jit, static_argnames=_STATIC, inline=_INLINE)
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    config: object | None = None,
) -> jax.Array:
    """`jnp.matmul`, on jaxgemm's kernels.

    Shapes, broadcasting, promotion and errors are those of `jnp.matmul`. On an NVIDIA GPU, two
    bfloat16 or two float16 operands run on the tensor cores and are summed in float32. Everything
    else goes to XLA; `explain` tells which and why.

    Args:
      a: An array of shape `(..., M, K)` or `(K,)`.
      b: An array of shape `(..., K, N)` or `(K,)`.
      transpose_a: Whether `a` is given as `(..., K, M)`. Costs no copy; a vector ignores it.
      transpose_b: Whether `b` is given as `(..., N, K)`, likewise.
      precision: As in `jnp.matmul`.
      preferred_element_type: The result's dtype. By default, that of the promoted operands.
      out_sharding: The result's sharding, under explicit mesh axes.
      config: A config from `explain`, to use instead of the default choice. It does not apply to
        derivatives.

    Returns:
      The product, of shape `(..., M, N)`, less the axis that a vector lacks.
    """
    if config is not None and not isinstance(config, Config):
        raise TypeError(
            f"config must be the `.config` of a record from jaxgemm.explain, not {config!r}"
        )
    a, b = _as_array(a), _as_array(b)
    lhs = _labels(a, (_K, _M) if transpose_a else (_M, _K))
    rhs = _labels(b, (_N, _K) if transpose_b else (_K, _N))
    if lhs and rhs and a.shape[lhs.index(_K)] != b.shape[rhs.index(_K)]:
        raise TypeError(
            f"matmul cannot contract shapes {a.shape} and {b.shape} with {transpose_a=} and "
            f"{transpose_b=}: K is {a.shape[lhs.index(_K)]} in a but {b.shape[rhs.index(_K)]} in "
            "b. Check the operands' order and the transpose flags."
        )

    # jnp.matmul itself checks the rest, and settles the result's type and the precision.
    def plain(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.matmul(
            a.mT if transpose_a and a.ndim > 1 else a,
            b.mT if transpose_b and b.ndim > 1 else b,
            precision=precision,
            preferred_element_type=preferred_element_type,
            out_sharding=out_sharding,
        )

    traced = jax.make_jaxpr(plain)(jax.typeof(a), jax.typeof(b))
    result: Any = traced.out_avals[0]

    out = tuple(sorted({*lhs, *rhs} - {_K}))
    sizes = dict(zip(out, result.shape, strict=True))
    a, lhs = _drop_broadcast_axes(a, lhs, sizes)
    b, rhs = _drop_broadcast_axes(b, rhs, sizes)
    (product,) = bind(
        Contraction(lhs, rhs, out),
        a,
        b,
        precision=_precision_of(traced.jaxpr),
        out_dtypes=(result.dtype,),
        weak_type=result.weak_type,
        out_sharding=None if out_sharding is None else result.sharding,
        config=config,
        options=settings.current(),
    )
    return product


def _as_array(x: Any) -> jax.Array:
    """Unlike `jnp.asarray`, refuses sequences and whatever else can merely be iterated."""
    if convert := getattr(x, "__jax_array__", None):
        x = convert()
    with suppress(TypeError):
        if isinstance(jax.typeof(x), jax.core.ShapedArray):
            return jnp.asarray(x)
    raise TypeError(
        f"matmul requires numeric arrays, not this {type(x).__name__}. Convert it to one first."
    )


def _labels(x: jax.Array, matrix: tuple[int, int]) -> tuple[int, ...]:
    return (_K,) * x.ndim if x.ndim < 2 else (*range(2 - x.ndim, 0), *matrix)


def _drop_broadcast_axes(
    x: jax.Array, labels: tuple[int, ...], sizes: dict[int, int]
) -> tuple[jax.Array, tuple[int, ...]]:
    """An operand that lacks an axis is shared along it."""
    axes = [
        axis for axis, label in enumerate(labels) if label < 0 and x.shape[axis] != sizes[label]
    ]
    return lax.squeeze(x, axes), tuple(label for i, label in enumerate(labels) if i not in axes)


def _precision_of(jaxpr: Any) -> Any:
    """The precision of the one `dot_general` in a jaxpr, or in the one `jit` that it calls."""
    eqn = next(eqn for eqn in jaxpr.eqns if "precision" in eqn.params or "jaxpr" in eqn.params)
    return _precision_of(eqn.params["jaxpr"]) if "jaxpr" in eqn.params else eqn.params["precision"]
