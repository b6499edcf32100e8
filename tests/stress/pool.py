"""Runs one part's checks in worker processes, and adds up what they report."""

import contextlib
import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import indent

from tests.stress import sanitizers
from tests.stress.parts import PARTS

MARK = "stress-event "  # Precedes a worker's events, among whatever else it prints.
_ROOT = Path(__file__).parents[2]
_PROGRESS_EVERY = 100
_SHOWN_LINES = 12
_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}


class Pool:
    def __init__(self, name, settings, folder):
        self.name, self.part, self.settings = name, PARTS[name], settings
        self.names = list(filter(settings.only.fullmatch, self.part.names(settings)))
        self._folder, self._kernels = folder / name, folder / "cache"
        self._outcomes, self._figures, self._seconds = {}, Counter(), 0
        self._processes, self._numbers, self._is_stopped = [], itertools.count(), False
        self._lock = threading.Lock()

    @property
    def succeeded(self):
        return set(self.names) <= set(self._outcomes) and "failed" not in self._outcomes.values()

    def run(self):
        self._start = time.monotonic()
        self._folder.mkdir()
        (self._folder / "job").write_bytes(pickle.dumps((self.name, self.names, self.settings)))
        count = min(self.part.workers, self.settings.workers, len(self.names))
        with ThreadPoolExecutor(count) as threads:
            for future in [threads.submit(self._keep_a_worker) for _ in range(count)]:
                future.result()
        self._seconds = time.monotonic() - self._start
        print(self.summary(), flush=True)

    def stop(self):
        self._is_stopped = True
        for process in self._processes:
            _kill(process)

    def summary(self):
        counts = Counter(self._outcomes.values())
        counts["not run"] = len(set(self.names) - set(self._outcomes))
        words = [f"{counts.pop('passed', 0)} of {len(self.names)} passed"]
        words += [f"{count} {outcome}" for outcome, count in counts.items() if count]
        groups = {"": words}  # A figure named "dtype: f32" goes on the line of the dtypes.
        for label, value in sorted(self._figures.items()):
            group, _, name = label.rpartition(": ")
            groups.setdefault(group, []).append(f"{name} {round(value, 1):,}")
        verdict = "ok" if self.succeeded else "FAILED"
        lines = [f"{self.name}: {verdict} in {self._seconds:.0f} s: {', '.join(groups.pop(''))}"]
        return "\n".join(lines + [f"  {group}: {', '.join(x)}" for group, x in groups.items()])

    def _keep_a_worker(self):
        """A fault on the GPU ends a process. Another takes over the checks that are left."""
        while not self._is_stopped:
            try:
                process = self._start_worker()
            except OSError as error:
                self._record("(start)", "failed", str(error))
                return
            with process:
                if not self._follow(process):
                    return

    def _start_worker(self):
        command = [sys.executable, "-m", "tests.stress.worker", self._folder]
        if self._tool:
            command = [*sanitizers.command(self._tool), *command]
        environment = {"JAXGEMM_CACHE_DIR": str(self._kernels), **os.environ, **_ENVIRONMENT}
        process = subprocess.Popen(
            command,
            cwd=_ROOT,
            env=environment | self.part.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    @property
    def _tool(self):
        return None if self.settings.dry else self.part.tool

    def _follow(self, process):
        """Records a worker's events until it ends. Returns whether it left checks undone."""
        name, is_checking, is_done = None, False, False
        tail, reports = deque(maxlen=_SHOWN_LINES), sanitizers.Reports(self._tool)
        with self._log() as log, _Watchdog(process, self.settings.timeout) as watchdog:
            for line in process.stdout:
                log.write(line)
                text, _, event = line.partition(MARK)
                tail.append(text)
                reports.read(text)
                if not event:
                    continue
                watchdog.reset()
                event = json.loads(event)
                is_checking, is_done = event["outcome"] == "begun", event["outcome"] == "done"
                if not is_done:
                    name = event["name"]
                if not (is_checking or is_done):
                    self._record(**event)
                    self._record_reports(name, reports)
            status = process.wait()
        if self._is_stopped:
            return False
        self._record_reports(name or "(start)", reports)
        if is_checking or status or not (name or is_done):
            cause = "timed out" if watchdog.has_fired else f"ended with status {status}"
            self._record(name or "(start)", "failed", f"its process {cause}:\n{''.join(tail)}")
        elif self._tool and name and not reports.is_complete:
            self._record(name, "failed", f"{self._tool} gave no summary:\n{''.join(tail)}")
        return name is not None and not is_done

    def _record_reports(self, name, reports):
        faults, set_aside = reports.take(name)
        with self._lock:
            self._figures.update(set_aside)
        if faults:
            self._record(name, "failed", f"{len(faults)} reports, the first of them:\n{faults[0]}")

    def _record(self, name, outcome, message="", figures=None):
        with self._lock:
            if self._outcomes.get(name) != "failed":
                self._outcomes[name] = outcome
            self._figures.update(figures)
            if outcome != "passed":
                print(f"{self.name} {name} {outcome}:\n{indent(message.rstrip(), '    ')}")
            if outcome == "failed":
                print(f"    To replay it: {self._replay(name)}")
            if len(self._outcomes) % _PROGRESS_EVERY == 0:
                passed, seconds = Counter(self._outcomes.values())["passed"], self._elapsed()
                print(f"{self.name}: {passed} of {len(self._outcomes)} passed after {seconds}")
            sys.stdout.flush()

    def _elapsed(self):
        return f"{time.monotonic() - self._start:.0f} s"

    def _replay(self, name):
        words = ["python -m tests.stress", self.name, f"--seed {self.settings.seed}"]
        if name in self.names:
            words.append(f"--start {name} --count 1" if name.isdigit() else f"--only {name}")
        return " ".join(words + ["--dry"] * self.settings.dry)

    def _log(self):
        folder = self.settings.logs or self._folder
        folder.mkdir(parents=True, exist_ok=True)
        return (folder / f"{self.name}-{next(self._numbers)}.log").open("w", buffering=1)


class _Watchdog(contextlib.AbstractContextManager):
    """Kills a process unless it is reset in time."""

    def __init__(self, process, seconds):
        self._process, self._seconds, self.has_fired = process, seconds, False
        self._start()

    def reset(self):
        self._timer.cancel()
        self._start()

    def __exit__(self, *_):
        self._timer.cancel()
        _kill(self._process)

    def _start(self):
        self._timer = threading.Timer(self._seconds, self._fire)
        self._timer.start()

    def _fire(self):
        self.has_fired = True
        _kill(self._process)


def _kill(process):
    """With its children, as compute-sanitizer has them."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
