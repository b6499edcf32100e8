"""Which config computes a problem."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from jaxgemm.kernels import direct, plan
from jaxgemm.kernels.config import Config
from jaxgemm.problem import Problem
from jaxgemm.select import cost, direct_cost, tuned, workload
from jaxgemm.target import Target


def choose(problem: Problem, target: Target, family: str, batch_invariant: bool) -> Config:
    """The winner of `autotune` if there is one, and otherwise the cost model's favourite."""
    winner = tuned.winners(target).get(tuned.key(problem, family, batch_invariant))
    if winner and not plan.refusal(problem, winner, target, batch_invariant):
        return winner
    return favourite(problem, target, family, batch_invariant)


@functools.lru_cache(maxsize=4096)
def favourite(problem: Problem, target: Target, family: str, batch_invariant: bool) -> Config:
    times, config_at = _estimate(problem, target, family, batch_invariant)
    return config_at(int(times.argmin()))


def ranked(
    problem: Problem, target: Target, family: str, batch_invariant: bool
) -> Iterator[tuple[Config, float]]:
    """Every candidate with its estimated microseconds, fastest first."""
    times, config_at = _estimate(problem, target, family, batch_invariant)
    seen = set()
    for index in np.argsort(times, kind="stable"):
        config = config_at(int(index))
        if config not in seen:
            seen.add(config)
            yield config, float(times[index])


def _estimate(
    problem: Problem, target: Target, family: str, batch_invariant: bool
) -> tuple[np.ndarray, Callable[[int], Config]]:
    candidates = workload.candidates(problem, target, family, may_split=not batch_invariant)
    times = cost.estimate_us(candidates.workload, cost.fitted(family)).ravel()
    if batch_invariant or not direct_cost.applies(problem):
        return times, candidates.config

    def config_at(index: int) -> Config:
        is_direct = index >= len(times)
        return direct.CONFIGS[family][index - len(times)] if is_direct else candidates.config(index)

    return np.concatenate([times, direct_cost.estimate_us(problem, target)]), config_at
