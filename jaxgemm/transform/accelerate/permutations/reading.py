"""Reads cheap steps on arrays of tokens by choices by width as steps on the sorted rows.

A permutation of rows commutes with elementwise steps. It cancels its inverse, and of a broadcast it
makes a gather from the small array. So nothing of the full size need ever be permuted.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxgemm.dtypes import F32
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr import dataflow
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.primitive.spec import Contraction
from jaxgemm.transform.accelerate import kinds, storage
from jaxgemm.transform.accelerate.algebra import patterns
from jaxgemm.transform.accelerate.permutations.primitive import regroup_p
from jaxgemm.transform.accelerate.permutations.regrouping import Grouping, Key
from jaxgemm.transform.accelerate.permutations.spelling import Spelling

Axes = Sequence[int]  # It has the frame's axis for each of an array's. Those of size 1 have any.
Rows = Callable[[], Array]  # It adds the steps that make the sorted rows.


class Permutation(NamedTuple):
    key: Array
    is_inverse: bool

    @staticmethod
    def of(step: Step | None) -> "Permutation | None":
        """Returns what a step applies to its operand's rows, if it only reorders them."""
        if not (step and step.equation.primitive is regroup_p):
            return None
        grouping, key = step.params["grouping"], step.inputs[1]
        is_inverse = (grouping.key is Key.INVERSE) != step.params["sums"]
        is_one_each = grouping.key is not Key.ROWS and grouping.rows == key.size
        return Permutation(key, is_inverse) if is_one_each else None

    @property
    def inverse(self) -> "Permutation":
        return Permutation(self.key, not self.is_inverse)


class Frame(NamedTuple):
    """A shape whose first `lead` axes together are the rows."""

    shape: tuple[int, ...]
    lead: int

    @staticmethod
    def of(array: Array, rows: int) -> "Frame | None":
        shape = array.aval.shape
        leads = (i for i in range(len(shape) + 1) if math.prod(shape[:i]) == rows)
        return next((Frame(shape, i) for i in leads), None)

    def grouping(self, axes: Axes, permutation: Permutation) -> Grouping | None:
        """Returns how the sorted rows repeat those of an array with some of the leading axes."""
        own = sorted(x for x in axes if x < self.lead and self.shape[x] > 1)
        rows = math.prod(self.shape[x] for x in own)
        if not own or rows != math.prod(self.shape[own[0] : own[-1] + 1]):
            return None
        key = Key.INVERSE if permutation.is_inverse else Key.ORDER
        return Grouping(key, rows, math.prod(self.shape[own[-1] + 1 : self.lead]))


class Reader:
    """Each method returns None if the rows would need an array of the full size permuted."""

    def __init__(self, permutation: Permutation, spelling: Spelling, at: Step) -> None:
        self.permutation, self.spelling, self.at = permutation, spelling, at
        self._visits = 0

    def whole(self, array: Array) -> Rows | None:
        frame = Frame.of(array, self.permutation.key.size)
        return frame and self.read(array, range(array.aval.ndim), frame)

    def read(self, array: Array, axes: Axes, frame: Frame) -> Rows | None:
        """Returns the rows of an array that is broadcast to a frame."""
        self._visits += 1
        if array.size < math.prod(frame.shape):
            return self._small(array, axes, frame)
        step = array.step
        if not step or equations.is_annotated(step.equation) or self._visits > patterns.MOST_ARRAYS:
            return None
        if step.name == "broadcast_in_dim":
            spread = [axes[i] for i in step.params["broadcast_dimensions"]]
            return self.read(step.inputs[0], spread, frame)
        if step.name == "transpose":
            order = [*step.params["permutation"]]
            return self.read(step.inputs[0], [axes[order.index(i)] for i in sorted(order)], frame)
        if kinds.keeps_values(step) or Permutation.of(step) == self.permutation.inverse:
            return self._reshaped(step, axes, frame)
        if kinds.is_elementwise(step):
            operands = [self.read(x, axes[: x.aval.ndim], frame) for x in step.inputs]
            return self._applied(_elementwise, operands, step=step)
        if kinds.is_outer_product(step) and (labels := labels_of(step)):
            places = dict(zip(labels.out, axes, strict=True))
            return self.product(step, places, frame, array.aval.dtype)
        return None

    def product(self, dot: Step, places: dict[int, int], frame: Frame, dtype: Any) -> Rows | None:
        """Returns the terms of a dot's sums. `places` has the frame's axis for each label."""
        labels = labels_of(dot)
        assert labels
        pairs = zip(dot.inputs, (labels.lhs, labels.rhs), strict=True)
        operands = [self.read(x, [places.get(i, 0) for i in own], frame) for x, own in pairs]
        return self._applied(_multiplied, operands, dtype=dtype)

    def _applied(self, function: Any, operands: Sequence[Rows | None], **how: Any) -> Rows | None:
        if len(known := [x for x in operands if x]) < len(operands):
            return None
        return lambda: self.spelling.apply(self.at, function, *(x() for x in known), **how)

    def _reshaped(self, step: Step, axes: Axes, frame: Frame) -> Rows | None:
        (source, *_), (out,) = step.inputs, step.outputs
        long = [x for x, size in zip(axes, out.aval.shape, strict=True) if size > 1]
        if long != sorted(long):
            return None
        rows = (lambda: source) if Permutation.of(step) else self.whole(source)
        return self._applied(lax.reshape, [rows], new_sizes=self._sorted_shape(frame))

    def _small(self, array: Array, axes: Axes, frame: Frame) -> Rows | None:
        sizes = {x: size for x, size in zip(axes, array.aval.shape, strict=True) if size > 1}
        columns = sorted(x for x in sizes if x >= frame.lead)
        grouping = frame.grouping([*sizes], self.permutation)
        if len(columns) < len(sizes) and not grouping:
            return None
        shape = (*([grouping.rows] if grouping else []), *(sizes[x] for x in columns))
        spread = (*([0] if grouping else []), *(x - frame.lead + 1 for x in columns))
        order = tuple([*sizes].index(x) for x in sorted(sizes))

        def rows() -> Array:
            how = {"sizes": (*sizes.values(),), "order": order, "shape": shape}
            x = self.spelling.apply(self.at, _arranged, storage.before_aliases(array), **how)
            if grouping:
                x = self.spelling.regroup(self.at, x, self.permutation.key, grouping, sums=False)
            full = self._sorted_shape(frame)
            return self.spelling.apply(self.at, _broadcast, x, shape=full, axes=spread)

        return rows

    def _sorted_shape(self, frame: Frame) -> tuple[int, ...]:
        return self.permutation.key.size, *frame.shape[frame.lead :]


def labels_of(step: Step) -> Contraction | None:
    """Returns the labels of a dense dot's axes, if float32 holds its operands and its result."""
    dot = patterns.dot_of(step) if step.name == "dot_general" else None
    return dot.contraction if dot else None


def _elementwise(*operands: jax.Array, step: Step) -> jax.Array:
    return dataflow.bind_elementwise(step, operands)


def _multiplied(x: jax.Array, y: jax.Array, dtype: Any) -> jax.Array:
    wide = dtype if x.dtype == y.dtype == dtype else F32
    return (x.astype(wide) * y.astype(wide)).astype(dtype)


def _arranged(x: jax.Array, sizes: Axes, order: Axes, shape: Axes) -> jax.Array:
    return (x if [*order] == sorted(order) else x.reshape(sizes).transpose(order)).reshape(shape)


def _broadcast(x: jax.Array, shape: Axes, axes: Axes) -> jax.Array:
    return x if x.shape == shape else lax.broadcast_in_dim(x, shape, axes)
