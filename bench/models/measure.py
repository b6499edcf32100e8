"""Compiles each step with and without `accelerate`, compares the two and times them."""

import collections
import math
import re
import statistics
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxgemm
from bench.models.results import Difference, Result, Side
from bench.models.workloads import Step, Workload
from jaxgemm.runtime import timing

# For the relative differences of the loss, and of any gradient or the logits.
_LOSS_TOLERANCE = 1e-3
_TOLERANCE = 0.05
_ROUTED_TOLERANCE = 0.25
_WALL_SECONDS = 0.1  # Of calls in a row, for one reading of the host's clock.

_DOT = re.compile(r' = "?(?:stablehlo\.dot_general|chlo\.ragged_dot)\b')
_LAUNCH = re.compile(r" (?:fusion|custom-call)\(")


class _Program(NamedTuple):
    compiled: Any
    dots: int  # That are XLA's to compute.


def run(
    workloads: Mapping[str, Workload], rounds: int, progress: Callable[[str], None]
) -> Iterator[Result]:
    """Yields each result when it is done. A failure stops only its own workload."""
    results = {name: Result(name, workload.bar) for name, workload in workloads.items()}
    steps: dict[str, Step] = {}
    types: dict[str, Any] = {}
    programs: dict[str, dict[str, Future[_Program]]] = {name: {} for name in workloads}

    def start(executor: Executor, name: str, part: str, fn: Any, *args: Any, **how: Any) -> Any:
        """Tracing holds Python's lock, so it stays in this thread. Gives the results' types."""
        traced = jax.jit(fn, **how).trace(*args)
        programs[name][part] = future = executor.submit(_compile, traced)
        if part in ("plain", "accelerated"):
            future.add_done_callback(lambda _: progress(f"finished compiling {name}, {part}"))
        return traced.out_info

    # XLA times its candidates while it compiles, so nothing else may use the GPU yet. That takes
    # longest for the plain programs, which therefore start first.
    with ThreadPoolExecutor(4 * len(workloads)) as executor:
        for name, workload in workloads.items():
            with _noting_failure(results[name]):
                step = workload.build()
                types[name] = start(executor, name, "arguments", step.arguments)
                out = start(executor, name, "plain", step.function, *types[name], **_donation(step))
                compared = out[0] if step.is_decoding else out
                start(executor, name, "differences", _differences, compared, compared)
                steps[name] = step
        for name, step in steps.items():
            with _noting_failure(results[name]):
                accelerated = jaxgemm.accelerate(step.function)
                start(executor, name, "accelerated", accelerated, *types[name], **_donation(step))

    for name, result in results.items():
        if not result.failure:
            with _noting_failure(result):
                ready = {part: future.result() for part, future in programs[name].items()}
                _measure(result, workloads[name], steps[name], ready, rounds)
        yield result


@contextmanager
def _noting_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        result.failure = "".join(traceback.format_exception(error, limit=-6))


def _donation(step: Step) -> dict[str, Any]:
    """Without it, most of a decoding step would be a copy of the caches."""
    return {"donate_argnums": 3} if step.is_decoding else {}


def _compile(traced: Any) -> _Program:
    lowered = traced.lower()
    return _Program(lowered.compile(), len(_DOT.findall(lowered.as_text())))


def _differences(actual: Any, expected: Any) -> Any:
    def relative(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.sum(jnp.square(x - y)) / jnp.sum(jnp.square(y)))

    return jax.tree.map(relative, actual, expected)


def _measure(
    result: Result, workload: Workload, step: Step, programs: Mapping[str, _Program], rounds: int
) -> None:
    arguments = list(programs["arguments"].compiled())

    def call_of(program: _Program) -> timing.Call:
        def call() -> Any:
            out = program.compiled(*arguments)
            if step.is_decoding:  # The same entries are written again, so every call is alike.
                out, arguments[-1] = out
            return out

        return timing.Call(call, ())

    pair = programs["plain"], programs["accelerated"]
    plain, ours = calls = [*map(call_of, pair)]
    result.sides = [Side(x.dots, _peak_bytes(x.compiled)) for x in pair]
    compare = programs["differences"].compiled
    tolerance = _ROUTED_TOLERANCE if workload.pin_routing else _TOLERANCE
    _judge(result, "as timed", compare(ours(), plain()), tolerance)
    if workload.pin_routing:
        pinned = workload.pin_routing(arguments[0]), *arguments[1:]
        expected, actual = (x.compiled(*pinned) for x in pair)
        _judge(result, "with routing pinned", compare(actual, expected), _TOLERANCE)

    for side, wall_us in zip(result.sides, _wall_us(calls, rounds), strict=True):
        side.wall_us = wall_us
    # One call a burst: a step is long, and the order of a graph's kernels may vary between calls.
    gpu_times = timing.compare_us(calls, rounds=rounds, calls=1)
    for side, program, call, gpu_us in zip(result.sides, pair, calls, gpu_times, strict=True):
        kernels = kernels_us(call)
        side.kernels = _by_name(kernels)
        side.gpu_us = gpu_us if _sees_graphs(len(kernels), program.compiled) else None


def _judge(result: Result, case: str, differences: Any, tolerance: float) -> None:
    differences = jax.tree.map(float, jax.device_get(differences))
    loss, arrays = differences if isinstance(differences, tuple) else (None, differences)
    path, worst = max(jax.tree.leaves_with_path(arrays), key=lambda x: (math.isnan(x[1]), x[1]))
    name = jax.tree_util.keystr(path, simple=True, separator=".") or "logits"
    result.differences.append(Difference(case, loss, worst, name))
    if not (worst <= tolerance and (loss or 0) <= _LOSS_TOLERANCE):
        result.failure = f"{case}, the accelerated step's results are not those of the plain one"


def _peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    given = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return given + memory.temp_size_in_bytes


def _wall_us(calls: list[timing.Call], rounds: int) -> list[float]:
    """Each one's median time a call by the host's clock, over interleaved runs of calls."""

    def seconds(call: timing.Call, count: int) -> float:
        time.sleep(timing.REST_SECONDS)
        begin = time.perf_counter()
        for _ in range(count):
            out = call()
        jax.block_until_ready(out)
        return (time.perf_counter() - begin) / count

    # These first calls also record the graphs.
    count = max(round(_WALL_SECONDS / max(seconds(call, 2) for call in calls)), 2)
    readings = [[seconds(call, count) for call in calls] for _ in range(rounds)]
    return [1e6 * statistics.median(own) for own in zip(*readings, strict=True)]


def kernels_us(call: timing.Call) -> list[tuple[str, float]]:
    """The name and the time of each kernel that one call launches."""
    from jax.experimental.mosaic.gpu.profiler import Cupti  # Slow to import.

    _, kernels = Cupti(finalize=False).measure(call, aggregate=False)()
    return [(name, 1e3 * ms) for name, ms in kernels or ()]


def _by_name(kernels: list[tuple[str, float]]) -> list[tuple[str, int, float]]:
    """XLA numbers its fusions, which would make each layer's a kernel of its own."""
    times = collections.defaultdict(list)
    for name, us in kernels:
        times[re.sub(r"(?<=fusion)(_\d+)+$", "", name)].append(us)
    return sorted(((name, len(us), sum(us)) for name, us in times.items()), key=lambda x: -x[2])


def _sees_graphs(seen: int, compiled: Any) -> bool:
    """XLA launches most kernels in CUDA graphs. Some fusions are mere copies, and launch none."""
    return seen >= 0.8 * len(_LAUNCH.findall(compiled.as_text().partition("\nENTRY ")[2]))
