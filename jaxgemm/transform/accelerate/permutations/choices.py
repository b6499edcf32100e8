"""Sorts and counts a router's choices faster, with the same results."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.permutations import tables

_HISTOGRAMS = 64
# With fewer choices, or more bins, atomics seldom wait for each other.
_FEWEST_CHOICES, _MOST_BINS = 2**15, 512


def rewrite(graph: Graph) -> None:
    changes: dict[Array, Array] = {}
    for step in [x for x in graph.steps if not equations.is_annotated(x.equation)]:
        function = _by_bytes if _sorts_bytes(step) else _in_parts if _counts(step) else None
        if function:
            outputs = graph.trace(functools.partial(function, step), step.inputs, step)
            pairs = zip(step.outputs, outputs, strict=True)
            changes |= {old: new for old, new in pairs if old.aval == new.aval}
    if changes:
        graph.replace(changes)


def _sorts_bytes(step: Step) -> bool:
    """Says whether a sort's first key is the places that `top_k` chose among at most 256."""
    if step.name != "sort" or not (top := (key := kinds.before_moves(step.inputs[0])).step):
        return False
    is_chosen = top.name == "top_k" and key is top.outputs[1]
    return is_chosen and top.inputs[0].aval.shape[top.params["axis"]] <= 256


def _by_bytes(sort: Step, key: jax.Array, *others: jax.Array) -> list[jax.Array]:
    """A radix sort makes a pass for each byte of its key."""
    narrow, *rest = equations.bind(sort.equation, [key.astype(jnp.uint8), *others])
    return [narrow.astype(key.dtype), *rest]


def _counts(step: Step) -> bool:
    """Says whether a step adds many integers to a few, as `bincount` does."""
    if step.name != "scatter-add" or not tables.indexes_rows(step.equation):
        return False
    bins, indices, updates = (x.aval for x in step.inputs)
    is_crowded = 0 < bins.size <= _MOST_BINS and updates.size >= _FEWEST_CHOICES
    is_flat = bins.ndim == updates.ndim == 1 and indices.dtype == jnp.int32
    return is_crowded and is_flat and jnp.issubdtype(bins.dtype, jnp.integer)


def _in_parts(step: Step, bins: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    """Atomics on one address take turns, so neighbours count into histograms of their own."""
    part = lax.rem(lax.broadcasted_iota(jnp.int32, indices.shape, 0), jnp.int32(_HISTOGRAMS))
    zeros = jnp.zeros_like(bins, shape=(_HISTOGRAMS, len(bins)))
    numbers = lax.ScatterDimensionNumbers((), (0, 1), (0, 1))
    places = jnp.concatenate([part, indices], axis=1)
    parts = lax.scatter_add(zeros, places, updates, numbers, mode=step.params["mode"])
    return bins + lax.reduce_sum(parts, (0,))
