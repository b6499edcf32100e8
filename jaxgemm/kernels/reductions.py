"""A reduction's part of a launch (tile/reduction/), and the pass that finishes it (combine.cuh).

The GEMM leaves a partial state for each line of the result and each span of the reduced axis.
`combine` then joins each line's states, in a fixed order.
"""

import math
from dataclasses import dataclass, replace

from jaxgemm.kernels import arguments, passes
from jaxgemm.kernels.arguments import cuda_bool
from jaxgemm.problem import Matrix, Problem, Ragged, Reducer, Reduction, ceil_div
from jaxgemm.runtime.launch import Argument, Integer, Launch, Pointer
from jaxgemm.target import WORD_BYTES, Target

MOST_SLOTS = 8192  # A block joins no more of one line. Longer lines take two passes.

_THREADS = 256
_SLOTS_A_THREAD = 8
_LINES_A_SECTOR = 8
_REDUCERS = {
    Reducer.SUM: "SumReducer<{}>",
    Reducer.MAX: "ExtremeReducer<{}, true>",
    Reducer.MIN: "ExtremeReducer<{}, false>",
    Reducer.ARGMAX: "IndexReducer<{}, true>",
    Reducer.ARGMIN: "IndexReducer<{}, false>",
    Reducer.LOGSUMEXP: "LogSumExpReducer",
}


@dataclass(frozen=True)
class States:
    """A reduction's states in memory, with a buffer for each word. Strides count words."""

    buffers: tuple[int, ...]
    shape: tuple[int, ...]  # The extents of the two batch axes, the slots and the lines.
    strides: tuple[int, ...]
    are_values: bool = False  # Whether each slot holds one value, and no state.

    @classmethod
    def of(cls, matrix: Matrix, reduction: Reduction, buffers: tuple[int, ...]) -> "States":
        """Views a matrix as slots along the reduced axis."""
        x = matrix if reduction.over_rows else matrix.transposed()
        return cls(buffers, x.shape[1:], x.strides[1:])

    @classmethod
    def packed(cls, problem: Problem, reduction: Reduction, slots: int) -> "States":
        """Lays out so many slots in scratch, which has yet to get its buffers."""
        lines = problem.n if reduction.over_rows else problem.m
        stacked = Matrix(reduction.dtype, slots, lines, False, lines, (1, *problem.out.stack[1:]))
        return cls((), stacked.shape[1:], stacked.packed(lines).strides[1:])

    @property
    def slots(self) -> int:
        return self.shape[2]

    @property
    def bytes_each(self) -> int:
        return math.prod(self.shape) * WORD_BYTES

    @property
    def argument(self) -> Argument:
        *batch, slot, line = (Integer(x, "long long") if x > 1 else x for x in self.strides)
        return {
            "words": [Pointer(x, "uint32_t*") for x in self.buffers],
            "slot_stride": slot,
            "line_stride": line,
            "batch_stride": [*batch],
        }


def is_ragged(problem: Problem, reduction: Reduction) -> bool:
    """Says whether the reduced axis is cut into groups. Some slots then stay unwritten."""
    return problem.is_ragged(Ragged.ROWS if reduction.over_rows else Ragged.COLUMNS)


def partial_states(problem: Problem, reduction: Reduction, span: int) -> States:
    """Lays out the states that a GEMM leaves, if each covers `span` of the reduced axis."""
    slots = ceil_div(problem.m if reduction.over_rows else problem.n, span)
    if problem.groups and is_ragged(problem, reduction):
        slots += problem.groups.count + 1
    return States.packed(problem, reduction, slots)


def partials(
    problem: Problem, reduction: Reduction, span: int, buffers: tuple[int, ...]
) -> tuple[str, Argument]:
    """Returns the C++ type `Partials`, and the argument of a sink that has them."""
    members = {
        "states": replace(partial_states(problem, reduction, span), buffers=buffers).argument,
        "rows": Integer(problem.m),
        "columns": Integer(problem.n),
        "slots_per_group": int(is_ragged(problem, reduction)),
    }
    kind = f"Partials<{_reducer(reduction)}, {cuda_bool(reduction.over_rows)}, {span}>"
    return kind, {"partials": members}


def combine(reduction: Reduction, source: States, destination: States, target: Target) -> Launch:
    """Shares the source's slots out among the destination's, and joins each share."""
    *batch, slots, lines = source.shape
    span = ceil_div(slots, destination.slots)
    own = _lines_a_block(lines, span)
    stack = Matrix(reduction.dtype, 1, 1, False, 1, (1, *batch))
    blocks, grid = arguments.cell_grid(stack, ceil_div(lines, own), destination.slots)
    return passes.launch(
        "combine",
        f"Combine<{_reducer(reduction)}, {cuda_bool(source.are_values)}, {own}, {_THREADS}>",
        target,
        arguments={
            "grid": grid,
            "lines": Integer(lines),
            "slots": Integer(slots),
            "span": Integer(span),
            "source": source.argument,
            "destination": destination.argument,
        },
        blocks=blocks,
        threads=_THREADS,
        shared_bytes=_THREADS * len(reduction.dtypes) * WORD_BYTES * (own < _THREADS),
    )


def emptying(reduction: Reduction, states: States, target: Target) -> Launch:
    """Fills every slot with the state of no values."""
    *batch, _, lines = states.shape
    return combine(reduction, replace(states, shape=(*batch, 0, lines)), states, target)


def _lines_a_block(lines: int, slots: int) -> int:
    """Many slots need many threads for each line. A block still reads whole sectors if it can."""
    if lines < _LINES_A_SECTOR and slots > _SLOTS_A_THREAD:
        return 1
    fitting = (x for x in (_THREADS, 32) if slots <= _THREADS // x * _SLOTS_A_THREAD)
    return next(fitting, _LINES_A_SECTOR)


def _reducer(reduction: Reduction) -> str:
    return _REDUCERS[reduction.reducer].format(arguments.cuda_type(reduction))
