"""Which config computes a problem."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from jaxgemm.kernels import plan
from jaxgemm.kernels.config import Config
from jaxgemm.problem import Problem
from jaxgemm.select import cost, direct_cost, tuned, workload
from jaxgemm.target import Target

# A kernel that knows its shape starts about 0.7 us sooner, but every shape must be compiled.
_FIXED_SHAPE_BELOW_US = 100


def choose(
    problem: Problem, target: Target, family: str | None, batch_invariant: bool
) -> Config | None:
    """The winner of `autotune` if there is one, and otherwise the cost model's favourite.

    Without a `family`, any will do. None if no kernel can compute the problem.
    """
    family = family or target.default_family
    assert family
    winner = tuned.winners(target).get(tuned.key(problem, family, batch_invariant))
    if winner and not plan.refusal(problem, winner, target, batch_invariant):
        return _finished(winner, problem, target)
    return favourite(problem, target, family, batch_invariant)


@functools.lru_cache(maxsize=4096)
def favourite(problem: Problem, target: Target, family: str, batch_invariant: bool) -> Config:
    times, config_at = _estimate(problem, target, family, batch_invariant)
    return _finished(config_at(int(times.argmin())), problem, target)


def ranked(
    problem: Problem, target: Target, family: str, batch_invariant: bool
) -> Iterator[tuple[Config, float]]:
    """Every candidate with its estimated microseconds, fastest first."""
    times, config_at = _estimate(problem, target, family, batch_invariant)
    seen = set()
    for index in np.argsort(times, kind="stable")[: np.isfinite(times).sum()]:
        config = config_at(int(index))
        if config not in seen:
            seen.add(config)
            yield _finished(config, problem, target), float(times[index])


def _finished(config: Config, problem: Problem, target: Target) -> Config:
    least_us = max(
        problem.flops / (target.sm_flops_per_us * target.sm_count),
        (problem.a.nbytes + problem.b.nbytes + problem.out.nbytes) / target.bytes_per_us,
    )
    return replace(config, fixed_shape=least_us < _FIXED_SHAPE_BELOW_US)


def _estimate(
    problem: Problem, target: Target, family: str, batch_invariant: bool
) -> tuple[np.ndarray, Callable[[int], Config]]:
    candidates = workload.candidates(problem, target, family, may_split=not batch_invariant)
    estimates = cost.estimate_us(candidates.workload, cost.fitted(family))
    times = np.where(candidates.usable, estimates, np.inf).ravel()
    if batch_invariant or not direct_cost.applies(problem):
        return times, candidates.config

    direct_configs, direct_times = direct_cost.candidates(problem, target, family)

    def config_at(index: int) -> Config:
        is_direct = index >= len(times)
        return direct_configs[index - len(times)] if is_direct else candidates.config(index)

    return np.concatenate([times, direct_times]), config_at
