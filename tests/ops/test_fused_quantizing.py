"""What an epilogue that quantizes returns, how it is transformed, and when a kernel takes it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm as jg
from jaxgemm.kernels.sm90.config import Sm90Config
from jaxgemm.select import trial, tuning_file
from tests import quantizing_epilogues as q
from tests.quantizing_epilogues import both_ways, by_rows, rounded
from tests.support import integers, lower_for_cuda, spec

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W, V = (integers(shape) / 8 for shape in ((136, 16), (16, 256), (256, 8)))
LARGE = spec(4096, 1024), spec(1024, 4096)


def fusing(epilogue, **keywords):
    return partial(jg.matmul, epilogue=epilogue, **keywords)


def test_a_quantized_result_keeps_its_dtypes():
    x, w = X.astype(jnp.bfloat16), W.astype(jnp.bfloat16)
    for fn in (fusing(lambda z: (by_rows(z), z)), jax.jit(fusing(lambda z: (by_rows(z), z)))):
        result, z = fn(x, w)
        assert z.dtype == jnp.bfloat16
        q.assert_same_bits(result, by_rows(X @ W))


def test_a_quantized_result_takes_one_entry_of_the_dtypes():
    fn = fusing(lambda z: (by_rows(z), z))
    result, z = fn(X, W, preferred_element_type=(None, jnp.float16))
    assert (result.scale.dtype, z.dtype) == (np.float32, np.float16)
    with pytest.raises(TypeError, match="has int8 for a Quantized of float8_e4m3fn"):
        fn(X, W, preferred_element_type=(np.int8, None))


def test_empty_axes():
    for m, k in ((0, 16), (8, 0)):
        x, w = jnp.ones((m, k)), jnp.ones((k, 256))
        q.assert_same_bits(fusing(by_rows)(x, w), by_rows(x @ w))


def mlp(x, w, v, bias, *, is_fused, forms=by_rows):
    def epilogue(z):
        return forms(jnp.tanh(z + bias))

    h = jg.matmul(x, w, epilogue=epilogue) if is_fused else epilogue(jg.matmul(x, w))
    return (jg.matmul(h, v) ** 2).sum()


def scanned(fn):
    return lambda x, *args: jax.lax.scan(lambda c, x: (c + fn(x, *args), None), 0.0, x[None])[0]


TRANSFORMS = {
    "grad": lambda f: jax.grad(f, (0, 1, 2, 3)),
    "grad of a closure": lambda f: jax.grad(f, 3),
    "jit of grad": lambda f: jax.jit(jax.grad(f, (0, 1, 3))),
    "grad of jit": lambda f: jax.grad(jax.jit(f), (0, 1, 3)),
    "remat": lambda f: jax.grad(jax.checkpoint(f), (0, 1, 3)),
    "scan": lambda f: jax.grad(scanned(f), (0, 1, 3)),
    "jvp": lambda f: lambda *args: jax.jvp(f, args, args),
    "vmap of grad": lambda f: lambda x, *args: jax.vmap(lambda x: jax.grad(f)(x, *args))(x[None]),
    "grad of vmap": lambda f: jax.grad(
        lambda x, *args: jax.vmap(lambda x: f(x, *args))(jnp.stack([x, -x])).sum(), (0, 1, 3)
    ),
}
FORMS = {
    "rows": by_rows,
    "a view": lambda h: by_rows(h.T, np.int8).T,
    "zero points": lambda h: by_rows(h, np.uint8),
}


@pytest.mark.parametrize(
    ("name", "forms"), [*((x, "rows") for x in TRANSFORMS), *(("grad", x) for x in [*FORMS][1:])]
)
def test_the_derivative_is_straight_through(name, forms):
    args = *map(jnp.asarray, (X, W, V)), jnp.zeros(256)
    ours, theirs = (
        TRANSFORMS[name](partial(mlp, is_fused=x, forms=FORMS[forms]))(*args) for x in (True, False)
    )
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert np.abs(y).max() > 0
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4 * np.abs(y).max())


def test_a_gradient_that_cannot_pass_raises():
    def loss(x):
        return jg.matmul(jax.jit(fusing(by_rows))(x, W), V).sum()

    with pytest.raises(TypeError, match="cannot pass through"):
        jax.grad(loss)(X)


@pytest.mark.usefixtures("for_h100")
class TestKernels:
    def test_only_the_copies_are_written(self):
        def fn(x, w, v):
            return jg.matmul(fusing(lambda z: by_rows(jax.nn.gelu(z)))(x, w), v.T)

        first, second = jg.explain(fn, *LARGE, q.narrow_types(1, 1024, 4096)[1])
        assert first.signature.endswith("-> float8_e4m3fn[4096, 4096], float32[4096, 32]")
        assert (first.unfused, first.unquantized, second.prepared) == (None, None, None)
        use = q.decision_of(fusing(by_rows), *LARGE)
        assert (len(use.plan.launches), use.problem.results, use.plan.scratch_bytes) == (1, (), ())

    @pytest.mark.parametrize("form", [by_rows, partial(jg.quantize, dtype=q.E4M3, block=(128, 1))])
    def test_the_next_product_reads_a_copy_as_it_lies(self, form):
        def fn(x, w, dy):
            h = fusing(lambda z: form(rounded(z).T) if form is by_rows else form(rounded(z)).T)
            return jg.matmul(h(x, w), dy.T)

        _, second = jg.explain(fn, *LARGE, q.narrow_types(1, 1024, 4096)[1])
        assert "jaxgemm_transpose" not in str(second) and second.prepared is None

    def test_batch_invariance_and_accelerate_keep_the_kernel(self):
        assert q.copies_in_kernel(jg.accelerate(fusing(both_ways)), *LARGE) == 2
        with jg.options(batch_invariant=True):
            assert q.copies_in_kernel(fusing(by_rows), spec(3, 1024), LARGE[1]) == 1

    def test_an_unused_copy_is_not_written(self):
        assert q.copies_in_kernel(lambda *args: fusing(both_ways)(*args)[1], *LARGE) == 1

    def test_under_grad_the_kernel_still_quantizes(self):
        fn = jax.value_and_grad(partial(mlp, is_fused=True), 1)
        first, *_ = jg.explain(fn, *LARGE, spec(4096, 512), spec(4096))
        assert "quantize in the kernel" in str(first)

    @pytest.mark.parametrize(
        ("fn", "args", "reason"),
        [
            (fusing(partial(jg.quantize, dtype=np.int8)), LARGE, "only scales for blocks of"),
            (fusing(partial(by_rows, dtype=jnp.int4)), LARGE, "rounds only to"),
            (fusing(by_rows), (spec(16, 16384), spec(16384, 256)), "faster for so few tiles"),
            (fusing(by_rows, config=Sm90Config(tile_m=128, tile_n=192)), LARGE, "whole blocks"),
            (fusing(lambda z: [both_ways(z + i) for i in range(4)]), LARGE, "the room to hold"),
            (fusing(lambda z: by_rows(z.reshape(-1, 64))), LARGE, "splits an axis"),
            (
                partial(jg.ragged_dot, epilogue=both_ways),
                (LARGE[0], spec(4, 1024, 4096), spec(4, dtype=np.int32)),
                "cross ragged groups",
            ),
        ],
    )
    def test_explain_says_why_a_pass_quantizes(self, fn, args, reason):
        with jg.options(fallback="xla"):
            record, *_ = jg.explain(fn, *args)
        assert record.unfused is None and reason in record.unquantized

    def test_tuning_keys_tell_the_forms_apart(self):
        epilogues = (
            lambda z: z,
            by_rows,
            lambda z: by_rows(z.T),
            both_ways,
            partial(by_rows, dtype=np.int8),
        )
        uses = [
            q.decision_of(fusing(x, preferred_element_type=np.float32), *LARGE) for x in epilogues
        ]
        keys = [tuning_file.key(x.problem, x.target, x.options) for x in uses]
        assert len({tuning_file._meaning(x).problem for x in keys}) == len(epilogues)

    def test_autotune_allocates_each_copy(self):
        args = spec(3, 4000, 1024), spec(3, 1024, 4112)
        buffers = q.decision_of(fusing(both_ways), *args).problem.buffers
        results = jax.tree.leaves(jax.eval_shape(fusing(both_ways), *args))
        allocated = [trial._flat(x) for x in buffers if x.role.is_written]
        assert [(x.size, x.dtype) for x in allocated] == [(x.size, x.dtype) for x in results]

    @pytest.mark.usefixtures("fake_compiler")
    def test_xla_has_nothing_left_to_do(self):
        fn = fusing(lambda z: q.as_a_matrix(rounded(z)))
        text = lower_for_cuda(fn, spec(4, 1024, 1024), spec(1024, 4096)).as_text()
        assert text.count("custom_call @jaxgemm") == 1
        assert not any(x in text for x in ("transpose", "convert", "xor"))

    @pytest.mark.usefixtures("fake_compiler")
    def test_export(self):
        checks = [jax.export.DisabledSafetyCheck.custom_call("jaxgemm_launch_v1")]
        export = jax.export.export(
            jax.jit(fusing(both_ways)), platforms=["cuda"], disabled_checks=checks
        )
        assert export(*LARGE).mlir_module().count("custom_call @jaxgemm") == 1
