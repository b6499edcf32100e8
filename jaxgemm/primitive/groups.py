"""What the sizes of a ragged product mean, in plain JAX.

`lax.ragged_dot` cannot serve. It multiplies masked rows by every group's matrix, so that one NaN
reaches all groups, and it lets negative sizes make groups overlap.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm.primitive.spec import (
    GROUP,
    GROUP_SIZES,
    GROUP_START,
    RAGGED,
    Contraction,
    Labels,
    Operands,
)


def product(
    contraction: Contraction,
    dense: Callable[[jax.Array, jax.Array], jax.Array],
    operands: Operands[jax.Array],
) -> jax.Array:
    """Loops over the groups, and has `dense` multiply all rows for each."""
    lhs, rhs = operands.lhs, operands.rhs
    labels, shape = contraction.lhs + contraction.rhs, lhs.shape + rhs.shape
    rows = shape[labels.index(RAGGED)]
    edges = edges_of(operands, rows)
    bounds = edges[:-1], edges[1:]

    if GROUP in contraction.out:

        def sum_of(bounds: Any) -> jax.Array:
            pairs = (lhs, contraction.lhs), (rhs, contraction.rhs)
            return dense(*(_within(bounds, labels, x, jnp.zeros_like(x)) for x, labels in pairs))

        return lax.map(sum_of, bounds)

    def times(matrix: jax.Array) -> jax.Array:
        return dense(matrix, rhs) if GROUP in contraction.lhs else dense(lhs, matrix)

    def fill(out: jax.Array, group: Any) -> tuple[jax.Array, None]:
        matrix, bounds = group
        return _within(bounds, contraction.out, times(matrix), out), None

    stack = lhs if GROUP in contraction.lhs else rhs
    zeros = jnp.zeros_like(times(jnp.zeros_like(stack, shape=stack.shape[1:])))  # For its type.
    return lax.scan(fill, zeros, (stack, bounds))[0]


def by_row(stack: jax.Array, operands: Operands[jax.Array], rows: int) -> jax.Array:
    """Returns each row's group's entry of the stack. A row of no group takes the nearest one's."""
    indices = jnp.arange(rows, dtype=np.int32)
    group = jnp.sum(edges_of(operands, rows)[1:-1] <= indices[:, None], axis=1, dtype=np.int32)
    return stack[group]


def has_group(operands: Operands[jax.Array], rows: int) -> jax.Array:
    """Says of each row whether it belongs to a group."""
    edges, indices = edges_of(operands, rows), jnp.arange(rows, dtype=np.int32)
    return (edges[0] <= indices) & (indices < edges[-1])


def edges_of(operands: Operands[jax.Array], rows: int) -> jax.Array:
    """Returns each group's first row, and then the row after the last group."""
    sizes = operands[GROUP_SIZES]
    start = operands.get(GROUP_START, jnp.zeros_like(sizes, shape=()))
    # The sums may wrap, but only once one has reached `rows`.
    sums = lax.cumsum(jnp.concatenate([start[None], sizes]).clip(0, rows).astype(np.uint32))
    return lax.cummax(jnp.minimum(sums, jnp.asarray(rows, np.uint32))).astype(np.int32)


def taken(edges: jax.Array, first: jax.Array | int, count: int) -> Operands[jax.Array]:
    """Returns the operands for so many groups, from `first` on. Any that `edges` lack is empty."""
    places = jnp.clip(first, -count, len(edges)) + jnp.arange(count + 1, dtype=np.int32)
    own = edges[places.clip(0, len(edges) - 1)]
    return Operands({GROUP_SIZES: jnp.diff(own), GROUP_START: own[0]})


def _within(bounds: Any, labels: Labels, inside: jax.Array, outside: jax.Array) -> jax.Array:
    """Takes the rows within the bounds from `inside`, and the others from `outside`."""
    start, end = bounds
    row = lax.broadcasted_iota(np.int32, inside.shape, labels.index(RAGGED))
    return lax.select((start <= row) & (row < end), inside, outside)
