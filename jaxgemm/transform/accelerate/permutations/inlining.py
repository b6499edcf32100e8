"""Edits jaxprs without tracing them, which would need their callers' meshes and axes."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jaxgemm.jax_internals import equations
from jaxgemm.transform.accelerate import kinds

INDEXING = frozenset({"gather", "scatter", "scatter-add"})

# Equations that take an equation's place, and the atoms that take those of its results.
Replacement = tuple[list[core.JaxprEqn], list[Any]]


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


@functools.lru_cache(maxsize=256)
def with_indexing_inlined(jaxpr: Any) -> Any:
    """Inlines functions such as `jnp.take`, so that their steps can read the caller's arrays."""
    calls = {i: x for i, x in enumerate(opened(jaxpr).eqns) if _only_indexes(x)}
    callees = {i: with_indexing_inlined(equations.callee_of(x)) for i, x in calls.items()}
    return edited(jaxpr, {i: inlined(callees[i], x.invars, x) for i, x in calls.items()})


def _only_indexes(call: core.JaxprEqn) -> bool:
    if call.primitive.name != "jit" or call.effects or not equations.can_inline(call):
        return False
    callee = equations.callee_of(call)
    indexes = any(x.primitive.name in INDEXING or _only_indexes(x) for x in callee.eqns)
    return indexes and not (callee.consts or kinds.holds_dot(callee))


def inlined(
    jaxpr: Any, operands: Sequence[Any], caller: core.JaxprEqn, **types: Any
) -> Replacement:
    """Returns a copy of a jaxpr's equations, with new variables of these types, and its results."""
    names, copies = dict(zip(opened(jaxpr).invars, operands, strict=True)), []
    for x in jaxpr.eqns:
        names |= {y: core.Var(y.aval.update(**types) if types else y.aval) for y in x.outvars}
        copy = x.replace(invars=_renamed(x.invars, names), outvars=_renamed(x.outvars, names))
        copies.append(equations.inside(caller, copy))
    return copies, _renamed(opened(jaxpr).outvars, names)


def edited(jaxpr: Any, replacements: dict[int, Replacement]) -> Any:
    """Returns a jaxpr, closed or not, with the equations at some places replaced."""
    if not replacements:
        return jaxpr
    body, names, steps = opened(jaxpr), dict[core.Var, Any](), []
    for place, old in enumerate(body.eqns):
        new, results = replacements.get(place, ([old], old.outvars))
        steps += [x.replace(invars=_renamed(x.invars, names)) for x in new]
        names.update(zip(old.outvars, _renamed(results, names), strict=True))
    new = body.replace(
        eqns=steps, outvars=_renamed(body.outvars, names), debug_info=body.debug_info
    )
    return new if body is jaxpr else core.ClosedJaxpr(new, jaxpr.consts)


def _renamed(atoms: Sequence[Any], names: dict[core.Var, Any]) -> list[Any]:
    return [names.get(x, x) if isinstance(x, core.Var) else x for x in atoms]
