"""What XLA's GPU compiler, and a GPU, make of the sums that take the place of scatters."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm as jg
from bench.programs.steps import experts
from tests import gpu_compiler
from tests.support import assert_identical, spec

TOKENS, WIDTH, HIDDEN, EXPERTS, TOP = 4096, 512, 128, 16, 8
SHAPES = {
    "router": (WIDTH, EXPERTS),
    "gate_up": (EXPERTS, WIDTH, 2 * HIDDEN),
    **dict.fromkeys(("gate", "up"), (EXPERTS, WIDTH, HIDDEN)),
    "down": (EXPERTS, HIDDEN, WIDTH),
}
LAYERS = experts.adding, experts.unsorting


def step(layer, weights, x, cotangent):
    out, pull_back = jax.vjp(lambda *xs: layer(jax.lax.ragged_dot, TOP, *xs), weights, x)
    return out, pull_back(cotangent)


def fusions():
    """For each layer, the results of XLA's fusions that gather a row for each token."""
    args = {x: spec(*shape) for x, shape in SHAPES.items()}, *[spec(TOKENS, WIDTH)] * 2
    found = []
    for layer in LAYERS:
        text = gpu_compiler.optimized(jg.accelerate(lambda *xs, f=layer: step(f, *xs)), *args)
        bodies = [
            x for x in text.split("\n\n") if re.search(rf"\[{TOKENS},1,{WIDTH}\]\S* gather", x)
        ]
        found.append([re.search(r" -> (.*) \{", x)[1].replace(",1,", ",") for x in bodies])
        assert not re.search(rf",{WIDTH}\]\S* scatter", text)
    return found


@pytest.mark.slow
@gpu_compiler.needs_plugin
def test_each_sum_is_a_fusion_of_its_own_that_stores_only_its_result():
    assert gpu_compiler.in_own_process(fusions) == [[f"bf16[{TOKENS},{WIDTH}]"] * 2] * len(LAYERS)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_kernels")
@pytest.mark.parametrize("layer", LAYERS)
def test_each_run_has_the_same_bits_and_jaxs_values(layer):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.normal(0, shape[-1] ** -0.5, shape), jnp.bfloat16)

    args = {x: normal(*y) for x, y in SHAPES.items()}, normal(TOKENS, WIDTH), normal(TOKENS, WIDTH)
    fast = jax.jit(jg.accelerate(lambda *xs: step(layer, *xs)))
    first = fast(*args)
    for _ in range(5):
        assert_identical(fast(*args), first)
    plain = jax.jit(lambda *xs: step(layer, *xs))(*args)
    for x, y in zip(*(map(np.float32, jax.tree.leaves(z)) for z in (first, plain)), strict=True):
        assert np.linalg.norm(x - y) <= 0.05 * np.linalg.norm(y)  # A near tie may go either way.
