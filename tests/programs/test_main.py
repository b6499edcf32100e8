"""`python -m jaxgemm`."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

import jaxgemm
from jaxgemm import target as targets
from jaxgemm.__main__ import main
from jaxgemm.commands import benchmark, demo
from jaxgemm.commands.comparison import Row, Shape
from jaxgemm.runtime import timing


def run_on_cpu(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_without_a_gpu_it_multiplies_through_xla_and_compiles_for_an_h100():
    process = run_on_cpu("-m", "jaxgemm")
    assert process.returncode == 0, process.stderr
    for expected in ("through XLA", "elements match", "jaxgemm_sm90", "using Kernel ="):
        assert expected in process.stdout
    assert re.search(r"sm_90a .* cubin of [\d,]+ bytes, \d+ registers", process.stdout)


@pytest.mark.slow
def test_missing_nvrtc_is_a_message_and_not_a_traceback():
    hide_nvrtc = "import sys; sys.modules['cuda.bindings'] = None"
    process = run_on_cpu("-c", f"{hide_nvrtc}; from jaxgemm.__main__ import main; main()")
    assert process.returncode == 1
    assert "NVRTC, which is missing" in process.stderr and "pip install" in process.stderr
    assert "Traceback" not in process.stderr


def test_with_a_gpu_it_shows_the_card_and_both_speeds(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_GPU_SIZE", 128)
    monkeypatch.setattr(timing, "compare_us", lambda *_, **__: [2.0, 3.0])
    demo._show_gpu(targets.named("h100"))
    output = capsys.readouterr().out
    assert "sm_90, 132 SMs, 227 KiB" in output
    assert "1.50 times the speed of jnp.dot" in output


def test_one_wrong_element_is_noticed(monkeypatch):
    matmul = jaxgemm.matmul
    monkeypatch.setattr(jaxgemm, "matmul", lambda a, b: matmul(a, b).at[3, 5].add(1))
    with pytest.raises(SystemExit, match="1 of 4,096 elements differ"):
        demo._multiply(64)


def test_the_benchmark_says_that_it_needs_a_gpu():
    process = run_on_cpu("-m", "jaxgemm", "bench")
    assert process.returncode == 1
    assert "needs an NVIDIA GPU" in process.stderr and "Traceback" not in process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["64x64"], "not three sizes"),
        (["64x0x8"], "not three sizes"),
        (["--json", "missing/run.json"], "existing folder"),
        (["--plot", "run.txt"], "does not end in"),
        (["--dtype", "int8"], "invalid choice"),
    ],
)
def test_the_benchmark_refuses_bad_arguments_before_it_runs(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


@pytest.fixture
def posing_as_a_gpu(monkeypatch, on_cpu):
    """XLA's CPU computes both products. Ours takes 2 us, and `jnp.dot` 3."""
    monkeypatch.setattr(targets, "default_platform", lambda: "cuda")
    monkeypatch.setattr(timing, "compare_us", lambda *_, **__: [2.0, 3.0])


@pytest.mark.usefixtures("posing_as_a_gpu")
def test_the_benchmark_prints_and_saves_its_rows(tmp_path, capsys):
    saved, plot = tmp_path / "run.json", tmp_path / "run.png"
    main(["bench", "64x32x16", "8X8X300", f"--json={saved}", f"--plot={plot}", "--dtype=float16"])
    assert re.search(r"64x32x16 +2.0 +3.0 +\S+ +1.50", capsys.readouterr().out)
    rows = json.loads(saved.read_text())["rows"]
    assert [(x["shape"], x["wrong"]) for x in rows] == [("64x32x16", 0), ("8x8x300", 0)]
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("posing_as_a_gpu")
def test_the_benchmark_notices_one_wrong_element(monkeypatch, capsys):
    matmul = jaxgemm.matmul
    monkeypatch.setattr(jaxgemm, "matmul", lambda a, b: matmul(a, b).at[3, 5].add(1))
    with pytest.raises(SystemExit, match="values were wrong"):
        main(["bench", "64x32x16"])
    assert "1 WRONG" in capsys.readouterr().out


def test_the_benchmark_tries_other_configs_only_where_a_kernel_loses(capsys):
    times = {"wins": 9.0, "tunable": 20.0, "at its best": 12.0}
    rows = [Row(Shape(i, 1, 1), "kernel", 0, us, 10.0) for i, us in enumerate(times.values())]
    benchmark._advise(
        rows, [SimpleNamespace(share_after_tuning=lambda x=x: x) for x in (0, 0.5, 1)]
    )
    assert [x.tuned_us for x in rows] == [None, 10, 12]
    first, second = capsys.readouterr().out.splitlines()
    assert "1x1x1" in first and "ratio to 1.00" in first and "unlikely to help" in second


@pytest.mark.gpu
def test_the_benchmark_on_a_gpu(tmp_path):
    main(["bench", "512x384x256", f"--json={tmp_path / 'run.json'}"])
    (row,) = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert row["wrong"] == 0 and row["kernel"].startswith("jaxgemm_") and row["us"] > 0
