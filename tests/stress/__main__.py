"""Stresses the kernels on a GPU. The exit status is 1 if any check fails."""

import argparse
import os
import re
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.stress.parts import PARTS
from tests.stress.pool import Pool


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}; by default, all")
    add("--seed", type=int, default=0, help="of the random problems")
    add("--count", type=int, default=2000, help="how many random problems (%(default)s)")
    add("--start", type=int, default=0, help="the number of the first random problem")
    add("--repeats", type=int, default=1000, help="of each kind of kernel (%(default)s)")
    add("--calls", type=int, default=100_000, help="while memory is watched (%(default)s)")
    add("--only", type=re.compile, default=".*", help="a pattern that a check's name must match")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)), help="most processes a part")
    add("--timeout", type=float, default=120, help="seconds for one check (%(default)s)")
    add("--logs", type=Path, help="a folder in which to keep each process's output")
    add("--dry", action="store_true", help="try the command itself, small and without a GPU")
    settings = parser.parse_args(arguments)
    if unknown := [name for name in settings.parts if name not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    if min(settings.count, settings.repeats, settings.calls, settings.workers) < 1:
        parser.error("--count, --repeats, --calls and --workers must be at least 1")
    return settings


def run(pools):
    """Side by side, and then those that need the GPU to themselves. A signal ends them early."""

    def stop(*_):
        for pool in pools:
            pool.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with ThreadPoolExecutor(len(pools)) as threads:
        list(threads.map(Pool.run, [pool for pool in pools if not pool.part.runs_alone]))
    for pool in pools:
        if pool.part.runs_alone:
            pool.run()


def main(arguments=None):
    settings = parse(arguments)
    with tempfile.TemporaryDirectory(prefix="jaxgemm-stress-") as folder:
        pools = [Pool(name, settings, Path(folder)) for name in settings.parts or PARTS]
        pools = [pool for pool in pools if pool.names]
        if not pools:
            sys.exit(f"no check is named {settings.only.pattern}")
        run(pools)
    print("\nA dry run, which says nothing of a GPU:" if settings.dry else "\nSummary:")
    print(*(pool.summary() for pool in pools), sep="\n")
    return 0 if all(pool.succeeded for pool in pools) else 1


if __name__ == "__main__":
    sys.exit(main())
