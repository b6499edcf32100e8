"""Fine-tunes a small Llama with jaxgemm.linear_cross_entropy, beside a twin with a plain loss.

The twins differ only in the loss head. Both start from a model that has briefly learnt a generated
language, and learn another, in which only the answers to prompts count. Nothing is downloaded.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgemm

IGNORED = -100
TOLERANCE = 0.05  # The curves may part by this share of the first loss.

Head = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
Batch = tuple[np.ndarray, np.ndarray]


class Size(NamedTuple):
    vocabulary: int
    words: int  # A language uses so many of the vocabulary.
    width: int
    heads: int
    layers: int
    sequences: int
    length: int
    steps: int
    learning_rate: float


SMALL = Size(128256, 64, 512, 8, 4, sequences=16, length=1024, steps=60, learning_rate=5e-5)
TINY = Size(203, 16, 32, 2, 1, sequences=4, length=16, steps=30, learning_rate=1e-2)


def fused_head(x: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
    return jaxgemm.linear_cross_entropy(x, head, labels, transpose_b=True, ignore_index=IGNORED)


def plain_head(x: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (x @ head.T).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
    return losses.mean(where=labels != IGNORED)


def normalised(x: jax.Array, gain: jax.Array) -> jax.Array:
    mean_square = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
    return (x / jnp.sqrt(mean_square + 1e-6) * gain).astype(x.dtype)


def with_positions(x: jax.Array) -> jax.Array:
    """RoPE turns each pair of a head's features, as a complex number."""
    pairs = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, 2)
    speeds = jnp.logspace(0, -1, pairs.shape[-2], endpoint=False, base=500_000)
    turns = jnp.exp(1j * jnp.outer(jnp.arange(x.shape[1]), speeds))[:, None]
    turned = jax.lax.complex(pairs[..., 0], pairs[..., 1]) * turns
    return jnp.stack([turned.real, turned.imag], -1).reshape(x.shape).astype(x.dtype)


def block(heads: int, x: jax.Array, layer: Any) -> tuple[jax.Array, None]:
    projected = jaxgemm.matmul(normalised(x, layer["attention_gain"]), layer["qkv"])
    q, k, v = jnp.split(projected.reshape(*x.shape[:2], 3 * heads, -1), 3, axis=2)
    way: Literal["cudnn", "xla"] = "cudnn" if jax.default_backend() == "gpu" else "xla"
    attended = jax.nn.dot_product_attention(
        with_positions(q), with_positions(k), v, is_causal=True, implementation=way
    )
    x += jaxgemm.matmul(attended.reshape(x.shape), layer["out"])
    hidden = jaxgemm.gated_matmul(normalised(x, layer["mlp_gain"]), layer["gate"], layer["up"])
    return x + jaxgemm.matmul(hidden, layer["down"]), None


def loss(size: Size, head: Head, weights: Any, tokens: jax.Array, labels: jax.Array) -> jax.Array:
    """The model computes in bfloat16, and its head is its embedding."""
    weights = jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights)
    blocks = functools.partial(block, size.heads)
    x, _ = jax.lax.scan(blocks, weights["embedding"][tokens], weights["layers"])
    return head(normalised(x, weights["gain"]), weights["embedding"], labels)


def initial_weights(size: Size, rng: np.random.Generator) -> Any:
    def small(*shape: int) -> np.ndarray:
        return (rng.random(shape, np.float32) - 0.5) / 16

    count, width, hidden = size.layers, size.width, 3 * size.width
    layers = {name: small(count, width, hidden) for name in ("qkv", "gate", "up")}
    layers |= {"out": small(count, width, width), "down": small(count, hidden, width)}
    layers |= {name: np.ones((count, width), np.float32) for name in ("attention_gain", "mlp_gain")}
    gain = np.ones(width, np.float32)
    return {"embedding": small(size.vocabulary, width), "layers": layers, "gain": gain}


def texts(size: Size, language: int, prompt: int) -> Iterator[Batch]:
    """In each language, a word is followed by the word that is so many places further on."""
    rng = np.random.default_rng(language)
    for _ in range(size.steps):
        starts = rng.integers(size.words, size=(size.sequences, 1))
        places = (starts + language * np.arange(size.length + 1)) % size.words
        text = (places * (size.vocabulary // size.words)).astype(np.int32)
        yield text[:, :-1], np.where(np.arange(size.length) < prompt, IGNORED, text[:, 1:])


def optimizer_for(size: Size) -> Any:
    """Gentle steps keep the loss from spikes, at which last bits would part the twins."""
    rate = optax.warmup_cosine_decay_schedule(0, size.learning_rate, size.steps // 3, size.steps)
    return optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95))


def compiled_step(size: Size, optimizer: Any, state: Any, head: Head) -> Any:
    def step(state: Any, *batch: jax.Array) -> tuple[Any, jax.Array]:
        weights, moments = state
        value, gradients = jax.value_and_grad(loss, 2)(size, head, weights, *batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), value

    batch = jax.ShapeDtypeStruct((size.sequences, size.length), jnp.int32)
    return jax.jit(step, donate_argnums=0).lower(state, batch, batch).compile()


def train(step: Any, state: Any, batches: Iterator[Batch]) -> tuple[Any, list[float], float]:
    """Returns the last state, the losses, and the median seconds of a step."""
    state, losses, seconds = jax.tree.map(jnp.copy, state), [], []
    for batch in batches:
        start = time.perf_counter()
        state, value = jax.block_until_ready(step(state, *batch))
        seconds.append(time.perf_counter() - start)
        losses.append(float(value))
    return state, losses, statistics.median(seconds)


def peak_mib(step: Any) -> float:
    """A step's results take the place of its arguments, so only the temporaries add to those."""
    memory = step.memory_analysis()
    return (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**20


def main(size: Size | None = None) -> None:
    size = size or (SMALL if jax.default_backend() == "gpu" else TINY)
    optimizer = optimizer_for(size)
    weights = jax.device_put(initial_weights(size, np.random.default_rng(0)))
    state = weights, jax.jit(optimizer.init)(weights)
    with ThreadPoolExecutor() as pool:
        compile_with = functools.partial(compiled_step, size, optimizer, state)
        steps = [*pool.map(compile_with, (fused_head, plain_head))]

    (weights, _), _, _ = train(steps[0], state, texts(size, language=1, prompt=0))
    pretrained = weights, state[1]
    runs = (train(x, pretrained, texts(size, 3, prompt=size.length // 4))[1:] for x in steps)
    (ours, our_seconds), (twin, twin_seconds) = runs

    print(f"On {jax.devices()[0].device_kind}\n{'step':8} {'fused':>9} {'plain':>9}")
    for index in sorted({*range(0, size.steps, 3), size.steps - 1}):
        print(f"{index:<8} {ours[index]:9.4f} {twin[index]:9.4f}")
    print(f"ms/step  {1e3 * our_seconds:9.2f} {1e3 * twin_seconds:9.2f}")
    print(f"peak MiB {peak_mib(steps[0]):9.1f} {peak_mib(steps[1]):9.1f}")
    if not np.allclose(ours, twin, rtol=0, atol=TOLERANCE * twin[0]):
        raise SystemExit("The two losses part.")
    if not ours[-1] < ours[0] / 2:
        raise SystemExit("The loss did not fall.")


if __name__ == "__main__":
    main()
