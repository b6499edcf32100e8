"""A mixture-of-experts layer alone: a router, a sort, a gather, SwiGLU and a weighted sum.

XLA's `lax.ragged_dot` copies the rows once for each expert, which no GPU has room for at these
sizes. So the plain side pads each expert's rows to a capacity that drops none, and uses an einsum.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bench.programs import torch_experts
from bench.programs.draw import Draw
from bench.programs.program import Program, Step

_CAPACITY = 1.5  # This is the room for each expert, as a multiple of the mean.

RaggedDot = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True)
class Shape:
    tokens: int
    width: int
    hidden: int  # The width of one expert.
    experts: int
    top: int


_TINY = Shape(tokens=96, width=16, hidden=8, experts=4, top=2)
_QWEN = Shape(16384, 2048, 768, 128, 8)  # These are the sizes of Qwen3-30B-A3B.
_MIXTRAL = Shape(16384, 4096, 14336, 8, 2)
# SonicMoE publishes its throughput at these.
_SONIC = (
    Shape(24576, 1536, 256, 128, 8),
    Shape(24576, 1536, 1024, 32, 2),
    Shape(32768, 4096, 512, 128, 8),
    Shape(32768, 4096, 1024, 64, 4),
)


def _route(weights: Any, x: jax.Array, top: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each token's shares, the order that sorts its choices, and the groups' sizes."""
    logits = jnp.dot(x, weights["router"], preferred_element_type=jnp.float32)
    best, chosen = lax.top_k(logits, top)
    sizes = jnp.bincount(chosen.ravel(), length=logits.shape[1])
    return jax.nn.softmax(best).astype(x.dtype), jnp.argsort(chosen.ravel()), sizes


def adding(dot: RaggedDot, top: int, weights: Any, x: jax.Array) -> jax.Array:
    """Has one weight for the gate and the up projection, and adds each row to its token."""
    shares, order, sizes = _route(weights, x, top)
    token = order // top
    gate, up = jnp.split(dot(x[token], weights["gate_up"], sizes), 2, axis=-1)
    rows = dot(jax.nn.silu(gate) * up, weights["down"], sizes)
    return jnp.zeros_like(x).at[token].add((rows * shares.ravel()[order, None]).astype(x.dtype))


def unsorting(dot: RaggedDot, top: int, weights: Any, x: jax.Array) -> jax.Array:
    """Has two weights, repeats the tokens, and puts the rows back in order, as MaxText does."""
    shares, order, sizes = _route(weights, x, top)
    rows = jnp.take(jnp.repeat(x, top, axis=0), order, axis=0)
    gate, up = (dot(rows, weights[name], sizes) for name in ("gate", "up"))
    rows = dot(jax.nn.silu(gate) * up, weights["down"], sizes)
    by_token = jnp.take(rows, jnp.argsort(order), axis=0).reshape(*shares.shape, -1)
    return jnp.einsum("tkd,tk->td", by_token, shares).astype(x.dtype)


def _padded_dot(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    experts, starts = len(sizes), jnp.cumsum(sizes) - sizes
    places = jnp.arange(round(_CAPACITY * len(rows) / experts))
    sources = jnp.where(places < sizes[:, None], starts[:, None] + places, len(rows))
    out = jnp.einsum("gmk,gkn->gmn", jnp.take(rows, sources, axis=0, fill_value=0), weights)
    expert = jnp.repeat(jnp.arange(experts), sizes, total_repeat_length=len(rows))
    return out.at[expert, jnp.arange(len(rows)) - starts[expert]].get(mode="fill")


def _widened_dot(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """Returns float32. Otherwise XLA may add up each share's gradient in bfloat16, term by term,
    which errs by 5% or more."""
    return _padded_dot(rows.astype(weights.dtype), weights, sizes).astype(jnp.float32)


def _balanced_dot(rows: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
    """Gives each expert as many rows, whatever the router chose. Its values are not the layer's."""
    batch = rows.reshape(len(sizes), -1, rows.shape[1])
    return jnp.einsum("gmk,gkn->gmn", batch, weights).reshape(len(rows), -1)


def _with_gradients(layer: Step, weights: Any, x: jax.Array, cotangent: jax.Array) -> Any:
    out, pull_back = jax.vjp(layer, weights, x)
    return out, pull_back(cotangent)


def _program(layer: Step, shape: Shape, has_gradients: bool, tiny: bool) -> Program:
    shape = _TINY if tiny else shape
    firsts = {"gate_up": 2} if layer is adding else {"gate": 1, "up": 1}

    def arguments(draw: Draw) -> tuple[Any, ...]:
        def matrices(*sizes: int) -> jax.Array:
            return draw.normal(*sizes, dtype=jnp.bfloat16, deviation=sizes[-2] ** -0.5)

        weights = {
            "router": matrices(shape.width, shape.experts),
            **{
                x: matrices(shape.experts, shape.width, n * shape.hidden) for x, n in firsts.items()
            },
            "down": matrices(shape.experts, shape.hidden, shape.width),
        }
        rows = functools.partial(draw.normal, shape.tokens, shape.width, dtype=jnp.bfloat16)
        return (weights, rows(), rows()) if has_gradients else (weights, rows())

    def step(dot: RaggedDot) -> Step:
        forward = functools.partial(layer, dot, shape.top)
        return functools.partial(_with_gradients, forward) if has_gradients else forward

    forward_flops = 6 * shape.tokens * shape.top * shape.width * shape.hidden
    return Program(
        step(_padded_dot),
        arguments,
        to_accelerate=step(lax.ragged_dot),
        reference=step(_widened_dot),
        balanced=step(_balanced_dot),
        by_pytorch=functools.partial(torch_experts.call, shape.top),
        flops=forward_flops * (3 if has_gradients else 1),
    )


added = functools.partial(_program, adding, _QWEN, True)
mixtral = functools.partial(_program, adding, _MIXTRAL, True)
unsorted = functools.partial(_program, unsorting, _QWEN, True)
(
    sonic_1_forward,
    sonic_1,
    sonic_2_forward,
    sonic_2,
    sonic_3_forward,
    sonic_3,
    sonic_4_forward,
    sonic_4,
) = (
    functools.partial(_program, adding, shape, has_gradients)
    for shape in _SONIC
    for has_gradients in (False, True)
)
