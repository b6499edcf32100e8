"""Random operands and the check of a result, both on the device."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench.gemm import Gemm

_MAX_OFFSET = 1 << 16

# These programs are never timed, so XLA need not search for their fastest form.
_UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

Draw = Callable[[], tuple[jax.Array, jax.Array]]


class Pool:
    """One buffer of N(0, 1) values that all operands are cut from, because compiling a random
    generator for each shape takes longer than measuring it."""

    def __init__(self, gemms: Iterable[Gemm]) -> None:
        size = _MAX_OFFSET + max(sum(x.size for x in gemm.operands) for gemm in gemms)

        # Drawn in 16 bits, the values would be too few to toggle a tensor core as real data do.
        def generate() -> jax.Array:
            return jax.random.normal(jax.random.key(0), (size,), jnp.float32).astype(jnp.float16)

        self._values = jax.jit(generate, compiler_options=_UNTUNED)().block_until_ready()
        self._rng = np.random.default_rng(0)

    def compile_draw(self, gemm: Gemm) -> Draw:
        """Each draw starts at another offset, so a stale buffer never holds the right result."""
        a, b = gemm.operands

        def cut(values: jax.Array, start: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            flat = lax.dynamic_slice_in_dim(values, start, like.size)
            return flat.reshape(like.shape).astype(like.dtype)

        def draw(values: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
            return cut(values, offset, a), cut(values, offset + a.size, b)

        compiled = jax.jit(draw).lower(self._values, np.int32(0)).compile(_UNTUNED)
        return lambda: compiled(self._values, self._rng.integers(_MAX_OFFSET, dtype=np.int32))


class Verdict(NamedTuple):
    wrong: int  # How many elements are further from the reference than rounding can explain.
    error: float  # The norm of the difference over the norm of the reference.


Check = Callable[[jax.Array, jax.Array, jax.Array], Verdict]


def compile_check(gemm: Gemm) -> Check:
    """Compares every element of a result with the float32 product of the same N(0, 1) operands."""
    rounding = float(jnp.finfo(gemm.dtype).eps) / 2
    # Sums are of the order of sqrt(K). Tensor cores truncate them at every step, so that their
    # errors add up rather than cancel.
    summation = gemm.k**0.5 * (gemm.k + 256) * 2.0**-24

    def check(a: jax.Array, b: jax.Array, out: jax.Array) -> tuple[jax.Array, jax.Array]:
        reference = gemm.with_jnp(precision="highest")(a.astype(jnp.float32), b.astype(jnp.float32))
        difference = jnp.abs(out.astype(jnp.float32) - reference)
        close = difference <= rounding * jnp.abs(reference) + summation  # False for NaN.
        return jnp.sum(~close), jnp.sqrt(jnp.sum(difference**2) / jnp.sum(reference**2))

    compiled = jax.jit(check).lower(*gemm.operands, gemm.result).compile(_UNTUNED)

    def verdict(a: jax.Array, b: jax.Array, out: jax.Array) -> Verdict:
        wrong, error = compiled(a, b, out)
        return Verdict(int(wrong), float(error))

    return verdict
