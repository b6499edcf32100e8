"""The benchmark's summaries, saved runs and chart."""

import json
from dataclasses import astuple, replace

import pytest

from bench import __main__ as cli
from bench import bars, plot, results
from bench.gemm import cube
from bench.groups import Against, Row, groups
from bench.results import Result, Run, summarize

FACTS = {"card": "NVIDIA Test", "jax": "0"}


def timed(group, gemm, baseline_us, our_us):
    return Result(group, Row(gemm), baseline_us, our_us, error=1e-3)


def test_the_mean_of_the_ragged_rows_is_against_torch():
    rows = [
        Result("ragged", row, 110 if row.against == Against.TORCH else 5000, 100)
        for row in groups()["ragged"].rows
    ]
    assert summarize("ragged", rows).mean == pytest.approx(1.1)


def test_a_summary_has_the_mean_and_the_worst_of_the_rows_that_ran():
    loss, win = timed("sweep", cube(16), 5, 10), timed("sweep", cube(999), 80, 10)
    summary = summarize("sweep", [loss, win, Result("sweep", Row(cube(48)))])
    assert astuple(summary) == (2, 3, pytest.approx(2), 0.5)


@pytest.mark.slow
def test_saved_runs_merge_and_render(tmp_path, capsys):
    first, second, text, picture = (tmp_path / name for name in ("1", "2", "t.md", "p.png"))
    rows = [
        timed(name, row.gemm, 1000, 2000) for name, group in groups().items() for row in group.rows
    ]
    Run(FACTS, rows).save(first)
    Run(FACTS, [replace(rows[0], our_us=500), Result("large", rows[1].row)]).save(second)
    options = ["--markdown", text, "--plot", picture]
    assert cli.main(list(map(str, ["--load", first, second, *options]))) == 0
    markdown = text.read_text(encoding="utf-8")
    assert "| 4096x4096x4096 NN | 1000.0 | 500.0 | 275 TFLOP/s | 2.000 |" in markdown
    assert "| 4096x4096x4096 NT | 1000.0 | 2000.0 | 69 TFLOP/s | 0.500 |" in markdown
    assert "| 1x14336x4096 NN | 1000.0 | 2000.0 | 0.06 TB/s |" in markdown
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 130


@pytest.mark.slow
def test_bars_count_only_when_asked_for(tmp_path, capsys):
    rows = [Result(name, row, 1000, 10) for name, group in groups().items() for row in group.rows]
    command = ["--load", str(path := tmp_path / "run.json")]
    Run(FACTS, rows).save(path)
    assert cli.main([*command, "--check"]) == 0
    Run(FACTS, [replace(x, our_us=1005) for x in rows]).save(path)
    assert cli.main(command) == 0 and "MISSED" not in capsys.readouterr().out
    assert cli.main([*command, "--check"]) == 1
    out = capsys.readouterr().out
    assert "MISSED odd 4095x4095x4095 NN: 0.995, for a bar of 3.2" in out
    assert "MISSED the mean of large" in out and "MISSED large" not in out


def test_the_sweep_may_lose_only_a_few_short_calls():
    def misses(losses, us):
        rows = [timed("sweep", cube(16), us, 1.1 * us)] * losses
        return list(bars.misses(Run(FACTS, rows + [timed("sweep", cube(999), 20, 10)] * 90)))

    assert misses(5, 2) == []
    assert misses(6, 2) == ["MISSED sweep: 6 below 0.97, for a bar of 5"]
    assert misses(1, 6) == ["MISSED sweep 16x16x16 NN: 0.909, for a bar of 0.97"]


def test_a_run_that_was_saved_with_its_bars_loads(tmp_path):
    run, path = Run(FACTS, [timed("large", cube(4096), 3, 2)]), tmp_path / "run.json"
    run.save(path)
    saved = json.loads(path.read_text())
    saved["results"][0]["row"] |= {"bar": 0.99, "scratch_bar": None}
    path.write_text(json.dumps(saved))
    assert results.load([path]) == run


@pytest.mark.parametrize(
    "speed", [{"ratios": {"accelerated": 2}}, {"sides": [{"gpu_us": 6}, {"gpu_us": 3}]}]
)
def test_the_chart_has_every_headline_and_the_model(tmp_path, speed):
    saved, models, picture = (tmp_path / name for name in ("run", "models", "chart.png"))
    rows = [timed(name, row.gemm, 3, 2) for name, group in groups().items() for row in group.rows]
    Run(FACTS, rows).save(saved)
    gpt2 = {"name": "gpt2", "failure": None, **speed}
    models.write_text(json.dumps({"results": [gpt2]}))
    ratios = [bar.ratio for bar in plot.bars(Run(FACTS, rows), models)]
    assert ratios == pytest.approx([2, *[1.5] * (len(plot._HEADLINES) + 1)])
    options = ["--load", saved, "--models", models, "--chart", picture]
    assert cli.main(["large", *map(str, options)]) == 0
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_runs_from_different_cards_do_not_merge(tmp_path):
    Run(FACTS, []).save(tmp_path / "1")
    Run({"card": "NVIDIA Other"}, []).save(tmp_path / "2")
    with pytest.raises(SystemExit, match="NVIDIA Other"):
        cli.main(["--load", str(tmp_path / "1"), str(tmp_path / "2")])
