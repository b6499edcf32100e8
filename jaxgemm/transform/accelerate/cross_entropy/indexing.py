"""Proves that a gather or a scatter touches one element for each token, in the tokens' order."""

import math
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate import storage
from jaxgemm.transform.accelerate.cross_entropy import constants
from jaxgemm.transform.accelerate.cross_entropy.lazy import Unrecognised

_Mode = lax.GatherScatterMode


class Index(NamedTuple):
    labels: Array
    clamps: bool  # Otherwise a label that is out of range touches nothing.


def of_gather(step: Step, axis: int) -> Index:
    """Returns the index along the vocabulary's axis. XLA clamps one that was promised in range."""
    numbers = step.params["dimension_numbers"]
    labels = _labels(step, axis, numbers.start_index_map, numbers.start_indices_batching_dims)
    if math.prod(step.params["slice_sizes"]) != 1:
        raise Unrecognised
    return Index(labels, step.params["mode"] != _Mode.FILL_OR_DROP)


def of_scatter(step: Step, axis: int) -> Index:
    numbers = step.params["dimension_numbers"]
    indexed, paired = numbers.scatter_dims_to_operand_dims, numbers.scatter_indices_batching_dims
    labels = _labels(step, axis, indexed, paired)
    if step.inputs[2].aval.size != labels.aval.size or equations.applies_a_function(step.equation):
        raise Unrecognised
    return Index(labels, step.params["mode"] == _Mode.CLIP)


def _labels(step: Step, axis: int, indexed: tuple[int, ...], paired: tuple[int, ...]) -> Array:
    """`indexed` are the operand's axes that have an index, and `paired` the indices' batch axes."""
    operand, indices = step.inputs[:2]
    shape, positions = operand.aval.shape, indices.aval.shape[:-1]
    is_known_mode = step.params["mode"] in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS)
    has_one_each = math.prod(positions) * shape[axis] == operand.aval.size
    if not (is_known_mode and has_one_each and axis in indexed):
        raise Unrecognised
    components = dict(zip(indexed, _components(indices), strict=True))
    labels = components.pop(axis)
    found: dict[int, Any] = {x: constants.value_of(y) for x, y in components.items()}
    batches = step.params["dimension_numbers"].operand_batching_dims
    found |= {x: np.indices(positions)[y] for x, y in zip(batches, paired, strict=True)}
    rows = [x for x in range(len(shape)) if x != axis]
    for x, expected in zip(rows, np.indices([shape[x] for x in rows]), strict=True):
        coordinates = found.get(x, np.zeros(positions, int))
        if coordinates is None or not np.array_equal(np.ravel(coordinates), expected.ravel()):
            raise Unrecognised
    return labels


def _components(indices: Array) -> list[Array]:
    """Returns an array for each of the operand's axes that has an index."""
    if (count := indices.aval.shape[-1]) == 1:
        return [indices]
    joined = storage.before_aliases(indices)
    if (step := joined.step) is None or step.name not in ("concatenate", "stack"):
        raise Unrecognised
    axis = step.params["dimension" if step.name == "concatenate" else "axis"]
    if not (axis == joined.aval.ndim - 1 and len(step.inputs) == count == joined.aval.shape[-1]):
        raise Unrecognised
    return step.inputs
