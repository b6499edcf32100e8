"""Chooses the arrays of a forward pass that its backward pass computes again, and does not save.

Those are the gathered tokens, which a kernel gathers as it loads, and the activation's arrays,
which an epilogue computes from the first products. The last product is among them too if
`weighting` then finds it needless.

A function that quantizes saves no activation after a dense product either. The kernel of the
derivative computes it again, and writes the copy of 8 bits that the weights' gradient needs.
"""

from collections.abc import Collection, Sequence

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.transform.accelerate import kinds, permutations
from jaxgemm.transform.accelerate.algebra import patterns
from jaxgemm.transform.accelerate.experts import weighting
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.narrowing import rule
from jaxgemm.transform.accelerate.permutations.primitive import regroup_p


def ragged_dots(graph: Graph) -> list[Step]:
    return [x for x in graph.steps if x.name == "ragged_dot_general"]


def narrowed_dots(graph: Graph) -> list[Step]:
    """Returns the dense dots that are large enough to be narrowed, if the function quantizes."""
    dots = filter(None, map(patterns.dot_of, graph.steps if graph.narrowing else ()))
    dense = (x for x in dots if not x.sizes)
    return [x.step for x in dense if rule.intensity(*x.sides) >= rule.LEAST_INTENSITY]


def repeatable(forward: Graph) -> tuple[set[Array], set[Array]]:
    """Returns the arrays that cost a backward pass nothing, and the experts' last products."""
    products = ragged_dots(forward)
    found = {x for step in products for x in _gathering(step.inputs[0])}
    origins = {x.outputs[0]: {x.outputs[0]} for x in products}  # Cheap steps lead from these.
    origins |= {x.outputs[0]: set() for x in narrowed_dots(forward)}
    for step in filter(_is_cheap, forward.steps):
        size = step.outputs[0].size
        is_spread = step.name == "broadcast_in_dim" and step.inputs[0].size < size
        if is_spread or kinds.is_constant(step.outputs[0]):
            found.update(step.outputs)
        if own := [x for x in step.inputs if x in origins]:
            origins |= {x: set().union(*map(origins.__getitem__, own)) for x in step.outputs}
            # The halves of a product are saved apart, as the kernel of a gate writes them.
            others = (kinds.before_moves(x) for x in step.inputs if x not in own)
            if all(x.size <= size for x in own) and all(x.size < size for x in others):
                found.update(step.outputs)
    later = [x for x in products if origins.get(x.inputs[0])]
    earlier = {y for x in later for y in origins[x.inputs[0]]}
    return found, {x.outputs[0] for x in later} - earlier


def sources(residuals: Sequence[Array], repeated: Collection[Array]) -> list[Array]:
    """Returns the arrays that these are, or are computed from by repeating those others."""
    needed = postorder(residuals, lambda x: x.sources if x in repeated else ())
    return [x for x in needed if x not in repeated and x.constant is None]


def count_products(backward: Graph) -> int:
    """Rewrites a backward pass as lowering would, and returns how many ragged dots remain."""
    permutations.rewrite(backward)
    weighting.rewrite(backward)
    return len(ragged_dots(backward))


def _gathering(rows: Array) -> list[Array]:
    """Returns the arrays by which cheap steps make these rows of a smaller array, if they do."""
    chain = [rows]
    while (step := chain[-1].step) and _is_cheap(step) and len(chain) < patterns.MOST_ARRAYS:
        large = [x for x in step.inputs if kinds.before_moves(x).size >= rows.size]
        if not large:
            return chain + [x for x in step.inputs if x.step and kinds.is_alias(x.step)]
        if len(large) > 1:
            break
        chain += large
    return []


def _is_cheap(step: Step) -> bool:
    if step.equation.primitive is regroup_p:
        return step.outputs[0].size >= step.inputs[0].size
    if step.name in ("custom_jvp_call", "custom_vjp_call"):
        return all(map(_is_cheap, Graph(equations.callee_of(step.equation), False, ()).steps))
    return bool(step.inputs) and (kinds.is_lazy(step) or step.name == "pvary")
