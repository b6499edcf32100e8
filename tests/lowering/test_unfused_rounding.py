"""The steps after a product round as written where XLA runs them, too."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.nn import logsumexp
from jax.sharding import Mesh, NamedSharding

import jaxgemm as jg
from tests import gpu_compiler
from tests.support import integers, spec

FLOAT32 = {"preferred_element_type": jnp.float32}


def remainder(acc):
    """XLA would drop the pair of casts, and give zeros."""
    return acc - jax.jit(lambda x: x.astype(jnp.float16))(acc).astype(jnp.float32)


def unfusable(acc):
    return jnp.cumsum(remainder(acc), 1)


def compile_all():
    def product(epilogue):
        return lambda a, b: jg.matmul(a, b, epilogue=epilogue)

    mesh = Mesh(np.array(gpu_compiler.h100s(8)), ("x",))
    split_k = [spec(256, 256, sharding=NamedSharding(mesh, x)) for x in (P(None, "x"), P("x"))]
    whole = [spec(256, 256)] * 2
    with jg.options(fallback="xla"):
        texts = [gpu_compiler.optimized(product(unfusable), *whole)]
        texts.append(gpu_compiler.optimized(product(remainder), *split_k))
        with jg.options(target="b200"):
            texts.append(gpu_compiler.optimized(product(remainder), *whole))
    return texts


@gpu_compiler.needs_plugin
def test_a_pair_of_casts_survives():
    for text in gpu_compiler.in_own_process(compile_all):
        assert re.search(r"f16\[\d+,\d+\]\S* convert", text.replace("bf16", "")), text


def compile_round_trip():
    def round_trip(x):
        return jg.quantize(x, jnp.float8_e4m3fn, block=(1, 32)).dequantize()

    return gpu_compiler.optimized(round_trip, spec(64, 128, dtype=jnp.float32))


@gpu_compiler.needs_plugin
@pytest.mark.slow
def test_quantize_rounds_where_xla_drops_its_cast():
    assert "mantissa_bits=3" in gpu_compiler.in_own_process(compile_round_trip)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float4_e2m1fn])
def test_a_jitted_round_trip_rounds_as_a_cast_does(dtype):
    grid = np.arange(2 ** jnp.finfo(dtype).bits, dtype=np.uint8).view(dtype).astype(np.float32)
    grid = np.unique(grid[np.isfinite(grid)])
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate([grid, ties, ties * 1.001, ties * 0.999])
    rounded = jax.jit(lambda x: jg.quantize(x, dtype).dequantize())(x)
    np.testing.assert_array_equal(rounded, x.astype(dtype).astype(np.float32))


def logits(q, k):
    return (q @ k.T / math.sqrt(48)).astype(jnp.float32)


def row_sums(q, keys):
    """Attention by blocks. XLA computes the first pass's logits, and a kernel the second's."""
    total = logsumexp(lax.map(lambda k: logsumexp(logits(q, k), 1), keys), 0)

    def weights(k):
        return jnp.exp(logits(q, k) - total[:, None]).astype(jnp.bfloat16)

    return lax.map(weights, keys).astype(jnp.float32).sum((0, 2))


def compile_attention():
    return gpu_compiler.optimized(jg.accelerate(row_sums), spec(1024, 48), spec(4, 512, 48))


@gpu_compiler.needs_plugin
@pytest.mark.slow
def test_xla_divides_by_a_constant_as_a_kernel_does():
    text = gpu_compiler.in_own_process(compile_attention)
    assert " divide(" in text and "constant(0.1445" not in text


@pytest.mark.parametrize("family", [None, "sm80"])
def test_two_passes_agree_on_their_logits(backend, family):
    q, keys = (
        8 * integers(x, jnp.bfloat16, seed) for seed, x in enumerate([(64, 48), (2, 32, 48)])
    )
    with backend.options(family):
        records = jg.explain(jg.accelerate(row_sums), q, keys)
        assert sorted("exp" in (x.rewritten or "") for x in records) == [False, True]
        np.testing.assert_allclose(backend.run(jg.accelerate(row_sums), q, keys), 1, atol=0.01)


STEPS = {
    "a pair of casts": remainder,
    "a pair of constants": lambda x: (x / 7 + 12582912.0) - 12582912.0,
    "a chain of factors": lambda x: x * 0.1 * 0.3,
    "no FMA": lambda x: x * 0.1 - x * 0.7,
    "a reciprocal": lambda x: (x.astype(jnp.bfloat16) / 6.9375).astype(jnp.float32),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_that_no_kernel_fuses(backend, name):
    if name == "no FMA" and not backend.is_hardware:
        pytest.skip("XLA's CPU backend, which runs these steps here, may drop barriers first")

    def explicit(a, b):
        return jg.matmul(a, b, epilogue=lambda x: STEPS[name](x)[::-1], **FLOAT32)

    def accelerated(a, b):
        return STEPS[name](jnp.matmul(a, b, **FLOAT32)).max(0)

    a, b = (np.asarray(45 * integers((32, 32), seed=x) + x + 1, jnp.bfloat16) for x in (0, 1))
    expected = np.asarray(STEPS[name](jnp.asarray(np.float32(a) @ np.float32(b))))
    with backend.options(None), jg.options(fallback="xla"):
        np.testing.assert_array_equal(backend.run(explicit, a, b), expected[::-1])
        np.testing.assert_array_equal(
            backend.run(jg.accelerate(accelerated), a, b), expected.max(0)
        )
