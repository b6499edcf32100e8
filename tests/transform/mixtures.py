"""Spellings of a small mixture of experts, whose sums are exact in any order."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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
    return jnp.empty_like(order).at[order].set(jnp.arange(len(order)))


def experts(rows, w, chosen, dot=lax.ragged_dot):
    return dot(rows, w, jnp.bincount(chosen.ravel(), length=E))


def added(x, w, shares, chosen, dot=lax.ragged_dot):
    order = order_of(chosen)
    rows = experts(x[order // K], w, chosen, dot) * shares.ravel()[order, None]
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
    token = jnp.asarray(np.tile(np.arange(T), K))[order_of(chosen.T)]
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
        return out, pull_back(small(*out.shape, seed=4).astype(out.dtype))

    return step


def routed(layer):
    """The choices depend on the tokens, so that no loop can hoist the sort."""
    return lambda x, w, shares: layer(x, w, shares, (CHOSEN + (x[:, :K] > 0)) % E)
