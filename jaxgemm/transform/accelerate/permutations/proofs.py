"""Follows facts through a jaxpr, into its calls and out of them, as far as they are asked for."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import postorder
from jaxgemm.transform.accelerate.permutations import facts, inlining
from jaxgemm.transform.accelerate.permutations.facts import Fact


class Pieces(NamedTuple):
    """A fact about each entry of a scan's stack, or each shard of a `shard_map`'s result."""

    each: "Known"
    cut: Hashable  # It says how the array is cut.


Known = Fact | Pieces | None


class Scope:
    """One call of a jaxpr. `argument` returns what the caller knows of the operand at a place."""

    def __init__(self, jaxpr: Any, argument: Callable[[int], Known]) -> None:
        self.jaxpr, self._argument = inlining.with_indexing_inlined(jaxpr), argument
        self.body = body = inlining.opened(self.jaxpr)
        self._places = {x: i for i, x in enumerate(body.invars)}
        self._makers = {x: equation for equation in body.eqns for x in equation.outvars}
        self._constants = dict(zip(body.constvars, getattr(self.jaxpr, "consts", ()), strict=False))
        self._known: dict[core.Var, Known] = {}
        self._inner: dict[tuple[int, int], Scope] = {}

    def fact(self, atom: Any) -> Fact | None:
        return known if isinstance(known := self._of(atom), Fact) else None

    def inner(self, call: core.JaxprEqn, callee: Any) -> "Scope":
        if (key := (id(call), id(callee))) not in self._inner:
            self._inner[key] = Scope(callee, lambda place: self._entering(call, callee, place))
        return self._inner[key]

    def relatives(self, variable: core.Var) -> list[Any]:
        """Returns the arrays at hand wherever this one is, those nearest to the sort first.

        A `checkpoint` may save a named array, and then need nothing from before it.
        """

        def sources(x: core.Var) -> list[core.Var]:
            is_named = x in self._makers and self._makers[x].primitive.name == "name"
            return [] if is_named else [y for y in self._sources(x) if self.fact(y)]

        found = postorder([variable], sources)
        arguments = self.body.invars if any(x in self._places for x in found) else []
        return [
            *arguments,
            *(y for x in found if x in self._makers for y in self._makers[x].outvars),
        ]

    def _of(self, atom: Any) -> Known:
        if isinstance(atom, core.Literal):
            return facts.of_constant(atom.val, atom.aval)
        for x in postorder([atom], lambda x: () if x in self._known else self._sources(x)):
            if x not in self._known:
                self._learn(x)
        return self._known[atom]

    def _sources(self, variable: core.Var) -> Sequence[core.Var]:
        """Returns what to learn first, so that no chain of steps or of calls deepens the stack."""
        maker = self._makers.get(variable)
        if not (maker and (facts.has_a_rule(maker) or _returns(maker))):
            return ()
        return [x for x in maker.invars if isinstance(x, core.Var) and facts.is_integer(x.aval)]

    def _learn(self, x: core.Var) -> None:
        maker = self._makers.get(x)
        if x in self._places:
            self._known[x] = self._argument(self._places[x])
        elif x in self._constants:
            self._known[x] = facts.of_constant(self._constants[x], x.aval)
        elif maker and facts.has_a_rule(maker):
            found = facts.after(maker, [*map(self.fact, maker.invars)], (id(self), id(maker)))
            self._known.update(zip(maker.outvars, found, strict=True))
        else:
            self._known[x] = self._leaving(maker, x) if maker and _returns(maker) else None

    def _entering(self, call: Any, callee: Any, place: int) -> Known:
        name = call.primitive.name
        if name == "cond":
            return self._of(call.invars[place + 1])
        if name != "scan" and not _returns(call):
            return None
        known, cut = self._of(operand := call.invars[place]), None
        if name == "scan":
            constants, carried = equations.scan_counts(call)
            if place < constants + carried:
                return known if place < constants else None
        elif name == "shard_map":
            cut = _sharding(call, call.params["in_specs"][place])
        else:
            return known
        if isinstance(known, Fact):
            is_whole = (
                cut and operand.aval.shape == inlining.opened(callee).invars[place].aval.shape
            )
            return known if is_whole or not known.table.ndim else None
        return _renamed(known.each, (id(self), id(call))) if known and known.cut == cut else None

    def _leaving(self, call: core.JaxprEqn, result: core.Var) -> Known:
        name, place = call.primitive.name, call.outvars.index(result)
        if name == "scan" and place < equations.scan_counts(call)[1]:
            return None
        inner = self.inner(call, equations.callee_of(call))
        known = inner._of(inner.body.outvars[place])
        if name == "shard_map":
            return Pieces(known, _sharding(call, call.params["out_specs"][place]))
        return Pieces(known, None) if name == "scan" else known


def _returns(call: core.JaxprEqn) -> bool:
    """Says whether an equation's results are those of its one jaxpr, perhaps in pieces."""
    is_a_call = equations.is_call(call) or call.primitive.name in _OTHER_CALLS
    return is_a_call and equations.nests(call)


_OTHER_CALLS = frozenset({equations.ACCELERATE, "scan", "shard_map"})


def _sharding(shard_map: core.JaxprEqn, spec: Any) -> Hashable:
    return shard_map.params["mesh"], spec


def _renamed(known: Known, reader: Hashable) -> Known:
    """Pieces have the same permutation only if one call reads them side by side."""
    if isinstance(known, Pieces):
        return Pieces(_renamed(known.each, reader), known.cut)
    if known and known.permutation:
        return dataclasses.replace(known, permutation=(reader, known.permutation))
    return known
