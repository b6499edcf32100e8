"""The benchmark's columns for other libraries. Its clock is replaced, so nothing here is timed."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from bench import __main__ as cli
from bench import baselines, machine, peers, results
from bench.check import Check
from bench.gemm import Gemm, cube
from bench.groups import Row, groups
from bench.ragged import RaggedGemm
from jaxgemm.runtime import timing

GEMM = Gemm(8, 24, 16)


def variant(us, offset=0):
    """A config whose calls say how long they take."""

    def baseline(sets):
        return SimpleNamespace(us=us), GEMM.with_jnp()(*sets[0]) + offset

    return lambda gemm: baseline


def broken(gemm):
    raise RuntimeError("no compiler")


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Measures one tiny row against these peers, and returns the file that it was saved in."""
    options = {} if jax.default_backend() == "gpu" else {"target": "h100"}
    group = replace(groups()["peers"], rows=(Row(GEMM),), options=options)
    monkeypatch.setattr(cli, "groups", lambda *_: {"peers": group})
    monkeypatch.setattr(machine, "require_gpu", lambda: None)
    monkeypatch.setattr(timing, "compare_us", lambda xs, **_: [getattr(x, "us", 2.0) for x in xs])

    def measure(**offers):
        for name, variants in offers.items():
            monkeypatch.setitem(
                sys.modules, f"bench.peers.{name}", SimpleNamespace(variants=variants)
            )
        assert cli.main(["--json", str(tmp_path / "run.json"), "--peers", *offers]) == 0
        return tmp_path / "run.json"

    return measure


def test_the_fastest_right_config_counts_and_failures_cost_only_themselves(run, capsys):
    configs = {
        "slow": variant(9.0),
        "fast": variant(1.0),
        "wrong": variant(0.5, offset=1),
        "broken": broken,
    }
    path = run(triton=lambda _: configs, cutlass=broken, pallas=lambda _: {"only": broken})
    (result,) = results.load([path]).results
    triton, cutlass, pallas = result.peers.values()
    assert (result.baseline, result.ratio) == ("jnp.matmul", 1)
    assert (triton.us, triton.config, triton.trials_us) == (1, "fast", {"slow": 9, "fast": 1})
    assert list(triton.failures) == ["wrong", "broken"] and 0 < triton.error < 0.01
    assert (cutlass.us, cutlass.reason) == (None, "RuntimeError: no compiler")
    assert (pallas.us, pallas.reason) == (None, "every config failed")
    out = capsys.readouterr().out
    assert "Triton µs" in out and "No CUTLASS for 8x24x16 NN: RuntimeError" in out

    saved = json.loads(path.read_text())
    del saved["results"][0]["peers"]  # As earlier releases wrote it.
    path.write_text(json.dumps(saved))
    assert results.load([path]).results == [replace(result, peers={})]


@pytest.mark.parametrize(
    ("gemm", "reason"),
    [
        (cube(256, batch=2), "only plain products"),
        (cube(256, layer="bias+GELU"), "only plain products"),
        (RaggedGemm(256, 256, 256, experts=2, gradient="rhs"), "only plain products"),
        (cube(256, dtype="float64"), "float64"),
        (cube(256, dtype="float32", precision="BF16_BF16_F32_X3"), "BF16_BF16_F32_X3"),
        (cube(256), "torch is not installed"),
    ],
)
def test_a_peer_says_why_it_declines(gemm, reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "bench.peers.cublas", raising=False)
    with pytest.raises(peers.Declined, match=reason):
        peers.variants("cublas", gemm)


def test_only_a_peer_may_truncate_to_tf32():
    gemm = cube(1024, dtype="float32")
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024), np.float32)
    out = np.matmul(*((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b)))
    check = Check(gemm)
    assert check(a, b, out, peer=True).wrong == 0 < check(a, b, out).wrong
    assert check(a, b, out, precision="highest", peer=True).wrong > out.size / 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_pallas_kernels_lower_for_hopper(dtype, monkeypatch):
    pallas = pytest.importorskip("bench.peers.pallas")

    def lower(gemm, product):
        return jax.jit(product).trace(*gemm.operands).lower(lowering_platforms=("cuda",))

    monkeypatch.setattr(machine, "is_hopper", lambda: True)
    monkeypatch.setattr(pallas.shipped, "get_num_sms", lambda: 132)
    monkeypatch.setattr(baselines, "of_jax", lower)
    gemm = cube(512, dtype=dtype)
    first, *_ = peers.variants("pallas", gemm).values()
    assert "mosaic_gpu" in first(gemm).as_text()
