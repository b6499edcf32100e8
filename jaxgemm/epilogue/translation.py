"""Decides whether an epilogue runs inside the kernel, and translates it if it does."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from jaxgemm.dtypes import ELEMENT_TYPES
from jaxgemm.epilogue import primitives, source, views
from jaxgemm.epilogue.elementwise import Unfusable, leaf_of
from jaxgemm.epilogue.expression import Element, Node
from jaxgemm.epilogue.forms import AxisQuantization
from jaxgemm.epilogue.function import Epilogue
from jaxgemm.epilogue.pointwise import Pointwise
from jaxgemm.epilogue.reduction import AxisReduction
from jaxgemm.epilogue.views import View
from jaxgemm.jaxpr import dataflow
from jaxgemm.problem import Functor, Fusion, Input, Sink

# A kernel has at most 256 arguments, of 4 KiB in all. An input takes up to 9 arguments, and a
# result 10, one of which is a tensor map of 128 bytes. The rest of the kernel takes about 65.
MOST_INPUTS = 12
MOST_RESULTS = 8
# A kernel holds up to 192 copies of the function, so a longer one takes minutes to compile.
MOST_INSTRUCTIONS = 300


@dataclass(frozen=True)
class Fused:
    """An epilogue as a functor, with the plain JAX that makes the functor's inputs."""

    functor: Functor
    line_up: Callable[..., list[jax.Array]]  # It takes the operands that follow the products.
    inputs: tuple[ShapedArray, ...]  # Each has the product's rank, and its extents or 1.
    dtypes: tuple[np.dtype, ...]  # Each of the functor's results has one.
    products: int
    by_group: tuple[int, ...] = ()  # These inputs' ragged axis has an entry for each group.
    operands_of: tuple[frozenset[int], ...] = ()  # Each input is computed from these operands.
    reductions: tuple[AxisReduction, ...] = ()  # These take the functor's last results.
    finish: Callable[..., list[jax.Array]] | None = None  # If it is cut, `Pointwise.finish`.
    quantizations: tuple[AxisQuantization, ...] = ()  # These take the results after the stored.
    unquantized: str | None = None  # It says why some array is stored, and quantized afterwards.
    stand_ins: tuple[int, ...] = ()  # These of the epilogue's results only carry a derivative.

    @property
    def stored(self) -> int:
        """The number of elementwise results."""
        return len(self.dtypes) - len(self.quantizations) - len(self.reductions)

    def reading(self, inputs: tuple[Input, ...], sinks: Sequence[Sink]) -> Fusion:
        """Returns a problem's fusion, given the inputs' strides and the other results' sinks."""
        return Fusion(self.functor, inputs, (*self.dtypes[: self.stored], *sinks), self.products)


@dataclass(frozen=True)
class Unfused:
    """Why XLA applies an epilogue after the kernel."""

    reason: str
    is_best: bool = False  # Whether fusing would only be slower.


def attempt(
    epilogue: Epilogue,
    accumulator: np.dtype,
    batch_invariant: bool = False,
    unquantized: str | None = None,
) -> Fused | Unfused:
    """Fuses an epilogue, if it can, into a kernel that has the products in this dtype.

    `unquantized` is any reason why that kernel must store the arrays that the epilogue quantizes.
    """
    if accumulator.name not in ELEMENT_TYPES:
        return Unfused(f"a kernel that sums in {accumulator} applies none")
    if epilogue.broadcasts_the_product:
        reason = "its operands broadcast the product, which is computed only once"
        return Unfused(reason, is_best=True)
    try:
        jaxpr = epilogue.for_accumulator(accumulator).jaxpr
        fused = translate(jaxpr, epilogue.products, unquantized)
    except Unfusable as error:
        return Unfused(str(error))
    if batch_invariant and any(x.depends_on_order for x in fused.reductions):
        return Unfused("the order of a kernel's sum depends on its tile, and so on M", is_best=True)
    second_copies = sum(len(x.copies) - 1 for x in fused.quantizations)
    for count, most, what in (
        (len(fused.inputs), MOST_INPUTS, "arrays to read"),
        (len(fused.dtypes) + second_copies, MOST_RESULTS, "results"),
        (fused.functor.instructions, MOST_INSTRUCTIONS, "instructions an element"),
    ):
        if count > most:
            return Unfused(f"it has {count} {what}, and a kernel takes at most {most}")
    return fused


def translate(jaxpr: ClosedJaxpr, products: int, unquantized: str | None = None) -> Fused:
    """Translates a jaxpr whose first inputs are products, of float32 or int32.

    The functor's expression knows its inputs only by number, so it is the same for every shape,
    sharding and closure, and `source` writes it once. Raises `Unfusable`.
    """
    function = Pointwise(jaxpr, products, quantizes=unquantized is None)
    numbers = {leaf_of(x): i for i, x in enumerate(function.products)}
    numbered: dict[Hashable, View] = {}

    def leaf(view: View) -> Node:
        if not isinstance(node := leaf_of(view), Element):
            return node
        number = numbers.setdefault(node, len(numbers))
        numbered.setdefault(number, view)
        return Element(number, node.stored)

    sums = tuple(Element(i, x.array.aval.dtype) for i, x in enumerate(function.products))
    roots, dtypes, stored = function.walk.expressions(leaf), function.dtypes, function.stored
    roots[stored:] = map(primitives.convert, roots[stored:], dtypes[stored:])
    functor, read = source.functor_for(roots, sums, dtypes)
    inputs = [numbered[x.origin] for x in read]
    ancestors = ({*dataflow.ancestors([x.array])} for x in inputs)
    return Fused(
        replace(functor, primitives=function.primitives),
        functools.partial(function.computed, inputs),
        tuple(
            ShapedArray(views.extents(x.varying_axes, function.shape), x.array.aval.dtype)
            for x in inputs
        ),
        dtypes,
        products,
        operands_of=tuple(
            frozenset(i for i, x in enumerate(function.operands) if x in arrays)
            for arrays in ancestors
        ),
        reductions=function.reductions,
        finish=function.finish if function.is_cut else None,
        stand_ins=function.stand_ins,
        quantizations=function.quantizations,
        unquantized=unquantized or function.unquantized,
    )


def for_each_group(fused: Fused, operand: int, ragged_axis: int) -> Fused:
    """Returns the same functor, with a `line_up` that takes every group's entry of this operand.

    The epilogue was traced with one group's entry.
    """
    inputs = range(len(fused.inputs))
    by_group = tuple(i for i in inputs if operand in fused.operands_of[i])

    def line_up(*values: jax.Array) -> list[jax.Array]:
        def of_one(entry: jax.Array) -> list[jax.Array]:
            return fused.line_up(*values[:operand], entry[None], *values[operand + 1 :])

        out_axes = [ragged_axis if i in by_group else None for i in inputs]
        arrays = enumerate(jax.vmap(of_one, out_axes=out_axes)(values[operand]))
        return [jnp.squeeze(x, ragged_axis + 1) if i in by_group else x for i, x in arrays]

    return replace(fused, line_up=line_up, by_group=by_group)
