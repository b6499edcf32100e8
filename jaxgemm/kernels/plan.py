"""The launches of one call, and the limits within which a config can have any."""

import math
from dataclasses import dataclass

from jaxgemm.kernels import float16_parts, float32_parts, gathering, in_parts, pieces
from jaxgemm.kernels.builder import Builder, partial_sums, splits_of
from jaxgemm.kernels.config import Config, TiledConfig
from jaxgemm.problem import Problem, Ragged, ceil_div
from jaxgemm.runtime.launch import Launch
from jaxgemm.settings import Options
from jaxgemm.target import CHUNK_BYTES, MIB, Target

MAX_PARTIAL_BYTES = 64 * MIB
# Kernels count rows, tiles and chunks in 32 bits, with room to step past the end.
_MAX_COUNT = 2**30
_MAX_BYTES = 2**40  # A tensor map's strides must be less.
_SMALLEST_TILE = 16
SHORTEST_SPLIT_K = 256  # A sum this short takes less time than a second kernel.


@dataclass(frozen=True)
class Plan:
    """Launches over the problem's buffers and then the scratch."""

    launches: tuple[Launch, ...]
    scratch_bytes: tuple[int, ...]
    gemm: Launch  # This is the launch that multiplies.


def too_large(problem: Problem) -> str | None:
    """Returns the limit that a problem passes, if a kernel might have to count too far."""
    partial_tiles = problem.groups.count if problem.groups else 0
    tile_rows = ceil_div(problem.m, _SMALLEST_TILE) + partial_tiles * problem.is_ragged(Ragged.ROWS)
    smallest_tiles = problem.batch * tile_rows * ceil_div(problem.n, _SMALLEST_TILE)
    chunks = [
        math.prod(x.stack) * x.outer * ceil_div(x.inner * x.dtype.itemsize, CHUNK_BYTES)
        for x in (problem.a, problem.b)
        if not x.aligned or problem.algorithm in float32_parts.SCHEMES
    ]
    counts = {
        "an axis": max(problem.m, problem.n, problem.k),
        "the number of steps of its sums": problem.k_blocks(_SMALLEST_TILE),
        "the number of tiles": smallest_tiles,
        "the number of 16-byte chunks to copy": max(chunks, default=0),
    }
    for name, count in counts.items():
        if count > _MAX_COUNT:
            return f"{name} exceeds 2^30"
    largest = max(x.span_bytes for x in (*problem.sources, *problem.results, *problem.copies))
    return "an array takes 1 TiB or more" if largest >= _MAX_BYTES else None


def refusal(problem: Problem, config: Config, target: Target, options: Options) -> str | None:
    """Returns why this config cannot compute the problem on this target, if it cannot."""
    if options.family not in (None, config.family):
        return f"it is of the {config.family} family, but the options ask for {options.family}"
    if config.family not in target.families:
        return f"{target.name} ({target.arch}) cannot run the {config.family} kernels"
    if options.batch_invariant and not config.keeps_bits:
        return "it sums K in its own way, which `batch_invariant` forbids"
    if any(problem.gathers) and not config.can_gather:
        return "it cannot gather rows as it loads them"
    if reason := gathering.refusal(problem):
        return reason
    if problem.groups and config.uses_parts(problem):
        return "it cannot multiply ragged groups in parts"
    if problem.is_ragged(Ragged.ROWS) and config.splits > 1:
        return "it cannot split K for ragged rows"
    if problem.quantizations and (reason := config.quantizing_refusal(problem, target)):
        return reason
    if config.uses_parts(problem):
        if options.batch_invariant:
            return "one extreme row changes how it sums all rows, which `batch_invariant` forbids"
        if problem.slabs > 1:
            return "it cannot multiply a sum over several axes in parts"
        problem = float32_parts.of_parts(problem)
    if splits_of(problem, config) > most_splits(problem):
        return f"its partial sums would take more than {MAX_PARTIAL_BYTES // MIB} MiB"
    return config.refusal(target) or config.problem_refusal(problem)


def build(
    problem: Problem,
    config: Config,
    target: Target,
    fallback: Config | None = None,
    spares_memory: bool = False,
) -> Plan:
    """Returns the plan. A config that multiplies in parts needs a `fallback` on the CUDA cores.

    With `spares_memory`, it may run in pieces, which are slower and share their scratch.
    """
    builder = Builder(problem, target)
    if config.uses_parts(problem):
        assert fallback, "nothing would multiply operands that are too large for parts"
        assert isinstance(config, TiledConfig), "only the tensor cores multiply in parts"
        cut = pieces.cut(problem, config, target, most_splits(problem)) if spares_memory else None
        tries_float16 = float16_parts.suits(cut.piece(problem, 0) if cut else problem, target)
        method = in_parts.Method(config, fallback, tries_float16 and config.takes_tile_lists)
        if cut:
            gemm = in_parts.multiply_in_pieces(builder, problem, cut, method)
        else:
            gemm = in_parts.multiply(builder, problem, builder.buffers, method)
    else:
        gemm = builder.multiply(problem, builder.buffers, config)
    launches = tuple(x.specialised() if config.fixed_shape else x for x in builder.launches)
    return Plan(launches, tuple(builder.scratch_bytes.values()), launches[gemm])


def most_splits(problem: Problem) -> int:
    if problem.is_ragged(Ragged.ROWS) or problem.quantizations:
        return 1
    room = MAX_PARTIAL_BYTES - (MIB if problem.groups else 0)  # The groups' table needs some too.
    return max(room // partial_bytes(problem), 1)


def partial_bytes(problem: Problem) -> int:
    """Returns the scratch that each split's partial sums take."""
    return problem.products * partial_sums(problem, 1).span_bytes
