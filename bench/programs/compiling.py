"""Compiles all programs side by side, before any of them runs.

XLA times its candidates while it compiles. Threads queue for the GPU for that, under XLA's own
lock, where processes would disturb each other. Tracing holds Python's lock, so it stays in one
thread while the others compile.
"""

import functools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from bench import machine
from bench.operands import UNTUNED
from bench.programs import catalogue, check
from bench.programs.program import Program
from bench.programs.results import Result

_DOT = re.compile(r' = "?(?:stablehlo\.dot_general|chlo\.ragged_dot)\b')
_LAUNCH = re.compile(r"custom_call @jaxgemm_launch")
_CALL = re.compile(r"[ .]call @([^\s(]+)\(")
_FUNCTION = re.compile(r"func\.func (?:\w+ )?@([^\s(]+)\(")


class Executable(NamedTuple):
    call: Any
    xla_dots: int
    our_calls: int


@dataclass
class Job:
    result: Result
    program: Program = field(init=False)
    # Its sides, any "reference", the "draw" of its arguments, and the "differences" of its results.
    parts: dict[str, Future[Executable]] = field(default_factory=dict)


def compile_all(names: Sequence[str], tiny: bool, progress: Callable[[str], None]) -> list[Job]:
    jobs = [Job(Result(name)) for name in names]

    def start(job: Job, part: str, traced: Any) -> None:
        is_timed = part in job.program.sides
        job.parts[part] = future = executor.submit(_compile, traced, None if is_timed else UNTUNED)
        if is_timed:
            future.add_done_callback(lambda _: progress(f"compiled {job.result.name}, {part}"))

    def trace(program: Program, side: str) -> Any:
        return jax.jit(program.sides[side], donate_argnums=program.donated).trace(*program.types)

    # The plain sides start first. Most autotuning is theirs, and the other sides reuse its choices.
    with ThreadPoolExecutor(2 * machine.cores()) as executor:
        for job in jobs:
            with job.result.noting_failure():
                job.program = catalogue.build(job.result.name, tiny)
                start(job, "plain", plain := trace(job.program, "plain"))
                judge = plain
                if reference := job.program.reference:
                    start(job, "reference", judge := jax.jit(reference).trace(*job.program.types))
                start(job, "draw", job.program.draw.trace())
                results = (check.checked(job.program, x.out_info) for x in (plain, judge))
                start(job, "differences", check.differences.trace(*results))
        for job in jobs:
            for side in () if job.result.failure else list(job.program.sides)[1:]:
                with job.result.noting_failure():
                    start(job, side, trace(job.program, side))
        progress("traced every program")
    return jobs


def products(module: str) -> tuple[int, int]:
    """Counts the dots and the calls of jaxgemm's kernels in StableHLO text.

    Those of a function count at each of its calls, and those of a loop only once.
    """
    _, *texts = _FUNCTION.split(module)
    bodies = dict(zip(texts[::2], texts[1::2], strict=True))

    @functools.cache
    def count(pattern: re.Pattern[str], name: str) -> int:
        inside = (count(pattern, callee) for callee in _CALL.findall(bodies[name]))
        return len(pattern.findall(bodies[name])) + sum(inside)

    return count(_DOT, "main"), count(_LAUNCH, "main")


def _compile(traced: Any, options: dict[str, Any] | None) -> Executable:
    lowered = traced.lower()
    return Executable(lowered.compile(options), *products(lowered.as_text()))
