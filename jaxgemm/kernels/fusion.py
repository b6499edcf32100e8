"""The part of a kernel that a fused function adds (tile/fusion.cuh), and results' subtiles."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxgemm.kernels import arguments
from jaxgemm.kernels.arguments import Buffers, cuda_bool, cuda_type
from jaxgemm.problem import Functor, Input, Matrix, Problem, Ragged, Reducer, Role
from jaxgemm.runtime.launch import Argument, Integer, Pointer
from jaxgemm.target import CACHE_LINE_BYTES, WORD_BYTES

IDENTITY = Functor("using Function = Identity;\n", instructions=0)

MOST_STAGED_INPUTS = 2  # More buffers would leave too little room for three stages.
_WIDEST_SUBTILE = 64
_PAIR_PITCH = 8  # A lane holds one pair of a row in this many columns.
# The registers that a pair of columns keeps from one result to the next, as in SwiGLU's gradient.
_KEPT_PER_PAIR = 6
_REDUCED_PER_PAIR = 2  # It keeps so many more for each reduction over rows, in float32.
# A reducer takes about this many instructions for an element.
_REDUCING = {Reducer.SUM: 1, Reducer.MAX: 2, Reducer.MIN: 2, Reducer.LOGSUMEXP: 7}
_REDUCING |= {Reducer.ARGMAX: 6, Reducer.ARGMIN: 6}
# Over rows, each word adds shuffles and the traffic of its partial states, worth this many.
_ACROSS_LANES = 12
_ROWS_OF_A_STATE = 16  # That is for a state of so many values.
_QUANTIZING = 7  # A quantized copy takes about this many instructions for an element.


class Instance(NamedTuple):
    definitions: str  # These define the type `Fused`.
    argument: Argument
    type: str  # This is what `Fused` stands for.


def fused(problem: Problem, buffers: Buffers, staged: Mapping[int, str] = {}) -> Instance:
    """Returns the fused function's part of a launch. `staged` maps the number of each input that
    comes through shared memory to its `Subtile`."""
    excess = problem.sum_exponent - problem.out.exponent
    types = [f"ScaledBack<Function, {problem.products}, {excess}>" if excess else "Function"]
    if problem.fusion and problem.fusion.has_roots:
        types = [f"TimesRoots<{types[0]}>"]
    inputs: list[Argument] = []
    for number, (x, buffer) in enumerate(zip(problem.inputs, buffers.of(Role.INPUT), strict=True)):
        if number in staged:
            types.append(f"StagedInput<{staged[number]}, {list(staged).index(number)}>")
            inputs.append({"tensor": arguments.tensor(_as_matrix(problem, x), buffer, const=True)})
        else:
            types.append(f"Input<{cuda_type(x)}, {cuda_bool(x.row_stride)}, {_along(problem, x)}>")
            inputs.append(_input(problem, x, buffer))
    functor = problem.fusion.functor if problem.fusion else IDENTITY
    separator = ",\n    "
    kind = f"Fusion<{separator.join(types)}>"
    return Instance(f"{functor.source}using Fused = {kind};\n", {"inputs": inputs}, kind)


def stageable(problem: Problem) -> list[int]:
    """Returns the inputs that are whole matrices, laid out as the results are, and all aligned."""

    def fits(x: Input) -> bool:
        step = x.row_stride if problem.out.column_major else x.column_stride
        return step == 1 and x.row_stride * x.column_stride > 1 and _as_matrix(problem, x).aligned

    if not problem.has_aligned_results:
        return []
    return [number for number, x in enumerate(problem.inputs) if fits(x)]


def subtile_width(problem: Problem) -> int:
    """Returns the columns in a subtile. Its widest dtype fills a shared row of 128 bytes."""
    dtypes = [x.dtype for x in problem.results] + [x.dtype for x in problem.quantizations]
    dtypes += [problem.inputs[i].dtype for i in stageable(problem)]
    return min([_WIDEST_SUBTILE, *(CACHE_LINE_BYTES // x.itemsize for x in dtypes)])


def clipped_store(subtile: str, result: Matrix, short_of_registers: bool = False) -> str:
    """Returns the C++ type of the store for a result whose rows are not aligned."""
    in_pairs = (
        result.dtype.itemsize == 2 and result.alignment >= WORD_BYTES and result.inner % 2 == 0
    )
    rows = "kClippedRows / 2" if short_of_registers else "kClippedRows"
    return f"ClippedStore<{subtile}, {rows}{', uint32_t' if in_pairs else ''}>"


def registers(problem: Problem) -> int:
    """Returns the registers that fusion adds to a thread, for the values of one subtile."""
    pairs = subtile_width(problem) // _PAIR_PITCH

    def holding(x: Input) -> int:
        words = max(2 * x.dtype.itemsize // WORD_BYTES, 1)  # A pair takes this many.
        return (2 if x.row_stride else 1) * (pairs * words if x.column_stride else 1)

    # Results leave one after the other, so what they share of a whole input's work is kept too.
    shares = len(problem.sinks) > 1 and any(x.row_stride * x.column_stride for x in problem.inputs)
    # A reduction's values take the accumulators' place, and only its states are new. Over rows,
    # each column has one, and another on its way from a partner.
    states = sum(len(x.dtypes) * (4 * pairs if x.over_rows else 1) for x in problem.reductions)
    kept = _KEPT_PER_PAIR + _REDUCED_PER_PAIR * sum(x.over_rows for x in problem.reductions)
    ways = (problem, problem.transposed()) if problem.symmetric else (problem,)
    return max(sum(map(holding, x.inputs)) for x in ways) + shares * kept * pairs + states


class Counts(NamedTuple):
    """What a fused function adds to the work on each element of a result."""

    instructions: float = 0
    row_loads: float = 0  # These read inputs that differ along a row, and that all rows share.
    staged_lines: float = 0
    scattered_loads: float = 0  # These read whole matrices that are not staged.
    row_states: float = 0  # These words are reduced along a row. `narrow_instructions` prices them.
    registers: float = 0  # These are counted for a thread, not for an element.


def counts(problem: Problem, stages_inputs: bool = False) -> Counts:
    """Returns the counts for a kernel that has the problem in this orientation."""
    if problem.fusion is None:
        return Counts()
    staged = stageable(problem)[:MOST_STAGED_INPUTS] if stages_inputs else []
    others = [x for number, x in enumerate(problem.inputs) if number not in staged]
    reducing = sum(
        _REDUCING[x.reducer] + x.over_rows * len(x.dtypes) * _ACROSS_LANES
        for x in problem.reductions
    )
    quantizing = _QUANTIZING * sum(len(x.over_rows) for x in problem.quantizations)
    return Counts(
        instructions=problem.fusion.functor.instructions + reducing + quantizing,
        row_loads=sum(x.column_stride > 0 and x.row_stride == 0 for x in others),
        staged_lines=sum(problem.inputs[i].dtype.itemsize for i in staged) / CACHE_LINE_BYTES,
        scattered_loads=sum(x.column_stride > 0 and x.row_stride > 0 for x in others),
        row_states=sum(len(x.dtypes) for x in problem.reductions if not x.over_rows),
        registers=registers(problem),
    )


def narrow_instructions(row_states: Any, columns: Any) -> Any:
    """Returns what an element's instructions grow by in a tile that is narrower than a subtile. A
    row's state then stands for few values, as a column's does for those of one strip."""
    further_states = np.maximum(1 / columns - 1 / _WIDEST_SUBTILE, 0)
    return row_states * further_states * _ROWS_OF_A_STATE * _ACROSS_LANES


def _as_matrix(problem: Problem, x: Input) -> Matrix:
    stride = x.column_stride if problem.out.column_major else x.row_stride
    return replace(problem.out, dtype=x.dtype, stride=stride, stack_strides=(0, *x.batch_strides))


def _along(problem: Problem, x: Input) -> str:
    if x.column_stride == 0:
        return "Along::kSame"
    is_even = math.gcd(problem.n, x.row_stride, *x.batch_strides) % 2 == 0
    is_even &= not problem.is_ragged(Ragged.COLUMNS)  # A group may start at an odd column.
    return "Along::kPairs" if x.column_stride == 1 and is_even else "Along::kStride"


def _input(problem: Problem, x: Input, buffer: int) -> Argument:
    def stride(value: int) -> Argument:
        """The compiler drops what is broadcast, and gives neighbours constant offsets."""
        return Integer(value, "long long") if value > 1 else value

    return {
        "data": Pointer(buffer, f"const {cuda_type(x)}*"),
        "rows": Integer(problem.m),
        "columns": Integer(problem.n),
        "row_stride": stride(x.row_stride),
        "column_stride": stride(x.column_stride),
        "batch_stride": list(map(stride, x.batch_strides)),
    }
