"""Refits the cost model: `measure` on a GPU, then `solve` and `judge` anywhere.

Measuring again after a fit, with another seed, corrects the model's new favourites. Each seed draws
its problems in one of three layouts.

data/fitted.jsonl.xz has the timings behind the weights, and data/held-out.jsonl.xz those of
problems that no fit has seen. data/sustained.jsonl.xz has large products at the power limit, to
judge with. All are from an H200.
"""

import argparse
import json
import os
from pathlib import Path

import jax
import numpy as np

from bench import machine
from jaxgemm import target as targets
from jaxgemm.kernels.cost import model
from tools.fit import measure, problems, records, solve
from tools.fit.samples import Samples


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.fit",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True)
    measuring = commands.add_parser("measure", help="time configs on random problems")
    measuring.add_argument("file", type=Path, help="where to write, as JSON lines in xz")
    measuring.add_argument("--target", default="h200", help="the GPU of this machine")
    measuring.add_argument("--seed", type=int, default=0)
    measuring.add_argument("--kinds", nargs="+", choices=problems.KINDS, default=[*problems.KINDS])
    measuring.set_defaults(command=_measure)
    solving = commands.add_parser("solve", help="fit the weights and save them in the package")
    solving.add_argument("files", type=Path, nargs="*", default=[records.FITTED])
    solving.set_defaults(command=_solve)
    judging = commands.add_parser("judge", help="compare the model's choices with the best")
    judging.add_argument("files", type=Path, nargs="*", default=[records.HELD_OUT])
    judging.set_defaults(command=lambda arguments: _report(_samples(arguments), model.fitted()))
    arguments = parser.parse_args()
    arguments.command(arguments)


def _measure(arguments: argparse.Namespace) -> None:
    target, kinds = targets.named(arguments.target), problems.KINDS
    jobs = [(x, arguments.seed, i, target) for x in arguments.kinds for i in range(kinds[x].count)]
    with measure.workers(len(os.sched_getaffinity(0))) as pool:
        machine.require_gpu()
        if targets.of_kind(name := jax.devices()[0].device_kind) != target:
            raise SystemExit(f"This machine has an {name}. Name it with --target.")
        works = pool.starmap(_planned, jobs)
        sources = {digest: x for work in works for digest, x in work.sources.items()}
        wanted = measure.wanted(works, {name: kind.kernels for name, kind in kinds.items()})
        bench = measure.Bench(works, target)
        bench.cubins.update(
            pool.imap_unordered(measure.compiled, ((x, sources[x]) for x in wanted))
        )
    cases = [(x.case, runners) for x in works if len(runners := bench.runners(x)) > 1]
    records.write(arguments.file, measure.timed(cases, target.name))


def _planned(kind: str, seed: int, number: int, target: targets.Target) -> measure.Work:
    case = problems.case(kind, seed, number)
    configs = measure.likely(case, target, problems.KINDS[kind].fixed_shape)
    return measure.planned(case, configs, target)


def _solve(arguments: argparse.Namespace) -> None:
    data = _samples(arguments)
    weights = solve.fit(data, model.fitted())
    model.WEIGHTS_FILE.write_text(json.dumps(weights._asdict(), indent=2) + "\n")
    _report(data, weights)


def _samples(arguments: argparse.Namespace) -> Samples:
    return Samples([record for file in arguments.files for record in records.read(file)])


def _report(data: Samples, weights: model.Weights) -> None:
    regrets = data.regrets(weights)
    errors = abs(data.estimates(weights) / data.us - 1)[data.choices(weights)]
    print(f"{'':18}problems  mean regret  worst  mean error of the estimate")
    kinds = {kind: data.kinds == kind for kind in sorted(set(data.kinds))}
    for name, x in (kinds | {"all": np.full(len(regrets), True)}).items():
        mean, worst, error = regrets[x].mean(), regrets[x].max(), errors[x].mean()
        print(f"{name:18}{x.sum():8}{mean:13.1%}{worst:7.0%}{error:12.1%}")


if __name__ == "__main__":
    main()
