"""Finds the weights that best explain the timings, and choose best. All problems count alike.

The loss has three parts for each problem: the errors of its estimates against each other, their
common error, and the regret of its choice. Levenberg-Marquardt steps minimise it.
"""

from typing import NamedTuple

import numpy as np

from jaxgemm.kernels.cost.model import Weights
from tools.fit.samples import Samples

_CONTENDING = 7  # A config counts e times less for each seventh by which it trails the best.
_NOISE, _COMMON_NOISE = 0.02, 0.05  # Larger errors count by their size, and not by their square.
_COMMON_WEIGHT, _REGRET_WEIGHT = 0.2, 2.5
_SOFTNESS = 0.007  # A choice has no gradient, so each config gets odds that fall at this scale.
_PRIOR_WEIGHT = 2e-5  # This holds a weight that the data say nothing about where it started.
_STEPS, _TRIES, _DIFFERENCE = 12, 8, 1e-5


class _Point(NamedTuple):
    logs: np.ndarray  # The fit is in logarithms, so that every weight stays positive.
    estimates: np.ndarray
    relative: np.ndarray
    common: np.ndarray
    odds: np.ndarray
    regret: np.ndarray
    loss: float


class _Fit:
    def __init__(self, data: Samples, start: Weights) -> None:
        self.data, self.start = data, np.log(start)
        self.lags = np.log(data.us / data.least(data.us)[data.problem])
        self.shares = self._shares(np.exp(-_CONTENDING * self.lags))

    def at(self, logs: np.ndarray) -> _Point:
        data, estimates = self.data, self._estimates(logs)
        errors = estimates - np.log(data.us)
        common = data.total(errors * self.shares)
        relative = errors - common[data.problem]
        ranks = estimates + ~data.is_offered
        odds = self._shares(np.exp((data.least(ranks)[data.problem] - ranks) / _SOFTNESS))
        regret = data.total(odds * self.lags)
        each = data.total(self.shares * np.hypot(relative, _NOISE))
        each += _COMMON_WEIGHT * np.hypot(common, _COMMON_NOISE) + _REGRET_WEIGHT * regret
        loss = each.mean() + _PRIOR_WEIGHT * np.sum(np.square(logs - self.start))
        return _Point(logs, estimates, relative, common, odds, regret, loss)

    def derivatives(self, x: _Point) -> tuple[np.ndarray, np.ndarray]:
        """Returns the loss's gradient, and a positive stand-in for its Hessian."""
        data, nudges = self.data, _DIFFERENCE * np.eye(len(x.logs))
        slopes = (
            np.array([self._estimates(x.logs + y) - x.estimates for y in nudges]).T / _DIFFERENCE
        )
        common = data.total(slopes * self.shares[:, None])
        relative = slopes - common[data.problem]
        rivalry = slopes - data.total(slopes * x.odds[:, None])[data.problem]
        by_relative = self.shares / np.hypot(x.relative, _NOISE)
        by_common = _COMMON_WEIGHT / np.hypot(x.common, _COMMON_NOISE)
        pulls = _REGRET_WEIGHT * x.odds * (x.regret[data.problem] - self.lags) / _SOFTNESS
        gradient = (by_relative * x.relative) @ relative + (by_common * x.common) @ common
        gradient += pulls @ slopes
        hessian = relative.T * by_relative @ relative + common.T * by_common @ common
        hessian += rivalry.T * (abs(pulls) / _SOFTNESS / 3) @ rivalry
        count, prior = len(data.starts), 2 * _PRIOR_WEIGHT
        return (
            gradient / count + prior * (x.logs - self.start),
            hessian / count + prior * np.eye(len(x.logs)),
        )

    def _estimates(self, logs: np.ndarray) -> np.ndarray:
        return np.log(self.data.estimates(Weights(*np.exp(logs))))

    def _shares(self, values: np.ndarray) -> np.ndarray:
        return values / self.data.total(values)[self.data.problem]


def fit(data: Samples, start: Weights, steps: int = _STEPS) -> Weights:
    problem = _Fit(data, start)
    best, damping = problem.at(problem.start), 1e-3
    for _ in range(steps):
        gradient, hessian = problem.derivatives(best)
        for _ in range(_TRIES):
            step = np.linalg.solve(hessian + damping * np.eye(len(gradient)), -gradient)
            tried = [problem.at(best.logs + length * np.clip(step, -1, 1)) for length in (1, 2)]
            if (better := min(tried, key=lambda x: x.loss)).loss < best.loss:
                best, damping = better, damping / 4
                break
            damping *= 5
        else:
            break
    return Weights(*(float(f"{weight:.3g}") for weight in np.exp(best.logs)))
