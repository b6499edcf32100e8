"""Each kind of operand on each kind of tensor-core kernel, through layouts, edges and passes.

Every combination would take hours to compile. Situations rotate through the list instead. Each step
of JAXGEMM_TEST_SCALE advances the rotation once more, and brings more random cases.
"""

import itertools
import math
import random
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxgemm
from jaxgemm.transform.explain import lower_dry
from tests.kernels import reference
from tests.kernels.cases import DTYPES, FOUR_BITS, LAYOUTS, Case, Kernel
from tests.kernels.choices import Choice
from tests.kernels.expected import SPLITTING
from tests.kernels.operands import WHOLE
from tests.scale import SCALE, thinned
from tests.support import dequantized, quantized


def kind(dtype, out, precision=None, blocks=(None, None), scale_dtype="f32"):
    return Kernel(None, "NN", dtype, out, precision, blocks, scale_dtype)


KINDS = [
    kind("f32", "f32"),
    kind("f32", "bf16", "TF32_TF32_F32"),
    kind("f32", "f32", "highest"),
    *(kind("f32", "f32", preset) for preset in SPLITTING),
    kind("f16", "f16", "F16_F16_F16"),
    kind("e4m3", "bf16"),
    kind("e4m3*e5m2", "f32"),
    kind("e5m2*e4m3", "f32", "ANY_F8_ANY_F8_F32_FAST_ACCUM"),
    kind("e5m2", "e5m2"),
    kind("i8", "i32"),
    kind("i8", "i8"),
    kind("bf16*i8", "bf16"),
    kind("i8*f16", "f32"),
    kind("f16*i4", "f16"),
    kind("i4*bf16", "f32"),
    kind("e4m3", "bf16", blocks=((1, 128), (128, 128))),
    kind("e5m2*e4m3", "f32", blocks=((1, 128), (128, 1)), scale_dtype="bf16"),
    kind("e4m3", "f32", blocks=(None, (256, 48))),
    kind("i8", "f32", blocks=((128, 128), (128, 1))),
    kind("bf16*i4", "bf16", blocks=(None, (128, 1)), scale_dtype="bf16"),
    kind("f16*i4", "f32", blocks=(None, (32, 1)), scale_dtype="f16"),
    kind("i4*f16", "f16", blocks=((1, 64), None)),
    kind("bf16*i8", "f32", blocks=(None, (64, 24))),
    kind("i8*bf16", "bf16", blocks=((1, 96), None), scale_dtype="bf16"),
    kind("bf16*u4", "bf16", blocks=(None, (128, 1)), scale_dtype="f16-i8"),
    kind("f16*u4", "f16", blocks=(None, (64, 1)), scale_dtype="f16-u8"),
    kind("i4*bf16", "f32", blocks=((1, WHOLE), None), scale_dtype="bf16-i8"),
    kind("bf16*u8", "f32", blocks=(None, (32, 1)), scale_dtype="f32-bf16"),
    kind("bf16*e4m3", "bf16", blocks=(None, (128, 128))),
    kind("e5m2*f16", "f32"),
    kind("bf16*f4", "bf16", blocks=(None, (32, 1)), scale_dtype="e8m0"),
    kind("bf16*f4", "f32", blocks=(None, (16, 1)), scale_dtype="e4m3"),
    kind("f4*f16", "f16", blocks=((1, 16), None), scale_dtype="e4m3"),
]

REPACK = {"repack_a": True, "repack_b": True}

# M, N and K, and the changes to the case and to the config.
SITUATIONS = {
    "edges": ((160, 96, 416), {}, {}),
    "odd": ((67, 77, 299), {}, {}),
    "fused": ((96, 160, 288), {"epilogue": "int8 affine"}, {}),
    "split": ((32, 75, 672), {"epilogue": "int8 affine"}, {"splits": 2}),
    "batched": ((32, 64, 288), {"a_batch": (2, 1), "b_batch": (1, 2)}, {}),
    "misaligned": ((64, 96, 288), {"offsets": (3, 5, 3)}, {}),
    "repacked": ((35, 45, 331), {"a_batch": (2,), "b_batch": (2,)}, REPACK),
}


def situated(kernel, choice, layout, sizes, case_changes, config_changes):
    if "direct" in choice.kind:
        config_changes = {**config_changes, "splits": 1}
    kernel = replace(kernel, config=replace(choice, **config_changes), layout=layout)
    case = Case(kernel, *sizes, **case_changes)
    if not FOUR_BITS & {*kernel.dtypes}:
        return case
    # 4 bits are widened before the kernel unless their rows are aligned, and XLA copies slices.
    side = int(kernel.dtypes[1] in FOUR_BITS)
    axis = ("km", "nk")[side][kernel.transposes[side]]
    offsets = tuple(0 if i == side else x for i, x in enumerate(case.offsets))
    return replace(case, offsets=offsets, **{axis: math.ceil(getattr(case, axis) / 32) * 32})


def check(backend, case):
    """Integers show a misplaced term, normal data a lost bit, and tainted data a stray read."""
    case.check(backend)
    kernel = case.kernel
    if kernel.out != "e5m2":
        replace(case, data="normal").check(backend)
    if kernel.dtype != "i8" and kernel.precision not in SPLITTING:
        replace(case, data="tainted").check(backend)


def rotation(choice, kinds, start=0):
    names = list(SITUATIONS)
    for lap, (i, kernel) in itertools.product(range(math.ceil(SCALE)), enumerate(kinds, start)):
        name, layout = names[(i + lap) % len(names)], LAYOUTS[(i + lap) % len(LAYOUTS)]
        numbered = replace(choice, number=i + 11 * lap)
        case = situated(kernel, numbered, layout, *SITUATIONS[name])
        yield pytest.param(case, id=f"{case.kernel}-{name}")


@pytest.mark.parametrize(
    "case", [*rotation(Choice("sm90"), KINDS), *rotation(Choice("sm80"), thinned(KINDS, 3), 3)]
)
@pytest.mark.slow
def test_pipelined_kernels(backend, case):
    check(backend, case)


@pytest.mark.parametrize("case", list(rotation(Choice("sm80 direct"), thinned(KINDS, 7))))
def test_direct_kernels(backend, case):
    check(backend, case)


@pytest.mark.parametrize("lap", range(math.ceil(2 * SCALE)))
def test_random_cases(backend, lap):
    rng = random.Random(lap)
    family = rng.choice(["sm80", "sm90", "sm90"])
    number = rng.choice([None, *rng.sample(range(1000), 3)])
    choice = Choice(f"{family} direct" if rng.random() < 0.15 else family, number)
    # Were every extent free, hardly a case would be aligned.
    step = rng.choice([32, 16, 1])
    sizes = [rng.randrange(step, most, step) for most in (290, 290, 700)]
    a_batch, b_batch = rng.choice([((), ())] * 4 + [((2,), (2,)), ((), (2,)), ((2, 1), (1, 2))])
    case_changes = {
        "a_batch": a_batch,
        "b_batch": b_batch,
        "offsets": rng.choice([(0, 0, 0)] * 2 + [tuple(rng.choices([0, 1, 3, 4, 6], k=3))]),
        "clusters": rng.randint(1, 3),
        "epilogue": "int8 affine" if rng.random() < 0.3 else None,
    }
    config_changes = {name: rng.random() < 0.3 for name in REPACK}
    config_changes["splits"] = rng.choice([1, 1, 1, 2, 3])
    kernel, layout = rng.choice(KINDS), rng.choice(LAYOUTS)
    check(backend, situated(kernel, choice, layout, sizes, case_changes, config_changes))


# A kernel makes two products only of operands of one width.
EVEN_KINDS = [
    ("sm90", "f32", None),
    ("sm80", "f32", None),
    ("sm90", "e4m3", None),
    ("sm80", "e4m3", None),
    ("sm80", "i8", None),
    ("sm90", "i8", None),
    ("sm90", "f32", "highest"),
    ("sm80", "f32", "highest"),
]
each_even_kind = pytest.mark.parametrize(("family", "dtype", "precision"), thinned(EVEN_KINDS, 2))


def integers(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [reference.integers(rng, shape, DTYPES[dtype]) for shape in shapes]


@each_even_kind
def test_two_products(backend, family, dtype, precision):
    x, gate, up = integers(dtype, (72, 299), (299, 77), (299, 77))
    keywords = {"activation": abs, "precision": precision, "preferred_element_type": np.float32}
    with backend.options(family, sms=2, card="rtx4090" if family == "sm80" else None):
        result = backend.run(lambda *xs: jaxgemm.gated_matmul(*xs, **keywords), x, gate, up)
    reference.assert_exact(result, abs(reference.product(x, gate)) * reference.product(x, up))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "left", "right", "k"),
    [
        ("e4m3", (1, 128), (128, 128), 1280),
        ("e4m3", (128, 128), (1, 128), 1157),
        ("e4m3", (1, 128), (1, 128), 640),
        ("i8", (1, 128), (128, 128), 1157),
    ],
)
def test_block_scales_as_blackwell_reads_them(backend, dtype, left, right, k):
    a = quantized((150, k), DTYPES[dtype], block=left)
    b = quantized((140, k), DTYPES[dtype], block=right)

    def product(a, b):
        return jaxgemm.matmul(a, b, transpose_b=True, preferred_element_type=np.float32)

    with backend.options("sm80", sms=2, card="rtx5090") as target:
        if dtype == "e4m3" and not target.multiplies_float8:
            pytest.skip(f"{target.name} does not multiply fp8")
        (lowered,) = lower_dry(product, (a, b), {})
        assert all(lowered.decision.problem.scales)
        result = backend.run(product, a, b)
    reference.assert_exact(result, dequantized(a) @ dequantized(b).T)


@pytest.mark.parametrize("family", ["sm80", "sm90"])
def test_float32_gradient_of_a_shared_operand_sums_slabs(backend, family):
    a, b, cotangent = integers("f32", (64, 64), (3, 64, 300), (3, 64, 300))

    def gradient(b, cotangent):
        return jax.linear_transpose(lambda a: jaxgemm.matmul(a, b), a)(cotangent)[0]

    with backend.options(family, sms=2):
        (lowered,) = lower_dry(gradient, (b, cotangent), {})
        result = backend.run(gradient, b, cotangent)
    assert lowered.decision.problem.slabs == 3
    reference.assert_exact(result, reference.product(cotangent, b.swapaxes(1, 2)).sum(0))
