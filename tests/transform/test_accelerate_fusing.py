"""What `accelerate` fuses and folds, and that the values stay the same."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm as jg
from tests.support import ROOT, assert_near, spec, taking_every_dot

pytestmark = pytest.mark.usefixtures("for_h100", "on_cpu")

X, W, BIAS, RESIDUAL = spec(4, 512, 256), spec(256, 1024), spec(1024), spec(4, 512, 1024)


def explain(fn, *args):
    return jg.explain(jg.accelerate(fn), *args)


def traffic(record):
    """How many arrays as large as the product its kernel reads and writes."""
    assert record.kernel and not record.unfused, record
    operands, results = record.signature.split(" -> ")
    shapes = re.findall(r"\[.*?\]", results)
    return operands.partition(" with ")[2].count(shapes[0]), len(shapes)


def summed_gradient(fn, count):
    return jax.grad(lambda *args: (fn(*args).astype(jnp.float32) ** 2).sum(), range(count))


def test_gelu_saves_one_array_and_its_derivative_reads_only_that():
    def mlp(x, w, bias, down):
        return jax.nn.gelu(x @ w + bias) @ down

    report = explain(summed_gradient(mlp, 4), X, W, BIAS, spec(1024, 256))
    forward, backward = (x for x in report if "tanh" in (x.rewritten or ""))
    assert (traffic(forward), traffic(backward)) == ((0, 2), (1, 1))
    assert len(report) == 6 and all(x.kernel and not x.prepared for x in report)


@pytest.mark.parametrize("is_ragged", [False, True])
def test_swiglu_is_one_kernel_each_way(is_ragged):
    def mlp(x, gate, up, down):
        sizes = jnp.array([48, 2000])

        def times(x, w):
            return lax.ragged_dot(x, w, sizes) if is_ragged else x @ w[0]

        return times(jax.nn.silu(times(x, gate)) * times(x, up), down)

    args = spec(2048, 256), spec(2, 256, 1024), spec(2, 256, 1024), spec(2, 1024, 256)
    gated, _ = explain(mlp, *args)
    assert traffic(gated) == (0, 1) and gated.rewritten == "two products; fused logistic, mul"
    with taking_every_dot():
        report = explain(summed_gradient(mlp, 4), *args)
    forward, backward = (x for x in report if "logistic" in (x.rewritten or ""))
    assert (traffic(forward), traffic(backward)) == ((0, 3), (2, 2))
    assert len(report) == 8 and all(x.kernel for x in report)


def test_a_derivatives_kernel_writes_the_activation_that_checkpoint_dropped():
    def layer(x, weights):
        gate, up, down = weights
        return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down, None

    def model(x, *weights):
        policy = jax.checkpoint_policies.dots_saveable
        return lax.scan(jax.checkpoint(layer, policy=policy, prevent_cse=False), x, weights)[0]

    step, shapes = summed_gradient(model, 4), [(64, 32), (2, 32, 96), (2, 32, 96), (2, 96, 32)]
    rng = np.random.default_rng(0)
    args = [rng.normal(size=shape).astype(np.float32) / 4 for shape in shapes]
    with taking_every_dot():
        _, backward = (x for x in explain(step, *args) if "logistic" in (x.rewritten or ""))
        assert_near(jax.jit(jg.accelerate(step))(*args), jax.jit(step)(*args), 1e-5)
    assert traffic(backward) == (2, 3)


def test_a_kernel_writes_no_byproduct_that_it_waits_for():
    def fn(x, w):
        first = jnp.tanh(x) @ w
        return (first @ w) * x, (jnp.abs(x) @ w) * x

    with taking_every_dot():
        report = explain(fn, spec(512, 256), spec(256, 256))
    assert [traffic(x)[1] for x in report] == [1, 1, 1]


def norm(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def causal(scores):
    rows, columns = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (1, 2))
    return jnp.where(rows >= columns, scores, 0)


def on_one_device(x):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:1], ("i",))
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P("i")))


def dropout(x):
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), 2 * x, 0)


# What follows the product, then the large arrays that its kernel reads and writes, if it is fused.
EPILOGUES = {
    "residual into a norm": (lambda y, b, r: norm(r + y + b), (1, 1)),
    "bias across a reshape": (
        lambda y, b, r: abs(y.reshape(-1, 8, 128) + b.reshape(8, 128)),
        (0, 1),
    ),
    "constraint to one device": (lambda y, b, r: abs(on_one_device(y) + b), (0, 1)),
    "two results": (lambda y, b, r: (y + b, jax.nn.softplus(y + b)), (0, 2)),
    "iota mask": (lambda y, b, r: causal(y), (0, 1)),
    "dropout": (lambda y, b, r: r + dropout(y), (2, 1)),
    "softmax": (lambda y, b, r: jax.nn.softmax(y.astype(jnp.float32) / 8), None),
    "mask that XLA never stores": (lambda y, b, r: y * jnp.roll(r, 1, 0).astype(jnp.float32), None),
    "no device function": (lambda y, b, r: lax.lgamma(y), None),
    "complex": (lambda y, b, r: y * 1j, None),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_fuses_only_where_bytes_are_saved(name):
    after, expected = EPILOGUES[name]
    (record,) = explain(lambda x, w, *others: after(x @ w, *others), X, W, BIAS, RESIDUAL)
    assert ("fused" in (record.rewritten or "")) == bool(expected), record
    assert traffic(record) == (expected or (0, 1))


def test_an_epilogue_that_no_kernel_takes_is_left_to_xla():
    def fn(x, w, *biases):
        return sum(biases, x @ w)

    (record,) = explain(fn, X, W, *[BIAS] * 13)
    assert traffic(record) == (0, 1) and "13 arrays to read" in record.rewritten


@pytest.mark.usefixtures("fake_compiler")
def test_a_donated_argument_is_updated_in_place():
    def descend(w, x, g):
        return w - 0.1 * jnp.einsum("btk,btn->kn", x, g)

    for donated in ((), (0,)):
        traced = jax.jit(jg.accelerate(descend), donate_argnums=donated).trace(W, X, RESIDUAL)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        assert text.count("#stablehlo.output_operand_alias") == len(donated)


def test_the_documented_example(capsys):
    page = (ROOT / "docs" / "accelerate.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert capsys.readouterr().out.count("tanh") == 2


def test_folds_transposes_and_widening_casts():
    (record,) = explain(lambda x, w: (x.T @ w.T).T, spec(256, 512), spec(1024, 256))
    assert record.rewritten == "folded left transpose, right transpose, result transpose"
    weights = spec(4096, 4096, dtype="int8")
    (record,) = explain(lambda x, w: x @ w.astype(x.dtype), spec(8, 4096), weights)
    assert "int8[4096, 4096]" in record.signature and record.kernel and not record.prepared


def tangled(x, w, v, gate, bias):
    """Products whose epilogues read each other's results, through reshapes that merge axes."""
    first, second, third = x @ w, x @ v, (x * x) @ w
    gated = (first * jnp.tanh(second)).reshape(2, 48, 4, 20) * gate[:, None, :, None]
    mixed = causal(third.reshape(2, 48, 80)) + (gated + bias.reshape(4, 20)).reshape(2, 48, 80)
    turned = (jnp.clip(mixed, -9, 9).reshape(96, 80) @ w.T).T
    return (turned @ x) @ v + bias, gated


@pytest.mark.parametrize("context", [taking_every_dot, contextlib.nullcontext])
def test_values_and_gradients_of_a_tangle(context):
    rng = np.random.default_rng(0)
    shapes = (96, 72), (72, 80), (72, 80), (2, 4), (80,)
    args = [rng.normal(size=shape).astype(np.float32) / 4 for shape in shapes]

    def step(*args):
        results, pull_back = jax.vjp(tangled, *args)
        return results, pull_back(results)

    with context():
        for fn in (tangled, step):
            assert_near(jax.jit(jg.accelerate(fn))(*args), jax.jit(fn)(*args), 1e-5)
        taken = [x.rewritten or "" for x in explain(step, *args) if x.kernel]
    if context is taking_every_dot:
        assert "two products" in taken[0] and sum("fused" in x for x in taken) >= 3
    else:
        assert 0 < len(taken) < len(explain(step, *args))


def test_kernels_agree_with_xla_on_ties(backend):
    """The derivative of `maximum` asks which operand its result equals, so both round alike."""

    def step(x, w, bias, down):
        def loss(bias):
            return (jnp.maximum((x @ w + bias) * 1.7, 0) @ down).astype(jnp.float32).sum()

        return jax.grad(loss)(bias), jnp.maximum((x @ w + bias) * 1.7, 0) @ down

    rng = np.random.default_rng(0)
    shapes = (64, 32), (32, 64), (64,), (64, 32)
    args = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]
    with backend.options("sm80"):
        results = backend.run(jg.accelerate(step), *args)
    assert_near(results, jax.jit(step)(*args), 0.02)
