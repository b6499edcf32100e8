"""`jaxgemm.explain`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm as jg
from jaxgemm.runtime import cache
from jaxgemm.runtime.launch import TARGET
from tests.support import lower_for_cuda, spec

pytestmark = pytest.mark.usefixtures("on_cpu")

A, B = spec(256, 128), spec(128, 512)


@pytest.fixture
def h100():
    with jg.options(target="h100"):
        yield


def test_a_record_of_a_kernel(h100, monkeypatch):
    monkeypatch.delattr(cache, "cubin")  # Nothing is compiled.
    (record,) = report = jg.explain(jg.matmul, A, B)
    assert record.reason is None and record.flops == 2 * 256 * 512 * 128
    assert f"{record.kernel}(" in record.source
    assert str(report) == repr(report) == str(record)
    assert str(record).startswith("bfloat16[256, 128] @ bfloat16[128, 512] -> bfloat16[256, 512]\n")
    for part in ("256x512x128 NN", "h100", record.kernel, str(record.config)):
        assert part in str(record)


def test_a_record_of_a_fallback():
    (record,) = jg.explain(jg.matmul, A, B)
    assert (record.kernel, record.config, record.source, record.flops) == (None,) * 4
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


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_how_repeated_calls_count(h100, wrap):
    def count(outer, matmul, layers):
        block = wrap(lambda x, w: jnp.sin(matmul(x, w)))
        gradient = jax.grad(lambda ws, x: functools.reduce(block, ws, x).sum())
        return len(jg.explain(outer(gradient), [spec(128, 128)] * layers, A))

    # `grad` inlines the forward pass of a checkpoint, whose backward pass recomputes the product.
    inlined, each = (1, 4) if wrap is jax.checkpoint else (0, 3)
    assert count(jax.jit, jg.matmul, 5) == count(jax.jit, jg.matmul, 3) + 2 * inlined
    assert count(jg.accelerate, jnp.matmul, 5) == count(jg.accelerate, jnp.matmul, 3) + 2 * each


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


def test_explaining_and_lowering_do_not_disturb_each_other(h100, fake_compiler):
    fn = jax.jit(lambda a, b: jax.jit(jg.matmul)(a, b))
    before = jg.explain(fn, A, B)
    text = fn.trace(A, B).lower(lowering_platforms=("cuda",)).as_text()
    assert TARGET in text
    assert "dot_general" not in text
    assert len(before) == 1
    assert jg.explain(fn, A, B) == before


def test_a_failed_explain_leaves_no_dry_run_behind(fake_compiler):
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


def test_a_note_stays_with_its_own_matmul(h100):
    def fn(a, b, c):
        return jg.matmul(a, c, epilogue=jnp.sort), jax.nn.relu(a @ b)

    sort, relu = report = jg.explain(jg.accelerate(fn), A, B, B)
    assert (sort.rewritten, relu.rewritten) == (None, "fused max")
    assert "sort" in sort.unfused and sort.unfused in str(report)


def test_dots_and_matmuls_are_in_program_order(h100):
    def fn(a, b, c, d, v):
        return v @ v, jg.matmul(a, b), abs(a @ b), (2 * v) @ v, -(c @ d)

    report = jg.explain(jg.accelerate(fn), A, B, A, B, spec(64))
    outcomes = [x.rewritten if x.kernel else "XLA" for x in report]
    assert outcomes == ["XLA", None, "fused abs", "XLA", "fused neg"]


def test_the_table_shows_an_epilogue_that_lowering_did_not_fuse(h100):
    mesh = jax.make_mesh(
        (2,), ("k",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    a = spec(*A.shape, sharding=jax.NamedSharding(mesh, jax.P(None, "k")))
    b = spec(*B.shape, sharding=jax.NamedSharding(mesh, jax.P("k")))
    with jax.set_mesh(mesh):
        fn = jg.accelerate(lambda a, b: abs(jnp.matmul(a, b, out_sharding=jax.P())))
        (record,) = report = jg.explain(fn, a, b)
    assert record.kernel and record.rewritten is None
    _, row = str(report).splitlines()
    assert row.endswith("XLA applies the epilogue, because it follows a sum over devices")


def test_notes_leave_no_trace_in_the_lowered_program(h100, fake_compiler):
    def text(fn, *args):
        return lower_for_cuda(fn, *args).as_text()

    v = spec(64)
    assert text(jg.accelerate(jnp.dot), v, v) == text(jnp.dot, v, v)
    folded = jg.accelerate(lambda a, b: (b.T @ a.T).T)
    assert jg.explain(folded, A, B)[0].rewritten
    assert text(folded, A, B) == text(jg.matmul, A, B)


def test_calls_that_differ_only_in_their_notes_share_an_executable(h100, caplog):
    a, b = jnp.ones((24, 40)), jnp.ones((40, 56))
    with jax.log_compiles():
        jg.accelerate(lambda a, b: a @ b)(a, b)
        jg.accelerate(lambda a, b: a.T.T @ b)(a, b)
    assert caplog.text.count("Compiling") == 1
