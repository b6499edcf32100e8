"""`accelerate(fn, quantize=...)`: the products that keep their precision at any size."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxgemm as jg
from tests.support import spec
from tests.transform.test_accelerate_narrowing import (
    F32,
    PLACES,
    block,
    block_arguments,
    count_narrow,
    is_narrow,
    report,
    scanned,
    squared,
    why,
)


def attention(x, w):
    return jax.nn.softmax((x @ w) @ x.T) @ x


def router(x, w):
    return lax.top_k(jax.nn.sigmoid(x @ w), 2)[0]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("fn", "reason", "kept"),
    [
        (attention, "softmax", 6),
        (router, "router", 3),
        (lambda x, w: jnp.dot(x, w, precision="highest"), "precision", 3),
        (lambda x, w: x @ w[:, :64], "too small", 3),
    ],
    ids=["attention", "router", "highest", "small"],
)
def test_sensitive_products_keep_their_precision_in_both_passes(fn, reason, kept, place):
    loss = squared(lambda x, w: lax.map(jax.jit(lambda pair: fn(*pair)), (x, w)))
    records = report(PLACES[place](loss, "fp8"), spec(2, 4096, 2048), spec(2, 2048, 2048))
    wide = [x for x in records if not is_narrow(x)]
    assert len(wide) == kept and all(reason in why(x) for x in wide)


def shifted_logits(x, w):
    return jax.nn.log_softmax((x @ w)[:-1])


def attention_with_a_sink(x, w):
    logits = jnp.concatenate([(x @ w) @ x.T, x[:, :1]], axis=1)
    return jax.nn.softmax(logits)[:, :-1] @ x


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("fn", "narrow", "total"),
    [(attention, 3, 9), (attention_with_a_sink, 3, 9), (router, 0, 3), (shifted_logits, 0, 3)],
)
def test_derivatives_are_kept_outside_any_inner_call_too(fn, narrow, total, place):
    records = report(PLACES[place](squared(fn), "int8"), spec(4096, 2048), spec(2048, 2048))
    assert count_narrow(records) == (narrow, total)


@pytest.mark.parametrize("place", PLACES)
def test_logits_that_a_shard_map_gathers_are_kept_in_both_passes(place):
    def layers(x, weights):
        logits = lax.all_gather(jnp.tanh(x @ weights[0]) @ weights[1], "x", axis=1, tiled=True)
        return lax.pmean(jax.nn.logsumexp(logits, -1), "x")

    loss = squared(on_two_devices(layers, (jax.P(), [jax.P(), jax.P(None, "x")]), jax.P()))
    weights = [spec(2048, 2048), spec(2048, 4096)]
    assert count_narrow(report(PLACES[place](loss, "int8"), spec(4096, 2048), weights)) == (3, 6)


def on_two_devices(fn, in_specs, out_specs):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs)


def logsumexp(logits):
    return jax.nn.logsumexp(logits, -1)


def in_chunks(fn, x):
    return lax.map(fn, x.reshape(2, -1, x.shape[-1]))


def by_hand(saves_logsumexp):
    head = jax.custom_vjp(lambda x, w: logsumexp(x @ w))

    def backward(saved, cotangent):
        x, w, total = saved
        p = jnp.exp(x @ w - total[:, None]) if saves_logsumexp else jax.nn.softmax(x @ w)
        scaled = p * cotangent[:, None]
        return scaled @ w.T, x.T @ scaled

    head.defvjp(lambda x, w: (total := head(x, w), (x, w, total)), backward)
    return head


ROWS = jax.P("x")
HEADS = {
    "product in a shard_map": lambda x, w: logsumexp(
        on_two_devices(jnp.dot, (ROWS, jax.P()), ROWS)(x, w)
    ),
    "softmax in a shard_map": lambda x, w: on_two_devices(logsumexp, ROWS, ROWS)(x @ w),
    "two shard_maps": lambda x, w: on_two_devices(logsumexp, ROWS, ROWS)(
        on_two_devices(jnp.dot, (ROWS, jax.P()), ROWS)(x, w)
    ),
    "product in a loop": lambda x, w: logsumexp(in_chunks(lambda x: x @ w, x)),
    "softmax in a loop": lambda x, w: in_chunks(logsumexp, x @ w),
    "softmax in a branch": lambda x, w: lax.cond(x[0, 0] > 0, logsumexp, lambda y: y[:, 0], x @ w),
    "softmax in a checkpoint": lambda x, w: jax.checkpoint(logsumexp)(x @ w),
    "custom_vjp": by_hand(saves_logsumexp=False),
    "custom_vjp that saves the logsumexp": by_hand(saves_logsumexp=True),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("head", HEADS)
def test_a_head_is_kept_wherever_its_softmax_is(head, place):
    loss = squared(lambda x, weights: HEADS[head](jax.nn.gelu(x @ weights[0], False), weights[1]))
    weights = [spec(2048, 2048), spec(2048, 6144)]
    records = report(PLACES[place](loss, "int8"), spec(8192, 2048), weights)
    assert len(records) >= 6 and all(is_narrow(x) == ("6144" not in x.signature) for x in records)


def test_layers_of_a_loop_are_told_from_the_logits_though_they_share_a_line():
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x) @ w
        return jax.nn.logsumexp(x, -1).sum()

    weights, x = [spec(2048, 2048), spec(2048, 2048)], spec(4096, 2048)
    assert count_narrow(report(PLACES["around grad"](loss, "fp8"), weights, x)) == (3, 6)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.slow
def test_a_recognised_loss_head_keeps_its_precision(place):
    def loss(weights, x, labels):
        logits = (jnp.tanh(x @ weights[0]) @ weights[1]).astype(F32)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels, -1).mean()

    weights, labels = [spec(2048, 1024), spec(1024, 32768)], spec(4, 2048, 1, dtype=jnp.int32)
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))):
        records = report(PLACES[place](loss, "fp8"), weights, spec(4, 2048, 2048), labels)
    assert any("cross-entropy" in why(x) for x in records)
    assert all(is_narrow(x) == ("32768" not in x.signature) for x in records)


@pytest.mark.parametrize(("classes", "has_a_norm"), [(8192, False), (1024, True)])
@pytest.mark.slow
def test_int8_spares_a_head_whose_loss_it_cannot_see(classes, has_a_norm):
    def model(weights, head, x):
        x = scanned(block)(weights, x)
        x = x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True)) if has_a_norm else x
        return 30 * jnp.tanh((x @ head).astype(F32) / 30)

    weights, x = block_arguments(spec, 4096, 4096, 2048, 2)
    step = jax.grad(squared(jg.accelerate(model, quantize="int8")), (0, 1))
    records = report(step, weights, spec(2048, classes), x)
    assert ["logits" in why(x) for x in records if not is_narrow(x)] == [True] * 3


def test_int8_takes_the_last_product_of_a_block_or_an_mlp():
    weights, x = block_arguments(spec, 4096, 4096, 2048)
    for fn in (block, lambda w, x: jax.nn.gelu(x @ w[0]) @ w[2]):
        assert all(map(is_narrow, report(jg.accelerate(fn, quantize="int8"), weights, x)))


def test_an_optimizer_keeps_its_precision():
    def step(w, x):
        gradient = jax.grad(squared(lambda w: x @ w))(w)
        return w - lax.fori_loop(0, 2, lambda _, g: g @ w, gradient)

    records = report(jg.accelerate(step, quantize="fp8"), spec(2048, 2048), spec(4096, 2048))
    assert count_narrow(records) == (2, 3) and "optimizer" in why(records[-1])
