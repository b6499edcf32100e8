"""The primitive: `dot_general`, then a transpose that costs nothing.

It has two operands and gives a list of results. Its parameters:

    dimension_numbers, precision   as for `dot_general`
    permutation                    of the product's axes, as for `transpose`
    out_dtypes, weak_type          of the results
    out_sharding                   of the results, or None
    config                         the user's choice of kernel, or None
    options                        the `Options` of the call
"""

import functools
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from jaxgemm.primitive.contraction import Contraction
from jaxgemm.primitive.reference import check_fallback, reference

matmul_p = Primitive("jaxgemm_matmul")
matmul_p.multiple_results = True


def bind(contraction: Contraction, *operands: Any, **params: Any) -> list[Any]:
    """Binds the primitive. `contraction` replaces `dimension_numbers` and `permutation`."""
    params |= contraction.params()
    if params["out_sharding"] is not None and params["out_sharding"].spec.unreduced:
        # From 0.12, JAX rewrites such results before lowering, and only for its own primitives.
        if params["options"].target or jax.default_backend() == "gpu":
            check_fallback(params["options"], "its result is unreduced")
        return reference(*operands, **params)

    # Inside shard_map, the casts are what gives an unvarying operand's gradient its psum.
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*varying)
    widened = [
        lax.pcast(x, tuple(union - axes), to="varying") if axes != union else x
        for x, axes in zip(operands, varying, strict=True)
    ]
    return matmul_p.bind(*widened, **params)


def contraction_of(lhs_ndim: int, rhs_ndim: int, params: dict[str, Any]) -> Contraction:
    return Contraction.of(lhs_ndim, rhs_ndim, params["dimension_numbers"], params["permutation"])


@matmul_p.def_abstract_eval
def _abstract_eval(*avals: Any, **params: Any) -> list[Any]:
    results: Any = jax.make_jaxpr(functools.partial(reference, **params))(*avals).out_avals
    return [aval.update(weak_type=params["weak_type"]) for aval in results]


@matmul_p.def_impl
def _run_eagerly(*operands: Any, **params: Any) -> list[Any]:
    with jax.disable_jit(False):
        return _jitted(**params)(*operands)


@functools.lru_cache(maxsize=1024)
def _jitted(**params: Any) -> Any:
    return jax.jit(functools.partial(matmul_p.bind, **params))
