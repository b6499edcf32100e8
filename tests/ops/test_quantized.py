"""`Quantized` and `quantize` on the CPU, against dequantizing first."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxgemm as jg
from tests.support import assert_identical, dequantized, integers, quantized

pytestmark = pytest.mark.usefixtures("on_cpu")

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2


def dense(*operands):
    return [dequantized(x) if isinstance(x, jg.Quantized) else x for x in operands]


def with_jnp(a, b):
    return jnp.matmul(*(x.dequantize() if isinstance(x, jg.Quantized) else x for x in (a, b)))


def assert_equal(actual, expected):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.float64(x), np.float64(y), strict=True)


@pytest.mark.parametrize(
    ("dtype", "block", "scale_shape", "error"),
    [
        (jnp.int8, None, (2, 1, 1), 0.5 / 127),
        (jnp.int4, (4, 1), (2, 3, 7), 0.5 / 7),
        (E4M3, (None, 1), (2, 1, 7), 16 / 448),
        (E5M2, (4, None), (2, 3, 1), 4096 / 57344),
        (jnp.int8, (8, 3), (2, 2, 3), 0.5 / 127),
    ],
)
def test_quantize_errs_by_half_a_step_of_each_block(dtype, block, scale_shape, error):
    random = np.random.default_rng(0)
    x = np.float32(random.standard_normal((2, 10, 7)) * 10.0 ** random.integers(-9, 9, (2, 10, 7)))
    q = jg.quantize(x, dtype, block=block)
    assert (q.values.dtype, q.scale.dtype, q.scale.shape) == (dtype, np.float32, scale_shape)
    rows, columns = (size or 10 for size in block or (None, None))
    for i, row, column in np.ndindex(scale_shape):
        inside = (
            i,
            slice(row * rows, (row + 1) * rows),
            slice(column * columns, (column + 1) * columns),
        )
        errors = np.abs(dequantized(q) - x)[inside]
        assert errors.max() <= 1.001 * error * np.abs(x[inside]).max()
    assert_identical(q.dequantize(), np.float32(dequantized(q)))


@pytest.mark.parametrize("dtype", [jnp.int4, E4M3])
def test_blocks_of_zeros_and_of_extremes(dtype):
    x = np.float32([[0, 0, 3e38, -3e38, 2e-38, 0]])
    q = jg.quantize(x, dtype, block=(1, 2))
    assert np.all(q.scale > 0)
    np.testing.assert_allclose(q.dequantize(), x, rtol=1e-6, atol=1e-38)
    assert np.all(q.dequantize()[0, :2] == 0)


@pytest.mark.parametrize(
    ("scale", "block"),
    [((8,), None), ((2, 8, 6), None), ((2, 6), (3, 1)), ((3, 1), (3, 1)), ((), (8, 6))],
)
def test_a_scale_that_does_not_match_shows_both_shapes(scale, block):
    with pytest.raises(ValueError, match="does not match") as error:
        jg.Quantized(np.ones((8, 6), np.int8), np.ones(scale), block=block)
    assert str(scale) in str(error.value)
    assert "(8, 6)" in str(error.value)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.int8, jnp.uint8])
def test_an_array_is_quantized_as_it_would_be_stored(dtype):
    x, gain = jnp.asarray(np.random.default_rng(0).normal(size=(2, 64, 128)), jnp.bfloat16)
    fused = jax.jit(lambda x, gain: jg.quantize(x * gain, dtype, block=(1, 128)))(x, gain)
    stored = jax.jit(lambda x: jg.quantize(x, dtype, block=(1, 128)))(x * gain)
    jax.tree.map(np.testing.assert_array_equal, fused, stored)


def test_other_errors():
    x, q = np.ones((8, 8), np.float32), quantized((8, 8), block=(4, 1))
    for error, message, call in [
        (TypeError, "not to float16", lambda: jg.quantize(x, jnp.float16)),
        (TypeError, "real array", lambda: jg.quantize(x * 1j, jnp.int8)),
        (ValueError, "not a scalar", lambda: jg.quantize(1.0, jnp.int8)),
        (ValueError, "two positive sizes", lambda: jg.quantize(x, jnp.int8, block=4)),
        (ValueError, "two positive sizes", lambda: jg.quantize(x, jnp.int8, block=(0, 1))),
        (ValueError, "A vector takes", lambda: jg.quantize(x[0], jnp.int8, block=(2, 2))),
        (TypeError, "at most 8 bits", lambda: jg.Quantized(x, 1.0)),
        (TypeError, "numeric arrays", lambda: jg.matmul(x, jg.Quantized([1], 1.0))),
        (TypeError, "is a float", lambda: jg.matmul(x, q, preferred_element_type=jnp.int32)),
        (TypeError, "K is 7", lambda: jg.matmul(x[:, :7], q)),
        (ValueError, "does not match", lambda: jg.matmul(x, jax.tree.map(np.transpose, q))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_pytree_takes_any_leaves():
    q = quantized((8, 8), block=(4, 1))
    shapes = jax.tree.map(lambda x: str(x.shape), q)
    assert (shapes.values, shapes.scale, shapes.block) == ("(8, 8)", "(2, 8)", (4, 1))
    assert jax.tree.structure(jg.Quantized(0, None)) != jax.tree.structure(jg.Quantized(0, 0))
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)]
    assert paths == [".values", ".scale"]


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        (integers((5, 10), jnp.bfloat16), quantized((10, 7), scale=(7,)), jnp.bfloat16),
        (integers((3, 1, 5, 10)), quantized((2, 10, 7), jnp.int4, block=(4, 1)), np.float32),
        (quantized((1, 5, 10), scale=(10,)), integers((2, 10, 7), np.float16), np.float16),
        (quantized((5, 10), E4M3, block=(1, 4)), quantized((10, 7), E5M2, (4, 4)), jnp.bfloat16),
        (quantized((10,), block=(1, 4)), integers((10, 7)), np.float32),
        (integers((10,), np.int8), jg.Quantized(integers((10,), np.int8), 0.5), jnp.bfloat16),
        (integers((5, 0)), quantized((0, 7), block=(4, 1)), np.float32),
    ],
)
def test_matmul(a, b, dtype):
    assert_identical(jg.matmul(a, b), np.matmul(*map(np.float64, dense(a, b))).astype(dtype))


def test_transposes_epilogues_gemm_and_gating():
    a, c = quantized((10, 5), E4M3, block=(4, 2)), integers((5, 7))
    b, other = quantized((7, 10), block=(1, 4)), quantized((7, 10), jnp.int4, scale=(7, 1))
    product, up = (dequantized(a).T @ dequantized(w).T for w in (b, other))
    flags = {"transpose_a": True, "transpose_b": True}
    fused = jg.matmul(a, b, **flags, epilogue=lambda acc: (acc + c, acc > 0))
    assert_identical(fused, ((product + c).astype(jnp.bfloat16), product > 0))
    assert_identical(jg.gemm(a, b, c, alpha=2, **flags), np.float32(2 * product + c))
    gated = jg.gated_matmul(
        a, b, other, activation=jax.nn.relu, preferred_element_type=np.float32, **flags
    )
    assert_identical(gated, np.float32(np.maximum(product, 0) * up))


def test_a_float8_preset_also_serves_the_gradient():
    def loss(scale, a, b):
        precision = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM
        return jg.matmul(jg.Quantized(a, scale), b, precision=precision).sum()

    a, b = np.ones((2, 3), E4M3), jg.Quantized(np.ones((3, 4), E5M2), 2.0)
    assert_equal(jax.value_and_grad(loss)(0.5, a, b), (24, 48))


@pytest.mark.parametrize("axes", [(0, 0), (1, 2), (2, None), (None, 1)])
def test_vmap_over_values_or_scales(axes):
    q, x = quantized((3, 10, 7), block=(4, 1)), integers((5, 10))
    leaves = [
        leaf[0] if axis is None else np.moveaxis(leaf, 0, axis)
        for leaf, axis in zip((q.values, q.scale), axes, strict=True)
    ]

    def mapped(matmul):
        return jax.vmap(lambda *w: matmul(x, jg.Quantized(*w, block=q.block)), axes)(*leaves)

    assert_identical(mapped(jg.matmul), mapped(with_jnp))


@pytest.mark.parametrize("block", [None, (None, 1), (4, 1)])
def test_stacked_weights_pass_through_scan_and_vmap(block):
    stack, x = jg.quantize(integers((3, 8, 8)), jnp.int8, block=block), integers((5, 8))
    expected = x @ dequantized(stack)
    _, scanned = lax.scan(lambda _, w: (None, jg.matmul(x, w)), None, stack)
    for actual in (scanned, jax.vmap(jg.matmul, (None, 0))(x, stack)):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_vmap_over_rows_gives_vectors():
    a, b = quantized((5, 10), block=(1, 4)), integers((10, 7))
    assert_equal(jax.vmap(jg.matmul, (0, None))(a, b), dequantized(a) @ b)


@pytest.mark.parametrize(
    "w",
    [quantized((10, 7), scale=(7,)), quantized((10, 7), E4M3, (4, 2))],
    ids=["columns", "blocks"],
)
def test_derivatives_reach_the_other_operand_and_the_scale(w):
    x, bias = integers((2, 5, 10)), integers((7,))

    def fused(x, w):
        return jg.matmul(x, w, epilogue=lambda acc: jax.nn.relu(acc + bias))

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(layer):
        def of(x, scale):
            return layer(x, jg.Quantized(w.values, scale, block=w.block))

        out, pull_back = jax.vjp(of, x, w.scale)
        return pull_back(integers(out.shape)), jax.jvp(of, (x, w.scale), (x + 1, -w.scale))

    assert_identical(derivatives(jg.matmul), derivatives(with_jnp))
    assert_identical(derivatives(fused), derivatives(lambda *xs: jax.nn.relu(with_jnp(*xs) + bias)))


def test_float8_values_have_gradients_and_a_scale_transposes():
    x, w = integers((5, 10)), quantized((10, 7), E4M3, block=(4, 2))

    def gradients(matmul):
        def linear(scale):
            return matmul(x, jg.Quantized(w.values, scale, block=w.block))

        transposed = jax.linear_transpose(linear, w.scale)(integers((5, 7)))
        return jax.grad(lambda w: matmul(x, w).sum())(w), transposed

    assert_identical(gradients(jg.matmul), gradients(with_jnp))


def test_sharding():
    mesh = jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))
    x, w = integers((4, 16)), quantized((16, 6), jnp.int4, block=(4, 1))
    expected = x @ dequantized(w), np.ones((4, 6)) @ dequantized(w).T

    @functools.partial(jax.shard_map, out_specs=P(None, "y"))
    def manual(x, w):
        return lax.psum(jg.matmul(x, w), "x")

    with jax.set_mesh(mesh):
        operands = jax.device_put(x, P(None, "x")), jax.device_put(w, P("x", "y"))
        for matmul in (manual, functools.partial(jg.matmul, out_sharding=P(None, "y"))):

            def step(x, w, matmul=matmul):
                return matmul(x, w), jax.grad(lambda x: matmul(x, w).sum())(x)

            assert_equal(jax.jit(step)(*operands), expected)
        again = jg.quantize(operands[1].dequantize(), jnp.int8, block=(4, 1))
        assert jax.typeof(again.scale).sharding.spec == P("x", "y")


def test_an_exported_function_takes_one():
    x, w = integers((5, 10)), quantized((10, 7), block=(4, 1))
    serialized = jax.export.export(jax.jit(jg.matmul), platforms=["cpu"])(x, w).serialize()
    assert_equal(jax.export.deserialize(serialized).call(x, w), x @ dequantized(w))


@pytest.mark.parametrize("shape", [(4, 0), (0, 4)])
def test_an_empty_array_is_quantized(shape):
    for block in ((32, None), (None, 32)):
        assert jg.quantize(np.zeros(shape), jnp.int8, block=block).dequantize().shape == shape


@pytest.mark.parametrize(
    ("x", "plain", "dtypes"),
    [("bfloat16", "float32", ("bfloat16", "float32")), ("int8", "int8", ("bfloat16", "bfloat16"))],
)
def test_the_dtype_of_a_gate_with_one_quantized_weight(x, plain, dtypes):
    x, w, q = (
        np.ones((1, 4), x),
        np.full((4, 2), 3, plain),
        jg.Quantized(np.ones((4, 2), "i1"), 8.0),
    )
    for weights, expected in zip(((w, q), (q, w)), dtypes, strict=True):
        gated = jg.gated_matmul(x, *weights, activation=jax.nn.relu)
        assert_identical(gated, np.full((1, 2), 12 * 32, expected))


def test_a_quantized_gate_under_strict_promotion():
    x, q = np.ones((1, 4), jnp.bfloat16), jg.Quantized(np.ones((4, 2), np.int8), 0.5)
    with jax.numpy_dtype_promotion("strict"):
        gated = jg.gated_matmul(x, q, q, activation=jax.nn.relu)
    assert_identical(gated, np.full((1, 2), 4, jnp.bfloat16))
