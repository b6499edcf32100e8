"""When an unaligned result leaves by bulk copies of whole strips (block/epilogue/run_store.cuh)."""

from jaxgemm.kernels import fusion
from jaxgemm.kernels.arguments import cuda_type, template
from jaxgemm.kernels.config import PANEL, STRIP_ROWS
from jaxgemm.problem import Problem, ceil_div
from jaxgemm.target import CHUNK_BYTES, KIB

REGISTERS = 64  # With fewer to spare, a consumer spills once a function is fused.
_ELEMENT_BYTES = 2
_BUFFER_BYTES_PER_WARP = 2 * KIB
_LONGEST_K = 512  # A longer sum hides its stores, and misses the stage that the buffers take.


def suits(problem: Problem, columns: int) -> bool:
    """Says whether to store in runs, for a problem as the kernel sees it and tiles so wide.

    A strip of a longer row would be a run for each row, and those are no faster than a clipped
    store. Nor is a run of a single subtile.
    """
    if len(problem.sinks) > 1 or not problem.results or problem.symmetric:
        return False
    (result,) = problem.results
    if result.aligned or result.column_major or result.dtype.itemsize != _ELEMENT_BYTES:
        return False
    is_one_run = PANEL < result.inner == result.stride <= columns
    return is_one_run and problem.k * problem.slabs <= _LONGEST_K


def buffers(columns: int) -> int:
    """Returns how many staging buffers a warp needs for a strip."""
    return ceil_div(STRIP_ROWS * columns * _ELEMENT_BYTES + CHUNK_BYTES, _BUFFER_BYTES_PER_WARP)


def sink(problem: Problem, columns: int) -> str:
    """Returns the sink's C++ type."""
    dtype = cuda_type(problem.results[0])
    return template("RunStore", dtype, fusion.subtile_width(problem), columns)
