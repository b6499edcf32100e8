"""Finds the fastest of a peer's configs that gives the right result."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from bench.baselines import Baseline
from bench.check import Verdict
from bench.gemm import Gemm
from bench.pace import calls_per_burst
from bench.results import PeerResult, describe
from bench.storage import Operand
from jaxgemm.runtime import timing

_ROUNDS = 2


def winner(
    result: PeerResult,
    gemm: Gemm,
    configs: Mapping[str, Future[Baseline]],
    operand_sets: Sequence[Sequence[Operand]],
    check: Callable[[Any], Verdict],
) -> timing.Call | None:
    """Fills in all but the time. That is measured anew, because the least of several is lucky."""
    calls, errors = {}, {}
    for config, baseline in configs.items():
        try:
            call, out = baseline.result()(operand_sets)
            verdict = check(out)
        except Exception as error:
            result.failures[config] = describe(error)
            continue
        if verdict.complaint:
            result.failures[config] = verdict.complaint
        else:
            calls[config], errors[config] = call, verdict.error
    if not calls:
        result.reason = result.reason or "every config failed"
        return None
    try:
        times = timing.compare_us([*calls.values()], rounds=_ROUNDS, calls=calls_per_burst(gemm))
    except Exception as error:
        result.reason = describe(error)
        return None
    result.trials_us = dict(zip(calls, times, strict=True))
    _, best = min(zip(times, calls, strict=True))
    result.config, result.error = best, errors[best]
    return calls[best]
