"""Whether a kernel should expand quantized weights, or XLA should widen them once beforehand.

A kernel expands the weights again for each tile. So at many rows, a pass over them costs less.
"""

from dataclasses import replace

from jaxgemm.kernels.cost import model
from jaxgemm.problem import Problem
from jaxgemm.select.choose import fastest
from jaxgemm.settings import Options
from jaxgemm.target import Target

_WORTH_MEMORY = 0.9  # A copy that the program did not ask for must be estimated clearly faster.
_BEYOND_A_TIE = 0.97


def objection(
    problem: Problem,
    target: Target,
    options: Options,
    written: Problem | None = None,
    more_us: float = 0,
) -> str | None:
    """Returns why the weights should be widened first, if they should.

    If the user's program has the wide product `written`, any gain counts. Otherwise the weights
    are narrow to spare memory, and stay so with wgmma, which hides most of their expansion.
    `more_us` is the time of any other kernel that only the narrow weights need.
    """
    may_widen = written or target.default_family == "sm80"
    if not (problem.has_weights and may_widen) or options.family or options.batch_invariant:
        return None
    wide = written or _widened(problem)
    expanding, dense = (fastest(x, target, options) for x in (problem, wide))
    if expanding is None or dense is None:
        return None
    limit_us = (expanding[1] + more_us) * (_BEYOND_A_TIE if written else _WORTH_MEMORY)
    is_slower = dense[1] + widening_us(problem, wide, target) < limit_us
    return "its weights meet so many rows that widening them first is faster" if is_slower else None


def widening_us(problem: Problem, wide: Problem, target: Target) -> float:
    weights = min(problem.a, problem.b, key=lambda x: x.bits)
    return model.pass_us(weights.nbytes * (1 + wide.bits / weights.bits), target)


def _widened(problem: Problem) -> Problem:
    dtype = max(problem.a, problem.b, key=lambda x: x.bits).dtype
    a, b = (replace(x, dtype=dtype) for x in (problem.a, problem.b))
    return replace(problem, a=a, b=b, scales=(None, None))
