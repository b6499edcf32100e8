"""The scatters of a mixture of experts that `accelerate` turns into gathers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxgemm as jg
from tests.support import assert_identical
from tests.transform.mixtures import (
    CHOSEN,
    FLOATS,
    LAYERS,
    D,
    E,
    K,
    R,
    T,
    added,
    experts,
    order_of,
    repeated,
    routed,
    row_scatters,
    small,
    unweighted,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_compiles", "for_h100")


def check(wrapped, accelerated_inside, *args):
    """`wrapped` takes a wrapper for the differentiated function."""
    plain = wrapped(lambda f: f)
    fast = wrapped(jg.accelerate) if accelerated_inside else jg.accelerate(plain)
    assert row_scatters(plain, *args) > 0
    assert row_scatters(fast, *args) == 0
    assert_identical(jax.jit(fast)(*args), jax.jit(plain)(*args))


both_places = pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])


@both_places
@pytest.mark.parametrize(
    "layer", [added, *(pytest.param(x, marks=pytest.mark.slow) for x in LAYERS[1:])]
)
def test_a_layer_has_no_scatter(layer, inside):
    check(lambda wrap: with_gradients(wrap(routed(layer))), inside, *FLOATS)


def scanned(layer):
    def stack(x, w, shares):
        return lax.scan(lambda x, w: (layer(x, w, shares), None), x, jnp.stack([w, -w]))[0]

    return stack


def sharded(layer):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    return lambda *floats: mapped(*(jnp.concatenate([x, -x]) for x in floats))


def saving_indices(layer):
    def policy(primitive, *avals, **params):
        return primitive.name in ("sort", "select_n")

    return jax.checkpoint(layer, policy=policy)


AROUND = {
    "scan": scanned,
    "checkpoint": jax.checkpoint,
    "saved indices": saving_indices,
    "scan of checkpoints": lambda f: scanned(jax.checkpoint(f)),
    "scan of scans": lambda f: scanned(saving_indices(lambda *xs: scanned(f)(*xs) / 2**9 + xs[0])),
    "two jits": lambda f: (lambda g: lambda x, *rest: g(g(x, *rest), *rest))(jax.jit(f)),
    "shard_map": sharded,
}


@both_places
@pytest.mark.parametrize("layer", [added, unweighted, repeated])
@pytest.mark.parametrize("name", AROUND)
@pytest.mark.slow
def test_proofs_reach_the_backward_pass(name, layer, inside):
    check(lambda wrap: with_gradients(wrap(AROUND[name](routed(layer)))), inside, *FLOATS)


def by_token(use):
    """Returns a layer that hands `use` the experts' rows in the tokens' order."""

    def layer(x, w, shares, chosen):
        order = order_of(chosen)
        return use(experts(x[order // K], w, chosen)[jnp.argsort(order)], x, shares, order)

    return routed(layer)


USES = {
    "choices first": lambda y, x, s, _: (y.reshape(K, T, D) * s.T[..., None] * x).sum(0),
    "over tokens": lambda y, x, s, _: (y.reshape(T, K, D) * s[..., None]).sum(0),
    "over everything": lambda y, x, s, _: (y.reshape(T, K, D) * s[..., None]).sum(),
    "over choices and columns": lambda y, x, s, _: (y.reshape(T, K, D) * x[:, None]).sum((1, 2)),
    "a batch": lambda y, x, s, _: jnp.einsum(
        "bskd,sbk->dsb", y.reshape(5, 10, K, D), s.reshape(10, 5, K)
    ),
    "a gap in the axes": lambda y, x, s, _: (y.reshape(5, 10, K, D) * s[:5, None, :, None]).sum(2),
    "summed in the middle": lambda y, x, s, _: y.reshape(5, 10, K, D).sum(1),
    "a weight for each column": lambda y, x, s, _: (y.reshape(T, K, D) * x[0] * x[:K]).sum(1),
    "rows that are cut": lambda y, x, s, _: y.reshape(T * D, K).sum(1),
    "transposed": lambda y, x, s, _: y.reshape(T, K, D).swapaxes(0, 1).reshape(T, K, D).sum(1),
    "a matrix after it": lambda y, x, s, _: jnp.einsum("tkd,ed->te", y.reshape(T, K, D), x),
    "with a vector": lambda y, x, s, _: y @ x[0],
    "permuted again": lambda y, x, s, order: (y * s.reshape(-1, 1))[jnp.argsort(order)],
    "permuted back": lambda y, x, s, order: (y * s.reshape(-1, 1))[order],
    "beside its permutation": lambda y, x, s, order: (y * y[order]).reshape(T, K, D).sum(1),
    "beside another sort": lambda y, x, s, order: (y * y[jnp.argsort(-order)]).sum(1),
    "beside a full array": lambda y, x, s, _: (y * small(R, D)).reshape(T, K, D).sum(1),
    "a sum of integers": lambda y, x, s, _: (y > 0).reshape(T, K, D).sum(1) * x,
    "set twice": lambda y, x, s, order: jnp.zeros_like(x).at[order // K].set(x[order // K]),
    "set over rows": lambda y, x, s, order: y.at[order].set(jnp.tile(x, (K, 1))),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.slow
def test_other_uses_of_the_rows_keep_their_values(name):
    step = with_gradients(by_token(USES[name]))
    assert_identical(jax.jit(jg.accelerate(step))(*FLOATS), jax.jit(step)(*FLOATS))


def squared(f):
    return lambda *xs: jnp.sum(f(*xs) ** 2)


def for_each(f, *places):
    def batched(*xs):
        given = [jnp.stack([x, -x]) if i in places else x for i, x in enumerate(xs)]
        return jax.vmap(f, [0 if i in places else None for i in range(len(xs))])(*given)

    return batched


TRANSFORMS = {
    "jvp": lambda f: lambda *xs: jax.jvp(f, xs, xs),
    "jvp of grad": lambda f: lambda *xs: jax.jvp(jax.grad(squared(f), (0, 2)), xs, xs),
    "grad of grad": lambda f: jax.grad(lambda *xs: jax.grad(squared(f))(*xs).sum(), (0, 1, 2)),
    "vmap of tokens": lambda f: for_each(with_gradients(f), 0),
    "vmap of shares": lambda f: for_each(with_gradients(f), 2),
    "grad of vmap": lambda f: with_gradients(for_each(f, 0, 2)),
    "checkpoint outside": lambda f: with_gradients(jax.checkpoint(f)),
    "scan outside": lambda f: with_gradients(scanned(f)),
    "shard_map outside": lambda f: with_gradients(sharded(f)),
}


@both_places
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.slow
def test_transformations(name, inside):
    """`lax.ragged_dot` has few batching rules, so the layer has jaxgemm's."""
    transform, layer = TRANSFORMS[name], routed(partial(added, dot=jg.ragged_dot))
    fast = transform(jg.accelerate(layer)) if inside else jg.accelerate(transform(layer))
    assert_identical(jax.jit(fast)(*FLOATS), jax.jit(transform(layer))(*FLOATS))
    assert "vmap" in name or row_scatters(fast, *FLOATS) == 0


@pytest.mark.slow
def test_an_eager_gradient():
    layer = routed(repeated)
    expected = jax.jit(with_gradients(layer))(*FLOATS)
    assert_identical(with_gradients(jg.accelerate(layer))(*FLOATS), expected)


@pytest.mark.slow
def test_a_custom_derivative_is_kept():
    @jax.custom_vjp
    def take(x, order):
        return x[order // K]

    take.defvjp(lambda x, order: (take(x, order), None), lambda _, rows: (3 * rows[:T], None))

    def layer(x, w, shares, chosen):
        return experts(take(x, order_of(chosen)), w, chosen)

    fast, plain = (jax.jit(with_gradients(f(routed(layer)))) for f in (jg.accelerate, jax.jit))
    assert_identical(fast(*FLOATS), plain(*FLOATS))


@pytest.mark.parametrize("copies", [4, 40])
@pytest.mark.slow
def test_the_sum_is_rounded_once(copies):
    """Added to 256 one by one, each 1 would be lost in bfloat16."""

    def function(rows, keys):
        out = jax.ops.segment_sum(rows, jnp.argsort(keys) // copies, 2)
        return out, experts(out, jnp.ones((E, 1, 1), out.dtype), keys)

    rows = jnp.ones((2 * copies, 1), jnp.bfloat16).at[0].set(256).at[1].set(2)
    out, _ = jax.jit(jg.accelerate(function))(rows, jnp.arange(2 * copies))
    assert out.ravel().tolist() == [256 + copies, copies]


def test_a_program_without_experts_keeps_its_scatter():
    def without_experts(x, chosen):
        return x.at[order_of(chosen) // K].add(small(R, D))

    assert row_scatters(jg.accelerate(without_experts), FLOATS[0], CHOSEN) == 1


@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.slow
def test_a_mesh_that_xla_partitions_keeps_its_scatters(is_typed):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    sharding, step = jax.NamedSharding(mesh, P("data")), with_gradients(routed(added))
    args = jax.device_put(FLOATS, sharding) if is_typed else [*map(np.asarray, FLOATS)]
    fast = jax.jit(jg.accelerate(step), in_shardings=sharding)
    assert row_scatters(fast, *args) == row_scatters(step, *FLOATS)
    np.testing.assert_array_equal(fast(*args)[1][0], step(*FLOATS)[1][0])


@pytest.mark.slow
@pytest.mark.parametrize(("count", "mode"), [(256, "drop"), (257, "clip")])
def test_choices_are_sorted_as_bytes_and_counted_in_parts(count, mode):
    def function(x, scores):
        chosen = lax.top_k(scores, 8)[1].ravel()
        keys, order = lax.sort_key_val(chosen, jnp.arange(chosen.size))
        counts = jnp.arange(200).at[chosen * 2 - 250].add(chosen, mode=mode)
        return keys, counts, experts(x[order // 8], jnp.ones((E, 1, 1)), chosen)

    args = small(4096, 1), np.random.default_rng(0).normal(size=(4096, count)).astype(np.float32)
    fast = jax.jit(jg.accelerate(function))
    text = fast.lower(*args).as_text()
    assert "64x200xi32" in text
    assert ("32768xui8" in text) == (count == 256)
    assert_identical(fast(*args), jax.jit(function)(*args))
