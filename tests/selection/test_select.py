"""The cost model's choices: that they are valid everywhere, and sensible where that is plain."""

import itertools
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxgemm
from jaxgemm import target as targets
from jaxgemm.kernels import plan
from jaxgemm.kernels.cost import model
from jaxgemm.kernels.tiny import TinyConfig
from jaxgemm.problem import Algorithm
from jaxgemm.select.choose import choose, ranked
from jaxgemm.settings import Options
from tests.support import problem, spec

H100 = targets.named("h100")
PAIRS = [
    (card, family)
    for card in targets.TARGETS.values()
    for family in card.families
    if family != "simt"
    if card.default_family
]
SIZES = st.one_of(st.integers(1, 300), st.integers(1, 70000), st.sampled_from([64, 4096, 50257]))
PROBLEMS = st.builds(
    problem,
    SIZES,
    SIZES,
    SIZES,
    st.sampled_from(["NN", "NT", "TN", "TT"]),
    st.sampled_from([jnp.bfloat16, jnp.float32]),
)


@settings(max_examples=300)
@given(PROBLEMS, st.sampled_from(PAIRS), st.booleans())
def test_candidates_fit_the_card_and_the_scratch_budget(problem, pair, batch_invariant):
    card, family = pair
    options = Options(family=family, batch_invariant=batch_invariant)
    copies = sum(x.in_scratch().span_bytes for x in (problem.a, problem.b) if not x.aligned)
    for config, us in itertools.islice(ranked(problem, card, options), 3):
        assert 0 < us < np.inf
        assert plan.refusal(problem, config, card, options) is None
        built = plan.build(problem, config, card)
        assert built.gemm.shared_bytes <= card.shared_bytes
        assert sum(built.scratch_bytes) <= copies + plan.MAX_PARTIAL_BYTES * (config.splits > 1)


@pytest.mark.parametrize("card", ["h100", "rtx4090"])
@pytest.mark.parametrize(
    ("dtype", "algorithm"), [(jnp.float8_e4m3fn, "promoted"), (np.float32, "tf32 x3")]
)
def test_every_candidate_can_promote_its_sums(card, dtype, algorithm):
    card, short = targets.named(card), problem(1024, 8192, 32)
    a, b = (replace(x, dtype=np.dtype(dtype)) for x in (short.a, short.b))
    short = replace(short, a=a, b=b, algorithm=Algorithm(algorithm))
    refusals = {plan.refusal(short, x, card, Options()) for x, _ in ranked(short, card, Options())}
    assert refusals == {None}


@pytest.mark.parametrize("family", ["sm80", "sm90"])
def test_k_is_split_for_a_small_result_unless_bits_must_not_vary(family):
    long_k = problem(128, 128, 65536, "TN")
    assert choose(long_k, H100, Options(family=family)).splits > 8
    assert choose(long_k, H100, Options(family=family, batch_invariant=True)).splits == 1


@pytest.mark.parametrize("family", ["sm80", "sm90"])
def test_an_unaligned_operand_is_repacked_only_if_it_is_read_often(family):
    square = choose(problem(4095, 4095, 4095), H100, Options(family=family))
    assert square.repack_a and square.repack_b
    assert not choose(problem(8, 9001, 7001), H100, Options(family=family)).repack_b


def test_only_short_problems_are_compiled_for_their_shape():
    def sources(*problems):
        config = choose(problems[0], H100, Options(family="sm90"))
        return {plan.build(x, config, H100).gemm.source for x in problems}

    assert len(sources(problem(8192, 8192, 8192), problem(9000, 8200, 16384))) == 1
    assert len(sources(problem(512, 512, 512), problem(512, 512, 1024))) == 2


def test_a_config_of_a_short_problem_gives_long_ones_a_shared_kernel():
    def explained(size, config=None):
        with jaxgemm.options(target="h100"):
            (record,) = jaxgemm.explain(
                lambda x: jaxgemm.matmul(x, x, config=config), spec(size, size)
            )
        return record

    config = explained(2048).config
    assert explained(2048, config).source == explained(2048).source
    assert explained(8192, config).source == explained(16384, config).source


@pytest.mark.parametrize("sizes", [(64, 64, 64), (3, 3, 3), (1, 10, 784), (2**20, 16, 16)])
def test_the_bound_that_spares_designing_tiny_tiles_holds(sizes):
    tiny = problem(*sizes)
    demand = TinyConfig.demand(
        tiny, H100, TinyConfig.candidates(tiny, H100, Options(family="simt"))
    )
    least = TinyConfig.least_demand(tiny, H100)
    assert model.estimate_us(least, H100) <= model.estimate_us(demand, H100).min()


def test_more_inputs_get_a_tile_that_leaves_them_more_registers():
    matrix, float32 = spec(8192, 8192), spec(8192, 8192, dtype=jnp.float32)

    def multiply(a, *inputs):
        return jaxgemm.matmul(a, a, epilogue=lambda acc: acc * sum(inputs))

    with jaxgemm.options(target="h100"):
        few, many = (jaxgemm.explain(multiply, matrix, *[float32] * n)[0] for n in (3, 12))
    assert few.config.spare_registers < many.config.spare_registers


@pytest.mark.parametrize("card", ["h100", "a100", "rtx4090"])
def test_no_estimate_beats_memory_on_operands_that_l2_cannot_hold(card):
    tall, target = problem(500_000, 16, 960, "TT"), targets.named(card)
    _, us = next(ranked(tall, target, Options()))
    assert us > tall.a.nbytes / target.bytes_per_us


def test_few_rows_take_the_narrow_side_of_wgmma():
    config = choose(problem(8, 14336, 4096), H100, Options(family="sm90"))
    assert config.transposed and config.tile_n <= 32


def test_a_layer_at_many_batch_sizes_shares_its_kernels():
    problems = [problem(m, 4096, 1024) for m in range(1, 201)]
    plans = [plan.build(x, choose(x, H100, Options()), H100) for x in problems]
    assert len({launch.source for x in plans for launch in x.launches}) <= 20


@pytest.mark.parametrize(
    ("shape", "is_fixed"),
    [
        ((16, 4096, 1024), True),
        ((960, 1000, 784), True),
        ((127, 255, 63), True),
        ((77, 10, 512), False),
        ((64 * 33, 512, 512), False),
        ((512, 77, 512, "NT"), False),
        ((512, 512, 77, "TN"), False),
        ((8192, 8192, 8192), False),
    ],
)
def test_which_problems_are_compiled_for_their_shape(shape, is_fixed):
    assert choose(problem(*shape), H100, Options()).fixed_shape == is_fixed
