"""Writes `regroup_p` into a graph as plain JAX, with one step for each index array and gather."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.permutations import regrouping
from jaxgemm.transform.accelerate.permutations.regrouping import Grouping


class Spelling:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._made: dict[Hashable, Array] = {}
        self._sums: Counter[Array] = Counter()  # It counts those by each key.

    def apply(self, at: Step, function: Callable[..., Any], *arrays: Array, **params: Any) -> Array:
        """Returns the result of a JAX function, which is traced once for these arguments."""
        if (call := (function, *arrays, *params.items())) not in self._made:
            traced = self.graph.trace(functools.partial(function, **params), arrays, at)
            (self._made[call],) = traced
        return self._made[call]

    def regroup(self, at: Step, x: Array, key: Array, grouping: Grouping, sums: bool) -> Array:
        is_a_sum = sums and grouping.rows < key.size
        barriers = self._sums[key] if is_a_sum else 0
        self._sums[key] += is_a_sum
        how: Any = {"is_spread": self.graph.is_spread, "barriers": barriers}
        apply = functools.partial(self.apply, at)
        return regrouping.regroup(x, key, grouping=grouping, sums=sums, apply=apply, **how)
