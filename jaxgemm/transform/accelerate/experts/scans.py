"""Has a forward scan save only what its backward scan cannot compute again for nothing."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate.algebra import calls, patterns, saved
from jaxgemm.transform.accelerate.algebra.calls import Scan
from jaxgemm.transform.accelerate.experts import residuals
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.permutations import rekeying


class _Backward(NamedTuple):
    scan: Scan
    added: dict[Array, Array]  # Each of its new entries gets this array of the forward body.


def save_less(graph: Graph) -> None:
    changes: dict[Array, Array] = {}
    for step in [x for x in graph.steps if x.name == "scan" and calls.can_open(x)]:
        forward = saved.forward_scan(step, graph)
        if forward and changes.keys().isdisjoint(forward.outputs):
            changes |= _across(Scan(forward, graph), step)
    if changes:
        graph.replace(changes)


def _across(forward: Scan, step: Step) -> dict[Array, Array]:
    if not (residuals.ragged_dots(forward.body) and patterns.has_fixed_shapes(forward.body)):
        return {}
    forward.inline_constants()
    cheap, last = residuals.repeatable(forward.body)
    if not (trial := _repeating(cheap | last, forward, step)):
        return {}
    count = len(residuals.ragged_dots(Scan(step, forward.outer).body))
    is_needless = residuals.count_products(trial.scan.body) <= count
    if not (found := _repeating(cheap | last if is_needless else cheap, forward, step)):
        return {}
    backward, added = found
    graph, needed = forward.outer, backward.needed(added, backward.body.results)
    read = graph.returned | {
        backward.operands.get(x) for x in (*backward.constants, *backward.carried, *needed)
    }
    kept = {x: y for x, y in forward.stacks.items() if x in read or graph.users[x] != [step]}
    carry, made = forward.again({}, [*kept.values(), *added.values()])
    changes = dict(zip(forward.step.outputs, carry, strict=False))
    changes.update(zip(kept, made, strict=False))
    entries = dict(zip(added, made[len(kept) :], strict=True))
    carry, made = backward.again(entries, [*backward.stacks.values()])
    return changes | dict(zip(step.outputs, [*carry, *made], strict=True))


def _repeating(repeated: Collection[Array], forward: Scan, step: Step) -> _Backward | None:
    """Returns a backward scan that computes these arrays for itself, if any of them was saved."""
    backward, collected = Scan(step, forward.outer), forward.stacks
    if not patterns.has_fixed_shapes(backward.body):
        return None
    backward.inline_constants()
    stacks = {x: backward.operands[x] for x in backward.entries if backward.body.users[x]}
    values = {x: collected[y] for x, y in stacks.items() if y in collected}
    if not (dropped := {x: y for x, y in values.items() if y in repeated}):
        return None
    entries, added = {y: x for x, y in values.items()}, {}

    def argument_for(value: Array) -> Array:
        if value in forward.constants or value in forward.entries:
            return backward.sharing(value, forward)
        if value not in entries:
            entries[value] = Array(value.aval)
            added[entries[value]] = value
        return entries[value]

    rekeying.share_keys(forward, backward.body, values, argument_for)
    sources = residuals.sources([*dropped.values()], repeated)
    again = functools.partial(calls.computed, forward.body, sources, [*dropped.values()])
    first = backward.body.steps[0]
    made = backward.body.trace(again, [*map(argument_for, sources)], first)
    backward.body.replace(dict(zip(dropped, made, strict=True)))
    return _Backward(backward, added)
