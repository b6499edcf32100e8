"""`python -m bench.models`, at tiny sizes and without a GPU's timer."""

import functools
import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from bench import machine
from bench.models import __main__ as command
from bench.models import llama, measure, workloads
from bench.models.workloads import Step, Workload
from jaxgemm.runtime import timing
from tests.ops.test_ragged import quick_compiles  # noqa: F401
from tests.support import fake_compiler, integers, lower_for_cuda, on_cpu, spec  # noqa: F401

DENSE = llama.Config(vocabulary=32, context=4, width=16, hidden=24, heads=2, kv_heads=1, layers=1)


def small_step():
    def loss(w, x):
        return jnp.square(x @ w).sum()

    return Step(jax.value_and_grad(loss), lambda: (jnp.ones((4, 4)), jnp.ones((2, 4))))


def spoil(fn, factor):
    return lambda *args: (fn(*args)[0], factor * fn(*args)[1])


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Gives the exit status, the output and the saved results."""
    monkeypatch.setattr(machine, "require_gpu", lambda: None)
    monkeypatch.setattr(measure, "_WALL_SECONDS", 0)
    monkeypatch.setattr(timing, "compare_us", lambda *_, **__: [30.0, 20.0])

    def run(builders, launches=500, pin_routing=None):
        kernels = [(f"loop_fusion_{i}", 1.0) for i in range(launches)]
        monkeypatch.setattr(measure, "kernels_us", lambda call: kernels)
        chosen = {name: Workload(build, 1.2, pin_routing) for name, build in builders.items()}
        monkeypatch.setattr(command, "WORKLOADS", chosen)
        path = tmp_path / "run.json"
        status = command.main(["--rounds", "1", "--profile", "--json", str(path)])
        return status, capsys.readouterr().out, json.loads(path.read_text())["results"]

    return run


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="its threads would use the GPU")
class TestTheCommand:
    def test_a_failure_stops_only_its_own_model(self, run):
        decoding = functools.partial(workloads.llama_decoding, DENSE, batch=2)
        status, output, (broken, decoded) = run({"broken": lambda: 1 / 0, "decode": decoding})
        assert status == 1 and "ZeroDivisionError" in broken["failure"]
        assert decoded["failure"] is None and decoded["differences"][0]["worst_array"] == "logits"
        assert "ratio 1.500 (bar 1.2: met)" in output and "500  loop_fusion\n" in output
        assert " 0 of 10 on jaxgemm's kernels" in output  # A fallback does not count.

    @pytest.mark.parametrize("factor", [1.1, np.nan])
    def test_wrong_gradients_fail(self, run, monkeypatch, factor):
        monkeypatch.setattr(jaxgemm, "accelerate", functools.partial(spoil, factor=factor))
        status, _, (result,) = run({"small": small_step})
        (difference,) = result["differences"]
        assert status == 1 and difference["loss"] == 0
        assert difference["worst"] == pytest.approx(factor - 1, rel=1e-3, nan_ok=True)

    def test_only_free_routing_excuses_a_large_difference(self, run, monkeypatch):
        monkeypatch.setattr(jaxgemm, "accelerate", functools.partial(spoil, factor=1.1))
        status, _, (result,) = run({"small": small_step}, pin_routing=jnp.negative)
        assert status == 1 and result["failure"].startswith("with routing pinned")

    def test_wall_time_is_judged_if_the_profiler_misses_kernels(self, run):
        status, output, _ = run({"small": small_step}, launches=0)
        (judged,) = (line for line in output.splitlines() if "bar 1.2" in line)
        assert status == 0 and "wall time" in judged and "profiler missed kernels" in output


def test_the_mixture_weighs_each_tokens_two_best_experts():
    types = llama.parameter_types(replace(DENSE, experts=4), np.float32)["layers"][0]
    rng = np.random.default_rng(0)
    layer = {name: rng.normal(size=x.shape).astype(x.dtype) for name, x in types.items()}
    x = integers((1, 5, DENSE.width))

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
    config = replace(DENSE, width=128, hidden=256, experts=8)
    args = llama.parameter_types(config, jnp.bfloat16)["layers"][0], spec(2, 256, config.width)
    with jaxgemm.options(target="h100"):
        pair = llama._mixture, jaxgemm.accelerate(llama._mixture)
        texts = [lower_for_cuda(fn, *args).as_text() for fn in pair]
    assert [len(measure._DOT.findall(text)) for text in texts] == [4, 0]
