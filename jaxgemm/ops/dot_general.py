"""`jaxgemm.dot_general`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxgemm import settings
from jaxgemm.ops.fused import with_epilogue
from jaxgemm.ops.product import (
    INLINE,
    Keywords,
    Operand,
    Product,
    as_operand,
    check_keywords,
    hashable_precision,
    params_like,
    plain_types,
)
from jaxgemm.primitive.contraction import Contraction, DimensionNumbers, Labels
from jaxgemm.primitive.core import bind
from jaxgemm.primitive.reference import check_fallback
from jaxgemm.primitive.scaled import any_scaled


def dot_general(
    lhs: Operand,
    rhs: Operand,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    reduction_order: Any = None,
) -> jax.Array:
    """`lax.dot_general`, on jaxgemm's kernels. Flax's layers take it as `dot_general=`.

    Shapes, dtypes and errors are those of `lax.dot_general`. An operand is copied only if strides
    cannot describe it as a stack of matrices.

    Args:
      lhs: An array or a `Quantized`.
      rhs: Likewise.
      dimension_numbers: `((lhs_summed, rhs_summed), (lhs_batch, rhs_batch))`.
      precision: As in `matmul`.
      preferred_element_type: The result's dtype. Against a `Quantized`, the default is that of the
        other operand, or bfloat16 if both are.
      out_sharding: The result's sharding, under explicit mesh axes.
      reduction_order: As in JAX 0.12 and later. If it is set, XLA computes the product.

    Returns:
      An array with the batch axes, then the other axes of `lhs`, then those of `rhs`.
    """
    precision = hashable_precision(precision)
    keywords = Keywords(False, False, precision, preferred_element_type, out_sharding)
    if reduction_order is not None:
        return _in_order(lhs, rhs, dimension_numbers, keywords, reduction_order)
    return contract(lhs, rhs, dimension_numbers, keywords)


def contract(
    lhs: Operand,
    rhs: Operand,
    dimension_numbers: lax.DotDimensionNumbers,
    keywords: Keywords,
    *,
    permutation: Sequence[int] | None = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
) -> Any:
    """`epilogue(transpose(dot_general(...), permutation), *epilogue_args)`, as one operation.

    The epilogue is that of `matmul`. `keywords.out_sharding` is for the axes of `dot_general`.
    """
    numbers, order = _hashable(dimension_numbers), tuple(permutation) if permutation else None
    if epilogue is not None:
        product = functools.partial(describe, dimension_numbers=numbers, permutation=order)
        return with_epilogue(product, lhs, rhs, keywords, epilogue, epilogue_args)
    return _dot_general(lhs, rhs, keywords, numbers, order)


def describe(
    lhs: Any,
    rhs: Any,
    keywords: Keywords,
    dimension_numbers: DimensionNumbers,
    permutation: Labels | None,
) -> Product:
    check_keywords(keywords)
    lhs, rhs = as_operand(lhs, "dot_general"), as_operand(rhs, "dot_general")
    # lax.dot_general itself checks the rest, and settles the result's type and the precision.
    types = plain_types(lhs, rhs, keywords)
    traced = _with_lax.trace(*types, keywords, dimension_numbers, permutation).jaxpr
    result: Any = traced.out_avals[0]
    permutation = permutation or tuple(range(result.ndim))
    contraction = Contraction.of(lhs.ndim, rhs.ndim, dimension_numbers, permutation)
    return Product(contraction, lhs, rhs, params_like(traced, keywords))


def check_reduction_order() -> None:
    """Raises if the options forbid leaving a product to XLA, as one with a given order is."""
    options = settings.current()
    if options.target or jax.default_backend() == "gpu":
        check_fallback(options, "reduction_order is set")


@functools.partial(jax.jit, static_argnums=(2, 3, 4), inline=INLINE)
def _dot_general(*args: Any) -> jax.Array:
    product = describe(*args)
    return bind(product.contraction, product.lhs, product.rhs, **product.params)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _with_lax(
    lhs: jax.Array,
    rhs: jax.Array,
    keywords: Keywords,
    dimension_numbers: DimensionNumbers,
    permutation: Labels | None,
) -> jax.Array:
    product = lax.dot_general(lhs, rhs, dimension_numbers, **_for_lax(keywords))
    return product if permutation is None else lax.transpose(product, permutation)


def _in_order(lhs: Any, rhs: Any, dimension_numbers: Any, keywords: Keywords, order: Any) -> Any:
    check_reduction_order()
    lhs, rhs = as_operand(lhs, "dot_general"), as_operand(rhs, "dot_general")
    if any_scaled(lhs, rhs):
        dtype = plain_types(lhs, rhs, keywords)[0].dtype
        lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    ordered = _for_lax(keywords) | {"reduction_order": order}
    return lax.dot_general(lhs, rhs, dimension_numbers, **ordered)


def _for_lax(keywords: Keywords) -> dict[str, Any]:
    names = "precision", "preferred_element_type", "out_sharding"
    return {name: getattr(keywords, name) for name in names}


def _hashable(dimension_numbers: Any) -> DimensionNumbers:
    """JAX takes any sequences, and a single axis in the place of one."""

    def axes(given: Any) -> Labels:
        return tuple(map(operator.index, given if np.iterable(given) else [given]))

    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    return (axes(lhs_summed), axes(rhs_summed)), (axes(lhs_batch), axes(rhs_batch))
