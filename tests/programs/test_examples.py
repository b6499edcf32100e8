"""The scripts in examples/."""

import jax
import numpy as np
import pytest

import jaxgemm
from examples import expert_parallel, fine_tune, mlp, moe, router
from jaxgemm.runtime import nvrtc
from jaxgemm.runtime.launch import Integer, Launch, Pointer
from tests.block_api.runners import needs_nvcc, run_on_emulator
from tests.support import ROOT

ROUTER_SOURCE = (ROOT / "examples/router.cuh").read_text()


def test_the_mlp_trains_like_its_twin(capsys):
    mlp.main()
    curves = [line.split() for line in capsys.readouterr().out.splitlines()[2:-1]]
    _, ours, twin = (list(map(float, column)) for column in zip(*curves, strict=True))
    assert ours == pytest.approx(twin, rel=mlp.TOLERANCE)
    assert ours[-1] < ours[0] / 2


def test_every_product_of_the_mlp_has_a_kernel():
    weights = [
        jax.ShapeDtypeStruct(shape, "float32")
        for shape in ((mlp.FEATURES, mlp.HIDDEN), (mlp.HIDDEN, mlp.CLASSES))
    ]
    xs = jax.ShapeDtypeStruct((mlp.BATCH, mlp.FEATURES), "bfloat16")
    labels = jax.ShapeDtypeStruct((mlp.BATCH,), "int32")
    with jaxgemm.options(target="h100"):
        report = jaxgemm.explain(mlp.step, weights, jaxgemm.matmul, xs, labels)
    assert [record.reason for record in report] == [None] * 5


@pytest.mark.parametrize(
    ("ours", "twin", "message"),
    [(1.0, 1.1, "losses part"), (float("nan"), 1.0, "losses part"), (1.0, 1.0, "did not fall")],
)
def test_the_mlp_fails_on_bad_curves(monkeypatch, ours, twin, message):
    def flat_curve(dot):
        return np.full(mlp.STEPS, ours if dot is jaxgemm.matmul else twin)

    monkeypatch.setattr(mlp, "train", flat_curve)
    with pytest.raises(SystemExit, match=message):
        mlp.main()


@pytest.mark.usefixtures("on_cpu", "quick_compiles")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="its attention would be the GPU's")
@pytest.mark.slow
def test_the_fused_head_fine_tunes_like_its_twin(capsys):
    fine_tune.main()
    *curves, times, memory = (x.split()[-2:] for x in capsys.readouterr().out.splitlines()[2:])
    ours, twin = np.array(curves, float).T
    assert ours == pytest.approx(twin, abs=0.05) and ours[-1] < ours[0] / 2
    assert all(float(x) > 0 for x in times + memory)


@pytest.mark.gpu
def test_the_fused_head_fine_tunes_in_half_the_memory(capsys):
    fine_tune.main()
    ours, twin = map(float, capsys.readouterr().out.split()[-2:])
    assert ours < twin / 2


@pytest.mark.slow
def test_the_mixture_of_experts_trains(capsys):
    moe.main(tokens=128, features=16, hidden=32, experts=4, steps=60)
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[2:]]
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu")
def test_experts_in_parallel_give_the_loss_and_gradients_of_one_device():
    rng = np.random.default_rng(0)
    weights, x = moe.initial_weights(rng, 16, 32, 8), rng.normal(size=(64, 16)).astype(np.float32)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), (expert_parallel.AXIS,))
    step = jax.jit(jax.value_and_grad(moe.loss, (0, 1)), static_argnums=3)
    spread, whole = (step(weights, x, x, f) for f in (expert_parallel.layer_on(mesh), moe.layer))
    for ours, wanted in zip(*map(jax.tree.leaves, (spread, whole)), strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-4, atol=1e-6)


def test_every_product_of_the_experts_has_a_kernel():
    weights = jax.eval_shape(lambda: moe.initial_weights(np.random.default_rng(0), 64, 128, 8))
    x = jax.ShapeDtypeStruct((256, 64), "bfloat16")
    with jaxgemm.options(target="h100"):
        report = jaxgemm.explain(jax.value_and_grad(moe.loss, (0, 1)), weights, x, x)
    ragged = [record for record in report if "in 8 groups" in record.signature]
    assert [(record.reason, record.unfused) for record in ragged] == [(None, None)] * 6


def test_the_router_compiles_with_nvrtc():
    log = nvrtc.compile_cubin(ROUTER_SOURCE, "sm_80").log
    assert "0 bytes stack frame, 0 bytes spill stores" in log and "warning" not in log, log


@needs_nvcc
@pytest.mark.slow
def test_the_router_builds_with_nvcc(tmp_path, capfd):
    assert router.build(tmp_path, "sm_80").Route
    assert "warning" not in capfd.readouterr().err


@pytest.mark.parametrize(("tokens", "features", "experts"), [(128, 64, 64), (150, 99, 5)])
def test_the_router_on_the_emulator(tokens, features, experts):
    types = {"x": "const bf16*", "w": "const signed char*", "s": "const float*", "out": "float*"}
    sizes = {"tokens": tokens, "features": features, "experts": experts}
    launch = Launch(
        entry="router",
        arch="sm_80",
        header="block.cuh",
        definitions=ROUTER_SOURCE
        + """struct Kernel {
          static constexpr int kThreads = Logits::kThreads;
          static constexpr int kSharedBytes = 0;
          static constexpr auto run = route;
        };""",
        arguments={name: Pointer(i, type_) for i, (name, type_) in enumerate(types.items())}
        | {name: Integer(size) for name, size in sizes.items()},
        blocks=-(-tokens // 128),
        threads=128,
    )
    arrays = router.inputs(**sizes)
    result = jax.ShapeDtypeStruct((tokens * experts,), np.float32)
    actual = run_on_emulator(launch, list(map(np.asarray, arrays)), result)

    x, weights, scales = (np.asarray(array, np.float32) for array in arrays)
    a, b = (np.float64(y.astype("bfloat16")) for y in (x / (1 + np.exp(-x)), weights * scales))
    expected = np.exp(a @ b) / np.exp(a @ b).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=1e-4)
    np.testing.assert_allclose(router.plain_route(*arrays), expected, rtol=router.TOLERANCE)


@pytest.mark.gpu
@needs_nvcc
def test_the_router_runs_from_jax(capsys):
    router.main()
    assert "differ from JAX's by at most" in capsys.readouterr().out
