"""The benchmarks of the host's costs, of contention and of quantizing."""

import contextlib
from types import SimpleNamespace

import pytest

import jaxgemm
from bench import __main__ as cli
from bench import machine
from bench.reports import contention, overhead, quantize
from jaxgemm import target as targets
from jaxgemm.runtime import timing
from tests.programs.marks import cpu_only


def test_the_hosts_costs_are_reported(monkeypatch, capsys):
    monkeypatch.setattr(machine, "require_gpu", lambda: None)
    monkeypatch.setattr(machine, "card", lambda: targets.named("h100"))
    monkeypatch.setattr(overhead, "_FIRST_CALLS", ())
    assert cli.main(["overhead", "--markdown"]) == 0
    out = capsys.readouterr().out
    assert all(x in out for x in ("| eager |", "| jitted |", "| 301x517x4191 NN |", "First call"))


@cpu_only
def test_contention_is_reported_for_each_count_of_held_sms(monkeypatch, capsys):
    spinner = SimpleNamespace(holding=lambda count: contextlib.nullcontext())
    monkeypatch.setattr(machine, "require_gpu", lambda: None)
    monkeypatch.setattr(machine, "card", lambda: targets.named("h100"))
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(contention, "Spinner", lambda _: spinner)
    monkeypatch.setattr(contention, "PRODUCTS", {"small": contention.plain(64, 64, 64)})
    with jaxgemm.options(target="h100"):
        assert cli.main(["contention"]) == 0
    out = capsys.readouterr().out
    assert "16 SMs held" in out and "several devices" in out


@cpu_only
def test_quantizing_is_reported_only_for_our_pass(monkeypatch, capsys):
    monkeypatch.setattr(machine, "require_gpu", lambda: None)
    monkeypatch.setattr(machine, "card", lambda: targets.named("a100"))
    monkeypatch.setattr(timing, "compare_us", lambda *_, **__: [3.0, 1.0])
    monkeypatch.setattr(quantize, "_ROTATION_BYTES", 1)
    monkeypatch.setattr(quantize, "ROWS", [quantize.Row((256, 256), ("1x128", "128x1"))])
    with pytest.raises(SystemExit, match="left to XLA"):
        cli.main(["quantize"])
    monkeypatch.setattr(quantize, "TARGET", "")
    assert cli.main(["quantize", "--markdown"]) == 0
    assert "| 1x128 + 128x1 | 3.0 | 1.0 | 3.00 | 266 |" in capsys.readouterr().out
