"""Reads an array's rows as picks from a source, so that the gathered copy is never quantized."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm.dtypes import INT32, is_float
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.graph import Graph

_BY_ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))
_Mode = lax.GatherScatterMode


class Picks(NamedTuple):
    """Rows of a matrix. An index outside it gives a row of `fill`, or without one is clamped."""

    source: Array
    indices: Array  # This is a column of int32.
    fill: float | None


def find(rows: Array, graph: Graph, at: Step) -> Picks | None:
    """Follows a matrix back through any casts to a gather. The casts move before that."""
    casts: list[np.dtype] = []
    while (step := rows.step) and _keeps_rows(step):
        casts, rows = [rows.aval.dtype, *casts], step.inputs[0]
    if graph.is_spread or not (step and _gathers_rows(step)):
        return None

    def cast(x: jax.Array) -> list[jax.Array]:
        for dtype in casts:
            x = x.astype(dtype)
        return [x]

    (source,) = graph.trace(cast, step.inputs[:1], at)
    has_fill = step.params["mode"] == _Mode.FILL_OR_DROP
    return Picks(source, step.inputs[1], float(step.params["fill_value"]) if has_fill else None)


def taken(x: jax.Array, indices: jax.Array, fill: float | None) -> jax.Array:
    mode = _Mode.CLIP if fill is None else _Mode.FILL_OR_DROP
    return lax.gather(x, indices, _BY_ROWS, (1, x.shape[1]), mode=mode, fill_value=fill)


def is_inside(indices: jax.Array, count: int) -> jax.Array:
    return jnp.logical_and(indices >= 0, indices < count)


def _keeps_rows(step: Step) -> bool:
    if step.name != "convert_element_type" and not kinds.keeps_values(step):
        return False
    before = step.inputs[0].aval
    return before.shape == step.outputs[0].aval.shape and is_float(before.dtype)


def _gathers_rows(step: Step) -> bool:
    if step.name != "gather" or equations.is_annotated(step.equation):
        return False
    source, indices = (x.aval for x in step.inputs)
    is_whole = source.shape[1:] == step.outputs[0].aval.shape[1:] and indices.dtype == INT32
    return is_whole and step.params["dimension_numbers"] == _BY_ROWS and source.size > 0
