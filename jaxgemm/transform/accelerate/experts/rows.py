"""Reads an array as the rows of another, each of which is scaled, masked or cast as a whole."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm.dtypes import BF16, F32, holds
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate import dots, kinds
from jaxgemm.transform.accelerate.terms import Term

Values = Mapping[Array, jax.Array]

_BY_ROWS = lax.GatherDimensionNumbers((1,), (0,), (0,))
_CLAMPING = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS


class Weight(NamedTuple):
    """A factor for each row. With `keeps`, it is a mask, and only rows where it has that remain."""

    term: Term
    keeps: bool | None = None


class Weighted(NamedTuple):
    """An array that is `rows` after these weights, in order, with its last axis as the columns."""

    array: Array
    rows: Array
    weights: tuple[Weight, ...]
    shape: tuple[int, int]
    dtypes: frozenset[np.dtype]  # The steps between round to these.

    @property
    def masks(self) -> list[Weight]:
        return [x for x in self.weights if x.keeps is not None]

    @property
    def is_scaled(self) -> bool:
        return len(self.masks) < len(self.weights)

    @property
    def inputs(self) -> list[Array]:
        """The arrays whose values `applied` needs."""
        return [x.term.array for x in self.weights if not x.term.is_iota]

    def applied(self, column: jax.Array, values: Values) -> jax.Array:
        """Returns a column of float32 after the same weights."""
        for term, keeps in self.weights:
            x = term.aligned(values, self.shape)
            column = column * x.astype(F32) if keeps is None else jnp.where(x == keeps, column, 0)
        return column

    def gathered(self, dtype: np.dtype, values: Values) -> jax.Array:
        """Returns the masked rows as one gather from an array of this dtype. See `is_a_gather`."""
        assert self.rows.step
        source, indices = (values[x] for x in self.rows.sources)
        source, count = source.astype(dtype), len(source)
        if not self.masks:
            return equations.bind(self.rows.step.equation, [source, indices])[0]
        if self.rows.step.params["mode"] in _CLAMPING:
            indices = indices.clip(0, count - 1)
        for term, keeps in self.masks:
            indices = jnp.where(term.aligned(values, self.shape) == keeps, indices, count)
        return lax.gather(source, indices, _BY_ROWS, (1, self.shape[1]), mode="fill", fill_value=0)

    def is_a_gather(self) -> bool:
        """Says whether the rows are gathered from a matrix, and lose nothing by the casts."""
        step = self.rows.step
        if not (step and step.name == "gather") or equations.is_annotated(step.equation):
            return False
        (source, indices), params = step.inputs, step.params
        is_by_rows = params["dimension_numbers"] == _BY_ROWS and self.rows.aval.shape == self.shape
        is_whole = source.aval.shape[1:] == self.shape[1:] and indices.aval.dtype == np.int32
        has_one_fill = not self.masks or params["mode"] in _CLAMPING or params["fill_value"] == 0
        is_exact = all(holds(x, _narrowest(source)) for x in self.dtypes)
        return is_by_rows and is_whole and has_one_fill and is_exact


def read(array: Array) -> Weighted:
    """Follows an array back through the steps that treat all of a row's elements alike."""
    columns = array.aval.shape[-1]
    shape, dtypes = (array.size // columns, columns), {array.aval.dtype}
    weights: list[Weight] = []
    rows = array
    while rows.step and (found := _before(rows.step, shape)):
        rows, weights = found[0], [*found[1], *weights]
        dtypes.add(rows.aval.dtype)
    return Weighted(array, rows, tuple(weights), shape, frozenset(dtypes))


def _before(step: Step, shape: tuple[int, int]) -> tuple[Array, list[Weight]] | None:
    """Returns the operand whose rows a step passes on, and any weight that it applies."""
    if equations.is_annotated(step.equation) or step.outputs[0].aval.dtype not in (BF16, F32):
        return None
    if step.name == "convert_element_type" or kinds.keeps_values(step):
        return (step.inputs[0], []) if step.inputs[0].aval.dtype in (BF16, F32) else None
    if step.name not in ("mul", "select_n"):
        return None
    terms = Term.whole(step.outputs[0]).inputs()
    varying = [i for i, x in enumerate(terms) if x.extents(shape)[1] > 1]
    if len(varying) != 1 or step.inputs[varying[0]].aval != step.outputs[0].aval:
        return None
    (place,) = varying
    if step.name == "mul":
        return step.inputs[place], [Weight(terms[1 - place])]
    is_a_mask = len(terms) == 3 and place > 0 and terms[0].array.aval.dtype == np.bool_
    if is_a_mask and _is_zero(step.inputs[3 - place]):
        return step.inputs[place], [Weight(terms[0], keeps=place == 2)]
    return None


def _is_zero(array: Array) -> bool:
    if not kinds.is_constant(array):
        return False
    while array.step:
        array = array.step.inputs[0]
    return not np.any(array.constant)


def _narrowest(array: Array) -> np.dtype:
    """Returns the dtype that an array had before it was widened."""
    while (before := dots.before_widening(kinds.before_moves(array))) is not array:
        array = before
    return array.aval.dtype
