"""The cost model's choices on the cards that it was not fitted on."""

import functools
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm as jg
from jaxgemm import card as cards
from jaxgemm import target as targets
from jaxgemm.kernels.cost import l2
from jaxgemm.problem import Algorithm
from jaxgemm.select.choose import fastest
from jaxgemm.settings import Options
from jaxgemm.target import MIB
from tests.support import problem, spec
from tests.test_target import device

ON_MMA = ("a100", "a10", "rtx3090", "l40", "l4", "rtx4080", "rtx4090", "rtx5090")
SQUARE = problem(4096, 4096, 4096, "NT")


def typed(product, a, b=None, algorithm=Algorithm.FASTEST):
    lhs, rhs = replace(product.a, dtype=np.dtype(a)), replace(product.b, dtype=np.dtype(b or a))
    return replace(product, a=lhs, b=rhs, algorithm=algorithm)


def best(product, card):
    return fastest(product, targets.named(card) if isinstance(card, str) else card, Options())


def area(product, card):
    config, _ = best(product, card)
    return config.tile_m * config.tile_n


@pytest.mark.parametrize("card", ON_MMA)
def test_a_large_product_gets_warps_of_64_by_64(card):
    for sizes in [(4096,) * 3, (8192,) * 3, (16384, 3072, 768), (5000, 7000, 3000), (4095,) * 3]:
        config, _ = best(problem(*sizes), card)
        assert (config.tile_m // config.warps_m, config.tile_n // config.warps_n) == (64, 64)
        assert min(config.tile_m, config.tile_n) >= 128 and config.splits == 1


@pytest.mark.parametrize("card", ON_MMA)
def test_large_products_of_other_types_get_large_tiles(card):
    products = [
        typed(SQUARE, np.float32),
        typed(SQUARE, np.int8),
        typed(SQUARE, np.float32, algorithm=Algorithm.BF16_X3),
    ]
    if targets.named(card).multiplies_float8:
        products.append(typed(SQUARE, jnp.float8_e4m3fn, algorithm=Algorithm.PROMOTED))
    assert min(area(x, card) for x in products) >= 128 * 128
    for weights in (jnp.int8, jnp.int4):
        layer = typed(problem(4096, 14336, 4096, "NT"), jnp.bfloat16, weights)
        assert area(layer, card) >= 128 * 64


@pytest.mark.parametrize("card", ON_MMA)
def test_few_rows_get_a_short_tile_and_take_about_as_long_as_memory(card):
    decode = problem(16, 28672, 8192)
    config, us = best(decode, card)
    assert config.tile_m <= 32
    assert 1 < us * targets.named(card).bytes_per_us / decode.b.nbytes < 1.4


@pytest.mark.parametrize("card", ON_MMA)
def test_no_layer_pads_a_few_rows_to_a_tall_tile(card):
    for n, k in [(11008, 4096), (14336, 4096), (4096, 14336), (8192, 8192), (12288, 3072)]:
        for m, tallest in [(1, 32), (16, 32), (32, 64)]:
            assert best(problem(m, n, k), card)[0].tile_m <= tallest


@pytest.mark.parametrize(
    ("kind", "capability", "sms", "l2_mib", "gb_s", "mhz"),
    [
        ("NVIDIA GeForce RTX 3060", "8.6", 28, 3, 360, 1777),
        ("NVIDIA RTX A6000", "8.6", 84, 6, 768, 1800),
        ("NVIDIA GeForce RTX 4070", "8.9", 46, 36, 504, 2475),
        ("NVIDIA L40S", "8.9", 142, 96, 864, 2520),
        ("NVIDIA GeForce RTX 5080", "12.0", 84, 64, 960, 2617),
        ("NVIDIA A30", "8.0", 56, 24, 933, 1440),
    ],
)
def test_an_unlisted_card_gets_large_tiles(kind, capability, sms, l2_mib, gb_s, mhz, monkeypatch):
    found = cards.Properties(l2_mib * MIB, gb_s * 1e3, mhz)
    monkeypatch.setattr(cards, "properties", lambda _: found)
    target = targets.of_device(device(kind, capability, sms))
    assert target.halves_float32_sums == ("GeForce" in kind)
    assert area(SQUARE, target) >= 128 * 128


def test_only_geforce_cards_gain_by_narrow_sums():
    halves = typed(SQUARE, np.float16, algorithm=Algorithm.HALF_SUMS)
    assert best(halves, "rtx4090")[1] < 0.8 * best(SQUARE, "rtx4090")[1]
    assert best(halves, "l40")[1] == best(SQUARE, "l40")[1]


def test_memory_sends_operands_again_only_if_l2_cannot_keep_them():
    wave = 1024 * 1024
    small, large = (targets.named(x) for x in ("rtx3090", "l40"))
    assert l2.refetched_bytes(SQUARE, small, wave) == 3 * SQUARE.factor_bytes
    assert l2.refetched_bytes(SQUARE, large, wave) == 0
    assert l2.refetched_bytes(problem(16, 65536, 4096), small, wave) == 0


def test_a_slower_hopper_gets_longer_estimates_from_the_same_weights():
    h100, decode = targets.named("h100"), problem(16, 28672, 8192)
    assert best(decode, replace(h100, bytes_per_us=2e6))[1] > 1.5 * best(decode, h100)[1]
    assert best(SQUARE, replace(h100, sm_count=114))[1] > 1.05 * best(SQUARE, h100)[1]


@pytest.mark.parametrize("card", ON_MMA)
def test_accelerate_fuses_a_large_layer_and_leaves_an_outer_product(card):
    def layers(x, w, bias):
        return jnp.tanh(x @ w + bias), bias[:, None] @ bias[None]

    with jg.options(target=card):
        layer, outer = jg.explain(
            jg.accelerate(layers), spec(16384, 768), spec(768, 3072), spec(3072)
        )
    assert layer.config.tile_m * layer.config.tile_n >= 128 * 128
    assert outer.kernel is None


@pytest.mark.parametrize("scaled", [False, True])
def test_an_a100_widens_weights_that_meet_many_rows(scaled):
    def prepared(rows, card="a100", **options):
        w = spec(4096, 4096, dtype=jnp.float8_e4m3fn)
        w = jg.Quantized(w, spec(32, 32), block=(128, 128)) if scaled else w
        multiply = functools.partial(jg.dot_general, dimension_numbers=((1, 0), ((), ())))
        with jg.options(target=card, fallback="error", **options):
            (record,) = jg.explain(multiply, spec(rows, 4096), w)
        return record.prepared

    assert "right operand to bfloat16" in prepared(8192)
    assert prepared(16) is prepared(8192, "h100") is prepared(8192, batch_invariant=True) is None


def test_xla_dequantizes_where_no_tile_has_registers_for_the_scales():
    entries = spec(256, 4096, dtype=jnp.int8)
    values, scale = spec(4096, 4096, dtype=jnp.uint4), spec(256, 4096)
    w = jg.Quantized(values, scale, block=(16, 1), zero_point=entries)
    with jg.options(target="a100", fallback="error"):
        (record,) = jg.explain(jg.matmul, w.T, spec(4096, 512))
    assert record.prepared == "dequantizes the left operand to bfloat16"
