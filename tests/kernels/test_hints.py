"""Which arrays Hopper's kernel marks to leave L2 first."""

import pytest

from jaxgemm.kernels.sm90 import hints
from jaxgemm.target import CACHE_LINE_BYTES, TARGETS
from tests.kernels.catalogue import hopper
from tests.support import problem


@pytest.mark.parametrize(
    ("shape", "gives_way"),
    [
        ((3000, 7000, 3000), True),
        ((3000, 7000, 8008), False),
        ((6000, 4000, 1504), False),
        ((2048, 4096, 2048), False),
    ],
    ids=["a can stay", "a is too large", "two bands", "all can stay"],
)
def test_b_and_the_result_give_way_only_to_an_a_that_needs_it(shape, gives_way):
    situation = hopper(128, 320, (2, 1)), problem(*shape), TARGETS["h200"]
    normally, of_b = hints.of_operands(*situation)
    of_result = hints.of_result(*situation, situation[1].out, CACHE_LINE_BYTES)
    assert (of_b != normally, of_result != normally) == (gives_way, gives_way)
