"""`autotune`. Its file is tested apart."""

import dataclasses
import functools
import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm as jg
from jaxgemm import target as targets
from jaxgemm.select import trial, tuning_file
from jaxgemm.select.tuning_file import encode
from jaxgemm.transform.autotune import _tune
from jaxgemm.transform.explain import lower_dry
from tests.support import integers, spec


def test_a_named_target_cannot_be_measured():
    with jg.options(target="h100"), pytest.raises(ValueError, match="Leave `target` out"):
        jg.autotune(jg.matmul, spec(8, 8), spec(8, 8))


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="needs a machine with no GPU")
def test_no_gpu_is_an_error():
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        jg.autotune(jg.matmul, spec(8, 8), spec(8, 8))


@pytest.mark.parametrize(
    ("subscripts", "fn"),
    [
        ("mk,kn->mn", jg.matmul),
        ("k,nk->n", lambda a, b: jg.matmul(a, b, transpose_b=True)),
        ("mbk,bkn->bmn", jax.vmap(jg.matmul, (1, 0))),
        ("mk,bkn->bmn", jg.matmul),
    ],
)
def test_the_check_tells_right_results_from_wrong(subscripts, fn):
    sizes = {"b": 3, "m": 5, "n": 6, "k": 7}
    shapes = [[sizes[label] for label in labels] for labels in subscripts.split("->")[0].split(",")]
    a, b = (integers(shape, jnp.bfloat16) for shape in shapes)
    with jg.options(target="h100"):
        ((*_, use),) = lower_dry(fn, (a, b), {})
    operands = (b, a) if use.arrangement.swapped else (a, b)
    is_right = trial._checker(use.problem, *(jnp.ravel(x) for x in operands))
    out = jnp.einsum(subscripts, a, b).ravel()
    assert is_right(lambda *_: [out])
    assert not is_right(lambda *_: [out.at[-1].add(1)])
    assert not is_right(lambda *_: [out.at[0].set(np.nan)])


def gate(x, w_gate, w_up, scale):
    return jg.gated_matmul(x, w_gate, w_up, activation=lambda acc: jnp.tanh(acc) * scale)


@pytest.mark.slow
def test_a_fused_problem_is_checked_against_the_config_in_use():
    with jg.options(target="h100"):
        ((*_, use),) = lower_dry(gate, (spec(2, 5, 7), spec(7, 6), spec(7, 6), spec(2, 1, 6)), {})

    def program(*flat, error=0):
        shapes = (2, 5, 7), (7, 6), (7, 6), (2, 1, 6)
        out = gate(*map(jnp.reshape, flat, shapes)).ravel()
        return [out.at[0].set(np.nan).at[-1].add(error), out > 0]

    fusion = use.problem.fusion
    fusion = dataclasses.replace(fusion, sinks=(*fusion.sinks, np.dtype(bool)))
    is_right = trial._agreement_checker(dataclasses.replace(use.problem, fusion=fusion), program)
    assert is_right(program)
    assert not is_right(functools.partial(program, error=1))
    assert not is_right(lambda *flat: [program(*flat)[0], ~program(*flat)[1]])


def test_a_float64_preset_is_tried_on_float64(monkeypatch):
    def fastest(problem, target, configs, report):
        drawn.extend(x.dtype for x in trial._random(problem, trial._normal))
        return configs[0], 1.0, 1.0

    drawn, matrix = [], spec(3, 3, dtype=jnp.float32)
    monkeypatch.setattr(trial, "fastest", fastest)
    monkeypatch.setattr(tuning_file, "save", lambda *_: None)
    with jg.options(target="h100"):
        ((*_, use),) = lower_dry(lambda x: jg.matmul(x, x, precision="F64_F64_F64"), (matrix,), {})
    _tune("key", use, "label")
    assert drawn == [np.float64] * 2


def experts(scale, block=None):
    w = jg.Quantized(spec(4, 128, 64, dtype=np.int8), spec(*scale, dtype=np.float32), block=block)
    return spec(96, 128), w, spec(4, dtype=np.int32)


@pytest.mark.parametrize(
    ("scale", "block", "masks"), [((4, 1, 64), None, [96]), ((4, 2, 64), (64, 1), [])]
)
def test_a_ragged_problem_is_tried_with_the_scales_of_all_groups(scale, block, masks):
    """Scales that wait for the epilogue come with a mask of the rows that have a group."""
    args = experts(scale, block)
    with jg.options(target="h100"):
        ((*_, use),) = lower_dry(jg.ragged_dot, args, {})
    flat = trial._flat_operands(use.problem)
    sizes = [x.size for x in jax.tree.leaves(args)]
    assert sorted(x.size for x in flat) == sorted(sizes + masks)


def assert_saved(report, target, count):
    """The file has this many winners, and they are the configs in the report."""
    content = json.loads(tuning_file.path(target).read_bytes())
    saved = [*content["winners"].values(), *content.get("later winners", {}).values()]
    used = [encode(record.config) for record in report]
    assert len(saved) == count
    assert all(x in saved for x in used)
    assert all(x in used for x in saved)


@pytest.mark.gpu
def test_winners_are_saved_and_used(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("jaxgemm.transform.autotune._CANDIDATES", 5)

    def twice(a, b):
        return jg.matmul(a, b), jg.matmul(-a, b), jg.matmul(a, a, transpose_a=True)

    a, b = integers((96, 1001), jnp.bfloat16), integers((1001, 72), jnp.bfloat16)
    with jg.options(fallback="error"), jax.set_mesh(jax.make_mesh((1,), ("x",))):
        report = jg.autotune(twice, a, b)
        ((*_, use), *_) = lower_dry(twice, (a, b), {})
        results = jax.jit(twice)(a, b)

    assert "[2/2]" in capsys.readouterr().err
    assert_saved(report, use.target, count=2)
    a, b = a.astype(np.float32), b.astype(np.float32)
    for result, expected in zip(results, (a @ b, -a @ b, a.T @ a), strict=True):
        np.testing.assert_array_equal(result, expected.astype(jnp.bfloat16))


@pytest.mark.gpu
def test_fused_problems_have_winners_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("jaxgemm.transform.autotune._CANDIDATES", 3)

    def layers(x, w, scale):
        pair = jg.matmul(x, w, epilogue=lambda acc: (jax.nn.gelu(acc), acc > scale))
        return jg.matmul(x, w), pair, gate(x, w, -w, scale)

    with jg.options(fallback="error"), warnings.catch_warnings():
        warnings.filterwarnings("error", ".* is wrong for ")
        report = jg.autotune(layers, spec(2, 96, 520), spec(520, 72), spec(2, 1, 72))

    target = targets.of_device(jax.devices()[0])
    assert_saved(report, target, count=3)


@pytest.mark.gpu
def test_ragged_problems_have_winners_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("jaxgemm.transform.autotune._CANDIDATES", 2)

    def step(x, quantized, sizes, w):
        out, pull_back = jax.vjp(lambda w: jg.ragged_dot(x, w, sizes), w)
        return pull_back(out), jg.ragged_dot(x, quantized, sizes)

    with jg.options(fallback="error"), warnings.catch_warnings():
        warnings.filterwarnings("error", ".* is wrong for ")
        report = jg.autotune(step, *experts((4, 1, 64)), spec(4, 128, 64))

    target = targets.of_device(jax.devices()[0])
    assert_saved(report, target, count=3)
