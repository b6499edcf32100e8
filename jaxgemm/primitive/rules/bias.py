"""Makes a bias's gradient the sum of the product's cotangent after that is rounded to 16 bits.

Otherwise the cotangent is needed twice: in float32 for this sum, and in 16 bits for the backward
products. If it is costly to compute, as GELU's is, XLA then stores it in float32 and reads it back.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr

from jaxgemm.primitive.epilogue import Epilogue
from jaxgemm.primitive.jaxprs import Function


def with_rounded_tangent(epilogue: Epilogue, dtype: np.dtype) -> Function:
    """The same function. If it first adds a bias, the tangent of that is rounded to `dtype`."""
    jaxpr: Any = epilogue.jaxpr.jaxpr
    product = jaxpr.invars[0]
    first = next((i for i, eqn in enumerate(jaxpr.eqns) if product in eqn.invars), None)
    if first is None or dtype == product.aval.dtype or jaxpr.effects:
        return epilogue
    before, (addition, *after) = jaxpr.eqns[:first], jaxpr.eqns[first:]
    biases = [x for x in addition.invars if x.aval.shape != product.aval.shape]
    if addition.primitive.name != "add" or not biases:
        return epilogue

    head = _edited(jaxpr, eqns=before, outvars=biases)
    tail = _edited(jaxpr, eqns=before + after, invars=jaxpr.invars + addition.outvars)

    def function(*inputs: Any) -> list[Any]:
        (bias,) = jax.core.eval_jaxpr(head, (), *inputs)
        spread = bias + jnp.zeros_like(inputs[0])
        return jax.core.eval_jaxpr(tail, (), *inputs, inputs[0] + _round_tangent(dtype, spread))

    return function


def _edited(jaxpr: Jaxpr, **changes: Any) -> Jaxpr:
    return jaxpr.replace(debug_info=jaxpr.debug_info.with_unknown_names(), **changes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _round_tangent(dtype: np.dtype, x: jax.Array) -> jax.Array:
    return x


@_round_tangent.defjvp
def _round_tangent_jvp(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (x,), (dot,) = primals, tangents
    # This changes no value, but XLA would remove a bare pair of casts. With float16's own exponent
    # bits it would flush subnormals, which is what many cotangents are.
    bits = jnp.finfo(x.dtype).nexp, jnp.finfo(dtype).nmant
    return x, lax.reduce_precision(dot.astype(dtype), *bits).astype(x.dtype)
