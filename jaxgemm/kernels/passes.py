"""The kernels that run before and after a GEMM of either family."""

from dataclasses import replace

from jaxgemm.kernels import arguments
from jaxgemm.kernels.arguments import cuda_type
from jaxgemm.problem import CHUNK_BYTES, Matrix, ceil_div
from jaxgemm.runtime.launch import Integer, Launch
from jaxgemm.target import Target

_THREADS = 128
_CHUNKS_PER_THREAD = 4

Placed = tuple[Matrix, int]  # A matrix, and the buffer that holds it.


def repack(source: Placed, destination: Placed, target: Target) -> Launch:
    matrix, _ = source
    chunks, grid = arguments.chunk_grid(matrix, CHUNK_BYTES // matrix.dtype.itemsize)
    return Launch(
        entry="jaxgemm_repack",
        arch=target.arch,
        header="kernel/repack.cuh",
        definitions=(
            f"using Kernel = Repack<{cuda_type(matrix)}, {_THREADS}, {_CHUNKS_PER_THREAD}>;\n"
        ),
        arguments={
            "grid": grid,
            "source": arguments.tensor(*source, const=True),
            "destination": arguments.tensor(*destination, const=False),
        },
        blocks=ceil_div(chunks, _THREADS * _CHUNKS_PER_THREAD),
        threads=_THREADS,
    )


def reduce(partials: Placed, result: Placed, target: Target) -> Launch:
    (parts, _), (out, _) = partials, result
    one_layer = replace(parts, stack=out.stack)
    chunks, grid = arguments.chunk_grid(one_layer, CHUNK_BYTES // parts.dtype.itemsize)
    return Launch(
        entry="jaxgemm_reduce",
        arch=target.arch,
        header="kernel/reduce.cuh",
        definitions=f"using Kernel = Reduce<{cuda_type(out)}, {_THREADS}>;\n",
        arguments={
            "grid": grid,
            "partials": arguments.tensor(*partials, const=True),
            "splits": Integer(parts.stack[0]),
            "out": arguments.tensor(*result, const=False),
        },
        blocks=ceil_div(chunks, _THREADS),
        threads=_THREADS,
    )
