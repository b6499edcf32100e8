"""Times whole models on a GPU: `jax.jit(step)` against `jax.jit(jaxgemm.accelerate(step))`.

A training step is the loss and its gradients. The exit status is 1 if a model is wrong or cannot
run. A missed bar does not change it.
"""

import argparse
import dataclasses
import json
import time
from collections.abc import Sequence
from pathlib import Path

from bench import machine
from bench.models import measure, results
from bench.models.workloads import WORKLOADS


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    machine.require_gpu()
    facts = machine.describe() | {"rounds": args.rounds}
    start = time.monotonic()

    def progress(message: str) -> None:
        print(f"[{time.monotonic() - start:4.0f} s] {message}", flush=True)

    progress(f"compiling for an {facts['card']}")
    done = []
    for result in measure.run({name: WORKLOADS[name] for name in args.only}, args.rounds, progress):
        progress(results.summary(result))
        if args.profile:
            print(results.profile(result), flush=True)
        done.append(result)
        if args.json:
            args.json.parent.mkdir(parents=True, exist_ok=True)
            saved = {"facts": facts, "results": [*map(dataclasses.asdict, done)]}
            args.json.write_text(json.dumps(saved, indent=1), encoding="utf-8")
    return int(any(result.failure for result in done))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="run these models")
    add("--rounds", type=int, default=5, help="readings of each side (default: %(default)s)")
    add("--profile", action="store_true", help="list each side's costliest kernels")
    add("--json", type=Path, metavar="FILE", help="save the run, after every model")
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


if __name__ == "__main__":
    raise SystemExit(main())
