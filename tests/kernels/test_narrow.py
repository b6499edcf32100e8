"""What is particular to operands of 8 and 4 bits, and to sums in float16."""

import itertools
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels import reference
from tests.kernels.cases import DTYPES, FOUR_BITS, Kernel
from tests.kernels.catalogue import ragged
from tests.kernels.choices import Choice
from tests.kernels.operands import Operand
from tests.scale import thinned

each_family = pytest.mark.parametrize("family", ["sm80", "sm90"])


def every_value(name, shape):
    """Shifted from row to row, so that each value meets many places in a register."""
    rows, columns = np.indices(shape)
    codes = (columns + 37 * rows).astype(np.uint8)
    return (codes % 16 if name in FOUR_BITS else codes).view(DTYPES[name])


@each_family
def test_float8_sums_keep_small_terms(backend, family):
    a = np.full((16, 16384), 1 / 8, jnp.float8_e4m3fn)
    a[:, 0] = 256
    kernel = Kernel(Choice(family, 0), "NT", "e4m3", "f32")
    result = kernel.run(backend, Operand(a), Operand(a.T))
    reference.assert_within(result, reference.product(a, a.T), 2)


def test_fast_accumulation_drops_them(backend):
    a = np.full((16, 1024), 1 / 8, jnp.float8_e4m3fn)
    a[:, 0] = 256
    kernel = Kernel(Choice("sm90", 0), "NT", "e4m3", "f32", "ANY_F8_ANY_F8_F32_FAST_ACCUM")
    assert (kernel.run(backend, Operand(a), Operand(a.T)) == 256**2).all()


@each_family
def test_int8_sums_are_exact_where_float32_is_not(backend, family):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-128, -100, shape).astype(np.int8) for shape in [(16, 4096), (4096, 16)])
    for splits in (1, 3):
        kernel = Kernel(Choice(family, 0, splits=splits), "NT", "i8", "i32")
        reference.assert_exact(kernel.run(backend, Operand(a), Operand(b)), reference.product(a, b))


def rotated(*columns):
    """Each case on both families, and each family in both layouts by turns."""
    cases = itertools.product(*columns, ["sm80", "sm90"])
    return [(*case, ("NN", "NT", "NT", "NN")[(i + i // 4) % 4]) for i, case in enumerate(cases)]


def on_every_reader(*columns):
    in_runs = [(*case, "sm90 mma", "NT") for case in itertools.product(*columns)]
    return thinned(rotated(*columns) + in_runs, 3)


@pytest.mark.parametrize(
    ("weight", "half", "family", "layout"),
    on_every_reader(["i4", "u4", "f4", "i8", "u8", "e4m3", "e5m2"], ["bf16", "f16"]),
)
def test_every_weight_is_expanded_exactly(backend, weight, half, family, layout):
    kernel = Kernel(Choice(family, 0), layout, f"{half}*{weight}", "f32")
    identity, b = np.eye(64, dtype=DTYPES[half]), every_value(weight, (64, 256))
    b[:, ::2][~np.isfinite(b[:, ::2].astype(np.float32))] = 1  # One NaN hides its whole column.
    result = kernel.run(backend, Operand(identity), Operand(b))
    reference.assert_exact(result, reference.product(identity, b))


SCALED = [
    *("f16*i8 f16", "bf16*i4 bf16", "bf16*e4m3 f32", "f16*e5m2 f16"),
    *("bf16*u4 bf16-i8", "bf16*u4 bf16-u8", "bf16*i4 bf16-i8", "bf16*i4 bf16-u8"),
    *("f16*u4 f16-i8", "f16*u8 f16-u8", "bf16*i8 f32-f32", "bf16*f4 bf16-bf16"),
    *("bf16*f4 e8m0", "bf16*f4 e4m3", "f16*f4 e4m3"),
    *("bf16*i8 bf16-i8", "bf16*i8 bf16-u8", "f16*i8 f16-u8", "f16*i4 e4m3", "f16*e4m3 f16"),
]


@pytest.mark.parametrize(("types", "family", "layout"), on_every_reader(SCALED))
def test_a_scaled_weight_is_rounded_once(backend, types, family, layout):
    """Scales and zero points of one byte take every value that leaves the weights finite."""
    dtype, entries = types.split()
    kernel = Kernel(Choice(family, 0), layout, dtype, "f32", None, (None, (32, 1)), entries)
    (half, weight), rng = kernel.dtypes, np.random.default_rng(0)

    def finite(x):
        return np.where(abs(x.astype(np.float32)) < 2.0**120, x, np.ones_like(x))

    def drawn(name):
        if np.dtype(DTYPES[name]).itemsize == 1:
            return finite(every_value(name, (2, 256)))
        return (reference.normal(rng, (2, 256), np.float32) / 8).astype(DTYPES[name])

    scale, *zero_point = map(drawn, entries.split("-"))
    b = Operand(finite(every_value(weight, (64, 256))), scale, (32, 1), *zero_point)
    wanted = b.dequantized().astype(np.float32).astype(DTYPES[half])
    reference.assert_exact(kernel.run(backend, Operand(np.eye(64, dtype=wanted.dtype)), b), wanted)


SUMMED = [
    *("bf16*u4 f16-i8", "bf16*i4 f32-i8", "bf16*u4 f32-u8", "bf16*i8 f32-i8", "bf16*u8 bf16-u8"),
    *("f16*u4 f32-i8", "f16*i8 f16-u8"),
]


@pytest.mark.parametrize("types", thinned(SUMMED, 2))
def test_a_scale_that_multiplies_sums_rounds_no_weight(backend, types):
    dtype, entries = types.split()
    kernel = Kernel(Choice("sm90 mma", 0), "NT", dtype, "f32", None, (None, (128, 1)), entries)
    (half, weight), (scale_dtype, zero_dtype) = kernel.dtypes, entries.split("-")
    scale = reference.normal(np.random.default_rng(0), (2, 256), DTYPES[scale_dtype])
    b = Operand(every_value(weight, (256, 256)), scale, (128, 1), every_value(zero_dtype, (2, 256)))
    result = kernel.run(backend, Operand(np.eye(256, dtype=DTYPES[half])), b)
    reference.assert_exact(result, b.dequantized().astype(np.float32))


@pytest.mark.parametrize(("size", "scale"), [(2.0**127, 2.0**-20), (2.0**-100, 2.0**100)])
def test_unscaled_sums_keep_the_range_of_scaled_ones(backend, size, scale):
    kernel = Kernel(Choice("sm90 mma", 0), "NT", "bf16*i8", "f32", None, (None, (128, 1)))
    a = np.full((3, 256), size, jnp.bfloat16)
    b = Operand(np.full((256, 16), -128, np.int8), np.full((2, 16), scale, np.float32), (128, 1))
    assert (kernel.run(backend, Operand(a), b) == -128 * 256 * scale * size).all()


@pytest.mark.parametrize("number", [0, 2])
@pytest.mark.parametrize(("dtype", "block"), [("bf16*u4", 128), ("f16*f4", 16)])
def test_groups_of_up_to_eight_rows_and_longer_ones(backend, number, dtype, block):
    blocks, groups = (None, (block, 1)), (8, 0, 9, 1, 41)
    case = ragged("sm90 mma", number, dtype=dtype, blocks=blocks, layout="NT", groups=groups)
    replace(case, m=64, n=272, k=416, data="normal").check(backend)


def test_small_e8m0_scales_are_exact_beside_large_ones(backend):
    """Warps fold their scales into the expansion up to about column 120, and no further."""
    kernel = Kernel(Choice("sm90 mma", 0), "NT", "bf16*f4", "f32", None, (None, (32, 1)), "e8m0")
    codes = np.arange(256).clip(2, 250) - np.arange(4)[:, None] % 2 * (np.arange(256) > 8) * 3
    b = Operand(every_value("f4", (128, 256)), codes.astype(np.uint8).view(DTYPES["e8m0"]), (32, 1))
    result = kernel.run(backend, Operand(np.eye(128, dtype=jnp.bfloat16)), b)
    reference.assert_exact(result, b.dequantized())


@each_family
def test_the_greatest_e8m0_scale_is_nan(backend, family):
    kernel = Kernel(Choice(family, 0), "NT", "bf16*f4", "f32", None, (None, (32, 1)), "e8m0")
    scale = np.uint8([[127] * 255 + [255], [128] * 256]).view(DTYPES["e8m0"])
    a, b = np.ones((64, 64), jnp.bfloat16), Operand(every_value("f4", (64, 256)), scale, (32, 1))
    reference.assert_exact(
        kernel.run(backend, Operand(a), b), reference.product(a, b.dequantized())
    )


def test_float16_sums_are_rounded_to_float16(backend):
    """Once the sum is 2048, an instruction's 16 terms of 1/32 are less than half a unit."""
    a, b = np.full((16, 256), 1 / 32, np.float16), np.ones((256, 16), np.float16)
    a[:, 0] = 2048
    kernel = Kernel(Choice("sm80", 0), "NN", "f16", "f16", "F16_F16_F16")
    assert (kernel.run(backend, Operand(a), Operand(b)) == 2048).all()


@pytest.mark.parametrize("kind", ["sm80", "sm80 direct"])
def test_scaled_int8_sums_are_exact_at_their_extremes(backend, kind):
    """Each block's sum must fit into the float whose bits it starts from."""
    a = np.int8([[-128], [127], [0], [1]]).repeat(4, 0).repeat(256, 1)
    scale = np.ones((16, 2), np.float32)
    kernel = Kernel(Choice(kind, -1), "NT", "i8", "f32", blocks=((1, 128), (128, 1)))
    result = kernel.run(backend, Operand(a, scale, (1, 128)), Operand(a.T, scale.T, (128, 1)))
    reference.assert_exact(result, reference.product(a, a.T))
