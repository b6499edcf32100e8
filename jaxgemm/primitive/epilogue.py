"""The primitive's `epilogue` parameter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr


@dataclass(frozen=True, eq=False)
class Epilogue:
    """A function of the unrounded products, and then of further operands.

    The jaxpr has their full shapes and no constants. It stays as it was traced until lowering, so
    that its custom derivative rules are there for any transformation.
    """

    jaxpr: ClosedJaxpr
    products: int
    in_place: bool  # Whether a sole result should overwrite an operand of its type.

    def __call__(self, *inputs: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, (), *inputs)

    def __repr__(self) -> str:
        return str(self.jaxpr)


class Operands(NamedTuple):
    """The primitive's operands, or anything that there is one of for each."""

    lhs: Any
    rhs: list[Any]  # One for each product. All have the same shape and dtype.
    extra: list[Any]  # The epilogue's own.

    @classmethod
    def of(cls, flat: Sequence[Any], epilogue: Epilogue | None) -> "Operands":
        end = 1 + (epilogue.products if epilogue else 1)
        return cls(flat[0], [*flat[1:end]], [*flat[end:]])
