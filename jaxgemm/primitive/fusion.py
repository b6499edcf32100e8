"""Whether an epilogue runs inside the kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxgemm.epilogue import Unfusable, translate
from jaxgemm.primitive.epilogue import Epilogue
from jaxgemm.problem import Functor


@dataclass(frozen=True)
class Fused:
    functor: Functor
    prepare: Callable[..., list[jax.Array]]  # From the epilogue's operands to the functor's inputs.
    inputs: tuple[Any, ...]  # Their types: the product's rank, and each of its extents or 1.
    dtypes: tuple[np.dtype, ...]  # Of the results.
    products: int


@dataclass(frozen=True)
class Unfused:
    reason: str
    is_best: bool = False  # Whether fusing would only be slower.


def attempt(epilogue: Epilogue) -> Fused | Unfused:
    avals: list[Any] = epilogue.jaxpr.in_avals
    results: list[Any] = epilogue.jaxpr.out_avals
    product, operands = avals[0], avals[epilogue.products :]
    if operands and any(x.ndim > product.ndim or x.size > product.size for x in results):
        reason = (
            "its operands broadcast the product to a larger shape, and it is computed only once"
        )
        return Unfused(reason, is_best=True)
    try:
        functor, prepare = translate(epilogue.jaxpr, epilogue.products)
    except Unfusable as error:
        return Unfused(str(error))
    inputs = jax.make_jaxpr(prepare)(*operands).out_avals
    return Fused(
        functor, prepare, tuple(inputs), tuple(x.dtype for x in results), epilogue.products
    )
