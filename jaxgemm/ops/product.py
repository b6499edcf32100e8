"""What every operation starts with: the checks and the rules of `jnp.matmul`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgemm import settings
from jaxgemm.kernels.config import Config
from jaxgemm.ops.arrays import as_array
from jaxgemm.ops.quantized import Quantized, as_scaled
from jaxgemm.primitive.arithmetic import BF16
from jaxgemm.primitive.contraction import Contraction
from jaxgemm.primitive.scaled import Scaled, any_scaled, values_of

Operand = ArrayLike | Quantized

# Labels of the matrix axes. Batch axes count down from -1, as they line up from the right.
_M, _N, _K = range(3)

# For a jit around an operation, or lowering could not see the transpose in `matmul(x, w.T)`.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


class Keywords(NamedTuple):
    """The static arguments that all operations share."""

    transpose_a: bool = False
    transpose_b: bool = False
    precision: lax.PrecisionLike = None
    preferred_element_type: Any = None
    out_sharding: jax.NamedSharding | jax.P | None = None
    config: object | None = None


class Product(NamedTuple):
    """What the primitive is bound to."""

    contraction: Contraction
    lhs: Any  # An array, or a `Scaled`.
    rhs: Any
    params: dict[str, Any]
    sizes: Any = None  # Of the groups, if it is ragged.

    @property
    def shape(self) -> tuple[int, ...]:
        labels = self.contraction.lhs + self.contraction.rhs
        sizes = dict(zip(labels, self.lhs.shape + self.rhs.shape, strict=True))
        return tuple(sizes[label] for label in self.contraction.out)


def describe(a: Any, b: Any, keywords: Keywords) -> Product:
    check_keywords(keywords)
    a, b = as_operand(a, "matmul"), as_operand(b, "matmul")
    # jnp.matmul itself checks the rest, and settles the result's type and the precision.
    traced = _with_jnp.trace(*plain_types(a, b, keywords), keywords).jaxpr
    result: Any = traced.out_avals[0]

    lhs, rhs = _labels(a, b, keywords.transpose_a, keywords.transpose_b)
    out = tuple(sorted({*lhs, *rhs} - {_K}))
    sizes = dict(zip(out, result.shape, strict=True))
    a, lhs = _drop_broadcast_axes(a, lhs, sizes)
    b, rhs = _drop_broadcast_axes(b, rhs, sizes)
    return Product(Contraction(lhs, rhs, out), a, b, params_like(traced, keywords))


def hashable_precision(precision: Any) -> lax.PrecisionLike:
    """The functions of `lax`, unlike those of `jnp`, take a pair of precisions as a list too."""
    return tuple(precision) if isinstance(precision, list) else precision


def check_keywords(keywords: Keywords) -> None:
    config = keywords.config
    if config is not None and not isinstance(config, Config):
        raise TypeError(
            f"config must be the `.config` of a record from jaxgemm.explain, not {config!r}"
        )
    if isinstance(keywords.preferred_element_type, tuple | list):
        raise TypeError(
            "preferred_element_type must be one dtype. It can be a tuple only for an epilogue's "
            "results."
        )


def plain_types(a: Any, b: Any, keywords: Keywords) -> list[Any]:
    """What stands in for the operands when JAX's own function is traced."""
    types = [jax.typeof(values_of(x)) for x in (a, b)]
    if not any_scaled(a, b):
        return types
    _check_inexact(keywords.preferred_element_type)
    return [x.update(dtype=default_dtype(a, b), weak_type=False) for x in types]


def params_like(traced: Any, keywords: Keywords) -> dict[str, Any]:
    """The primitive's parameters, from the jaxpr of JAX's own function."""
    result = traced.out_avals[0]
    return {
        "precision": _precision_of(traced.jaxpr),
        "dtype": result.dtype,
        "weak_type": result.weak_type,
        "out_sharding": None if keywords.out_sharding is None else result.sharding,
        "config": keywords.config,
        "options": settings.current(),
    }


def as_operand(x: Any, user: str) -> Any:
    """An array, or a `Scaled`."""
    return as_scaled(x) if isinstance(x, Quantized) else as_array(x, user)


def default_dtype(a: Any, b: Any) -> np.dtype:
    """Of a product with a quantized operand: the other's, if that can hold fractions."""
    plain = (x.dtype for x in (a, b) if not isinstance(x, Scaled))
    return next((x for x in plain if jnp.issubdtype(x, jnp.inexact)), BF16)


def _check_inexact(dtype: Any) -> None:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"the product of a Quantized operand is a float, not {np.dtype(dtype)}. Multiply its "
            "`.values` for exact integers, or round in an epilogue."
        )


@functools.partial(jax.jit, static_argnames="keywords")
def _with_jnp(a: jax.Array, b: jax.Array, keywords: Keywords) -> jax.Array:
    transpose_a, transpose_b, precision, preferred_element_type, out_sharding, _ = keywords
    lhs, rhs = _labels(a, b, transpose_a, transpose_b)
    if lhs and rhs and a.shape[lhs.index(_K)] != b.shape[rhs.index(_K)]:
        raise TypeError(
            f"matmul cannot contract shapes {a.shape} and {b.shape} with {transpose_a=} and "
            f"{transpose_b=}: K is {a.shape[lhs.index(_K)]} in a but {b.shape[rhs.index(_K)]} in "
            "b. Check the operands' order and the transpose flags."
        )
    return jnp.matmul(
        a.mT if transpose_a and a.ndim > 1 else a,
        b.mT if transpose_b and b.ndim > 1 else b,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )


def _labels(
    a: jax.Array, b: jax.Array, transpose_a: bool, transpose_b: bool
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    def of(x: jax.Array, matrix: tuple[int, int]) -> tuple[int, ...]:
        return (_K,) * x.ndim if x.ndim < 2 else (*range(2 - x.ndim, 0), *matrix)

    lhs = of(a, (_K, _M) if transpose_a else (_M, _K))
    rhs = of(b, (_N, _K) if transpose_b else (_K, _N))
    return lhs, rhs


def _drop_broadcast_axes(
    x: Any, labels: tuple[int, ...], sizes: dict[int, int]
) -> tuple[Any, tuple[int, ...]]:
    """An operand that lacks an axis is shared along it."""
    axes = [
        axis for axis, label in enumerate(labels) if label < 0 and x.shape[axis] != sizes[label]
    ]
    return x.squeeze(axes) if axes else x, tuple(
        label for i, label in enumerate(labels) if i not in axes
    )


def _precision_of(jaxpr: Any) -> Any:
    """The precision of the one `dot_general` in a jaxpr, or in the one `jit` that it calls."""
    eqn = next(eqn for eqn in jaxpr.eqns if "precision" in eqn.params or "jaxpr" in eqn.params)
    return _precision_of(eqn.params["jaxpr"]) if "jaxpr" in eqn.params else eqn.params["precision"]
