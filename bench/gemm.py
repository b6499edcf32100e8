"""A product to measure: its stored operands, and the functions that compute it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import jaxgemm
from bench.layers import LAYERS

# T marks an operand that is stored transposed: A first, then B.
LAYOUTS = ("NN", "NT", "TN", "TT")

Product = Callable[..., Any]  # From a Gemm's operands to its result.


@dataclass(frozen=True)
class Gemm:
    m: int
    n: int
    k: int
    layout: str = "NN"
    dtype: str = "bfloat16"
    batch: int = 1  # More than one is mapped with `vmap`, over all operands.
    layer: str | None = None  # The name of what is computed from the product, in `LAYERS`.
    backward: bool = False  # Also the gradients of all operands, given the result's.

    def __str__(self) -> str:
        words = (
            self.batch > 1 and f"{self.batch} of",
            f"{self.m}x{self.n}x{self.k} {self.layout}",
            self.dtype != "bfloat16" and self.dtype.replace("float", "f"),
            self.layer,
            self.backward and "vjp",
        )
        return " ".join(word for word in words if isinstance(word, str))

    @property
    def transpose_a(self) -> bool:
        return self.layout[0] == "T"

    @property
    def transpose_b(self) -> bool:
        return self.layout[1] == "T"

    @property
    def operands(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """A, each B, the layer's inputs, and for a backward pass the result's cotangent."""
        a = self._stored(self.k, self.m) if self.transpose_a else self._stored(self.m, self.k)
        b = self._stored(self.n, self.k) if self.transpose_b else self._stored(self.k, self.n)
        kinds = LAYERS[self.layer].inputs if self.layer else ()
        inputs = (self._stored(self.n) if kind == "row" else self.result for kind in kinds)
        return (a, *[b] * self._products, *inputs, *[self.result] * self.backward)

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return self._stored(self.m, self.n)

    @property
    def outputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The result, and any gradients."""
        return (self.result, *self.operands[:-1]) if self.backward else (self.result,)

    @property
    def flops(self) -> int:
        passes = 3 if self.backward else 1
        return 2 * passes * self._products * self.batch * self.m * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        """The least that any kernel reads and writes."""
        return sum(x.size * x.dtype.itemsize for x in (*self.operands, *self.outputs))

    def with_jaxgemm(self, **keywords: Any) -> Product:
        keywords |= {"transpose_a": self.transpose_a, "transpose_b": self.transpose_b}

        def product(a: jax.Array, b: jax.Array, *rest: jax.Array) -> jax.Array:
            if self.layer is None:
                return jaxgemm.matmul(a, b, **keywords)
            layer = LAYERS[self.layer]
            if layer.gated:
                return jaxgemm.gated_matmul(a, b, *rest, activation=layer.function, **keywords)
            return jaxgemm.matmul(a, b, epilogue=layer.function, epilogue_args=rest, **keywords)

        return self._transformed(product)

    def with_jnp(self, **keywords: Any) -> Product:
        def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.matmul(
                a.T if self.transpose_a else a, b.T if self.transpose_b else b, **keywords
            )

        def product(a: jax.Array, b: jax.Array, *rest: jax.Array) -> jax.Array:
            if self.layer is None:
                return matmul(a, b)
            layer = LAYERS[self.layer]
            if layer.gated:
                return layer.function(matmul(a, b)) * matmul(a, *rest)
            return layer.function(matmul(a, b), *rest)

        return self._transformed(product)

    @property
    def _products(self) -> int:
        return 2 if self.layer and LAYERS[self.layer].gated else 1

    def _transformed(self, product: Product) -> Product:
        mapped = jax.vmap(product) if self.batch > 1 else product
        return _with_gradients(mapped) if self.backward else mapped

    def _stored(self, *shape: int) -> jax.ShapeDtypeStruct:
        batch = (self.batch,) if self.batch > 1 else ()
        return jax.ShapeDtypeStruct(batch + shape, jnp.dtype(self.dtype))


def _with_gradients(product: Product) -> Product:
    """The cotangent is an operand, as in the middle of a model, so that no loss is timed."""

    def forward_and_backward(*operands: jax.Array) -> tuple[jax.Array, ...]:
        result, pull_back = jax.vjp(product, *operands[:-1])
        return (result, *pull_back(operands[-1]))

    return forward_and_backward


def cube(size: int, layout: str = "NN", dtype: str = "bfloat16", batch: int = 1) -> Gemm:
    return Gemm(size, size, size, layout, dtype, batch)
