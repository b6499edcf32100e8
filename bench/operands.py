"""Random operands and the check of a result, both on the device."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bench.gemm import Gemm

_MAX_OFFSET = 1 << 16

# These programs are never timed, so XLA need not search for their fastest form.
_UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}

# A gradient is a sum of terms that were each rounded a few times. Their errors are random, and this
# bounds the largest among many millions.
_GRADIENT_ROUNDINGS = 12

Draw = Callable[[], tuple[jax.Array, ...]]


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
        starts = [0, *itertools.accumulate(x.size for x in gemm.operands[:-1])]

        def cut(values: jax.Array, start: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            flat = lax.dynamic_slice_in_dim(values, start, like.size)
            return flat.reshape(like.shape).astype(like.dtype)

        def draw(values: jax.Array, offset: jax.Array) -> tuple[jax.Array, ...]:
            places = zip(starts, gemm.operands, strict=True)
            return tuple(cut(values, offset + start, like) for start, like in places)

        compiled = jax.jit(draw).lower(self._values, np.int32(0)).compile(_UNTUNED)
        return lambda: compiled(self._values, self._rng.integers(_MAX_OFFSET, dtype=np.int32))


class Verdict(NamedTuple):
    wrong: int  # How many elements are further from the reference than rounding can explain.
    error: float  # The norm of the difference over the norm of the reference, in the worst output.


Check = Callable[..., Verdict]  # Of the operands, followed by what was computed from them.


def compile_check(gemm: Gemm) -> Check:
    """Compares every element of every output with plain JAX in float32, on N(0, 1) operands."""

    def compare(out: jax.Array, reference: jax.Array) -> tuple[jax.Array, jax.Array]:
        difference = jnp.abs(out.astype(jnp.float32) - reference)
        close = difference <= _tolerance(gemm, reference)  # False for NaN.
        return jnp.sum(~close), jnp.sqrt(jnp.sum(difference**2) / jnp.sum(reference**2))

    def check(operands: Sequence[jax.Array], outputs: Sequence[jax.Array]) -> Any:
        references = gemm.with_jnp(precision="highest")(*(x.astype(jnp.float32) for x in operands))
        return list(map(compare, outputs, jax.tree.leaves(references)))

    compiled = jax.jit(check).lower(gemm.operands, gemm.outputs).compile(_UNTUNED)

    def verdict(*arrays: Any) -> Verdict:
        wrong, errors = zip(*compiled(arrays[:-1], tuple(jax.tree.leaves(arrays[-1]))), strict=True)
        return Verdict(sum(map(int, wrong)), max(map(float, errors)))

    return verdict


def _tolerance(gemm: Gemm, reference: jax.Array) -> jax.Array:
    rounding = float(jnp.finfo(gemm.dtype).eps) / 2
    if gemm.layer is None:
        # Sums are of the order of sqrt(K). Tensor cores truncate them at every step, so that their
        # errors add up rather than cancel.
        return rounding * jnp.abs(reference) + gemm.k**0.5 * (gemm.k + 256) * 2.0**-24
    # A layer's error does not shrink with its result, as in the tail of a GELU or where terms
    # cancel. So one rounding of a typical element is allowed besides two of the element itself.
    typical = jnp.sqrt(jnp.mean(reference**2))
    roundings = _GRADIENT_ROUNDINGS if gemm.backward else 1
    return rounding * (2 * jnp.abs(reference) + roundings * typical)
