"""Hopper's kernel with clusters that claim their tiles (kernel/dealer.cuh).

The emulator runs one cluster at a time, so its first takes every tile and the others find none.
"""

from dataclasses import replace

import numpy as np
import pytest

from jaxgemm.kernels import sm90
from jaxgemm.target import TARGETS
from tests.kernels import operands
from tests.kernels.cases import DTYPES, LAYOUTS, Case, Kernel
from tests.kernels.catalogue import SMALL_SM90, hopper, ragged
from tests.scale import thinned
from tests.support import problem

COOPERATIVE, PINGPONG, TRANSPOSED, _ = (kernel.but(dynamic=True) for kernel in SMALL_SM90)
FOUR = Kernel(hopper(64, 32, (2, 2), pingpong=True, dynamic=True))
WEIGHTS = Kernel(hopper(128, 32, transposed=True, dynamic=True), "NN", "bf16*i8")
PROMOTED = Kernel(hopper(64, 64, pingpong=True, dynamic=True), "NT", "e4m3", "f32")

CASES = {
    # With one block of K in a tile, the leader gets furthest ahead. These go twice round the queue.
    "shallow pingpong": Case(PINGPONG, 384, 288, 64),
    "shallow cluster": Case(TRANSPOSED, 640, 448, 8),
    "shallow unaligned": Case(TRANSPOSED, 637, 445, 7),
    "one tile": Case(PINGPONG, 8, 8, 72),
    "unaligned": Case(COOPERATIVE, 267, 171, 331),
    "misaligned pointer": Case(PINGPONG, 136, 144, 208, offsets=(3, 0, 3)),
    "batch of splits": Case(PINGPONG.but(splits=2), 72, 56, 264, (3,), (3,)),
    "cluster of four": Case(FOUR, 264, 136, 136),
    "short-lived": Case(PINGPONG.but(persistent=False), 264, 104, 72),
    **dict(
        thinned(
            [
                (
                    "paired",
                    Case(
                        PINGPONG.but(tile_n=32, paired=True), 136, 104, 264, epilogue="int8 affine"
                    ),
                ),
                ("fixed shape", Case(COOPERATIVE.but(fixed_shape=True), 264, 168, 264)),
                ("weights", Case(WEIGHTS, 72, 272, 136)),
                ("promoted", Case(PROMOTED, 136, 136, 304)),
            ],
            4,
        )
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values(backend, name):
    CASES[name].check(backend)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("sizes", [(70, 0, 131, 5), (0, 0, 0, 0)], ids=["uneven", "empty"])
def test_ragged(backend, gradient, sizes):
    ragged("sm90 dynamic", gradient=gradient, groups=sizes).check(backend)


def test_the_bits_are_those_of_static_dealing(backend):
    rng = np.random.default_rng(0)
    a, b = (
        operands.draw(rng, shape, DTYPES["f16"], "normal", None)
        for shape in ((136, 520), (520, 104))
    )
    dynamic, static = (PINGPONG.but(dynamic=x, splits=2).run(backend, a, b) for x in (True, False))
    assert dynamic.tobytes() == static.tobytes()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_queue_fits_beside_the_same_stages(layout):
    card, large = TARGETS["h100"], problem(8192, 8192, 8192, layout)
    for config in (x for x in sm90.CONFIGS if x.keeps_bits and not x.problem_refusal(large)):
        memory = replace(config, dynamic=True).memory(config.oriented(large), card)
        assert memory.nbytes <= card.shared_bytes_each(config.blocks_per_sm(card)), config
