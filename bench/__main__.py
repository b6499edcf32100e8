"""Times groups of products against plain JAX on a GPU, or shows runs that were saved.

A command in place of the groups runs another benchmark:

  programs     whole programs, with and without `accelerate`
  ladder       what each technique of a kernel is worth
  overhead     what a call costs the host
  startup      what tracing, lowering and compiling kernels cost
  contention   products beside a kernel that holds some SMs, as a collective does
  quantize     the bandwidth of the pass that quantizes an array

The exit status is 1 if a result is wrong or cannot be computed.
"""

import argparse
import functools
import importlib
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from bench import bars, machine, measure, output, peers, results, tables
from bench.groups import SWEEP_SEED, groups
from bench.results import Result, Run

# The module of each command that only prints tables. Its function `report` yields them.
_REPORTS = {
    "ladder": "bench.ladder.measure",
    "overhead": "bench.reports.overhead",
    "startup": "bench.reports.startup",
    "contention": "bench.reports.contention",
    "quantize": "bench.reports.quantize",
}
_DEFAULT_GROUPS = (
    *("large", "sustained", "sm80", "small", "decode", "deep", "odd", "batch", "waves", "stores"),
    *("fused", "f32", "complex", "tiny", "quantized", "ragged"),
)


def main(argv: Sequence[str]) -> int:
    match argv:
        case ["programs", *rest]:
            return importlib.import_module("bench.programs.command").main(rest)
        case [name, *rest] if name in _REPORTS:
            return _report(name, rest)
    return _rows(_parse(argv))


def _report(name: str, argv: Sequence[str]) -> int:
    module = importlib.import_module(_REPORTS[name])
    parser = argparse.ArgumentParser(prog=f"python -m bench {name}", description=module.__doc__)
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    args = parser.parse_args(argv)
    for table in module.report():
        if args.markdown:
            print(f"\n{output.as_markdown(table)}", flush=True)
        else:
            output.show(table)
    return 0


def _rows(args: argparse.Namespace) -> int:
    for path in filter(None, (args.json, args.markdown, args.plot, args.chart)):
        path.parent.mkdir(parents=True, exist_ok=True)
    run = _load(args) if args.load else _measure(args)
    tables.show_run(run)
    if args.markdown:
        args.markdown.write_text(tables.markdown(run), encoding="utf-8")
    if args.plot or args.chart:
        from bench import plot  # Matplotlib is slow to import.

        if args.plot:
            plot.save_rows(run, args.plot)
        if args.chart:
            plot.save_chart(run, args.models, args.chart)
    misses = list(bars.misses(run)) if args.check else []
    if args.check:
        print("\n".join(misses) or "No bar was missed.")
    return int(bool(misses) or any(result.failure for result in run.results))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    names = [*groups(), "all"]
    add("groups", nargs="*", help=f"of {', '.join(names)} (default: {' '.join(_DEFAULT_GROUPS)})")
    add("--only", type=re.compile, default="", metavar="REGEX", help="run the rows that match")
    add("--rounds", type=_positive, default=6, help="bursts or runs each (default: %(default)s)")
    add("--seed", type=int, default=SWEEP_SEED, help="of the sweep (default: %(default)s)")
    add(
        "--threads",
        type=_positive,
        default=min(machine.cores(), 16),
        help="to compile with; 1 lets XLA autotune each baseline alone (default: %(default)s)",
    )
    add(
        "--peers",
        nargs="*",
        choices=peers.TITLES,
        metavar="NAME",
        help=f"also time these, or all, of {', '.join(peers.TITLES)} (default group: peers)",
    )
    add("--check", action="store_true", help="also fail on a speed below our bar for an H100")
    add("--json", type=Path, metavar="FILE", help="save the run, after every row")
    add("--markdown", type=Path, metavar="FILE", help="write the tables as Markdown")
    add("--plot", type=Path, metavar="FILE", help="draw every row as a PNG")
    add("--chart", type=Path, metavar="FILE", help="draw the README's chart of a few rows")
    add("--models", type=Path, metavar="FILE", help="add GPT-2 to it, from `programs --json`")
    add("--load", type=Path, nargs="+", metavar="FILE", help="merge saved runs; measure nothing")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.groups if name not in names]:
        parser.error(f"unknown group {unknown[0]!r}: choose from {', '.join(names)}")
    if args.models and not (args.chart and args.models.is_file()):
        parser.error("--models needs --chart, and a file that `programs --json` has saved")
    alone = [name for name, group in groups().items() if group.environment]
    if "all" in args.groups:
        args.groups = [
            name for name in groups() if args.load or name in args.groups or name not in alone
        ]
    args.peers = list(peers.TITLES) if args.peers == [] else list(dict.fromkeys(args.peers or ()))
    for name in () if args.load else alone:
        if name in args.groups and (args.peers or {*args.groups} != {name}):
            parser.error(f"run {name} alone, since its environment would slow other baselines")
    return args


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _load(args: argparse.Namespace) -> Run:
    try:
        run = results.load(args.load)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SystemExit(f"Cannot load the saved runs: {type(error).__name__}: {error}") from None
    if args.groups:
        run.results = [result for result in run.results if result.group in args.groups]
    if args.json:
        run.save(args.json)
    return run


def _measure(args: argparse.Namespace) -> Run:
    definitions = groups(args.seed)
    names = dict.fromkeys(args.groups or (["peers"] if args.peers else _DEFAULT_GROUPS))
    for name in names:
        os.environ.update(definitions[name].environment)
    machine.require_gpu()
    settings = {"rounds": args.rounds, "compile threads": args.threads}
    facts = machine.describe(*peers.PACKAGES) | settings
    if "sweep" in names:
        facts["sweep seed"] = args.seed
    run = Run(facts, [Result(n, row) for n in names for row in definitions[n].rows])
    chosen = [result for result in run.results if args.only.search(str(result.row))]
    if not chosen:
        raise SystemExit(f"No row matches {args.only.pattern!r}. Rows are named as in 64x32x16 NT.")

    progress = functools.partial(output.progress, time.monotonic())

    def on_compiled(done: int, total: int) -> None:
        if 10 * done // total > 10 * (done - 1) // total:
            progress(f"compiled {done} of {total} programs")

    progress(f"compiling {len(chosen)} rows for an {facts['card']}")
    finished = measure.run(
        chosen,
        definitions,
        rounds=args.rounds,
        threads=args.threads,
        peer_names=args.peers,
        on_compiled=on_compiled,
    )
    for count, result in enumerate(finished, start=1):
        progress(f"{count}/{len(chosen)} {result.group} {result.row}: {_outcome(result)}")
        if args.json:
            run.save(args.json)
    return run


def _outcome(result: Result) -> str:
    if result.failure:
        return f"FAILED: {result.failure:.200}"
    ratio = f"ratio {result.ratio:.3f} to {result.baseline}" if result.ratio else "no baseline"
    sustained = f", {result.sustained_ratio:.3f} sustained" if result.sustained_ratio else ""
    return f"{result.our_us:.1f} µs, {ratio}{sustained}"


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
