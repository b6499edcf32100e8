"""Hopper's split-K within a cluster (kernel/segment_scheduler.cuh): all tiles, or a last wave."""

from dataclasses import replace

import numpy as np
import pytest

from jaxgemm.kernels import plan
from jaxgemm.select.choose import ranked
from jaxgemm.settings import Options
from jaxgemm.target import TARGETS
from tests.kernels import operands
from tests.kernels.cases import DTYPES, Case, Kernel
from tests.kernels.catalogue import SMALL_SM90, hopper, ragged
from tests.kernels.choices import KINDS, Choice
from tests.kernels.symmetric import Symmetric
from tests.support import problem

H100 = TARGETS["h100"]
COOPERATIVE = Kernel(hopper(128, 32, transposed=True, cluster_k=4), "TT", "bf16", "f32")
PINGPONG = SMALL_SM90[1].but(cluster_k=3)
LAST_WAVE = SMALL_SM90[0].but(splits_last_wave=True)
LAST_TURN = SMALL_SM90[2].but(splits_last_wave=True)


def _of_kind(kind, *fields, **more):
    return Kernel(Choice(f"sm90 {kind}", 0), *fields, **more)


# Two clusters run at a time, so three of their tiles leave a last wave that is half full.
CASES = {
    "all tiles": Case(COOPERATIVE, 40, 136, 456),
    "last wave": Case(LAST_WAVE, 248, 232, 328),
    "unaligned, fused": Case(PINGPONG, 75, 53, 459, epilogue="int8 affine"),
    "staged input": Case(COOPERATIVE, 40, 136, 264, epilogue="two results"),
    "reduced": Case(COOPERATIVE, 40, 136, 264, epilogue="row statistics"),
    "gated": Case(
        Kernel(hopper(128, 128, cluster_k=2)),
        72,
        88,
        200,
        epilogue="silu",
        operation="gated_matmul",
    ),
    "batch of splits": Case(PINGPONG.but(splits=2), 72, 56, 520, (3,), (3,)),
    "fewer blocks than segments": Case(COOPERATIVE, 40, 136, 72),
    "one block": Case(COOPERATIVE, 40, 136, 8),
    "gradient": Case(replace(COOPERATIVE, out="bf16"), 200, 208, 216, gradient=True),
    "symmetric": Symmetric.of(Kernel(hopper(128, 128, cluster_k=2), "NT"), 264, 200),
    "int8": Case(_of_kind("cluster_k", "NT", "i8", "i32"), 72, 88, 400),
    "parts": Case(_of_kind("cluster_k", "NN", "f32", "f32", "highest"), 67, 45, 203),
    "promoted": Case(Kernel(hopper(128, 64, cluster_k=2), "NT", "e4m3", "f32"), 136, 72, 400),
    "weights": Case(
        _of_kind("cluster_k", "NN", "bf16*i4", "f32", blocks=(None, (128, 1))), 19, 160, 640
    ),
    "ragged": ragged("sm90 cluster_k"),
    "last turn": Case(LAST_TURN, 120, 184, 328),
    "last wave, unaligned": Case(LAST_WAVE, 247, 231, 331),
    "last wave, misaligned a": Case(LAST_WAVE, 248, 232, 328, offsets=(3, 0, 0)),
    "last wave, past the edge": Case(LAST_WAVE, 120, 232, 136, epilogue="residual"),
    "last wave, batched": Case(LAST_WAVE, 136, 72, 200, (5,), (5,), epilogue="column statistics"),
    "last wave, uneven halves": Case(replace(LAST_WAVE, layout="TT"), 248, 184, 1160),
    "last wave, full": Case(LAST_WAVE, 248, 152, 136),
    "only wave": Case(LAST_WAVE, 248, 72, 200),
}
QUICK = ("all tiles", "last wave")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_values(backend, name):
    CASES[name].check(backend)


@pytest.mark.parametrize("config", KINDS["sm90 last-wave"][-2:])
def test_a_last_wave_after_many(backend, config):
    """On 132 SMs, these 17 x 17 tiles of a cluster make four waves, and 25 are left."""
    if not backend.is_hardware:
        pytest.skip("the emulator would take minutes")
    Case(Kernel(config), 4344, 4344, 456, clusters=0).check(backend)


@pytest.mark.slow
def test_the_bits_are_those_of_a_second_kernel(backend):
    rng = np.random.default_rng(0)
    a, b = (operands.draw(rng, x, DTYPES["bf16"], "normal", None) for x in ((40, 512), (512, 136)))
    apart = COOPERATIVE.but(cluster_k=1, splits=4)
    assert COOPERATIVE.run(backend, a, b).tobytes() == apart.run(backend, a, b).tobytes()


@pytest.mark.parametrize(("n", "is_cut"), [(11008, True), (11264, False), (8448, False)])
def test_only_a_wave_that_is_at_most_half_full_is_cut(n, is_cut):
    config = hopper(128, 256, (2, 1), splits_last_wave=True)
    built = plan.build(problem(4096, n, 4096), config, H100)
    assert ("SegmentScheduler" in built.gemm.source) == is_cut
    assert built.launches == (built.gemm,) and not built.scratch_bytes


@pytest.mark.parametrize("shape", [(4096, 11008, 4096), (16, 1024, 4096)])
def test_batch_invariance_rules_it_out(shape):
    def cutting(options):
        found = ranked(problem(*shape), H100, options)
        return [x for x, _ in found if x.family == "sm90" and x.splits == 1 and not x.keeps_bits]

    invariant = Options(batch_invariant=True)
    assert not cutting(invariant)
    *_, config = (x for x in cutting(Options()) if x.uses_tma)
    assert "sums K" in plan.refusal(problem(*shape), config, H100, invariant)
