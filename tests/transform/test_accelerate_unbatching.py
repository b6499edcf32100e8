"""The ragged dots with batch axes that `accelerate` turns into loops."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm as jg
from tests.support import assert_identical, integers, spec

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_compiles")

SIZES = np.array([[5, 0, 9], [0, 16, 0], [1, 2, 3], [0, 0, 0]], np.int32)


def with_gradients(x, w, sizes):
    y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
    return y, pull_back(y)


def arguments(*batch):
    x, w = integers((*batch, 16, 40)), integers((*batch, 3, 40, 48))
    return [*map(jnp.asarray, (x, w, SIZES.reshape(*batch, 3)))]


def types(rows=4096, dtype=jnp.bfloat16):
    shapes = (4, rows, 1024), (4, 8, 1024, 2048)
    return *(spec(*x, dtype=dtype) for x in shapes), spec(4, 8, dtype=np.int32)


def on_kernels(fn, *args):
    return [x.kernel is not None for x in jg.explain(fn, *args)]


def summed(x, w, sizes):
    return jax.vmap(jax.checkpoint(lax.ragged_dot))(x, w, sizes).sum()


# The function, its arguments' batch, and its number of dots.
PROGRAMS = {
    "inside": (lambda wrap: wrap(jax.vmap(with_gradients)), (4,), 3),
    "outside": (lambda wrap: jax.vmap(wrap(with_gradients)), (4,), 3),
    "grad of remat": (lambda wrap: jax.grad(wrap(summed), (0, 1)), (4,), 2),
    "scan": (lambda wrap: wrap(lambda *x: lax.map(lambda y: summed(*y), x)), (2, 2), 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_example_has_its_own_groups(name):
    make, batch, count = PROGRAMS[name]
    ours, args = make(jg.accelerate), arguments(*batch)
    expected = jax.jit(make(lambda fn: fn))(*args)
    with jg.options(target="h100", family="sm80", fallback="error"):
        assert on_kernels(ours, *args) == [True] * count
        assert_identical(jax.jit(ours)(*args), expected)
        assert_identical(ours(*args), expected)
        assert_identical(jax.export.export(jax.jit(ours))(*args).call(*args), expected)


def test_batch_axes_that_lie_anywhere_and_share_their_sizes():
    numbers = lax.RaggedDotDimensionNumbers((([0], [3]), ([3, 2], [1, 4])), [1], [0])
    fn = partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    x, w, sizes = integers((40, 16, 3, 2)), integers((3, 2, 48, 40, 3)), SIZES[0]
    pairs = ((x[..., j, i].T, w[:, i, ..., j].mT) for i, j in np.ndindex(2, 3))
    expected = jnp.stack([lax.ragged_dot(*pair, sizes) for pair in pairs]).reshape(2, 3, 16, 48)
    with jg.options(target="h100", family="sm80", fallback="error"):
        assert on_kernels(jg.accelerate(fn), x, w, sizes) == [True]
        assert_identical(jax.jit(jg.accelerate(fn))(x, w, sizes), expected)


def test_only_large_examples_that_a_kernel_covers_are_worth_a_loop():
    fn = jg.accelerate(jax.vmap(lax.ragged_dot))
    with jg.options(target="h100"):
        assert on_kernels(fn, *types()) == [True]
        for args in (types(rows=64), types(dtype=jnp.complex64)):
            (record,) = jg.explain(fn, *args)
            assert "with these axes" in str(record)


def test_a_batch_that_xla_may_shard_stays_whole_but_a_shard_loops():
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    batched = jax.vmap(lax.ragged_dot)
    by_shard = jax.shard_map(batched, in_specs=jax.P("x"), out_specs=jax.P("x"))
    with jg.options(target="h100"), jax.set_mesh(mesh):
        assert on_kernels(jg.accelerate(batched), *types()) == [False]
        assert on_kernels(jg.accelerate(by_shard), *types()) == [True]
