"""The primitive that rounds an array to a signed narrow dtype, in one or several forms.

It has no derivative. Its results are the values and the scales of each form in turn.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, partial_eval

from jaxgemm.epilogue.forms import QUANTIZE, Form
from jaxgemm.jax_internals import interpreters
from jaxgemm.primitive import rounding
from jaxgemm.settings import Options, current

quantize_p = Primitive(QUANTIZE)
quantize_p.multiple_results = True


def bind(
    x: jax.Array,
    dtype: np.dtype,
    forms: Sequence[Form],
    options: Options | None = None,
    maxima: Mapping[Form, jax.Array] | None = None,
) -> list[jax.Array]:
    """Only a shard has `maxima`, of the axes that other devices share. It is not transformed."""
    params: dict[str, Any] = {
        "dtype": dtype,
        "forms": tuple(forms),
        "options": options or current(),
    }
    if not maxima:
        return quantize_p.bind(x, **params)
    given = tuple(form in maxima for form in forms)
    return quantize_p.bind(x, *(maxima[y] for y in forms if y in maxima), given=given, **params)


def reference(
    x: jax.Array,
    *maxima: jax.Array,
    dtype: np.dtype,
    forms: Sequence[Form],
    given: Sequence[bool] = (),
    **_: Any,
) -> list[jax.Array]:
    known = dict(zip(itertools.compress(forms, given), maxima, strict=True))
    pairs = ((_rounded(x, dtype, form.block, known.get(form)), form) for form in forms)
    return [y.mT if form.transposed else y for pair, form in pairs for y in pair]


def crosses_shards(size: int | None, length: int, shards: int) -> bool:
    """Says whether a block of this size reaches over several shards of an axis."""
    return shards > 1 and size != 1 and (size is None or length % (size * shards) != 0)


def _rounded(
    x: jax.Array, dtype: np.dtype, block: rounding.Block, maxima: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Under explicit axes, each device has all the scales of an axis whose blocks cross shards."""
    sharding = jax.typeof(x).sharding
    spec, mesh = sharding.spec.partitions, sharding.mesh
    counts = (math.prod(mesh.shape[name] for name in jax.tree.leaves(names)) for names in spec)
    crossing = [*map(crosses_shards, block, x.shape, counts)]
    signed = functools.partial(rounding.signed, dtype=dtype, block=block, maxima=maxima)
    if not any(itertools.compress(block, crossing)):  # JAX itself can reduce a whole axis.
        return signed(x)
    kept = jax.P(
        *(None if crosses else names for names, crosses in zip(spec, crossing, strict=True))
    )
    results = sharding, sharding.update(spec=kept)
    return jax.sharding.auto_axes(signed, axes=mesh.explicit_axes, out_sharding=results)(x)


@functools.lru_cache(maxsize=1024)
def _jitted(function: Any, **params: Any) -> Any:
    return jax.jit(functools.partial(function, **params))


def _abstract_eval(*avals: Any, **params: Any) -> list[Any]:
    return _jitted(reference, **params).trace(*avals).jaxpr.out_avals


def _run_eagerly(x: jax.Array, **params: Any) -> list[jax.Array]:
    # To find where a NaN came from, a jit runs its function eagerly, which would lead back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _jitted(quantize_p.bind, **params)(x)


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int], *, forms: Sequence[Form], **params: Any
) -> tuple[list[jax.Array], list[int]]:
    stack = jax.numpy.moveaxis(operands[0], axes[0], 0)
    forms = tuple(form._replace(block=(1, *form.block)) for form in forms)
    return quantize_p.bind(stack, forms=forms, **params), [0] * 2 * len(forms)


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Drops the forms that nothing reads."""
    equation = rest[-1]  # From 0.12, JAX first says which Refs are live.
    if "given" in equation.params:
        return [True] * len(equation.invars), equation
    kept = [i for i in range(len(used) // 2) if used[2 * i] or used[2 * i + 1]]
    if not kept:
        return [False], None
    params = equation.params | {"forms": tuple(equation.params["forms"][i] for i in kept)}
    results = [x for i in kept for x in equation.outvars[2 * i : 2 * i + 2]]
    return [True], equation.replace(outvars=results, params=params)


quantize_p.def_impl(_run_eagerly)
quantize_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[quantize_p] = _batch
partial_eval.dce_rules[quantize_p] = _prune
interpreters.register(quantize_p, lambda f, **params: f(functools.partial(reference, **params)))
