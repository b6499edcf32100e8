"""Multiplies the two cotangents of a split product as a stack, in place of their concatenation.

One kernel computes both, and can write one after the other. Each dot that read the concatenation
gets one more axis of size 2, which it sums over or passes on. A ragged dot has no room for that
axis, so a ragged product's kernel writes the concatenation itself, half a row at a time.
Where operands are quantized, the kernel writes each half's copies, and each half has its own dots.
"""

import itertools
from functools import cache, partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.primitive.spec import Contraction, Labels
from jaxgemm.transform.accelerate import dots, kinds, stacking, storage
from jaxgemm.transform.accelerate.algebra import halves, patterns
from jaxgemm.transform.accelerate.algebra.halves import Cut, Halves
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.graph import Graph, nbytes

# A smaller concatenation is a small part of its launch.
_FEWEST_BYTES = 2**21


def stack_halves(graph: Graph) -> None:
    changes: dict[Array, Array] = {}
    for step in [*graph.steps]:
        found = halves.joined_by(step)
        if not (found and nbytes(found.whole) >= _FEWEST_BYTES and (dot := _shared_dot(found))):
            continue
        if not dot.sizes:
            changes |= _without_the_whole(found, graph)
        elif found.cut.axis == 1 and found.arrays[0].aval.shape == dot.out.aval.shape[-2:]:
            (changes[found.whole],) = graph.trace(stacking.side_by_side, found.arrays, step)
    if changes:
        graph.replace(changes)


def _shared_dot(found: Halves) -> Dot | None:
    """Returns a dot whose epilogue could compute both halves. Without one, XLA joins them."""

    def products(array: Array) -> list[Array]:
        seen = [array]
        for x in itertools.islice(seen, patterns.MOST_ARRAYS):
            if x.step and (kinds.is_elementwise(x.step) or kinds.keeps_values(x.step)):
                seen += [y for y in x.sources if y.aval.size == x.aval.size and y not in seen]
        return [x for x in seen if patterns.dot_of(x.step)]

    first, second = found.arrays
    is_computed = not any(
        patterns.dot_of(patterns.before_rearranging(x).step) for x in found.arrays
    )
    others = products(second) if is_computed and first.aval == second.aval else []
    return next((patterns.dot_of(x.step) for x in products(first) if x in others), None)


def _without_the_whole(found: Halves, graph: Graph) -> dict[Array, Array]:
    """Returns new results for all of the whole's users, or none if any of them needs it."""
    cuts = _forms(found, graph)
    readers = [(x, step) for x in cuts for step in graph.users[x] if not _passes_on(step)]
    has_dots = any(kinds.is_dot(step) for _, step in readers)
    if not (has_dots and all(_can_read_halves(step, form, cuts) for form, step in readers)):
        return {}

    def half_of(form: Array, source: Array, half: jax.Array) -> jax.Array:
        """Returns a form's half, from that of an earlier form."""
        if form is source or not form.step:
            return half.reshape(cuts[source].shape(source.aval.shape))
        return halves.apply(form.step, cuts[form], [half_of(form.sources[0], source, half)])

    @cache
    def parts_of(form: Array) -> list[Array]:
        assert form.step
        half, parts = partial(half_of, form, found.whole), map(storage.before_aliases, found.arrays)
        return [graph.trace(half, [x], form.step)[0] for x in parts]

    @cache
    def stack_of(form: Array) -> list[Array]:
        assert form.step
        return graph.trace(stacking.stack, parts_of(form), form.step)

    changes = {}
    for form, step in readers:
        if dot := patterns.dot_of(step):
            dot = dots.fold_result(dot if dot.lhs is form else dot.swapped(), graph)
            stored = patterns.before_rearranging(form)
            half, label = partial(half_of, form, stored), dot.contraction.lhs[cuts[form].axis]
            if graph.narrowing:
                lhs = [graph.trace(half, [x], step)[0] for x in parts_of(stored)]
            else:
                lhs = graph.trace(jax.vmap(half), stack_of(stored), step)
            product = partial(_two_products if graph.narrowing else _product, dot, label)
            (changes[dot.out],) = graph.trace(product, [*lhs, dot.rhs], step)
        else:
            sums = partial(_sums, step, cuts[form].axis)
            (changes[step.outputs[0]],) = graph.trace(sums, parts_of(form), step)
    return changes


def _forms(found: Halves, graph: Graph) -> dict[Array, Cut]:
    """Returns the cuts of the whole and of its casts and transposes, if all can be in halves."""
    forms = [(found.whole, found.cut)]
    for form, cut in itertools.islice(forms, patterns.MOST_ARRAYS):
        if form in graph.returned or not cut.is_strided(form.aval.shape):
            return {}
        for step in filter(_passes_on, graph.users[form]):
            if not (later := cut.after(step)):
                return {}
            forms.append((step.outputs[0], later))
    return dict(forms) if len(forms) <= patterns.MOST_ARRAYS else {}


def _passes_on(step: Step) -> bool:
    return step.name == "convert_element_type" or patterns.rearranges(step)


def _can_read_halves(step: Step, form: Array, cuts: dict[Array, Cut]) -> bool:
    if step.name == "reduce_sum":  # A bias's gradient is one.
        return cuts[form].axis not in step.params["axes"]
    dot = patterns.dot_of(step)
    return dot is not None and not dot.sizes and not (dot.lhs in cuts and dot.rhs in cuts)


def _product(dot: Dot, label: int, stack: jax.Array, rhs: jax.Array) -> jax.Array:
    """Returns a dot's result, from the halves of its lhs along a label."""
    lhs_labels, rhs_labels, out_labels = dot.contraction.arrays
    half = max(*lhs_labels, *rhs_labels) + 1

    def split(labels: Labels) -> Labels:
        return tuple(y for x in labels for y in ((half, x) if x == label else (x,)))

    sizes = {x: dot.size(x) for x in rhs_labels} | {half: 2, label: dot.size(label) // 2}
    contraction = Contraction((half, *lhs_labels), split(rhs_labels), split(out_labels))
    numbers, order = contraction.as_dot_general()
    rhs = rhs.reshape([sizes[x] for x in contraction.rhs])
    out = lax.dot_general(stack, rhs, numbers, dot.precision, dot.out.aval.dtype)
    return lax.transpose(out, order).reshape(dot.out.aval.shape)


def _two_products(
    dot: Dot, label: int, first: jax.Array, second: jax.Array, rhs: jax.Array
) -> jax.Array:
    """Returns a dot's result, from a product for each half of its lhs along a label."""
    _, rhs_labels, out_labels = dot.contraction.arrays
    numbers, order = dot.contraction.as_dot_general()
    others = jnp.split(rhs, 2, rhs_labels.index(label)) if label in rhs_labels else [rhs, rhs]
    one, other = (
        lax.transpose(lax.dot_general(*pair, numbers, dot.precision, dot.out.aval.dtype), order)
        for pair in zip((first, second), others, strict=True)
    )
    if label in out_labels:
        return jnp.concatenate([one, other], out_labels.index(label))
    return one + other


def _sums(step: Step, axis: int, *parts: jax.Array) -> jax.Array:
    sums = [equations.bind(step.equation, [x])[0] for x in parts]
    return jnp.concatenate(sums, axis - sum(x < axis for x in step.params["axes"]))
