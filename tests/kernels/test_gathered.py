"""Ragged products that gather their rows as they load them, element by element."""

import math
import random
from dataclasses import replace

import pytest

from jaxgemm.transform.explain import lower_dry
from tests.emu import lowering
from tests.emu.driver import Schedule, Timing
from tests.kernels import expected
from tests.kernels.backends import Emulator
from tests.kernels.catalogue import ragged
from tests.kernels.choices import Unforced
from tests.kernels.gathered import Gathered
from tests.kernels.test_ragged import BY_COLUMN, FP8_BLOCKS, HOSTILE, ROWS, UNEVEN, check
from tests.scale import SCALE, thinned


def gathered(kind, number=0, *, sides="a", mode="clip", **changes):
    return Gathered.of(ragged(kind, number, **changes), sides=sides, mode=mode)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


SMALL = {"n": 40, "k": 72}
# Each family's two products. Most tests share these kernels, since compiling takes the longest.
PLAIN = [
    gathered("sm90 cluster_m", mode="fill", **SMALL),
    gathered("sm90", 4, gradient=True, **SMALL),
    gathered("sm80", 2, **SMALL),
    gathered("sm80", 2, gradient=True, sides="ab", mode="fill", **SMALL),
]
each_product = pytest.mark.parametrize("case", slow(*PLAIN), ids=str)


@pytest.mark.parametrize("case", [PLAIN[0], *slow(*PLAIN[1:])], ids=str)
def test_no_value_leaves_its_group(backend, case):
    for parity in (0, 1):
        check(backend, case, UNEVEN, ROWS, tainted=parity)


ROUTINGS = {
    "one expert with every token": ([0, 0, 700, 0], 700),
    "dropped tokens": ([30, 0, 65], 300),
    "every token dropped": ([0, 0], 70),
    "hostile sizes": (HOSTILE["wrapping to a small sum"], 70),
}


@each_product
@pytest.mark.parametrize("routing", ROUTINGS)
def test_routings(backend, case, routing):
    check(backend, case, *ROUTINGS[routing])


@each_product
def test_misaligned_pointers(backend, case):
    for offsets in ((3, 0, 0), (0, 4, 0)):
        check(backend, replace(case, offsets=offsets), UNEVEN, 464, tainted=0)


@pytest.mark.slow
def test_misaligned_fill():
    case = replace(PLAIN[0], kernel=replace(PLAIN[0].kernel, config=Unforced("sm90")))

    class WithMisalignedFill(Emulator):
        def run(self, fn, *args, **_):
            schedules = [Schedule(Timing.LATE, 0)]
            return lowering.run(fn, *args, schedules=schedules, offsets=(0, 0, 0, 1))

    expected.verify(case, case.run(WithMisalignedFill(), case.arrays, seed=0))


FEATURES = [
    gathered("sm90 cooperative", -1, epilogue="mixed"),
    gathered("sm90 transposed", 3, mode="fill", layout="NT"),
    gathered("sm90 cluster_n", 1, gradient=True, sides="b", mode="fill", splits=2),
    gathered("sm90 pingpong", 2, gradient=True, sides="ab", dtype="f16"),
    gathered("sm90 dynamic", 9, epilogue="row statistics"),
    gathered("sm90 cluster_m", 3, gradient=True, sides="b", layout="NT"),
    gathered("sm90 paired", 2, mode="fill", epilogue="columns only reduced"),
    gathered("sm90 short-lived", clusters=1),
    gathered("sm90 transposed", 5, dtype="bf16*i4", blocks=(None, (32, 1))),
    gathered("sm90 mma", dtype="bf16*i8", blocks=BY_COLUMN, layout="NT", mode="fill"),
    gathered("sm90", dtype="e4m3", out="bf16", blocks=FP8_BLOCKS, k=288),
    gathered("sm90 multistage", 2, gradient=True, dtype="f32", sides="ab"),
    gathered("sm80", 0, gradient=True, sides="b", splits=3),
    gathered("sm80", -1, mode="fill", epilogue="mixed"),
    gathered("sm80", 3, dtype="f16*i8", blocks=BY_COLUMN),
    gathered("sm80", 4, dtype="f32", layout="NT"),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", thinned(FEATURES, 2), ids=str)
def test_features(backend, case):
    check(backend, case, UNEVEN, ROWS, tainted=None if case.epilogue else 1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("sm90", {"k": 91}),
        ("sm80", {"n": 77}),
        ("sm90", {"dtype": "f32"}),
        ("simt", {"dtype": "f32"}),
        ("sm80", {"dtype": "i8*bf16", "out": "bf16"}),
    ],
)
def test_what_no_kernel_can_gather_is_left_to_xla(family, changes):
    case = gathered(family, None, **changes)
    with Emulator().options(family):
        (lowered,) = lower_dry(case.function, case.arrays, {})
    assert not any(lowered.decision.problem.gathers)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(math.ceil(SCALE**1.5)))
def test_random_cases(backend, seed):
    rng = random.Random(f"gathered {seed}")
    kinds = ["sm80", "sm90", "sm90 transposed", "sm90 cluster_m", "sm90 cluster_n", "sm90 dynamic"]
    gradient = rng.random() < 0.5
    case = gathered(
        rng.choice(kinds),
        rng.randrange(1000),
        gradient=gradient,
        sides=rng.choice(["a", "b", "ab"]) if gradient else "a",
        mode=rng.choice(["clip", "fill"]),
        layout=rng.choice(["NN", "NT"]),
        splits=rng.choice([1, 1, 2, 3]) if gradient else 1,
        n=8 * rng.randint(2, 37),
        k=8 * rng.randint(2, 37),
    )
    sizes = rng.choices([0, 1, 64, 128, *rng.sample(range(2, 70), 4), 333], k=rng.randint(1, 7))
    check(backend, case, sizes, max(sum(sizes) + rng.choice([0, -9, 140]), 2), seed % 2)
