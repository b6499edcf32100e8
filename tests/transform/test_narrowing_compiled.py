"""What XLA's GPU compiler makes of a function that quantizes."""

import re
from unittest import mock

import jax
import pytest

import jaxgemm as jg
from jaxgemm.transform.accelerate.narrowing import ordering
from tests import gpu_compiler
from tests.support import spec
from tests.transform.test_accelerate_narrowing import (
    MODELS,
    PLACES,
    block,
    block_arguments,
    squared,
)

TOKENS, HIDDEN, WIDTH = 8192, 6144, 2048


def unrolled(layers, x):
    for weights in layers:
        x = block(weights, x)
    return x


def programs():
    weights, x = block_arguments(spec, TOKENS, HIDDEN, WIDTH)
    yield "unrolled", unrolled, ([weights] * 3, x)
    for name in ("scan", "scan of remat"):
        yield name, MODELS[name][0], block_arguments(spec, TOKENS, HIDDEN, WIDTH, 3)


def findings():
    """For each program, the scratch over plain JAX's, and XLA's own kernels on hidden arrays."""
    found = {}
    for name, fn, args in programs():
        loss = squared(fn)
        # Autotuning gives products of this size to cuBLAS.
        plain = gpu_compiler.compiled(
            jax.grad(loss, (0, 1)), *args, xla_gpu_enable_triton_gemm=False
        )
        for where, place in PLACES.items():
            with jg.options(target="h100"):
                ours = gpu_compiler.compiled(place(loss, "fp8"), *args)
            sizes = [x.memory_analysis().temp_size_in_bytes for x in (ours, plain)]
            hidden = rf"= \(?\w+\[(?:{TOKENS}|2,{TOKENS // 2}),{HIDDEN}\]\S* fusion\(.*kind=k[LI]"
            found[f"{name} {where}"] = sizes[0] / sizes[1], re.findall(hidden, ours.as_text())
    return found


@pytest.mark.slow
@gpu_compiler.needs_plugin
def test_memory_is_at_most_plains_and_xla_computes_no_hidden_array():
    found = gpu_compiler.in_own_process(findings)
    if jax.__version_info__ < (0, 11):  # There, this scan saves all that it does in plain JAX.
        assert found.pop("scan inside grad")[0] < 1.01
    ratios, fusions = zip(*found.values(), strict=True)
    assert max(ratios) <= 1 and not any(fusions)


def bytes_saved_by_order():
    """For each hidden value of a block whose cotangent is given, so nothing needs its result."""

    def step(weights, x, cotangent):
        y, pull_back = jax.vjp(block, weights, x)
        return y, pull_back(cotangent)

    def scratch():
        weights, x = block_arguments(spec, TOKENS, HIDDEN, WIDTH)
        with jg.options(target="h100"):
            program = gpu_compiler.compiled(jg.accelerate(step, quantize="fp8"), weights, x, x)
        return program.memory_analysis().temp_size_in_bytes

    with mock.patch.object(ordering, "kept", list):
        unordered = scratch()
    return (unordered - scratch()) / (TOKENS * HIDDEN)


@pytest.mark.slow
@gpu_compiler.needs_plugin
def test_the_activation_is_freed_before_its_cotangents_are_written():
    assert gpu_compiler.in_own_process(bytes_saved_by_order) >= 1
