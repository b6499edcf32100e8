"""Lines and pointers that cp.async and TMA cannot address."""

import pytest

from tests.kernels import catalogue
from tests.kernels.cases import Case
from tests.scale import thinned

each_kernel = pytest.mark.parametrize("kernel", catalogue.SMALL, ids=str)


@each_kernel
def test_one_odd_extent(backend, kernel):
    """Between them, these leave each array unaligned while another is aligned."""
    for shape in ((77, 88, 136), (72, 85, 136), (72, 88, 139)):
        Case(kernel, *shape).check(backend)


@each_kernel
def test_repacked_operands(backend, kernel):
    """Lines of 512 elements and more are padded to whole cache lines."""
    Case(kernel.but(repack_a=True, repack_b=True), 35, 21, 515, (2,), (2,)).check(backend)
    Case(kernel.but(repack_a=True), 67, 45, 70, offsets=(5, 0, 0)).check(backend)
    Case(kernel.but(repack_b=True), 67, 45, 70, offsets=(0, 7, 0)).check(backend)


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
