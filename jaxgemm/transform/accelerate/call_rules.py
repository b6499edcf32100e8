"""The transformation rules of a primitive that calls a jaxpr. JAX supplies them from 0.11."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.dtypes import float0
from jax.extend import core
from jax.interpreters import ad, batching, partial_eval

from jaxgemm.settings import Options

_REGISTER_RULES = getattr(core, "register_call_primitive_rules", None)
_REF_EFFECTS = ("AccumEffect", "InternalMutableArrayEffect", "ReadEffect", "WriteEffect")

# Makes a function of pytrees into one call of the primitive.
Stage = Callable[[Callable[..., Any], Options], Callable[..., Any]]


def can_call(jaxpr: Any) -> bool:
    """Before 0.11, no public rule lets a Ref pass through a call."""
    uses_refs = any(type(x).__name__ in _REF_EFFECTS for x in jaxpr.effects)
    return _REGISTER_RULES is not None or not uses_refs


def register(primitive: core.Primitive, stage: Stage) -> None:
    if _REGISTER_RULES is not None:
        _REGISTER_RULES(primitive)
        return
    model = core.primitives.closed_call_p
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *avals, call_jaxpr, **_: model.abstract_eval(*avals, call_jaxpr=call_jaxpr)
    )
    borrowed: list[Any] = [partial_eval.dce_rules, partial_eval.partial_eval_jaxpr_custom_rules]
    for rules in borrowed:
        rules[primitive] = rules[model]
    ad.primitive_jvps[primitive] = functools.partial(_jvp, stage)
    ad.primitive_transposes[primitive] = functools.partial(_transpose, stage)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, stage)


def _jvp(
    stage: Stage, primals: Sequence[Any], tangents: Sequence[Any], call_jaxpr: Any, options: Options
) -> tuple[list[Any], list[Any]]:
    """Two calls, so that reverse mode finds the linear one apart from the other."""
    dots = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def linearized(*operands: Any) -> Any:
        return jax.linearize(_of_some(call_jaxpr, operands), {i: operands[i] for i in dots})

    results, linear = stage(linearized, options)(*primals)
    pairs = zip(results, stage(lambda f, x: f(x), options)(linear, dots), strict=True)
    return results, [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if dot.dtype == float0 else dot for x, dot in pairs
    ]


def _transpose(
    stage: Stage, cotangents: Sequence[Any], *operands: Any, call_jaxpr: Any, options: Options
) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def function(moving: dict[int, Any]) -> dict[int, Any]:
        results = _of_some(call_jaxpr, operands)(moving)
        return {i: results[i] for i in given}

    (gradients,) = stage(lambda x: jax.linear_transpose(function, linear)(x), options)(given)
    return [gradients.get(i) for i in range(len(operands))]


def _batch(
    stage: Stage,
    axis_data: Any,
    operands: Sequence[Any],
    axes: Sequence[int | None],
    call_jaxpr: Any,
    options: Options,
) -> tuple[list[Any], list[int | None]]:
    function = core.jaxpr_as_fun(call_jaxpr)
    if all(axis is None for axis in axes) and not call_jaxpr.effects:
        return stage(function, options)(*operands), [None] * len(call_jaxpr.out_avals)

    def partitioned(*operands: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        """The results that vary, and the others, which `out_axes=None` needs to stay unbatched."""
        results = dict(enumerate(function(*operands)))
        varying = {i: x for i, x in results.items() if getattr(x, "batch_dim", None) is not None}
        return varying, {i: x for i, x in results.items() if i not in varying}

    names = {"axis_name": axis_data.name, "spmd_axis_name": axis_data.spmd_name}
    mapped = jax.vmap(partitioned, tuple(axes), (0, None), axis_size=axis_data.size, **names)
    varying, shared = stage(mapped, options)(*operands)
    results, places = varying | shared, range(len(call_jaxpr.out_avals))
    return [results[i] for i in places], [0 if i in varying else None for i in places]


def _of_some(jaxpr: Any, operands: Sequence[Any]) -> Callable[[dict[int, Any]], list[Any]]:
    """The jaxpr as a function of only those operands that it is given, by their places."""
    function = core.jaxpr_as_fun(jaxpr)
    return lambda given: function(*(given.get(i, x) for i, x in enumerate(operands)))
