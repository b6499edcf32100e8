"""Times many configs for each problem. Results are not checked: the tests do that.

Compiling takes far longer than timing. So kernels read their sizes as arguments, which lets the
problems of a kind share them, and each kind gets only the kernels that its problems want most.
"""

import hashlib
import itertools
import multiprocessing
import random
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgemm.dtypes import bits_of
from jaxgemm.jax_internals import profiler
from jaxgemm.kernels.config import Config
from jaxgemm.problem import Buffer, Ragged, Role, round_up
from jaxgemm.runtime import nvrtc
from jaxgemm.select.choose import build, ranked
from jaxgemm.select.trial import DECODE_ROWS
from jaxgemm.settings import Options
from jaxgemm.target import CACHE_LINE_BYTES, KIB, Target
from tools.fit import device
from tools.fit.device import Span
from tools.fit.records import Case, Record

_FAVOURITES, _OF_EACH_KIND, _OTHERS = 40, 4, 8  # A problem tries so many configs.
_FIXED = 4  # With fixed shapes it tries so many with TMA, and as many without.
_SLOWEST = 3  # None is estimated more than so many times slower than the favourite.
_SLOW_US = 150  # A problem that takes longer tries half as many.
_FINALISTS, _CLOSE, _FINAL_ROUNDS = 8, 1.06, 3
_BUSY_SHARE = 0.5  # The card does not throttle if it rests for the remainder of the time.
_GROUP = 8  # So many problems share a session of the profiler.


class Trial(NamedTuple):
    config: Config
    estimate_us: float
    kernels: list[bytes]  # Each launch has the digest of its source.
    launches: list[dict[str, Any]]
    scratch_bytes: tuple[int, ...]


class Work(NamedTuple):
    case: Case
    trials: list[Trial]
    sources: dict[bytes, tuple[str, str]]


class _Runner(NamedTuple):
    trial: Trial
    run: Callable[[], None]  # It calls twice. The first clears the caches of what others left.
    samples: list[float]


def workers(count: int) -> Any:
    """Returns processes that plan and compile. They must start before JAX opens the GPU."""
    return multiprocessing.get_context("fork").Pool(
        count, jax.config.update, ("jax_platforms", "cpu")
    )


def likely(case: Case, target: Target, fixed_shape: bool = False) -> list[tuple[Config, float]]:
    """Returns the configs that the model likes best, and some that it does not, to correct it."""
    found = ranked(case.problem, target, Options(family=case.family))
    first = next(found)
    near = [first, *itertools.takewhile(lambda x: x[1] < _SLOWEST * first[1], found)]
    count = _FAVOURITES // (2 if first[1] > _SLOW_US else 1)
    if fixed_shape:
        tried = itertools.groupby(
            sorted(near, key=lambda x: x[0].uses_tma), lambda x: x[0].uses_tma
        )
        few = (x for _, group in tried for x in [*group][:_FIXED])
        return sorted(((replace(x, fixed_shape=True), us) for x, us in few), key=lambda x: x[1])
    seen: Counter[type] = Counter()
    picked: list[tuple[Config, float]] = []
    rest: list[tuple[Config, float]] = []
    for rank, (config, us) in enumerate(near):
        seen[type(config)] += 1
        is_picked = rank < count or seen[type(config)] <= _OF_EACH_KIND
        (picked if is_picked else rest).append((replace(config, fixed_shape=False), us))
    rest = rest[: 4 * count]
    return picked + random.Random(str(case.problem)).sample(rest, min(_OTHERS, len(rest)))


def planned(case: Case, configs: Sequence[tuple[Config, float]], target: Target) -> Work:
    work = Work(case, [], {})
    for config, us in configs:
        plan = build(case.problem, config, target)
        digests = [hashlib.sha256(x.source.encode()).digest() for x in plan.launches]
        work.sources.update(zip(digests, ((x.source, x.arch) for x in plan.launches), strict=True))
        launches = [*map(device.described, plan.launches)]
        work.trials.append(Trial(config, us, digests, launches, plan.scratch_bytes))
    return work


def wanted(works: Sequence[Work], kernels: Mapping[str, int]) -> list[bytes]:
    """Returns the kernels to compile, the most needed first. Each kind may have so many."""
    votes: dict[str, Counter[bytes]] = defaultdict(Counter)
    for work in works:
        for rank, trial in enumerate(work.trials):
            votes[work.case.kind].update(dict.fromkeys(trial.kernels, 1 / (rank + 2)))
    places = [
        (place / kernels[kind], digest)
        for kind, counts in votes.items()
        for place, (digest, _) in enumerate(counts.most_common(kernels[kind]))
    ]
    return list(dict.fromkeys(digest for _, digest in sorted(places)))


def compiled(job: tuple[bytes, tuple[str, str]]) -> tuple[bytes, bytes]:
    digest, source = job
    return digest, nvrtc.compile_cubin(*source).cubin


class Bench:
    """Holds the kernels and the memory for some work, and times it."""

    def __init__(self, works: Sequence[Work], target: Target) -> None:
        self._target = target
        self.cubins: dict[bytes, bytes] = {}
        self._functions: dict[bytes, Any] = {}
        room: Counter[np.dtype | None] = Counter()
        for work in works:
            needs: Counter[np.dtype | None] = Counter()
            for x in work.case.problem.buffers:
                needs[_pool_of(x)] += 2 * _padded(_nbytes(x))
            needs[None] += max(sum(map(_padded, x.scratch_bytes)) for x in work.trials)
            room |= needs
        self._pools = {
            x: device.allocate(size) if x is None else device.random(x, size)
            for x, size in room.items()
        }

    def runners(self, work: Work) -> list[_Runner]:
        """Returns a runner for each trial whose kernels are compiled."""
        problem, ends = work.case.problem, dict(self._pools)

        def placed(x: Buffer) -> Span:
            if x.role == Role.GROUP_SIZES:
                extent = problem.k if problem.is_ragged(Ragged.K) else problem.m
                return Span(_group_sizes(x.shape[0], extent), _nbytes(x))
            start = ends[_pool_of(x)]
            ends[_pool_of(x)] += _padded(_nbytes(x))
            return Span(start + x.start_alignment % CACHE_LINE_BYTES, _nbytes(x))

        placements = [[*map(placed, problem.buffers)]]
        # Decoding never finds its weights in L2.
        if (
            min(problem.m, problem.n) <= DECODE_ROWS
            and problem.factor_bytes > self._target.l2_bytes
        ):
            placements.append([*map(placed, problem.buffers)])
        if problem.symmetric:
            placements = [[a, a, *rest] for a, _, *rest in placements]
        ready = (x for x in work.trials if all(y in self.cubins for y in x.kernels))
        return [self._runner(trial, placements, ends[None]) for trial in ready]

    def _runner(self, trial: Trial, placements: list[list[Span]], scratch_start: int) -> _Runner:
        starts = itertools.accumulate(map(_padded, trial.scratch_bytes), initial=scratch_start)
        scratch = [*map(Span, starts, trial.scratch_bytes)]
        calls = [
            partial(device.bound(launch, buffers + scratch), self._function(digest, launch))
            for buffers in placements
            for digest, launch in zip(trial.kernels, trial.launches, strict=True)
        ] * (2 // len(placements))

        def run() -> None:
            start = time.perf_counter()
            for call in calls:
                call()
            device.wait()
            while time.perf_counter() - start < 2e-6 * trial.estimate_us / _BUSY_SHARE:
                pass  # A sleep would take far longer than asked.

        return _Runner(trial, run, [])

    def _function(self, digest: bytes, launch: dict[str, Any]) -> Any:
        if digest not in self._functions:
            details = launch["entry"], launch["shared_bytes"]
            self._functions[digest] = device.load(self.cubins[digest], *details)
        return self._functions[digest]


def timed(cases: Sequence[tuple[Case, list[_Runner]]], card: str) -> Iterator[Record]:
    """Times every trial once, and those near the best several times more."""
    rng = random.Random(0)
    for start in range(0, len(cases), _GROUP):
        group = cases[start : start + _GROUP]
        _sample([x for _, runners in group for x in rng.sample(runners, len(runners))])
        finals = (_finalists(runners) for _, runners in group)
        _sample([x for f in finals for _ in range(_FINAL_ROUNDS) for x in rng.sample(f, len(f))])
        for case, runners in group:
            us = {x.trial.config: round(statistics.median(x.samples), 2) for x in runners}
            yield Record(case, card, us)


def _finalists(runners: list[_Runner]) -> list[_Runner]:
    """Returns those near the best, and the model's favourite, which is the first."""
    fastest = sorted(runners[1:], key=lambda x: x.samples[0])[:_FINALISTS]
    best_us = min(x.samples[0] for x in runners)
    return [runners[0], *(x for x in fastest if x.samples[0] < _CLOSE * best_us)]


def _sample(runners: list[_Runner]) -> None:
    passes = iter([runners[:1], runners])  # The profiler makes one call to warm up.
    kernels = profiler.kernels_ms(lambda: [x.run() for x in next(passes)])
    if [name for name, _ in kernels] != [y["entry"] for x in runners for y in 2 * x.trial.launches]:
        raise RuntimeError("CUPTI did not report the kernels that were launched")
    times = (1e3 * ms for _, ms in kernels)
    for x in runners:
        count = len(x.trial.launches)
        x.samples.append(sum(itertools.islice(times, count, 2 * count)))


def _pool_of(x: Buffer) -> np.dtype | None:
    return None if x.role.is_written else x.dtype


def _nbytes(x: Buffer) -> int:
    return (int(np.subtract(x.shape, 1) @ x.strides) + 2) * bits_of(x.dtype) // 8


def _padded(nbytes: int) -> int:
    return round_up(nbytes + CACHE_LINE_BYTES, KIB)


@cache
def _group_sizes(count: int, extent: int) -> int:
    """Returns the address of sizes such as an imperfectly balanced router gives."""
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(extent, rng.dirichlet(np.full(count, 4))).astype(np.int32)
    return device.filled(sizes, sizes.nbytes)
