"""Unaligned results whose strips leave Hopper's kernels as runs, by bulk copies."""

from dataclasses import replace

import pytest

from bench.gemm import Gemm, problem_of
from jaxgemm import target as targets
from jaxgemm.kernels import plan
from tests.kernels.cases import Case, Kernel
from tests.kernels.catalogue import hopper

PINGPONG = Kernel(hopper(128, 128, pingpong=True), "NT")
CLUSTER = Kernel(hopper(128, 80, (1, 2)), "NN", "f16", "f16")


@pytest.mark.parametrize(
    ("gemm", "in_runs"),
    [
        (Gemm(197, 127, 64, batch=3), True),
        (Gemm(197, 129, 64), False),
        (Gemm(197, 120, 64), False),
        (Gemm(197, 127, 4096), False),
        (Gemm(197, 127, 64, dtype="float32"), False),
    ],
    ids=str,
)
def test_which_results_are_runs(gemm, in_runs):
    built = plan.build(problem_of(gemm), PINGPONG.config, targets.named("h100"))
    assert ("RunStore" in built.gemm.definitions) == in_runs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "n"), [(PINGPONG, 65), (PINGPONG, 126), (PINGPONG, 127), (CLUSTER, 79)], ids=str
)
def test_runs_start_and_end_anywhere(backend, kernel, n):
    """Each matrix ends in a strip of one row, and the next starts at another offset."""
    case = Case(kernel, 145, n, 24, (3,), (3,), clusters=1)
    for offset in (0, 3):
        replace(case, offsets=(0, 0, offset)).check(backend)


@pytest.mark.slow
def test_fused_and_ragged_runs(backend):
    Case(PINGPONG, 145, 77, 72, epilogue="residual").check(backend)
    Case(PINGPONG, 216, 77, 72, operation="ragged_dot", groups=(70, 0, 131, 5)).check(backend)
