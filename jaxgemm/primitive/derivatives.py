"""Forward and reverse derivatives. Both are matmuls again, so they nest to any order."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxgemm.primitive.contraction import Contraction
from jaxgemm.primitive.core import bind, contraction_of


def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    (lhs, rhs), (lhs_dot, rhs_dot) = primals, tangents
    contraction = contraction_of(jnp.ndim(lhs), jnp.ndim(rhs), params)
    (out,) = bind(contraction, lhs, rhs, **params)
    if not jnp.issubdtype(out.dtype, jnp.inexact):
        return [out], [ad.Zero(jax.typeof(out).to_tangent_aval())]
    terms = [
        bind(contraction, *pair, **params | {"config": None})[0]
        for pair in ((lhs_dot, rhs), (lhs, rhs_dot))
        if not any(isinstance(x, ad.Zero) for x in pair)
    ]
    return [out], [functools.reduce(lax.add, terms)]


def transpose(cotangents: Sequence[Any], lhs: Any, rhs: Any, **params: Any) -> list[Any]:
    (cotangent,) = cotangents
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    # The wanted operand and the result trade places. No axis moves, so nothing is copied.
    if ad.is_undefined_primal(lhs):
        forward = contraction_of(lhs.aval.ndim, jnp.ndim(rhs), params)
        backward = Contraction(forward.out, forward.rhs, forward.lhs)
        return [_pull_back(backward, cotangent, rhs, lhs.aval, params), None]
    forward = contraction_of(jnp.ndim(lhs), rhs.aval.ndim, params)
    backward = Contraction(forward.out, forward.lhs, forward.rhs)
    return [None, _pull_back(backward, cotangent, lhs, rhs.aval, params)]


def _pull_back(
    contraction: Contraction, cotangent: Any, other: Any, wanted: Any, params: dict[str, Any]
) -> Any:
    # This keeps the product on the tensor cores. The other way round, it could overflow.
    if wanted.dtype == other.dtype == jnp.bfloat16 and cotangent.dtype == jnp.float16:
        cotangent = cotangent.astype(wanted.dtype)
    is_explicit = bool(wanted.sharding.mesh.explicit_axes)
    stays_weak = wanted.weak_type and not jnp.iscomplexobj(cotangent)  # A cast would undo it.
    changes = {
        "out_dtypes": (wanted.dtype if stays_weak else cotangent.dtype,),
        "weak_type": wanted.weak_type,
        "out_sharding": wanted.sharding if is_explicit else None,
        "config": None,
    }
    (gradient,) = bind(contraction, cotangent, other, **params | changes)
    if jnp.iscomplexobj(gradient) and not jnp.issubdtype(wanted.dtype, jnp.complexfloating):
        gradient = gradient.real
    return gradient if gradient.dtype == wanted.dtype else gradient.astype(wanted.dtype)
