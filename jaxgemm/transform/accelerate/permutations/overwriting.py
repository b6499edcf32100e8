"""Drops the masks by which JAX's derivative of `.at[order].set` allows for repeated indices.

JAX numbers the rows from 1, scatters the numbers and gathers them back. It keeps the rows whose
numbers come back, and adds them to the rows of the initial array that no number reached.
"""

import numpy as np

from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.permutations.reading import Permutation


def settled(step: Step) -> Array | None:
    """Returns the operand that such a selection or sum always gives."""
    if step.name == "add" and Permutation.of(step.inputs[1].step):
        initial = step.inputs[0]
        return (
            step.inputs[1]
            if _is_all(0, (initial.step and settled(initial.step)) or initial)
            else None
        )
    if step.name != "select_n" or not (test := step.inputs[0].step) or test.name != "eq":
        return None
    x, y = test.inputs
    if _is_all(0, y) and Permutation.of(x.step) and _counts_from_one(x.sources[0]):
        return step.inputs[1]
    if (back := Permutation.of(y.step)) and Permutation.of(y.sources[0].step) == back.inverse:
        return step.inputs[2] if y.sources[0].sources[0] is x and _counts_from_one(x) else None
    return None


def _counts_from_one(array: Array) -> bool:
    if not (array.step and array.step.name == "add" and array.aval.dtype.kind == "u"):
        return False
    places = kinds.before_moves(array.sources[0])
    is_an_iota = places.step is not None and places.step.name == "iota"
    fits = places.size <= np.iinfo(array.aval.dtype).max
    return is_an_iota and fits and _is_all(1, array.sources[1])


def _is_all(value: int, array: Array) -> bool:
    while array.step and (kinds.only_moves(array.step) or array.step.name == "pvary"):
        array = array.sources[0]
    return array.constant is not None and not array.aval.shape and bool(array.constant == value)
