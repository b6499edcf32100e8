"""Whether a symmetric product should be computed as one: from one triangle of its tiles."""

from dataclasses import replace

from jaxgemm.kernels import plan
from jaxgemm.problem import Problem
from jaxgemm.select.choose import fastest
from jaxgemm.settings import Options
from jaxgemm.target import Target

# Estimates err by a few percent, so a triangle must be estimated clearly faster.
_WORTHWHILE, _LEAST_SAVING_US = 0.95, 1


def settled(problem: Problem, target: Target, options: Options) -> Problem:
    """Returns the problem, which stays symmetric only if a kernel gains by that."""
    if problem.symmetric and not pays(problem, target, options):
        return replace(problem, symmetric=False)
    return problem


def pays(problem: Problem, target: Target, options: Options) -> bool:
    if plan.too_large(problem):
        return False
    half, whole = (fastest(replace(problem, symmetric=x), target, options) for x in (True, False))
    if half is None or whole is None:
        return False
    (config, us), (_, whole_us) = half, whole
    return config.mirrors(problem) and us < min(_WORTHWHILE * whole_us, whole_us - _LEAST_SAVING_US)
