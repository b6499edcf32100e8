"""The linear primitive that copies rows into sorted order. Its transpose sums them back.

JAX would transpose a gather into a scatter-add, in a function that no longer holds the sort.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxgemm.jax_internals.lowering import spread_over
from jaxgemm.transform.accelerate.permutations.regrouping import Grouping, regroup

regroup_p = core.Primitive("jaxgemm_regroup")


def _abstract_eval(x: Any, key: Any, *, grouping: Grouping, sums: bool) -> Any:
    return x.update(shape=(grouping.rows if sums else key.size, *x.shape[1:]))


def _transpose(cotangent: Any, x: Any, key: Any, *, grouping: Grouping, sums: bool) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    return [regroup_p.bind(cotangent, key, grouping=grouping, sums=not sums), None]


def _batch(axis_data: Any, operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    if all(axis is None for axis in axes):
        return regroup_p.bind(*operands, **params), None
    mapped = jax.vmap(
        functools.partial(regroup, **params), tuple(axes), spmd_axis_name=axis_data.spmd_name
    )
    return mapped(*operands), 0


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    function = functools.partial(regroup, is_spread=spread_over(ctx) > 1, **params)
    return mlir.lower_fun(function, multiple_results=False)(ctx, *operands)


regroup_p.def_impl(jax.jit(regroup, static_argnames=("grouping", "sums")))
regroup_p.def_abstract_eval(_abstract_eval)
ad.defjvp(regroup_p, lambda dot, x, key, **params: regroup_p.bind(dot, key, **params), None)
ad.primitive_transposes[regroup_p] = _transpose
batching.fancy_primitive_batchers[regroup_p] = _batch
mlir.register_lowering(regroup_p, _lower)
