"""Times whole programs on a GPU: `jax.jit(step)` against `jax.jit(jaxgemm.accelerate(step))`.

A program of 2 ms or more is compared by sustained wall time, and a shorter one by the sum of its
kernels. Compiling takes most of a run: set JAX_COMPILATION_CACHE_DIR to keep it for the next. The
exit status is 1 if a program is wrong or cannot run.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench import bars, output
from bench.programs import catalogue, results, worker


def main(argv: Sequence[str]) -> int:
    args = _parse(argv)
    settings = worker.Settings(args.rounds, args.tiny, time.monotonic())
    facts: dict[str, Any] = {"rounds": args.rounds, "tiny": args.tiny}
    done = []
    for message in worker.run(catalogue.expand(args.names or catalogue.GROUPS), settings):
        if isinstance(message, worker.Facts):
            facts |= message.values
            settings.progress(f"compiling for an {facts['card']}")
            continue
        done.append(message)
        settings.progress(results.summary(message))
        if args.profile:
            print(results.profile(message), flush=True)
        if args.json:
            output.save(args.json, facts, [result.as_json() for result in done])
    output.show(results.table(done))
    if (eight_bits := results.eight_bit_table(done)).rows:
        output.show(eight_bits)
    if results.throughputs(done):
        output.show(results.throughput_table(done))
    misses = list(bars.program_misses(done)) if args.check else []
    if args.check:
        print("\n".join(misses) or "No bar was missed.")
    return int(bool(misses) or any(result.failure for result in done))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    listing = "; ".join(f"{name} ({', '.join(group)})" for name, group in catalogue.GROUPS.items())
    parser = argparse.ArgumentParser(prog="python -m bench programs", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"of groups or programs (default: all): {listing}")
    add("--rounds", type=int, default=2, help="readings of each side (default: %(default)s)")
    add("--profile", action="store_true", help="list each side's costliest kernels")
    add("--check", action="store_true", help="also fail on a speed below our bar for an H100")
    add("--json", type=Path, metavar="FILE", help="save the run, after every program")
    add("--tiny", action="store_true", help="use the tests' sizes, to try the benchmark itself")
    args = parser.parse_args(argv)
    if unknown := [x for x in catalogue.expand(args.names) if x not in catalogue.PROGRAMS]:
        parser.error(f"unknown name {unknown[0]!r}: choose from {listing}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args
