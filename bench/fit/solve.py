"""Finds the weights that best explain measurements."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from bench.fit.problems import problem_of
from bench.gemm import Gemm
from jaxgemm.select.cost import Weights, estimate_us
from jaxgemm.select.workload import Workload, candidates
from jaxgemm.target import Target

_ABSOLUTE_WEIGHT = 0.25  # Only the order within a problem decides a choice.
_PRIOR_WEIGHT = 0.02  # Holds a weight that the data say nothing about where it started.
_NOISE = 0.03


class Samples(NamedTuple):
    """An entry for each measured config that is still a candidate."""

    gemms: list[Gemm]
    problem: np.ndarray  # An index into `gemms`.
    workload: Workload
    us: np.ndarray
    configs: list[Any]

    def best_us(self) -> np.ndarray:
        best = np.full(len(self.gemms), np.inf)
        np.minimum.at(best, self.problem, self.us)
        return best


def samples(records: Iterable[dict[str, Any]], target: Target, family: str) -> Samples:
    measured: dict[Gemm, dict[tuple[Any, ...], float]] = defaultdict(dict)
    for record in records:
        if record["family"] == family:
            key = tuple(record["config"].values())
            measured[Gemm(**record["gemm"])][key] = sum(record["kernel_us"])

    rows = []
    for number, (gemm, times) in enumerate(measured.items()):
        found = candidates(problem_of(gemm), target, family, may_split=True)
        columns = np.array([np.broadcast_to(x, found.shape).ravel() for x in found.workload], float)
        for index, column in enumerate(columns.T):
            config = found.config(index)
            if us := times.pop(tuple(vars(config).values()), None):
                rows.append((number, column, us, asdict(config)))
    problem, counts, us_column, configs = zip(*rows, strict=True)
    workload = Workload(*np.array(counts).T)
    return Samples(list(measured), np.array(problem), workload, np.array(us_column), list(configs))


def fit(data: Samples) -> Weights:
    start = np.log(Weights())  # In logarithms, so that every weight stays positive.
    # Configs that are far from the best only need to stay so.
    importance = (data.best_us()[data.problem] / data.us) ** 3
    totals = np.bincount(data.problem, importance)

    def residuals(logs: np.ndarray) -> np.ndarray:
        errors = np.log(estimate_us(data.workload, Weights(*np.exp(logs))) / data.us)
        common = (np.bincount(data.problem, errors * importance) / totals)[data.problem]
        relative = errors - (1 - _ABSOLUTE_WEIGHT) * common
        return np.concatenate([relative * np.sqrt(importance), _PRIOR_WEIGHT * (logs - start)])

    solution = least_squares(residuals, start, loss="soft_l1", f_scale=_NOISE)
    return Weights(*(float(f"{weight:.4g}") for weight in np.exp(solution.x)))


def choices(data: Samples, weights: Weights) -> np.ndarray:
    """For each problem, the index of the measured config that the model would choose."""
    order = np.lexsort((estimate_us(data.workload, weights), data.problem))
    return order[np.unique(data.problem[order], return_index=True)[1]]
