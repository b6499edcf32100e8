"""`accelerate` leaves a dot to XLA if a kernel would need much more memory."""

import jax
import jax.numpy as jnp
import pytest

import jaxgemm as jg
from tests.support import spec


def f32(*shape, **fields):
    return spec(*shape, dtype=jnp.float32, **fields)


def explained(fn, *args):
    with jg.options(target="h100"):
        (record,) = jg.explain(fn, *args)
    return record


def gram(x):
    return x.T @ x


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (gram, lambda n: [(16 * n, 896)]),
        (lambda x, y: x.T @ y, lambda n: [(4 * n, 2048)] * 2),
        (lambda x, w: x.T @ (w[:, None] * x), lambda n: [(n, 2048), (n,)]),
    ],
    ids=["a transposed copy", "of two arrays", "and a stored operand"],
)
def test_scratch_and_copies_are_limited(fn, shapes):
    small, large = (
        explained(jg.accelerate(fn), *(f32(*x) for x in shapes(n))) for n in (2**14, 2**16)
    )
    assert small.kernel and "MiB more memory" in large.reason


def test_a_large_dot_that_needs_no_copy_runs_on_a_kernel():
    assert explained(jg.accelerate(gram), spec(2**22, 2048)).kernel


def test_the_limit_is_for_each_device():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("x",))
    x = f32(2**20, 896, sharding=jax.NamedSharding(mesh, jax.P("x")))
    assert explained(jg.accelerate(gram), x).kernel
