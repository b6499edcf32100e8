"""`python -m jaxgemm`."""

import os
import re
import subprocess
import sys

import pytest

import jaxgemm
from jaxgemm import __main__ as demo
from jaxgemm import target as targets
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
