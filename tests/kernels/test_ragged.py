"""Ragged products and their weight gradients, element by element."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.kernels import choices
from tests.kernels.cases import FOUR_BITS, Kernel
from tests.kernels.catalogue import hopper, ragged
from tests.kernels.choices import Unforced
from tests.kernels.operands import TAINTED_GROUPS, WHOLE
from tests.scale import SCALE, thinned

# Groups that are empty, of one row, of whole tiles that start at a tile, and of several tiles that
# do not. The last is empty, and some rows are left over.
UNEVEN, ROWS = (0, 1, 127, 128, 0, 0, 37, 1, 150, 0), 460

# Each family's two products. Most tests share these kernels, since compiling takes the longest.
PLAIN = [
    ragged(kind, number, gradient=gradient, dtype=dtype, n=40, k=72)
    for kind, number, dtype in (("sm80", 2, "bf16"), ("sm90", 4, "bf16"), ("simt", 0, "f32"))
    for gradient in (False, True)
]
each_product = pytest.mark.parametrize("case", PLAIN, ids=str)


def check(backend, case, sizes, m, tainted=None):
    """`tainted` is 0 or 1, for which of every two groups have NaN and infinities."""
    data = "integers" if tainted is None else TAINTED_GROUPS[tainted]
    replace(case, groups=tuple(sizes), m=m, data=data).check(backend)


@each_product
def test_no_value_leaves_its_group(backend, case):
    for parity in (0, 1):
        check(backend, case, UNEVEN, ROWS, tainted=parity)


@each_product
def test_the_rows_of_skipped_groups_are_zeros(backend, case):
    for skipped in (133, ROWS):
        check(backend, replace(case, skipped=skipped), (70, 0, 131, 5), ROWS, tainted=0)


@pytest.mark.parametrize("block", thinned([(160, 1), (32, 1), (40, 24)], 3))
def test_skipped_groups_with_each_way_to_apply_scales(backend, block):
    kernel = Kernel(Unforced("sm90"), "NN", "bf16*i8", "f32", None, (None, block))
    replace(ragged("sm90"), kernel=kernel, groups=(30, 0, 51), skipped=100).check(backend)


@pytest.mark.parametrize("case", PLAIN[2:4] if SCALE <= 1 else PLAIN, ids=str)
def test_more_than_a_thousand_groups(backend, case):
    sizes = np.random.default_rng(0).choice([0, 1, 2, 70], 1100, p=[0.8, 0.1, 0.095, 0.005])
    sizes[-1] = 3
    check(backend, replace(case, n=8, k=8), sizes.tolist(), int(sizes.sum()))


LEAST, MOST = -(2**31), 2**31 - 1
HOSTILE = {
    "negative": [-5, 20, LEAST, LEAST, -1, 30],
    "past the rows": [40, 0, 40, 40, 1, 0],
    "wrapping to a small sum": [3, MOST, MOST, 5, MOST, MOST],
    "all zero": [0, 0, 0, 0, 0, 0],
    "more than a warp of them": [LEAST, 1, -1] * 11 + [MOST] * 3,
}


@each_product
def test_hostile_sizes(backend, case):
    for sizes in HOSTILE.values():
        check(backend, replace(case, n=8, k=8), sizes, 70)


@pytest.mark.parametrize(
    "case",
    thinned(
        [
            ragged("sm90 cluster_m", 1, epilogue="mixed"),
            ragged("sm90 cluster_n", gradient=True, splits=2),
            ragged("sm90", dtype="bf16*i4", blocks=(None, (32, 1))),
            ragged("sm90", n=21, k=35),
            ragged("sm90", gradient=True, n=21, k=35),
            ragged("sm80", dtype="f16*i8", blocks=(None, (WHOLE, 1)), n=21, k=35),
        ],
        6,
    ),
    ids=str,
)
def test_hostile_sizes_with_other_features(backend, case):
    for sizes in list(HOSTILE.values())[:3]:
        check(backend, case, sizes, 70)


ODD, MISALIGNED = {"n": 77, "k": 91}, {"offsets": (3, 5, 3)}
BY_COLUMN, FP8_BLOCKS = (None, (WHOLE, 1)), ((1, 128), (128, 128))

# By default every fourth of these runs.
FEATURES = [
    ragged("sm90 pingpong", 2, dtype="f16", layout="NT", **ODD),
    ragged("sm90 cooperative", 3, epilogue="mixed"),
    ragged("sm90 transposed", 4, out="f32", **MISALIGNED),
    ragged("sm90 paired", 2, layout="NT"),
    ragged("sm90 cluster_m", gradient=True, dtype="f16", splits=3),
    ragged("sm90 cluster_n", 1, epilogue="mixed", **ODD),
    ragged("sm90 cluster_m", 2, n=200),
    ragged("sm90 short-lived", clusters=1),
    ragged("sm90", 1, dtype="bf16*i4", blocks=(None, (32, 1))),
    ragged("sm90", None, dtype="bf16*i8", blocks=BY_COLUMN, layout="NT"),
    ragged("sm90", dtype="e4m3", out="bf16", blocks=FP8_BLOCKS, layout="NT", k=288),
    ragged("sm90", None, dtype="e4m3*e5m2", out="f32", blocks=((1, WHOLE), (WHOLE, WHOLE))),
    ragged("sm80", 3, dtype="e4m3", out="f32", blocks=((128, 128), (128, 1)), epilogue="mixed"),
    ragged("sm80", 2, dtype="bf16*i4", blocks=(None, (64, 1)), layout="NT"),
    ragged("sm80", 3, dtype="f16*i8", blocks=BY_COLUMN, epilogue="mixed", **ODD),
    ragged("sm90", dtype="bf16*f4", blocks=(None, (32, 1)), scale_dtype="e8m0", layout="NT"),
    ragged("sm90", 1, dtype="bf16*u4", blocks=BY_COLUMN, scale_dtype="bf16-i8"),
    ragged("sm80", 2, dtype="f16*u8", blocks=(None, (32, 1)), scale_dtype="f16-u8", layout="NT"),
    ragged("sm80", 1, dtype="bf16*e4m3", blocks=(None, (128, 128))),
    ragged("sm80", 5, dtype="f32", layout="NT", **MISALIGNED),
    ragged("sm90 multistage", 2, gradient=True, dtype="f32", layout="NT", **MISALIGNED),
    ragged("sm90", None, dtype="f32"),
    ragged("sm90", None, gradient=True, dtype="f32"),
    ragged("sm90", 5, repack=True, **ODD),
    ragged("sm90 transposed", 2, gradient=True, **ODD),
    ragged("sm90 pingpong", 5, gradient=True, layout="NT", **MISALIGNED),
    ragged("sm90 cluster_n", 2, gradient=True, repack=True, **ODD),
    ragged("sm90 paired", 3, gradient=True),
    ragged("simt", 2, dtype="f32", epilogue="mixed", layout="NT", **ODD),
    ragged("simt", 3, gradient=True, dtype="f32", splits=2, **MISALIGNED),
    ragged("sm80", 4, gradient=True, dtype="f16", splits=2, **ODD),
    ragged("sm90 cooperative", 9, gradient=True),
]


@pytest.mark.parametrize("case", thinned(FEATURES, 4), ids=str)
def test_features(backend, case):
    check(backend, case, UNEVEN, ROWS)
    check(backend, case, UNEVEN, ROWS, tainted=1)


# Operands that only the forward product takes.
NARROW = [
    {"dtype": "bf16*i8", "blocks": BY_COLUMN},
    {"dtype": "f16*i8", "blocks": (None, (64, 24))},
    {"dtype": "bf16*i4", "blocks": (None, (32, 1))},
    {"dtype": "f16*i4", "blocks": BY_COLUMN},
    {"dtype": "e4m3", "blocks": FP8_BLOCKS, "out": "bf16"},
    {"dtype": "e5m2*e4m3", "blocks": ((1, WHOLE), (WHOLE, 1)), "out": "f32"},
    # A group starts anywhere in a block of rows.
    {"dtype": "e4m3", "blocks": ((128, 128), (128, 1)), "out": "f32"},
    {"dtype": "i8", "blocks": ((48, 128), (128, 128)), "out": "f32"},
    {"dtype": "i8*bf16", "blocks": ((16, 32), None), "out": "bf16"},
    {"dtype": "i4*f16", "blocks": ((1, 64), None), "out": "f16"},
    {"dtype": "bf16*u4", "blocks": (None, (64, 1)), "scale_dtype": "f16-i8"},
    {"dtype": "bf16*f4", "blocks": (None, (32, 1)), "scale_dtype": "e8m0"},
    {"dtype": "bf16*e4m3", "blocks": (None, (128, 128))},
    {"dtype": "i8", "out": "i32"},
]


KINDS = [kind for kind in choices.KINDS if "direct" not in kind]


def random_case(rng):
    kind, gradient = rng.choice([*KINDS, *["sm80", "sm90"] * 3]), rng.random() < 0.4
    changes = {"dtype": rng.choice(["bf16", "f16"])}
    if kind in ("simt", "sm90 multistage"):
        changes, gradient = {"dtype": "f32"}, gradient or kind != "simt"
    elif kind in ("sm80", "sm90") and not gradient:  # Only some kinds of tile take these.
        changes = rng.choice([{"dtype": "f32"}, *NARROW])
    fused = not gradient and changes.get("out") != "i32" and rng.random() < 0.3
    may_move = not (fused or "blocks" in changes) and rng.random() < 0.3
    step = 32 if FOUR_BITS & {*changes["dtype"].split("*")} else rng.choice([8, 8, 1])
    return ragged(
        kind,
        None if rng.random() < 0.15 else rng.randrange(1000),
        gradient=gradient,
        layout="NT" if rng.random() < 0.5 else "NN",
        epilogue="mixed" if fused else None,
        splits=rng.choice([1, 1, 2, 3]) if gradient else 1,
        repack=rng.random() < 0.3,
        n=step * rng.randint(2, 300 // step),
        k=step * rng.randint(2, 300 // step),
        offsets=tuple(rng.choice([0, 1, 3, 4]) * may_move for _ in range(3)),
        clusters=rng.choice([1, 2, 4]),
        **changes,
    )


@pytest.mark.parametrize(
    ("family", "changes"), thinned(list(itertools.product(["sm90", "sm80"], NARROW)), 22)
)
def test_narrow_operands(backend, family, changes):
    check(backend, ragged(family, 3, k=288, **changes), UNEVEN, ROWS, tainted=0)


@pytest.mark.parametrize("seed", range(math.ceil(SCALE**1.5)))
def test_random_cases(backend, seed):
    rng = random.Random(seed)
    case = random_case(rng)
    for tainted in (None, seed % 2):
        usual = [0, 0, 1, 64, 128, -3, *rng.sample(range(2, 70), 4), rng.randrange(70, 400)]
        sizes = rng.choices(usual, k=rng.randint(1, 7))
        m = max(sum(max(size, 0) for size in sizes) + rng.choice([0, 0, -9, 1, 140]), 2)
        check(backend, case, sizes, m, tainted)


@pytest.mark.slow
@pytest.mark.parametrize("epilogue", [None, "column statistics"])
def test_a_cluster_halves_its_last_tile(backend, epilogue):
    """Groups end in each quarter of a cluster's rows, and on the borders between those."""
    case = replace(ragged("sm90", n=40, k=72, epilogue=epilogue), clusters=1)
    case = replace(case, kernel=replace(case.kernel, config=hopper(128, 48, (2, 1))))
    sizes = (1, 64, 65, 128, 129, 192, 193, 256 + 70)
    check(backend, case, sizes, sum(sizes) + 100)
