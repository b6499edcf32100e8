"""Seeded random cases. JAXGEMM_TEST_SCALE multiplies their number."""

import zlib

import hypothesis
import pytest
from hypothesis import strategies as st

from jaxgemm.kernels import sm80
from tests.kernels import catalogue
from tests.kernels.backends import ALIGNED
from tests.kernels.cases import LAYOUTS, Case, Kernel
from tests.scale import SCALE

MOST_ACCUMULATORS = 192

BATCHES = [((), ()), ((3,), (3,)), ((), (2,)), ((2,), ()), ((2, 1), (1, 2)), ((2, 2), (2,))]


@st.composite
def sm90_configs(draw):
    pingpong, tile_m = draw(st.sampled_from([(False, 128), (False, 256), (True, 64), (True, 128)]))
    widest = min(MOST_ACCUMULATORS * (128 if pingpong else 256) // tile_m, 256)
    return catalogue.hopper(
        tile_m,
        draw(st.sampled_from(range(16, widest + 1, 16))),
        draw(st.sampled_from([(1, 1), (2, 1), (1, 2), (2, 2)])),
        pingpong=pingpong,
        transposed=draw(st.booleans()),
    )


@st.composite
def kernels(draw, configs):
    dtype, out = (draw(st.sampled_from(x)) for x in (["bf16", "f16"], ["bf16", "f16", "f32"]))
    return Kernel(draw(configs), draw(st.sampled_from(LAYOUTS)), dtype, out)


@st.composite
def cases(draw, kernels):
    kernel = draw(kernels).but(
        splits=draw(st.sampled_from([1, 1, 1, 2, 3])),
        repack_a=draw(st.booleans()),
        repack_b=draw(st.booleans()),
    )
    a_batch, b_batch = draw(st.sampled_from(BATCHES))
    rows, columns = kernel.footprint
    tiles = 1 if a_batch or b_batch else 2
    # Were every extent free, hardly a case would be aligned.
    step = draw(st.sampled_from([8, 1]))
    m, n, k = (
        draw(st.sampled_from(range(max(step, 2), most, step)))
        for most in (tiles * rows + 24, tiles * columns + 24, 5 * kernel.config.tile_k)
    )
    offsets = draw(st.just(ALIGNED) | st.tuples(*[st.sampled_from([0, 0, 1, 3, 4, 6])] * 3))
    data = draw(st.sampled_from(["integers", "normal", "tainted"]))
    return Case(kernel, m, n, k, a_batch, b_batch, offsets, data, draw(st.integers(1, 3)))


def check_examples(backend, kernels, count, seed):
    # Shrinking would compile a kernel for each attempt.
    @hypothesis.settings(max_examples=max(round(count * SCALE), 1), phases=["generate"])
    @hypothesis.seed(zlib.crc32(seed.encode()))
    @hypothesis.given(cases(kernels))
    def check(case):
        case.check(backend)

    check()


@pytest.mark.parametrize("kernel", catalogue.SMALL, ids=str)
def test_random_problems(backend, kernel):
    check_examples(backend, st.just(kernel), 4, seed=str(kernel))


@pytest.mark.parametrize("family", ["sm80", "sm90"])
def test_random_kernels(backend, family):
    configs = {
        "sm80": st.sampled_from(sm80.CONFIGS),
        "sm90": st.sampled_from(catalogue.SM90_16_BIT) | sm90_configs(),
    }
    check_examples(backend, kernels(configs[family]), 3, seed=family)
