"""Times long runs by the wall clock. The card is then at its power limit, as it is in training."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

SECONDS = 0.5  # A run this long holds the card at its power limit.

Run = Callable[[int], Any]  # Calls one contender so many times, and waits for the last call.


def run_of(call: Callable[[], Any]) -> Run:
    def run(count: int) -> None:
        for _ in range(count):
            out = call()
        jax.block_until_ready(out)

    return run


def wall_us(run: Run, count: int) -> float:
    """Returns the time of each call, in a run of so many."""
    begin = time.perf_counter()
    run(count)
    return 1e6 * (time.perf_counter() - begin) / count


def interleaved_us(
    runs: Mapping[str, Run], estimates_us: Mapping[str, float], rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Returns the time of each contender's call in each round, from runs of so many seconds."""
    latest_us = dict(estimates_us)

    def count_of(name: str) -> int:
        return max(math.ceil(1.05e6 * seconds / latest_us[name]), 1)

    first = next(iter(runs))
    runs[first](count_of(first))  # It would otherwise find the card rested.
    walls: dict[str, list[float]] = {name: [] for name in runs}
    for index in range(rounds):
        for name in list(runs)[:: -1 if index % 2 else 1]:  # No side always has the cooler card.
            latest_us[name] = wall_us(runs[name], count_of(name))
            walls[name].append(latest_us[name])
    return walls
