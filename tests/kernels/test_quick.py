"""One small case for each path through the kernels: for compute-sanitizer, and for a first look."""

import pytest

from jaxgemm.kernels import direct
from tests.kernels.cases import Case, Kernel
from tests.kernels.catalogue import SMALL_SM80, SMALL_SM90, hopper
from tests.kernels.choices import Choice

SM80 = SMALL_SM80[0]
COOPERATIVE, PINGPONG, TRANSPOSED, _ = SMALL_SM90
GROUPS = {"blocks": (None, (128, 1))}
BLOCKS = {"blocks": ((1, 128), (128, 128))}

CASES = {
    "sm80-whole-tiles": Case(SM80, 128, 64, 320),
    "sm80-edges": Case(SM80, 72, 88, 264),
    "sm80-unaligned": Case(SM80, 67, 77, 203),
    "sm80-repack-split": Case(SM80.but(repack_a=True, repack_b=True, splits=2), 35, 77, 203),
    "direct-edges": Case(Kernel(direct.CONFIGS[10], "TN"), 72, 88, 136),
    "direct-unaligned": Case(Kernel(direct.CONFIGS[10], "TN"), 67, 77, 75),
    "direct-words": Case(Kernel(direct.CONFIGS[10], "TN"), 68, 78, 75),
    "direct-fixed-shape": Case(Kernel(direct.CONFIGS[1]).but(fixed_shape=True), 21, 35, 67),
    "direct-repack": Case(
        Kernel(direct.CONFIGS[11], "TT").but(repack_a=True, repack_b=True), 67, 140, 75
    ),
    "direct-sliced": Case(Kernel(direct.CONFIGS[-2]), 21, 35, 603),
    "direct-batch": Case(Kernel(direct.CONFIGS[1], "NT"), 21, 35, 67, (3, 2), (3, 1)),
    "sm90-cooperative-cluster": Case(COOPERATIVE, 264, 168, 264),
    "sm90-pingpong": Case(PINGPONG, 136, 104, 264),
    "sm90-paired": Case(PINGPONG.but(tile_n=32, paired=True), 136, 104, 264),
    "sm90-short-lived": Case(PINGPONG.but(persistent=False), 264, 104, 72),
    "sm90-dynamic": Case(COOPERATIVE.but(dynamic=True), 264, 168, 264),
    "sm90-transposed": Case(TRANSPOSED, 136, 136, 264),
    "sm90-cluster-of-four": Case(Kernel(hopper(128, 128, (2, 2)), "TN"), 136, 264, 264, clusters=1),
    "sm90-fixed-shape": Case(COOPERATIVE.but(fixed_shape=True), 264, 168, 264),
    "sm90-even-result": Case(Kernel(hopper(192, 80, pingpong=True)), 200, 70, 72),
    "sm90-runs": Case(Kernel(hopper(64, 96, pingpong=True)), 145, 77, 72, (3,), (3,)),
    "sm90-unaligned": Case(COOPERATIVE, 131, 171, 331),
    "sm90-misaligned-pointers": Case(PINGPONG, 80, 144, 208, offsets=(3, 0, 3)),
    "sm90-repack-split": Case(PINGPONG.but(repack_a=True, repack_b=True, splits=2), 35, 77, 203),
    "sm80-tf32": Case(Kernel(Choice("sm80", 0), "TN", "f32", "f32"), 67, 77, 203),
    "sm80-int4": Case(Kernel(Choice("sm80", 0), "NN", "f16*i4", "f32", **GROUPS), 19, 96, 288),
    "sm90-tf32": Case(Kernel(Choice("sm90", 0), "TN", "f32", "f32"), 72, 88, 136),
    "sm90-highest": Case(Kernel(Choice("sm90", 0), "NT", "f32", "f32", "highest"), 67, 45, 203),
    "sm90-fp8-blocks": Case(Kernel(Choice("sm90", 0), "NN", "e4m3", **BLOCKS), 67, 144, 304),
    "sm90-int8": Case(Kernel(Choice("sm90", 0), "NT", "i8", "i32"), 67, 45, 299),
    "sm80-reduced": Case(SM80, 72, 88, 72, epilogue="column statistics"),
    "sm90-reduced": Case(COOPERATIVE, 264, 168, 72, epilogue="row statistics"),
    "sm90-only-reduced": Case(TRANSPOSED, 131, 136, 72, epilogue="rows only reduced"),
    "sm90-int4": Case(Kernel(Choice("sm90", 0), "NN", "bf16*i4", **GROUPS), 19, 160, 288),
}


@pytest.mark.parametrize("name", CASES)
def test_quick(backend, name):
    CASES[name].check(backend)
