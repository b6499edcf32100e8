"""Lets a primitive tell reverse mode from forward mode, and differ in the former.

Only JAX's private table of linearization rules is told which of the two is running. Its rules
return different things in each release, so one here only ever delegates to one of JAX's own.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import ad

# It takes the primals and the tangents, which may be `ad.Zero`, and returns both for the results.
Jvp = Callable[[Sequence[Any], Sequence[Any]], tuple[list[Any], list[Any]]]

_PRIVATE = sys.modules[ad.JVPTrace.__module__]

_custom_p = core.Primitive("jaxgemm_reverse_mode")  # It is never bound.
_custom_p.multiple_results = True
ad.primitive_jvps[_custom_p] = lambda primals, tangents, jvp: jvp(primals, tangents)


def register(
    primitive: core.Primitive,
    choose: Callable[..., Jvp | None],
    adjust: Callable[..., dict[str, Any]] = dict,
) -> None:
    """Has reverse mode transpose `choose(is_moving, **params)`, unless that is None.

    Either way, reverse mode first replaces the parameters with `adjust(**params)`.
    """
    rules = getattr(_PRIVATE, "primitive_linearizations", None)
    from_jvp = getattr(_PRIVATE, "fallback_linearize_rule", None)
    if rules is None or from_jvp is None:
        return
    usual = rules.get(primitive) or (lambda *args, **params: from_jvp(primitive, *args, **params))

    def rule(is_reverse: Any, is_moving: Any, *primals: Any, **params: Any) -> Any:
        params = adjust(**params) if is_reverse is True else params
        if is_reverse is True and (jvp := choose(is_moving, **params)):
            return from_jvp(_custom_p, is_reverse, is_moving, *primals, jvp=jvp)
        return usual(is_reverse, is_moving, *primals, **params)

    rules[primitive] = rule
