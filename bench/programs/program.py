"""What the benchmark needs to know of a program, and the parts that many programs share."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import optax

import jaxgemm
from bench.programs.draw import Draw, shaped
from jaxgemm import target

Step = Callable[..., Any]

_FLAX_TOLERANCE = 0.15  # Its cotangents are e5m2, which has one bit less than e4m3.


@dataclass(frozen=True)
class Program:
    step: Step
    arguments: Callable[[Draw], tuple[Any, ...]]
    # The first argument is then donated, and the step returns its successor and one other result.
    has_state: bool = False
    by_matmul: Step | None = None  # The same step, with jaxgemm's functions for its products.
    fused: Step | None = None  # That again, with the steps around the products handed to them.
    quantized: Step | None = None  # The same step on quantized weights.
    # Each of these values of `accelerate`'s argument is a side, whose results may differ so much.
    quantize: Mapping[Any, float] = field(default_factory=dict)
    by_flax: Step | None = None  # The same step with Flax's fp8 products.
    to_accelerate: Step | None = None  # What `accelerate` gets, if XLA alone cannot run it.
    reference: Step | None = None  # The sides are checked against this, if plain is too inexact.
    # These two are peers, and are timed but not checked: the step on equal groups, and a function
    # that takes the arguments and returns a call of PyTorch.
    balanced: Step | None = None
    by_pytorch: Callable[..., Callable[[], Any]] | None = None
    flops: int | None = None  # The arithmetic of its products, if its throughput is to be shown.
    # This makes a function of arrays alone from a step that takes a library's objects.
    as_function: Callable[[Step], Step] = lambda step: step
    tolerance: float = 0.05  # Each result may differ from plain JAX's by this share.
    loss_tolerance: float = 0.01  # A scalar may differ by this share.
    unchecked: str | None = None  # A pattern for the names of results that rounding decides.
    # A last bit can send a token to another expert, which changes all that the token contributes.
    # This gives a first argument under which it cannot, and the results are checked with that.
    pin_routing: Callable[[Any], Any] | None = None

    @functools.cached_property
    def sides(self) -> dict[str, Step]:
        """The functions to jit and compare."""
        accelerated = functools.partial(jaxgemm.accelerate, self.to_accelerate or self.step)
        steps = {
            "plain": self.step,
            "accelerated": accelerated(),
            "matmul": self.by_matmul,
            "fused": self.fused,
            "quantized": self.quantized,
            **{x: accelerated(quantize=x) for x in self.quantize if _runs(x)},
            "flax-fp8": self.by_flax if _runs("fp8") else None,
            "balanced": self.balanced,
        }
        return {name: self.as_function(step) for name, step in steps.items() if step}

    def tolerance_of(self, side: str) -> float:
        return {**self.quantize, "flax-fp8": _FLAX_TOLERANCE}.get(side, self.tolerance)

    @functools.cached_property
    def draw(self) -> Any:
        """A jitted function that gives the same arguments at each call."""
        return jax.jit(lambda: self.arguments(Draw()))

    @property
    def types(self) -> tuple[Any, ...]:
        return jax.tree.map(lambda x: shaped(*x.shape, dtype=x.dtype), self.draw.eval_shape())

    @property
    def donated(self) -> tuple[int, ...]:
        return (0,) if self.has_state else ()


def _runs(quantize: str) -> bool:
    card = target.known(None, jax.devices()[0].client)
    return quantize != "fp8" or card is None or card.multiplies_float8


def training(
    loss: Step, optimizer: Any, arguments: Callable[[Draw], tuple[Any, ...]], **fields: Any
) -> Program:
    """Builds a step of an Optax optimizer. `arguments` draws those of `loss`, parameters first.

    The optimizer should keep a momentum, since that is where a wrong gradient shows.
    """

    def step(state: Any, *batch: Any) -> tuple[Any, jax.Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(loss)(parameters, *batch)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    def with_moments(draw: Draw) -> tuple[Any, ...]:
        parameters, *batch = arguments(draw)
        return (parameters, optimizer.init(parameters)), *batch

    return Program(step, with_moments, has_state=True, **fields)


def mlp_types(widths: Sequence[int]) -> list[dict[str, Any]]:
    pairs = itertools.pairwise(widths)
    return [{"w": shaped(before, after), "b": shaped(after)} for before, after in pairs]


def mlp(layers: Any, x: jax.Array, activation: Step, matmul: Step = jax.numpy.matmul) -> jax.Array:
    *hidden, last = layers
    for layer in hidden:
        x = activation(matmul(x, layer["w"]) + layer["b"])
    return matmul(x, last["w"]) + last["b"]


def attention_implementation() -> Literal["cudnn", "xla"]:
    """JAX cannot trace cuDNN's attention without a GPU."""
    return "cudnn" if jax.default_backend() == "gpu" else "xla"
