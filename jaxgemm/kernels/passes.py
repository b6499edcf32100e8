"""The kernels that run before and after a GEMM of any family."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jaxgemm.kernels import arguments, fusion
from jaxgemm.kernels.arguments import WARP_SIZE, Buffers, cuda_type
from jaxgemm.problem import Matrix, Problem, ceil_div
from jaxgemm.runtime.launch import Argument, Integer, Launch
from jaxgemm.target import CACHE_LINE_BYTES, CHUNK_BYTES, Target

_THREADS = 128
_CHUNKS_PER_THREAD = 3
_REPACK_BLOCKS_PER_SM = 8
_TRANSPOSE_ROWS, _TRANSPOSE_THREADS = 128, 256
_MOST_CHUNKS_FOR_WARPS = 1024
_MOST_IDLE_BLOCKS, _IDLE_ROUNDS = 1024, 8


class Placed(NamedTuple):
    matrix: Matrix
    buffer: int  # The buffer of this number holds the matrix.


def launch(name: str, kernel: str, target: Target, definitions: str = "", **fields: Any) -> Launch:
    """Launches the type `kernel` of kernel/`name`.cuh. `fields` are the rest of the `Launch`."""
    definitions += f"using Kernel = {kernel};\n"
    return Launch(f"jaxgemm_{name}", target.arch, f"kernel/{name}.cuh", definitions, **fields)


def transpose(source: Placed, destination: Placed, target: Target) -> Launch:
    matrix = source.matrix
    across = ceil_div(matrix.inner * matrix.dtype.itemsize, CACHE_LINE_BYTES)
    tiles, grid = arguments.cell_grid(matrix, across, ceil_div(matrix.outer, _TRANSPOSE_ROWS))
    kernel = f"Transpose<{cuda_type(matrix)}, {_TRANSPOSE_ROWS}, {_TRANSPOSE_THREADS}>"
    return launch(
        "transpose",
        kernel,
        target,
        arguments={
            "grid": grid,
            "source": arguments.tensor(*source, const=True),
            "destination": arguments.tensor(*destination, const=False),
        },
        blocks=tiles,
        threads=_TRANSPOSE_THREADS,
        shared_bytes=_TRANSPOSE_ROWS * (CACHE_LINE_BYTES + CHUNK_BYTES),
    )


def repack(copies: Sequence[tuple[Placed, Placed]], target: Target) -> Launch:
    """Copies each source to its destination. All have elements of one size, so the kernel takes
    them all for the first one's dtype."""
    first, _ = copies[0]

    def retyped(placed: Placed) -> Placed:
        return Placed(replace(placed.matrix, dtype=first.matrix.dtype), placed.buffer)

    # A small copy waits on latency, which a thread meets again at each row's end.
    is_small = sum(source.matrix.nbytes for source, _ in copies) <= target.l2_bytes // 2
    per_thread = 1 if is_small else _CHUNKS_PER_THREAD
    jobs: list[Argument] = []
    total_blocks = 0
    for source, destination in copies:
        matrix = retyped(destination).matrix
        chunks, grid = arguments.chunk_grid(matrix, matrix.stride)
        blocks = ceil_div(chunks, _THREADS * per_thread)
        total_blocks += blocks
        jobs.append(
            {
                "blocks": Integer(blocks),
                "grid": grid,
                "source": arguments.tensor(*retyped(source), const=True),
                "destination": arguments.tensor(*retyped(destination), const=False),
            }
        )
    parameters = f"{cuda_type(matrix)}, {len(jobs)}, {_THREADS}, {per_thread}"
    return launch(
        "repack",
        f"Repack<{parameters}>",
        target,
        arguments={"job": jobs},
        blocks=total_blocks,
        blocks_per_sm=_REPACK_BLOCKS_PER_SM,
        threads=_THREADS,
    )


def reduce(
    problem: Problem, buffers: Buffers, partials: Sequence[Placed], target: Target, is_rare: bool
) -> Launch:
    """Makes the problem's results from each product's partial sums. A launch that `is_rare`
    mostly returns at once, which takes time for each block, so it has fewer blocks."""
    parts = partials[0].matrix
    chunks, grid = arguments.chunk_grid(replace(parts, stack=problem.out.stack), parts.inner)
    splits = parts.stack[0]
    # Few splits mean a large result, which needs many threads; many need many loads a thread.
    batch = 4 if splits <= 8 else 16
    lanes = reducing_lanes(problem, splits, chunks)
    blocks = ceil_div(chunks * lanes, _THREADS)
    rounds = _IDLE_ROUNDS if is_rare and blocks > _MOST_IDLE_BLOCKS else 1
    fused = fusion.fused(problem, buffers)
    types = ", ".join(map(cuda_type, problem.results))
    sums = f"{cuda_type(parts)}, {problem.products}"
    kernel = f"Reduce<{sums}, {_THREADS}, {lanes}, {batch}, {rounds}, Fused, {types}>"
    return launch(
        "reduce",
        kernel,
        target,
        fused.definitions,
        arguments={
            "grid": grid,
            "partials": [arguments.tensor(*placed, const=True) for placed in partials],
            "splits": Integer(splits),
            "fusion": fused.argument,
            "results": arguments.results(problem, buffers),
        },
        blocks=ceil_div(blocks, rounds),
        threads=_THREADS,
    )


def reducing_lanes(problem: Problem, splits: int, chunks: int) -> int:
    """Returns how many threads share the splits of a chunk. A tiny result has too few chunks to
    keep enough loads in flight otherwise."""
    most_for_one = 512 if problem.a.bits == 16 else 16
    return WARP_SIZE if splits > most_for_one and chunks <= _MOST_CHUNKS_FOR_WARPS else 1
