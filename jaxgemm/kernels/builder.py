"""Puts a plan together: its launches in order, and the scratch that passes between them."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from jaxgemm.kernels import arguments, passes, reductions, scheduling
from jaxgemm.kernels.arguments import Buffers
from jaxgemm.kernels.config import Config, TiledConfig
from jaxgemm.kernels.fusion import IDENTITY
from jaxgemm.kernels.passes import Placed
from jaxgemm.kernels.reductions import States
from jaxgemm.problem import Fusion, Matrix, Problem, Reduction, Role, ceil_div
from jaxgemm.runtime.launch import Condition, Launch
from jaxgemm.target import Target

# It adds the launches that multiply a problem's tiles, and returns the index of the GEMM.
AddGemm = Callable[[Problem, Buffers], int]


class Builder:
    """Numbers buffers and collects launches."""

    def __init__(self, problem: Problem, target: Target) -> None:
        self.target = target
        self.launches: list[Launch] = []
        self.scratch_bytes: dict[int, int] = {}  # The keys are buffers' numbers.
        self._free: list[int] = []  # No later launch reads these. The last is reused first.
        numbers: dict[tuple[Role, int | None], tuple[int, ...]] = {}
        self._numbers = itertools.count()
        for x in problem.buffers:
            numbers[x.role, x.side] = (*numbers.get((x.role, x.side), ()), next(self._numbers))
        self.buffers = Buffers(numbers)

    def multiply(
        self,
        problem: Problem,
        buffers: Buffers,
        config: Config,
        is_rare: bool = False,
        add_gemm: AddGemm | None = None,
    ) -> int:
        """Adds a GEMM, which is the config's unless `add_gemm` makes it, with the passes before and
        after it. Returns the GEMM's index."""
        add_gemm = add_gemm or partial(self._add_gemm, config)
        launch = partial(self._launch, config=config, is_rare=is_rare, add_gemm=add_gemm)
        problem, buffers = self._prepare(problem, buffers, config)
        if problem.groups:
            assert isinstance(config, TiledConfig), "the table lists tiles of one size"
            (table,) = self.allocate(scheduling.table_bytes(problem, config))
            self.launches.append(
                scheduling.list_groups(problem, config, self.target, buffers, table)
            )
            buffers = buffers.moved(Role.GROUP_SIZES, (table,))
        if config.needs_counter:
            (counter,) = self.allocate(scheduling.COUNTER_BYTES)
            buffers = replace(buffers, counter=counter)
        if not problem.reductions:
            return launch(problem, buffers)
        wanted = [y for x, y in arguments.sinks(problem, buffers) if isinstance(x, Reduction)]
        spans = [config.reduction_span(problem, x) or 0 for x in problem.reductions]
        if all(spans) and splits_of(problem, config) == 1:
            partials = [*map(partial(self._partial_states, problem), problem.reductions, spans)]
            words = tuple(word for x in partials for word in x.buffers)
            gemm = launch(problem, buffers.moved(Role.REDUCED, words))
        else:
            storing, buffers, partials = self._storing_values(problem, buffers)
            gemm = launch(storing, buffers)
        for reduction, states, words in zip(problem.reductions, partials, wanted, strict=True):
            self._combine(problem, reduction, states, words)
        return gemm

    def _partial_states(self, problem: Problem, reduction: Reduction, span: int) -> States:
        states = self._in_scratch(reduction, reductions.partial_states(problem, reduction, span))
        if reductions.is_ragged(problem, reduction):
            self.launches.append(reductions.emptying(reduction, states, self.target))
        return states

    def _storing_values(
        self, problem: Problem, buffers: Buffers
    ) -> tuple[Problem, Buffers, list[States]]:
        """Returns a problem that stores the values to reduce, and where it does. That is for the
        small results of split-K and of the tiny kernel, which have no sink that reduces."""
        assert problem.fusion
        results: tuple[int, ...] = ()
        stored = []
        for sink, numbers in arguments.sinks(problem, buffers):
            if isinstance(sink, Reduction):
                values = replace(problem.out, dtype=sink.dtype)
                numbers = self.allocate(values.span_bytes)
                stored.append(replace(States.of(values, sink, numbers), are_values=True))
            results += numbers
        fusion = replace(problem.fusion, sinks=tuple(x.dtype for x in problem.sinks))
        return replace(problem, fusion=fusion), buffers.moved(Role.RESULT, results), stored

    def _combine(
        self, problem: Problem, reduction: Reduction, states: States, words: tuple[int, ...]
    ) -> None:
        while (slots := ceil_div(states.slots, reductions.MOST_SLOTS)) > 1:
            fewer = self._in_scratch(reduction, States.packed(problem, reduction, slots))
            self.launches.append(reductions.combine(reduction, states, fewer, self.target))
            states = fewer
        final = States.of(problem.reduced(reduction), reduction, words)
        self.launches.append(reductions.combine(reduction, states, final, self.target))

    def _in_scratch(self, reduction: Reduction, states: States) -> States:
        return replace(states, buffers=self.allocate(states.bytes_each, len(reduction.dtypes)))

    def _add_gemm(self, config: Config, problem: Problem, buffers: Buffers) -> int:
        self.launches.append(config.launch(problem, self.target, buffers))
        return len(self.launches) - 1

    def _launch(
        self, problem: Problem, buffers: Buffers, config: Config, is_rare: bool, add_gemm: AddGemm
    ) -> int:
        if (splits := splits_of(problem, config)) == 1:
            return add_gemm(problem, buffers)
        inner = unreduced(problem, splits)
        partials = self.allocate(inner.out.span_bytes, problem.products)
        sums = [Placed(inner.out, x) for x in partials]
        summing = buffers.moved(Role.INPUT, ()).moved(Role.RESULT, partials)
        gemm = add_gemm(inner, summing)
        self.launches.append(passes.reduce(problem, buffers, sums, self.target, is_rare))
        return gemm

    def _prepare(
        self, problem: Problem, buffers: Buffers, config: Config
    ) -> tuple[Problem, Buffers]:
        # Copies of one element size share a launch.
        repacks: dict[int, list[tuple[Placed, Placed]]] = {}

        def add(source: Placed, copy: Placed) -> None:
            if source.matrix.column_major == copy.matrix.column_major:
                repacks.setdefault(source.matrix.bits, []).append((source, copy))
            else:
                self.launches.append(passes.transpose(source, copy, self.target))

        prepared = config.prepared(problem)
        buffers = self.copy(problem, prepared, buffers, add)
        self.launches += [passes.repack(copies, self.target) for copies in repacks.values()]
        return prepared, buffers

    def copy(
        self, old: Problem, new: Problem, buffers: Buffers, add: Callable[[Placed, Placed], None]
    ) -> Buffers:
        """Gives scratch to each operand that differs, and has `add` fill it."""
        for side, (source, copy) in enumerate(((old.a, new.a), (old.b, new.b))):
            if copy != source:
                numbers = buffers.of(Role.FACTOR, side)
                copies = self.allocate(copy.span_bytes, len(numbers))
                for number, copy_number in zip(numbers, copies, strict=True):
                    add(Placed(source, number), Placed(copy, copy_number))
                buffers = buffers.moved(Role.FACTOR, copies, side)
        return buffers

    def allocate(self, nbytes: int, count: int = 1) -> tuple[int, ...]:
        numbers = [self._free.pop() if self._free else next(self._numbers) for _ in range(count)]
        self.scratch_bytes |= {x: max(nbytes, self.scratch_bytes.get(x, 0)) for x in numbers}
        return tuple(numbers)

    def release(self, numbers: Iterable[int], in_order: bool = False) -> None:
        """Lets `allocate` reuse these buffers alone: the largest first, or by their numbers."""
        by_size = self.scratch_bytes.__getitem__
        self._free = sorted(numbers, reverse=True) if in_order else sorted(numbers, key=by_size)

    def guard(self, first: int, condition: Condition) -> None:
        """Gives the launches from this index on a condition, unless they have one."""
        later = self.launches[first:]
        self.launches[first:] = [replace(x, condition=x.condition or condition) for x in later]


def splits_of(problem: Problem, config: Config) -> int:
    """Returns how many ranges K is cut into: at most `config.splits`, and none empty."""
    blocks = problem.k_blocks(config.block_k(problem))
    return ceil_div(blocks, ceil_div(blocks, config.splits))


def unreduced(problem: Problem, splits: int) -> Problem:
    """Returns the problem whose results are each product's partial sums."""
    out = replace(partial_sums(problem, splits), exponent=problem.sum_exponent)
    dtypes = (out.dtype,) * problem.products
    return replace(problem, out=out, fusion=Fusion(IDENTITY, (), dtypes, problem.products))


def partial_sums(problem: Problem, splits: int) -> Matrix:
    out = problem.out
    return replace(out, dtype=problem.sum_dtype, stack=(splits, *out.stack[1:])).in_scratch()
