"""The primitive's `epilogue` parameter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from jaxgemm.primitive.scaled import Block, Scaled, values_of

Blocks = tuple[Block | None, ...]  # Of lhs and of rhs, where they are `Scaled`.


@dataclass(frozen=True, eq=False)
class Epilogue:
    """A function of the unrounded products, and then of further operands.

    The jaxpr has their full shapes and no constants. It stays as it was traced until lowering, so
    that its custom derivative rules are there for any transformation.
    """

    jaxpr: ClosedJaxpr
    products: int
    in_place: bool  # Whether a sole result should overwrite an operand of its type.

    @property
    def product(self) -> Any:
        """The type of each."""
        return self.jaxpr.in_avals[0]

    def __call__(self, *inputs: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, (), *inputs)

    def __repr__(self) -> str:
        return str(self.jaxpr)


class Operands(NamedTuple):
    """The primitive's operands, or anything that there is one of for each."""

    lhs: Any
    rhs: list[Any]  # One for each product. Two are of one shape and dtype, and nothing is `Scaled`.
    extra: list[Any]  # The epilogue's own.
    sizes: Any = None  # Of a ragged product's groups.

    @classmethod
    def of(cls, flat: Sequence[Any], epilogue: Epilogue | None, blocks: Blocks) -> "Operands":
        end = 1 + (epilogue.products if epilogue else 1)
        factors, rest = [*flat[:end]], [*flat[end:]]
        for side, block in enumerate(blocks):
            if block is not None:
                factors[side] = Scaled(factors[side], rest.pop(0), block)
        extras = len(epilogue.jaxpr.in_avals) - epilogue.products if epilogue else 0
        sizes = rest.pop(0) if len(rest) > extras else None
        return cls(factors[0], factors[1:], rest, sizes)

    @property
    def blocks(self) -> Blocks:
        return tuple(x.block if isinstance(x, Scaled) else None for x in (self.lhs, self.rhs[0]))

    @property
    def factors(self) -> list[Any]:
        """All but the epilogue's own, flat: lhs, each rhs, the scales, then the sizes."""
        operands = [self.lhs, *self.rhs]
        scales = [x.scale for x in operands if isinstance(x, Scaled)]
        return [*map(values_of, operands), *scales, *([] if self.sizes is None else [self.sizes])]

    @property
    def flat(self) -> list[Any]:
        return [*self.factors, *self.extra]
