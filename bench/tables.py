"""Shows a run of rows as tables, in a terminal or as Markdown."""

from collections.abc import Iterator, Sequence

from bench import peers
from bench.groups import Against, groups
from bench.output import Table, as_markdown, console, facts_line, number, show
from bench.pace import limits_us
from bench.results import PeerResult, Result, Run, summarize

_MORE_COLUMNS = ("our speed", "ratio", "", "our error")
_MOST_NAMED = 3  # A note names at most this many rows.


def show_run(run: Run) -> None:
    for table in _tables(run):
        show(table)
    console().print("", *_notes(run), sep="\n")


def markdown(run: Run) -> str:
    return "\n\n".join([*_notes(run), *map(as_markdown, _tables(run))]) + "\n"


def _tables(run: Run) -> Iterator[Table]:
    definitions, summaries = groups(), []
    for name, results in run.by_group().items():
        group, summary = definitions[name], summarize(name, results)
        baseline = "default" if group.against_default else "baseline"
        ran = [result for result in results if result.ran]
        peer_names = list(dict.fromkeys(peer for result in ran for peer in result.peers))
        times = (f"{x} µs" for x in (baseline, *map(peers.TITLES.get, peer_names), "ours"))
        yield Table(
            f"{name}: {group.title}",
            ("MxNxK", *times, *_MORE_COLUMNS, f"{baseline}'s"),
            [_cells(result, peer_names) for result in ran],
        )
        if peer_names:
            yield _peer_table(name, ran)
        if group.is_sustained:
            yield _sustained_table(name, ran)
        if group.shows_scratch:
            yield _scratch_table(name, results)
        peer = "" if group.mean_against == Against.USUAL else f" (vs {group.mean_against})"
        worst, mean = number(summary.worst, ".3f"), number(summary.mean, ".3f") + peer
        outcome = "FAILED" if any(result.failure for result in results) else ""
        summaries.append((name, f"{summary.timed} of {summary.rows}", worst, mean, outcome))
    header = ("group", "rows compared", "worst ratio", "geometric mean", "")
    yield Table("Summary", header, summaries)


def _peer_table(name: str, results: Sequence[Result]) -> Table:
    rows = [
        (
            str(r.row),
            peers.TITLES[peer],
            x.config or "",
            f"{r.row.gemm.tflops(x.us):.0f}",
            f"{x.us / r.our_us:.3f}",
            number(x.error, ".1e"),
        )
        for r in results
        for peer, x in r.peers.items()
        if x.us and r.our_us
    ]
    header = ("MxNxK", "peer", "config", "its TFLOP/s", "its time over ours", "its error")
    return Table(f"{name}: the fastest config of each peer", header, rows)


def _sustained_table(name: str, results: Sequence[Result]) -> Table:
    rows = [
        (
            str(r.row),
            number(r.sustained_baseline_us, ".1f"),
            f"{r.sustained_our_us:.1f}",
            f"{r.row.gemm.tflops(r.sustained_our_us):.0f} TFLOP/s",
            number(r.sustained_ratio, ".3f"),
            number(r.ratio, ".3f"),
        )
        for r in results
        if r.sustained_our_us
    ]
    header = ("MxNxK", "baseline µs", "ours µs", "our speed", "ratio", "ratio in bursts")
    return Table(f"{name}: wall time at the power limit", header, rows)


def _scratch_table(name: str, results: Sequence[Result]) -> Table:
    rows = [
        (str(r.row), f"{r.scratch_bytes:,}")
        for r in results
        if r.scratch_bytes is not None and r.row.against != Against.TORCH  # Those are repeats.
    ]
    return Table(f"{name}: temporary buffers", ("MxNxK", "bytes"), rows)


def _cells(result: Result, peer_names: Sequence[str]) -> tuple[str, ...]:
    return (
        str(result.row),
        number(result.baseline_us, ".1f"),
        *(number(result.peers.get(name, PeerResult()).us, ".1f") for name in peer_names),
        number(result.our_us, ".1f"),
        _speed(result),
        number(result.ratio, ".3f"),
        "FAILED" if result.failure else "",
        number(result.error, ".1e"),
        number(result.baseline_error, ".1e"),
    )


def _speed(result: Result) -> str:
    if result.our_us is None:
        return ""
    arithmetic_us, memory_us = limits_us(result.row.gemm)
    if memory_us > arithmetic_us:
        return f"{result.row.gemm.bytes_moved / result.our_us / 1e6:.2f} TB/s"
    return f"{result.row.gemm.tflops(result.our_us):.0f} TFLOP/s"


def _notes(run: Run) -> list[str]:
    return [
        facts_line(run.facts),
        "A ratio is the baseline's GPU time over ours. The error is relative to the float64 "
        "result, in the Frobenius norm.",
        *(f"FAILED {r.group} {r.row}: {r.failure}" for r in run.results if r.failure),
        *(
            f"NO BASELINE for {r.group} {r.row} from {r.baseline_failure:.500}"
            for r in run.results
            if r.baseline_failure
        ),
        *_peer_notes(run),
    ]


def _peer_notes(run: Run) -> Iterator[str]:
    """Yields each config that failed, and each reason for a blank once."""
    blanks: dict[tuple[str, str], list[str]] = {}
    for result in filter(lambda result: result.ran, run.results):
        for name, peer in result.peers.items():
            title = peers.TITLES[name]
            if peer.reason:
                blanks.setdefault((title, peer.reason), []).append(str(result.row))
            for config, failure in peer.failures.items():
                yield f"{title} failed on {result.row} with {config}: {failure:.300}"
    for (title, reason), rows in blanks.items():
        where = ", ".join(rows) if len(rows) <= _MOST_NAMED else f"{len(rows)} rows"
        yield f"No {title} for {where}: {reason:.300}"
