"""Moves the arithmetic on rows that a function has put back in the tokens' order to the sorted one.

Every spelling of the weighted sum then becomes `sum(rows * weights[order])` for each token, and its
gradients read `cotangent[token]` beside the experts' own rows.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm.dtypes import F32
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.algebra import patterns
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.permutations import overwriting, reading
from jaxgemm.transform.accelerate.permutations.reading import Axes, Frame, Permutation, Reader
from jaxgemm.transform.accelerate.permutations.spelling import Spelling


def rewrite(spelling: Spelling) -> None:
    graph = spelling.graph
    _replace(graph, {x: overwriting.settled(x) for x in graph.steps})
    _replace(graph, {x: _permuted(x, y, spelling) for x, y in _permutations(graph)})
    sums = {z: y.inverse for x, y in _permutations(graph) for z in _sums_after(x.outputs[0], graph)}
    _replace(graph, {x: _summed(x, y, spelling) for x, y in sums.items()})


def _permutations(graph: Graph) -> list[tuple[Step, Permutation]]:
    found = ((x, Permutation.of(x)) for x in graph.steps)
    return [(x, y) for x, y in found if y and x.outputs[0].size > y.key.size]


def _replace(graph: Graph, results: dict[Step, Array | None]) -> None:
    pairs = ((step.outputs[0], new) for step, new in results.items() if new)
    if changes := {old: new for old, new in pairs if old.aval == new.aval}:
        graph.replace(changes)


def _permuted(step: Step, permutation: Permutation, spelling: Spelling) -> Array | None:
    rows = Reader(permutation, spelling, step).whole(step.inputs[0])
    return rows() if rows else None


def _sums_after(array: Array, graph: Graph) -> list[Step]:
    found = [array]
    for x in itertools.islice(found, patterns.MOST_ARRAYS):
        steps = (y for y in graph.users[x] if kinds.is_elementwise(y) or patterns.rearranges(y))
        found += [y.outputs[0] for y in steps if y.outputs[0] not in found]
    users = (y for x in found for y in graph.users[x] if not equations.is_annotated(y.equation))
    return [x for x in users if x.name == "reduce_sum" or reading.labels_of(x)]


def _summed(step: Step, permutation: Permutation, spelling: Spelling) -> Array | None:
    """Returns a sum over each token's choices, or along each row, from the sorted rows."""
    reader, (out,) = Reader(permutation, spelling, step), step.outputs
    large = max(step.inputs, key=lambda x: x.size)
    frame = Frame.of(large, permutation.key.size)
    if not (frame and jnp.issubdtype(out.aval.dtype, jnp.floating)):
        return None
    if labels := reading.labels_of(step):
        own = labels.lhs if large is step.inputs[0] else labels.rhs
        places = {label: axis for axis, label in enumerate(own)}
        if not {*labels.lhs, *labels.rhs} <= places.keys():
            return None
        kept, rows = [places[x] for x in labels.out], reader.product(step, places, frame, F32)
    else:
        kept = [x for x in range(large.aval.ndim) if x not in step.params["axes"]]
        rows = reader.whole(large)
    if not (rows and (grouping := frame.grouping(kept, permutation))):
        return None
    columns = tuple(x - frame.lead + 1 for x in range(frame.lead, large.aval.ndim) if x not in kept)
    terms = spelling.apply(step, _along_rows, rows(), axes=columns)
    total = spelling.regroup(step, terms, permutation.key, grouping, sums=True)
    return spelling.apply(
        step, _as_written, total, kept=(*kept,), frame=frame, dtype=out.aval.dtype
    )


def _along_rows(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    return lax.reduce_sum(x, axes) if axes else x


def _as_written(x: jax.Array, kept: Axes, frame: Frame, dtype: jnp.dtype) -> jax.Array:
    axes = sorted(kept)
    x = x.astype(dtype).reshape([frame.shape[i] for i in axes])
    return x.transpose([*map(axes.index, kept)])
