"""What `accelerate` fuses, folds and leaves to XLA, and that the values stay the same."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import jaxgemm as jg
from tests.support import ROOT, lower_for_cuda, spec, taking_every_dot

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


def assert_close(actual, expected, tolerance):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.float32(x), np.float32(y)
        assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y)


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
        assert_close(jax.jit(jg.accelerate(step))(*args), jax.jit(step)(*args), 1e-5)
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


ROWS, WEIGHTS, HEADS = spec(8, 4096), spec(4096, 4096), spec(4, 512, 8, 64)
FP8 = spec(4096, 4096, dtype="float8_e4m3fn")
LEFT = {
    "outer product": (jnp.matmul, spec(512, 1), spec(1, 512)),
    "product of vectors": (jax.vmap(jnp.dot), spec(512, 64), spec(512, 64)),
    "product with a vector": (jnp.matmul, spec(512, 512, dtype="f"), spec(512, dtype="f")),
    "faster at this shape": (jnp.matmul, spec(4096, 2, dtype="f"), spec(2, 4096, dtype="f")),
    "first repack": (lambda a, b: a @ b.T, spec(3132, 145), spec(565, 145)),
    "attention's": (lambda q, k: jnp.einsum("bthd,bshd->bhts", 2 * q, k).max(3), HEADS, HEADS),
    "float8": (lambda a, b, s: (a.astype(s.dtype) * s) @ b.astype(s.dtype).T, FP8, FP8, spec()),
    "convert_element_type": (lambda x, w: x @ w.astype(x.dtype), ROWS, spec(4096, 4096, dtype="f")),
    "mul that makes its right": (lambda x, w, s: x @ (w * s), ROWS, WEIGHTS, spec(4096)),
    "slice": (lambda x, w: x @ w[:, ::2], ROWS, WEIGHTS),
    "converts its right": (jnp.matmul, spec(8, 4096, dtype="f"), WEIGHTS),
    "add that": (lambda u, v, w: (u[:, None] + v) @ w, spec(8192), spec(4096), spec(4096, 512)),
    "complex dot": (jnp.matmul, spec(64, 64, dtype="F"), spec(64, 64, dtype="F")),
    "empty": (jnp.matmul, spec(64, 0), spec(0, 64)),
}


@pytest.mark.parametrize("reason", LEFT)
def test_leaves_to_xla_without_raising(reason):
    fn, *args = LEFT[reason]
    (record,) = explain(fn, *args)
    assert record.kernel is None and reason in record.reason
    lowered = jax.jit(jg.accelerate(fn)).trace(*args).lower(lowering_platforms=("cuda",))
    assert "dot_general" in lowered.as_text()


def double(*shape):
    return spec(*shape, dtype=np.float64)


TINY = {
    "float64": (double(262144, 8, 8), double(262144, 8, 8), None),
    "thin float64": (double(2**20, 3), double(3, 3), None),
    "float32": (spec(65536, 4, 4, dtype="f"), spec(65536, 4, 4, dtype="f"), None),
    "large": (double(512, 512), double(512, 512), "neither tiny nor thin"),
}


@pytest.mark.parametrize("name", TINY)
def test_takes_what_the_tiny_kernel_covers(name):
    *args, reason = TINY[name]
    with jax.enable_x64():
        (record,) = explain(lambda a, b: abs(a @ b), *args)
    assert reason in record.reason if reason else record.kernel == "jaxgemm_tiny"
    assert not record.unfused


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"family": "sm90"}, "no sm90 kernel"), ({"batch_invariant": True}, "only at some sizes")],
)
def test_leaves_float64_where_the_options_bar_its_kernel(options, reason):
    with jax.enable_x64(), jg.options(**options):
        (record,) = explain(jnp.matmul, *TINY["float64"][:2])
    assert reason in record.reason


def test_leaves_the_projections_of_a_decoded_token_but_not_its_gate():
    def fn(x, y, queries, keys, gate, up):
        return x @ queries, x @ keys, jax.nn.silu(y @ gate) * (y @ up)

    *projections, gate = explain(fn, ROWS, ROWS, *[WEIGHTS] * 4)
    assert ["XLA can merge it" in x.reason for x in projections] == [True, True]
    assert "two products" in gate.rewritten


def attend(query, entry, *caches):
    keys, values = (lax.dynamic_update_slice_in_dim(x, entry, 5, axis=1) for x in caches)
    return jax.nn.dot_product_attention(query, keys, values), keys, values


@pytest.mark.parametrize("query_heads", [4, 16])
def test_reads_a_cache_where_it_lies(query_heads):
    cache = spec(32, 1024, 4, 64)
    args = spec(32, 1, query_heads, 64), spec(32, 1, 4, 64), cache, cache
    assert [bool(record.kernel) for record in explain(attend, *args)] == [True, True]
    lowered = jax.jit(jg.accelerate(attend)).trace(*args).lower(lowering_platforms=("cuda",))
    assert not re.search(r"transpose.*1024.*x64xbf16", lowered.as_text())


@pytest.mark.parametrize(("query_heads", "is_taken"), [(4, False), (16, True)])
def test_leaves_single_queries_against_an_updated_slice(query_heads, is_taken):
    def scanned(query, entry, *stacks):
        return lax.scan(lambda _, caches: (None, attend(query, entry, *caches)), None, stacks)

    def indexed(query, entry, *stacks):
        return attend(query, entry, *(x[1] for x in stacks))

    stack = spec(3, 2, 1024, 4, 64)
    args = spec(2, 1, query_heads, 64), spec(2, 1, 4, 64), stack, stack
    for fn in (scanned, indexed):
        assert [bool(record.kernel) for record in explain(fn, *args)] == [is_taken] * 2


def test_leaves_keys_whose_layout_is_still_open():
    def fn(query, keys):
        return jnp.einsum("bthd,bshd->bhts", query, 2 * keys)

    (record,) = explain(fn, spec(2, 4, 4, 64), spec(2, 1024, 4, 64))
    assert record.kernel is None


def test_takes_what_only_resembles_those():
    def fn(few, many, master, stack):
        return many @ master.astype(many.dtype), few @ stack[1], jnp.matmul(stack, stack)

    report = explain(fn, ROWS, WEIGHTS, spec(4096, 4096, dtype="f"), spec(2, 4096, 4096))
    assert [bool(record.kernel) for record in report] == [True] * 3


def test_takes_columns_that_strides_describe():
    def fn(x, y, w, fused):
        return x @ w[:, :2048], y @ jnp.split(fused, 3, axis=1)[1]

    report = explain(fn, ROWS, ROWS, WEIGHTS, spec(4096, 3 * 1024))
    assert [bool(x.kernel and not x.prepared) for x in report] == [True, True]


def test_a_gain_outweighs_a_copy():
    """XLA is far slower on odd shapes, whatever it fuses."""

    def fn(x, w, s):
        return x @ (w * s)

    for size, is_taken in ((4096, False), (4095, True)):
        (record,) = explain(fn, spec(size // 8, size), spec(size, size), spec(size))
        assert bool(record.kernel) == is_taken


def test_a_forced_family_takes_every_dot():
    fn, *args = LEFT["mul that makes its right"]
    with jg.options(family="sm80"):
        (record,) = explain(fn, *args)
    assert "sm80" in record.kernel


@pytest.mark.usefixtures("fake_compiler")
def test_xla_gets_a_declined_dot_as_it_was_written():
    def fn(a, b):
        return (a.T @ b.T).T

    a, b = np.float32(np.arange(6).reshape(2, 3)), np.float32(np.arange(8).reshape(4, 2))
    assert explain(fn, a, b)[0].kernel is None
    ours, plain = (jax.jit(lambda a, b, f=f: f(a, b)) for f in (jg.accelerate(fn), fn))
    assert lower_for_cuda(ours, a, b).as_text() == lower_for_cuda(plain, a, b).as_text()
    np.testing.assert_array_equal(ours(a, b), fn(a, b))


@pytest.mark.parametrize(
    ("columns", "precision", "dtype"),
    [(4096, None, "bfloat16"), (4096, "highest", "float32"), (1, None, "float32")],
)
def test_keeps_a_cast_to_float32_whose_sums_the_tensor_cores_would_truncate(
    columns, precision, dtype
):
    def fn(a, b):
        return jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision=precision)

    with taking_every_dot():
        (record,) = explain(fn, WEIGHTS, spec(4096, columns))
    assert record.kernel and record.signature.startswith(dtype)


def test_a_gpu_without_kernels_keeps_the_function_as_it_is():
    with jg.options(target="t4"):
        (record,) = explain(lambda x, w: jax.nn.relu(x @ w), X, W)
    assert "no kernel family" in record.reason


def test_batch_invariance_takes_every_dot_and_fuses_none():
    with jg.options(batch_invariant=True):
        (record,) = explain(lambda x, w: abs(x @ (w * w)), ROWS, WEIGHTS)
    assert record.kernel and record.rewritten is None


def test_the_table_counts_equal_dots():
    def fn(x, w, v):
        return jax.nn.relu(jax.nn.relu(x @ w) @ w), v @ v, jg.matmul(x, w.T)

    report = explain(fn, spec(512, 256), spec(256, 256), spec(64))
    header, twice, vectors, own, *_ = (re.split("  +", line) for line in repr(report).splitlines())
    assert header == ["count", "dot", "runs on", "how, or why"]
    product = "bfloat16[512, 256] @ bfloat16[256, 256] -> bfloat16[512, 256]"
    assert twice == ["2", product, report[0].kernel, "fused max"]
    assert vectors[2:] == ["XLA", "it is a product of vectors, which XLA fuses as a sum"]
    assert own == [product] and len(report) == 4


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
            assert_close(jax.jit(jg.accelerate(fn))(*args), jax.jit(fn)(*args), 1e-5)
        taken = [x.rewritten or "" for x in explain(step, *args) if x.kernel]
    if context is taking_every_dot:
        assert "two products" in taken[0] and sum("fused" in x for x in taken) >= 3
    else:
        assert 0 < len(taken) < len(explain(step, *args))


def test_kernels_agree_with_xla_on_a_cache(backend):
    rng = np.random.default_rng(0)
    shapes = (2, 1, 8, 64), (2, 1, 4, 64), (2, 1024, 4, 64), (2, 1024, 4, 64)
    args = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]
    with backend.options("sm90"):
        results = backend.run(jg.accelerate(attend), *args)
    assert_close(results, jax.jit(attend)(*args), 0.02)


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
    assert_close(results, jax.jit(step)(*args), 0.02)


def test_a_dot_with_metadata_stays_apart_from_an_equal_one():
    def fn(x, w):
        plain = x @ w
        with set_xla_metadata(group="1"):
            return plain, x @ w

    with jg.options(target="h100"):
        taken, left = jg.explain(jg.accelerate(fn), spec(64, 64), spec(64, 64))
    assert taken.kernel
    assert "metadata" in left.reason


def test_leaves_an_operand_whose_transpose_xla_would_skip():
    def fn(z, w):
        return jnp.tanh(z.T + z.T.sum(0)) @ w

    (record,) = explain(fn, spec(8192, 4096), spec(8192, 4096))
    assert "made from a transpose" in record.reason


def test_leaves_short_products_beside_a_solver():
    def fn(a, b, large):
        return jnp.linalg.cholesky(a @ b), large @ large

    small = spec(4096, 12, 12, dtype="f")
    short, long = explain(fn, small, small, WEIGHTS)
    assert "solver" in short.reason and long.kernel
    assert explain(jnp.matmul, small, small)[0].kernel
