"""Checks a compiled program's sides against each other, and times them."""

import collections
import functools
import importlib.util
import re
import statistics
import time
from collections.abc import Mapping
from typing import Any

import jax

from bench import sustained
from bench.programs import check
from bench.programs.compiling import Job
from bench.programs.results import LONG_US, Kernel, Side
from bench.sustained import Run
from jaxgemm.jax_internals import profiler
from jaxgemm.runtime import timing

_BRIEF_SECONDS = 0.05  # The least run of a short program, whose wall time is only shown.
_BURST = 5  # One reading of CUPTI has this many calls of a short program.


def measure(job: Job, rounds: int) -> None:
    """Fills in the job's result. A side whose values are wrong is still timed."""
    result, program = job.result, job.program
    draw, calls = job.parts["draw"].result().call, {}
    for name in filter(job.parts.__contains__, program.sides):
        if error := job.parts[name].exception():
            result.note(error)
        else:
            calls[name], dots, our_calls = job.parts[name].result()
            result.sides[name] = Side(dots, our_calls, *_memory(calls[name]))
    if "plain" not in calls:
        return
    _check(job, draw, calls)
    arguments = list(draw())

    def step(call: Any) -> Any:
        out = call(*arguments)
        if program.has_state:
            arguments[0] = out[0]
        return out

    runs = {name: sustained.run_of(functools.partial(step, call)) for name, call in calls.items()}
    if program.by_pytorch and importlib.util.find_spec("torch"):
        runs["pytorch"] = sustained.run_of(program.by_pytorch(*arguments))
        result.sides["pytorch"] = Side(0, 0, 0)
    result.flops = program.flops
    _time(runs, result.sides, rounds)


def kernels_us(run: Run, count: int) -> list[tuple[str, float]]:
    """Returns the name and the time of each kernel that some calls launch."""
    return [(name, 1e3 * ms) for name, ms in profiler.kernels_ms(lambda: run(count))]


def _check(job: Job, draw: Any, calls: Mapping[str, Any]) -> None:
    program, differences = job.program, job.parts["differences"].result().call

    def results_of(call: Any) -> check.Named:
        first, *rest = draw()
        first = program.pin_routing(first) if program.pin_routing else first
        return jax.block_until_ready(check.checked(program, call(first, *rest)))

    expected = results_of(
        job.parts["reference"].result().call if program.reference else calls["plain"]
    )
    skipped = ("balanced",) if program.reference else ("plain", "balanced")
    for name in (x for x in calls if x not in skipped):
        side, found = job.result.sides[name], differences(results_of(calls[name]), expected)
        side.worst_array, side.difference = check.worst(found)
        if name != "plain" and (complaint := check.complaint(program, name, found, expected)):
            job.result.fail(f"{name} {complaint}")


def _time(runs: Mapping[str, Run], sides: Mapping[str, Side], rounds: int) -> None:
    for run in runs.values():
        run(2)  # The first calls record the CUDA graphs.
    estimates = {name: sustained.wall_us(run, 2) for name, run in runs.items()}
    # The margin is for a program near the limit, which must not be judged on brief runs.
    seconds = sustained.SECONDS if estimates["plain"] > 0.8 * LONG_US else _BRIEF_SECONDS
    walls = sustained.interleaved_us(runs, estimates, rounds, seconds)
    for name, side in sides.items():
        side.wall_us = statistics.median(walls[name])
        side.wall_spread = (max(walls[name]) - min(walls[name])) / side.wall_us

    is_long = statistics.median(walls["plain"]) >= LONG_US
    bursts, count = (1, 1) if is_long else (rounds, _BURST)
    totals = collections.defaultdict(list)
    for _ in range(bursts):
        for name, run in runs.items():
            time.sleep(timing.REST_SECONDS)
            sides[name].kernels = _by_name(kernels_us(run, count), count)
            totals[name].append(sum(kernel.us for kernel in sides[name].kernels))
    for name, side in sides.items():
        side.gpu_us = statistics.median(totals[name]) or None


def _by_name(kernels: list[tuple[str, float]], calls: int) -> list[Kernel]:
    """XLA numbers its fusions, which would make each layer's a kernel of its own."""
    times = collections.defaultdict(list)
    for name, us in kernels:
        times[re.sub(r"(?<=fusion)(_\d+)+$", "", name)].append(us)
    merged = (Kernel(name, round(len(us) / calls), sum(us) / calls) for name, us in times.items())
    return sorted(merged, key=lambda kernel: -kernel.us)


def _memory(compiled: Any) -> tuple[int, int]:
    """Returns the bytes at the peak, and how many of them are temporaries."""
    memory = compiled.memory_analysis()
    given = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return given + memory.temp_size_in_bytes, memory.temp_size_in_bytes
