"""Trains a two-layer bfloat16 MLP twice, with jaxgemm.matmul and with jnp.dot.

The model is written for one example. `vmap` and `grad` turn its two vector products into five
GEMMs. The script fails if the two losses part, or if they do not fall.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm

BATCH, FEATURES, HIDDEN, CLASSES = 512, 64, 256, 10
STEPS, LEARNING_RATE = 100, 0.5
TOLERANCE = 0.01  # The two products sum in different orders, so they round differently.

Dot = Callable[[jax.Array, jax.Array], jax.Array]
Weights = list[jax.Array]


def predict(dot: Dot, weights: Weights, x: jax.Array) -> jax.Array:
    w1, w2 = (w.astype(jnp.bfloat16) for w in weights)
    return dot(jax.nn.gelu(dot(x, w1)), w2)


def loss(weights: Weights, dot: Dot, xs: jax.Array, labels: jax.Array) -> jax.Array:
    logits = jax.vmap(functools.partial(predict, dot, weights))(xs).astype(jnp.float32)
    return -jnp.mean(jax.nn.log_softmax(logits)[jnp.arange(BATCH), labels])


@functools.partial(jax.jit, static_argnames="dot")
def step(weights: Weights, dot: Dot, xs: jax.Array, labels: jax.Array) -> tuple[Weights, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(weights, dot, xs, labels)
    return [w - LEARNING_RATE * g for w, g in zip(weights, gradients, strict=True)], value


def train(dot: Dot) -> np.ndarray:
    """The loss at each step, on fresh batches that a random linear classifier labels."""
    rng = np.random.default_rng(0)
    teacher = rng.normal(size=(FEATURES, CLASSES))
    weights = [
        jnp.asarray(rng.normal(0, shape[0] ** -0.5, shape), jnp.float32)
        for shape in ((FEATURES, HIDDEN), (HIDDEN, CLASSES))
    ]
    losses = []
    for _ in range(STEPS):
        xs = rng.normal(size=(BATCH, FEATURES))
        weights, value = step(weights, dot, xs.astype(jnp.bfloat16), (xs @ teacher).argmax(axis=1))
        losses.append(value)
    return np.array(losses)


def main() -> None:
    # On a GPU, a matmul that would be left to XLA now raises.
    with jaxgemm.options(fallback="error"):
        ours = train(jaxgemm.matmul)
    twin = train(jnp.dot)

    print(f"On {jax.devices()[0].device_kind}\nstep  jaxgemm  jnp.dot")
    for index in (*range(0, STEPS, 10), STEPS - 1):
        print(f"{index:4}  {ours[index]:7.4f}  {twin[index]:7.4f}")
    gap = np.max(np.abs(ours / twin - 1))
    print(f"The losses differ by at most {gap:.3%}.")
    if not gap <= TOLERANCE:
        raise SystemExit("The two losses part.")
    if not ours[-1] < ours[0] / 2:
        raise SystemExit("The loss did not fall.")


if __name__ == "__main__":
    main()
