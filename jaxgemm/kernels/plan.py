"""A whole call: repack the operands, multiply, add up the splits. Only the middle is compulsory."""

import math
from dataclasses import dataclass, replace

import numpy as np

from jaxgemm.kernels import passes
from jaxgemm.kernels.config import Buffers, Config
from jaxgemm.problem import CHUNK_BYTES, LINE_BYTES, Matrix, Problem, ceil_div, round_up
from jaxgemm.runtime.launch import Launch
from jaxgemm.target import MIB, Target

MAX_PARTIAL_BYTES = 64 * MIB
# Kernels count rows, tiles and chunks in 32 bits, with room to step past the end.
_MAX_COUNT = 2**30
_SMALLEST_TILE = 16


@dataclass(frozen=True)
class Plan:
    """Launches over the buffers a, b, out and then the scratch."""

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
    partials = _partials(problem, config)
    if partials is not None and partials.span_bytes > MAX_PARTIAL_BYTES:
        return f"its partial sums would take more than {MAX_PARTIAL_BYTES // MIB} MiB"
    return config.refusal(target)


def build(problem: Problem, config: Config, target: Target) -> Plan:
    matrices, buffers = [problem.a, problem.b, problem.out], [0, 1, 2]
    scratch: list[Matrix] = []

    def divert(index: int, stand_in: Matrix) -> tuple[passes.Placed, passes.Placed]:
        """Gives the GEMM scratch in place of one of its matrices. Returns the old and the new."""
        old = matrices[index], buffers[index]
        matrices[index], buffers[index] = stand_in, len(buffers) + len(scratch)
        scratch.append(stand_in)
        return old, (stand_in, buffers[index])

    copies = [
        divert(index, padded(matrices[index]))
        for index, wanted in enumerate((config.repack_a, config.repack_b))
        if wanted and not matrices[index].aligned
    ]
    before = [passes.repack(copies, target)] if copies else []
    after = []
    if (partials := _partials(problem, config)) is not None:
        result, parts = divert(2, partials)
        after.append(passes.reduce(parts, result, target))
    gemm = config.launch(Problem(*matrices), target, Buffers(*buffers))
    return Plan((*before, gemm, *after), tuple(matrix.span_bytes for matrix in scratch), gemm)


def _partials(problem: Problem, config: Config) -> Matrix | None:
    blocks = problem.k_blocks(config.tile_k)
    splits = ceil_div(blocks, ceil_div(blocks, config.splits))  # So that none is empty.
    if splits == 1:
        return None
    return partial_sums(problem.out, splits)


def partial_sums(out: Matrix, splits: int) -> Matrix:
    return padded(replace(out, dtype=np.dtype(np.float32), stack=(splits, *out.stack[1:])))


def padded(matrix: Matrix) -> Matrix:
    """Lines start on cache lines, which TMA reads twice as fast, unless they are far shorter."""
    size = matrix.dtype.itemsize
    long = matrix.inner * size > LINE_BYTES // 2
    return matrix.packed(round_up(matrix.inner, (LINE_BYTES if long else CHUNK_BYTES) // size))
