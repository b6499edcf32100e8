"""Random operands, made on the device."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench.gemm import Gemm
from bench.storage import Operand

_MAX_OFFSET = 1 << 16
_MOST_VALUES = 2**31 - 2 * _MAX_OFFSET  # Indices have 32 bits. Operands that need more overlap.
_IMAGINARY_SHIFT = 1_000_003  # It is a prime, and so neither within a row nor whole rows.

# With these options, XLA does not search for the fastest form of a program that is never timed.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

Draw = Callable[[], tuple[Operand, ...]]


class Pool:
    """One buffer of N(0, 1) values that all operands are cut from, because compiling a random
    generator for each shape takes longer than measuring it."""

    def __init__(self, gemms: Iterable[Gemm]) -> None:
        size = _MAX_OFFSET + min(max(sum(map(math.prod, x.shapes)) for x in gemms), _MOST_VALUES)

        def generate() -> jax.Array:
            return jax.random.normal(jax.random.key(0), (size,), jnp.float32)

        self._values = jax.jit(generate, compiler_options=UNTUNED)().block_until_ready()
        self._rng = np.random.default_rng(0)

    def compile_draw(self, gemm: Gemm) -> Draw:
        """Each draw starts at another offset, so a stale buffer never holds the right result."""
        sizes = [*map(math.prod, gemm.shapes)]
        ends = (min(end, _MOST_VALUES) for end in itertools.accumulate(sizes))
        starts = [end - size for end, size in zip(ends, sizes, strict=True)]

        def cut(values: jax.Array, start: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            flat = lax.dynamic_slice_in_dim(values, start, math.prod(shape))
            if gemm.dtype == "complex64":  # Other elements are the imaginary parts.
                flat = lax.complex(flat, jnp.roll(flat, _IMAGINARY_SHIFT))
            return (_widened(flat) if gemm.dtype == "float64" else flat).reshape(shape)

        def draw(values: jax.Array, offset: jax.Array) -> tuple[Operand, ...]:
            places = zip(starts, gemm.shapes, strict=True)
            return gemm.encode(*(cut(values, offset + start, shape) for start, shape in places))

        with gemm.dtypes_enabled():
            compiled = jax.jit(draw).lower(self._values, np.int32(0)).compile(UNTUNED)
        return lambda: compiled(self._values, self._rng.integers(_MAX_OFFSET, dtype=np.int32))


def _widened(x: jax.Array) -> jax.Array:
    """Converts float32 to float64, with other elements to fill the low bits."""
    wide = x.astype(jnp.float64)
    return wide * (1 + 2.0**-24 * wide[::-1])
