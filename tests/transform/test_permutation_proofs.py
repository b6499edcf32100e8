"""Which indices are proved to name each token equally often, and the near misses that are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxgemm as jg
from jaxgemm.transform.accelerate.permutations import marking
from jaxgemm.transform.accelerate.permutations.proofs import Scope
from tests.support import assert_identical
from tests.transform.mixtures import (
    CHOSEN,
    FLOATS,
    D,
    K,
    R,
    T,
    added,
    inverse_of,
    order_of,
    routed,
    row_scatters,
    small,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_compiles")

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


@pytest.mark.parametrize(
    "name", [*(pytest.param(x, marks=pytest.mark.slow) for x in PROVED), *NEAR_MISSES]
)
def test_only_proved_indices_are_marked(name):
    def function(x, chosen):
        token = (PROVED | NEAR_MISSES)[name](chosen)
        return x[token], x.at[token].add(small(*token.shape, D))

    args = small(T, D), CHOSEN
    marked = marking.marked(jax.make_jaxpr(function)(*args))
    assert str(marked).count("jaxgemm_regroup") == (2 if name in PROVED else 0)
    if name in PROVED:
        assert_identical(jax.jit(jax.extend.core.jaxpr_as_fun(marked))(*args), [*function(*args)])


def test_a_scatter_that_applies_a_function_is_no_permutation():
    def function(rows, chosen):
        return rows.at[order_of(chosen)].apply(jnp.negative)

    assert "regroup" not in str(marking.marked(jax.make_jaxpr(function)(small(R, D), CHOSEN)))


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


def test_nothing_changes_without_a_gpu():
    step = with_gradients(routed(added))
    assert row_scatters(jg.accelerate(step), *FLOATS) == row_scatters(step, *FLOATS) == 3


DTYPES = np.int8, np.uint8, np.int16, np.int32, np.uint32
STEPS = (
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.floor_divide, jnp.remainder, lax.div, lax.rem),
    *(jnp.minimum, jnp.maximum, jnp.bitwise_and, jnp.bitwise_xor, lax.shift_right_arithmetic),
    lambda x, y: jnp.where(x < y, -x, ~x),
    lambda x, y: lax.clamp(y, x, y + y),
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_facts_hold_through_overflow_and_negative_numbers(seed):
    def function(chosen):
        rng, found = np.random.default_rng(seed), [order_of(chosen)]
        for _ in range(100):
            x = found[rng.integers(len(found))].astype(rng.choice(DTYPES))
            y = rng.choice([0, 1, 3, 7, 31, 127, -1, -128, 2**30, -(2**31)]).astype(x.dtype)
            found.append(rng.choice(STEPS)(x, jnp.asarray(y)))
        return found

    scope = Scope(jax.make_jaxpr(function)(CHOSEN), lambda _: None)
    # XLA divides by zero on the host while it simplifies some of these programs as a whole.
    values = [*map(np.asarray, function(jnp.asarray(CHOSEN)))]
    pairs = [(y, x) for x, y in zip(values, map(scope.fact, scope.body.outvars), strict=True) if y]
    assert len(pairs) > 20
    for fact, value in pairs:
        np.testing.assert_array_equal(np.broadcast_to(fact.table, R)[values[0]], value)
