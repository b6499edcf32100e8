"""From a user's epilogue, with its pytrees and its casts, to the primitive's flat one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxgemm.dtypes import BF16, INT8, holds
from jaxgemm.jax_internals.tracers import is_transforming
from jaxgemm.ops.operands import Encoded, Scaled, as_array, as_operand
from jaxgemm.ops.product import Keywords, Product
from jaxgemm.ops.quantized.returned import Returned
from jaxgemm.primitive.core import bind_fused
from jaxgemm.primitive.spec import Side
from jaxgemm.problem import Role

Dtypes = tuple[DTypeLike | None, ...]


def with_epilogue(
    describe: Callable[..., Product], a: Any, b: Any, keywords: Keywords, epilogue: Any, args: Any
) -> Any:
    """Computes `describe(a, b, keywords)`, with a user's `epilogue` and `epilogue_args`."""
    if not callable(epilogue):
        raise TypeError(
            f"epilogue must be a function of the product and the epilogue_args, not {epilogue!r}"
        )
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"epilogue_args must be a tuple, not this {type(args).__name__}. For one "
            "argument, write `epilogue_args=(x,)`."
        )
    dtypes = keywords.preferred_element_type
    if not isinstance(dtypes, tuple):
        return fuse([describe(a, b, keywords)], epilogue, args)
    dtype = None
    if dtypes and all(x is not None for x in dtypes):
        # No result needs the operands' promoted dtype, which float8 and int4 may not have.
        dtype = accumulator_dtype(as_operand(a, "a product"), as_operand(b, "a product"))
    product = describe(a, b, keywords._replace(preferred_element_type=dtype))
    return fuse([product], epilogue, args, dtypes)


def fuse(
    products: Sequence[Product],
    epilogue: Callable[..., Any],
    args: Any,
    dtypes: Dtypes | None = None,
    in_place: bool = False,
    stacked: bool = False,
) -> Any:
    """Computes `epilogue(*accumulators, *args)`, of products that differ only on the right.

    `dtypes` has a dtype or None for each result. Without a dtype, a result that has the
    accumulator's is cast to the products' own, and any other result is kept. A `Quantized` is one
    result, and keeps its dtypes.
    """
    spec = products[0].spec
    accumulator = accumulator_of(products[0])
    leaves, args_tree = jax.tree.flatten(args)
    arrays = [as_array(x, "epilogue_args") for x in leaves]
    results_tree: Any = None
    may_be_differentiated = is_transforming()

    def packed(x: Any, dtype: DTypeLike | None) -> Any:
        if isinstance(x, Encoded):
            return Returned.of(x, dtype, may_be_differentiated)
        return _cast(as_array(x, "an epilogue's result"), dtype, accumulator, spec.dtype)

    def flat(*inputs: jax.Array) -> list[jax.Array]:
        nonlocal results_tree
        count = len(products)
        returned = epilogue(*inputs[:count], *jax.tree.unflatten(args_tree, inputs[count:]))
        results, tree = jax.tree.flatten(returned, lambda x: isinstance(x, Encoded))
        results = [*map(packed, results, _one_each(dtypes, results))]
        results, results_tree = jax.tree.flatten(jax.tree.unflatten(tree, results))
        return results

    right = {
        replace(x.operands.slot(Role.FACTOR, Side.RIGHT), number=number): x.operands.rhs
        for number, x in enumerate(products)
    }
    operands = products[0].operands.updated(right).with_inputs(arrays)
    unrounded = replace(spec, dtype=accumulator, weak_type=False)
    results = bind_fused(unrounded, operands, flat, in_place=in_place, stacked=stacked)
    return Returned.unpacked(jax.tree.unflatten(results_tree, results))


def accumulator_of(product: Product) -> np.dtype:
    """Returns the dtype in which an epilogue receives a product."""
    scaled = {slot.side for slot in product.operands.having(Role.SCALE)}
    return accumulator_dtype(*(BF16 if x in scaled else product.operands.factor(x) for x in Side))


def accumulator_dtype(*terms: Any) -> np.dtype:
    """Returns the dtype of an unrounded sum of products of these operands, arrays or scalars."""
    promoted = jnp.result_type(*map(_promotable, terms))
    if promoted.itemsize >= 4:
        return promoted
    return np.dtype(np.float32 if jnp.issubdtype(promoted, jnp.floating) else np.int32)


def _promotable(x: Any) -> Any:
    """JAX promotes neither float8 nor int4, so bfloat16 and int8 stand in for them."""
    if isinstance(x, Scaled):
        return BF16
    dtype = jnp.result_type(x)
    if dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating):
        return BF16
    return INT8 if dtype != np.bool_ and dtype.itemsize == 1 and holds(INT8, dtype) else x


def _one_each(dtypes: Dtypes | None, results: Sequence[Any]) -> Dtypes:
    if not results:
        raise TypeError("the epilogue returned no array. Does it lack a `return`?")
    if dtypes is not None and len(dtypes) != len(results):
        raise ValueError(
            f"preferred_element_type has {len(dtypes)} dtypes, but the epilogue returns "
            f"{len(results)} arrays. Give one dtype for each, or a single one for all."
        )
    return dtypes or (None,) * len(results)


def _cast(x: jax.Array, dtype: DTypeLike | None, accumulator: np.dtype, default: np.dtype) -> Any:
    if dtype is None:
        # In 64-bit mode, `where(acc > 0, 1.0, 0.0)` is a weak float64.
        is_weak = jax.typeof(x).weak_type and x.dtype.kind == accumulator.kind
        dtype = default if is_weak or x.dtype == accumulator else x.dtype
    return lax.convert_element_type(x, dtype)
