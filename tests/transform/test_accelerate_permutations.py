"""The scatters of a mixture of experts that `accelerate` turns into gathers, and near misses."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.jet import jet
from jax.sharding import PartitionSpec as P

import jaxgemm as jg
from jaxgemm.transform.accelerate.permutations import marking
from tests.support import assert_identical

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_compiles", "for_h100")

T, K, D, E = 50, 3, 7, 4
R = T * K
CHOSEN = np.random.default_rng(0).integers(E, size=(T, K), dtype=np.int32)


def small(*shape, seed=0):
    """Sums of these are exact in any order."""
    return jnp.asarray(np.random.default_rng(seed).integers(-1, 2, shape), jnp.float32)


def row_scatters(fn, *args):
    """Counts the scatters of floats that XLA would be given."""
    text = jax.jit(fn).lower(*args).as_text()
    return len(re.findall(r"\}\) : \(tensor<[\dx]*b?f\d+>, tensor<[\dx]*u?i\d+>, tensor", text))


def order_of(chosen):
    return jnp.argsort(chosen.ravel())


def inverse_of(order):
    return jnp.empty_like(order).at[order].set(jnp.arange(len(order)))


# Each names every token K times.
PROVED = {
    "quotient": lambda c: order_of(c) // K,
    "remainder": lambda c: order_of(c) % T,
    "both": lambda c: order_of(c) // 3 % T,
    "repeat": lambda c: jnp.repeat(jnp.arange(T), K)[order_of(c)],
    "tile": lambda c: jnp.take(jnp.tile(jnp.arange(T), K), order_of(c)),
    "total length": lambda c: jnp.repeat(jnp.arange(T), K, total_repeat_length=R)[order_of(c)],
    "reversed": lambda c: order_of(c)[::-1] // K,
    "numpy table": lambda c: jnp.asarray(np.repeat(np.arange(T), K))[order_of(c)],
    "negative": lambda c: order_of(c) // K - T,
    "casts": lambda c: (order_of(c).astype(jnp.uint8) // K).astype(jnp.int16),
    "reshaped": lambda c: order_of(c).reshape(T, K) // K,
    "jitted": jax.jit(lambda c: jax.jit(order_of)(c) // K),
    "descending": lambda c: jnp.argsort(c.ravel(), descending=True, stable=False) // K,
    "sorted along": lambda c: lax.sort_key_val(c.ravel(), jnp.arange(R) // K)[1],
    "sorted twice": lambda c: jnp.argsort(order_of(c)) // K,
    "inverse": lambda c: inverse_of(order_of(c)) // K,
    "named": lambda c: checkpoint_name(order_of(c) // K, "token"),
}
NEAR_MISSES = {
    "the keys": lambda c: jnp.sort(c.ravel()),
    "sliced": lambda c: order_of(c)[:T],
    "a capacity": lambda c: (order_of(c) // K)[: 2 * T],
    "masked": lambda c: jnp.where(jnp.sort(c.ravel()) > 0, order_of(c) // K, T),
    "masked by place": lambda c: jnp.where(jnp.arange(R) < 100, order_of(c) // K, 0),
    "another divisor": lambda c: order_of(c) // (K + 1),
    "an unknown divisor": lambda c: order_of(c) // (c[0, 0] + K + 1),
    "divided by zero": lambda c: lax.div(order_of(c), 0),
    "out of range": lambda c: order_of(c) // K + 1,
    "clipped": lambda c: jnp.minimum(order_of(c), T - 1),
    "a narrow cast": lambda c: order_of(c).astype(jnp.int8).astype(jnp.int32) // K,
    "an overflow": lambda c: order_of(c) * 2**24 // 2**24 // K,
    "through bfloat16": lambda c: (order_of(c).astype(jnp.bfloat16) * 3 / 9).astype(jnp.int32),
    "along rows": lambda c: jnp.argsort(c, axis=0).ravel() * 2 // K,
    "along columns": lambda c: jnp.argsort(c, axis=1).ravel(),
    "two sorts": lambda c: (order_of(c) + order_of(-c) * 0 + order_of(c.T) % 2) // K,
    "a mixed inverse": lambda c: (lambda o: jnp.where(o < 75, o, inverse_of(o)))(order_of(c)) // K,
    "a partial inverse": lambda c: inverse_of(order_of(c) // 2) // K,
    "an inverse added to ones": lambda c: (
        jnp.ones(R, jnp.int32).at[order_of(c)].add(jnp.arange(R)) // K
    ),
    "an uneven table": lambda c: jnp.minimum(jnp.arange(R) // 2, T - 1)[order_of(c)],
    "an unknown table": lambda c: (c.ravel() * 7)[order_of(c)],
    "a carry": lambda c: lax.scan(lambda o, _: (o // 2, o), order_of(c), length=2)[1][1] // K,
    "a branch": lambda c: lax.cond(c[0, 0] < 0, lambda o: o, jnp.zeros_like, order_of(c)) // K,
    "a sum with its place": lambda c: (order_of(c) + jnp.arange(R)) % T,
}


@pytest.mark.parametrize("name", PROVED | NEAR_MISSES)
def test_only_proved_indices_are_marked(name):
    def function(x, chosen):
        token = (PROVED | NEAR_MISSES)[name](chosen)
        return x[token], x.at[token].add(small(*token.shape, D))

    args = small(T, D), CHOSEN
    marked = marking.marked(jax.make_jaxpr(function)(*args))
    assert str(marked).count("jaxgemm_regroup") == (2 if name in PROVED else 0)
    if name in PROVED:
        assert_identical(jax.jit(jax.extend.core.jaxpr_as_fun(marked))(*args), [*function(*args)])


def experts(rows, w, chosen, dot=lax.ragged_dot):
    return dot(rows, w, jnp.bincount(chosen.ravel(), length=E))


def added(x, w, shares, chosen, dot=lax.ragged_dot):
    order = order_of(chosen)
    rows = experts(x[order // K], w, chosen, dot) * shares.ravel()[order, None]
    return jnp.zeros_like(x).at[order // K].add(rows)


def onto_a_residual(x, w, shares, chosen):
    order = order_of(chosen)
    rows = experts(jnp.take(x, order // K, axis=0), w, chosen)
    return x.at[order // K].add(rows * shares.reshape(-1, 1)[order])


def segments(x, w, shares, chosen):
    _, token, order = lax.sort((chosen.ravel(), jnp.arange(R) // K, jnp.arange(R)))
    rows = shares.ravel()[order][:, None] * experts(x[token], w, chosen)
    return jax.ops.segment_sum(rows, token, T)


def unweighted(x, w, shares, chosen):
    token = jnp.asarray(np.tile(np.arange(T), K))[order_of(chosen.T)]
    return jax.ops.segment_sum(experts(x[token], w, chosen), token, T)


def unsorted(x, w, shares, chosen):
    order = order_of(chosen)
    rows = experts(x[order // K], w, chosen)[jnp.argsort(order)]
    return (rows.reshape(T, K, D) * shares[..., None]).sum(axis=1)


def repeated(x, w, shares, chosen):
    order = order_of(chosen)
    rows = experts(jnp.take(jnp.repeat(x, K, axis=0), order, axis=0), w, chosen)
    return jnp.einsum("tkd,tk->td", rows[inverse_of(order).reshape(T, K)], shares)


def set_back(x, w, shares, chosen):
    order = order_of(chosen)
    rows = experts(x[order // K], w, chosen)
    rows = jnp.empty_like(rows).at[order].set(rows)
    return (rows.reshape(T, K, D) * shares[..., None]).sum(axis=1)


LAYERS = [added, onto_a_residual, segments, unweighted, unsorted, repeated, set_back]
FLOATS = small(T, D, seed=1), small(E, D, D, seed=2), small(T, K, seed=3)


def with_gradients(layer):
    def step(*floats):
        out, pull_back = jax.vjp(layer, *floats)
        return out, pull_back(small(*out.shape, seed=4))

    return step


def check(wrapped, accelerated_inside, *args):
    """`wrapped` takes a wrapper for the differentiated function."""
    plain = wrapped(lambda f: f)
    fast = wrapped(jg.accelerate) if accelerated_inside else jg.accelerate(plain)
    assert row_scatters(plain, *args) > 0
    assert row_scatters(fast, *args) == 0
    assert_identical(jax.jit(fast)(*args), jax.jit(plain)(*args))


both_places = pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])


def routed(layer):
    """The choices depend on the tokens, so that no loop can hoist the sort."""
    return lambda x, w, shares: layer(x, w, shares, (CHOSEN + (x[:, :K] > 0)) % E)


@both_places
@pytest.mark.parametrize("layer", LAYERS)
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
def test_proofs_reach_the_backward_pass(name, layer, inside):
    check(lambda wrap: with_gradients(wrap(AROUND[name](routed(layer)))), inside, *FLOATS)


def test_stacks_of_two_loops_are_not_confused():
    """The inner loop reads the same stack as the outer one, but at other steps."""

    def function(x, chosen):
        orders = lax.map(order_of, jnp.stack([chosen, chosen[::-1]]))

        def outer(first):
            return lax.map(lambda second: x[jnp.minimum(first, second) // K], orders)

        return lax.map(outer, orders)

    assert "regroup" not in str(marking.marked(jax.make_jaxpr(function)(FLOATS[0], CHOSEN)))


def test_each_call_of_a_function_has_its_own_permutation():
    def function(x, chosen):
        sort = jax.jit(order_of)
        return x[jnp.maximum(sort(chosen), sort(-chosen)) // K]

    assert "regroup" not in str(marking.marked(jax.make_jaxpr(function)(FLOATS[0], CHOSEN)))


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
    "jet": lambda f: lambda x, *xs: jet(lambda w, s: f(x, w, s), xs, [[y, y] for y in xs]),
    "vmap of tokens": lambda f: for_each(with_gradients(f), 0),
    "vmap of shares": lambda f: for_each(with_gradients(f), 2),
    "grad of vmap": lambda f: with_gradients(for_each(f, 0, 2)),
    "checkpoint outside": lambda f: with_gradients(jax.checkpoint(f)),
    "scan outside": lambda f: with_gradients(scanned(f)),
    "shard_map outside": lambda f: with_gradients(sharded(f)),
}


@both_places
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name, inside):
    """`lax.ragged_dot` has few batching rules, so the layer has jaxgemm's."""
    transform, layer = TRANSFORMS[name], routed(partial(added, dot=jg.ragged_dot))
    fast = transform(jg.accelerate(layer)) if inside else jg.accelerate(transform(layer))
    assert_identical(jax.jit(fast)(*FLOATS), jax.jit(transform(layer))(*FLOATS))
    assert "vmap" in name or row_scatters(fast, *FLOATS) == 0


def test_an_eager_gradient():
    layer = routed(repeated)
    expected = jax.jit(with_gradients(layer))(*FLOATS)
    assert_identical(with_gradients(jg.accelerate(layer))(*FLOATS), expected)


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
def test_the_sum_is_rounded_once(copies):
    """Added to 256 one by one, each 1 would be lost in bfloat16."""

    def function(rows, keys):
        out = jax.ops.segment_sum(rows, jnp.argsort(keys) // copies, 2)
        return out, experts(out, jnp.ones((E, 1, 1), out.dtype), keys)

    rows = jnp.ones((2 * copies, 1), jnp.bfloat16).at[0].set(256).at[1].set(2)
    out, _ = jax.jit(jg.accelerate(function))(rows, jnp.arange(2 * copies))
    assert out.ravel().tolist() == [256 + copies, copies]


def test_other_programs_keep_their_scatters():
    def without_experts(x, chosen):
        return x.at[order_of(chosen) // K].add(small(R, D))

    assert row_scatters(jg.accelerate(without_experts), FLOATS[0], CHOSEN) == 1
    step = with_gradients(routed(added))
    with jg.options(target=None):
        assert row_scatters(jg.accelerate(step), *FLOATS) == row_scatters(step, *FLOATS)


@pytest.mark.parametrize("is_typed", [False, True])
def test_a_mesh_that_xla_partitions_keeps_its_scatters(is_typed):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    sharding, step = jax.NamedSharding(mesh, P("data")), with_gradients(routed(added))
    args = jax.device_put(FLOATS, sharding) if is_typed else [*map(np.asarray, FLOATS)]
    fast = jax.jit(jg.accelerate(step), in_shardings=sharding)
    assert row_scatters(fast, *args) == row_scatters(step, *FLOATS)
    np.testing.assert_array_equal(fast(*args)[1][0], step(*FLOATS)[1][0])
