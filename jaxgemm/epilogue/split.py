"""Divides a function into expressions of single elements, and the arrays that those read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgemm.epilogue import primitives
from jaxgemm.epilogue.dataflow import Array, Step
from jaxgemm.epilogue.expression import Element, Literal, Node, literal, register_dtype
from jaxgemm.epilogue.unfusable import Unfusable
from jaxgemm.epilogue.views import View, look_through, only_rearranges
from jaxgemm.epilogue.walk import postorder
from jaxgemm.problem import ELEMENT_TYPES

# Primitives that mix elements even when they keep the shape.
_MIXING = ("cum", "dot_general", "dynamic_", "gather", "pad", "reduce_window", "rev", "sort")


class Iota(NamedTuple):
    """The index along an axis of the accumulator."""

    axis: int
    dtype: np.dtype


def split(results: Sequence[Array], shape: tuple[int, ...]) -> list[Node]:
    """An expression for each result. Its elements have a `View` or an `Iota` as their origin."""
    for array in postorder(results, lambda array: array.sources):
        if array.from_product and array.step:
            _check(array.step)
    for result in results:
        if result.aval.shape != shape:
            raise Unfusable(f"a result has the shape {result.aval.shape}, and the product {shape}")

    roots = [View.aligned(result) for result in results]
    nodes: dict[View, Node] = {}
    shared: dict[Node, Node] = {}
    for view in postorder(roots, _sources):
        node = _expression(view, [nodes[source] for source in _sources(view)])
        nodes[view] = shared.setdefault(node, node)
    return [nodes[root] for root in roots]


def _check(step: Step) -> None:
    if only_rearranges(step) or primitives.has_translation(step):
        return
    shapes = {x.aval.shape for x in (*step.inputs, *step.outputs) if x.from_product}
    if len(shapes) > 1 or step.name.startswith(_MIXING):
        raise Unfusable(f"`{step.name}` is not elementwise")
    raise Unfusable(f"no device function for `{step.name}` of {step.inputs[0].aval.dtype}")


def _is_fused(step: Step) -> bool:
    """Whether the functor computes it. XLA is left what needs no product and has no translation."""
    if step.outputs[0].from_product:
        return True
    arrays = (*(x for x in step.inputs if _uniform_value(x) is None), *step.outputs)
    return all(x.aval.dtype.name in ELEMENT_TYPES for x in arrays) and (
        primitives.has_translation(step)
    )


def _uniform_value(array: Array) -> Any:
    """The value of all its elements, if it is a scalar constant or a broadcast of one."""
    while array.step and (only_rearranges(array.step) or _only_weakens(array.step)):
        array = array.step.inputs[0]
    if array.constant is None or isinstance(array.constant, jax.core.Tracer):
        return None
    is_number = array.aval.size == 1 and isinstance(array.aval.dtype, np.dtype)
    return np.asarray(array.constant, array.aval.dtype).reshape(()) if is_number else None


def _only_weakens(step: Step) -> bool:
    is_cast = step.name == "convert_element_type"
    return is_cast and step.inputs[0].aval.dtype == step.outputs[0].aval.dtype


def _sources(view: View) -> list[View]:
    step = view.array.step
    if step is None or _uniform_value(view.array) is not None:
        return []
    if only_rearranges(step):
        return [look_through(step, view)]
    return [View.of(x, view.axes) for x in step.inputs] if _is_fused(step) else []


def _expression(view: View, sources: list[Node]) -> Node:
    step = view.array.step
    if step is None or not sources:
        return _leaf(view)
    return sources[0] if only_rearranges(step) else primitives.to_expression(step, sources)


def _leaf(view: View) -> Literal | Element:
    array, dtype = view.array, view.array.aval.dtype
    if (value := _uniform_value(array)) is not None:
        return literal(value, dtype)
    if array.from_product and view != View.aligned(array):
        raise Unfusable("`transpose` is not elementwise")
    if array.step and array.step.name == "iota":
        axis = view.axes[array.step.params["dimension"]]
        if axis is None:
            return literal(0, dtype)
        return Element(Iota(axis, dtype), register_dtype(dtype))
    return Element(view, register_dtype(dtype))
