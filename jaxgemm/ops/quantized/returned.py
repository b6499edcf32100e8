"""How a `Quantized` leaves an epilogue, with its dtypes and its straight-through derivative."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxgemm.ops.quantized.operand import Quantized, Transposed
from jaxgemm.ops.quantized.rounding import with_source
from jaxgemm.primitive.straight_through import passed_through


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Returned:
    """A `Quantized` as results of the primitive."""

    operand: Quantized
    # These are zeros, with the derivative of the array that was rounded. Nothing reads a source but
    # for that, and JAX would not prune the real one, so a kernel would have to write it.
    source: jax.Array | None

    @classmethod
    def of(cls, x: Any, dtype: DTypeLike | None, may_be_differentiated: bool) -> "Returned":
        stored = _stored(x)
        if dtype is not None and np.dtype(dtype) != stored.values.dtype:
            raise TypeError(
                f"preferred_element_type has {np.dtype(dtype)} for a Quantized of "
                f"{stored.values.dtype}, which keeps its dtypes. Give None for it."
            )
        source = stored._with_source and stored._with_source.source
        if not isinstance(source, jax.Array) or not may_be_differentiated:
            return cls(jax.tree.map(jnp.asarray, x), None)
        return cls(lax.stop_gradient(x), passed_through(_zeros_like(source), source))

    @classmethod
    def unpacked(cls, tree: Any) -> Any:
        """Puts the operands back into an epilogue's results."""

        def operand(x: Any) -> Any:
            if not isinstance(x, cls):
                return x
            if x.source is None:
                return x.operand
            stored = with_source(lax.stop_gradient(_stored(x.operand)), x.source)
            return stored.mT if isinstance(x.operand, Transposed) else stored

        return jax.tree.map(operand, tree, is_leaf=lambda x: isinstance(x, cls))


def _zeros_like(x: jax.Array) -> jax.Array:
    """Returns zeros that `vmap` maps if it maps `x`, as it does the tangent that they are given."""
    zeros = jax.custom_batching.custom_vmap(lambda x: lax.full_like(x, 0))
    zeros.def_vmap(lambda _, is_mapped, x: (_zeros_like(x), is_mapped[0]))
    return zeros(lax.stop_gradient(x))


def _stored(x: Quantized) -> Quantized:
    return x.mT if isinstance(x, Transposed) else x
