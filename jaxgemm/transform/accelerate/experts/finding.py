"""Finds ragged dots, and the sums along the rows of their results that a router's gradient has."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxgemm.dtypes import BF16, F32
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.primitive.spec import GROUP, RAGGED
from jaxgemm.transform.accelerate import dots
from jaxgemm.transform.accelerate.algebra.patterns import dot_of
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.experts import rows
from jaxgemm.transform.accelerate.experts.rows import Weighted
from jaxgemm.transform.accelerate.graph import Graph


class RowSum(NamedTuple):
    """A step that sums the product of two arrays along their rows."""

    step: Step
    times: Step  # This step multiplies them.
    dot: Dot
    product: Weighted  # Its rows are that dot's result.
    other: Weighted


def ragged_dot_of(step: Step | None) -> Dot | None:
    """Returns a step as a ragged dot, if its matrices are stored by rows and are not float16."""
    if not (step and step.name == "ragged_dot_general" and (dot := dot_of(step))):
        return None
    is_by_rows = all(x[0] in (GROUP, RAGGED) for x in dot.contraction.arrays)
    has_range = all(x.aval.dtype in (BF16, F32) for x in (dot.lhs, dot.rhs, dot.out))
    return dot if is_by_rows and has_range else None


def row_sums(graph: Graph) -> Iterator[RowSum]:
    for step in graph.steps:
        if step.name != "reduce_sum" or equations.is_annotated(step.equation):
            continue
        (summed,) = step.inputs
        if summed.aval.ndim - 1 not in step.params["axes"] or not summed.size:
            continue
        found = rows.read(summed)
        times = found.rows.step
        if found.weights or not (times and times.name == "mul"):
            continue
        if all(x.aval.shape == summed.aval.shape for x in times.inputs):
            pair = [*map(rows.read, times.inputs)]
            for product, other in (pair, pair[::-1]):
                if dot := ragged_dot_of(product.rows.step):
                    yield RowSum(step, times, dot, product, other)


def is_the_transpose(one: Dot, other: Dot) -> bool:
    """Says whether two ragged dots multiply by the same matrices, along different axes."""

    def facts(dot: Dot) -> tuple[Array, int]:
        dot = dots.fold_operands(dot)
        return dot.rhs, dot.contraction.rhs.index(dot.contraction.out[1])

    if GROUP in (*one.contraction.out, *other.contraction.out) or one.sizes is not other.sizes:
        return False
    (stack, axis), (other_stack, other_axis) = facts(one), facts(other)
    return stack is other_stack and axis != other_axis
