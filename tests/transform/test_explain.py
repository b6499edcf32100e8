"""`jaxgemm.explain`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm as jg
from jaxgemm.runtime import cache
from jaxgemm.runtime.attributes import TARGET
from tests.support import fake_compiler, on_cpu, spec  # noqa: F401

A, B = spec(256, 128), spec(128, 512)


@pytest.fixture
def h100():
    with jg.options(target="h100"):
        yield


def test_a_record_of_a_kernel(h100, monkeypatch):
    monkeypatch.delattr(cache, "cubin")  # Nothing is compiled.
    (record,) = report = jg.explain(jg.matmul, A, B)
    assert record.reason is None
    assert f"{record.kernel}(" in record.source
    assert str(report) == repr(report) == str(record)
    assert str(record).startswith("bfloat16[256, 128] @ bfloat16[128, 512] -> bfloat16[256, 512]\n")
    for part in ("256x512x128 NN", "h100", record.kernel, str(record.config)):
        assert part in str(record)


def test_a_record_of_a_fallback():
    (record,) = jg.explain(jg.matmul, A, B)
    assert (record.kernel, record.config, record.source) == (None, None, None)
    assert str(record).endswith("XLA, because the platform is cpu, not CUDA")


def test_a_program_without_matmuls(h100):
    report = jg.explain(jnp.matmul, A, B)
    assert (len(report), str(report)) == (0, "no jaxgemm matmuls")


def test_records_follow_the_lowered_program(h100):
    def fn(a, b):
        jg.matmul(b, b, transpose_a=True)  # Unused.
        a = lax.fori_loop(0, 9, lambda _, a: jg.matmul(jg.matmul(a, b), b.T), a)
        return jg.matmul(a.astype(jnp.complex64), b)

    assert [record.kernel is not None for record in jg.explain(fn, A, B)] == [True, True, False]


def test_pytrees_keywords_and_static_arguments(h100):
    @functools.partial(jax.jit, static_argnames=["depth", "name"])
    def fn(params, *, x, depth, name):
        for w in params[name][:depth]:
            x = jg.matmul(x, w)
        return x

    params = {"layers": [B, np.ones((512, 8), jnp.bfloat16), spec(8, 8)], "bias": None}
    x = jnp.ones(A.shape, A.dtype)
    assert len(jg.explain(fn, params, x=x, depth=np.int64(2), name="layers")) == 2


@pytest.mark.parametrize("dtype", [jnp.float32, np.float32, np.dtype("float32"), "float32"])
def test_a_dtype_is_no_array(h100, dtype):
    (record,) = jg.explain(jg.matmul, A, B, preferred_element_type=dtype)
    assert record.signature.endswith("float32[256, 512]")


def test_explaining_and_lowering_do_not_disturb_each_other(h100, fake_compiler):  # noqa: F811
    fn = jax.jit(lambda a, b: jax.jit(jg.matmul)(a, b))
    before = jg.explain(fn, A, B)
    text = fn.trace(A, B).lower(lowering_platforms=("cuda",)).as_text()
    assert TARGET in text
    assert "dot_general" not in text
    assert len(before) == 1
    assert jg.explain(fn, A, B) == before


def test_a_failed_explain_leaves_no_dry_run_behind(fake_compiler):  # noqa: F811
    with jg.options(target="a100"):
        with pytest.raises(ValueError, match="sm90"), jg.options(family="sm90"):
            jg.explain(jg.matmul, A, B)
        traced = jax.jit(lambda a, b: jg.matmul(a, b)).trace(A, B)
    assert TARGET in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_explain_with_jit_disabled(h100):
    with jax.disable_jit():
        (record,) = jg.explain(jg.matmul, A, B)
    assert record.kernel


def test_results_need_not_be_arrays(h100):
    (record,) = jg.explain(lambda a, b: (jg.matmul(a, b), jax.nn.relu, "name"), A, B)
    assert record.kernel


def test_a_result_in_the_place_of_the_function_is_refused():
    with pytest.raises(TypeError, match="a function and then its arguments"):
        jg.explain(A, B)
