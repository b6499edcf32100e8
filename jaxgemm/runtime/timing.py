"""GPU time of jitted calls, from CUPTI. A host clock would mostly measure dispatch."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

# The card is power-limited, so a long run slows whatever is timed next. Short bursts with a rest
# between them give every contender the same conditions.
REST_SECONDS = 0.03


class Call:
    """A jitted or compiled function with its arguments. Several sets of them are used in turn,
    which keeps operands that would fit in L2 from being found there."""

    def __init__(self, fn: Callable[..., Any], *argument_sets: Sequence[Any]) -> None:
        self._fn = fn
        self._argument_sets = itertools.cycle(argument_sets)

    def __call__(self) -> Any:
        return self._fn(*next(self._argument_sets))

    # JAX's profiler wraps whatever lacks these in a jit, which would fix the arguments.
    trace = lower = __call__


def burst_us(call: Call, calls: int) -> list[float]:
    """For each of some calls in a row, the microseconds that all of its kernels took together."""
    from jax.experimental.mosaic.gpu.profiler import Cupti  # Slow to import.

    _, times_ms = Cupti(finalize=False).measure(call, iterations=calls)()
    if times_ms is None:
        raise RuntimeError("CUPTI saw no kernel. Is another profiler attached to this process?")
    return [1e3 * ms for ms in (times_ms if calls > 1 else [times_ms])]


def compare_us(
    contenders: Sequence[Call], *, rounds: int, calls: int, rest_seconds: float = REST_SECONDS
) -> list[float]:
    """Each contender's median GPU time, over interleaved bursts."""
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, times in zip(contenders, samples, strict=True):
            time.sleep(rest_seconds)
            times += burst_us(contender, calls)
    return [statistics.median(times) for times in samples]
