"""A whole call: repack the operands, multiply, add up the splits. Only the middle is compulsory."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from jaxgemm.kernels import passes
from jaxgemm.kernels.config import Buffers, Config
from jaxgemm.kernels.fusion import IDENTITY
from jaxgemm.problem import CHUNK_BYTES, LINE_BYTES, Fusion, Matrix, Problem, ceil_div, round_up
from jaxgemm.runtime.launch import Launch
from jaxgemm.target import MIB, Target

MAX_PARTIAL_BYTES = 64 * MIB
# Kernels count rows, tiles and chunks in 32 bits, with room to step past the end.
_MAX_COUNT = 2**30
_SMALLEST_TILE = 16


@dataclass(frozen=True)
class Plan:
    """Launches over the problem's buffers and then the scratch."""

    launches: tuple[Launch, ...]
    scratch_bytes: tuple[int, ...]
    gemm: Launch  # The one of them that multiplies.


def too_large(problem: Problem) -> bool:
    smallest_tiles = (
        problem.batch * ceil_div(problem.m, _SMALLEST_TILE) * ceil_div(problem.n, _SMALLEST_TILE)
    )
    chunks = [
        math.prod(x.stack) * x.outer * ceil_div(x.inner * x.dtype.itemsize, CHUNK_BYTES)
        for x in (problem.a, problem.b)
        if not x.aligned
    ]
    counts = (
        problem.m,
        problem.n,
        problem.k,
        problem.k_blocks(_SMALLEST_TILE),
        smallest_tiles,
        *chunks,
    )
    return max(counts) > _MAX_COUNT


def refusal(problem: Problem, config: Config, target: Target, batch_invariant: bool) -> str | None:
    """Why this config cannot compute the problem on this target, if it cannot."""
    if config.family not in target.families:
        return f"{target.name} ({target.arch}) cannot run the {config.family} kernels"
    if batch_invariant and not config.keeps_bits:
        return "it sums K in its own way, which `batch_invariant` forbids"
    if _splits(problem, config) > most_splits(problem):
        return f"its partial sums would take more than {MAX_PARTIAL_BYTES // MIB} MiB"
    return config.refusal(target) or config.problem_refusal(problem)


def build(problem: Problem, config: Config, target: Target) -> Plan:
    numbers = itertools.count()

    def take(count: int) -> tuple[int, ...]:
        return tuple(itertools.islice(numbers, count))

    a_buffer, b_buffers = next(numbers), take(problem.products)
    scales = tuple(x and next(numbers) for x in problem.scales)
    inputs, results = take(len(problem.inputs)), take(len(problem.results))
    buffers = Buffers(a_buffer, b_buffers, inputs, results, scales)
    scratch: list[Matrix] = []
    copies: list[tuple[passes.Placed, passes.Placed]] = []

    def allocate(matrix: Matrix, count: int) -> tuple[int, ...]:
        scratch.extend([matrix] * count)
        return take(count)

    def repacked(
        matrix: Matrix, sources: tuple[int, ...], wanted: bool
    ) -> tuple[Matrix, tuple[int, ...]]:
        if not wanted or matrix.aligned:
            return matrix, sources
        copy = padded(matrix)
        destinations = allocate(copy, len(sources))
        copies.extend(((matrix, x), (copy, y)) for x, y in zip(sources, destinations, strict=True))
        return copy, destinations

    a, (a_buffer,) = repacked(problem.a, (buffers.a,), config.repack_a)
    b, b_buffers = repacked(problem.b, buffers.b, config.repack_b)
    inner, inner_buffers = replace(problem, a=a, b=b), buffers._replace(a=a_buffer, b=b_buffers)
    before = [passes.repack(copies, target)] if copies else []
    after = []
    if (splits := _splits(problem, config)) > 1:
        inner = _unreduced(inner, splits)
        partials = allocate(inner.out, problem.products)
        inner_buffers = inner_buffers._replace(inputs=(), results=partials)
        after.append(passes.reduce(problem, buffers, [(inner.out, x) for x in partials], target))
    gemm = config.launch(inner, target, inner_buffers)
    launches = tuple(x.specialised() if config.fixed_shape else x for x in (*before, gemm, *after))
    return Plan(launches, tuple(matrix.span_bytes for matrix in scratch), launches[len(before)])


def most_splits(problem: Problem) -> int:
    return max(MAX_PARTIAL_BYTES // partial_bytes(problem), 1)


def partial_bytes(problem: Problem) -> int:
    """Of one split."""
    return problem.products * _partial_sums(problem.out, 1).span_bytes


def _splits(problem: Problem, config: Config) -> int:
    blocks = problem.k_blocks(config.tile_k)
    return ceil_div(blocks, ceil_div(blocks, config.splits))  # So that none is empty.


def _unreduced(problem: Problem, splits: int) -> Problem:
    """The problem whose results are each product's partial sums."""
    out = _partial_sums(problem.out, splits)
    dtypes = (out.dtype,) * problem.products
    return replace(problem, out=out, fusion=Fusion(IDENTITY, (), dtypes, problem.products))


def _partial_sums(out: Matrix, splits: int) -> Matrix:
    return padded(replace(out, dtype=np.dtype(np.float32), stack=(splits, *out.stack[1:])))


def padded(matrix: Matrix) -> Matrix:
    """Lines start on cache lines, which TMA reads twice as fast, unless they are far shorter."""
    size = matrix.dtype.itemsize
    long = matrix.inner * size > LINE_BYTES // 2
    stride = round_up(matrix.inner, (LINE_BYTES if long else CHUNK_BYTES) // size)
    return replace(matrix.packed(stride), padded=True)
