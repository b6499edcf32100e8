"""The part of a kernel that block scales add (tile/scales.cuh)."""

import math

from jaxgemm.kernels.arguments import cuda_bool, cuda_type, divisor
from jaxgemm.kernels.config import Buffers
from jaxgemm.problem import Problem, Scales
from jaxgemm.runtime.launch import Argument, Integer, Pointer


def scaled_tile(tile: str, scales: Scales | None, rows: int, depth: int) -> str:
    """The C++ type of an operand's tile of this size, with its scales."""
    if scales is None:
        return tile
    parameters = cuda_type(scales), _run(scales, depth), cuda_bool(_is_uniform(scales, rows))
    return f"Scaled<{tile}, Scales<{', '.join(map(str, parameters))}>>"


def members(problem: Problem, buffers: Buffers) -> dict[str, Argument]:
    """Those of `GlobalOperands`."""
    sides = zip("ab", problem.scales, buffers.scales, (problem.m, problem.n), strict=True)
    return {
        f"{name}_scales": {
            "data": Pointer(buffer, f"const {cuda_type(scales)}*"),
            "rows": Integer(rows),
            "depth": Integer(problem.k),
            "block_rows": divisor(scales.block_rows),
            "block_depth": divisor(scales.block_depth),
            "row_stride": Integer(scales.row_stride),
            "depth_stride": Integer(scales.depth_stride),
            "batch_stride": [Integer(stride, "long long") for stride in scales.batch_strides],
        }
        for name, scales, buffer, rows in sides
        if scales is not None and buffer is not None
    }


def registers(scales: Scales | None, rows: int, depth: int, own_rows: int) -> int:
    """For a thread's own rows of a tile: their offsets, and three sets of scales."""
    if scales is None:
        return 0
    return (1 if _is_uniform(scales, rows) else own_rows) * (1 + 3 * depth // _run(scales, depth))


def _run(scales: Scales, depth: int) -> int:
    return math.gcd(scales.block_depth, depth) if scales.depth_stride else depth


def _is_uniform(scales: Scales, rows: int) -> bool:
    return scales.row_stride == 0 or scales.block_rows % rows == 0
