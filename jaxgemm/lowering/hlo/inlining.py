"""Follows a value into the functions that compute it, as if their calls were inlined.

`jnp.take` and `jnp.where` are such functions. What they compute on the way is out of the caller's
reach, so the caller repeats it. XLA merges the copies once it has inlined the calls itself.
"""

from typing import Any, NamedTuple

from jax.extend.mlir import ir

from jaxgemm.jax_internals import producers
from jaxgemm.jax_internals.functions import body_of, callee_of

_MOST_COPIES = 256
# These operations are exact and have no effects, so a copy computes the same. The arithmetic is
# exact only on integers.
_MOVES = "broadcast_in_dim constant convert gather iota reshape select slice transpose"
_ARITHMETIC = (
    "add and clamp compare divide maximum minimum multiply not or reduce remainder sign sort "
    "subtract"
)


class Inlined(NamedTuple):
    """A value, and the calls that lead to its function, outermost first."""

    value: Any
    module: Any
    calls: tuple[Any, ...]
    outside: Any | None  # The same array in the outermost caller, if that has it.

    @classmethod
    def of(cls, value: Any, module: Any, calls: tuple[Any, ...] = ()) -> "Inlined":
        """Returns a value where it is computed: behind any results of calls, and any parameters."""
        outside = None
        while True:
            name, outside = producers.producer_name(value), outside if calls else value
            if name == "func.call":
                calls = (*calls, value.owner.operation)
                results = producers.returned_by(body_of(callee_of(calls[-1], module)))
                value = results[ir.OpResult(value).result_number]
            elif name is None and calls:
                value, calls = calls[-1].operands[ir.BlockArgument(value).arg_number], calls[:-1]
            elif name == producers.CONSTRAINT and calls:
                value = value.owner.operands[0]
            else:
                return cls(value, module, calls, outside)

    @property
    def name(self) -> str | None:
        return producers.producer_name(self.value)

    @property
    def shape(self) -> list[int]:
        return producers.shape_of(self.value)

    @property
    def operands(self) -> list["Inlined"]:
        return [Inlined.of(x, self.module, self.calls) for x in self.value.owner.operands]

    @property
    def is_in_reach(self) -> bool:
        """Whether the outermost caller has this value, or may compute it again."""
        copies = [self] if self.outside is None else []
        for x in copies:
            if len(copies) > _MOST_COPIES or not _may_be_copied(x.value.owner.operation):
                return False
            copies += {y for y in x.operands if y.outside is None and y not in copies}
        return True

    def emit(self, copies: dict["Inlined", Any]) -> Any:
        """Returns the value in the outermost caller. `copies` has those that are there already."""
        if self.outside is not None:
            return self.outside
        if self not in copies:
            operands = [x.emit(copies) for x in self.operands]
            original = self.value.owner.operation
            copy = original.clone(ip=ir.InsertionPoint.current)
            for number, operand in enumerate(operands):
                copy.operands[number] = operand
            inner = (Inlined(x, self.module, self.calls, None) for x in original.results)
            copies.update(zip(inner, copy.results, strict=True))
        return copies[self]


def _may_be_copied(operation: Any) -> bool:
    name = operation.name.removeprefix("stablehlo.")
    if name in _ARITHMETIC.split():
        return all(isinstance(x.type.element_type, ir.IntegerType) for x in operation.results)
    return name in _MOVES.split()
