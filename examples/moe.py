"""Trains a top-2 mixture-of-experts layer in bfloat16, with jaxgemm.ragged_dot.

Tokens are sorted by expert, so that each expert's rows lie together. No token is dropped and
nothing is padded. The groups' sizes change at every step, and the step is compiled once.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm

TOP, CLUSTERS = 2, 4
LEARNING_RATE, BALANCE_WEIGHT = 0.02, 0.01

Weights = dict[str, jax.Array]
Layer = Callable[[Weights, jax.Array], tuple[jax.Array, jax.Array]]


def layer(
    weights: Weights, x: jax.Array, first_expert: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The output, and a penalty that is least when the experts are equally busy.

    With `first_expert`, the weights are those of only some experts, from that one on.
    """
    router, up, down = (weights[name].astype(x.dtype) for name in ("router", "up", "down"))
    probabilities = jax.nn.softmax(jaxgemm.matmul(x, router).astype(jnp.float32))
    gates, chosen = jax.lax.top_k(probabilities, TOP)
    gates /= gates.sum(axis=1, keepdims=True)

    order = jnp.argsort(chosen.ravel())
    token, gate = order // TOP, gates.reshape(-1, 1)[order]
    sizes = jnp.bincount(chosen.ravel(), length=router.shape[1])
    ragged_dot = functools.partial(jaxgemm.ragged_dot, group_sizes=sizes, group_offset=first_expert)
    hidden = ragged_dot(x[token], up, epilogue=jax.nn.gelu)
    rows = ragged_dot(hidden, down, epilogue=lambda acc: gate * acc)

    out = rows[jnp.argsort(order)].reshape(len(x), TOP, -1).sum(axis=1)
    return out, len(sizes) * jnp.sum(probabilities.mean(axis=0) * sizes / len(order))


def loss(weights: Weights, x: jax.Array, wanted: jax.Array, layer: Layer = layer) -> jax.Array:
    out, imbalance = layer(weights, x)
    return jnp.mean((out.astype(jnp.float32) - wanted) ** 2) + BALANCE_WEIGHT * imbalance


@functools.partial(jax.jit, static_argnames="layer")
def step(
    weights: Weights, x: jax.Array, wanted: jax.Array, layer: Layer = layer
) -> tuple[Weights, jax.Array]:
    """Moves each array by a fixed share of its norm, which suits a layer of any size."""
    value, gradients = jax.value_and_grad(loss)(weights, x, wanted, layer)

    def moved(w: jax.Array, gradient: jax.Array) -> jax.Array:
        return w - LEARNING_RATE * jnp.linalg.norm(w) / jnp.linalg.norm(gradient) * gradient

    return jax.tree.map(moved, weights, gradients), value


def initial_weights(rng: np.random.Generator, features: int, hidden: int, experts: int) -> Weights:
    shapes = {
        "router": (features, experts),
        "up": (experts, features, hidden),
        "down": (experts, hidden, features),
    }
    return {
        name: jnp.asarray(rng.normal(0, shape[-2] ** -0.5, shape), jnp.float32)
        for name, shape in shapes.items()
    }


def main(
    tokens: int = 1024,
    features: int = 64,
    hidden: int = 128,
    experts: int = 8,
    steps: int = 100,
    layer: Layer = layer,
) -> None:
    """The tokens lie in clusters, and each cluster wants its own permutation of the features."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(CLUSTERS, features))
    permutations = np.array([rng.permutation(features) for _ in range(CLUSTERS)])
    weights = initial_weights(rng, features, hidden, experts)

    print(f"On {jax.devices()[0].device_kind}\nstep    loss")
    losses = []
    for index in range(steps):
        cluster = rng.integers(CLUSTERS, size=tokens)
        x = centres[cluster] + rng.normal(size=(tokens, features))
        wanted = np.take_along_axis(x, permutations[cluster], axis=1)
        # On a GPU, a product that would be left to XLA now raises.
        with jaxgemm.options(fallback="error"):
            weights, value = step(weights, x.astype(jnp.bfloat16), wanted.astype(np.float32), layer)
        losses.append(value)
        if index % 10 == 0 or index == steps - 1:
            print(f"{index:4}  {value:6.4f}")
    if not losses[-1] < losses[0] / 2:
        raise SystemExit("The loss did not fall.")


if __name__ == "__main__":
    main()
