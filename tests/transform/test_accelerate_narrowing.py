"""`accelerate(fn, quantize=...)`: which products run on 8 bits, and how exact they are."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm as jg
from jaxgemm.transform.accelerate import estimate
from jaxgemm.transform.accelerate.narrowing import ordering
from tests import sharded
from tests.support import spec

BF16, F32 = jnp.bfloat16, jnp.float32
# These are the errors of one product of normal operands, with a margin.
TOLERANCE = {"fp8": 0.045, "int8": 0.015}
NAMES = pytest.mark.parametrize("name", TOLERANCE)


def small_products_too():
    return jg.options(target="h100", family="sm90")


def normal(*shape, dtype=BF16, seed=0, scale=1.0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(0, scale, shape), dtype)


def error(actual, expected, axis=None):
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    return np.max(
        np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis)
    )


def in_float32(fn, *args):
    return jax.jit(fn)(*jax.tree.map(lambda x: x.astype(F32), args))


def report(fn, *args, target="h100"):
    with jg.options(target=target):
        return jg.explain(fn, *args)


def why(record):
    return record.rewritten or record.reason


def is_narrow(record):
    has_8_bits = record.signature.startswith(("(float8_e4m3fn[", "(int8["))
    return has_8_bits and record.kernel is not None and record.prepared is None


def count_narrow(records):
    return sum(map(is_narrow, records)), len(records)


def linear(x, w, cotangent):
    y, pull_back = jax.vjp(jnp.matmul, x, w)
    return y, *pull_back(cotangent)


def narrow_linear(name, *args):
    with small_products_too():
        return jax.jit(jg.accelerate(linear, quantize=name))(*args)


def block(weights, x):
    gate, up, down = weights
    wide = x.astype(F32)
    h = (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)
    return x + (jax.nn.silu(h @ gate) * (h @ up)) @ down


def squared(fn):
    return lambda *args: jnp.mean(fn(*args).astype(F32) ** 2)


def block_arguments(make, tokens, hidden, width, *layers):
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    return [make(*layers, *x) for x in shapes], make(2, tokens // 2, width)


def small_block(*layers):
    weights, x = block_arguments(normal, 256, 384, 128, *layers)
    return [normal(*w.shape, seed=i, scale=0.08) for i, w in enumerate(weights)], x


@NAMES
@pytest.mark.parametrize("dtype", [BF16, jnp.float16, F32])
def test_all_three_products_have_the_error_of_8_bits(name, dtype):
    args = [normal(*x, dtype=dtype) for x in [(3, 70, 200), (200, 130), (3, 70, 130)]]
    for actual, expected in zip(narrow_linear(name, *args), in_float32(linear, *args), strict=True):
        assert actual.dtype == dtype
        assert TOLERANCE[name] / 3 < error(actual, expected) < TOLERANCE[name]


@NAMES
@pytest.mark.parametrize("tokens", [128, 512])
@pytest.mark.slow
def test_rows_and_columns_keep_their_accuracy_at_any_magnitude(name, tokens):
    x, w, cotangent = normal(tokens, 256), normal(256, 384), normal(tokens, 384, seed=1)
    rows, columns = (10.0 ** normal(n, 1, scale=4).astype(F32) for n in (tokens, 384))

    def scaled(array, factors):
        return (array * factors).astype(BF16)

    args = scaled(x, rows), w, scaled(cotangent, rows[::-1])
    ours, exact = narrow_linear(name, *args), in_float32(linear, *args)
    assert max(error(ours[i], exact[i], axis=1) for i in (0, 1)) < 1.4 * TOLERANCE[name]
    args = x, scaled(w, columns.T), scaled(cotangent, columns[::-1].T)
    ours, exact = narrow_linear(name, *args), in_float32(linear, *args)
    assert max(error(ours[i], exact[i], axis=0) for i in (0, 2)) < 1.4 * TOLERANCE[name]


@NAMES
def test_tiny_cotangents_and_blocks_of_zeros(name):
    x = normal(384, 256).at[:128].set(0).at[:, 128:].set(0)
    args = x, normal(256, 256), normal(384, 256, seed=1, scale=1e-12).at[256:].set(0)
    for actual, expected in zip(narrow_linear(name, *args), in_float32(linear, *args), strict=True):
        assert error(actual, expected) < TOLERANCE[name]
        np.testing.assert_array_equal(actual[expected == 0], 0)


@NAMES
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", range(3))
def test_nan_and_infinity_reach_the_results_that_they_should(name, value, operand):
    args = [normal(*x) for x in [(256, 384), (384, 128), (256, 128)]]
    args[operand] = args[operand].at[130, 5].set(value)
    for actual, expected in zip(narrow_linear(name, *args), in_float32(linear, *args), strict=True):
        np.testing.assert_array_equal(jnp.isfinite(actual), jnp.isfinite(expected))


@pytest.mark.parametrize(
    "equation",
    ["btd,dhe->bthe", "btd,hde->bthe", "bhte,hed->btd", "bthe,dhe->dbt", "gtd,gdf->gtf"],
)
@pytest.mark.slow
def test_any_layout_of_the_axes(equation):
    sizes = {"b": 2, "t": 128, "d": 160, "h": 3, "e": 64, "g": 2, "f": 136}
    args = [normal(*map(sizes.get, x)) for x in equation.split("->")[0].split(",")]
    step = sharded.with_gradients(lambda *xs: jnp.einsum(equation, *xs))
    with small_products_too():
        narrow = jg.accelerate(step, quantize="int8")
        assert count_narrow(jg.explain(narrow, *args)) == (3, 3)
        results = jax.jit(narrow)(*args)
    errors = jax.tree.map(error, results, in_float32(step, *args))
    assert max(jax.tree.leaves(errors)) < 0.025


def scanned(body):
    return lambda weights, x: lax.scan(lambda x, w: (body(w, x), None), x, weights)[0]


MODELS = {
    "plain": (block, ()),
    "jit": (jax.jit(block), ()),
    "remat": (jax.checkpoint(block), ()),
    "scan": (scanned(block), (2,)),
    "scan of remat": (scanned(jax.checkpoint(block)), (2,)),
    "vmap": (jax.vmap(block, (None, 0)), ()),
    "ensemble": (jax.vmap(block, (0, None)), (2,)),
}
PLACES = {
    "around grad": lambda loss, name: jg.accelerate(jax.grad(loss, (0, 1)), quantize=name),
    "inside grad": lambda loss, name: jax.grad(jg.accelerate(loss, quantize=name), (0, 1)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("model", MODELS)
def test_every_product_of_a_block_is_narrowed(model, place):
    fn, layers = MODELS[model]
    args = block_arguments(spec, 4096, 4096, 1024, *layers)
    narrow, total = count_narrow(report(PLACES[place](squared(fn), "fp8"), *args))
    assert narrow == total >= 9


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("model", MODELS)
def test_the_gradients_of_a_block(model, place):
    fn, layers = MODELS[model]
    args, loss = small_block(*layers), squared(fn)
    with small_products_too():
        gradients = jax.jit(PLACES[place](loss, "int8"))(*args)
    errors = jax.tree.map(error, gradients, in_float32(jax.grad(loss, (0, 1)), *args))
    assert 0.008 < max(jax.tree.leaves(errors)) < 0.04


@pytest.mark.parametrize("model", ["plain", "remat", "scan", "scan of remat"])
def test_kernels_quantize_the_hidden_activations_and_their_cotangents(model):
    fn, layers = MODELS[model]
    args = block_arguments(spec, 8192, 8192, 2048, *layers)
    records = report(PLACES["around grad"](squared(fn), "fp8"), *args)
    fused = [x for x in records if re.search("fused .*quantize;", x.rewritten)]
    assert len(fused) >= 2 and not any(x.unquantized or x.unfused for x in records)
    assert "bfloat16" not in fused[-1].signature.split("->")[1]


def test_an_array_that_is_returned_is_stored_beside_its_copy():
    def layers(x, w):
        h = jnp.tanh(x @ w)
        return h, h @ w

    args = normal(256, 128), normal(128, 128, scale=0.1)
    with small_products_too(), mock.patch.object(estimate, "gain_by_quantizing", return_value=1):
        fn = jg.accelerate(layers, quantize="int8")
        assert "-> bfloat16[256, 128], int8[256, 128]" in jg.explain(fn, *args)[0].signature
        errors = jax.tree.map(error, jax.jit(fn)(*args), in_float32(layers, *args))
    assert max(errors) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("model", ["plain", "jit", "remat", "vmap"])
def test_kernels_that_await_earlier_products_give_the_same_values(model, place):
    layer, args = MODELS[model][0], small_block()

    def compiled():
        loss = squared(lambda w, x: layer(w, layer(w, layer(w, x))))
        lowered = jax.jit(PLACES[place](loss, "int8")).lower(*args)
        return lowered.compile(), lowered.as_text().count("optimization_barrier")

    with small_products_too(), mock.patch.object(estimate, "gain_by_quantizing", return_value=1):
        ordered, more_barriers = compiled()
        with mock.patch.object(ordering, "kept", list):
            unordered, barriers = compiled()
    assert more_barriers > barriers
    assert max(jax.tree.leaves(jax.tree.map(error, ordered(*args), unordered(*args)))) < 1e-3


@pytest.mark.slow
def test_an_eager_call_has_the_values_of_a_jitted_one():
    args = [normal(*x) for x in [(128, 256), (256, 128), (128, 128)]]
    with small_products_too():
        results = jg.accelerate(linear, quantize="fp8")(*args)
    jax.tree.map(np.testing.assert_array_equal, results, narrow_linear("fp8", *args))


def test_vmap_around_it_makes_one_large_product():
    fn = jax.vmap(jg.accelerate(lambda w, x: w @ x, quantize="fp8"), (None, 0))
    assert count_narrow(report(fn, spec(2048, 2048), spec(4096, 2048))) == (1, 1)


def test_only_the_function_that_asks_is_narrowed():
    def layers(inner, outer):
        return jg.accelerate(
            lambda x: jg.accelerate(jnp.dot, quantize=inner)(x, x + 1) @ x, **outer
        )

    x = spec(2048, 2048)
    assert count_narrow(report(layers("fp8", {}), x)) == (1, 2)
    assert count_narrow(report(layers(None, {"quantize": "fp8"}), x)) == (2, 2)
    first, second = report(layers("int8", {"quantize": "fp8"}), x)
    assert "to int8" in first.rewritten and "to fp8" in second.rewritten


def test_weights_that_are_quantized_already_stay_as_they_are():
    fn = jg.accelerate(lambda x, w, scale: x @ (w.astype(BF16) * scale), quantize="fp8")
    (record,) = report(fn, spec(4096, 2048), spec(2048, 2048, dtype=jnp.int8), spec(2048))
    assert not is_narrow(record) and "already has 8 bits" in why(record)


@pytest.mark.parametrize("shape", [(128, 1024), (128, 2, 512)])
@pytest.mark.slow
def test_the_halves_of_a_joint_gate_have_their_own_products(shape):
    def loss(weights, x):
        gate, up = jnp.split(jnp.tensordot(x, weights[0], 1), 2, axis=1)
        return jnp.mean(((jax.nn.silu(gate) * up).reshape(-1, 512) @ weights[1]).astype(F32) ** 2)

    args = [normal(*shape, scale=0.08), normal(512, 128, scale=0.05)], normal(1024, 128)
    with small_products_too():
        step = PLACES["around grad"](loss, "int8")
        assert count_narrow(jg.explain(step, *args)) == (9, 9)
        gradients = jax.jit(step)(*args)
    errors = jax.tree.map(error, gradients, in_float32(jax.grad(loss, (0, 1)), *args))
    assert max(jax.tree.leaves(errors)) < 0.04


@NAMES
def test_under_batch_invariant_a_row_does_not_depend_on_the_others(name):
    x, w = normal(600, 256), normal(256, 192)
    with jg.options(target="h100", batch_invariant=True):
        fn = jax.jit(jg.accelerate(jnp.dot, quantize=name))
        assert count_narrow(jg.explain(fn, x[:3], w)) == (1, 1)
        assert error(fn(x[:3], w), fn(x, w)[:3]) < 1e-3  # The CPU's own sums vary with M.


@pytest.mark.parametrize("target", ["a100", "rtx3090", "l40", "rtx4090", "rtx5090", "h200"])
@pytest.mark.slow
def test_every_card_with_8_bit_tensor_cores(target):
    name = "int8" if target in ("a100", "rtx3090") else "fp8"
    args = block_arguments(spec, 4096, 4096, 1024)
    step = PLACES["around grad"](squared(block), name)
    assert count_narrow(report(step, *args, target=target)) == (9, 9)


def test_nothing_is_narrowed_where_no_kernel_would_gain():
    fn, x, w = jg.accelerate(jnp.dot, quantize="fp8"), normal(128, 128), normal(128, 128, seed=1)
    np.testing.assert_array_equal(fn(x, w), x @ w)
    (record,) = report(fn, spec(8192, 8192), spec(8192, 8192), target="b200")
    assert "faster tensor cores" in record.reason


def test_errors_say_what_to_use():
    for name in ("fp4", "FP8", jnp.float8_e4m3fn, True):
        with pytest.raises(ValueError, match=r'"fp8".*"int8"'):
            jg.accelerate(jnp.dot, quantize=name)
    with pytest.raises(ValueError, match=r'a100.*Use quantize="int8"'):
        report(jg.accelerate(jnp.dot, quantize="fp8"), spec(8, 8), spec(8, 8), target="a100")


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("layout", ["data", "tensor"])
def test_on_a_mesh(layout, kind, place):
    mesh = jax.make_mesh((2,), ("x",), (getattr(jax.sharding.AxisType, kind),))
    weights, x = small_block()
    weights = [w[:256] if w.shape[0] == 384 else w[:, :256] for w in weights]
    specs = {
        "data": ([jax.P()] * 3, jax.P("x")),
        "tensor": ([jax.P(None, "x"), jax.P(None, "x"), jax.P("x")], jax.P()),
    }[layout]

    def loss(weights, x):
        h = jax.nn.silu(x @ weights[0]) * (x @ weights[1])
        y = jnp.matmul(h, weights[2], out_sharding=sharded.explicit(specs[1]))
        return jnp.mean(y.astype(F32) ** 2)

    step = PLACES[place](loss, "int8")
    with small_products_too():
        expected = jax.jit(step)(weights, x)
        with jax.set_mesh(mesh), sharded.partitioned_as_on_cuda() as shards:
            args = jax.device_put((weights, x), specs)
            program = sharded.compiled(step, *args)
            gradients = program(*args)
    assert len(shards) >= 4 and "all-gather" not in sharded.collectives(program.as_text())
    assert max(jax.tree.leaves(jax.tree.map(error, gradients, expected))) < 0.012


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_inside_shard_map(place):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    spread = jax.shard_map(block, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
    args, step = small_block(), PLACES[place](squared(spread), "int8")
    with small_products_too():
        assert count_narrow(jg.explain(step, *args)) == (9, 9)
        gradients = jax.jit(step)(*args)
    errors = jax.tree.map(error, gradients, in_float32(jax.grad(squared(block), (0, 1)), *args))
    assert max(jax.tree.leaves(errors)) < 0.04


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_kernel_quantizes_its_shard_under_a_current_mesh(kind):
    mesh = jax.make_mesh((2,), ("x",), (getattr(jax.sharding.AxisType, kind),))
    specs = jax.P("x"), jax.P(), jax.P()
    spread = jax.shard_map(
        lambda x, up, down: jax.nn.relu(x @ up) @ down, in_specs=specs, out_specs=jax.P("x")
    )
    shapes = (16384, 2048), (2048, 8192), (8192, 2048)
    with jax.set_mesh(mesh):
        args = [
            jax.ShapeDtypeStruct(x, BF16, sharding=y) for x, y in zip(shapes, specs, strict=True)
        ]
        records = report(jg.accelerate(spread, quantize="fp8"), *args)
    assert count_narrow(records) == (2, 2) and "quantize;" in records[0].rewritten


@pytest.mark.slow
def test_an_exported_function_keeps_its_8_bits():
    args = [normal(*x) for x in [(128, 256), (256, 128), (128, 128)]]
    with small_products_too():
        exported = jax.export.export(jax.jit(jg.accelerate(linear, quantize="fp8")))(*args)
    results = jax.export.deserialize(exported.serialize()).call(*args)
    jax.tree.map(np.testing.assert_array_equal, results, narrow_linear("fp8", *args))
