"""The part of a kernel that a fused function adds (tile/fusion.cuh), and the pieces of results."""

import math
from typing import NamedTuple

from jaxgemm.kernels.arguments import cuda_bool, cuda_type
from jaxgemm.kernels.config import Buffers
from jaxgemm.problem import LINE_BYTES, Functor, Input, Problem
from jaxgemm.runtime.launch import Argument, Integer, Pointer

IDENTITY = Functor("using Function = Identity;\n", instructions=0)

_WIDEST_PIECE = 64
_PAIR_PITCH = 8  # A lane holds one pair of a row in this many columns.
_REGISTER_BYTES = 4


class Fused(NamedTuple):
    definitions: str  # Of the type `Fused`.
    argument: Argument


def fused(problem: Problem, buffers: Buffers) -> Fused:
    functor = problem.fusion.functor if problem.fusion else IDENTITY
    types = "".join(
        f",\n    Input<{cuda_type(x)}, {cuda_bool(x.row_stride)}, Along::{_along(problem, x)}>"
        for x in problem.inputs
    )
    inputs = [
        _input(problem, x, buffer) for x, buffer in zip(problem.inputs, buffers.inputs, strict=True)
    ]
    return Fused(f"{functor.source}using Fused = Fusion<Function{types}>;\n", {"inputs": inputs})


def piece_width(problem: Problem) -> int:
    """The columns in a piece of each result: one line of shared memory, for the widest dtype."""
    return min(_WIDEST_PIECE, *(LINE_BYTES // x.dtype.itemsize for x in problem.results))


def registers(problem: Problem) -> int:
    """How many more a thread needs than for a plain GEMM: mainly for the inputs of one piece."""
    if problem.fusion is None:
        return 0
    pairs = piece_width(problem) // _PAIR_PITCH

    def holding(x: Input) -> int:
        pair = max(2 * x.dtype.itemsize // _REGISTER_BYTES, 1)
        return (2 if x.row_stride else 1) * (pairs * pair if x.column_stride else 1)

    return sum(map(holding, problem.inputs))


def _along(problem: Problem, x: Input) -> str:
    if x.column_stride == 0:
        return "kSame"
    is_even = math.gcd(problem.n, x.row_stride, *x.batch_strides) % 2 == 0
    return "kPairs" if x.column_stride == 1 and is_even else "kStride"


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
