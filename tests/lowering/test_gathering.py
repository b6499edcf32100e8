"""The source, the indices and the fill that lowering finds behind an operand, run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgemm.lowering.hlo import gathering
from tests.jax_internals.probe import observed

T, D = 6, 8
X = np.random.default_rng(0).normal(size=(T, D)).astype(np.float32)
INDICES = np.int32([3, 3, 0, -1, 5, -6, -7, 6, 11, 12, 2**31 - 1, -(2**31)])
ORDER = np.int32([7, 0, 11, 3, 3, 9, 1, 12, -2, -13, 5, 6])


def _as_a_kernel_reads(source, indices, *fill):
    rows = source[indices.clip(0, len(source) - 1)]
    is_inside = (indices >= 0) & (indices < len(source))
    return jnp.where(is_inside[:, None], rows, *fill) if fill else rows


def _lower(ctx, operand):
    (aval,) = ctx.avals_in
    rows = gathering.find(operand, ctx.module_context.module)
    arrays = rows.emit(range(aval.ndim))
    types = zip(arrays, (aval.dtype, np.int32, aval.dtype), strict=False)
    avals = [jax.core.ShapedArray(tuple(x.type.shape), dtype) for x, dtype in types]
    rule = mlir.lower_fun(lambda *xs: [_as_a_kernel_reads(*xs).reshape(aval.shape)])
    return rule(ctx.replace(avals_in=avals), *arrays)


reread_p = Primitive("reread")
reread_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(reread_p, _lower, cacheable=False)


def found(gather, *args):
    """How many rows the source has, and whether there is a fill."""
    return observed(
        lambda ctx, x: (y := gathering.find(x, ctx.module_context.module)) and (y.rows, y.has_fill),
        lambda probe, *xs: probe(gather(*xs)),
        *args,
    )


def assert_reads_the_same(gather, *args):
    both = jax.jit(lambda *xs: (gather(*xs), reread_p.bind(gather(*xs))))
    wanted, given = (np.asarray(x, np.float32) for x in both(*args))
    np.testing.assert_array_equal(given, wanted)


def doubled(x):
    return jnp.broadcast_to(x[:, None], (T, 2, D)).reshape(-1, D)


CLAMPED = {
    "index": lambda x, i: x[i],
    "clip": lambda x, i: x.at[i].get(mode="clip"),
    "no wrapping": lambda x, i: x.at[i].get(mode="clip", wrap_negative_indices=False),
    "take, wrap": lambda x, i: jnp.take(x, i, axis=0, mode="wrap"),
    "repeat": lambda x, i: jnp.repeat(x, 2, axis=0)[i],
    "broadcast": lambda x, i: doubled(x)[i],
    "tile": lambda x, i: jnp.tile(x, (2, 1))[i],
    "twice": lambda x, i: x[i][ORDER],
    "repeat after": lambda x, i: jnp.repeat(x[i], 2, axis=0),
    "indices in a matrix": lambda x, i: x[i.reshape(4, 3)].reshape(-1, D),
    "transposed indices": lambda x, i: x[i.reshape(4, 3)].swapaxes(0, 1).reshape(-1, D),
    "two indices": lambda x, i: x.reshape(2, 3, D)[i // 3, i % 3],
    "heads": lambda x, i: x.reshape(T, 2, 4)[i].reshape(-1, D),
    "cast": lambda x, i: x[i].astype(jnp.bfloat16),
    "slice": lambda x, i: x[i][1:11:2],
    "dynamic slice": lambda x, i: lax.dynamic_slice_in_dim(x[i], i[0], 7),
    "batch": lambda x, i: jax.vmap(lambda x, i: x[i])(x.reshape(2, 3, D), i.reshape(2, 6)),
    "results of calls": lambda x, i: jax.jit(jnp.sin)(x)[jax.jit(lambda i: lax.top_k(i, 9)[0])(i)],
    "jitted sort": jax.jit(lambda x, i: x[jnp.argsort(i) // 2]),
}
FILLED = {
    "take": lambda x, i: jnp.take(x, i, axis=0),
    "fill": lambda x, i: x.at[i].get(mode="fill", fill_value=0.3),
    "drop": lambda x, i: x.at[i].get(mode="drop"),
    "take along": lambda x, i: jnp.take_along_axis(x, i[:, None], axis=0),
    "take twice": lambda x, i: jnp.take(jnp.take(x, i, axis=0), ORDER, axis=0),
    "index a take": lambda x, i: jnp.take(x, i, axis=0, fill_value=2)[ORDER],
    "take a repeat": lambda x, i: jnp.take(doubled(x), i, axis=0),
    "where": lambda x, i: jnp.where((i > 0)[:, None], x[i], 0),
    "where, a row": lambda x, i: jnp.where((i > 0)[:, None], x[0] + 1, x[i]),
    "rounded fill": lambda x, i: (
        jnp.take(x, i, axis=0, fill_value=0.3).astype(jnp.bfloat16).astype(jnp.float16)
    ),
}
SOME = ("results of calls", "repeat", "take", "take twice")


@pytest.mark.parametrize(
    "name", [x if x in SOME else pytest.param(x, marks=pytest.mark.slow) for x in CLAMPED | FILLED]
)
def test_indices_mean_what_they_do_in_jax(name):
    gather = (CLAMPED | FILLED)[name]
    assert found(gather, X, INDICES) == (T, name in FILLED)
    assert_reads_the_same(gather, X, INDICES)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("name", ["index", "clip", "take"])
def test_indices_may_have_any_integer_dtype(name, dtype):
    info = np.iinfo(dtype)
    wide = [x for x in (2**32 + 1, 2**31 + 2, -(2**32) + 1, -2) if info.min <= x <= info.max]
    indices = np.array([1, 4, 6, info.min, info.max, *wide], dtype)
    with jax.enable_x64():
        assert_reads_the_same((CLAMPED | FILLED)[name], X, indices)


@pytest.mark.slow
@pytest.mark.parametrize("second", [0.0, -0.0, 0.3])
def test_a_second_fill_ends_the_search(second):
    def gather(x, i):
        rows = jnp.take(x, i, axis=0, fill_value=0.3).astype(jnp.bfloat16).astype(x.dtype)
        return jnp.take(rows, ORDER, axis=0, fill_value=second)

    assert found(gather, X, INDICES) == (len(INDICES), True)
    assert_reads_the_same(gather, X, INDICES)


def test_the_search_ends_before_a_larger_table():
    assert found(lambda x, i: x[i[:4]][ORDER], X, INDICES) == (4, False)


OTHERS = {
    "columns": lambda x, i: x[:, i],
    "as many columns": lambda x, i: x[:, i[:D]],
    "parts of rows": lambda x, i: x[i, :4],
    "halves of rows": lambda x, i: x[i].reshape(-1, 4)[:, :2],
    "two rows in one": lambda x, i: x[i].reshape(-1, 2 * D),
    "transposed": lambda x, i: x[i[:D]].T,
    "transposed heads": lambda x, i: x[i].reshape(-1, 2, 4).swapaxes(1, 2).reshape(-1, D),
    "elements": lambda x, i: jnp.take_along_axis(x, i[:T, None] + jnp.arange(D), axis=0),
    "a repeat alone": lambda x, i: doubled(x),
    "scaled": lambda x, i: x[i] * 2,
    "masked by element": lambda x, i: jnp.where(x[i] > 0, x[i], 0),
    "filled by row": lambda x, i: jnp.where((i > 0)[:, None], x[i], x[ORDER]),
    "a source in a call": jax.jit(lambda x, i: jnp.sin(x)[i]),
    "indices from floats in a call": jax.jit(lambda x, i: x[jnp.sin(i).astype(int)]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_steps_are_left_to_xla(name):
    assert found(OTHERS[name], X, INDICES) is None


def test_inside_a_rule_that_jax_lowers_apart_from_the_module():
    def reread(x, indices):
        return reread_p.bind(jnp.take(x, indices, axis=0))

    outer_p = Primitive("outer")
    outer_p.def_abstract_eval(lambda x, indices: x.update(shape=(*indices.shape, x.shape[1])))
    mlir.register_lowering(outer_p, mlir.lower_fun(reread, multiple_results=False))
    x, indices = jnp.arange(12.0).reshape(4, 3), jnp.array([3, 0, 0, 2, 1])
    np.testing.assert_array_equal(jax.jit(outer_p.bind)(x, indices), x[indices])
