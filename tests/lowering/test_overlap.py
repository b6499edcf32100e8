"""XLA's GPU compiler hides collectives behind our products, as it does behind its own."""

import re
from dataclasses import replace
from itertools import product

import jax
import pytest
from jax import P

import jaxgemm as jg
from jaxgemm.runtime.launch import TARGET
from jaxgemm.target import MIB
from jaxgemm.transform.explain import lower_dry
from tests.gpu_compiler import in_own_process, needs_plugin
from tests.kernels.catalogue import hopper
from tests.lowering.overlap import PROGRAMS, ROUTES, SIZE, compile_program
from tests.scale import thinned
from tests.support import lower_for_cuda, spec

CASES = thinned([*product(PROGRAMS, ROUTES, ("matmul", "accelerate"))], 5)
MATRIX_BYTES = 2 * SIZE * SIZE
# How many matrices more than XLA's own products may be alive. XLA breaks ties in another order, and
# in a loop it may carry the gradients into the next step, to scatter them there.
SPARE_MATRICES = {"data step": 1, "fsdp scan step": 2}

_COLLECTIVE = r" (?:all-gather|all-reduce|reduce-scatter)"
_PRODUCT = r'target="(?:jaxgemm|__cublas)|kind=kCustom, calls=%dynamic-slice-fusion'


def hidden_collectives(hlo):
    """How many have a product between their start and their end."""
    started, hidden = set(), set()
    for line in hlo.splitlines():
        if start := re.search(rf"(%\S+) = .*{_COLLECTIVE}-start\(", line):
            started.add(start[1])
        elif done := re.search(rf"{_COLLECTIVE}-done\((%[^)]+)\)", line):
            started.remove(done[1])
        elif re.search(_PRODUCT, line):
            hidden |= started
    return len(hidden)


def summary(program, route, caller):
    compiled = compile_program(program, route, caller)
    hlo = compiled.as_text()
    calls = [line for line in hlo.splitlines() if f'target="{TARGET}"' in line]
    return {
        "hidden": hidden_collectives(hlo),
        "temporaries": compiled.memory_analysis().temp_size_in_bytes,
        "latencies": [re.findall(r'latency_metadata="(\d+)"', line) for line in calls],
        "counters": sum("u8[4]" in line for line in calls),
        "left over": re.findall(r" conditional\(| get-tuple-element\(.*latency_metadata", hlo),
    }


def compile_all():
    pairs = [[summary(*case[:2], caller) for caller in (case[2], "jax")] for case in CASES]
    return pairs, [summary("fsdp", route, "annotated") for route in ROUTES]


@needs_plugin
@pytest.mark.slow
def test_collectives_overlap_products_in_no_more_memory():
    pairs, annotated = in_own_process(compile_all)

    for case, (ours, theirs) in zip(CASES, pairs, strict=True):
        assert ours["hidden"] >= theirs["hidden"] > 0, (case, ours, theirs)
        spare = SPARE_MATRICES.get(case[0], 0) * MATRIX_BYTES + MIB
        assert ours["temporaries"] <= theirs["temporaries"] + spare, (case, ours, theirs)
        # An H100 takes 1.1 ms for each product at its peak rate.
        assert all(1.1e6 < int(ns) < 2e6 for (ns,) in ours["latencies"]), (case, ours)
        assert ours["counters"] == len(ours["latencies"]) > 0, (case, ours)
        assert not ours["left over"], (case, ours)
    for route, ours in zip(ROUTES, annotated, strict=True):
        assert {ns for (ns,) in ours["latencies"]} == {"777"}, route


def decision_on(devices, m, n, k, config=None):
    """For one shard of this size."""
    mesh = jax.sharding.AbstractMesh((devices,), ("x",))
    shard = jax.shard_map(
        lambda a, b: jg.matmul(a, b, config=config), mesh=mesh, in_specs=P(), out_specs=P()
    )
    args = [spec(*shape, sharding=jax.NamedSharding(mesh, P())) for shape in ((m, k), (k, n))]
    with jg.options(target="h100"):
        (lowered,) = lower_dry(shard, args, {})
    return lowered.decision


@pytest.mark.parametrize(
    ("shape", "is_dynamic"),
    [((8192, 8192, 8192), True), ((4096, 4096, 256), False), ((2048, 2048, 16384), False)],
    ids=["long", "short", "one wave"],
)
def test_only_long_kernels_of_several_waves_claim_their_tiles(shape, is_dynamic):
    alone, among_others = decision_on(1, *shape), decision_on(2, *shape)
    assert not alone.config.dynamic and alone.latency_us is None
    dynamic = replace(alone.config, dynamic=True, splits_last_wave=False)
    assert among_others.config == (dynamic if is_dynamic else alone.config)
    assert bool(among_others.plan.gemm.clear) == is_dynamic


def test_a_config_that_is_not_shipped_has_its_own_latency():
    own = decision_on(2, 8192, 8192, 8192, hopper(128, 112, pingpong=True))
    assert 1 < own.latency_us / decision_on(2, 8192, 8192, 8192).latency_us < 1.5
    assert own.config.dynamic


@pytest.mark.usefixtures("fake_compiler")
def test_a_call_on_one_device_is_bare():
    with jg.options(target="h100"):
        text = lower_for_cuda(jg.matmul, *[spec(SIZE, SIZE)] * 2).as_text()
    assert TARGET in text
    assert "latency_metadata" not in text and "stablehlo.case" not in text
