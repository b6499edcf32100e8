"""`python -m bench programs`, at tiny sizes and without a GPU's timer."""

import json
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgemm
from bench import __main__ as cli
from bench import bars, machine, sustained
from bench.programs import catalogue, check, compiling, measure, worker
from bench.programs.draw import Draw
from bench.programs.program import Program, training
from bench.programs.results import Result, Side
from bench.programs.steps import llama, models
from jaxgemm.runtime import timing
from tests.scale import SHARE
from tests.support import integers, lower_for_cuda, spec

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_compiles")

on_cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it would use the GPU")


# Each of the larger programs takes seconds to compile, so only a full run has them.
@pytest.mark.parametrize("name", catalogue.PROGRAMS if SHARE == 1 else catalogue.GROUPS["awkward"])
def test_every_side_of_a_program_agrees_with_plain_jax(name):
    try:
        program = catalogue.build(name, tiny=True)
    except ModuleNotFoundError as error:
        pytest.importorskip(error.name.partition(".")[0])
        raise
    arguments = program.draw()
    results = {name: jax.jit(side)(*arguments) for name, side in program.sides.items()}
    plain = results.pop("plain")
    results.pop("balanced", None)
    if program.has_state:
        assert jax.tree.map(jnp.shape, plain[0]) == jax.tree.map(jnp.shape, arguments[0])
    expected = check.checked(program, plain)
    if program.reference:
        results["reference"] = jax.jit(program.reference)(*arguments)
    for side, other in results.items():
        found = check.differences(check.checked(program, other), expected)
        assert check.complaint(program, side, found, expected) is None


def test_draws_are_normal_and_independent():
    draw = Draw()
    x = np.array([draw.normal(256, 256) for _ in range(2)])
    assert abs(x.mean()) < 0.01 and abs(x.std() - 1) < 0.01
    assert abs(np.mean(x[0] * x[1])) < 0.02 and abs(np.mean(x[0, 1:] * x[0, :-1])) < 0.02
    assert np.linalg.norm(x[0], 2) < 2.1 * 16  # A pattern would make one singular value large.


def small(gain=1.0):
    """Adam's step on a loss whose value is the same at any gain, but whose gradient is not."""

    def loss(w, x):
        value = jnp.square(x @ w).sum()
        return gain * value + jax.lax.stop_gradient((1 - gain) * value)

    return training(loss, optax.adam(1e-3), lambda draw: (draw.normal(4, 4), draw.normal(2, 4)))


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs the command in this process. Gives the exit status, the output and the saved results."""

    def in_this_process(names, settings):
        messages = []
        worker.work(names, settings, messages.append)
        return messages

    def kernels_us(run, count):
        return [(f"loop_fusion_{i}", 1.0) for i in range(500 * count)]

    monkeypatch.setattr(worker, "in_process", in_this_process)
    monkeypatch.setattr(machine, "require_gpu", lambda: None)
    monkeypatch.setattr(measure, "kernels_us", kernels_us)
    monkeypatch.setattr(sustained, "SECONDS", 0)
    monkeypatch.setattr(measure, "_BRIEF_SECONDS", 0)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)

    def run(builders):
        monkeypatch.setattr(catalogue, "PROGRAMS", builders)
        monkeypatch.setattr(catalogue, "build", lambda name, tiny: builders[name]())
        path = tmp_path / "new" / "run.json"
        status = cli.main(
            ["programs", *builders, "--rounds", "2", "--profile", "--json", str(path)]
        )
        return status, capsys.readouterr().out, json.loads(path.read_text())["results"]

    return run


@on_cpu_only
class TestTheCommand:
    def test_a_failure_stops_only_its_own_program_or_side(self, run):
        lame = replace(small(), by_matmul=lambda *_: [][0])
        status, output, saved = run({"broken": lambda: 1 / 0, "lame": lambda: lame, "good": small})
        assert status == 1 and "ZeroDivisionError" in saved[0]["failure"]
        assert "IndexError" in saved[1]["failure"] and saved[1]["ratios"]["accelerated"] > 0
        assert saved[2]["failure"] is None and "500  loop_fusion\n" in output
        assert output.count("2 dots by XLA, 0 by jaxgemm") == 4  # A fallback does not count.

    @pytest.mark.parametrize("gain", [1.1, np.nan])
    def test_a_wrong_gradient_shows_through_adam(self, run, gain):
        status, _, (result,) = run({"small": lambda: replace(small(), by_matmul=small(gain).step)})
        assert status == 1 and result["failure"].startswith("matmul differs")
        difference = result["sides"]["matmul"]["difference"]
        assert difference == pytest.approx(gain - 1, rel=1e-3, nan_ok=True)

    def test_values_are_checked_with_routing_pinned(self, run):
        program = Program(jnp.abs, lambda draw: (draw.normal(8),), by_matmul=jnp.positive)
        builders = {"free": lambda: program, "pinned": lambda: replace(program, pin_routing=abs)}
        _, _, (free, pinned) = run(builders)
        assert free["failure"] and not pinned["failure"]

    def test_a_reference_replaces_the_plain_side_in_the_check(self, run):
        program = Program(jnp.abs, lambda draw: (draw.normal(8),), to_accelerate=jnp.positive)
        builders = {"plain": lambda: program, "exact": lambda: replace(program, reference=jnp.copy)}
        _, _, (plain, exact) = run(builders)
        assert plain["failure"] and not exact["failure"]
        assert plain["sides"]["plain"]["difference"] is None
        assert exact["sides"]["plain"]["difference"] > 0.5

    @pytest.mark.slow
    def test_a_block_on_8_bits_has_every_sides_error(self, run):
        program = catalogue.build("swiglu-1024", tiny=True)
        status, output, (saved,) = run({"block": lambda: program})
        assert status == 0 and "Training on 8 bits" in output
        assert [*saved["sides"]] == ["plain", "accelerated", "fp8", "int8", "flax-fp8"]
        assert all(0 < side["difference"] < 0.15 for side in saved["sides"].values())

    def test_it_refuses_to_run_without_a_gpu(self):
        with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
            cli.main(["programs", "nearest"])


@pytest.mark.parametrize("while_compiling", [True, False])
def test_a_process_that_dies_loses_one_program(monkeypatch, while_compiling):
    def in_process(names, settings):
        for name in () if while_compiling and "c" in names else names:
            yield worker.Measuring(name)
            if name == "c":
                return
            yield Result(name)

    monkeypatch.setattr(worker, "in_process", in_process)
    outcomes = [(result.name, bool(result.failure)) for result in worker.run("abcde", None)]
    assert outcomes == [(name, name == "c") for name in "abcde"]


def test_the_backward_pass_is_charged_with_what_the_gradients_add():
    def result(name, flops, us):
        return Result(name, {"accelerated": Side(0, 1, 0, gpu_us=us)}, flops=flops)

    found = [result("sonic-1-forward", 4e11, 1000), result("sonic-1", 12e11, 3500)]
    assert list(bars.program_misses(found)) == [
        "MISSED sonic-1 backward: 320 TFLOP/s, beside SonicMoE's 405"
    ]


def test_long_programs_are_compared_by_wall_time_and_short_ones_by_kernels():
    def ratio(wall_us):
        plain, ours = (
            Side(0, 0, 0, wall_us=wall_us, gpu_us=900),
            Side(0, 0, 0, wall_us=1000, gpu_us=300),
        )
        return Result("", {"plain": plain, "accelerated": ours}).ratio("accelerated")

    assert (ratio(2000), ratio(1999)) == (2, 3)


@pytest.mark.parametrize("name", catalogue.GROUPS["quantized"])
def test_the_kernels_read_each_quantized_programs_weights_as_they_are(name):
    program = catalogue.build(name)
    with jaxgemm.options(target="h200"):
        records = jaxgemm.explain(program.sides["quantized"], *program.types)
    weights = jax.tree.leaves(program.types[2])[0].dtype.name
    assert records and all(x.kernel and not x.prepared and weights in x.signature for x in records)


def test_a_quantized_side_is_held_to_its_bar():
    def misses(name, us):
        sides = {"plain": Side(0, 0, 0, gpu_us=360), "quantized": Side(0, 0, 0, gpu_us=us)}
        return [*bars.program_misses([Result(name, sides)])]

    assert misses("int4-decode", 200) == ["MISSED int4-decode: 1.800, for a bar of 2.2"]
    assert misses("int4-decode", 100) == misses("int4-prefill", 200) == []


def test_unknown_names_are_refused(capsys):
    with pytest.raises(SystemExit):
        cli.main(["programs", "models", "lama"])
    assert re.search("unknown name 'lama'.*llama-1b", capsys.readouterr().err)


def test_dots_are_counted_at_each_call():
    square = jax.jit(lambda x: x @ x)
    text = jax.jit(lambda x: square(square(x)) @ x).lower(spec(4, 4)).as_text()
    assert compiling.products(text) == (3, 0)


def test_the_mixture_weighs_each_tokens_two_best_experts():
    types = llama.parameter_types(replace(models.TINY, experts=4), np.float32)["layers"][0]
    rng = np.random.default_rng(0)
    layer = {name: rng.normal(size=x.shape).astype(x.dtype) for name, x in types.items()}
    x = integers((1, 5, models.TINY.width))

    @jax.jit
    def through_every_expert(layer, x):
        scores = x @ layer["router"]
        shares = jax.nn.softmax(scores, where=scores >= jnp.sort(scores)[..., -2:-1])
        experts = {name: layer[name] for name in ("gate", "up", "down")}
        return jnp.einsum("ebtd,bte->btd", jax.vmap(llama._dense, (0, None))(experts, x), shares)

    expected = through_every_expert(layer, x)
    np.testing.assert_allclose(jax.jit(llama._mixture)(layer, x), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.usefixtures("fake_compiler")
def test_the_accelerated_mixture_leaves_no_dot_to_xla():
    config = replace(models.TINY, width=128, hidden=256, experts=8)
    args = llama.parameter_types(config, jnp.bfloat16)["layers"][0], spec(2, 256, config.width)
    with jaxgemm.options(target="h100"):
        pair = llama._mixture, jaxgemm.accelerate(llama._mixture)
        texts = [lower_for_cuda(fn, *args).as_text() for fn in pair]
    plain, (left, ours) = map(compiling.products, texts)
    assert plain == (4, 0) and left == 0 and 3 <= ours <= 4
