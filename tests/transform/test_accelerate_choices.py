"""Which dots `accelerate` takes, and which it leaves to XLA."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

import jaxgemm as jg
from tests.support import assert_near, lower_for_cuda, spec, taking_every_dot

pytestmark = pytest.mark.usefixtures("for_h100", "on_cpu")


def explain(fn, *args):
    return jg.explain(jg.accelerate(fn), *args)


ROWS, WEIGHTS, HEADS = spec(8, 4096), spec(4096, 4096), spec(4, 512, 8, 64)
FP8 = spec(4096, 4096, dtype="float8_e4m3fn")
LEFT = {
    "outer product": (jnp.matmul, spec(512, 1), spec(1, 512)),
    "product of vectors": (jax.vmap(jnp.dot), spec(512, 64), spec(512, 64)),
    "product with a vector": (jnp.matmul, spec(512, 512, dtype="f"), spec(512, dtype="f")),
    "faster at this shape": (jnp.matmul, spec(4096, 2, dtype="f"), spec(2, 4096, dtype="f")),
    "first repack": (lambda a, b: a @ b.T, spec(3132, 145), spec(565, 145)),
    "attention's": (lambda q, k: jnp.einsum("bthd,bshd->bhts", 2 * q, k).max(3), HEADS, HEADS),
    "float8": (lambda a, b, s: (a.astype(s.dtype) * s) @ b.astype(s.dtype).T, FP8, FP8, spec()),
    "convert_element_type": (lambda x, w: x @ w.astype(x.dtype), ROWS, spec(4096, 4096, dtype="f")),
    "mul that makes its right": (lambda x, w, s: x @ (w * s), ROWS, WEIGHTS, spec(4096)),
    "slice": (lambda x, w: x @ w[:, ::2], ROWS, WEIGHTS),
    "converts its right": (jnp.matmul, spec(8, 4096, dtype="f"), WEIGHTS),
    "add that": (lambda u, v, w: (u[:, None] + v) @ w, spec(8192), spec(4096), spec(4096, 512)),
    "complex dot": (jnp.matmul, spec(64, 64, dtype="F"), spec(64, 64, dtype="F")),
    "empty": (jnp.matmul, spec(64, 0), spec(0, 64)),
}


@pytest.mark.parametrize("reason", LEFT)
def test_leaves_to_xla_without_raising(reason):
    fn, *args = LEFT[reason]
    (record,) = explain(fn, *args)
    assert record.kernel is None and reason in record.reason
    lowered = jax.jit(jg.accelerate(fn)).trace(*args).lower(lowering_platforms=("cuda",))
    assert "dot_general" in lowered.as_text()


def double(*shape):
    return spec(*shape, dtype=np.float64)


TINY = {
    "float64": (double(262144, 8, 8), double(262144, 8, 8), None),
    "thin float64": (double(2**20, 3), double(3, 3), None),
    "float32": (spec(65536, 4, 4, dtype="f"), spec(65536, 4, 4, dtype="f"), None),
    "large": (double(512, 512), double(512, 512), "neither tiny nor thin"),
}


@pytest.mark.parametrize("name", TINY)
def test_takes_what_the_tiny_kernel_covers(name):
    *args, reason = TINY[name]
    with jax.enable_x64():
        (record,) = explain(lambda a, b: abs(a @ b), *args)
    assert reason in record.reason if reason else record.kernel == "jaxgemm_tiny"
    assert not record.unfused


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"family": "sm90"}, "no sm90 kernel"), ({"batch_invariant": True}, "only at some sizes")],
)
def test_leaves_float64_where_the_options_bar_its_kernel(options, reason):
    with jax.enable_x64(), jg.options(**options):
        (record,) = explain(jnp.matmul, *TINY["float64"][:2])
    assert reason in record.reason


def test_leaves_the_projections_of_a_decoded_token_but_not_its_gate():
    def fn(x, y, queries, keys, gate, up):
        return x @ queries, x @ keys, jax.nn.silu(y @ gate) * (y @ up)

    *projections, gate = explain(fn, ROWS, ROWS, *[WEIGHTS] * 4)
    assert ["XLA can merge it" in x.reason for x in projections] == [True, True]
    assert "two products" in gate.rewritten


def attend(query, entry, *caches):
    keys, values = (lax.dynamic_update_slice_in_dim(x, entry, 5, axis=1) for x in caches)
    return jax.nn.dot_product_attention(query, keys, values), keys, values


@pytest.mark.parametrize("query_heads", [4, 16])
def test_reads_a_cache_where_it_lies(query_heads):
    cache = spec(32, 1024, 4, 64)
    args = spec(32, 1, query_heads, 64), spec(32, 1, 4, 64), cache, cache
    assert [bool(record.kernel) for record in explain(attend, *args)] == [True, True]
    lowered = jax.jit(jg.accelerate(attend)).trace(*args).lower(lowering_platforms=("cuda",))
    assert not re.search(r"transpose.*1024.*x64xbf16", lowered.as_text())


@pytest.mark.parametrize(("query_heads", "is_taken"), [(4, False), (16, True)])
def test_leaves_single_queries_against_an_updated_slice(query_heads, is_taken):
    def scanned(query, entry, *stacks):
        return lax.scan(lambda _, caches: (None, attend(query, entry, *caches)), None, stacks)

    def indexed(query, entry, *stacks):
        return attend(query, entry, *(x[1] for x in stacks))

    stack = spec(3, 2, 1024, 4, 64)
    args = spec(2, 1, query_heads, 64), spec(2, 1, 4, 64), stack, stack
    for fn in (scanned, indexed):
        assert [bool(record.kernel) for record in explain(fn, *args)] == [is_taken] * 2


def test_leaves_keys_whose_layout_is_still_open():
    def fn(query, keys):
        return jnp.einsum("bthd,bshd->bhts", query, 2 * keys)

    (record,) = explain(fn, spec(2, 4, 4, 64), spec(2, 1024, 4, 64))
    assert record.kernel is None


def test_takes_what_only_resembles_those():
    def fn(few, many, master, stack):
        return many @ master.astype(many.dtype), few @ stack[1], jnp.matmul(stack, stack)

    report = explain(fn, ROWS, WEIGHTS, spec(4096, 4096, dtype="f"), spec(2, 4096, 4096))
    assert [bool(record.kernel) for record in report] == [True] * 3


def test_takes_columns_that_strides_describe():
    def fn(x, y, w, fused):
        return x @ w[:, :2048], y @ jnp.split(fused, 3, axis=1)[1]

    report = explain(fn, ROWS, ROWS, WEIGHTS, spec(4096, 3 * 1024))
    assert [bool(x.kernel and not x.prepared) for x in report] == [True, True]


def test_a_gain_outweighs_a_copy():
    """XLA is far slower on odd shapes, whatever it fuses."""

    def fn(x, w, s):
        return x @ (w * s)

    for size, is_taken in ((4096, False), (4095, True)):
        (record,) = explain(fn, spec(size // 8, size), spec(size, size), spec(size))
        assert bool(record.kernel) == is_taken


def test_a_forced_family_takes_every_dot():
    fn, *args = LEFT["mul that makes its right"]
    with jg.options(family="sm80"):
        (record,) = explain(fn, *args)
    assert "sm80" in record.kernel


@pytest.mark.usefixtures("fake_compiler")
def test_xla_gets_a_declined_dot_as_it_was_written():
    def fn(a, b):
        return (a.T @ b.T).T

    a, b = np.float32(np.arange(6).reshape(2, 3)), np.float32(np.arange(8).reshape(4, 2))
    assert explain(fn, a, b)[0].kernel is None
    ours, plain = (jax.jit(lambda a, b, f=f: f(a, b)) for f in (jg.accelerate(fn), fn))
    assert lower_for_cuda(ours, a, b).as_text() == lower_for_cuda(plain, a, b).as_text()
    np.testing.assert_array_equal(ours(a, b), fn(a, b))


@pytest.mark.parametrize(
    ("columns", "precision", "dtype"),
    [(4096, None, "bfloat16"), (4096, "highest", "float32"), (1, None, "float32")],
)
def test_keeps_a_cast_to_float32_whose_sums_the_tensor_cores_would_truncate(
    columns, precision, dtype
):
    def fn(a, b):
        return jnp.matmul(a.astype(jnp.float32), b.astype(jnp.float32), precision=precision)

    with taking_every_dot():
        (record,) = explain(fn, WEIGHTS, spec(4096, columns))
    assert record.kernel and record.signature.startswith(dtype)


def test_a_gpu_without_kernels_keeps_the_function_as_it_is():
    with jg.options(target="t4"):
        (record,) = explain(lambda x, w: jax.nn.relu(x @ w), spec(4, 512, 256), spec(256, 1024))
    assert "no kernel family" in record.reason


def test_batch_invariance_takes_every_dot_and_fuses_none():
    with jg.options(batch_invariant=True):
        (record,) = explain(lambda x, w: abs(x @ (w * w)), ROWS, WEIGHTS)
    assert record.kernel and record.rewritten is None


def test_the_table_counts_equal_dots():
    def fn(x, w, v):
        return jax.nn.relu(jax.nn.relu(x @ w) @ w), v @ v, jg.matmul(x, w.T)

    report = explain(fn, spec(512, 256), spec(256, 256), spec(64))
    header, twice, vectors, own, *_ = (re.split("  +", line) for line in repr(report).splitlines())
    assert header == ["count", "dot", "runs on", "how, or why"]
    product = "bfloat16[512, 256] @ bfloat16[256, 256] -> bfloat16[512, 256]"
    assert twice == ["2", product, report[0].kernel, "fused max"]
    assert vectors[2:] == ["XLA", "it is a product of vectors, which XLA fuses as a sum"]
    assert own == [product] and len(report) == 4


def test_kernels_agree_with_xla_on_a_cache(backend):
    rng = np.random.default_rng(0)
    shapes = (2, 1, 8, 64), (2, 1, 4, 64), (2, 1024, 4, 64), (2, 1024, 4, 64)
    args = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]
    with backend.options("sm90"):
        results = backend.run(jg.accelerate(attend), *args)
    assert_near(results, jax.jit(attend)(*args), 0.02)


def test_a_dot_with_metadata_stays_apart_from_an_equal_one():
    def fn(x, w):
        plain = x @ w
        with set_xla_metadata(group="1"):
            return plain, x @ w

    with jg.options(target="h100"):
        taken, left = jg.explain(jg.accelerate(fn), spec(64, 64), spec(64, 64))
    assert taken.kernel
    assert "metadata" in left.reason


def test_leaves_an_operand_whose_transpose_xla_would_skip():
    def fn(z, w):
        return jnp.tanh(z.T + z.T.sum(0)) @ w

    (record,) = explain(fn, spec(8192, 4096), spec(8192, 4096))
    assert "made from a transpose" in record.reason


def test_leaves_short_products_beside_a_solver():
    def fn(a, b, large):
        return jnp.linalg.cholesky(a @ b), large @ large

    small = spec(4096, 12, 12, dtype="f")
    short, long = explain(fn, small, small, WEIGHTS)
    assert "solver" in short.reason and long.kernel
    assert explain(jnp.matmul, small, small)[0].kernel
