"""Copies rows into sorted order, and sums them back, by gathers alone."""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Up to so many copies of a row are gathered one by one. XLA reduces more of them.
_MOST_UNROLLED = 8
_IN_BOUNDS = lax.GatherScatterMode.PROMISE_IN_BOUNDS


class Key(enum.Enum):
    """What the integers hold that a grouping is computed from."""

    ORDER = enum.auto()
    INVERSE = enum.auto()
    ROWS = enum.auto()  # Only `order // run` is at hand, and sorting that gives an inverse.


class Grouping(NamedTuple):
    """Sorted row i is a copy of row `order[i] // run % rows`, where `order` is a permutation."""

    key: Key
    rows: int
    run: int


def _flat(key: jax.Array) -> jax.Array:
    return lax.convert_element_type(key, jnp.int32).ravel()


def _inverted(permutation: jax.Array) -> jax.Array:
    """No two elements meet, so this scatter is repeatable. It is faster than a sort."""
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    places = lax.iota(jnp.int32, len(permutation))
    return lax.scatter(
        jnp.zeros_like(permutation),
        permutation[:, None],
        places,
        numbers,
        unique_indices=True,
        mode=_IN_BOUNDS,
    )


def _argsorted(rows: jax.Array) -> jax.Array:
    return lax.sort_key_val(rows, lax.iota(jnp.int32, len(rows)))[1]


def _sources(order: jax.Array, rows: int, run: int) -> jax.Array:
    """Returns the row that each sorted row copies."""
    if run > 1:
        order = lax.div(order, jnp.int32(run))
    is_one_round = run * rows == len(order)
    return order if is_one_round else lax.rem(order, jnp.int32(rows))


def _take(x: jax.Array, indices: jax.Array) -> jax.Array:
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    return lax.gather(x, indices[:, None], numbers, (1, *x.shape[1:]), mode=_IN_BOUNDS)


def _summed(x: jax.Array, inverse: jax.Array, rows: int, run: int) -> jax.Array:
    """Adds up the sorted copies of each row, in a fixed order and in at least float32."""
    copies = len(inverse) // rows
    if copies == 1:
        return _take(x, inverse)
    places = inverse.reshape(-1, rows, run).swapaxes(1, 2).reshape(copies, rows)
    wide = x.dtype if x.dtype.itemsize >= 4 else jnp.float32
    if copies > _MOST_UNROLLED:
        terms = _take(x, places.ravel()).reshape(copies, rows, *x.shape[1:])
        return terms.astype(wide).sum(axis=0).astype(x.dtype)
    return functools.reduce(lax.add, (_take(x, i).astype(wide) for i in places)).astype(x.dtype)


def _scattered(x: jax.Array, indices: jax.Array, rows: int) -> jax.Array:
    """Returns the same sums as the function wrote them, which is what XLA partitions best."""
    return (
        jnp.zeros_like(x, shape=(rows, *x.shape[1:])).at[indices].add(x, mode="promise_in_bounds")
    )


def _directly(function: Callable[..., Any], *arrays: Any, **params: Any) -> Any:
    return function(*arrays, **params)


def regroup(
    x: Any,
    key: Any,
    *,
    grouping: Grouping,
    sums: bool,
    is_spread: bool = False,
    barriers: int = 0,
    apply: Callable[..., Any] = _directly,
) -> Any:
    """Copies rows into sorted order, or sums them back. Each step goes through `apply`.

    XLA would merge two sums that read the same indices, and keep the first one's rows in memory
    until the second's are made. So each sum hides its indices behind its own number of `barriers`.
    """
    key = apply(_flat, key)
    if sums and not is_spread:
        invert = _argsorted if grouping.key is Key.ROWS else _inverted
        inverse = key if grouping.key is Key.INVERSE else apply(invert, key)
        for _ in range(barriers):
            inverse = apply(lax.optimization_barrier, inverse)
        return apply(_summed, x, inverse, rows=grouping.rows, run=grouping.run)
    if grouping.key is not Key.ROWS:
        order = key if grouping.key is Key.ORDER else apply(_inverted, key)
        key = apply(_sources, order, rows=grouping.rows, run=grouping.run)
    return apply(_scattered, x, key, rows=grouping.rows) if sums else apply(_take, x, key)
