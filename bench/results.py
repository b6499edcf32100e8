"""Measurements, their files, and their summaries."""

import json
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from bench import output
from bench.gemm import Gemm
from bench.groups import Against, Row, groups
from bench.ragged import RaggedGemm
from bench.symmetric import SymmetricGemm

_GROUPS = groups()


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@dataclass
class PeerResult:
    """The time of a peer's fastest config on a row, or the reason why it has none."""

    us: float | None = None
    error: float | None = None
    config: str | None = None
    reason: str | None = None
    trials_us: dict[str, float] = field(default_factory=dict)  # Each right config's time.
    failures: dict[str, str] = field(default_factory=dict)  # What went wrong with the others.


@dataclass
class Result:
    """A row of a group. One that has not run has neither times nor a failure."""

    group: str
    row: Row
    baseline_us: float | None = None
    our_us: float | None = None
    error: float | None = None
    baseline_error: float | None = None
    baseline: str | None = None  # The name of the fastest baseline.
    kernel: str | None = None
    config: str | None = None
    failure: str | None = None
    baseline_failure: str | None = None
    scratch_bytes: int | None = None
    peers: dict[str, PeerResult] = field(default_factory=dict)
    # A sustained group has these wall times beside the GPU times of bursts.
    sustained_baseline_us: float | None = None
    sustained_our_us: float | None = None

    @property
    def ran(self) -> bool:
        return self.our_us is not None or self.failure is not None

    @property
    def ratio(self) -> float | None:
        return _ratio(self.baseline_us, self.our_us)

    @property
    def sustained_ratio(self) -> float | None:
        return _ratio(self.sustained_baseline_us, self.sustained_our_us)


def _ratio(baseline_us: float | None, our_us: float | None) -> float | None:
    return baseline_us / our_us if baseline_us and our_us else None


@dataclass
class Run:
    facts: dict[str, Any]  # The card, versions and settings.
    results: list[Result]

    def by_group(self) -> dict[str, list[Result]]:
        """Returns the results of each group of which anything ran."""
        names = dict.fromkeys(result.group for result in self.results if result.ran)
        return {name: [r for r in self.results if r.group == name] for name in names}

    def save(self, path: Path) -> None:
        rows = [{"name": str(r.row), "ratio": r.ratio} | asdict(r) for r in self.results]
        output.save(path, self.facts, rows)


def load(paths: Iterable[Path]) -> Run:
    """Merges saved runs. Where several have measured a row, the last one counts."""
    facts: dict[str, Any] = {}
    merged: dict[tuple[str, str], Result] = {}
    for path in paths:
        saved = json.loads(path.read_text())
        if facts and facts["card"] != saved["facts"]["card"]:
            raise ValueError(f"{path} is from an {saved['facts']['card']}, not an {facts['card']}")
        facts |= saved["facts"]
        for fields in saved["results"]:
            key = (fields["group"], fields.pop("name"))
            del fields["ratio"]
            gemm = fields["row"]["gemm"]
            kind = (
                RaggedGemm if "experts" in gemm else SymmetricGemm if "symmetric" in gemm else Gemm
            )
            known = {name: x for name, x in fields["row"].items() if name in Row.__annotations__}
            known["gemm"] = kind(**gemm)
            peers = {name: PeerResult(**x) for name, x in fields.get("peers", {}).items()}
            result = Result(**fields | {"row": Row(**known), "peers": peers})
            if result.ran or key not in merged:
                merged[key] = result
    return Run(facts, list(merged.values()))


@dataclass(frozen=True)
class Summary:
    timed: int
    rows: int  # The number of rows that should have a baseline.
    mean: float | None  # The geometric mean of the ratios.
    worst: float | None


def summarize(name: str, results: Sequence[Result]) -> Summary:
    group = _GROUPS[name]
    timed = [r.ratio for r in results if r.ratio is not None]
    rows = sum(result.row.against != Against.NOTHING for result in results)
    ratios = [r.ratio for r in results if r.ratio and r.row.against == group.mean_against]
    mean = statistics.geometric_mean(ratios) if ratios else None
    return Summary(len(timed), rows, mean, min(timed, default=None))
