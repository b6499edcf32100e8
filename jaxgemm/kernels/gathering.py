"""Operands whose rows are gathered as they are loaded (tile/gather.cuh)."""

from jaxgemm.problem import Gather, Matrix, Problem, Ragged
from jaxgemm.target import CHUNK_BYTES

_MOST_ROWS = 2**31 - 1
_MOST_STRIDE_BYTES = 2**30


def refusal(problem: Problem) -> str | None:
    """Returns why no kernel can gather this problem's operands, if none can."""
    for side, (x, gather) in enumerate(zip((problem.a, problem.b), problem.gathers, strict=True)):
        if gather is None:
            continue
        along = Ragged.K if x.column_major else (Ragged.ROWS, Ragged.COLUMNS)[side]
        if not problem.is_ragged(along):
            return "only a ragged axis can be gathered"
        if x.bits < problem.bits or (x.bits == 8 and x.column_major):
            return "an operand that is expanded or transposed first cannot be gathered"
        if not (problem.a.aligned and problem.b.aligned) or x.inner * x.bits % (8 * CHUNK_BYTES):
            return f"rows are gathered only where all rows are multiples of {CHUNK_BYTES} bytes"
        if not can_address(gather, x):
            return "the source of its gathered rows is too large"
    return None


def can_address(gather: Gather, x: Matrix) -> bool:
    return gather.rows <= _MOST_ROWS and x.stride * x.dtype.itemsize <= _MOST_STRIDE_BYTES
