"""Kernels read slices where they lie, and nothing from beside them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests import sliced
from tests.in_place import Plain
from tests.kernels.cases import FOUR_BITS, Case
from tests.kernels.gathered import Gathered
from tests.kernels.in_blocks import InBlocks
from tests.kernels.margins import ALIGNED, ODD, WORDS, WithMargins
from tests.scale import thinned
from tests.stress.kinds import KINDS
from tests.support import integers

MARGINS = {"aligned": ALIGNED, "odd": ODD, "words": WORDS}
PROGRAMS = sliced.read_in_place(32)
PRODUCTS = {name: case for name, case in KINDS.items() if isinstance(case, Case)}
CASES = [(name, margins) for name in PRODUCTS for margins in MARGINS]


def count_copied(name, margins):
    case = PRODUCTS[name]
    if isinstance(case, Gathered):  # A gather's source is stored whole.
        return len(case.sides)
    if isinstance(case, InBlocks):  # Margins put gaps between the blocks of K.
        return 2
    # Neither a single column nor 4-bit data that starts within a chunk has rows to read.
    is_packed = not FOUR_BITS.isdisjoint(case.kernel.dtypes)
    return name == "tiny-carried" or (is_packed and margins != "aligned")


@pytest.mark.parametrize(("name", "margins"), thinned(CASES, 5))
@pytest.mark.slow
def test_each_kind_of_kernel(backend, name, margins):
    count = 3 if "gated" in name else 2
    backend = WithMargins(backend, MARGINS[margins], count)
    PRODUCTS[name].check(backend)
    assert backend.read_in_place == count - count_copied(name, margins)


@pytest.mark.parametrize("margins", MARGINS)
def test_int4_that_starts_anywhere(backend, margins):
    KINDS["sm90-int4"].check(WithMargins(backend, MARGINS[margins]))


@pytest.mark.parametrize(("number", "name"), list(enumerate(PROGRAMS)))
@pytest.mark.slow
def test_each_spelling(backend, number, name):
    program, *shapes = PROGRAMS[name]
    arrays = [integers(shape, jnp.bfloat16).clip(-1, 1) for shape in shapes]
    with jax.default_device(jax.devices("cpu")[0]):
        expected = program(Plain, *map(jnp.asarray, arrays))
    with backend.options(("sm90", "sm80")[number % 2]):
        result = backend.run(lambda *xs: program(jaxgemm, *xs), *arrays)
    np.testing.assert_array_equal(np.float32(result), np.float32(expected))
