"""A split gate-and-up weight and LoRA branches: what is fused, and that the values are right."""

import math
import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm as jg
from jaxgemm.jax_internals.producers import FUSES_SLICES
from jaxgemm.lowering.hlo import pairs
from jaxgemm.transform.accelerate.algebra import cotangents, saved, scales, sums
from tests.gpu_compiler import in_own_process, needs_plugin, optimized
from tests.support import assert_identical, integers, spec

pytestmark = pytest.mark.usefixtures("for_h100", "on_cpu")

DOTS = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
TOKENS, WIDTH, HIDDEN, RANK = 8192, 1024, 6144, 16


@pytest.fixture
def at_any_size(every_dot, quick_compiles):
    """Makes each rewrite pay, so that small arrays can check its values."""
    with (
        mock.patch.object(cotangents, "_FEWEST_BYTES", 0),
        mock.patch.object(saved, "_FEWEST_BYTES", 0),
        mock.patch.object(scales, "_FEWEST_BYTES", 0),
        mock.patch.object(sums, "_gain_us", lambda terms, *_: len(terms)),
    ):
        yield


def explain(fn, *args):
    return jg.explain(jg.accelerate(fn), *args)


def swiglu(gate, up):
    return jax.nn.silu(gate) * up


# Each has the shape of its weight, in widths and hidden sizes, and gives both halves of a product.
GATES = {
    "split": ((1, 2), lambda x, w: jnp.split(x @ w, 2, -1)),
    "slices": ((1, 2), lambda x, w: ((y := x @ w)[:, : (n := y.shape[1] // 2)], y[:, n:])),
    "transposed": ((2, 1), lambda x, w: jnp.split(x @ w.T, 2, -1)),
    "reshaped": ((1, 2), lambda x, w: jnp.unstack((x @ w).reshape(len(x), 2, -1), axis=1)),
    "biased": ((1, 2), lambda x, w: jnp.split(x @ w + w[0], 2, -1)),
    "widened": ((1, 2), lambda x, w: jnp.split((x @ w).astype(jnp.float32), 2, -1)),
    "inner axis": ("dcf", lambda x, w: ((y := jnp.einsum("td,dcf->tcf", x, w))[:, 0], y[:, 1])),
    "outer axis": ("cdf", lambda x, w: tuple(jnp.einsum("td,cdf->ctf", x, w))),
    "interleaved": ((1, 2), lambda x, w: ((y := x @ w)[:, ::2], y[:, 1::2])),
}


def gated(name, tokens, width, hidden, activation=swiglu):
    """Returns a layer, and the shapes of its input and its weights."""
    axes, halves = GATES[name]
    sizes = {1: width, 2: 2 * hidden, "d": width, "c": 2, "f": hidden}
    shapes = (tokens, width), tuple(sizes[x] for x in axes), (hidden, width)
    return lambda x, w, down: activation(*halves(x, w)).astype(x.dtype) @ down, shapes


BRANCHES = {
    "scaled last": lambda x, w, a, b: x @ w + 2 * (x @ a @ b),
    "scaled first": lambda x, w, a, b: x @ w + 2 * (x @ a) @ b,
    "branch first": lambda x, w, a, b: (x @ a @ b) * 32 / 16 + x @ w,
    "biased": lambda x, w, a, b: x @ w + w[0] + (x @ a @ b) * 0.5,
    "bias on the branch": lambda x, w, a, b: x @ w + (w[0] + x @ a @ b),
    "by rows": lambda x, w, a, b: jax.vmap(lambda x: w.T @ x + 2 * (b.T @ (a.T @ x)))(x),
}


def adapted(name, tokens, width, hidden, activation=jax.nn.gelu):
    def layer(x, w, a, b, down, c, d):
        return BRANCHES[name](activation(BRANCHES[name](x, w, a, b)), down, c, d)

    shapes = (tokens, width), (width, hidden), (width, RANK), (RANK, hidden)
    return layer, (*shapes, (hidden, width), (hidden, RANK), (RANK, width))


def scanned(layer):
    def model(x, *weights):
        stacks = [jnp.stack([w, w]) for w in weights]
        return lax.scan(lambda x, weights: (layer(x, *weights), None), x, stacks)[0]

    return model


WRAPPERS = {
    "saved dots": partial(jax.checkpoint, policy=DOTS),
    "scan": scanned,
    "scan, saved dots": lambda layer: scanned(jax.checkpoint(layer, policy=DOTS)),
}


def training(layer, count):
    def loss(*args):
        return jnp.square(layer(*args).astype(jnp.float32)).sum()

    return jax.value_and_grad(loss, range(count))


def random(shapes, dtype=jnp.bfloat16):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.normal(size=x) / np.sqrt(max(x)), dtype) for x in shapes]


def errors(results, exact):
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(exact), strict=True)
    return np.array([np.linalg.norm(np.float32(x) - y) / np.linalg.norm(y) for x, y in pairs])


def assert_close(fn, args, transform=lambda fn: fn):
    ours, plain = (jax.jit(transform(x))(*args) for x in (jg.accelerate(fn), fn))
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, plain)
    assert errors(ours, jax.tree.map(np.float32, plain)).max() < 0.02


@pytest.mark.parametrize("name", GATES)
def test_a_split_weight_runs_as_the_gated_kernel(name):
    layer, shapes = gated(name, TOKENS, WIDTH, HIDDEN)
    first, _ = explain(layer, *(spec(*x) for x in shapes))
    assert "logistic" in first.rewritten and first.kernel, first
    assert bool(first.prepared) == (name == "interleaved"), first


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("name", GATES)
def test_each_half_has_its_own_columns(name):
    layer, shapes = gated(name, 64, 8, 64, lambda gate, up: jax.nn.relu(gate) * up)

    def step(*args):
        y, pull = jax.vjp(layer, *args)
        return y, pull(args[0])

    args = [integers(x) for x in shapes]
    assert_identical(jax.jit(jg.accelerate(step))(*args), jax.jit(step)(*args))


@pytest.mark.parametrize(
    "fn",
    [
        lambda y, a, b: (swiglu(a, b), y),
        lambda y, a, b: (jnp.tanh(a), jnp.tanh(b)),
        lambda y, a, b: jnp.concatenate([a * 0.6 - b * 0.8, b * 0.6 + a * 0.8], -1),
    ],
    ids=["the whole is needed", "the halves never meet", "they are joined again"],
)
def test_other_splits_stay_one_product(fn):
    def layer(x, w):
        return fn(y := x @ w, *jnp.split(y, 2, -1))

    (record,) = explain(layer, spec(TOKENS, WIDTH), spec(WIDTH, 2 * HIDDEN))
    assert f"[{TOKENS}, {2 * HIDDEN}]" in record.signature


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_joins_a_wide_product_and_precedes_a_narrow_one(name):
    layer, shapes = adapted(name, TOKENS, WIDTH, HIDDEN)
    report = explain(layer, *(spec(*x) for x in shapes))
    _, up, _, branch, down = report
    assert str(WIDTH + 64) in up.signature and "tanh" in up.rewritten
    assert str(HIDDEN) not in branch.signature
    assert "add" in down.rewritten or name == "by rows"  # XLA adds as it transposes the result.


def test_a_split_weight_with_a_branch_is_still_one_kernel():
    def layer(*args):
        return swiglu(*jnp.split(BRANCHES["scaled last"](*args), 2, -1))

    shapes = adapted("scaled last", TOKENS, WIDTH, 2 * HIDDEN)[1][:4]
    _, both = explain(layer, *(spec(*x) for x in shapes))
    assert str(WIDTH + 64) in both.signature and "logistic" in both.rewritten


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("name", BRANCHES)
def test_a_joined_branch_has_the_same_sum(name):
    args = [integers(x, jnp.bfloat16) for x in [(8, 4), (4, 24), (4, 2), (2, 24)]]
    assert len(explain(BRANCHES[name], *args)) == 2
    assert_identical(jax.jit(jg.accelerate(BRANCHES[name]))(*args), jax.jit(BRANCHES[name])(*args))


@pytest.mark.usefixtures("at_any_size")
def test_a_branch_and_its_gradients_are_as_exact_as_the_steps_one_by_one():
    step = training(lambda x, w, a, b: x @ w + 0.7 * (x @ a @ b), 4)
    args = random([(128, 192), (192, 256), (192, RANK), (RANK, 256)])
    exact = jax.jit(step)(*map(np.float32, args))[1]
    strict = jax.jit(step, compiler_options={"xla_allow_excess_precision": False})(*args)[1]
    assert len(explain(step, *args)) == 7
    assert np.all(errors(jax.jit(jg.accelerate(step))(*args)[1], exact) <= errors(strict, exact))


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x, w, a, b: ((y := x @ w) + x @ a @ b, y), jnp.bfloat16),
        (BRANCHES["scaled last"], jnp.float16),
        (BRANCHES["scaled first"], jnp.float32),
        (lambda x, w, a, b: x @ w + 1e30 * (x @ a @ b), jnp.bfloat16),
    ],
    ids=["a returned term", "a scale in float16", "float32", "a vast scale"],
)
def test_a_branch_stays_apart_if_joining_could_change_a_number(fn, dtype):
    shapes = adapted("scaled last", TOKENS, WIDTH, HIDDEN)[1][:4]
    assert len(explain(fn, *(spec(*x, dtype=dtype) for x in shapes))) == 3


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("wrapper", ["saved dots", "scan"])
def test_values_when_other_arrays_are_saved(wrapper):
    layer, shapes = gated("biased", 64, 16, 64)
    assert_close(training(WRAPPERS[wrapper](layer), len(shapes)), random(shapes))


def by_rows(fn, *, is_manual):
    """Shards the first argument over two devices."""
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    def placed(x, *weights):
        if not is_manual:
            rows = jax.NamedSharding(mesh, jax.P("rows"))
            return fn(lax.with_sharding_constraint(x, rows), *weights)
        specs = {"in_specs": (jax.P("rows"), jax.P()), "out_specs": jax.P("rows")}
        return jax.shard_map(lambda x, weights: fn(x, *weights), mesh=mesh, **specs)(x, weights)

    return placed


TRANSFORMS = {
    "vmap": lambda fn: lambda *args: jax.vmap(fn)(*(jnp.stack([x, -x]) for x in args)),
    "shard_map": partial(by_rows, is_manual=True),
    "sharded": partial(by_rows, is_manual=False),
}


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.slow
def test_values_under_transformations(transform):
    def layer(x, w, a, b, down):
        return swiglu(*jnp.split(BRANCHES["scaled last"](x, w, a, b), 2, -1)) @ down

    shapes = (128, 16), (16, 128), (16, 4), (4, 128), (64, 16)
    model = TRANSFORMS[transform](WRAPPERS["scan, saved dots"](layer))
    assert_close(training(model, len(shapes)), random(shapes))


@pytest.mark.usefixtures("at_any_size")
def test_a_kernel_writes_both_cotangents_into_one_buffer(backend):
    def step(dy, down, gate, up, w):
        dh = dy @ down
        both = jnp.concatenate([dh * gate, dh * up], -1)
        return both @ w, both.sum(0)

    args = [integers(x, jnp.bfloat16) for x in [(72, 8), (8, 64), (72, 64), (72, 64), (128, 8)]]
    with backend.options("sm90"), mock.patch.object(pairs, "entries", wraps=pairs.entries) as spy:
        results = backend.run(jg.accelerate(step), *args)
    assert spy.called
    assert errors(results, step(*map(np.float32, args))).max() < 0.005


def wide_passes():
    """Names XLA's own kernels that write an array as large as the hidden one."""
    found = []
    for kind, wrapper in [(gated, "scan"), (adapted, "scan, saved dots")]:
        layer, shapes = kind("biased", TOKENS, WIDTH, HIDDEN)
        step = jg.accelerate(training(WRAPPERS[wrapper](layer), len(shapes)))
        with jg.options(target="h100"):
            text = optimized(step, *(spec(*x) for x in shapes))
        for name, types in re.findall(r"%(\S+) = (.*) fusion\(.*kind=k(?:Loop|Input)", text):
            shapes = [map(int, x.split(",")) for x in re.findall(r"\[([\d,]+)\]", types)]
            found += [name] * any(math.prod(x) >= TOKENS * HIDDEN for x in shapes)
    return found


@needs_plugin
@pytest.mark.slow
def test_xla_is_left_no_pass_over_the_hidden_arrays():
    copies = () if FUSES_SLICES else ("dynamic", "broadcast")  # These go into and out of stacks.
    assert not [x for x in in_own_process(wide_passes) if not any(y in x for y in copies)]
