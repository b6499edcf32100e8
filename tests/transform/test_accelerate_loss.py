"""`accelerate` finds cross-entropy in plain code, and its values stay those of the program."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, nn

import jaxgemm as jg
from jaxgemm.transform.accelerate import cross_entropy
from jaxgemm.transform.accelerate.cross_entropy import head
from tests import gpu_compiler
from tests.support import spec

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_compiles")

BATCH, LENGTH, WIDTH, WORDS = 2, 24, 16, 50
integer_labels = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True)
def small_heads():
    with mock.patch.object(head, "is_worthwhile", return_value=True), jg.options(target="h100"):
        yield


def mesh_of(count):
    devices = jax.devices("cpu")[:count]
    return jax.make_mesh((count,), ("x",), (jax.sharding.AxisType.Auto,), devices=devices)


def arguments(scale=1.0, dtype=jnp.bfloat16, words=WORDS):
    rng = np.random.default_rng(0)
    shapes = (BATCH, LENGTH, WIDTH), (WIDTH, words), (words,)
    x, w, bias = (rng.normal(size=shape) for shape in shapes)
    floats = (jnp.asarray(v, dtype) for v in (x * scale, w, bias))
    return *floats, jnp.asarray(rng.integers(0, words, (BATCH, LENGTH)), jnp.int32)


def wide(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def picked(z, y, **how):
    return jnp.take_along_axis(z, y[..., None], -1, **how)[..., 0]


def plain(x, w, bias, y):
    return integer_labels(wide(x @ w), y).mean()


def with_z_loss(x, w, bias, y):
    z = wide(jnp.einsum("btd,vd->btv", x, w.T) + bias)
    total, weights = nn.logsumexp(z, -1), (y % 3) / 2
    return jnp.sum(weights * (total - picked(z, y) + 1e-2 * total**2)) / weights.sum()


def smoothed(x, w, bias, y):
    labels = optax.smooth_labels(nn.one_hot(y, w.shape[1]), 0.1)
    return optax.softmax_cross_entropy(wide(x @ w + bias), labels).mean()


def capped_and_shifted(x, w, bias, y):
    z = 5 * jnp.tanh(wide(x @ w) / 5)
    return integer_labels(z[:, :-1].reshape(-1, w.shape[1]), y[:, 1:].ravel()).mean()


def indexed(x, w, bias, y):
    z = nn.log_softmax(wide(x @ w).reshape(y.size, -1) / 0.7)
    return -z[jnp.arange(y.size), y.ravel()].mean()


def of_each_token(x, w, bias, y):
    def loss(x, y):
        return -nn.log_softmax(wide(w.T @ x + bias))[y]

    return jax.vmap(jax.vmap(loss))(x, y).mean()


def with_masked_words(x, w, bias, y):
    z = jnp.where(jnp.arange(w.shape[1]) < 45, wide(x @ w), -jnp.inf)
    return optax.safe_softmax_cross_entropy(z, nn.one_hot(y % 45, w.shape[1])).mean()


def with_terms_weighed_apart(x, w, bias, y):
    """Some tokens have a gradient only at their labels."""
    z = wide(x @ w)
    return jnp.sum(y % 2 * nn.logsumexp(z, -1) - (y % 3) * picked(z, y))


SPELLINGS = {
    **{
        x.__name__: x
        for x in (plain, with_z_loss, smoothed, capped_and_shifted, indexed, of_each_token)
    },
    **{x.__name__: x for x in (with_masked_words, with_terms_weighed_apart)},
    "in_16_bits": lambda x, w, bias, y: -wide(picked(nn.log_softmax(x @ w), y)).mean(),
    "one_hot": lambda x, w, b, y: -jnp.sum(nn.log_softmax(wide(x @ w)) * nn.one_hot(y, w.shape[1])),
    "learned_scale": lambda x, w, b, y: integer_labels(wide(x @ w) * wide(b[0]), y).mean(),
}


def gradients(loss):
    return jax.value_and_grad(loss, (0, 1, 2))


def lowered(fn, *args):
    """Also says whether a head was rewritten."""
    found, rewrite = [], cross_entropy.rewrite

    def spy(*args):
        found.append(rewrite(*args))
        return found[-1]

    with mock.patch.object(cross_entropy, "rewrite", spy):
        return jax.jit(fn).lower(*args), any(found)


def run_rewritten(fn, *args):
    program, is_rewritten = lowered(fn, *args)
    assert is_rewritten
    return program.compile({"xla_allow_excess_precision": False})(*args)


def error(actual, exact):
    return np.linalg.norm(np.float64(actual) - exact) / (np.linalg.norm(exact) or 1)


def assert_as_exact(fast, fn, *args):
    """Compares both functions' errors against float64."""
    actual, expected = map(jax.tree.leaves, (run_rewritten(fast, *args), jax.jit(fn)(*args)))
    with jax.enable_x64():
        doubles = (np.float64(x) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in args)
        exact = [*map(np.asarray, jax.tree.leaves(jax.jit(fn)(*doubles)))]
    for x, y, z in zip(actual, expected, exact, strict=True):
        assert jax.typeof(x) == jax.typeof(y)
        np.testing.assert_array_equal(np.isnan(np.float32(x)), np.isnan(np.float32(y)))
        x, y, z = (np.nan_to_num(np.float64(v)) for v in (x, y, z))
        assert error(x, z) <= 1.1 * error(y, z) + 5e-7


CASES = {name: (loss, {}) for name, loss in SPELLINGS.items()} | {
    "float32": (smoothed, {"dtype": jnp.float32, "words": 48}),
    "beyond_the_range_of_exp": (plain, {"scale": 300}),
    "tiny_cotangent": (lambda *args: 1e-25 * with_z_loss(*args), {"scale": 2.5}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_spelling_is_as_exact_as_it_was(name):
    loss, how = CASES[name]
    assert_as_exact(jg.accelerate(gradients(loss)), gradients(loss), *arguments(**how))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_smoothing_over_words_that_an_addition_masks_does_not_overflow(smoothing):
    def loss(x, w, bias, y, smoothing):
        z = wide(x @ w) + jnp.where(jnp.arange(WORDS) < 45, 0, jnp.finfo(jnp.float32).min)
        return optax.softmax_cross_entropy(
            z, optax.smooth_labels(nn.one_hot(y % 45, WORDS), smoothing)
        )

    args = *arguments(), jnp.float32(smoothing)
    np.testing.assert_allclose(run_rewritten(jg.accelerate(loss), *args), loss(*args), 0.01, 0.1)


def test_smoothing_over_tokens_that_an_addition_masks_is_left_as_written():
    def loss(x, w, bias, y):
        z = wide(x @ w) + jnp.where(y < 5, -1e9, 0)[..., None]
        return optax.softmax_cross_entropy(z, optax.smooth_labels(nn.one_hot(y, WORDS), 0.1))

    assert not lowered(jg.accelerate(loss), *arguments())[1]


@pytest.mark.parametrize("spelling", ["fill", "clip", "promise_in_bounds", "one_hot"])
def test_a_label_out_of_range_means_what_it_did(spelling):
    def losses(x, w, bias, y):
        z = nn.log_softmax(wide(x @ w))
        each = (
            (z * nn.one_hot(y, WORDS)).sum(-1)
            if spelling == "one_hot"
            else picked(z, y, mode=spelling)
        )
        return jnp.where(y == -100, 0, each).sum(), each

    *floats, y = arguments()
    fn = jax.value_and_grad(losses, (0, 1), has_aux=True)
    y = y.at[0, :5].set(jnp.array([-100, -1, WORDS, -WORDS - 1, 2**31 - 1]))
    assert_as_exact(jg.accelerate(fn), fn, *floats, y)


@pytest.mark.parametrize("words", [1, WORDS])
def test_a_token_that_is_masked_whole_has_no_gradient(words):
    def loss(x, w, bias, y):
        is_real = y % 3 > 0
        z = jnp.where(jnp.arange(words) < 45 * is_real[..., None], wide(x @ w), -jnp.inf)
        return jnp.where(is_real, integer_labels(z, y % 45), 0).sum()

    assert_as_exact(jg.accelerate(gradients(loss)), gradients(loss), *arguments())


def test_targets_made_by_applying_a_function_are_not_taken_for_zeros():
    def is_rewritten(update):
        def loss(x, w, bias, y):
            z, y = wide(x @ w).reshape(-1, WORDS), y.ravel()
            return -(update(jnp.zeros_like(z).at[jnp.arange(len(y)), y]) * nn.log_softmax(z)).sum()

        return lowered(jg.accelerate(loss), *arguments())[1]

    assert is_rewritten(lambda at: at.set(1)) and not is_rewritten(lambda at: at.apply(jnp.exp))


METRICS = {
    "argmax": lambda z, y: z.argmax(-1),
    "maximum": lambda z, y: z.max(-1),
    "label": picked,
    "logsumexp": lambda z, y: nn.logsumexp(z, -1),
    "comparison": lambda z, y: picked(z, y) % 2 == 0,
}


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_sees_the_rounded_logits(name):
    def evaluate(x, w, bias, y):
        z = wide(x @ w + bias)
        return integer_labels(z, y).mean(), METRICS[name](z, y)

    x, w, bias, y = arguments()
    args = jnp.round(x * 8), jnp.round(w * 8), bias, y  # The sums are exact, and then round.
    found = run_rewritten(jg.accelerate(evaluate), *args)
    np.testing.assert_allclose(found[1], evaluate(*args)[1], rtol=1e-6)


def shapes_of(record):
    return re.findall(r"\[.*?\]", record.signature.split(" -> ")[1])


def test_three_products_are_left_and_a_loss_alone_stores_no_logits():
    args = spec(4, 2048, 256), spec(256, 8192), spec(8192), spec(4, 2048, dtype=jnp.int32)
    first, again, *backward = jg.explain(jg.accelerate(gradients(plain)), *args)
    assert first.rewritten == "fused softmax cross-entropy" and "only if" in again.rewritten
    assert shapes_of(first).count("[8192, 8192]") == 1 and len(backward) == 2
    with jax.set_mesh(mesh_of(1)):
        assert len(jg.explain(jax.grad(jg.accelerate(plain)), *args)) == 3  # The head is frozen.
    for record in jg.explain(jg.accelerate(plain), *args):
        assert set(shapes_of(record)) == {"[8192]"} and not record.unfused


def unproved_order(x, w, bias, y):
    z = nn.log_softmax(wide(x @ w).reshape(y.size, -1))
    return z[jnp.arange(y.size)[::-1], y.ravel()].sum()


def own_labels(x, w, bias, y):
    z = wide(x @ w)
    return integer_labels(z, z.argmax(-1)).sum()


def with_entropy(x, w, bias, y):
    z = nn.log_softmax(wide(x @ w))
    return picked(z, y).sum() + (jnp.exp(z) * z).sum()


def smoothed_over_a_mask(x, w, bias, y):
    z = jnp.where(y[..., None] > 0, wide(x @ w), -1e9)
    return optax.softmax_cross_entropy(z, optax.smooth_labels(nn.one_hot(y, WORDS), 0.1))


LEFT_ALONE = {
    "returned_logits": lambda x, w, bias, y: (plain(x, w, bias, y), x @ w),
    "two_labels": lambda x, w, bias, y: plain(x, w, bias, y) + plain(x, w, bias, y[::-1]),
    "no_labels": lambda x, w, bias, y: nn.logsumexp(x @ w, -1),
    "other_axis": lambda x, w, b, y: integer_labels(
        wide(x @ w).mT, y[:, :1] * jnp.ones(WORDS, int)
    ),
    "sliced_words": lambda x, w, bias, y: integer_labels(wide(x @ w)[..., :40], y),
    "float16": lambda x, w, b, y: jax.grad(plain)(x.astype("float16"), w.astype("float16"), b, y),
    **{x.__name__: x for x in (unproved_order, own_labels, with_entropy, smoothed_over_a_mask)},
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_is_not_proved_is_left_alone(name):
    assert not lowered(jg.accelerate(LEFT_ALONE[name]), *arguments())[1]


def test_batch_invariance_leaves_it_alone():
    with jg.options(batch_invariant=True):
        assert not lowered(jg.accelerate(gradients(plain)), *arguments())[1]


def second_derivative(loss):
    return lambda x, *others: jax.jvp(lambda x: jax.grad(loss, 1)(x, *others), (x,), (x,))


def with_accuracy(x, w, bias, y):
    return with_z_loss(x, w, bias, y), wide(jnp.einsum("btd,vd->btv", x, w.T) + bias).argmax(
        -1
    ) == y


def in_chunks(x, w, bias, y):
    return lax.map(jax.checkpoint(lambda pair: plain(pair[0], w, bias, pair[1])), (x, y)).sum()


def on_two_devices(fn):
    rows, whole = jax.P("x"), jax.P()
    specs = {"in_specs": (rows, whole, whole, rows), "out_specs": (whole, (rows, whole, whole))}
    step = gradients(lambda *args: lax.pmean(fn(*args), "x"))
    return jax.shard_map(step, mesh=mesh_of(2), **specs)


def each_example(fn):
    return jax.vmap(jax.grad(fn), (0, None, None, 0))


# Each takes `accelerate`, or else the identity.
PROGRAMS = {
    "grad": lambda a: gradients(a(plain)),
    "grad_of_a_cap": lambda a: gradients(a(capped_and_shifted)),
    "grad_of_one_hots": lambda a: gradients(a(smoothed)),
    "grad_with_a_metric": lambda a: jax.grad(a(with_accuracy), (0, 1), has_aux=True),
    "grad_of_jit": lambda a: gradients(jax.jit(a(plain))),
    "forward_over_reverse": lambda a: second_derivative(a(plain)),
    "reverse_over_reverse": lambda a: jax.grad(lambda *xs: (jax.grad(a(plain))(*xs) ** 2).sum(), 1),
    "vmap": lambda a: each_example(a(plain)),
    "scan_of_checkpoint": lambda a: a(gradients(in_chunks)),
    "shard_map": lambda a: a(on_two_devices(smoothed)),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_under_transformations(name):
    fast, fn = PROGRAMS[name](jg.accelerate), PROGRAMS[name](lambda x: x)
    with mock.patch.object(jax, "device_count", return_value=1):
        assert_as_exact(fast, fn, *arguments(scale=0.3, dtype=jnp.float32))


@pytest.mark.parametrize("is_outside", [False, True])
def test_devices_that_xla_manages_get_no_more_collectives(is_outside):
    specs = jax.P("x"), jax.P(), jax.P(), jax.P("x")
    shardings = [jax.NamedSharding(mesh_of(2), x) for x in specs]
    fast = gradients(jg.accelerate(plain)) if is_outside else jg.accelerate(gradients(plain))
    jitted = (jax.jit(x, in_shardings=shardings) for x in (fast, gradients(plain)))
    texts = (x.lower(*arguments()).compile().as_text() for x in jitted)
    ours, theirs = (len(re.findall(r" all-\w+\(", x)) for x in texts)
    assert 0 < ours <= theirs


def large_arrays_and_scratch():
    """Returns XLA's own kernels that touch tokens by vocabulary, and the program's scratch."""
    args = spec(4096, 256), spec(256, 8190), spec(8190), spec(4096, dtype=jnp.int32)
    with jg.options(target="h100"):
        ours = gpu_compiler.compiled(jg.accelerate(gradients(plain)), *args)
    pattern = r"^%(\w+)\S* \(.*\[(?:4096,819\d|819\d,4096)\].*\{$"
    readers = [
        x
        for x in re.findall(pattern, ours.as_text(), re.MULTILINE)
        if "fused" in x or "wrapped" in x
    ]
    return readers, ours.memory_analysis().temp_size_in_bytes


@gpu_compiler.needs_plugin
@pytest.mark.slow
def test_xla_only_writes_the_labels_into_the_one_large_array():
    readers, scratch = gpu_compiler.in_own_process(large_arrays_and_scratch)
    assert readers == ["fused_scatter"]
    assert scratch < 1.25 * 4096 * 8192 * 2
