"""The shipped kernels compile for each architecture, with no spill and no serialised wgmma."""

import functools
import itertools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgemm
from bench.gemm import Gemm, problem_of
from bench.groups import Against, groups
from bench.layers import LAYERS
from jaxgemm import target as targets
from jaxgemm.kernels import direct, plan, sm80
from jaxgemm.runtime import nvrtc
from jaxgemm.transform.explain import lower_dry
from tests import formats
from tests import quantizing_epilogues as q
from tests.kernels.catalogue import SM90_16_BIT, hopper
from tests.scale import SCALE, thinned
from tests.support import problem, spec

OTHER_CARDS = ("rtx5090", "a100", "rtx3090")  # Beside the H100 and the RTX 4090.
LAYOUTS = ("NN", "NT", "TN", "TT")
# Sizes only matter in whether the sm80 family needs its edge checks.
VARIANTS = list(itertools.product((520, 512), (jnp.bfloat16, jnp.float32), LAYOUTS))


def cases(card, configs):
    """Each config in one variant, or in more with JAXGEMM_TEST_SCALE. 16 gives all of them."""
    variants = VARIANTS[:8] if not isinstance(configs[0], sm80.Sm80Config) else VARIANTS
    count = min(round(SCALE), len(variants))
    return [
        pytest.param(card, config, size, dtype, layout, id=f"{card}-{number}-{layout}-{step}")
        for number, config in enumerate(configs)
        if config.refusal(targets.named(card)) is None
        for step in range(count)
        for size, dtype, layout in [variants[(3 * number + step) % len(variants)]]
    ]


def hopper_configs():
    """By default the widest of each kind, which has the fewest registers to spare. Orientations,
    which only change how the output is staged, rotate."""
    persistent = [config for config in SM90_16_BIT if config.persistent]  # The same kernels.
    if SCALE > 1:
        return persistent
    kinds = {}
    for config in sorted(persistent, key=lambda config: -config.tile_n):
        kind = replace(config, tile_n=0, transposed=False, cluster_m=1, cluster_n=1)
        kinds.setdefault(kind, []).append(config)
    return [kind[i % 2 % len(kind)] for i, kind in enumerate(kinds.values())]


@functools.cache
def compiler_log(source, arch):
    return nvrtc.compile_cubin(source, arch).log


def assert_compiles_well(launch):
    log = compiler_log(launch.source, launch.arch)
    assert re.findall(r"(\d+) bytes (?:stack frame|spill \w+)", log) == ["0", "0", "0"], log
    assert "Potential Performance Loss" not in log and "warning" not in log, log


@pytest.mark.parametrize(
    ("card", "config", "size", "dtype", "layout"),
    [
        *cases("h100", hopper_configs()),
        *cases(
            "h100", [replace(x, dynamic=True) for x in thinned(hopper_configs(), 3) if x.keeps_bits]
        ),
        *cases("h100", thinned(sm80.CONFIGS, 9)),
        *cases("h100", thinned(direct.DirectConfig.shipped("sm90")[::-1], 4)),
        *cases("rtx4090", thinned(direct.CONFIGS[::-1], 8)),
        *cases("a100", thinned(sm80.CONFIGS, 3)),
        *cases("rtx3090", thinned(sm80.CONFIGS[::-1], 9)),
        *cases("rtx4090", thinned(sm80.CONFIGS[1:], 4)),
        *cases("rtx5090", thinned(sm80.CONFIGS[1:], 9)),
    ],
)
def test_gemm(card, config, size, dtype, layout):
    built = plan.build(problem(size, size, size, layout, dtype), config, targets.named(card))
    assert_compiles_well(built.gemm)


@pytest.mark.slow
def test_a_fused_layer_whose_last_wave_is_split():
    layer = problem_of(Gemm(4096, 11008, 4096, layer="bias+GELU"))
    config = hopper(128, 256, (2, 1), splits_last_wave=True)
    assert_compiles_well(plan.build(layer, config, targets.named("h100")).gemm)


@pytest.mark.parametrize("size", [519, 522], ids=["elements", "words"])
@pytest.mark.parametrize("config", thinned(direct.DirectConfig.shipped("sm90")[::-1], 4))
def test_direct_copies_of_unaligned_rows(config, size):
    built = plan.build(problem(size, size, size), config, targets.named("h100"))
    assert_compiles_well(built.gemm)


@pytest.mark.parametrize("card", thinned(["h200", "a100"], 2))
@pytest.mark.slow
def test_the_kernel_chosen_for_a_symmetric_update(card):
    with jaxgemm.options(target=card):
        arrays = spec(8, 2048, 2048), spec(8, 2048, 2048)
        (lowered,) = lower_dry(lambda x, c: jaxgemm.gemm(x, x.mT, c, alpha=2.0), arrays, {})
    assert lowered.decision.problem.symmetric
    assert_compiles_well(lowered.decision.plan.gemm)


@pytest.mark.slow
def test_the_kernel_chosen_for_symmetric_results():
    polynomial = jaxgemm.accelerate(lambda x: -4.775 * (a := x @ x.mT) + 2.0315 * (a @ a))
    with jaxgemm.options(target="h200"):
        _, lowered = lower_dry(polynomial, [spec(8, 2048, 2048)], {})
    assert lowered.decision.problem.has_symmetric_results
    assert_compiles_well(lowered.decision.plan.gemm)


@pytest.mark.parametrize(
    ("layer", "card"),
    [
        *((x, "h100") for x in LAYERS),
        *((x, "rtx4090") for x in thinned(list(LAYERS), 4)),
        *thinned(list(zip(LAYERS, itertools.cycle(OTHER_CARDS))), 6),
    ],
)
@pytest.mark.slow
def test_the_kernel_chosen_for_a_fused_layer(layer, card):
    gemm = Gemm(16384, 3072, 768, layer=layer)
    with jaxgemm.options(target=card):
        (lowered,) = lower_dry(gemm.with_jaxgemm(), gemm.operands, {})
    assert_compiles_well(lowered.decision.plan.gemm)


RAGGED_ROWS = [row for row in groups()["ragged"].rows if row.against != Against.TORCH]


@pytest.mark.parametrize(
    ("row", "card"),
    [
        *((x, "h100") for x in thinned(RAGGED_ROWS, 4)),
        *((x, "rtx4090") for x in thinned(RAGGED_ROWS[::-1], 15)),
        (RAGGED_ROWS[0], "b200"),
    ],
    ids=str,
)
def test_the_kernels_chosen_for_a_ragged_product(row, card):
    with jaxgemm.options(target=card, family=row.family, fallback="error"):
        (lowered,) = lower_dry(row.gemm.with_jaxgemm(), row.gemm.operands, {})
    assert sum(lowered.decision.plan.scratch_bytes) < 64 * 2**20
    for launch in lowered.decision.plan.launches:
        assert_compiles_well(launch)


F32, BF16, E4M3 = jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn


def large(a, b, layout, out=jnp.float32, precision=None, blocks=(None, None), m=4096):
    """Makes a matmul and its abstract operands. `blocks` are as stored."""
    n, k = (4096 if a == b else 14336), 4096

    def operand(shape, transposed, dtype, block):
        shape = shape[::-1] if transposed else shape
        if block is None:
            return spec(*shape, dtype=dtype)
        return jax.eval_shape(lambda: jaxgemm.quantize(jnp.zeros(shape), dtype, block=block))

    transposes = [letter == "T" for letter in layout]
    multiply = functools.partial(
        jaxgemm.matmul,
        transpose_a=transposes[0],
        transpose_b=transposes[1],
        precision=lax.DotAlgorithmPreset.__members__.get(precision, precision),
        preferred_element_type=out,
    )
    return lambda: (multiply, list(map(operand, [(m, k), (k, n)], transposes, (a, b), blocks)))


PRECISIONS = {
    "tf32-NN": large(F32, F32, "NN"),
    "fp8-NT": large(E4M3, E4M3, "NT", BF16),
    "tf32-NT": large(F32, F32, "NT"),
    "tf32-TN": large(F32, F32, "TN"),
    "highest": large(F32, F32, "NN", precision="highest"),
    "highest-TT": large(F32, F32, "TT", precision="highest"),
    "bf16-x3": large(F32, F32, "NN", precision="BF16_BF16_F32_X3"),
    "bf16-x6": large(F32, F32, "NN", precision="BF16_BF16_F32_X6"),
    "int8-NN": large(jnp.int8, jnp.int8, "NN", jnp.int32),
    "fp8-in-blocks": large(E4M3, E4M3, "NT", BF16, blocks=((1, 128), (128, 128))),
    "int8-in-blocks": large(jnp.int8, jnp.int8, "NT", BF16, blocks=((1, 128), (128, 128))),
    "int8-weights": large(BF16, jnp.int8, "NN", BF16, blocks=(None, (None, 1))),
    "int4-weights": large(BF16, jnp.int4, "NN", BF16, blocks=(None, (128, 1))),
    "int8-weights-float32": large(BF16, jnp.int8, "NN"),
    "int8-prefill": large(BF16, jnp.int8, "NN", BF16, blocks=(None, (None, 1)), m=512),
    "int8-decode": large(BF16, jnp.int8, "NN", BF16, blocks=(None, (None, 1)), m=16),
    "int4-decode": large(BF16, jnp.int4, "NN", BF16, blocks=(None, (128, 1)), m=16),
}


@pytest.mark.parametrize(
    ("name", "card"),
    [
        *((x, "h100") for x in PRECISIONS),
        *((x, "rtx4090") for x in thinned(list(PRECISIONS)[1:], 5)),
        *thinned(list(itertools.product(list(PRECISIONS)[1:], OTHER_CARDS)), 13),
    ],
)
@pytest.mark.slow
def test_the_kernels_chosen_for_a_precision(name, card):
    function, operands = PRECISIONS[name]()
    with jaxgemm.options(target=card, fallback="error"):
        (lowered,) = lower_dry(function, operands, {})
    for launch in lowered.decision.plan.launches:
        assert_compiles_well(launch)


@pytest.mark.parametrize(
    ("name", "card", "rows"),
    thinned(list(itertools.product(formats.FORMATS, ["h100", "a100", "rtx4090"], [16, 512])), 5),
)
def test_the_kernels_chosen_for_a_checkpoints_format(name, card, rows):
    w = formats.weights(name, 2048, 1024)
    with jaxgemm.options(target=card, fallback="error"):
        (lowered,) = lower_dry(lambda x, w: x @ w.T, (spec(rows, 1024), w), {})
    assert lowered.decision.problem.has_weights
    for launch in lowered.decision.plan.launches:
        assert_compiles_well(launch)


# These leave the fewest registers, each on a card where a neighbouring config spills.
TIGHTEST = [
    ("a100", "int8-prefill"),
    ("a10", "int8-in-blocks"),
    ("rtx3090", "int4-weights"),
    ("l40", "fp8-in-blocks"),
    ("l4", "fp8-NT"),
    ("rtx4080", "bf16-x3"),
    ("rtx4090", "int8-NN"),
    ("rtx5090", "fp8-in-blocks"),
    ("rtx5090", "int8-weights"),
    ("b200", "int4-decode"),
]


@pytest.mark.parametrize(("card", "name"), TIGHTEST)
@pytest.mark.slow
def test_the_tightest_choices_of_each_card(card, name):
    test_the_kernels_chosen_for_a_precision(name, card)


TRAINING = {
    "left": ((1, 128), (1, None)),
    "right": ((1, None), (1, 128)),
    "both": ((1, 128), (1, 128)),
}
ON_8_BITS = [
    *((card, E4M3) for card in ("h100", "l40", "rtx5090")),
    *((card, jnp.int8) for card in ("h100", "a100", "rtx3090", "rtx4090", "rtx5090")),
]


@pytest.mark.slow
@pytest.mark.parametrize(("card", "dtype"), ON_8_BITS)
@pytest.mark.parametrize("sides", thinned(list(TRAINING)[::-1], 3))
def test_the_kernel_chosen_for_scales_of_each_row(card, dtype, sides):
    function, operands = large(dtype, dtype, "NT", BF16, blocks=TRAINING[sides])()
    with jaxgemm.options(target=card, fallback="error"):
        (lowered,) = lower_dry(function, operands, {})
    use = lowered.decision
    assert not use.preparations and len(use.plan.launches) == 1
    assert_compiles_well(use.plan.gemm)
    if card == "h100" and sides != "both":  # Scales cost little only on wgmma's rows.
        assert use.config.oriented(use.problem).scales[1] is None


def chosen_for_experts_on_8_bits(card, dtype):
    def products(tokens, indices, w, cotangent, sizes):
        y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), tokens[indices], w)
        return y, pull_back(cotangent)

    step = jaxgemm.accelerate(products, quantize="fp8" if dtype == E4M3 else "int8")
    groups = 2 if card == "h100" else 8  # Hopper quantizes the weights' gradient of larger groups.
    indices, sizes = spec(32768, dtype=jnp.int32), spec(groups, dtype=jnp.int32)
    operands = spec(16384, 4096), indices, spec(groups, 4096, 14336), spec(32768, 14336), sizes
    with jaxgemm.options(target=card, fallback="error"):
        uses = [x.decision for x in lower_dry(step, operands, {})]
    assert [x.problem.bits for x in uses] == [8] * 3
    return [x.plan.gemm for x in uses]


@pytest.mark.slow
@pytest.mark.parametrize(("card", "dtype"), thinned(ON_8_BITS, 2))
def test_the_kernels_chosen_for_experts_on_8_bits(card, dtype):
    if (card, dtype) == ("rtx5090", jnp.int8) and "cu12" in str(nvrtc.installed_versions()):
        pytest.xfail("NVRTC 12.9 spills two registers in the gradient of the rows")
    for gemm in chosen_for_experts_on_8_bits(card, dtype):
        assert_compiles_well(gemm)


@pytest.mark.parametrize(
    ("card", "splits", "both"),
    thinned(
        [("h100", 2, True), ("rtx3090", 2, False), ("a100", 20, False), ("rtx5090", 20, True)], 2
    ),
)
def test_repack_and_reduce(card, splits, both):
    config = replace(sm80.CONFIGS[-1], splits=splits, repack_a=True, repack_b=both)
    repack, _, reduce = plan.build(problem(99, 99, 9999), config, targets.named(card)).launches
    assert_compiles_well(repack)
    assert_compiles_well(reduce)


def _exponentials(z):
    values = jnp.exp2(z)
    return values.astype(BF16), values.sum(-1)


REDUCING = {
    "exponentials": (_exponentials, BF16),
    "nearest": (lambda z: jnp.argmin(jnp.arange(3072) - 2 * z, -1), F32),
    "logsumexp": (lambda z: jax.nn.logsumexp(z, -1), BF16),
    "both axes": (lambda z: (z, z.sum(0), (z * z).sum(-1)), BF16),
}


@pytest.mark.parametrize("card", ["h100", "a100", "rtx4090"])
@pytest.mark.parametrize("name", REDUCING)
@pytest.mark.slow
def test_the_kernels_chosen_for_a_reduction(name, card):
    epilogue, dtype = REDUCING[name]
    operands = spec(16384, 768, dtype=dtype), spec(768, 3072, dtype=dtype)
    with jaxgemm.options(target=card, fallback="error"):
        (lowered,) = lower_dry(jaxgemm.matmul, operands, {"epilogue": epilogue})
    for launch in lowered.decision.plan.launches:
        assert_compiles_well(launch)


def _quantizing_gelu(dtype, forms, held):
    def epilogue(z):
        return forms(jax.nn.gelu(z).astype(held), dtype)

    return functools.partial(jaxgemm.matmul, epilogue=epilogue), (
        spec(8192, 2048),
        spec(2048, 8192),
    )


def _quantizing_swiglu(dtype, step, inputs, blocked_side):
    operands = q.narrow_types(8192, 8192, 2048, dtype, blocked_side)
    return step, (*operands, *[spec(8192, 8192)] * inputs)


_REMAKING = functools.partial(q.swiglu_backward, remakes_h=True)
QUANTIZING = {
    "forward": (_quantizing_swiglu, q.swiglu_forward, 1, 0),
    "forward, transposed": (_quantizing_swiglu, q.swiglu_forward, 1, 1),
    "backward": (_quantizing_swiglu, q.swiglu_backward, 2, 0),
    "backward with h": (_quantizing_swiglu, _REMAKING, 2, 1),
    "rows of float32": (_quantizing_gelu, q.by_rows, F32),
    "both ways": (_quantizing_gelu, q.both_ways, BF16),
}


@pytest.mark.parametrize(
    ("name", "card"),
    [
        *((x, "h100") for x in QUANTIZING),
        *thinned(list(itertools.product(QUANTIZING, ("rtx4090", *OTHER_CARDS))), 5),
    ],
)
@pytest.mark.slow
def test_the_kernel_chosen_for_a_quantizing_epilogue(name, card):
    make, *choices = QUANTIZING[name]
    dtype = E4M3 if targets.named(card).multiplies_float8 else jnp.int8
    function, operands = make(dtype, *choices)
    with jaxgemm.options(target=card, fallback="error"):
        use = q.decision_of(function, *operands)
    assert use.problem.quantizations
    (launch,) = use.plan.launches
    assert_compiles_well(launch)
