"""Tracks which arrays of a graph are in memory, and how early each step could run."""

import functools
from collections.abc import Hashable

from jaxgemm.epilogue.translation import Fused, Unfused
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.transform.accelerate import gathers, kinds, solvers
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.terms import Term, is_fusable


class Program:
    """A graph, and what the choices so far have put in memory."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.written: set[Array] = set()  # Epilogues write these.
        self.by_kernels: set[Array] = set()  # These are written by kernels, in a fixed layout.
        self.transposed: set[Array] = set()  # These come of XLA's dots' transposed results.
        self.column_major = solvers.column_major(graph)
        ways = [(x, way) for x, own in gathers.readers(graph).items() for way in own]
        self._sources = {way[-1] for _, way in ways}  # Ragged dots gather from these in memory.
        self._gathered = {(step, way[0]) for step, way in ways}
        self.is_paced_by_the_host = any(step.name in kinds.SOLVERS for step in graph.steps)
        self.translations: dict[Hashable, Fused | Unfused] = {}  # A key is a `Kernel.key`.
        # The graph no longer changes, and regions ask the same questions of it many times.
        self.aliases = functools.cache(self._aliases)
        self.users = functools.cache(self._users)
        self.is_needed_whole = functools.cache(self._is_needed_whole)
        self.inputs = functools.cache(Term.inputs)
        self.is_fusable = functools.cache(is_fusable)
        self.is_returned = functools.cache(self._is_returned)
        self.regions: dict[tuple[Array, ...], dict[Array, None]] = {}  # Members, by products.
        self._waits_for: dict[Step, int] = {}
        for position, step in enumerate(graph.steps):
            is_fixed = kinds.is_dot(step) or step.equation.effects or equations.nests(step.equation)
            latest = max(map(self.waits_for, step.inputs), default=-1)
            self._waits_for[step] = position if is_fixed else latest

    def waits_for(self, array: Array) -> int:
        """Returns the position of the last immovable step, such as a dot, that an array needs."""
        return self._waits_for[array.step] if array.step else -1

    def _aliases(self, array: Array) -> list[Array]:
        """Returns an array and its reshapes."""
        users = self.graph.users
        return postorder([array], lambda x: [y.outputs[0] for y in users[x] if kinds.is_alias(y)])

    def _users(self, array: Array) -> list[Step]:
        """Returns the steps that read an array or a reshape of it."""
        steps = (step for x in self.aliases(array) for step in self.graph.users[x])
        return [step for step in steps if not kinds.is_alias(step)]

    def _is_returned(self, array: Array) -> bool:
        return not self.graph.returned.isdisjoint(self.aliases(array))

    def _is_needed_whole(self, array: Array) -> bool:
        """Says whether a user needs the array in memory."""
        if self.is_a_source(array):
            return True
        forms = self.aliases(array)
        users = (x for x in self.users(array) if self._gathered.isdisjoint((x, y) for y in forms))
        return any(not kinds.reads_lazily(step) or kinds.seeks_ties(step) for step in users)

    def is_a_source(self, array: Array) -> bool:
        """Says whether a ragged dot gathers from an array, or from a reshape of it."""
        return not self._sources.isdisjoint(self.aliases(array))

    def is_in_memory(self, array: Array) -> bool:
        is_written = not kinds.is_lazy(array.step) or array in self.written
        if is_written and not kinds.is_outer_product(array.step):
            return True
        return self.is_needed_whole(array) or self.is_returned(array)
