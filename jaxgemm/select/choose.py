"""Which config computes a problem."""

import functools
from collections.abc import Iterator

import numpy as np

from jaxgemm.kernels import plan
from jaxgemm.kernels.config import Config
from jaxgemm.problem import Problem
from jaxgemm.select import cost, tuned, workload
from jaxgemm.target import Target


def choose(problem: Problem, target: Target, family: str, batch_invariant: bool) -> Config:
    """The winner of `autotune` if there is one, and otherwise the cost model's favourite."""
    winner = tuned.winners(target).get(tuned.key(problem, family, batch_invariant))
    if winner and not plan.refusal(problem, winner, target, batch_invariant):
        return winner
    return favourite(problem, target, family, batch_invariant)


@functools.lru_cache(maxsize=4096)
def favourite(problem: Problem, target: Target, family: str, batch_invariant: bool) -> Config:
    candidates, times = _estimate(problem, target, family, batch_invariant)
    return candidates.config(int(times.argmin()))


def ranked(
    problem: Problem, target: Target, family: str, batch_invariant: bool
) -> Iterator[tuple[Config, float]]:
    """Every candidate with its estimated microseconds, fastest first."""
    candidates, times = _estimate(problem, target, family, batch_invariant)
    seen = set()
    for index in np.argsort(times, kind="stable"):
        config = candidates.config(int(index))
        if config not in seen:
            seen.add(config)
            yield config, float(times[index])


def _estimate(
    problem: Problem, target: Target, family: str, batch_invariant: bool
) -> tuple[workload.Candidates, np.ndarray]:
    # Every config adds the steps of K in order, so only one that splits changes the bits.
    candidates = workload.candidates(problem, target, family, may_split=not batch_invariant)
    return candidates, cost.estimate_us(candidates.workload, cost.fitted(family)).ravel()
