"""The benchmark's rows, and how it runs them. Its clock is replaced, so nothing here is timed."""

import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from bench import __main__ as cli
from bench import baselines, machine, measure, results, sustained
from bench.check import Check
from bench.gemm import LAYOUTS, Gemm
from bench.groups import Against, Row, groups, random_gemms
from bench.operands import Pool
from jaxgemm import target as targets
from jaxgemm.runtime import direct, timing
from tests.programs.marks import cpu_only
from tests.scale import SCALE

TINY = (Gemm(8, 24, 16, "TN"), Gemm(5, 7, 9, "NT", "float16", batch=3))
TINY_LAYERS = (
    Gemm(8, 24, 16, layer="gated residual"),
    Gemm(8, 24, 16, "NT", layer="SwiGLU", backward=True),
)


@pytest.fixture
def clock(monkeypatch):
    """Lets the runner measure tiny rows anywhere. Holds the contenders of each comparison."""
    compared = []

    def compare_us(contenders, **_):
        compared.append(contenders)
        return [*(3.0 + i for i in range(len(contenders) - 1)), 2.0]

    def tiny_groups(*seed):
        rows = tuple(Row(gemm) for gemm in TINY)
        options = {} if jax.default_backend() == "gpu" else {"target": "h100"}
        real = groups(*seed)
        return {
            "small": replace(real["small"], rows=rows, options=options),
            "decode": replace(
                real["decode"], rows=(Row(TINY[0], rotate_weights=True),), options=options
            ),
            "fused": replace(real["fused"], rows=tuple(map(Row, TINY_LAYERS)), options=options),
            "odd": replace(real["odd"], rows=rows[:1]),
        }

    monkeypatch.setattr(machine, "require_gpu", lambda: None)
    monkeypatch.setattr(timing, "compare_us", compare_us)
    monkeypatch.setattr(cli, "groups", tiny_groups)
    return compared


def test_random_gemms_follow_their_distribution():
    gemms = random_gemms(1, 2000)
    sizes = np.array([(gemm.m, gemm.n, gemm.k) for gemm in gemms])
    assert sizes.min() >= 16 and sizes.max() <= 16384
    assert np.mean(sizes % 64 == 0) == pytest.approx(0.5, abs=0.03)
    assert np.median(np.log2(sizes)) == pytest.approx(9, abs=0.3)
    assert {gemm.layout for gemm in gemms} == set(LAYOUTS)
    assert gemms[:10] == random_gemms(1, 10) != random_gemms(2, 10)


def test_rows_of_a_group_are_distinct():
    for group in groups().values():
        assert len(set(map(str, group.rows))) == len(group.rows)


def test_the_fused_rows_are_one_kernel_each():
    for row in groups()["fused"].rows:
        with jaxgemm.options(target="h100"):
            (record,) = jaxgemm.explain(row.gemm.with_jaxgemm(), *row.gemm.operands)
        assert record.kernel and not record.unfused, record


def shrunk(name, text):
    """Returns the one row of a group whose name ends in this text, at a size that a CPU can do."""
    (row,) = (row for row in groups()[name].rows if str(row).endswith(text))
    m, n, k = (min(size, 256) for size in (row.gemm.m, row.gemm.n, row.gemm.k))
    return replace(row, gemm=replace(row.gemm, m=m, n=n, k=k, batch=min(row.gemm.batch, 5)))


@pytest.fixture
def run_row(clock, monkeypatch, tmp_path):
    """Measures one row with the false clock, and returns its saved result."""

    def run(row):
        options = {} if jax.default_backend() == "gpu" else {"target": "h100"}
        group = replace(groups()["precision"], rows=(row,), options=options)
        monkeypatch.setattr(cli, "groups", lambda *_: {"precision": group})
        cli.main(["precision", "--json", str(tmp_path / "row.json")])
        return results.load([tmp_path / "row.json"]).results[0]

    return run


@pytest.mark.parametrize("name", ["f32", "complex", "tiny", "quantized", "precision", "ragged"])
def test_every_precision_has_a_kernel(name):
    for row in groups()[name].rows:
        with row.gemm.dtypes_enabled(), jaxgemm.options(target="h100", family=row.family):
            (record,) = jaxgemm.explain(row.gemm.with_jaxgemm(), *row.gemm.operands)
        assert record.kernel and not record.unfused, (row, record)


@pytest.mark.parametrize(
    ("name", "text", "baseline", "most_error"),
    [
        ("tiny", "f64", "jnp.matmul", 1e-15),
        ("complex", "TN complex64", "jnp.matmul", 4e-4),
        ("quantized", "NN int8", "lax.dot", 0),
        ("quantized", "4096x14336x4096 NN int4 weights", "dequantize, jnp.matmul", 5e-3),
        *(
            ("quantized", f"4096x14336x4096 NT {name} weights", "dequantize, jnp.matmul", 6e-3)
            for name in ("uint4", "NVFP4")
        ),
        ("precision", "e4m3 x e5m2", "dequantize, jnp.matmul", 8e-3),
    ],
)
def test_both_errors_are_recorded(run_row, name, text, baseline, most_error):
    result = run_row(shrunk(name, text))
    assert (result.failure, result.baseline_failure) == (None, None)
    assert (result.baseline, result.ratio) == (baseline, 1.5)
    assert max(result.error, result.baseline_error) <= most_error


def test_the_symmetric_rows_compute_one_triangle_and_are_checked(run_row):
    for row in groups()["symmetric"].rows:
        with jaxgemm.options(target="h200"):
            (record,) = jaxgemm.explain(row.gemm.with_jaxgemm(), *row.gemm.operands)
        assert record.kernel.endswith("_symmetric"), record
    row = shrunk("symmetric", "x.T @ x")
    result = run_row(row)
    assert (result.row, result.failure, result.baseline_failure) == (row, None, None)


def test_highest_must_be_as_exact_as_its_baseline(run_row, monkeypatch):
    right = Gemm.with_jaxgemm
    monkeypatch.setattr(Gemm, "with_jaxgemm", lambda gemm: lambda *x: right(gemm)(*x) + 3e-5)
    result = run_row(shrunk("f32", "highest"))
    assert result.failure == "its error is larger than the baseline's"
    assert result.error > result.baseline_error > 0


def test_a_row_without_its_baseline_is_still_timed(run_row, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = run_row(shrunk("quantized", "e4m3 blocks"))
    assert (result.failure, result.our_us, result.ratio) == (None, 2.0, None)
    assert "NO BASELINE for precision 256x256x256 NT e4m3 blocks" in capsys.readouterr().out


def test_all_variants_with_scaled_weights_agree():
    gemm = Gemm(8, 24, 16, "NT", storage="int8 weights")
    operands, check = Pool([gemm]).compile_draw(gemm)(), Check(gemm)
    outputs = [variant(gemm)([operands])[1] for variant in baselines.variants(gemm).values()]
    assert len(outputs) == 2 and all(check(*operands, out).error < 5e-3 for out in outputs)


def test_sustained_rows_take_turns_in_runs_of_half_a_second(clock, monkeypatch, tmp_path, capsys):
    now, runs = [0.0], []

    def run_of(call):
        side = clock[0].index(call)

        def run(count):
            seconds = count * (4e-6, 5e-6)[side]  # In bursts, they take 3 µs and 2.
            runs.append((side, seconds))
            now[0] += seconds

        return run

    small = replace(cli.groups()["small"], rows=(Row(TINY[0]),), is_sustained=True)
    monkeypatch.setattr(cli, "groups", lambda *_: {"sustained": small})
    monkeypatch.setattr(sustained, "run_of", run_of)
    monkeypatch.setattr(sustained, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    path = tmp_path / "run.json"
    assert cli.main(["sustained", "--rounds", "2", "--check", "--json", str(path)]) == 1
    sides, seconds = zip(*runs, strict=True)
    assert sides == (0, 0, 1, 1, 0) and min(seconds) >= 0.5  # The first run only warms the card.
    (result,) = results.load([path]).results
    assert (result.ratio, result.sustained_ratio) == pytest.approx((1.5, 0.8))
    out = capsys.readouterr().out
    assert "wall time at the power limit" in out and "MISSED sustained 8x24x16 TN: 0.800" in out


def test_layers_and_their_gradients_are_measured(clock, capsys):
    assert cli.main(["fused"]) == 0
    assert "8x24x16 NT SwiGLU vjp" in capsys.readouterr().out
    for gemm, contenders in zip(TINY_LAYERS, clock, strict=True):
        for contender in contenders:
            shapes = [x.shape for x in jax.tree.leaves(contender())]
            assert shapes == [x.shape for x in gemm.outputs]


def test_group_sizes_are_uneven_and_fill_the_rows():
    for row in groups()["ragged"].rows:
        sizes = row.gemm.sizes
        assert (len(sizes), sizes.sum()) == (row.gemm.experts, row.gemm.m)
        assert sizes.max() > 4 * sizes.min() > 0 and np.mean(sizes % 16 == 0) < 0.2


@cpu_only
@pytest.mark.slow
def test_ragged_rows_are_measured_against_their_own_baselines(clock, monkeypatch, tmp_path, capsys):
    def grouped_mm(a, b, offs):
        assert offs.dtype == np.int32
        products = [x @ w for x, w in zip(np.split(a, offs[:-1]), b, strict=True)]
        return jnp.concatenate(products, dtype=a.dtype)

    cuda = SimpleNamespace(synchronize=lambda: None)
    torch = SimpleNamespace(from_dlpack=np.asarray, _grouped_mm=grouped_mm, cuda=cuda)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(measure, "_ROTATION_BYTES", 1 << 14)
    group = groups()["ragged"]
    kinds = {row.against: row for row in group.rows if not row.family}
    rows = [
        replace(row, gemm=replace(row.gemm, m=m, n=64, k=256, experts=3))
        for m, row in enumerate(group.rows if SCALE > 1 else kinds.values(), start=90)
    ]
    small = replace(group, rows=tuple(rows), options={"target": "h100"})
    monkeypatch.setattr(cli, "groups", lambda *_: {"ragged": small})
    assert cli.main(["ragged", "--json", str(tmp_path / "run.json")]) == 0

    saved = results.load([tmp_path / "run.json"]).results
    assert [result.row for result in saved] == rows
    assert all(r.scratch_bytes is not None and not r.baseline_failure for r in saved)
    assert {result.row.against: result.baseline for result in saved} == {
        Against.USUAL: "lax.ragged_dot",
        Against.TORCH: "torch._grouped_mm",
        Against.FORWARD: "jaxgemm, forward",
        Against.NOTHING: None,
    }
    assert all(contender() is not None for contenders in clock for contender in contenders)
    assert "ragged: temporary buffers" in capsys.readouterr().out


@pytest.mark.parametrize("offset", [0, 1])
def test_the_block_gemm_is_a_baseline_that_must_be_right(run_row, monkeypatch, offset):
    def as_function(launches, result):
        return lambda a, b: (a.reshape(256, 256) @ b.reshape(256, 256)).ravel() + offset

    monkeypatch.setattr(machine, "card", lambda: targets.named("h100"))
    monkeypatch.setattr(direct, "as_function", as_function)
    result = run_row(shrunk("block-api", ""))
    if offset:
        assert result.failure.startswith("block_gemm.cuh: ") and result.ratio is None
    else:
        assert (result.failure, result.baseline, result.ratio) == (None, "block_gemm.cuh", 1.5)


def test_triton_counts_only_where_it_keeps_to_mma_sync(clock, monkeypatch, capsys):
    def compiled(config, gemm):
        assert os.environ["DISABLE_MMA_V3"] == "1"
        return SimpleNamespace(
            asm={"ptx": "wgmma" if config[1:] == (256, 64, 8, 3) else "mma.sync"}
        )

    triton = SimpleNamespace(Config=lambda *fields: fields, compiled=compiled)
    triton.variant = lambda _, gemm: baselines.of_jax(gemm, gemm.with_jnp())
    monkeypatch.setattr("bench.peers.triton", triton, raising=False)
    monkeypatch.setenv("DISABLE_MMA_V3", "0")
    options = {} if jax.default_backend() == "gpu" else {"target": "h100"}
    rows = (shrunk("triton-mma", "4096 NN sm80"),)
    group = replace(groups()["triton-mma"], rows=rows, options=options)
    monkeypatch.setattr(cli, "groups", lambda *_: {"triton-mma": group})
    assert cli.main(["triton-mma"]) == 0
    out = capsys.readouterr().out
    assert "1.500 to Triton (128, 256, 64, 8, 4)" in out and "did not keep to mma.sync" in out
    assert list(map(len, clock)) == [5]


@pytest.mark.parametrize("others", [["large"], ["all"], ["--peers"]])
def test_a_group_with_an_environment_runs_alone(others, capsys):
    assert "triton-mma" not in cli._parse(["all"]).groups
    with pytest.raises(SystemExit):
        cli.main(["triton-mma", *others])
    assert "run triton-mma alone" in capsys.readouterr().err


def test_a_run_is_shown_and_saved(clock, tmp_path, capsys):
    path = tmp_path / "new" / "run.json"
    assert cli.main(["small", "--json", str(path)]) == 0
    saved = json.loads(path.read_text())
    assert saved["facts"]["jax"] == jax.__version__
    assert [row["ratio"] for row in saved["results"]] == [1.5, 1.5]
    assert all(row["kernel"].startswith("jaxgemm") and row["config"] for row in saved["results"])
    assert "3 of 5x7x9 NT f16" in capsys.readouterr().out
    for baseline, ours in clock:
        np.testing.assert_allclose(*np.float32([baseline(), ours()]), rtol=0.01, atol=0.01)


def test_decode_rows_rotate_their_weights(clock, monkeypatch):
    monkeypatch.setattr(measure, "_ROTATION_BYTES", 2 * TINY[0].operands[1].size * 2)
    assert cli.main(["decode"]) == 0
    ((_, ours),) = clock
    outputs = [np.asarray(ours()).tobytes() for _ in range(4)]
    assert len(set(outputs)) == 3 and outputs[3] == outputs[0]


def test_a_wrong_row_fails_and_the_others_run(clock, monkeypatch, tmp_path):
    right = Gemm.with_jaxgemm

    def first_is_wrong(gemm):
        return lambda a, b: right(gemm)(a, b).at[0, 0].add(gemm == TINY[0])

    monkeypatch.setattr(Gemm, "with_jaxgemm", first_is_wrong)
    assert cli.main(["small", "--json", str(tmp_path / "run.json")]) == 1
    wrong, good = results.load([tmp_path / "run.json"]).results
    assert (wrong.failure, wrong.ratio) == ("1 of 192 elements are wrong", None)
    assert (good.failure, good.ratio) == (None, 1.5)


@cpu_only
def test_a_fallback_never_counts(clock, capsys):
    assert cli.main(["odd"]) == 1
    assert "left to XLA" in capsys.readouterr().out
    assert not clock


@cpu_only
@pytest.mark.parametrize("command", [[], ["ladder"], ["overhead"], ["contention"], ["quantize"]])
def test_measuring_needs_a_gpu(command):
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        cli.main(command)
