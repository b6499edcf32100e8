"""The shipped kernels compile for each architecture, with no spill and no serialised wgmma."""

import itertools
import re
from dataclasses import replace

import jax.numpy as jnp
import pytest

import jaxgemm
from bench.gemm import Gemm
from bench.layers import LAYERS
from jaxgemm import target as targets
from jaxgemm.kernels import direct, plan, sm80, sm90
from jaxgemm.runtime import nvrtc
from jaxgemm.transform.explain import lower_dry
from tests.kernels.catalogue import SCALE
from tests.support import problem

LAYOUTS = ("NN", "NT", "TN", "TT")
# Sizes only matter in whether the sm80 family needs its edge checks.
VARIANTS = list(itertools.product((520, 512), (jnp.bfloat16, jnp.float32), LAYOUTS))


def cases(card, configs):
    """Each config in one variant, or in more with JAXGEMM_TEST_SCALE. 16 gives all of them."""
    variants = VARIANTS[:8] if not isinstance(configs[0], sm80.Sm80Config) else VARIANTS
    count = min(round(SCALE), len(variants))
    return [
        pytest.param(card, config, size, dtype, layout, id=f"{card}-{number}-{layout}-{step}")
        for number, config in enumerate(configs)
        if config.refusal(targets.named(card)) is None
        for step in range(count)
        for size, dtype, layout in [variants[(3 * number + step) % len(variants)]]
    ]


def hopper_configs():
    """By default one orientation of each, in turn. It only changes how the output is staged."""
    persistent = [config for config in sm90.CONFIGS if config.persistent]  # The same kernels.
    return persistent if SCALE > 1 else [c for i, c in enumerate(persistent) if i % 4 in (0, 3)]


def assert_compiles_well(launch):
    log = nvrtc.compile_cubin(launch.source, launch.arch).log
    assert re.findall(r"(\d+) bytes (?:stack frame|spill \w+)", log) == ["0", "0", "0"], log
    assert "Potential Performance Loss" not in log and "warning" not in log, log


@pytest.mark.parametrize(
    ("card", "config", "size", "dtype", "layout"),
    [
        *cases("h100", hopper_configs()),
        *cases("h100", sm80.CONFIGS if SCALE > 1 else sm80.CONFIGS[:1]),
        *cases("h100", direct.CONFIGS["sm90"]),
        *cases("rtx4090", direct.CONFIGS["sm80"][:: 1 if SCALE > 1 else 3]),
        *cases("a100", sm80.CONFIGS),
        *cases("rtx3090", sm80.CONFIGS),
        *cases("rtx4090", sm80.CONFIGS[::-1]),
        *cases("rtx5090", sm80.CONFIGS if SCALE > 1 else sm80.CONFIGS[1::3]),
    ],
)
def test_gemm(card, config, size, dtype, layout):
    built = plan.build(problem(size, size, size, layout, dtype), config, targets.named(card))
    assert_compiles_well(built.gemm)


@pytest.mark.parametrize("card", ["h100", "rtx4090"])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_kernel_chosen_for_a_fused_layer(layer, card):
    gemm = Gemm(16384, 3072, 768, layer=layer)
    with jaxgemm.options(target=card):
        (lowered,) = lower_dry(gemm.with_jaxgemm(), gemm.operands, {})
    assert_compiles_well(lowered.decision.plan.gemm)


@pytest.mark.parametrize(
    ("card", "splits", "both"),
    [("h100", 2, True), ("a100", 20, False), ("rtx3090", 2, False), ("rtx5090", 20, True)],
)
def test_repack_and_reduce(card, splits, both):
    config = replace(sm80.CONFIGS[-1], splits=splits, repack_a=True, repack_b=both)
    repack, _, reduce = plan.build(problem(99, 99, 9999), config, targets.named(card)).launches
    assert_compiles_well(repack)
    assert_compiles_well(reduce)
