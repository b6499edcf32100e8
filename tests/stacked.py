"""Loops that collect products in stacks. Each takes a square `x` and a stack of such weights.

They multiply through `ops`, which is jaxgemm or else `in_place.Plain`. On -1, 0 and 1, with weights
that only permute and negate, every sum is exact.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgemm

SIZE = 1536  # Large enough for a product to be read back from its stack.

_policies = jax.checkpoint_policies
_PRODUCTS = _policies.save_from_both_policies(
    _policies.dots_with_no_batch_dims_saveable, jaxgemm.matmuls_saveable
)


def only_collected(ops, x, ws):
    return lax.map(lambda w: ops.matmul(x, w), ws)


def collected_and_used(ops, x, ws, reverse=False):
    def step(x, w):
        y = ops.matmul(x, w)
        return -ops.matmul(y, w), y

    return lax.scan(step, x, ws, reverse=reverse)


def summed_over_rows(ops, x, ws):
    """The product has the form of a weight's gradient."""

    def step(x, w):
        y = ops.matmul(jnp.abs(x).T, -w)
        return jnp.maximum(y, 0), y

    return lax.scan(step, x, ws)


def in_an_inner_function(ops, x, ws):
    return lax.map(lambda w: jax.jit(ops.matmul)(jnp.abs(x).T, w), ws)


def trained(ops, x, ws, wrap=lambda layer: layer):
    def layer(x, w):
        return ops.matmul(jnp.abs(ops.matmul(x, w)), w) * x, None

    def loss(x, ws):
        return (lax.scan(wrap(layer), x, ws)[0] * x[::-1]).sum()

    return jax.grad(loss, (0, 1))(x, ws)


def batch_of_experts(ops, x, ws):
    """`vmap` makes a loop of each ragged product. Some groups are empty, and some rows in none."""
    ragged_dot, size = getattr(ops, "ragged_dot", lax.ragged_dot), len(x)

    def with_gradients(x, ws, sizes):
        y, pull_back = jax.vjp(lambda x, ws: ragged_dot(x, ws, sizes), x, ws)
        return y, pull_back(ws[0])

    sizes = jnp.array([[size // 3, 0, size // 2], [0, size, 0]])
    return jax.vmap(with_gradients)(jnp.stack([x, x.T]), jnp.stack([ws, -ws]), sizes)


def _rematerialized(policy, **keywords):
    return partial(trained, wrap=partial(jax.checkpoint, policy=policy, **keywords))


FORWARD = {
    "only collected": only_collected,
    "collected and used": collected_and_used,
    "in reverse": partial(collected_and_used, reverse=True),
    "summed over rows": summed_over_rows,
    "in an inner function": in_an_inner_function,
}
PROGRAMS = FORWARD | {
    "trained": trained,
    "nothing saved": _rematerialized(_policies.nothing_saveable),
    "products saved": _rematerialized(_PRODUCTS),
    "products saved, with CSE": _rematerialized(_PRODUCTS, prevent_cse=False),
}


def arguments(size, seed=0, dtype=jnp.bfloat16):
    rng = np.random.default_rng(seed)
    weights = [rng.permutation(np.diag(rng.choice([-1, 1], size))) for _ in range(3)]
    x = rng.integers(-1, 2, (size, size))
    return x.astype(dtype), np.stack(weights).astype(dtype)


def expected(program, x, ws):
    with jax.default_device(jax.devices("cpu")[0]):
        results = jax.tree.leaves(program(jnp, jnp.float32(x), jnp.float32(ws)))
    assert all(0 < abs(y).max() < 256 for y in results), "all zeros, or too large for bfloat16"
    return [*map(np.asarray, results)]


def verify(results, right):
    for result, wanted in zip(jax.tree.leaves(results), right, strict=True):
        np.testing.assert_array_equal(np.float32(result), wanted)
