"""What the operations share: their keywords, their operands, and the product that they describe."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from jaxgemm import settings
from jaxgemm.kernels.config import Config
from jaxgemm.ops.operands import Factor, Scaled, any_scaled, as_operand, default_dtype, type_of
from jaxgemm.ops.ordering import without_orders
from jaxgemm.ops.quantized import Quantized
from jaxgemm.primitive.core import bind
from jaxgemm.primitive.fallback import check_early_fallback
from jaxgemm.primitive.spec import (
    GROUP_SIZES,
    GROUP_START,
    Aval,
    Contraction,
    Operands,
    Precision,
    Side,
    Slot,
    Spec,
)
from jaxgemm.problem import Role

Operand = ArrayLike | Quantized


class Keywords(NamedTuple):
    """The static arguments that all operations share."""

    transpose_a: bool = False
    transpose_b: bool = False
    precision: Any = None
    preferred_element_type: Any = None
    out_sharding: jax.NamedSharding | jax.P | None = None
    config: Any = None

    def for_jit(self, like_lax: bool = False) -> "Keywords":
        """Returns a static argument. A jit would only say of a wrong config that it has no hash."""
        if (config := self.config) is not None and not isinstance(config, Config):
            raise TypeError(
                f"config must be the `.config` of a record from jaxgemm.explain, not {config!r}"
            )
        is_list = like_lax and isinstance(self.precision, list)  # `jnp` refuses a pair as a list.
        return self._replace(precision=tuple(self.precision)) if is_list else self

    def check(self) -> None:
        for flag in (self.transpose_a, self.transpose_b):
            if isinstance(flag, str) and flag.upper() == "N":  # BLAS's "no" would count as true.
                raise TypeError(f"transpose_a and transpose_b must be True or False, not {flag!r}")
        if isinstance(self.preferred_element_type, tuple | list):
            raise TypeError(
                "preferred_element_type must be one dtype. It can be a tuple only for an "
                "epilogue's results."
            )


class Product(NamedTuple):
    """A call of the primitive, before any epilogue."""

    spec: Spec
    operands: Operands[jax.Array]

    @classmethod
    def of(
        cls,
        contraction: Contraction,
        factors: Sequence[Factor],
        result: Aval,
        precision: Precision,
        is_sharded: bool,
        sizes: jax.Array | None = None,
        start: jax.Array | None = None,
    ) -> "Product":
        """Describes a product of this type. `is_sharded` says whether to ask for its sharding."""
        grouping = {GROUP_SIZES: sizes, GROUP_START: start}
        operands = Operands((slot, x) for slot, x in grouping.items() if x is not None)
        for side, x in zip(Side, without_orders(contraction, factors, operands), strict=True):
            slot = Slot(Role.FACTOR, side, labels=contraction.arrays[side])
            operands = operands.updated(x.operands(slot) if isinstance(x, Scaled) else {slot: x})
        typed = result.dtype, result.weak_type, result.sharding if is_sharded else None
        spec = Spec(tuple(operands), contraction.out, *typed, precision, settings.current())
        return cls(spec, operands)

    @classmethod
    def like(
        cls,
        traced: ClosedJaxpr,
        keywords: Keywords,
        contraction: Contraction,
        factors: Sequence[Factor],
        *grouping: jax.Array,
    ) -> "Product":
        """Describes a product with the result and the precision that JAX's own function has."""
        result: Any = traced.out_avals[0]
        precision, is_sharded = _precision_of(traced.jaxpr), keywords.out_sharding is not None
        product = cls.of(contraction, factors, result, precision, is_sharded, *grouping)
        return product._replace(spec=replace(product.spec, config=keywords.config))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(self.spec.extents(self.operands).__getitem__, self.spec.product))

    def compute(self) -> jax.Array:
        return bind(self.spec, self.operands)


def check_reduction_order() -> None:
    """Raises if the options forbid leaving a product to XLA, as a `reduction_order` needs."""
    check_early_fallback(settings.current(), "reduction_order is set")


def operands_for_xla(a: Any, b: Any, keywords: Keywords, user: str) -> tuple[jax.Array, jax.Array]:
    """Returns plain arrays for a product that is left to XLA because of its `reduction_order`."""
    check_reduction_order()
    a, b = as_operand(a, user), as_operand(b, user)
    if not any_scaled(a, b):
        return a, b
    dtype = plain_types(a, b, keywords)[0].dtype
    return a.astype(dtype), b.astype(dtype)


def plain_types(a: Factor, b: Factor, keywords: Keywords) -> list[Aval]:
    """Returns the types with which to trace JAX's own function, which knows no `Quantized`."""
    types = [type_of(a), type_of(b)]
    if not any_scaled(a, b):
        return types
    dtype = keywords.preferred_element_type
    if dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(
            f"the product of a Quantized operand is a float, not {np.dtype(dtype)}. Multiply its "
            "`.values` for exact integers, or round in an epilogue."
        )
    return [x.update(dtype=default_dtype(a, b), weak_type=False) for x in types]


def _precision_of(jaxpr: Any) -> Precision:
    """Returns the precision of the one `dot_general` in a jaxpr, or in the `jit` that it calls."""
    eqn = next(eqn for eqn in jaxpr.eqns if "precision" in eqn.params or "jaxpr" in eqn.params)
    return _precision_of(eqn.params["jaxpr"]) if "jaxpr" in eqn.params else eqn.params["precision"]
