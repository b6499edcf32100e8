"""Rows and pointers that are not aligned to 16 bytes."""

import itertools
from dataclasses import replace

import pytest

from jaxgemm.kernels import direct, passes
from tests.kernels import catalogue
from tests.kernels.cases import LAYOUTS, Case, Kernel
from tests.scale import thinned

each_kernel = pytest.mark.parametrize("kernel", catalogue.SMALL, ids=str)


@each_kernel
def test_one_odd_extent(backend, kernel):
    """Between them, these leave each array unaligned while another is aligned."""
    for shape in ((77, 88, 136), (72, 85, 136), (72, 88, 139)):
        Case(kernel, *shape).check(backend)


@each_kernel
def test_repacked_operands(backend, kernel):
    """Rows of 512 elements and more are padded to whole cache lines."""
    Case(kernel.but(repack_a=True, repack_b=True), 35, 21, 515, (2,), (2,)).check(backend)
    Case(kernel.but(repack_a=True), 67, 45, 70, offsets=(5, 0, 0)).check(backend)
    Case(kernel.but(repack_b=True), 67, 45, 70, offsets=(0, 7, 0)).check(backend)


def test_a_large_repack_takes_several_chunks_in_each_thread(backend, monkeypatch):
    repack = passes.repack
    monkeypatch.setattr(passes, "repack", lambda x, target: repack(x, replace(target, l2_bytes=0)))
    Case(catalogue.SMALL_SM80[0].but(repack_a=True, repack_b=True), 67, 45, 203).check(backend)


def direct_cases(dtype, out, layouts):
    """Every tile, with rows that end so many elements past a multiple of 32."""
    remainders = [(2, 4), (4, 2), (1, 4), (0, 2), (2, 1), (4, 0), (1, 0), (4, 4), (0, 1), (2, 8)]
    ways = zip(itertools.cycle(layouts), itertools.cycle(remainders))
    configs = [x for x in direct.CONFIGS if x.tile_k > 16 or dtype != "i8"]
    for config, (layout, (of_a, of_b)) in zip(configs, ways, strict=False):
        kernel = Kernel(config, layout, dtype, out)
        yield Case(kernel, 64 + of_a, 96 + of_b, 160 + (of_b if layout == "TT" else of_a))


DIRECT = [
    *direct_cases("bf16", "bf16", LAYOUTS),
    *direct_cases("f32", "f32", LAYOUTS[::-1]),
    *direct_cases("i8", "i32", ["NT"]),  # Any other layout is transposed first.
]


@pytest.mark.parametrize("case", thinned(DIRECT, 2), ids=lambda x: f"{x.kernel}-{x.m}x{x.n}x{x.k}")
def test_direct_kernels_copy_what_the_alignment_allows(backend, case):
    for offsets in ((0, 0, 0), (1, 0, 0), (0, 2, 0), (4, 4, 0)):
        replace(case, offsets=offsets).check(backend)


OFFSETS = [(3, 0, 0), (0, 3, 0), (0, 0, 3), (1, 4, 2)]
# In this order, each half has every kernel and every offset.
MISALIGNED = [(x, OFFSETS[(i + j) % 4]) for i, x in enumerate(catalogue.SMALL) for j in range(4)]


@pytest.mark.parametrize(("kernel", "offsets"), thinned(MISALIGNED, 2), ids=str)
def test_misaligned_pointers(backend, kernel, offsets):
    """The shapes are aligned, so only the running kernel can tell."""
    Case(kernel, 80, 144, 208, offsets=offsets).check(backend)


@pytest.mark.parametrize("kernel", thinned(catalogue.SMALL_SM80, 2), ids=str)
def test_misaligned_pointers_without_edge_checks(backend, kernel):
    Case(kernel, 64, 128, 192, offsets=(3, 5, 3)).check(backend)


@pytest.mark.parametrize("kernel", [catalogue.SMALL_SM80[0], catalogue.SMALL_SM90[1]], ids=str)
def test_misaligned_result_of_split_k(backend, kernel):
    Case(kernel.but(splits=3), 48, 80, 320, offsets=(0, 0, 3)).check(backend)
