"""The elementwise steps that follow a product, what they read, and who needs their results."""

import heapq
from collections.abc import Iterable, Sequence
from functools import cached_property

from jaxgemm.epilogue.translation import MOST_INSTRUCTIONS
from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.transform.accelerate.graph import nbytes
from jaxgemm.transform.accelerate.program import Program
from jaxgemm.transform.accelerate.terms import Term

# On Hopper, this many inputs of the result's size come through shared memory. More would be slow.
MOST_LARGE_INPUTS = 2


class Region:
    """The arrays that one kernel for these products could compute: its members.

    A step joins only if its other operands wait for no later dot. So the kernel stays where the
    first product was, no two kernels wait for each other, and no step is in two regions.
    """

    def __init__(self, program: Program, products: Sequence[Array]) -> None:
        self.program, self.products = program, list(products)
        self.members = dict.fromkeys(products)  # They are in the program's order.
        self._recomputed: dict[Term, frozenset[Term] | None] = {}
        if grown := program.regions.get((*products,)):
            self.members = grown
        else:
            self._grow()
            program.regions[(*products,)] = self.members

    def _grow(self) -> None:
        graph, first = self.program.graph, self.products[0]
        assert first.step
        start = graph.position[first.step]
        waiting = sorted({graph.position[y] for x in self.products for y in self.program.users(x)})
        while waiting and len(self.members) <= MOST_INSTRUCTIONS:  # No epilogue has more steps.
            step = graph.steps[heapq.heappop(waiting)]
            if not self.program.is_fusable(step) or (out := step.outputs[0]) in self.members:
                continue
            if out in graph.repeats:
                continue
            if is_like(out, first) and all(
                x.array in self.members or self.program.waits_for(x.array) < start
                for x in self.program.inputs(Term.whole(out))
            ):
                self.members[out] = None
                for user in self.program.users(out):
                    heapq.heappush(waiting, graph.position[user])

    @cached_property
    def parents(self) -> dict[Array, list[Array]]:
        """The members that each member is computed from."""
        return {
            x: [y.array for y in self.inputs(Term.whole(x)) if y.array in self.members]
            for x in self.members
        }

    @cached_property
    def reads(self) -> dict[Array, frozenset[Term]]:
        """The other terms that each member's step reads from memory."""
        return {
            x: self.leaves(y for y in self.inputs(Term.whole(x)) if y.array not in self.members)
            for x in self.members
        }

    @cached_property
    def outside_uses(self) -> dict[Step, list[Array]]:
        """The members that each step outside the region uses."""
        found: dict[Step, list[Array]] = {}
        for x in self.members:
            for step in self.program.users(x):
                if not (step.outputs and step.outputs[0] in self.members):
                    found.setdefault(step, []).append(x)
        return found

    def is_private(self, array: Array) -> bool:
        """Says whether no step would need an array if an epilogue did without it."""
        users = self.program.users(array)
        return len(users) == 1 or all(x.outputs and x.outputs[0] in self.members for x in users)

    def is_a_partial_sum(self, member: Array) -> bool:
        """Says whether a member is a sum, to which a later step only adds more."""
        users = self.program.users(member)
        is_passed_on = len(users) == 1 and users[0] in self.outside_uses
        return is_passed_on and all(x and x.name == "add_any" for x in (member.step, *users))

    def inputs(self, term: Term) -> list[Term]:
        """Returns what the epilogue computes a term from: nothing, if it reads the term."""
        if term.array in self.members:
            return [] if term.array in self.products else self.program.inputs(term)
        if term not in self._recomputed:
            self._decide(term)
        return [] if self._recomputed[term] is None else self.program.inputs(term)

    def leaves(self, roots: Iterable[Term]) -> frozenset[Term]:
        """Returns what the epilogue reads for these terms, which depend on no member."""
        found: set[Term] = set()
        for term in roots:
            self.inputs(term)
            recomputed = self._recomputed[term]
            found |= {term} if recomputed is None else recomputed
        return frozenset(x for x in found if not x.is_literal)

    def _decide(self, term: Term) -> None:
        if self._reads_too_much(term):
            self._recomputed[term] = None
        for x in postorder([term], self._undecided_inputs):
            if x not in self._recomputed:
                self._recomputed[x] = self._worth_recomputing(x)

    def _reads_too_much(self, term: Term) -> bool:
        """Says whether recomputing a term would take too many large arrays.

        The nearest steps show that of a sum over all layers, which is too long to walk for each.
        """
        found, visited, large = [term], {term}, 0
        for x in found:
            if self._can_recompute(x):
                inputs = dict.fromkeys(y for y in self.program.inputs(x) if y.is_large)
                found += [y for y in inputs if y not in visited]
                visited.update(inputs)
            elif (large := large + 1) > MOST_LARGE_INPUTS:
                return True
        return False

    def _undecided_inputs(self, term: Term) -> list[Term]:
        is_undecided = term not in self._recomputed and self._can_recompute(term)
        return self.program.inputs(term) if is_undecided else []

    def _can_recompute(self, term: Term) -> bool:
        """Says whether an epilogue may compute a term instead of reading it.

        An array smaller than the product would be computed many times over, so only a cast or a
        step on an iota qualifies there.
        """
        step, program = term.array.step, self.program
        if not (step and program.is_fusable(step)) or program.is_in_memory(term.array):
            return False
        is_spread = any(x.is_iota for x in program.inputs(term))
        return term.is_large or is_spread or step.name == "convert_element_type"

    def _worth_recomputing(self, term: Term) -> frozenset[Term] | None:
        """Returns the leaves to recompute a term from, or None if XLA stores it for less.

        This is how a backward pass gets an activation's derivative from the one saved array.
        """
        if not self._can_recompute(term):
            return None
        leaves = self.leaves(self.program.inputs(term))
        large = [x.array for x in leaves if x.is_large]
        # An array that only the epilogue needs costs XLA a read and a write, and the kernel a read.
        passes = 3 if self.is_private(term.array) else 1
        is_cheap = sum(map(nbytes, large)) <= passes * nbytes(term.array)
        is_at_hand = len(large) <= MOST_LARGE_INPUTS and all(map(self.program.is_in_memory, large))
        return leaves if is_cheap and is_at_hand else None


def is_like(array: Array, product: Array) -> bool:
    """Says whether an array has an element for each of the product's, on the same device."""
    x, y = array.aval, product.aval
    if array.size != product.size or x.weak_type or x.manual_axis_type != y.manual_axis_type:
        return False
    is_sharded = any(x.sharding.spec.partitions) or any(y.sharding.spec.partitions)
    return not is_sharded or (x.shape, x.sharding) == (y.shape, y.sharding)
