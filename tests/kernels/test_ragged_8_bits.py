"""The three products of a layer of experts on 8 bits, element by element."""

from dataclasses import replace

import pytest

from tests.kernels.catalogue import ragged
from tests.kernels.gathered import Gathered
from tests.kernels.in_blocks import InBlocks
from tests.kernels.operands import TAINTED_GROUPS, WHOLE
from tests.kernels.test_ragged import HOSTILE, ROWS, UNEVEN
from tests.scale import thinned

# The blocks of the rows and of the weights. One has a scale for all of K, which the epilogue takes.
SCALES = [((1, 128), (WHOLE, 1)), ((1, WHOLE), (128, 1)), ((1, 128), (128, 1))]


@pytest.mark.slow
@pytest.mark.parametrize("is_gathered", [False, True])
@pytest.mark.parametrize("blocks", thinned(SCALES, 2))
@pytest.mark.parametrize(("family", "dtype"), [("sm90", "e4m3"), ("sm80", "i8")])
def test_rows_against_a_stack(backend, family, dtype, blocks, is_gathered):
    case = ragged(family, None, dtype=dtype, out="f32", blocks=blocks, layout="NT", k=656)
    case = replace(case, groups=UNEVEN, m=ROWS, epilogue="mixed")
    (Gathered.of(case) if is_gathered else replace(case, data=TAINTED_GROUPS[0])).check(backend)


SUMS = [InBlocks.of("sm90", 3), InBlocks.of("sm80", 2, "i8")]


@pytest.mark.parametrize("case", SUMS, ids=str)
def test_no_value_leaves_its_blocks(backend, case):
    for data in TAINTED_GROUPS:
        replace(case, data=data).check(backend)


@pytest.mark.slow
@pytest.mark.parametrize("case", SUMS, ids=str)
def test_hostile_counts_of_blocks(backend, case):
    for sizes in HOSTILE.values():
        replace(case, m=3, n=8, k=8, groups=tuple(sizes)).check(backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    thinned(
        [
            InBlocks.of("sm90", None, "i8", n=77, k=91),
            InBlocks.of("sm80", None),
            InBlocks.of("sm90 cluster_n", 1, splits=3, k=264),
            InBlocks.of("sm90 transposed", 2, "e4m3*e5m2"),
            InBlocks.of("sm90 dynamic", 4),
            InBlocks.of("sm90 cluster_m", offsets=(3, 5, 3)),
            InBlocks.of("sm80", 1, "i8", splits=2, offsets=(3, 5, 3)),
            InBlocks.of("sm80", -1, groups=(0, 0, 9)),
        ],
        2,
    ),
    ids=str,
)
def test_blocks_with_other_features(backend, case):
    replace(case, data=TAINTED_GROUPS[1]).check(backend)
