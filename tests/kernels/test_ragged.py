"""Ragged products and their weight gradients, element by element."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.kernels.ragged_cases import KINDS, WHOLE, RaggedCase
from tests.scale import SCALE, thinned

# Groups that are empty, of one row, of whole tiles that start at a tile, and of several tiles that
# do not. The last is empty, and some rows are left over.
UNEVEN, ROWS = (0, 1, 127, 128, 0, 0, 37, 1, 150, 0), 460

# Each family's two products. Most tests share these kernels, since compiling takes the longest.
PLAIN = [
    replace(case, gradient=gradient, n=40, k=72)
    for case in (RaggedCase("sm80", 2), RaggedCase("sm90", 4), RaggedCase("simt", dtype="f32"))
    for gradient in (False, True)
]
each_product = pytest.mark.parametrize("case", PLAIN, ids=str)


@each_product
def test_no_value_leaves_its_group(backend, case):
    for parity in (0, 1):
        case.check(backend, UNEVEN, ROWS, tainted=parity)


@pytest.mark.parametrize("case", PLAIN[2:4] if SCALE <= 1 else PLAIN, ids=str)
def test_more_than_a_thousand_groups(backend, case):
    sizes = np.random.default_rng(0).choice([0, 1, 2, 70], 1100, p=[0.8, 0.1, 0.095, 0.005])
    sizes[-1] = 3
    replace(case, n=8, k=8).check(backend, sizes.tolist(), int(sizes.sum()))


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
        replace(case, n=8, k=8).check(backend, sizes, 70)


@pytest.mark.parametrize(
    "case",
    thinned(
        [
            RaggedCase("sm90 cluster_m", 1, fused=True),
            RaggedCase("sm90 cluster_n", gradient=True, splits=2),
            RaggedCase("sm90", dtype="bf16*i4", blocks=(None, (32, 1))),
            RaggedCase("sm90", n=21, k=35),
            RaggedCase("sm90", gradient=True, n=21, k=35),
            RaggedCase("sm80", dtype="f16*i8", blocks=(None, (WHOLE, 1)), n=21, k=35),
        ],
        6,
    ),
    ids=str,
)
def test_hostile_sizes_with_other_features(backend, case):
    for sizes in list(HOSTILE.values())[:3]:
        case.check(backend, sizes, 70)


ODD, MISALIGNED = {"n": 77, "k": 91}, {"offsets": (3, 5, 3)}
BY_COLUMN, FP8_BLOCKS = (None, (WHOLE, 1)), ((1, 128), (128, 128))

# By default every fourth of these runs.
FEATURES = [
    RaggedCase("sm90 pingpong", 2, dtype="f16", transpose_b=True, **ODD),
    RaggedCase("sm90 cooperative", 3, fused=True),
    RaggedCase("sm90 transposed", 4, out="f32", **MISALIGNED),
    RaggedCase("sm90 paired", 2, transpose_b=True),
    RaggedCase("sm90 cluster_m", gradient=True, dtype="f16", splits=3),
    RaggedCase("sm90 cluster_n", 1, fused=True, **ODD),
    RaggedCase("sm90 cluster_m", 2, n=200),
    RaggedCase("sm90 short-lived", sms=1),
    RaggedCase("sm90", 1, dtype="bf16*i4", blocks=(None, (32, 1))),
    RaggedCase("sm90", None, dtype="bf16*i8", blocks=BY_COLUMN, transpose_b=True),
    RaggedCase("sm90", dtype="e4m3", out="bf16", blocks=FP8_BLOCKS, transpose_b=True, k=288),
    RaggedCase("sm90", None, dtype="e4m3*e5m2", out="f32", blocks=((1, WHOLE), (WHOLE, WHOLE))),
    RaggedCase("sm80", 3, dtype="e4m3", out="f32", blocks=((128, 128), (128, 1)), fused=True),
    RaggedCase("sm80", 2, dtype="bf16*i4", blocks=(None, (64, 1)), transpose_b=True),
    RaggedCase("sm80", 3, dtype="f16*i8", blocks=BY_COLUMN, fused=True, **ODD),
    RaggedCase("sm80", 5, dtype="f32", transpose_b=True, **MISALIGNED),
    RaggedCase("sm90 multistage", 2, gradient=True, dtype="f32", transpose_b=True, **MISALIGNED),
    RaggedCase("sm90", None, dtype="f32"),
    RaggedCase("sm90", None, gradient=True, dtype="f32"),
    RaggedCase("sm90", 5, repack=True, **ODD),
    RaggedCase("sm90 transposed", 2, gradient=True, **ODD),
    RaggedCase("sm90 pingpong", 5, gradient=True, transpose_b=True, **MISALIGNED),
    RaggedCase("sm90 cluster_n", 2, gradient=True, repack=True, **ODD),
    RaggedCase("sm90 paired", 3, gradient=True),
    RaggedCase("simt", 2, dtype="f32", fused=True, transpose_b=True, **ODD),
    RaggedCase("simt", 3, gradient=True, dtype="f32", splits=2, **MISALIGNED),
    RaggedCase("sm80", 4, gradient=True, dtype="f16", splits=2, **ODD),
    RaggedCase("sm90 cooperative", 9, gradient=True),
]


@pytest.mark.parametrize("case", thinned(FEATURES, 4), ids=str)
def test_features(backend, case):
    case.check(backend, UNEVEN, ROWS)
    case.check(backend, UNEVEN, ROWS, tainted=1)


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
    {"dtype": "i8", "out": "i32"},
]


def random_case(rng):
    kind, gradient = rng.choice([*KINDS, *["sm80", "sm90"] * 3]), rng.random() < 0.4
    changes = {"dtype": rng.choice(["bf16", "f16"])}
    if kind in ("simt", "sm90 multistage"):
        changes, gradient = {"dtype": "f32"}, gradient or kind != "simt"
    elif kind in ("sm80", "sm90") and not gradient:  # Only some kinds of tile take these.
        changes = rng.choice([{"dtype": "f32"}, *NARROW])
    fused = not gradient and changes.get("out") != "i32" and rng.random() < 0.3
    may_move = not (fused or "blocks" in changes) and rng.random() < 0.3
    step = 32 if "i4" in changes["dtype"] else rng.choice([8, 8, 1])
    return RaggedCase(
        kind,
        None if rng.random() < 0.15 else rng.randrange(1000),
        gradient,
        transpose_b=rng.random() < 0.5,
        fused=fused,
        splits=rng.choice([1, 1, 2, 3]) if gradient else 1,
        repack=rng.random() < 0.3,
        n=step * rng.randint(2, 300 // step),
        k=step * rng.randint(2, 300 // step),
        offsets=tuple(rng.choice([0, 1, 3, 4]) * may_move for _ in range(3)),
        sms=rng.choice([1, 2, 4]),
        **changes,
    )


@pytest.mark.parametrize(
    ("family", "changes"), thinned(list(itertools.product(["sm90", "sm80"], NARROW)), 22)
)
def test_narrow_operands(backend, family, changes):
    RaggedCase(family, 3, k=288, **changes).check(backend, UNEVEN, ROWS, tainted=0)


@pytest.mark.parametrize("seed", range(math.ceil(SCALE**1.5)))
def test_random_cases(backend, seed):
    rng = random.Random(seed)
    case = random_case(rng)
    for tainted in (None, seed % 2):
        choices = [0, 0, 1, 64, 128, -3, *rng.sample(range(2, 70), 4), rng.randrange(70, 400)]
        sizes = rng.choices(choices, k=rng.randint(1, 7))
        m = max(sum(max(size, 0) for size in sizes) + rng.choice([0, 0, -9, 1, 140]), 2)
        case.check(backend, sizes, m, tainted)
