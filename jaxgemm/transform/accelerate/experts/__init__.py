"""Rewrites the backward pass of a mixture of experts, so that it needs no array of rows by width.

`weighting` moves the router's weights into an epilogue, after `rows` has found them. That needs the
forward pass in view. Where the backward pass is a function of its own, `residuals` says what it
should compute again: `scans` sees to that in a pair of scans, `maps` in a pair of `shard_map`s, and
`reverse` in a pair of calls, with the help of `nesting`.
"""

from jaxgemm.transform.accelerate.algebra import patterns
from jaxgemm.transform.accelerate.experts import maps, scans, weighting
from jaxgemm.transform.accelerate.graph import Graph


def rewrite(graph: Graph) -> None:
    if not patterns.has_fixed_shapes(graph):
        return
    maps.save_less(graph)
    if not graph.is_spread:
        scans.save_less(graph)
        weighting.rewrite(graph)
