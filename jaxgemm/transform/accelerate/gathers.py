"""Foresees the gathers that lowering will fold into ragged products and the quantizing pass.

Such a gather stores nothing, but needs its source in memory. lowering/hlo/gathering.py has the last
word, so a wrong guess here costs time, and never changes a result.
"""

from collections.abc import Iterator

from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.graph import Graph

_MOST_STEPS = 64


def row_factors(step: Step) -> list[Array]:
    """Returns the operands that a step multiplies and cuts into ragged groups of rows."""
    if step.name != "ragged_dot_general":
        return []
    return [x for x in step.inputs[:2] if x.aval.ndim == 2]


def way_back(rows: Array) -> list[Array]:
    """Returns the arrays from these rows back to their source, or none if they are not gathered."""
    arrays, found = [rows, *_before(rows)], list[Array]()
    for count, x in enumerate(arrays[:-1], start=2):
        assert x.step
        if x.step.name == "gather" or (found and x.step.name == "broadcast_in_dim"):
            found = (
                arrays[:count] if arrays[count - 1].size <= (found or [rows])[-1].size else found
            )
    return found


def readers(graph: Graph) -> dict[Step, list[list[Array]]]:
    """Returns each step that gathers, with the way back from each operand that it gathers."""
    steps = () if graph.is_spread or graph.is_eager else graph.steps
    ways = {x: [*filter(None, map(way_back, _read_by_rows(x)))] for x in steps}
    return {step: own for step, own in ways.items() if own}


def _read_by_rows(step: Step) -> list[Array]:
    is_a_pass = kinds.quantizes(step) and step.inputs[0].aval.ndim == 2
    return step.inputs[:1] if is_a_pass else row_factors(step)


def _before(rows: Array) -> Iterator[Array]:
    """Yields the arrays behind some rows, as far as steps keep each row whole."""
    for _ in range(_MOST_STEPS):
        source = rows.step and _moved_by(rows.step)
        if not source or source.aval.shape[-1:] != rows.aval.shape[-1:]:
            return
        yield (rows := source)


def _moved_by(step: Step) -> Array | None:
    """Returns the operand whose rows a step picks, repeats, casts or masks."""
    if step.name == "select_n":
        mask, *cases = step.inputs
        varying = [x for x in cases if not kinds.is_constant(x)]
        is_by_row = kinds.before_moves(mask).size < step.outputs[0].size
        return varying[0] if is_by_row and len(varying) == 1 else None
    is_a_move = step.name in ("broadcast_in_dim", "convert_element_type", "gather", "pvary")
    return step.inputs[0] if is_a_move or kinds.keeps_values(step) else None
