"""A block's gradients under `accelerate(quantize=...)`, on the emulator and on the GPU."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxgemm as jg
from jaxgemm.transform.accelerate import estimate
from tests.transform.test_accelerate_narrowing import (
    MODELS,
    PLACES,
    block_arguments,
    count_narrow,
    error,
    in_float32,
    normal,
    squared,
)

TOLERANCE = {"fp8": 0.12, "int8": 0.04}


def arguments(tokens, hidden, width, *layers):
    weights, x = block_arguments(normal, tokens, hidden, width, *layers)
    return [normal(*w.shape, seed=i, scale=w.shape[-2] ** -0.5) for i, w in enumerate(weights)], x


def assert_close(gradients, loss, args, name):
    with jax.default_matmul_precision("highest"):
        expected = in_float32(jax.grad(loss, (0, 1)), *args)
    assert max(jax.tree.leaves(jax.tree.map(error, gradients, expected))) < TOLERANCE[name]


@pytest.mark.slow
@pytest.mark.parametrize(("run", "name"), [("sm80", "int8"), ("sm90", "fp8")], indirect=["run"])
def test_a_block_whose_epilogues_quantize(run, name):
    args, loss = arguments(200, 264, 136), squared(MODELS["plain"][0])
    step = PLACES["around grad"](loss, name)
    with mock.patch.object(estimate, "gain_by_quantizing", return_value=1):
        records = jg.explain(step, *args)
        gradients = run(step, *args)
    assert count_narrow(records) == (9, 9)
    assert sum("quantize;" in x.rewritten and not x.unquantized for x in records) >= 2
    assert_close(gradients, loss, args, name)


@pytest.mark.gpu
@pytest.mark.usefixtures("on_kernels")
@pytest.mark.parametrize("name", TOLERANCE)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("model", ["plain", "scan of remat"])
def test_many_waves_of_tiles(model, place, name):
    if name == "fp8" and float(jax.devices()[0].compute_capability) < 8.9:
        pytest.skip("this GPU has no tensor cores for fp8")
    fn, layers = MODELS[model]
    args, loss = arguments(8200, 3080, 1032, *layers), squared(fn)
    step = jax.jit(PLACES[place](loss, name))
    narrow, total = count_narrow(jg.explain(step, *args))
    first, second = (step(*args) for _ in range(2))
    assert narrow == total and jax.tree.all(jax.tree.map(jnp.array_equal, first, second))
    assert_close(first, loss, args, name)
