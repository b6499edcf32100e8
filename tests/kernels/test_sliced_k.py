"""The direct kernels in which several slices of a block share K."""

from dataclasses import replace

import pytest

from jaxgemm.kernels import direct
from tests.kernels.cases import LAYOUTS, Case, Kernel

pytestmark = pytest.mark.slow

SLICED = [config for config in direct.CONFIGS if config.slices > 1]


@pytest.mark.parametrize(("config", "layout"), list(zip(SLICED, LAYOUTS, strict=True)))
def test_any_number_of_blocks(backend, config, layout):
    """Some slices get no block, then each gets one, and then the first get one more."""
    kernel, lap = Kernel(config, layout), config.slices * config.tile_k
    for k in (config.tile_k + 3, lap - 5, 2 * lap + 7):
        Case(kernel, 21, 35, k).check(backend)
    for offsets in ((0, 0, 0), (1, 2, 1)):
        Case(kernel, 32, 64, lap, offsets=offsets).check(backend)


@pytest.mark.parametrize(("dtype", "out"), [("f16", "f32"), ("f32", "f32"), ("i8", "i32")])
def test_other_dtypes(backend, dtype, out):
    Case(Kernel(SLICED[0], "NT", dtype, out), 40, 38, 300, (2,), (2,)).check(backend)


def test_an_epilogue_gets_the_whole_sum(backend):
    Case(Kernel(SLICED[1]), 21, 34, 300, epilogue="residual").check(backend)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (Kernel(replace(SLICED[0], staged=True)), "where it would stage"),
        (Kernel(SLICED[1], "NT", "bf16*i8"), "only plain products"),
    ],
)
def test_refusals(backend, kernel, reason):
    with pytest.raises(ValueError, match=reason):
        Case(kernel, 32, 32, 256).check(backend)
