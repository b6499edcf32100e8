"""What `ragged_dot` means, on the CPU: against `lax.ragged_dot`, and a loop over the groups."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxgemm as jg
from tests.sharding.test_sharding import make_mesh
from tests.support import assert_identical, integers, quantized

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_compiles")

M, K, N = 12, 5, 7
X, W, BIAS = integers((M, K)), integers((4, K, N)), integers((N,))
SIZES = np.int32([3, 0, 5, 2])
LARGEST = np.iinfo(np.int32).max


def by_slices(x, w, sizes, xp=jnp):
    """For sizes that are known while tracing."""
    parts, start = [], 0
    for matrix, size in zip(w, map(int, sizes), strict=True):
        end = min(start + max(size, 0), len(x))
        parts.append(x[start:end] @ matrix)
        start = end
    return xp.concatenate([*parts, xp.zeros((len(x) - start, w.shape[2]), x.dtype)])


def with_gradients(fn):
    """The result, and the gradients for a cotangent of small integers."""

    def step(*args):
        out, pull_back = jax.vjp(fn, *args)
        return out, pull_back(integers(out.shape, out.dtype, seed=9))

    return step


def compare(program, *args):
    """`program(dot, *args)`, on jaxgemm and on slices."""
    dots = [lambda x, w, f=f: f(x, w, SIZES) for f in (jg.ragged_dot, by_slices)]
    assert_identical(*jax.jit(lambda *args: [program(dot, *args) for dot in dots])(*args))


def test_the_signature_extends_that_of_lax():
    ours, theirs = (inspect.signature(f).parameters for f in (jg.ragged_dot, lax.ragged_dot))
    for x, y in zip(ours.values(), theirs.values(), strict=False):
        assert (x.name, x.kind, x.default) == (y.name, y.kind, y.default)


@pytest.mark.parametrize(
    ("lhs", "rhs", "out"),
    [
        ("bfloat16", "bfloat16", "float32"),
        ("bfloat16", "float16", None),
        ("int8", "int8", "int32"),
    ],
)
def test_types_and_values_are_those_of_lax(lhs, rhs, out):
    x, w = X.astype(lhs), W.astype(rhs)
    dots = [lambda x, w, f=f: f(x, w, SIZES, None, out) for f in (jg.ragged_dot, lax.ragged_dot)]
    dots = dots if lhs == "int8" else [*map(with_gradients, dots)]
    assert_identical(*jax.jit(lambda x, w: [dot(x, w) for dot in dots])(x, w))


def test_the_default_precision_is_that_of_the_trace():
    with jax.default_matmul_precision("highest"):
        (eqn,) = jax.make_jaxpr(jg.ragged_dot)(X, W, SIZES).eqns
    assert eqn.params["spec"].precision == (lax.Precision.HIGHEST,) * 2


@pytest.mark.parametrize(
    "sizes",
    [
        SIZES,
        np.int32([0, 0, 0, 0]),
        np.int32([4, -3, 2, -LARGEST - 1]),
        np.int32([5, LARGEST, LARGEST, 7]),
        np.uint32([2, 2**32 - 1, 1, 1]),
        np.int8([100, 100, 100, -1]),
        np.int64([3, -(2**32) + 2, 2**32 + 1, 1]),
    ],
    ids=str,
)
def test_any_sizes_in_an_eager_call(sizes):
    np.testing.assert_array_equal(jg.ragged_dot(X, W, sizes), by_slices(X, W, sizes, np))


def test_64_bit_sizes_are_clipped_on_the_device():
    with jax.enable_x64():
        sizes = jnp.array([3, -(2**32) + 2, 2**32 + 1, 1])
        np.testing.assert_array_equal(jg.ragged_dot(X, W, sizes), by_slices(X, W, sizes, np))


def poisoned():
    """Operands and a cotangent with NaN in the first group, the empty one and the spare rows."""
    x, w, cotangent = X.copy(), W.copy(), integers((M, N))
    x[:3] = x[10:] = w[:2] = cotangent[:3] = cotangent[10:] = np.nan
    return x, w, cotangent


def pulled_back(x, w, cotangent, sizes):
    out, pull_back = jax.vjp(lambda x, w: jg.ragged_dot(x, w, sizes), x, w)
    return out, *pull_back(cotangent)


def assert_only_the_first_group_is_nan(out, dx, dw):
    cotangent, ends = integers((M, N)), SIZES.cumsum()
    pairs = zip(np.split(X, ends), np.split(cotangent, ends), strict=True)
    expected = [by_slices(*pair, SIZES, np) for pair in ((X, W), (cotangent, W.mT))]
    expected.append(np.array([x.T @ y for x, y in pairs][:-1]))
    expected[0][:3] = expected[1][:3] = expected[2][0] = np.nan
    for actual, wanted in zip((out, dx, dw), expected, strict=True):
        np.testing.assert_array_equal(np.float32(actual), wanted)


def test_nan_stays_in_its_group():
    assert_only_the_first_group_is_nan(*jax.jit(pulled_back)(*poisoned(), SIZES))


@pytest.mark.parametrize("shape", [(0, K, N, 2), (M, 0, N, 2), (M, K, 0, 2), (M, K, N, 0)])
def test_empty_axes(shape):
    m, k, n, groups = shape
    x, w, out = (np.ones(shape, np.float32) for shape in ((m, k), (groups, k, n), (m, n)))
    assert_identical(jax.jit(pulled_back)(x, w, out, SIZES[:groups]), (0 * out, 0 * x, 0 * w))


def test_derivatives_of_higher_order():
    def program(dot, x, w):
        def gradients(x, w):
            return jax.grad(lambda x, w: jnp.sum(dot(x, w) ** 2), (0, 1))(x, w)

        return jax.jvp(gradients, (x, w), (x, w)), jax.vjp(gradients, x, w)[1]((x, w))

    compare(program, X, W)


def test_a_batch_of_gradients():
    compare(lambda dot, x, w: jax.jacrev(dot, (0, 1))(x, w), X, W)


def test_an_epilogue_reaches_spare_rows_and_has_gradients():
    def ours(x, w, bias):
        keywords = {"epilogue": lambda acc, b: jax.nn.relu(acc + b), "epilogue_args": (bias,)}
        return jg.ragged_dot(x, w.mT, SIZES, transpose_b=True, **keywords)

    def theirs(x, w, bias):
        return jax.nn.relu(by_slices(x, w, SIZES) + bias)

    assert_identical(*(jax.jit(with_gradients(f))(X, W, BIAS) for f in (ours, theirs)))
    np.testing.assert_array_equal(ours(X, W, BIAS), (by_slices(X, W, SIZES, np) + BIAS).clip(0))


def test_a_linear_epilogue_transposes():
    def ours(w):
        return jg.ragged_dot(X, w, SIZES, epilogue=lambda acc: acc * BIAS)

    def theirs(w):
        return by_slices(X, w, SIZES) * BIAS

    transposes = (jax.jit(jax.linear_transpose(f, W)) for f in (ours, theirs))
    assert_identical(*(f(integers((M, N))) for f in transposes))


def layer(x, w, sizes, bias):
    return jg.ragged_dot(x, w, sizes, epilogue=lambda acc: acc * bias + 1)


def mapped_arguments(in_axes, dtype=np.float32):
    def stacked(x, axis):
        return x if axis is None else np.stack([x, np.roll(x, 1)], axis)

    arrays = X.astype(dtype), W.astype(dtype), np.int32([3, -1, 5, 2]), BIAS
    return [stacked(x, axis) for x, axis in zip(arrays, in_axes, strict=True)]


@pytest.mark.parametrize(
    "in_axes",
    [
        (2, None, None, 1),
        (None, None, None, 0),
        (None, None, 0, None),
        (1, 3, None, 0),
    ],
    ids=str,
)
def test_vmap(in_axes):
    x, w, sizes, bias = mapped_arguments(in_axes)

    def ours(x, w, bias):
        return jax.vmap(layer, in_axes)(x, w, sizes, bias)

    def theirs(x, w, bias):
        pairs = [*zip((x, w, sizes, bias), in_axes, strict=True)]
        each = [[y if axis is None else y.take(i, axis) for y, axis in pairs] for i in range(2)]
        return jnp.stack([by_slices(*args) * bias + 1 for *args, bias in each])

    assert_identical(
        *jax.jit(lambda *xs: [with_gradients(f)(*xs) for f in (ours, theirs)])(x, w, bias)
    )


def test_an_epilogue_may_name_the_mapped_axis():
    def shifted(w):
        return jg.ragged_dot(X, w, SIZES, epilogue=lambda acc: acc + lax.axis_index("i"))

    out = jax.jit(jax.vmap(shifted, axis_name="i"))(np.stack([W, -W]))
    product = by_slices(X, W, SIZES, np)
    np.testing.assert_array_equal(out, [product, 1 - product])


def test_quantized_weights_and_their_gradients():
    w = quantized(W.shape, block=(2, 3))

    def program(x, scale, dot, dense):
        return dot(x, dense(jg.Quantized(w.values, scale, block=w.block)), SIZES)

    ours = functools.partial(program, dot=jg.ragged_dot, dense=lambda w: w)
    theirs = functools.partial(program, dot=by_slices, dense=jg.Quantized.dequantize)
    assert_identical(*(jax.jit(with_gradients(f))(X, w.scale) for f in (ours, theirs)))


def test_shard_map_with_experts_on_each_device():
    sizes = np.int32([2, 3, 0, 6])

    @functools.partial(
        jax.shard_map,
        mesh=make_mesh(jax.sharding.AxisType.Auto),
        in_specs=(P("x"), P("x", None, "y"), P("x")),
        out_specs=P("x", "y"),
    )
    def sharded(x, w, sizes):
        return jg.ragged_dot(x, w, sizes, epilogue=jnp.negative)

    def whole(x, w):
        return -jnp.concatenate(
            [by_slices(x[:6], w[:2], sizes[:2]), by_slices(x[6:], w[2:], sizes[2:])]
        )

    steps = with_gradients(lambda x, w: sharded(x, w, sizes)), with_gradients(whole)
    assert_identical(*(jax.device_get(jax.jit(f)(X, W[..., :6])) for f in steps))


def test_explicit_sharding():
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit)):
        x, w = jax.device_put((X, W), (P("x"), P("y")))

        def loss(x, w):
            out = jg.ragged_dot(x, w, SIZES, out_sharding=P("y"))
            return out.sum(), out

        (dx, dw), out = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(x, w)
    assert [y.sharding.spec[0] for y in (out, dx, dw)] == ["y", "x", "y"]
    np.testing.assert_array_equal(out, by_slices(X, W, SIZES, np))
    sums = [rows.sum(axis=0) for rows in np.split(X, SIZES.cumsum())[:-1]]
    np.testing.assert_array_equal(np.asarray(dw)[..., 0], sums)


def test_vmap_over_a_sharded_batch_of_weights():
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit)):
        mapped = jax.vmap(lambda w: jg.ragged_dot(X, w, SIZES, out_sharding=P("x")))
        out = jax.jit(mapped)(jax.device_put(np.stack([W, -W]), P("y")))
    assert jax.typeof(out).sharding.spec == P("y", "x", None)
    np.testing.assert_array_equal(out, [by_slices(X, w, SIZES, np) for w in (W, -W)])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X[None], W, SIZES), r"\(1, 12, 5\).*use vmap"),
        ((X, W[0], SIZES), r"rhs \(G, K, N\)"),
        ((X, W, 3), r"group_sizes \(G,\)"),
        ((X, W.mT, SIZES), "K differs"),
        ((X, W, SIZES[:3]), "G differs"),
        ((X, W, np.float32(SIZES)), "integer dtype, not float32"),
        ((X, W, SIZES > 0), "integer dtype, not bool"),
        ((X, W, [3, 0, 5, 2]), "not this list"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises(TypeError, match=message):
        jg.ragged_dot(*args)


def test_arguments_that_only_jax_knows():
    with pytest.raises(NotImplementedError, match="rules out an epilogue"):
        jg.ragged_dot(X, W, SIZES, reduction_order=object(), epilogue=jnp.abs)
