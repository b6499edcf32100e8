"""`vmap`: one more axis in the contraction. Operands stay as they are, so none is copied."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxgemm.primitive.core import bind, contraction_of, matmul_p


def batch(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[Any, Any]:
    count = len(params["out_dtypes"])
    if all(axis is None for axis in axes):
        return matmul_p.bind(*operands, **params), [None] * count
    lhs_ndim, rhs_ndim = (
        jnp.ndim(x) - (axis is not None) for x, axis in zip(operands, axes, strict=True)
    )
    contraction = contraction_of(lhs_ndim, rhs_ndim, params).batched(*axes)
    if (sharding := params["out_sharding"]) is not None:
        partitions = (axis_data.explicit_mesh_axis, *sharding.spec.partitions)
        params["out_sharding"] = sharding.update(spec=sharding.spec.update(partitions=partitions))
    return bind(contraction, *operands, **params), [0] * count
