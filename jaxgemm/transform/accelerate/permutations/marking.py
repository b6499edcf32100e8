"""Replaces the gathers and scatters that name each row equally often with `regroup_p`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgemm.jax_internals import equations
from jaxgemm.primitive.core import matmul_p
from jaxgemm.transform.accelerate.permutations import facts, inlining, tables
from jaxgemm.transform.accelerate.permutations.primitive import regroup_p
from jaxgemm.transform.accelerate.permutations.proofs import Scope
from jaxgemm.transform.accelerate.permutations.regrouping import Grouping, Key


class _Proof(NamedTuple):
    key: core.Var
    grouping: Grouping
    adds: bool  # A scatter may add to an array that is not zeros.


def sorts_for_experts(jaxpr: Any) -> bool:
    """Says whether a function has both a sort and a ragged product."""
    return _holds(jaxpr, _is_ragged) and _holds(jaxpr, lambda x: x.primitive.name == "sort")


def marked(jaxpr: Any, closure: Sequence[Any] = ()) -> Any:
    """Returns an equal jaxpr, with the same derivative rules. `closure` is its last operands."""
    avals, first = jaxpr.in_avals, len(jaxpr.in_avals) - len(closure)

    def argument(place: int) -> facts.Fact | None:
        return facts.of_constant(closure[place - first], avals[place]) if place >= first else None

    return _marked(Scope(jaxpr, argument), jaxpr)


def _holds(jaxpr: Any, test: Any) -> bool:
    return any(test(x) or any(_holds(y, test) for y in equations.callees(x)) for x in jaxpr.eqns)


def _is_ragged(equation: core.JaxprEqn) -> bool:
    if equation.primitive is matmul_p:
        return equation.params["spec"].contraction.is_ragged
    return equation.primitive.name == "ragged_dot_general"


def _marked(scope: Scope, original: Any) -> Any:
    edits: dict[int, Any] = {}
    for place, equation in enumerate(scope.body.eqns):
        if equation.primitive.name in inlining.INDEXING:
            edits[place] = _proof(equation, scope)
        elif equations.nests(equation):
            edits[place] = _marked_callees(equation, scope)
    made = tuple((place, x) for place, x in edits.items() if x)
    return _edited(scope.jaxpr, made) if made else original


def _marked_callees(call: core.JaxprEqn, scope: Scope) -> tuple[tuple[Any, Any], ...]:
    """Returns each of a call's jaxprs that changes, with what it becomes."""
    pairs = []

    def note(callee: Any) -> Any:
        if (new := _marked(scope.inner(call, callee), callee)) is not callee:
            pairs.append((callee, new))

    equations.with_callees(call, note)
    return tuple(pairs)


# Calls of one block stay calls of one jaxpr, and an eager call finds its inner jits compiled.
@functools.lru_cache(maxsize=256)
def _edited(jaxpr: Any, edits: tuple[tuple[int, Any], ...]) -> Any:
    replacements: dict[int, inlining.Replacement] = {}
    for place, edit in edits:
        old = jaxpr.eqns[place]
        if isinstance(edit, _Proof):
            replacements[place] = _replacement(old, edit)
        else:
            params = equations.with_callees(old, functools.partial(_changed, dict(edit)))
            replacements[place] = [old.replace(params=params)], old.outvars
    return inlining.edited(jaxpr, replacements)


def _changed(changes: dict[Any, Any], callee: Any) -> Any:
    return changes.get(callee, callee)


def _proof(equation: Any, scope: Scope) -> _Proof | None:
    operand, indices = equation.invars[:2]
    if not (_is_plain(equation) and tables.indexes_rows(equation)):
        return None
    if not ((fact := scope.fact(indices)) and fact.permutation):
        return None
    rows, count, name = operand.aval.shape[0], fact.table.size, equation.primitive.name
    if (run := _run_of(fact.table, rows)) is None:
        return None
    if rows != count and (name == "scatter" or facts.is_integer(operand.aval)):
        return None
    adds = name == "scatter-add" and not ((initial := scope.fact(operand)) and initial.is_zero)
    for x in (x for x in scope.relatives(indices) if _could_stand_for(x.aval, indices.aval)):
        found = scope.fact(x)
        if found and found.permutation == fact.permutation and found.is_a_permutation:
            key = Key.ORDER if found.is_inverse == fact.is_inverse else Key.INVERSE
            return _Proof(x, Grouping(key, rows, run), adds)
    return _Proof(indices, Grouping(Key.ROWS, rows, count // rows), adds)


def _could_stand_for(key: Any, indices: Any) -> bool:
    """In a `shard_map`, a key that varies over more devices would change the result's type."""
    is_alike = facts.fits(key) and key.size == indices.size
    return is_alike and key.manual_axis_type.varying <= indices.manual_axis_type.varying


def _is_plain(equation: core.JaxprEqn) -> bool:
    """Says whether a step moves data, not indices, and no mesh has it partitioned."""
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    if equations.is_annotated(equation) or any(x.weak_type for x in (avals[0], *avals[2:])):
        return False
    if not all(isinstance(size, int) and size for x in avals for size in x.shape):
        return False
    meshes = {x.sharding.mesh for x in avals}
    if any(size > 1 and y not in x.manual_axes for x in meshes for y, size in x.shape.items()):
        return False
    types = (y for x in avals for y in (x.sharding.spec, x.manual_axis_type))
    if any(x.unreduced or x.reduced for x in types) or any(any(x.sharding.spec) for x in avals):
        return False
    is_a_table = jnp.issubdtype(avals[0].dtype, jnp.integer) and avals[0].ndim > 1
    return is_a_table or jnp.issubdtype(avals[0].dtype, jnp.inexact)


def _run_of(table: np.ndarray, rows: int) -> int | None:
    """Returns how often a table repeats each row before the next, if it goes round them all so."""
    run = int(np.argmax(table != 0)) or table.size
    is_regular = np.array_equal(table, np.arange(table.size) // run % rows)
    return run if is_regular and table.size % (run * rows) == 0 else None


def _replacement(equation: Any, proof: _Proof) -> inlining.Replacement:
    def function(key: jax.Array, operand: jax.Array, updates: Any = None) -> jax.Array:
        regroup = functools.partial(regroup_p.bind, grouping=proof.grouping)
        if updates is None:
            return regroup(operand, key, sums=False).reshape(equation.outvars[0].aval.shape)
        total = regroup(updates.reshape(-1, *operand.shape[1:]), key, sums=True)
        return operand + total if proof.adds else total

    operands = [proof.key, equation.invars[0], *equation.invars[2:]]
    with equations.context_of(equation):
        jaxpr = jax.make_jaxpr(function)(*(x.aval for x in operands))
    # Only a `shard_map` that is being traced keeps track of the axes along which arrays vary.
    varying = equation.outvars[0].aval.manual_axis_type
    return inlining.inlined(jaxpr, operands, equation, manual_axis_type=varying)
