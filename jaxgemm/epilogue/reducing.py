"""Finds the reductions in an epilogue and the steps that quantize, and cuts it there.

What comes before them is elementwise, and runs in the kernel. What comes after is left to XLA.
"""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxgemm.dtypes import BOOL, F32, INT32, holds, is_float
from jaxgemm.epilogue import quantizing, views
from jaxgemm.epilogue.elementwise import Unfusable
from jaxgemm.epilogue.forms import QUANTIZE, AxisQuantization
from jaxgemm.epilogue.reduction import Axes, AxisReduction, State
from jaxgemm.epilogue.views import View, long_sizes, look_through, only_rearranges
from jaxgemm.jaxpr import dataflow
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.problem import Reducer

REDUCERS = {
    "reduce_sum": Reducer.SUM,
    "reduce_max": Reducer.MAX,
    "reduce_min": Reducer.MIN,
    "argmax": Reducer.ARGMAX,
    "argmin": Reducer.ARGMIN,
}
# The first word of each of these states is what the key's reducer would find.
_FINDING_TOO = {Reducer.MAX: (Reducer.LOGSUMEXP, Reducer.ARGMAX), Reducer.MIN: (Reducer.ARGMIN,)}


class Reduced(NamedTuple):
    """An array that has the product's elements, and what reduces it."""

    values: Array
    how: AxisReduction


class _Use(NamedTuple):
    """Where the result of a step that reduces comes from."""

    reduced: Reduced
    word: int
    shift: View | None = None  # If it is set, the result is the sum of exp(values - shift).


class Cut:
    """An epilogue's results, as elementwise ones and functions of reductions and quantized arrays.

    An array that the kernel cannot quantize, or any unless it `quantizes`, is one more elementwise
    result. Raises `Unfusable` if a reduction is of a kind that no kernel makes.
    """

    def __init__(self, results: Sequence[Array], product: Array, quantizes: bool = True) -> None:
        self._results, self._product = results, product
        self._uses: dict[Array, _Use] = {}
        self._quantizing: dict[Step, None] = {}
        self._after: set[Array] = set()  # These depend on the product at most through the cut.
        needed = dataflow.ancestors(results)
        # The steps before these are `line_up`'s, unless they depend on the product.
        read = {*dataflow.ancestors([x for x in needed if x.from_product])}
        for array in needed:
            if (step := array.step) and (array.from_product or read.isdisjoint(step.outputs)):
                self._classify(array, step)
        self._uses = {x: self._shared(use) for x, use in self._uses.items()}
        self.elementwise = [x for x in results if not self._is_left_to_xla(x)]
        self.reduced = [*dict.fromkeys(use.reduced for use in self._uses.values())]
        self._sources = quantizing.sources([*self._quantizing], {*needed}, product)
        ways = [(x, x.how) for x in self._sources]
        self.quantized = [(x, y) for x, y in ways if quantizes and isinstance(y, AxisQuantization)]
        self.unquantized = next((y for _, y in ways if isinstance(y, str)), None)
        for x, how in ways:
            if (x, how) not in self.quantized and x.array not in self.elementwise:
                self.elementwise.append(x.array)

    @property
    def is_made(self) -> bool:
        """Whether anything follows the elementwise steps."""
        return bool(self._uses or self._sources)

    @property
    def forms(self) -> list[Array]:
        """The values and the scales of all forms, whoever makes them."""
        return [x for source in self._sources for x in source.outputs]

    @property
    def primitives(self) -> set[str]:
        return {x.step.name for x in self._uses if x.step}

    def all_forms(
        self, stored: Sequence[jax.Array], copies: Sequence[jax.Array]
    ) -> list[jax.Array]:
        """Returns the `forms`, from the `elementwise` results and the copies of the `quantized`."""
        known = {x: _as_type(y, x) for x, y in zip(self.elementwise, stored, strict=True)}
        outputs = (x for source, _ in self.quantized for x in source.outputs)
        for x, y in zip(outputs, copies, strict=True):
            sharding = x.aval.sharding if x.aval.sharding.mesh.explicit_axes else None
            known[x] = jnp.reshape(y, x.aval.shape, out_sharding=sharding)
        return dataflow.evaluate(self.forms, known)

    def finish(
        self,
        stored: Sequence[jax.Array],
        states: Sequence[State],
        known: Mapping[Array, jax.Array],
    ) -> list[jax.Array]:
        """Returns the epilogue's results, from the `elementwise` ones and the `reduced` states.

        `known` has the operands and the `forms`.
        """
        values = dict(known) | {
            x: _as_type(y, x) for x, y in zip(self.elementwise, stored, strict=True)
        }
        for array, (reduced, word, shift) in self._uses.items():
            state = states[self.reduced.index(reduced)]
            value = state[word]
            if shift is not None:
                (given,) = dataflow.evaluate([shift.array], values)
                aligned = views.align(given.astype(F32), shift.long_axes, value.ndim)
                value = reduced.how.sum_of_exp(state, aligned)
            values[array] = _as_type(value, array)
        return dataflow.evaluate(self._results, values)

    def _is_left_to_xla(self, result: Array) -> bool:
        if result.from_product or result in self._after or not (self._uses or self._quantizing):
            return result in self._after
        return is_constant(result) or long_sizes(result) != long_sizes(self._product)

    def _classify(self, array: Array, step: Step) -> None:
        follows = any(x in self._after for x in step.inputs)
        if follows and all(x in self._after or not x.from_product for x in step.inputs):
            self._after.add(array)
        elif array.from_product and step.name in REDUCERS and not only_rearranges(step):
            self._uses[array] = self._use(step)
            self._after.add(array)
        elif step.name == QUANTIZE and quantizing.has_a_source(step, self._product):
            self._quantizing[step] = None
            self._after.add(array)

    def _use(self, step: Step) -> _Use:
        reducer, values = REDUCERS[step.name], _unmerged(*step.inputs)
        axes = _product_axes(step, self._product)
        if axes is None or long_sizes(values) != long_sizes(self._product):
            raise Unfusable(f"`{step.name}` reduces an array of another shape than the product")
        shift = None
        if reducer == Reducer.SUM and (exponent := self._exponent(values, axes)):
            reducer, (values, shift) = Reducer.LOGSUMEXP, exponent
        dtype = values.aval.dtype
        wide = F32 if is_float(dtype) else INT32
        if dtype != BOOL and not holds(wide, dtype):
            raise Unfusable(f"no device function for `{step.name}` of {dtype}")
        how = AxisReduction(reducer, wide, axes, self._product.aval.shape)
        if how.has_index and math.prod(how.shape[x] for x in axes) > jnp.iinfo(INT32).max:
            raise Unfusable(f"the index of `{step.name}` may not fit 32 bits")
        return _Use(Reduced(values, how), len(how.dtypes) - 1, shift)

    def _exponent(self, terms: Array, axes: Axes) -> tuple[Array, View] | None:
        """Matches exp(values - shift), where the shift comes of a reduction, such as their maximum.

        Returns the values and the shift, which must be the same along the summed axes.
        """
        if terms.step and terms.step.name == "convert_element_type" and terms.aval.dtype == F32:
            (terms,) = terms.step.inputs
        if not (terms.step and terms.step.name == "exp"):
            return None
        difference = terms.step.inputs[0]
        if not (difference.step and difference.step.name == "sub"):
            return None
        values, shift = difference.step.inputs
        if shift not in self._after or values in self._after:
            return None
        whole = View.reshaped(difference, View.aligned(self._product).long_axes)
        view = View.of(shift, whole.axes)
        while (step := view.array.step) and step.name == "broadcast_in_dim":
            view = look_through(step, view)
        is_uniform = {*axes}.isdisjoint(view.long_axes)
        return (values, view) if is_uniform and long_sizes(values) == long_sizes(terms) else None

    def _shared(self, use: _Use) -> _Use:
        """Takes a maximum or a minimum from a state that has it anyway."""
        values, how = use.reduced
        for other, _, _ in self._uses.values():
            is_alike = other.values is values and other.how.axes == how.axes
            if is_alike and other.how.reducer in _FINDING_TOO.get(how.reducer, ()):
                return _Use(other, 0)
        return use


def is_constant(array: Array) -> bool:
    return all(x.step or x.constant is not None for x in dataflow.ancestors([array]))


def _unmerged(array: Array) -> Array:
    """Looks through a reshape that changes the long axes, as `argmax` over all of them has."""
    step = array.step
    is_reshape = step and step.name == "reshape" and step.params["dimensions"] is None
    return step.inputs[0] if step and is_reshape and not only_rearranges(step) else array


def _product_axes(step: Step, product: Array) -> Axes | None:
    """Returns the product's axes that a step reduces, if its operand at most merges those."""
    own, given = (
        [1, *itertools.accumulate(x.aval.shape, operator.mul)] for x in (product, *step.inputs)
    )
    if own[-1] != given[-1] or not {*given} <= {*own}:
        return None
    spans = [(given[axis], given[axis + 1]) for axis in step.params["axes"]]
    long_axes = View.aligned(product).long_axes
    return tuple(x for x in long_axes if any(low <= own[x] < high for low, high in spans))


def _as_type(value: jax.Array, array: Array) -> jax.Array:
    return views.as_type(value.astype(array.aval.dtype), array.aval)
