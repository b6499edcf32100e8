"""Moves a gather into a checkpoint whose ragged products read its rows.

A checkpoint takes its operands through a barrier, so XLA would gather the rows and keep them for
the backward pass. It keeps their source and their indices instead, which are no larger.
"""

import functools

from jaxgemm.jaxpr import dataflow
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate import gathers, kinds
from jaxgemm.transform.accelerate.algebra import calls, patterns
from jaxgemm.transform.accelerate.algebra.calls import Checkpoint
from jaxgemm.transform.accelerate.graph import Graph, nbytes


def move_into_checkpoints(graph: Graph) -> None:
    changes: dict[Array, Array] = {}
    for step in [x for x in graph.steps if x.name == "remat2" and calls.can_open(x)]:
        if any(map(gathers.way_back, step.inputs)):
            changes |= _moved_into(Checkpoint(step, graph))
    if changes:
        graph.replace(changes)


def _moved_into(call: Checkpoint) -> dict[Array, Array]:
    if not patterns.has_fixed_shapes(call.body):
        return {}
    changes: dict[Array, Array] = {}
    for argument, rows in [*call.operands.items()]:
        way, product = gathers.way_back(rows), _product_of(argument, call.body)
        if way and product and nbytes(way[-1]) <= nbytes(rows):
            needed = _needed_by(way)
            arguments = [Array(x.aval) for x in needed]
            call.operands.update(zip(arguments, needed, strict=True))
            gather = functools.partial(_gather, rows, needed)
            (changes[argument],) = call.body.trace(gather, arguments, product)
    if not changes:
        return {}
    call.body.replace(changes)
    return call.given({})


def _product_of(rows: Array, body: Graph) -> Step | None:
    """Returns a ragged dot that reads these rows, as they are or after a cast."""
    forms = patterns.forms(rows, body)
    casts = (y for x in forms for y in body.users[x] if y.name == "convert_element_type")
    forms += [x.outputs[0] for x in casts]
    return next((y for x in forms for y in body.users[x] if x in gathers.row_factors(y)), None)


def _needed_by(way: list[Array]) -> list[Array]:
    """Returns the source, the indices and any masks, before those are broadcast."""
    *made, source = way
    others = (y for x in made for y in x.sources if y not in way and not kinds.is_constant(y))
    return [*dict.fromkeys([source, *map(kinds.before_moves, others)])]


def _gather(rows: Array, needed: list[Array], *values: object) -> list[object]:
    return dataflow.evaluate([rows], dict(zip(needed, values, strict=True)))
