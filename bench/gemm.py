"""A product to measure: its stored operands, and the functions that compute it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

import jaxgemm

# T marks an operand that is stored transposed: A first, then B.
LAYOUTS = ("NN", "NT", "TN", "TT")

Product = Callable[[jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True)
class Gemm:
    m: int
    n: int
    k: int
    layout: str = "NN"
    dtype: str = "bfloat16"
    batch: int = 1  # More than one is mapped with `vmap`, over both operands.

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch > 1 else ""
        dtype = "" if self.dtype == "bfloat16" else " " + self.dtype.replace("float", "f")
        return f"{batch}{self.m}x{self.n}x{self.k} {self.layout}{dtype}"

    @property
    def transpose_a(self) -> bool:
        return self.layout[0] == "T"

    @property
    def transpose_b(self) -> bool:
        return self.layout[1] == "T"

    @property
    def operands(self) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        return (
            self._stored(self.m, self.k, self.transpose_a),
            self._stored(self.k, self.n, self.transpose_b),
        )

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return self._stored(self.m, self.n, False)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        """The least that any kernel reads and writes."""
        return sum(x.size * x.dtype.itemsize for x in (*self.operands, self.result))

    def with_jaxgemm(self, **keywords: Any) -> Product:
        def product(a: jax.Array, b: jax.Array) -> jax.Array:
            return jaxgemm.matmul(
                a, b, transpose_a=self.transpose_a, transpose_b=self.transpose_b, **keywords
            )

        return self._mapped(product)

    def with_jnp(self, **keywords: Any) -> Product:
        def product(a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.matmul(
                a.T if self.transpose_a else a, b.T if self.transpose_b else b, **keywords
            )

        return self._mapped(product)

    def _mapped(self, product: Product) -> Product:
        return jax.vmap(product) if self.batch > 1 else product

    def _stored(self, rows: int, columns: int, transposed: bool) -> jax.ShapeDtypeStruct:
        batch = (self.batch,) if self.batch > 1 else ()
        matrix = (columns, rows) if transposed else (rows, columns)
        return jax.ShapeDtypeStruct(batch + matrix, jnp.dtype(self.dtype))


def cube(size: int, layout: str = "NN", dtype: str = "bfloat16", batch: int = 1) -> Gemm:
    return Gemm(size, size, size, layout, dtype, batch)
