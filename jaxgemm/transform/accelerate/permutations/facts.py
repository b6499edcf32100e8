"""Says what is known of an integer array while tracing, and what each step makes of that.

An array that comes of a sort holds the entries of a known table in an unknown order. Elementwise
steps apply to the table, in the array's own dtype. So no spelling of `order // k` is matched as
such, and a cast or a product that overflows does so here too.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxgemm.epilogue.views import IDENTITIES
from jaxgemm.transform.accelerate.permutations import tables
from jaxgemm.transform.accelerate.permutations.tables import Table, result_of

_LARGEST_TABLE = 2**23
_MOVES = IDENTITIES | {"broadcast_in_dim", "pvary", "reshape", "squeeze"}


@dataclass(frozen=True, eq=False)
class Fact:
    """The flat array is `table[p]`, where `p` is the permutation that is named, or its inverse.

    With no permutation, it is the table itself. A table of no axes stands for every element.
    """

    table: Table
    permutation: Hashable = None
    is_inverse: bool = False

    @property
    def is_a_permutation(self) -> bool:
        return bool(self.permutation) and np.array_equal(self.table, np.arange(self.table.size))

    @property
    def is_zero(self) -> bool:
        return not self.table.any()


def is_integer(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu"


def fits(aval: Any) -> bool:
    """Says whether an array could have a table."""
    is_fixed = is_integer(aval) and all(isinstance(x, int) for x in aval.shape)
    return is_fixed and 0 < aval.size <= _LARGEST_TABLE


def of_constant(value: Any, aval: Any) -> Fact | None:
    """An array on a device is not read."""
    is_on_the_host = isinstance(value, np.ndarray | np.generic | int | float)
    if is_on_the_host and (fits(aval) or (not aval.shape and isinstance(aval.dtype, np.dtype))):
        return _known(np.asarray(value).astype(aval.dtype), aval)
    return None


def has_a_rule(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name in _MOVES or name == "convert_element_type":  # Zeros of any dtype pass through these.
        return True
    is_known = name == "sort" or name in tables.ELEMENTWISE or name in tables.OTHERS
    return is_known and any(fits(x.aval) for x in equation.outvars)


def after(equation: JaxprEqn, operands: Sequence[Fact | None], at: Hashable) -> list[Fact | None]:
    """Returns what is known of the results of a step that `has_a_rule`. `at` names its run."""
    name, known = equation.primitive.name, [x for x in operands if x]
    if name == "sort":
        return _sort(equation, operands, at)
    if name in ("scatter", "scatter-add") and operands[1] and operands[1].permutation:
        return [_inverse(equation, *operands)]
    if len(known) < len(operands):
        return [None]
    if name in _MOVES and (not known[0].table.ndim or _keeps_order(equation)):
        return [known[0]]
    if not all(fits(x.aval) for x in (*equation.invars, *equation.outvars)):
        is_zero = name == "convert_element_type" and known[0].is_zero and not known[0].table.ndim
        return [Fact(np.zeros((), result_of(equation).dtype)) if is_zero else None]
    if name in tables.ELEMENTWISE:
        return [_elementwise(equation, known)]
    if any(x.permutation for x in known):
        return [_indexing(equation, known, at)]
    if name not in tables.OTHERS:
        return [None]
    values = tables.computed(equation, *map(_shaped, known, equation.invars))
    return [_known(values, result_of(equation))]


def _known(values: Table | None, aval: Any) -> Fact | None:
    if values is None:
        return None
    if (values == (first := values.flat[0])).all():
        return Fact(np.asarray(first))
    return Fact(np.broadcast_to(values, aval.shape).ravel())


def _shaped(fact: Fact, atom: Any) -> Table:
    shape = atom.aval.shape
    return fact.table.reshape(shape) if fact.table.ndim else np.broadcast_to(fact.table, shape)


def _keeps_order(move: JaxprEqn) -> bool:
    source: Any = move.invars[0].aval
    axes = [*move.params.get("broadcast_dimensions", ())]
    transposes = move.primitive.name == "reshape" and move.params["dimensions"] is not None
    return source.size == result_of(move).size and axes == sorted(axes) and not transposes


def _elementwise(equation: JaxprEqn, operands: Sequence[Fact]) -> Fact | None:
    pairs, out = [*zip(operands, equation.invars, strict=True)], result_of(equation)
    varying: list[tuple[Fact, Any]] = [(x, atom) for x, atom in pairs if x.table.ndim]
    is_broadcast = any(x.permutation and atom.aval.shape != out.shape for x, atom in varying)
    if is_broadcast or len({(x.permutation, x.is_inverse) for x, _ in varying}) > 1:
        return None
    given = (_shaped(x, atom) if x.table.ndim else x.table for x, atom in pairs)
    fact = _known(tables.computed(equation, *given), out)
    return replace(varying[0][0], table=fact.table) if fact and fact.table.ndim else fact


def _sort(equation: JaxprEqn, operands: Sequence[Fact | None], at: Hashable) -> list[Fact | None]:
    """A sort applies one permutation to all its operands: the key's inverse, if it has one."""
    out, key = result_of(equation), operands[0]
    if out.shape[equation.params["dimension"]] != out.size:
        return [None] * len(operands)

    def in_order(x: Fact) -> Fact:
        if key and key.is_a_permutation and x.table.ndim and not x.permutation:
            return Fact(x.table, key.permutation, not key.is_inverse)
        return _shuffled(x, at)

    return [x and in_order(x) for x in operands]


def _shuffled(fact: Fact, at: Hashable) -> Fact:
    """Returns the same entries in an order that no other step gives."""
    return Fact(fact.table, (at, fact.permutation, fact.is_inverse)) if fact.table.ndim else fact


def _indexing(equation: JaxprEqn, operands: Sequence[Fact], at: Hashable) -> Fact | None:
    """Returns the result of a step that is not elementwise, and has an operand from a sort."""
    name, first = equation.primitive.name, operands[0]
    if name in ("rev", "transpose"):
        return _shuffled(first, at)
    if name != "gather" or first.permutation or not tables.indexes_rows(equation):
        return None
    source, indices = _shaped(first, equation.invars[0]), operands[1]
    is_plain = source.ndim == 1 and tables.is_within(indices.table, 0, len(source))
    return replace(indices, table=source[indices.table]) if is_plain else None


def _inverse(scatter: JaxprEqn, *operands: Fact | None) -> Fact | None:
    """`empty.at[p].set(table)` is `table[inverse]`."""
    initial, indices, updates = operands
    if not (indices and indices.is_a_permutation and updates and not updates.permutation):
        return None
    is_onto = result_of(scatter).shape == indices.table.shape == updates.table.shape
    overwrites = scatter.primitive.name == "scatter" or (initial and initial.is_zero)
    if not (is_onto and overwrites and tables.indexes_rows(scatter)):
        return None
    return Fact(updates.table, indices.permutation, not indices.is_inverse)
