"""Rewrites whole patterns of a graph before planning, so that kernels can fuse more of it."""

from jaxgemm.target import Target
from jaxgemm.transform.accelerate.algebra import (
    cotangents,
    gates,
    patches,
    patterns,
    projections,
    regathering,
    saved,
    scales,
    sums,
)
from jaxgemm.transform.accelerate.graph import Graph


def rewrite(graph: Graph, card: Target) -> None:
    """Applies each rewrite once. An earlier one may expose the pattern of a later one."""
    if not patterns.has_fixed_shapes(graph):
        return
    saved.save_later_values(graph)
    scales.move_past_products(graph)
    if not graph.is_spread:  # XLA might have to gather an array to cut it, or to join it.
        regathering.move_into_checkpoints(graph)
        patches.multiply_patches(graph)
        gates.split_weights(graph)
        projections.split_weights(graph)
        cotangents.stack_halves(graph)
        if not graph.narrowing:  # A small term would share its scales with a large one.
            sums.join_products(graph, card)
    sums.put_shallow_first(graph)
