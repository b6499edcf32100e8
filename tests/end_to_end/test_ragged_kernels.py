"""`ragged_dot` from end to end, on the emulator and on the GPU. Small integers keep it exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm as jg
from jaxgemm.target import of_device
from tests.end_to_end.test_fused_kernels import bf16, check
from tests.ops import test_ragged as small
from tests.ops.test_ragged import by_slices, pulled_back, with_gradients
from tests.support import integers, quantized

X, W = bf16((16, 64), (4, 64, 32))
SIZES = np.int32([5, 0, 7, 2])


@pytest.mark.parametrize("run", ["sm90"], indirect=True)
def test_empty_groups_and_rows_past_the_last(run):
    """One program for both, as the sizes are data."""

    def ones(*shape):
        return np.ones(shape, jnp.bfloat16)

    def both(x, w, cotangent, sizes):
        return lax.map(lambda sizes: pulled_back(x, w, cotangent, sizes), sizes)

    sizes = np.int32([[8, 0, 8, 0], [5, 7, 0, 0]])
    out, dx, dw = run(both, ones(16, 64), ones(4, 64, 32), ones(16, 32), sizes)
    assert (dw == sizes[..., None, None]).all()
    assert (out[0] == 64).all() and (out[1, :12] == 64).all() and (out[1, 12:] == 0).all()
    assert (dx[0] == 32).all() and (dx[1, :12] == 32).all() and (dx[1, 12:] == 0).all()


def test_nan_stays_in_its_group(run):
    operands = (x.astype(jnp.bfloat16) for x in small.poisoned())
    small.assert_only_the_first_group_is_nan(*run(pulled_back, *operands, small.SIZES))


@pytest.mark.parametrize("run", ["sm90"], indirect=True)
def test_a_weight_gradient_transposes_again(run):
    def second(x, w, cotangent):
        return jax.vjp(lambda x, y: pulled_back(x, w, y, SIZES)[2], x, cotangent)[1](w)

    check(run, second, X, W, *bf16((16, 32)))


@pytest.mark.slow
def test_mapped_rows_with_an_epilogue_and_gradients(run):
    x, w, sizes, bias = small.mapped_arguments((0, None, None, 0), jnp.bfloat16)
    mapped = jax.vmap(small.layer, (0, None, None, 0))
    check(run, with_gradients(lambda x, w: mapped(x, w, sizes, bias)), x, w)


def test_a_scale_for_each_column_of_each_group(run):
    """The last group is empty, but the spare rows would see its scales."""
    sizes, w = np.int32([5, 2, 7, 0]), quantized(W.shape, scale=(4, 1, 32))
    w.scale[3] = np.nan
    check(run, with_gradients(lambda x: jg.ragged_dot(x, w, sizes, epilogue=lambda y: y + 1)), X)


@pytest.mark.parametrize("run", ["sm80", "sm90"], indirect=True)
@pytest.mark.parametrize("rows", ["int8", "bfloat16"])
def test_nan_reaches_sums_of_zero_but_no_spare_row(run, rows):
    """Integers cannot hold NaN, so only a scale shows it."""
    sizes, x = np.int32([5, 2, 7, 0]), quantized((16, 64), scale=(16, 1))
    w = quantized((4, 64, 32), scale=(4, 1, 32))
    w.values[0, :, 3], w.scale[0, :, 3] = 0, np.nan
    x.values[[6, 15]], x.scale[[6, 15]] = 0, np.nan
    wanted = np.zeros((16, 32), bool)
    wanted[:5, 3], wanted[6] = True, rows == "int8"
    x = x if rows == "int8" else x.values.astype(jnp.bfloat16)
    y = np.float32(run(lambda x, w: jg.ragged_dot(x, w, sizes), x, w))
    np.testing.assert_array_equal(np.isnan(y), wanted)
    assert not y[14:].any()


@pytest.mark.slow
def test_a_scale_of_nan_reaches_no_row_of_another_devices_groups(run):
    w = quantized((1, 64, 32), scale=(1, 1, 32))
    w.scale[:] = np.nan
    y = np.float32(run(lambda x, w: jg.ragged_dot(x, w, SIZES, group_offset=2), X, w))
    assert np.isnan(y[5:12]).all() and not y[:5].any() and not y[12:].any()


def test_scales_for_blocks_of_k(run):
    w = quantized(W.shape, jnp.int4, block=(32, 1))
    check(run, lambda x, w: jg.ragged_dot(x, w, SIZES), X, w)


@pytest.mark.parametrize("run", ["sm90"], indirect=True)
def test_quantized_activations(run):
    x = quantized((16, 256), jnp.float8_e4m3fn, block=(1, 128))
    w = quantized((4, 32, 256), jnp.float8_e4m3fn, block=(16, 128))
    check(run, lambda x, w: jg.ragged_dot(x, w, SIZES, transpose_b=True), x, w)


@pytest.mark.gpu
def test_new_sizes_neither_compile_nor_break_a_cuda_graph():
    """Each matrix permutes the columns, so a long chain stays exact."""
    if of_device(jax.devices()[0]).default_family is None:
        pytest.skip("no kernel family is meant for this GPU")
    rng = np.random.default_rng(0)
    x, w = integers((300, 64)), np.float32([rng.permutation(np.eye(64)) for _ in range(5)])

    def chain(dot, x, sizes):
        for shift in range(6):
            x = dot(x, np.roll(w, shift, axis=0).astype(x.dtype), sizes)
        return x

    def steps(x, sizes):
        return lax.scan(lambda x, sizes: (chain(jg.ragged_dot, x, sizes), None), x, sizes)[0]

    operand = x.astype(jnp.bfloat16)
    with jg.options(fallback="error"):
        compiled = jax.jit(steps).lower(operand, np.zeros((3, 5), np.int32)).compile()
    for _ in range(4):
        sizes, expected = np.int32(rng.multinomial(290, rng.dirichlet([0.5] * 5), 3)), x
        for each in sizes:
            expected = chain(lambda *args: by_slices(*args, np), expected, each)
        np.testing.assert_array_equal(np.float32(compiled(operand, sizes)), expected)
