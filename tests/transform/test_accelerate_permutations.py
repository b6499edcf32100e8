"""The scatters of a mixture of experts that `accelerate` turns into gathers, and near misses."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

import jaxgemm as jg
from jaxgemm.transform.accelerate.permutations import marking
from tests.support import assert_identical

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_compiles", "for_h100")

T, K, D, E = 50, 3, 7, 4
R = T * K
CHOSEN = np.random.default_rng(0).integers(E, size=(T, K), dtype=np.int32)


def small(*shape, seed=0):
    """Sums of these are exact in any order."""
    return jnp.asarray(np.random.default_rng(seed).integers(-1, 2, shape), jnp.float32)


def row_scatters(fn, *args):
    """Counts the scatters of floats that XLA would be given."""
    text = jax.jit(fn).lower(*args).as_text()
    return len(re.findall(r"\}\) : \(tensor<[\dx]*b?f\d+>, tensor<[\dx]*u?i\d+>, tensor", text))


def order_of(chosen):
    return jnp.argsort(chosen.ravel())


def inverse_of(order):
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))


# Each names every token K times.
PROVED = {
    "quotient": lambda c: order_of(c) // K,
    "remainder": lambda c: order_of(c) % T,
    "both": lambda c: order_of(c) // 3 % T,
    "repeat": lambda c: jnp.repeat(jnp.arange(T), K)[order_of(c)],
    "tile": lambda c: jnp.take(jnp.tile(jnp.arange(T), K), order_of(c)),
    "total length": lambda c: jnp.repeat(jnp.arange(T), K, total_repeat_length=R)[order_of(c)],
    "reversed": lambda c: order_of(c)[::-1] // K,
    "numpy table": lambda c: jnp.asarray(np.repeat(np.arange(T), K))[order_of(c)],
    "negative": lambda c: order_of(c) // K - T,
    "casts": lambda c: (order_of(c).astype(jnp.uint8) // K).astype(jnp.int16),
    "reshaped": lambda c: order_of(c).reshape(T, K) // K,
    "jitted": jax.jit(lambda c: jax.jit(order_of)(c) // K),
    "descending": lambda c: jnp.argsort(c.ravel(), descending=True, stable=False) // K,
    "sorted along": lambda c: lax.sort_key_val(c.ravel(), jnp.arange(R) // K)[1],
    "sorted twice": lambda c: jnp.argsort(order_of(c)) // K,
    "inverse": lambda c: inverse_of(order_of(c)) // K,
    "named": lambda c: checkpoint_name(order_of(c) // K, "token"),
}
NEAR_MISSES = {
    "the keys": lambda c: jnp.sort(c.ravel()),
    "sliced": lambda c: order_of(c)[:T],
    "a capacity": lambda c: (order_of(c) // K)[: 2 * T],
    "masked": lambda c: jnp.where(jnp.sort(c.ravel()) > 0, order_of(c) // K, T),
    "masked by place": lambda c: jnp.where(jnp.arange(R) < 100, order_of(c) // K, 0),
    "another divisor": lambda c: order_of(c) // (K + 1),
    "an unknown divisor": lambda c: order_of(c) // (c[0, 0] + K + 1),
    "divided by zero": lambda c: lax.div(order_of(c), 0),
    "out of range": lambda c: order_of(c) // K + 1,
    "clipped": lambda c: jnp.minimum(order_of(c), T - 1),
    "a narrow cast": lambda c: order_of(c).astype(jnp.int8).astype(jnp.int32) // K,
    "an overflow": lambda c: order_of(c) * 2**24 // 2**24 // K,
    "through bfloat16": lambda c: (order_of(c).astype(jnp.bfloat16) * 3 / 9).astype(jnp.int32),
    "along rows": lambda c: jnp.argsort(c, axis=0).ravel() * 2 // K,
    "along columns": lambda c: jnp.argsort(c, axis=1).ravel(),
    "two sorts": lambda c: (order_of(c) + order_of(-c) * 0 + order_of(c.T) % 2) // K,
    "a mixed inverse": lambda c: (lambda o: jnp.where(o < 75, o, inverse_of(o)))(order_of(c)) // K,
    "a partial inverse": lambda c: inverse_of(order_of(c) // 2) // K,
    "an inverse added to ones": lambda c: (
        jnp.ones(R, jnp.int32).at[order_of(c)].add(jnp.arange(R)) // K
    ),
    "an uneven table": lambda c: jnp.minimum(jnp.arange(R) // 2, T - 1)[order_of(c)],
    "an unknown table": lambda c: (c.ravel() * 7)[order_of(c)],
    "a carry": lambda c: lax.scan(lambda o, _: (o // 2, o), order_of(c), length=2)[1][1] // K,
    "a branch": lambda c: lax.cond(c[0, 0] < 0, lambda o: o, jnp.zeros_like, order_of(c)) // K,
    "a sum with its place": lambda c: (order_of(c) + jnp.arange(R)) % T,
}


@pytest.mark.parametrize("name", PROVED | NEAR_MISSES)
def test_only_proved_indices_are_marked(name):
    def function(x, chosen):
        token = (PROVED | NEAR_MISSES)[name](chosen)
        return x[token], x.at[token].add(small(*token.shape, D))

    args = small(T, D), CHOSEN
    marked = marking.marked(jax.make_jaxpr(function)(*args))
    assert str(marked).count("jaxgemm_regroup") == (2 if name in PROVED else 0)
    if name in PROVED:
        assert_identical(jax.jit(jax.extend.core.jaxpr_as_fun(marked))(*args), [*function(*args)])


def experts(rows, w, chosen):
    return lax.ragged_dot(rows, w, jnp.bincount(chosen.ravel(), length=E))


def added(x, w, shares, chosen):
    order = order_of(chosen)
    rows = experts(x[order // K], w, chosen) * shares.ravel()[order, None]
    return jnp.zeros_like(x).at[order // K].add(rows)


def onto_a_residual(x, w, shares, chosen):
    order = order_of(chosen)
    rows = experts(jnp.take(x, order // K, axis=0), w, chosen)
    return x.at[order // K].add(rows * shares.reshape(-1, 1)[order])


def segments(x, w, shares, chosen):
    _, token, order = lax.sort((chosen.ravel(), jnp.arange(R) // K, jnp.arange(R)))
    rows = shares.ravel()[order][:, None] * experts(x[token], w, chosen)
    return jax.ops.segment_sum(rows, token, T)


def unweighted(x, w, shares, chosen):
    token = order_of(chosen.T) % T
    return jax.ops.segment_sum(experts(x[token], w, chosen), token, T)


def unsorted(x, w, shares, chosen):
    order = order_of(chosen)
    rows = experts(x[order // K], w, chosen)[jnp.argsort(order)]
    return (rows.reshape(T, K, D) * shares[..., None]).sum(axis=1)


def repeated(x, w, shares, chosen):
    order = order_of(chosen)
    rows = experts(jnp.take(jnp.repeat(x, K, axis=0), order, axis=0), w, chosen)
    return jnp.einsum("tkd,tk->td", rows[inverse_of(order).reshape(T, K)], shares)


def set_back(x, w, shares, chosen):
    order = order_of(chosen)
    rows = experts(x[order // K], w, chosen)
    rows = jnp.empty_like(rows).at[order].set(rows)
    return (rows.reshape(T, K, D) * shares[..., None]).sum(axis=1)


LAYERS = [added, onto_a_residual, segments, unweighted, unsorted, repeated, set_back]
FLOATS = small(T, D, seed=1), small(E, D, D, seed=2), small(T, K, seed=3)


def with_gradients(layer):
    def step(*floats):
        out, pull_back = jax.vjp(layer, *floats)
        return out, pull_back(small(*out.shape, seed=4))

    return step


def check(wrapped, accelerated_inside, *args):
    """`wrapped` takes a wrapper for the differentiated function."""
    plain = wrapped(lambda f: f)
    fast = wrapped(jg.accelerate) if accelerated_inside else jg.accelerate(plain)
    assert row_scatters(plain, *args) > 0
    assert row_scatters(fast, *args) == 0
    assert_identical(jax.jit(fast)(*args), jax.jit(plain)(*args))


both_places = pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])


def routed(layer):
    """The choices depend on the tokens, so that no loop can hoist the sort."""
    return lambda x, w, shares: layer(x, w, shares, (CHOSEN + (x[:, :K] > 0)) % E)


@both_places
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_has_no_scatter(layer, inside):
    check(lambda wrap: with_gradients(wrap(routed(layer))), inside, *FLOATS)


def scanned(layer):
    def stack(x, w, shares):
        return lax.scan(lambda x, w: (layer(x, w, shares), None), x, jnp.stack([w, -w]))[0]

    return stack


def sharded(layer):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    return lambda *floats: mapped(*(jnp.concatenate([x, -x]) for x in floats))


def saving_indices(layer):
    def policy(primitive, *avals, **params):
        return primitive.name in ("sort", "select_n")

    return jax.checkpoint(layer, policy=policy)


AROUND = {
    "scan": scanned,
    "checkpoint": jax.checkpoint,
    "saved indices": saving_indices,
    "scan of checkpoints": lambda f: scanned(jax.checkpoint(f)),
    "scan of scans": lambda f: scanned(saving_indices(lambda *xs: scanned(f)(*xs) / 2**9 + xs[0])),
    "two jits": lambda f: (lambda g: lambda x, *rest: g(g(x, *rest), *rest))(jax.jit(f)),
    "shard_map": sharded,
}


@both_places
@pytest.mark.parametrize("layer", [added, unweighted, repeated])
@pytest.mark.parametrize("name", AROUND)
def test_proofs_reach_the_backward_pass(name, layer, inside):
    check(lambda wrap: with_gradients(wrap(AROUND[name](routed(layer)))), inside, *FLOATS)
