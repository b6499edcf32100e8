"""Turns a product that is split into a gate and its value into two products, one for each half.

Planning then finds that they meet, and gives them one kernel with the activation in its epilogue.
"""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
from jax import lax

from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.transform.accelerate import kinds, storage
from jaxgemm.transform.accelerate.algebra import halves, patterns
from jaxgemm.transform.accelerate.algebra.halves import Cut, Halves
from jaxgemm.transform.accelerate.dequantization import chains
from jaxgemm.transform.accelerate.graph import Graph, nbytes

_JOINS = frozenset({"concatenate", "pad", "stack"})


class _Part(NamedTuple):
    """An array that is cut in halves. Without a cut, both halves use all of it."""

    array: Array
    cut: Cut | None


def split_weights(graph: Graph) -> None:
    changes: dict[Array, Array] = {}
    for whole in [x for step in graph.steps for x in step.outputs if x not in graph.returned]:
        recipe = (found := halves.of(whole, graph)) and _recipe(found, graph)
        if whole.step and recipe and all(map(graph.sole_user, recipe.products[1:])):
            parts = graph.trace(recipe.compute, [x.array for x in recipe.leaves], whole.step)
            changes.update(zip(recipe.found.arrays, parts, strict=True))
    if changes:
        graph.replace(changes)


def is_gate(found: Halves, graph: Graph) -> bool:
    """Says whether these halves would be two products, if nothing else needed the whole."""
    return not graph.is_spread and _recipe(found, graph) is not None


@dataclass
class _Recipe:
    """The steps that compute each half, from halves of the weights and of any biases."""

    found: Halves
    products: list[Array] = field(default_factory=list)  # These lead from dots to the whole.
    sources: dict[_Part, list[_Part]] = field(default_factory=dict)  # A leaf has none.
    stored: set[_Part] = field(default_factory=set)  # XLA computes these leaves whole, once.

    @property
    def leaves(self) -> list[_Part]:
        return [x for x, sources in self.sources.items() if not sources]

    def compute(self, *leaves: jax.Array) -> list[jax.Array]:
        root = _Part(self.found.whole, self.found.cut)
        pairs = zip(self.leaves, leaves, strict=True)
        given = {x: lax.optimization_barrier(y) if x in self.stored else y for x, y in pairs}
        results = []
        for half, wanted in enumerate(self.found.arrays):
            values = {x: x.cut.take(y, half) if x.cut else y for x, y in given.items()}
            for part in postorder([root], self.sources.__getitem__):
                if part.array.step and part.cut and part not in values:
                    inputs = [values[x] for x in self.sources[part]]
                    values[part] = halves.apply(part.array.step, part.cut, inputs)
            results.append(values[root].reshape(wanted.aval.shape))
        return results


def _recipe(found: Halves, graph: Graph) -> _Recipe | None:
    """Returns how to compute the halves apart, if they are a product's and that pays."""
    whole, recipe = found.whole, _Recipe(found)
    if not found.cut.suits_a_kernel(whole.aval.shape):
        return None
    waiting = [_Part(whole, found.cut)]
    for part in itertools.islice(waiting, patterns.MOST_ARRAYS):
        step = part.array.step
        if not (step and part.cut and (cuts := halves.cuts_before(step, part.cut))):
            return None
        recipe.products.append(part.array)
        recipe.sources[part] = [*map(_Part, step.inputs, cuts)]
        for source in recipe.sources[part]:
            if kinds.is_dot(step) and source.cut:
                if not _add_weight(source, step, recipe):
                    return None
            elif kinds.is_dot(step) or source.array.aval.size < whole.aval.size:
                recipe.sources[source] = []
            elif source not in waiting:
                waiting.append(source)
    return recipe if len(waiting) <= patterns.MOST_ARRAYS and _meet(found, graph) else None


def _add_weight(part: _Part, dot: Step, recipe: _Recipe) -> bool:
    """Cuts a dot's operand before any transposes, and says whether its halves are worth having."""
    assert part.cut
    array, cut = part.array, part.cut
    while (step := array.step) and patterns.rearranges(step) and (before := cut.before(step)):
        recipe.sources[_Part(array, cut)] = [_Part(step.inputs[0], before)]
        array, cut = step.inputs[0], before
    recipe.sources[_Part(array, cut)] = []
    is_strided = cut.is_strided(array.aval.shape)
    if is_strided and storage.is_in_place(array):
        return True
    if is_strided and not chains.is_dequantized(array):  # Kernels would read halves of its values.
        recipe.stored.add(_Part(array, cut))
        if dot.name == "ragged_dot_general":  # A kernel takes it, so its weight is stored anyway.
            return True
    # XLA's dot might have read the weight's source in one pass, and now the weight is copied.
    return nbytes(array) <= nbytes(recipe.found.whole)


def _meet(found: Halves, graph: Graph) -> bool:
    """Says whether elementwise steps combine the halves, and not only to join them again."""
    first, second = (patterns.elementwise_after(x, graph) for x in found.arrays)

    def ends(array: Array) -> bool:
        others = (x for x in graph.users[array] if not (x.outputs and x.outputs[0] in first))
        return array in graph.returned or any(x.name not in _JOINS for x in others)

    return any(x in second and ends(x) for x in first)
