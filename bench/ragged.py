"""The product of a mixture-of-experts layer, in which each group of rows meets its own weights."""

import functools
import math
import random
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgemm
from bench.gemm import Gemm, Product
from bench.layers import LAYERS
from bench.storage import Operand

_SIDES = ("lhs", "rhs")


@functools.cache
def routed(rows: int, experts: int) -> np.ndarray:
    """Returns group sizes as an imperfectly balanced router gives them, the same on every run.

    Each expert has a log-normal popularity with a sigma of 0.5, so the busiest of 64 gets about
    three times the mean. Each row then picks one expert by popularity, and none is dropped.
    """
    rng = random.Random(0)
    popularity = [rng.lognormvariate(0, 0.5) for _ in range(experts)]
    picks = rng.choices(range(experts), popularity, k=rows)
    return np.bincount(picks, minlength=experts).astype(np.int32)


@dataclass(frozen=True, kw_only=True)
class RaggedGemm(Gemm):
    """M, N and K are those of the forward product. The last operand is the groups' sizes."""

    experts: int
    # "lhs" or "rhs": only that gradient is computed, from a cotangent that precedes the sizes.
    gradient: str | None = None

    def __post_init__(self) -> None:
        assert not (self.transpose_a or self.backward) and self.batch == self._products == 1
        assert not (self.gradient and (self.layer or self.storage))

    def __str__(self) -> str:
        gradient = f" d {self.gradient}" if self.gradient else ""
        return f"{self.experts} groups {super().__str__()}{gradient}"

    @property
    def sizes(self) -> np.ndarray:
        return routed(self.m, self.experts)

    @property
    def forward(self) -> "RaggedGemm":
        return replace(self, gradient=None)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        a, b, *inputs = super().shapes
        return (a, (self.experts, *b), *inputs, *[self.result.shape] * bool(self.gradient))

    @property
    def outputs(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (self.operands[_SIDES.index(self.gradient)] if self.gradient else self.result,)

    @property
    def bytes_moved(self) -> int:
        return self.forward.bytes_moved if self.gradient else super().bytes_moved

    @property
    def longest_k(self) -> int:
        return {None: self.k, "lhs": self.n, "rhs": int(self.sizes.max())}[self.gradient]

    @property
    def unevenness(self) -> float:
        return math.sqrt(self.longest_k / self.sizes.mean()) if self.gradient == "rhs" else 1

    def encode(self, *values: jax.Array) -> tuple[Operand, ...]:
        return (*super().encode(*values), jnp.asarray(self.sizes))

    def with_jaxgemm(self, **keywords: Any) -> Product:
        keywords |= {"transpose_b": self.transpose_b, "precision": self.precision}
        keywords["epilogue"] = LAYERS[self.layer].function if self.layer else None

        def product(a: jax.Array, b: Operand, *rest: jax.Array) -> jax.Array:
            return jaxgemm.ragged_dot(a, b, rest[-1], epilogue_args=rest[:-1], **keywords)

        def gradient(a: jax.Array, b: jax.Array, dy: jax.Array, sizes: jax.Array) -> jax.Array:
            _, pull_back = jax.vjp(lambda a, b: product(a, b, sizes), a, b)
            return pull_back(dy)[self.gradient == "rhs"]  # JAX drops the two unused products.

        return gradient if self.gradient else product

    def with_jnp(self, multiply: Product = lax.ragged_dot) -> Product:
        """Returns the forward product. `multiply` takes the sizes too."""

        def product(a: jax.Array, b: jax.Array, *rest: jax.Array) -> jax.Array:
            out = multiply(a, b.mT if self.transpose_b else b, rest[-1], precision=self.precision)
            return LAYERS[self.layer].function(out, *rest[:-1]) if self.layer else out

        return product

    def reference(self) -> Product:
        """Loops over the groups, with a window of rows as tall as the tallest. `lax.ragged_dot`
        would multiply every row by every expert."""
        sizes = self.sizes
        starts, height = (np.cumsum(sizes) - sizes).astype(np.int32), int(sizes.max())

        def window(x: jax.Array, start: jax.Array) -> jax.Array:
            return jnp.take(x, start + np.arange(height, dtype=np.int32), axis=0, fill_value=0)

        def multiply(a: jax.Array, b: jax.Array, *_: Any, precision: None = None) -> jax.Array:
            def write(out: jax.Array, group: Any) -> tuple[jax.Array, None]:
                start, matrix = group  # The next group overwrites the rows past this one's end.
                return lax.dynamic_update_slice_in_dim(
                    out, window(a, start) @ matrix, start, 0
                ), None

            out = jnp.zeros((self.m + height, b.shape[2]), jnp.result_type(a, b))
            return lax.scan(write, out, (starts, b))[0][: self.m]

        def gradient(a: jax.Array, b: jax.Array, dy: jax.Array, _: jax.Array) -> jax.Array:
            if self.gradient == "lhs":
                return multiply(dy, b if self.transpose_b else b.mT)

            def of_group(group: Any) -> jax.Array:
                start, size = group
                rows = jnp.where(np.arange(height)[:, None] < size, window(a, start), 0)
                product = rows.T @ window(dy, start)
                return product.T if self.transpose_b else product

            return lax.map(of_group, (starts, sizes))

        return gradient if self.gradient else self.with_jnp(multiply)
