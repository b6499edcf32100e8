"""What is particular to operands of 8 and 4 bits, and to sums in float16."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels import reference
from tests.kernels.cases import DTYPES, Kernel
from tests.kernels.choices import Choice
from tests.kernels.operands import Operand
from tests.scale import thinned

each_family = pytest.mark.parametrize("family", ["sm80", "sm90"])


def every_value(name, shape):
    """Shifted from row to row, so that each value meets many places in a register."""
    rows, columns = np.indices(shape)
    codes = (columns + 37 * rows).astype(np.uint8)
    return (codes % 16).astype(jnp.int4) if name == "i4" else codes.view(DTYPES[name])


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


@pytest.mark.parametrize(
    ("family", "layout", "dtype"),
    thinned(
        [
            ("sm80", "NN", "bf16*i4"),
            ("sm80", "NT", "f16*i4"),
            ("sm80", "NT", "bf16*i8"),
            ("sm80", "NN", "f16*i8"),
            ("sm90", "NT", "f16*i4"),
            ("sm90", "NN", "bf16*i4"),
            ("sm90", "NN", "f16*i8"),
            ("sm90", "NT", "bf16*i8"),
        ],
        2,
    ),
)
def test_every_weight_is_expanded_exactly(backend, family, layout, dtype):
    kernel = Kernel(Choice(family, 0), layout, dtype, "f32")
    half, weight = kernel.dtypes
    a, b = np.eye(64, dtype=DTYPES[half]), every_value(weight, (64, 256))
    reference.assert_exact(kernel.run(backend, Operand(a), Operand(b)), b.astype(np.float64))


@pytest.mark.parametrize(("family", "dtype"), [("sm80", "f16*i8"), ("sm90", "bf16*i4")])
def test_a_scaled_weight_is_rounded_once(backend, family, dtype):
    half, weight = dtype.split("*")
    kernel = Kernel(Choice(family, 0), "NN", dtype, "f32", None, (None, (32, 1)), half)
    scale = reference.normal(np.random.default_rng(0), (2, 256), DTYPES[half])
    a, b = np.eye(64, dtype=DTYPES[half]), Operand(every_value(weight, (64, 256)), scale, (32, 1))
    reference.assert_exact(kernel.run(backend, Operand(a), b), b.dequantized().astype(a.dtype))


def test_float16_sums_are_rounded_to_float16(backend):
    """Once the sum is 2048, an instruction's 16 terms of 1/32 are less than half a unit."""
    a, b = np.full((16, 256), 1 / 32, np.float16), np.ones((256, 16), np.float16)
    a[:, 0] = 2048
    kernel = Kernel(Choice("sm80", 0), "NN", "f16", "f16", "F16_F16_F16")
    assert (kernel.run(backend, Operand(a), Operand(b)) == 2048).all()
