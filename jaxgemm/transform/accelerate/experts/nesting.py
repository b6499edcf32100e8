"""Under `grad(accelerate(f))`, lets `reverse` reach the experts in a scan or a `shard_map`.

JAX differentiates such a body by itself, and saves the gathered tokens between its two halves. So
the body becomes an accelerated call of its own, as if the user had written that. So does any body
with a dot, in a function that quantizes.
"""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend import core

from jaxgemm.jax_internals import equations
from jaxgemm.settings import Options
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.permutations import inlining

_WITH_BODIES = ("cond", "scan", "shard_map")


@functools.lru_cache(maxsize=256)  # Calls of one block stay calls of one jaxpr.
def with_marked_bodies(jaxpr: Any, mark: Callable[..., Any], options: Options) -> Any:
    """Returns an equal jaxpr, in which each such body is `mark(body, options, ())`."""
    replacements: dict[int, inlining.Replacement] = {}
    for place, old in enumerate(jaxpr.eqns):
        if equations.has_side_effects(old) or not equations.nests(old):
            continue
        is_narrowed = options.narrowing and any(map(kinds.holds_dot, equations.callees(old)))
        if not (is_narrowed or _holds_experts(old)):
            continue
        if old.primitive.name in _WITH_BODIES:
            params = equations.with_callees(old, lambda x: mark(x, options, ()))
        elif old.primitive.name == "jit":
            params = equations.with_callees(old, lambda x: with_marked_bodies(x, mark, options))
        else:
            continue
        replacements[place] = [old.replace(params=params)], old.outvars
    return inlining.edited(jaxpr, replacements)


def _holds_experts(equation: core.JaxprEqn) -> bool:
    inner = (x for jaxpr in equations.callees(equation) for x in jaxpr.eqns)
    return equation.primitive.name == "ragged_dot_general" or any(map(_holds_experts, inner))
