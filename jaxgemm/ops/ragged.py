"""`jaxgemm.ragged_dot`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgemm.jax_internals.tracers import INLINE
from jaxgemm.ops.fused import Dtypes, with_epilogue
from jaxgemm.ops.operands import as_array, as_operand, keeping_source
from jaxgemm.ops.product import Keywords, Operand, Product, check_reduction_order, plain_types
from jaxgemm.ops.quantized import Quantized
from jaxgemm.primitive import groups
from jaxgemm.primitive.spec import GROUP, GROUP_SIZES, RAGGED, Contraction, Operands

_N, _K = range(2)
_LARGEST_SIZE = np.iinfo(np.int32).max


def ragged_dot(
    lhs: Operand,
    rhs: Operand,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | Dtypes | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    *,
    reduction_order: Any = None,
    transpose_b: bool = False,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    config: object | None = None,
) -> Any:
    """`lax.ragged_dot`, on jaxgemm's kernels: each group of consecutive rows meets its own matrix.

    The sizes are read on the device, so changing them compiles nothing. Rows past the last group
    are zeros, to which an epilogue still applies. No value reaches another group, not even a NaN.
    Result types are those of `lax.ragged_dot`. Arguments that are not listed here are as in
    `matmul`.

    Args:
      lhs: An array or a `Quantized` of shape `(M, K)`.
      rhs: An array or a `Quantized` of shape `(G, K, N)`.
      group_sizes: Integers of shape `(G,)`. A negative size counts as 0, and the groups end where
        the rows do.
      group_offset: An integer of shape `()` or `(1,)`, if `rhs` has only the matrices of the groups
        from this one on. `group_sizes` then covers all groups, and the others' rows are zeros.
      reduction_order: If set, the call is left to `lax.ragged_dot`, which takes it from JAX 0.12.
      transpose_b: Whether `rhs` is given as `(G, N, K)`. Costs no copy.

    Returns:
      The product, of shape `(M, N)`. With an epilogue, what that returns.
    """
    keywords = Keywords(False, transpose_b, precision, preferred_element_type, out_sharding, config)
    keywords = keywords.for_jit(like_lax=True)
    is_plain = epilogue is None and not jax.tree.leaves(epilogue_args)
    if reduction_order is not None:
        is_quantized = isinstance(lhs, Quantized) or isinstance(rhs, Quantized)
        if not is_plain or is_quantized or group_offset is not None:
            raise NotImplementedError(
                "a reduction_order rules out an epilogue, a Quantized and a group_offset"
            )
        check_reduction_order()
        return _with_lax(lhs, rhs, group_sizes, keywords, reduction_order=reduction_order)

    grouping = _without_wrapping(group_sizes), _without_wrapping(group_offset)
    if is_plain:
        return _ragged_dot(keeping_source(lhs), keeping_source(rhs), grouping, keywords)
    describe = functools.partial(_describe, grouping=grouping)
    return with_epilogue(describe, lhs, rhs, keywords, epilogue, epilogue_args)


@functools.partial(jax.jit, static_argnames="keywords", inline=INLINE)
def _ragged_dot(lhs: Any, rhs: Any, grouping: Any, keywords: Keywords) -> jax.Array:
    return _describe(lhs, rhs, keywords, grouping).compute()


def _describe(lhs: Any, rhs: Any, keywords: Keywords, grouping: Any) -> Product:
    """`grouping` has the sizes, and the offset or None."""
    keywords.check()
    lhs, rhs = as_operand(lhs, "ragged_dot"), as_operand(rhs, "ragged_dot")
    sizes = as_array(grouping[0], "ragged_dot")
    offset = None if grouping[1] is None else as_array(grouping[1], "ragged_dot")
    _check_types(lhs.shape, rhs.shape, sizes, offset, keywords.transpose_b)
    own = [_as_int32(sizes)]
    if offset is not None:
        edges = groups.edges_of(Operands({GROUP_SIZES: own[0]}), lhs.shape[0])
        own = groups.taken(edges, _as_int32(offset).reshape(()), rhs.shape[0]).flat
    # lax.ragged_dot itself checks the rest, and settles the result's type and the precision.
    traced = _jitted_with_lax.trace(*plain_types(lhs, rhs, keywords), jax.typeof(own[0]), keywords)
    matrix = (_N, _K) if keywords.transpose_b else (_K, _N)
    contraction = Contraction((RAGGED, _K), (GROUP, *matrix), (RAGGED, _N))
    return Product.like(traced.jaxpr, keywords, contraction, (lhs, rhs), *own)


def _check_types(
    lhs: tuple[int, ...],
    rhs: tuple[int, ...],
    sizes: jax.Array,
    offset: jax.Array | None,
    transpose_b: bool,
) -> None:
    matrix = "N, K" if transpose_b else "K, N"
    wanted = f"ragged_dot takes lhs (M, K), rhs (G, {matrix}) and group_sizes (G,)"
    given = f"{wanted}, but they are {lhs}, {rhs} and {sizes.shape}"
    if (len(lhs), len(rhs), sizes.ndim) != (2, 3, 1):
        raise TypeError(f"{given}. For a batch, use vmap.")
    if lhs[1] != rhs[2 if transpose_b else 1]:
        raise TypeError(f"{given}: K differs. Check the operands' order and `transpose_b`.")
    if offset is None and sizes.shape[0] != rhs[0]:
        raise TypeError(
            f"{given}: G differs. Give one size for each matrix of rhs, or a group_offset."
        )
    if offset is not None:
        if isinstance(rhs[0], int) and isinstance(sizes.shape[0], int) and sizes.shape[0] < rhs[0]:
            raise TypeError(f"{given}: with a group_offset, give the sizes of all groups.")
        if offset.shape not in ((), (1,)) or not jnp.issubdtype(offset.dtype, jnp.integer):
            raise TypeError(f"group_offset must be one integer, not {jax.typeof(offset)}")
    if any(isinstance(x, int) and x > _LARGEST_SIZE for x in (lhs[0], rhs[0])):  # Or symbolic.
        raise ValueError(f"{given}: M and G must be below 2^31. Split the call.")
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"ragged_dot takes group_sizes of an integer dtype, not {sizes.dtype}")


def _without_wrapping(x: Any) -> Any:
    """JAX would let NumPy's 64-bit integers wrap as they enter a jitted function."""
    is_wide = isinstance(x, np.ndarray | np.generic) and x.dtype in (np.int64, np.uint64)
    return _as_int32(x) if is_wide else x


def _as_int32(x: Any) -> Any:
    limits = jnp.iinfo(x.dtype)
    if limits.max > _LARGEST_SIZE:
        x = x.clip(max(limits.min, -_LARGEST_SIZE), _LARGEST_SIZE)
    return x if x.dtype == np.int32 else x.astype(np.int32)


def _with_lax(lhs: Any, rhs: Any, sizes: Any, keywords: Keywords, **others: Any) -> jax.Array:
    return lax.ragged_dot(
        lhs,
        jnp.swapaxes(rhs, 1, 2) if keywords.transpose_b else rhs,
        sizes,
        keywords.precision,
        keywords.preferred_element_type,
        out_sharding=keywords.out_sharding,
        **others,
    )


_jitted_with_lax = jax.jit(_with_lax, static_argnames="keywords")
