"""Chooses the config for a problem by asking each kind of kernel, and plans its launches."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxgemm.kernels import float32_parts, gathering, plan
from jaxgemm.kernels.config import Candidates, Config
from jaxgemm.kernels.cost import model
from jaxgemm.kernels.cost.demand import Demand, joined
from jaxgemm.kernels.registry import KINDS
from jaxgemm.problem import Algorithm, Problem, Ragged
from jaxgemm.select import exactness, tuning_file
from jaxgemm.settings import Options
from jaxgemm.target import TENSOR_FAMILIES, Target

_LONGEST_FIXED_US = 100
_WIDTHS = range(64, 2**16, 64)  # A network's layers usually have one of these widths.
_ROUND_BITS = 5  # Up to 16 sizes are round between one power of two and the next.


class Choice(NamedTuple):
    """A config, and the launches that it makes for a problem."""

    config: Config
    plan: plan.Plan
    latency_us: float | None  # This is the plan's time, if XLA schedules collectives around it.


def plan_for(
    problem: Problem,
    target: Target,
    options: Options,
    config: Config | None = None,
    beside_collectives: bool = False,
    spares_memory: bool = False,
) -> Choice | str:
    """Plans a problem with the user's config or the best one, or says why no kernel covers it."""
    if reason := plan.too_large(problem) or gathering.refusal(problem):
        return reason
    config = config or chooser.get()(problem, target, options)
    if config is None:
        return f"no {f'{options.family} ' if options.family else ''}kernel covers {problem}"
    if reason := refusal(config, problem, target, options):
        raise ValueError(
            f"jaxgemm cannot use this config for {problem}: {reason}. Leave `config` out, or take "
            "one that `explain` gives for this problem and target."
        )
    if config.fixed_shape:  # A short problem's config must not compile each shape of all others.
        config = finished(config, problem, target)
    us = None
    if beside_collectives:
        us = _latency_us(problem, config, target)
        config = config.beside_collectives(problem, target, us)
    return Choice(config, build(problem, config, target, spares_memory), us)


def build(
    problem: Problem, config: Config, target: Target, spares_memory: bool = False
) -> plan.Plan:
    """Returns a config's plan. Operands too large for parts fall back on the CUDA cores' best."""
    fallback = None
    if config.uses_parts(problem):
        whole = replace(problem, algorithm=Algorithm.HIGHEST)
        if best := fastest(whole, target, Options(family="simt")):
            fallback, _ = best
    return plan.build(problem, config, target, fallback, spares_memory)


def choose(problem: Problem, target: Target, options: Options) -> Config | None:
    """Returns the winner of `autotune` if there is one, and otherwise the cost model's favourite.

    Among several saved winners, the cost model picks. None means that no kernel covers the problem.
    """
    situation = problem, target, options
    saved = tuning_file.winners(target, tuning_file.key(*situation))
    admitted = [finished(x, problem, target) for x in saved if not refusal(x, *situation)]
    if len(admitted) > 1:
        return next((x for x, _ in ranked(*situation) if x in admitted), admitted[0])
    if admitted:
        return admitted[0]
    best = fastest(*situation)
    return best[0] if best else None


Chooser = Callable[[Problem, Target, Options], Config | None]
# This picks the config wherever the user gives none. Tests set it, to reach derivatives too.
chooser: ContextVar[Chooser] = ContextVar("chooser", default=choose)


def refusal(config: Config, problem: Problem, target: Target, options: Options) -> str | None:
    """Returns why a saved winner or a user's config may not compute the problem, if it may not."""
    reason = plan.refusal(problem, config, target, options)
    return reason or exactness.refusal(problem, config, target, options)


@functools.lru_cache(maxsize=4096)
def fastest(problem: Problem, target: Target, options: Options) -> tuple[Config, float] | None:
    """Returns the cost model's favourite, with its microseconds."""
    return next(ranked(problem, target, options, only_best=True), None)


def ranked(
    problem: Problem, target: Target, options: Options, only_best: bool = False
) -> Iterator[tuple[Config, float]]:
    """Yields every candidate that is exact enough, with its microseconds, fastest first.

    With `only_best`, it may leave out a kind that cannot come first.
    """
    found, times = _estimates(problem, target, options, only_best)
    starts = np.cumsum([0, *(len(x.numbers) for x in found)])
    yielded, may_be_refused = set(), any(problem.gathers) or problem.quantizations
    for index in np.argsort(times, kind="stable"):
        kind = np.searchsorted(starts, index, side="right") - 1
        config = found[kind].config(int(index - starts[kind]))
        if may_be_refused and plan.refusal(problem, config, target, options):
            continue
        if config not in yielded and not exactness.refusal(problem, config, target, options):
            yielded.add(config)
            yield finished(config, problem, target), float(times[index])


def _estimates(
    problem: Problem, target: Target, options: Options, only_best: bool
) -> tuple[list[Candidates], np.ndarray]:
    """Returns the candidates of each kind that has any, and the microseconds of them all."""

    def offered(family: str, is_wanted: Callable[[type[Config]], bool]) -> list[Candidates]:
        own = replace(options, family=family)
        able = (x for x in KINDS if x.can_quantize or not problem.quantizations)
        kinds = (x for x in able if family in x.families and x.applies(problem, own))
        return [
            y for x in kinds if is_wanted(x) and (y := x.candidates(problem, target, own)).configs
        ]

    family = options.family or target.default_family
    has_tensor_cores = family in TENSOR_FAMILIES and _suits_tensor_cores(problem, options)
    found = offered(str(family), lambda _: has_tensor_cores)
    times = _estimate_us(found, problem, target)
    # Which kind of core multiplies must not depend on the sizes, if the bits must not.
    if options.family in TENSOR_FAMILIES or (found and options.batch_invariant):
        return found, times

    def may_win(kind: type[Config]) -> bool:
        if not (kind.rivals_tensor_cores or _asks_for_cuda_cores(problem, options)):
            return False
        least = only_best and found and kind.least_demand(problem, target)
        return not least or model.estimate_us(least, target) < times.min()

    others = offered("simt", may_win)
    return found + others, np.concatenate([times, _estimate_us(others, problem, target)])


def _estimate_us(found: Sequence[Candidates], problem: Problem, target: Target) -> np.ndarray:
    def demand(candidates: Candidates) -> Demand:
        first = candidates.configs[0]
        is_fixed = _is_worth_own_kernel(first, problem, target)
        return first.demand(problem, target, candidates)._replace(fixed_shape=is_fixed)

    demands = [*map(demand, found)]
    return model.estimate_us(joined(demands), target) if demands else np.zeros(0)


def _suits_tensor_cores(problem: Problem, options: Options) -> bool:
    """Says whether any candidate for the tensor cores can pass, which spares refusing thousands."""
    must_stay_whole = options.batch_invariant or problem.groups or problem.slabs > 1
    lacks_parts = must_stay_whole and problem.algorithm in float32_parts.SCHEMES
    is_inexact = exactness.rules_out_tensor_cores(problem, options)
    return not (problem.algorithm == Algorithm.FMA or lacks_parts or is_inexact)


def _asks_for_cuda_cores(problem: Problem, options: Options) -> bool:
    if options.family or problem.algorithm in (Algorithm.FMA, *float32_parts.SCHEMES):
        return True
    return not options.batch_invariant and exactness.forbids_tf32(problem)


def finished(config: Config, problem: Problem, target: Target) -> Config:
    """Returns the config with the choices that are not estimated or tuned: `fixed_shape`, and how
    the tiles of ragged rows are dealt."""
    if problem.is_ragged(Ragged.ROWS):
        config = config.balanced(problem, target, _peak_us(problem, target, 0))
    return replace(config, fixed_shape=_is_worth_own_kernel(config, problem, target))


def _is_worth_own_kernel(config: Config, problem: Problem, target: Target) -> bool:
    """A kernel for one shape starts sooner, but must be compiled. That pays only for a short
    problem or brief blocks, and not for a layer at a batch size that is one of many."""
    least_us = _peak_us(problem, target, problem.a.nbytes + problem.b.nbytes + problem.out.nbytes)
    is_a_layer = any(x in _WIDTHS for x in (problem.m, problem.n, problem.k))
    is_one_of_many = is_a_layer and not all(map(_is_round, _batch_sizes(problem)))
    return (least_us < _LONGEST_FIXED_US or config.has_brief_blocks) and not is_one_of_many


def _batch_sizes(problem: Problem) -> list[int]:
    """Returns the sizes that may be a layer's batch: those along which no operand is contiguous."""
    if problem.batch > 1 and not problem.groups:
        return [problem.batch]
    return [x.rows for x in (problem.a, problem.b) if not x.column_major] or [problem.k]


def _is_round(size: int) -> bool:
    """Says whether a size is a power of two, or a small multiple of a large one."""
    power = size & -size
    return size == power or (power >= _WIDTHS.step and size // power < 2**_ROUND_BITS)


@functools.lru_cache(maxsize=4096)
def _latency_us(problem: Problem, config: Config, target: Target) -> float:
    """Returns the cost model's microseconds for all launches of the call.

    A user's own kind of config is unknown to the model, and counts as the GPU's peak rates.
    """
    if type(config) not in KINDS:
        return _peak_us(problem, target, problem.factor_bytes + problem.written_bytes)
    return float(_estimate_us([Candidates.of([config])], problem, target)[0])


def _peak_us(problem: Problem, target: Target, nbytes: int) -> float:
    multiplying = problem.flops * problem.bits / 16 / target.flops_per_us
    return max(multiplying, nbytes / target.bytes_per_us)
