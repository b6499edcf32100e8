"""Saves later values for a backward pass, in place of products that stand in the way of fusion.

A policy that saves dots keeps both terms of a LoRA sum, and the whole product of a gate-and-up
weight. The forward pass must then write those, and the backward pass adds or splits them again. So
the sum or the halves are saved instead. They are the same values, and never take more memory.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.algebra import calls, gates, halves, patterns, recomputing
from jaxgemm.transform.accelerate.algebra.calls import Checkpoint, Scan
from jaxgemm.transform.accelerate.algebra.halves import Halves
from jaxgemm.transform.accelerate.algebra.numbering import Numbering
from jaxgemm.transform.accelerate.graph import Graph, nbytes

# A pass over a smaller product costs no more than its launch.
_FEWEST_BYTES = 2**20


def save_later_values(graph: Graph) -> None:
    if not (steps := [*filter(calls.can_open, graph.steps)]):
        return
    numbers, changes = Numbering(), dict[Array, Array]()
    by_number = numbers.add(graph, {})
    for step in steps:
        if step.name == "remat2":
            changes |= _across_a_checkpoint(step, graph, numbers, by_number)
        elif (forward := forward_scan(step, graph)) and changes.keys().isdisjoint(forward.outputs):
            changes |= _across_scans(Scan(forward, graph), step, numbers)
    if changes:
        graph.replace(changes)


def _across_a_checkpoint(
    step: Step, graph: Graph, numbers: Numbering, by_number: Mapping[int, Array]
) -> dict[Array, Array]:
    def is_saved(array: Array) -> bool:
        others = (x for x in graph.users[array] if x is not step)
        is_kept = array in graph.returned or not all(map(kinds.is_lazy, others))
        return _is_a_product(array) and not is_kept and step.inputs.count(array) == 1

    if not any(map(is_saved, step.inputs)):
        return {}
    if not patterns.has_fixed_shapes((call := Checkpoint(step, graph)).body):
        return {}
    numbers.add(call.body, {x: numbers[y] for x, y in call.operands.items()})
    saved = [x for x, y in call.operands.items() if is_saved(y)]
    later = _later(saved, call.body, graph, numbers, by_number)
    return call.given(later) if later else {}


def forward_scan(backward: Step, graph: Graph) -> Step | None:
    """Returns the scan that makes a large array for this one alone."""
    private = (x for x in backward.inputs if x.step and graph.sole_user(x))
    steps = (x.step for x in private if nbytes(x) >= _FEWEST_BYTES)
    return next((x for x in steps if x and x.name == "scan" and calls.can_open(x)), None)


def _across_scans(forward: Scan, step: Step, numbers: Numbering) -> dict[Array, Array]:
    """An entry of a stack has one value, in whichever order the two scans take them."""
    graph, collected = forward.outer, forward.stacks
    if not (any(map(kinds.is_dot, forward.body.steps)) and patterns.has_fixed_shapes(forward.body)):
        return {}
    backward = Scan(step, graph)
    backward.open_checkpoint()
    if not patterns.has_fixed_shapes(backward.body):
        return {}
    counts = Counter(step.inputs)
    stacks = {x: backward.operands[x] for x in backward.entries}
    private = {x: y for x, y in stacks.items() if graph.sole_user(y) and counts[y] == 1}
    saved = {collected[y]: x for x, y in private.items() if y in collected}
    saved = {x: y for x, y in saved.items() if nbytes(x) >= _FEWEST_BYTES}
    weights = recomputing.weights(saved, forward, backward)
    saved = {x: y for x, y in saved.items() if x not in weights}
    is_changed = recomputing.residuals(saved, forward.body, backward.body) or weights

    def number(scan: Scan) -> dict[int, Array]:
        known = {x: numbers[scan.operands[x]] for x in scan.constants}
        for x, stack in ((x, scan.operands[x]) for x in scan.entries):
            entry = collected.get(stack)
            known[x] = numbers[entry] if entry else numbers.of(("entry", numbers[stack]))
        return numbers.add(scan.body, known)

    by_number, _ = number(forward), number(backward)
    products = [y for x, y in saved.items() if _is_a_product(x)]
    later = _later(products, backward.body, forward.body, numbers, by_number)
    if not (later or is_changed):
        return {}
    read = set(backward.needed(later, backward.body.results))
    dropped = {y for x, y in private.items() if x not in read}
    kept = {x: y for x, y in collected.items() if x not in dropped}
    carry, made = forward.again({}, [*kept.values(), *later.values()])
    changes = dict(zip(forward.step.outputs, carry, strict=False))
    changes.update(zip(kept, made, strict=False))
    entries = dict(zip(later, made[len(kept) :], strict=True))
    carry, made = backward.again(entries, [*backward.stacks.values()])
    return changes | dict(zip(step.outputs, [*carry, *made], strict=True))


def _is_a_product(array: Array) -> bool:
    step = patterns.before_rearranging(array).step
    return patterns.dot_of(step) is not None and nbytes(array) >= _FEWEST_BYTES


def _later(
    saved: Iterable[Array],
    backward: Graph,
    forward: Graph,
    numbers: Numbering,
    by_number: Mapping[int, Array],
) -> dict[Array, Array]:
    """Returns the backward pass's arrays to save instead, each with the forward pass's equal.

    An array is `private` if it is the only use of some saved arrays, and is no larger than those.
    """
    private = dict.fromkeys(saved)
    for step in backward.steps:
        own = {x for x in step.inputs if x in private and backward.sole_user(x)}
        if own and (kinds.is_elementwise(step) or patterns.rearranges(step)):
            (out,) = step.outputs
            if numbers[out] in by_number and nbytes(out) <= sum(map(nbytes, own)):
                private[out] = None

    chosen = {x for x in private if x.step and patterns.is_sum(x.step)}
    for found in filter(None, (halves.of(x, backward) for x in private)):
        arrays = found.whole, *found.arrays
        if found.whole not in backward.returned and all(numbers[x] in by_number for x in arrays):
            whole, *parts = (by_number[numbers[x]] for x in arrays)
            if gates.is_gate(Halves(whole, found.cut, parts), forward):
                chosen.update(found.arrays)
    needed = postorder(backward.results, lambda x: () if x in chosen else x.sources)
    return {x: by_number[numbers[x]] for x in needed if x in chosen}
