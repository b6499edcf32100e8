"""L2 hints: what passes through L2 once should not push out what is needed again."""

from typing import TYPE_CHECKING, NamedTuple

from jaxgemm.kernels import scheduling
from jaxgemm.problem import Matrix, Problem, Ragged, ceil_div
from jaxgemm.target import CACHE_LINE_BYTES, Target

if TYPE_CHECKING:
    from jaxgemm.kernels.sm90.config import Sm90Config

# Hopper's encodings of L2 eviction policies. The default is not what `createpolicy` makes of
# evict_normal, which halves the bandwidth of L2 hits.
_EVICT_NORMALLY, _EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48


class Policies(NamedTuple):
    a: int
    b: int


def of_operands(config: "Sm90Config", problem: Problem, target: Target) -> Policies:
    """Returns the policies for a problem, which must already be transposed if the kernel is."""
    l2, (rows, columns) = target.l2_bytes, config.own_span(problem)
    a_bytes, b_bytes = problem.a.nbytes, problem.b.nbytes * problem.products

    def streams(read_once: bool, own: int, other: int) -> bool:
        """With a result of more than a few megabytes, the hint costs more than it saves."""
        return read_once and own > l2 and other <= l2 // 2 and problem.out.nbytes <= l2 // 16

    groups = problem.groups.count if problem.groups else 1
    m = problem.m // groups if problem.is_ragged(Ragged.ROWS) else problem.m
    n = problem.n // groups if problem.is_ragged(Ragged.COLUMNS) else problem.n
    return Policies(
        _policy(streams(n <= columns, a_bytes, b_bytes)),
        _policy(streams(m <= rows, b_bytes, a_bytes) or _keeps_a(config, problem, target)),
    )


def of_result(
    config: "Sm90Config", problem: Problem, target: Target, result: Matrix, row_bytes: int
) -> int:
    """Returns the policy for a result that is stored in rows of this length."""
    # A cache line that leaves L2 half written costs memory a second visit.
    whole_lines = result.alignment == row_bytes == CACHE_LINE_BYTES
    streams = whole_lines and result.nbytes > target.l2_bytes
    return _policy(streams or _keeps_a(config, problem, target))


def _keeps_a(config: "Sm90Config", problem: Problem, target: Target) -> bool:
    """Says whether A can stay in L2 from wave to wave, but only if B and the result give way.

    In a single band of tiles, every wave reads all of A, and columns of B that no later one needs.
    """
    l2, span = target.l2_bytes, config.own_span(problem)
    if problem.groups or problem.symmetric or problem.batch * problem.slabs * config.splits > 1:
        return False
    wave = target.clusters(config.cluster) * config.blocks_per_sm(target)
    rows, columns = ceil_div(problem.m, span[0]), ceil_div(problem.n, span[1])
    is_one_band = rows == scheduling.rows_of_band(problem, target, *span, wave) > 1
    passing = problem.b.nbytes * problem.products + problem.written_bytes
    is_at_risk = l2 // 8 < problem.a.nbytes <= l2 // 3 and passing > l2
    return is_one_band and rows * columns > wave and is_at_risk


def _policy(streams: bool) -> int:
    return _EVICT_FIRST if streams else _EVICT_NORMALLY
