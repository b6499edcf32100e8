"""The steps that are timed: their models, their sizes and their bars."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bench.models import llama

_WEIGHT_DEVIATION = 0.02
_SHIFT = 10007  # Between the arrays that are cut from one draw. A prime, so that no rows line up.


@dataclass(frozen=True)
class Step:
    """`function` returns a loss and its gradients, or else logits and its new last argument."""

    function: Callable[..., Any]
    arguments: Callable[[], tuple[Any, ...]]  # To be jitted.
    is_decoding: bool = False


@dataclass(frozen=True)
class Workload:
    build: Callable[[], Step]
    bar: float
    # A last bit can send a token to another expert, which changes all that the token contributes.
    # This gives parameters under which it cannot, for a closer comparison.
    pin_routing: Callable[[Any], Any] | None = None


def gpt2_training(size: str, batch: int) -> Step:
    from examples import gpt2  # Only this one needs Flax.

    config = gpt2.SIZES[size]
    types = jax.eval_shape(functools.partial(gpt2.initial_parameters, config))
    return _training(gpt2.loss, config, types, batch)


def llama_training(config: llama.Config, batch: int) -> Step:
    return _training(llama.loss, config, llama.parameter_types(config, jnp.float32), batch)


def llama_decoding(config: llama.Config, batch: int) -> Step:
    def arguments() -> tuple[Any, ...]:
        parameters = _draw(llama.parameter_types(config, jnp.bfloat16), _WEIGHT_DEVIATION)
        caches = _draw(llama.cache_types(config, batch), 1)
        return parameters, _tokens(config, (batch,)), jnp.int32(config.context - 1), caches

    return Step(functools.partial(llama.decode, config), arguments, is_decoding=True)


def without_routers(parameters: Any) -> Any:
    """All scores are then exactly 0, and every token goes to the first experts."""
    layers = [layer | {"router": jnp.zeros_like(layer["router"])} for layer in parameters["layers"]]
    return parameters | {"layers": layers}


def _training(loss: Callable[..., jax.Array], config: Any, types: Any, batch: int) -> Step:
    def arguments() -> tuple[Any, ...]:
        return _draw(types, _WEIGHT_DEVIATION), _tokens(config, (batch, config.context + 1))

    return Step(jax.value_and_grad(functools.partial(loss, config)), arguments)


def _tokens(config: Any, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.randint(jax.random.key(0), shape, 0, config.vocabulary)


def _draw(types: Any, deviation: float) -> Any:
    """Normal arrays, around 1 for a norm's scale. A draw for each would be slow to compile."""
    leaves, tree = jax.tree.flatten_with_path(types)
    size = max(x.size for _, x in leaves) + _SHIFT * len(leaves)
    pool = lax.optimization_barrier(deviation * jax.random.normal(jax.random.key(1), (size,)))

    def cut(index: int, path: Any, x: Any) -> jax.Array:
        values = lax.slice_in_dim(pool, index * _SHIFT, index * _SHIFT + x.size).reshape(x.shape)
        return (values + 1 if "scale" in jax.tree_util.keystr(path) else values).astype(x.dtype)

    return jax.tree.unflatten(tree, [cut(index, *leaf) for index, leaf in enumerate(leaves)])


_DENSE = llama.Config(
    vocabulary=32768, context=2048, width=2048, hidden=8192, heads=32, kv_heads=8, layers=4
)
_MIXTURE = llama.Config(
    vocabulary=32768,
    context=2048,
    width=1024,
    hidden=3584,
    heads=8,
    kv_heads=2,
    layers=4,
    experts=8,
)

WORKLOADS = {
    "gpt2": Workload(functools.partial(gpt2_training, "124M", batch=16), bar=1.15),
    "moe": Workload(
        functools.partial(llama_training, _MIXTURE, batch=4), bar=3, pin_routing=without_routers
    ),
    "llama": Workload(functools.partial(llama_training, _DENSE, batch=4), bar=1),
    "llama-decode": Workload(functools.partial(llama_decoding, _DENSE, batch=8), bar=1),
}
