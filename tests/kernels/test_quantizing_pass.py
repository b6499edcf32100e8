"""The pass that quantizes an array gives the bits of primitive/rounding.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm as jg
from jaxgemm.dtypes import BF16, F16, F32
from jaxgemm.epilogue.forms import Form
from jaxgemm.kernels.quantizing_pass import Copy, Quantizing, Span, stack_of
from jaxgemm.primitive import quantizing
from jaxgemm.problem import Gather
from jaxgemm.target import named
from tests.emu import driver
from tests.kernels.backends import ALIGNED
from tests.quantizing_pass import (
    COLUMNS,
    E4M3,
    E5M2,
    FOUR,
    INT8,
    ROWS,
    TILES,
    WHOLE_COLUMNS,
    assert_same_bits,
    on_cpu,
    passes_lowered,
    quantizer,
    varied,
)
from tests.support import dequantized


@pytest.fixture
def check(backend):
    """Runs a function at any size, compares it with the CPU, and gives the passes that it made."""

    def run(fn, *args, card="h100", offsets=ALIGNED, expected=None):
        at_any_size = jg.options(batch_invariant=True)
        with backend.options(None, card=card), at_any_size, passes_lowered() as calls:
            actual = backend.run(fn, *args, offsets=offsets)
        assert calls, "XLA did the work"
        assert_same_bits(actual, on_cpu(fn, *args) if expected is None else expected)
        return calls

    return run


TYPES = [
    ("h100", BF16, E4M3),
    ("a100", BF16, INT8),
    ("h100", F32, E5M2),
    ("rtx3090", F16, E4M3),
    ("l40", F32, INT8),
    ("a100", F32, E5M2),
]


def extreme(dtype):
    """Each kind of trouble fills some rows, and some columns."""
    x, info = varied((256, 256), F32), jnp.finfo(dtype)
    for first, y in ((0, x), (128, x.T)):
        y[first], y[first + 1] = 0, -0.0
        y[first + 2] *= 1e-12 if dtype != F16 else 1e-6
        y[first + 3, :128] = np.linspace(-1, 1, 128) * float(info.max)
        y[first + 4] = np.arange(256) % 5 * float(info.tiny)
        y[first + 5] = np.arange(256) % 128 - 0.5 * (np.arange(256) % 128 < 127)  # These are ties.
        y[first + 6] = 2.0 ** -(np.arange(256) % 40)
    x[:, 128:135][:128] = x[:7, :128].T
    x[:7, 128:] = x[:7, :128]
    x[20, 21], x[150, 41], x[61, 200], x[200, 201] = np.nan, np.inf, -np.inf, -np.nan
    return x.astype(dtype)


@pytest.mark.parametrize(("card", "source", "dtype"), TYPES, ids=str)
def test_every_form_from_one_read(check, card, source, dtype):
    fn = quantizer(dtype, FOUR)
    (call,) = check(fn, varied((256, 384), source), card=card)
    assert len(call.copies) == 4
    check(fn, extreme(source), card=card)


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 1), (129, 127), (200, 264), (3, 9, 131)])
@pytest.mark.parametrize("types", TYPES[:3], ids=str)
def test_any_size(check, shape, types):
    card, source, dtype = types
    check(quantizer(dtype, FOUR), varied(shape, source), card=card)


def test_lines_that_start_at_every_byte_of_a_chunk(check):
    (call,) = check(quantizer(E4M3, (*FOUR, TILES)), varied((259, 263)))
    assert {call.values_shape(copy)[-1] for copy in call.copies} == {259, 263}


@pytest.mark.parametrize("dtype", [E4M3, INT8], ids=str)
@pytest.mark.slow
def test_square_blocks_and_other_orientations(check, dtype):
    others = Form((128, 1)), Form((1, None), transposed=True)
    fn = quantizer(dtype, (TILES, TILES._replace(transposed=True), *others))
    check(fn, varied((2, 200, 392)))
    check(fn, extreme(BF16))


def test_maxima_that_other_shards_have_raised(check):
    def fn(x, maxima):
        return quantizing.bind(x, INT8, FOUR, maxima={WHOLE_COLUMNS: maxima})

    x = varied((2, 136, 200))
    (call,) = check(fn, x[0], np.abs(x).max((0, 1)).astype(F32)[None])
    assert [copy.has_maxima for copy in call.copies] == [False, False, False, True]


def test_misaligned_buffers(check, backend):
    if backend.is_hardware:
        pytest.skip("the test of slices misaligns an operand on a GPU")
    check(quantizer(E4M3, FOUR), varied((136, 256)), offsets=(3, 5, 1, 7, 3, 1, 1, 9))


@pytest.mark.parametrize(("source", "dtype"), [(BF16, E4M3), (F32, INT8), (F16, INT8)], ids=str)
def test_subnormal_numbers_are_kept(check, backend, source, dtype):
    """XLA's CPU flushes them, even in a callback. So NumPy judges, and the emulator runs alone."""
    bits = np.arange(128 * 128).reshape(128, 128) % 97 * (9999 if source == F32 else 1)
    x = bits.astype(f"u{source.itemsize}").view(source)
    wide, limit = x.astype(F32), 127 if dtype == INT8 else 448
    scale = np.maximum(wide.max(1, keepdims=True) * F32.type(1 / limit), np.finfo(F32).tiny)
    quotients = wide * (1 / scale)
    expected = [(np.rint(quotients) if dtype == INT8 else quotients).astype(dtype), scale]
    if backend.is_hardware:
        check(quantizer(dtype, [ROWS]), x, expected=expected)
        return
    matrix = stack_of(source, (1, *x.shape), (0, 128))
    (launch,) = Quantizing(matrix, source, dtype, (Copy(False, Span.LINE),)).launches(named("h100"))
    results = [driver.allocate(y.nbytes) for y in expected]
    driver.run(launch, [driver.upload(x), *results], driver.Schedule(driver.Timing.LATE, 0))
    assert [y.tobytes() for y in results] == [y.tobytes() for y in expected]


@pytest.mark.parametrize("dtype", [E4M3, E5M2, INT8], ids=str)
def test_a_block_that_is_not_finite_dequantizes_to_nan(backend, dtype):
    x = varied((256, 256))
    x[3, 5], x[9, 200] = np.nan, -np.inf
    with backend.options(None), np.errstate(invalid="ignore"):
        result = dequantized(backend.run(lambda x: jg.quantize(x, dtype, block=(1, 128)), x))
    expected = np.zeros(x.shape, bool)
    expected[3, :128] = expected[9, 128:] = True
    np.testing.assert_array_equal(np.isnan(result), expected)


STEPS = {
    "transposed": ((200, 272), BF16, lambda x: x.T),
    "cast": ((200, 272), F32, lambda x: x.astype(BF16)),
    "cast to float16": ((200, 270), F32, lambda x: x.astype(F16).T),
    "widened": ((200, 272), BF16, lambda x: x.astype(F32)),
    "slice": ((200, 400), BF16, lambda x: x[8:, 200:]),
    "misaligned slice": ((200, 400), BF16, lambda x: x[:, 3:259]),
    "slice of a cast": ((136, 400), F32, lambda x: x.astype(BF16)[:, 200:].T),
    "cast of an entry": ((3, 136, 144), F32, lambda x: x[1].astype(BF16)),
    "merged axes": ((2, 68, 144), F32, lambda x: x.astype(BF16).reshape(136, 144)),
    "batch in the middle": ((136, 2, 144), BF16, lambda x: x.transpose(1, 0, 2)),
}


@pytest.mark.parametrize("name", STEPS)
def test_reads_through(check, name):
    shape, source, before = STEPS[name]
    (call,) = check(quantizer(E4M3, (ROWS, WHOLE_COLUMNS), before), varied(shape, source))
    assert call.source.dtype == source
    assert call.source.stride == (288 if name == "batch in the middle" else shape[-1])


@pytest.mark.parametrize(
    ("shape", "before"),
    [
        ((136, 144, 2), lambda x: x.transpose(2, 0, 1)),
        ((136, 288), lambda x: lax.slice(x, (0, 0), x.shape, (1, 2))),
        ((2, 3, 40, 144), lambda x: x.transpose(1, 0, 2, 3)),
    ],
)
def test_what_no_strides_describe_is_copied_first(check, shape, before):
    check(quantizer(E4M3, (ROWS, WHOLE_COLUMNS), before), varied(shape))


@pytest.mark.parametrize(
    ("shape", "source", "mode"),
    [((90, 272), BF16, "fill"), ((300, 136), F32, "clip"), ((90, 131), BF16, "fill")],
)
def test_gathers_rows_as_it_reads(check, shape, source, mode):
    def fn(x, indices):
        return quantizer(E4M3, FOUR)(x.at[indices].get(mode=mode, fill_value=3))

    indices = np.random.default_rng(0).integers(-10, shape[0] + 10, 200, np.int32)
    indices[:2] = -(2**31), 2**31 - 1
    (call,) = check(fn, varied(shape, source), indices)
    assert call.gather == Gather(shape[0], has_fill=mode == "fill")


def test_under_vmap_scan_and_remat(check):
    quantize = quantizer(INT8, (COLUMNS, ROWS), lambda x: x.astype(BF16))

    def fn(stack):
        scanned = lax.map(jax.checkpoint(quantize), stack)
        return scanned, jax.vmap(quantize, 1)(stack.swapaxes(0, 1))

    assert len(check(fn, varied((2, 136, 144), F32))) == 2
