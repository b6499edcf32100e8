"""Quantizing epilogues from end to end. They give the bits of quantizing the stored result."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm as jg
from jaxgemm.kernels import sm80
from jaxgemm.kernels.sm90 import config as sm90
from jaxgemm.ops.fused import fuse
from jaxgemm.ops.matmul import describe
from jaxgemm.ops.product import Keywords
from jaxgemm.select import choose
from jaxgemm.target import TENSOR_FAMILIES
from tests import quantizing_epilogues as q
from tests.quantizing_epilogues import as_a_matrix, both_ways, by_rows, rounded
from tests.support import integers, quantized

pytestmark = pytest.mark.slow


@pytest.fixture(params=TENSOR_FAMILIES)
def target(request, backend):
    """Two SMs, so that a block of Hopper's takes several tiles."""
    with backend.options(request.param, sms=2) as target:
        yield target


def bf16(*shapes):
    return [integers(shape, jnp.bfloat16, seed) for seed, shape in enumerate(shapes)]


def fusing(epilogue, **keywords):
    return lambda x, w, *args: jg.matmul(x, w, epilogue=epilogue, epilogue_args=args, **keywords)


def check(backend, fn, *args, copies, **keywords):
    assert q.copies_in_kernel(fn, *args) == copies
    q.assert_same_bits(backend.run(fn, *args, **keywords), q.on_the_cpu(fn, *args))


@pytest.mark.parametrize(
    ("held", "narrow"),
    [("bfloat16", "float8_e4m3fn"), ("float16", "int8"), ("float32", "float8_e5m2")],
)
@pytest.mark.parametrize("shape", [(384, 256), (200, 272), (131, 133), (2, 7)], ids=str)
def test_dtypes_and_edges(backend, target, held, narrow, shape):
    fn = fusing(lambda z: both_ways(rounded(z, held), narrow))
    check(backend, fn, *bf16((shape[0], 64), (64, shape[1])), copies=2)


@pytest.mark.parametrize("ways", ["rows", "columns", "both"])
def test_every_config_that_accepts(backend, target, ways):
    def epilogue(z, other):
        both = both_ways(rounded(z) * other)
        return {"rows": both[0], "columns": both[1], "both": both}[ways], z

    args = bf16((300, 64), (64, 400), (300, 400))
    use = q.decision_of(fusing(epilogue), *args)
    shipped = sm90.CONFIGS if use.config.family == "sm90" else sm80.CONFIGS
    configs = [x for x in shipped if not choose.refusal(x, use.problem, target, use.options)]
    assert len(configs) >= 3
    for config in configs:
        check(backend, fusing(epilogue, config=config), *args, copies=1 + (ways == "both"))


EPILOGUES = {
    "untransposed columns": (lambda z, b: jg.quantize(z, np.int8, block=(128, 1)), 1),
    "a view": (lambda z, b: by_rows(z.T).T, 1),
    "a bias in float32": (lambda z, b: {"q": by_rows(rounded(z + b)), "z": z}, 1),
    "reductions": (lambda z, b: (z.sum(0), both_ways(rounded(z)), z.argmax(1), z + b), 2),
    "two arrays": (lambda z, b: (both_ways(rounded(z)), by_rows(rounded(z + b), np.int8)), 3),
    "two dtypes": (lambda z, b: (by_rows(h := rounded(z)), by_rows(h, np.int8)), 2),
    "integers": (lambda z, b: by_rows(z.astype(np.int32)), 1),
    "steps afterwards": (lambda z, b: by_rows(z).dequantize().max(0), 1),
    "a scale for each row": (lambda z, b: jg.quantize(z + b, np.int8, block=(1, None)), 0),
    "other blocks": (lambda z, b: (by_rows(z), jg.quantize(z + b, q.E4M3, block=(1, 32))), 1),
    # Whole numbers would give ties, which XLA's division tips either way on a GPU.
    "four bits": (lambda z, b: by_rows(z + (b + 0.3), jnp.int4).values.astype(np.int8), 0),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(backend, target, name):
    epilogue, copies = EPILOGUES[name]
    fn = fusing(epilogue, preferred_element_type=np.float32 if "float32" in name else None)
    args = *bf16((136, 32), (32, 160)), integers((160,))
    with jg.options(fallback="xla"):  # That is for the pass, which has no kernel for some blocks.
        check(backend, fn, *args, copies=copies)


LAYOUTS = {
    "rows of a batch": ("bsk,kn->bsn", by_rows, 1),
    "each matrix of a batch": ("bsk,kn->bsn", both_ways, 2),
    "batched weights": ("bsk,bkn->bsn", both_ways, 2),
    "a batch as one matrix": ("bsk,kn->bsn", as_a_matrix, 2),
    "heads as one matrix": ("bsk,khf->bshf", partial(as_a_matrix, axes=2), 2),
    "each head": ("bsk,khf->bshf", by_rows, 1),
    "each narrow head": ("bsk,knh->bsnh", by_rows, 1),
    "a batch in the middle": ("bsk,bkn->sbn", lambda h: by_rows(h.transpose(1, 2, 0)), 1),
    "a transposed product": ("bsk,kn->nbs", partial(as_a_matrix, axes=2), 2),
    "split rows": ("bsk,kn->bsn", lambda h: by_rows(h.reshape(4, 36, -1)), 1),
    "across a batch of weights": ("bsk,bkn->bsn", as_a_matrix, 0),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(backend, target, name):
    subscripts, forms, copies = LAYOUTS[name]
    sizes = {"b": 2, "s": 72, "k": 32, "n": 144, "h": 2, "f": 128}
    shapes = [tuple(map(sizes.get, x)) for x in subscripts.split("->")[0].split(",")]
    fn = q.einsum_with(subscripts, lambda z: forms(rounded(z)))
    with jg.options(fallback="xla"):
        check(backend, fn, *bf16(*shapes), copies=copies)


def test_vmap(backend, target):
    fn = jax.vmap(fusing(lambda z: both_ways(rounded(z))), (0, None))
    check(backend, fn, *bf16((2, 136, 32), (32, 144)), copies=2)


def test_scan(backend, target):
    def fn(x, weights):
        return jax.lax.map(lambda w: fusing(lambda z: both_ways(rounded(z)))(x, w), weights)

    check(backend, fn, *bf16((136, 32), (2, 32, 144)), copies=2)


OPERANDS = {
    "one row": (lambda: bf16((1, 64), (64, 200)), {}, 1),
    "a vector": (lambda: bf16((64,), (64, 200)), {}, 1),
    "one column": (lambda: bf16((200, 64), (64, 1)), {}, 0),
    "unaligned rows": (lambda: bf16((136, 67), (67, 141)), {}, 1),
    "tf32": (lambda: [integers((136, 64)), integers((64, 144))], {}, 1),
    "highest": (lambda: [integers((136, 64)), integers((64, 144))], {"precision": "highest"}, 0),
    "integers": (lambda: [integers(x, np.int8) for x in ((136, 64), (64, 144))], {}, 1),
    "weights": (lambda: [*bf16((136, 256)), quantized((256, 144), block=(128, 1))], {}, 1),
}


@pytest.mark.parametrize("name", OPERANDS)
def test_operands(backend, target, name):
    operands, keywords, copies = OPERANDS[name]
    fn = fusing(lambda z: by_rows(rounded(z.astype(np.float32))), **keywords)
    with jg.options(fallback="xla"):
        check(backend, fn, *operands(), copies=copies)


def test_gathered_ragged_rows(backend, target):
    def fn(x, rows, w, sizes):
        return jg.ragged_dot(x[rows], w, sizes, epilogue=lambda z: by_rows(rounded(z)))

    x, w = bf16((100, 64), (3, 64, 144))
    args = x, np.arange(300, dtype=np.int32) * 7 % 100, w, np.array([40, 150, 110], np.int32)
    with jg.options(fallback="xla"):
        assert any(q.decision_of(fn, *args).problem.gathers)
        check(backend, fn, *args, copies=1)


def test_tiles_that_are_claimed(backend):
    tile = sm90.Sm90Config(tile_m=128, tile_n=128, dynamic=True)
    for config in (tile, replace(tile, pingpong=True)):
        fn = fusing(lambda z: both_ways(rounded(z)), config=config)
        with backend.options("sm90", sms=2):
            check(backend, fn, *bf16((300, 64), (64, 400)), copies=2)


def test_gated_products(backend, target):
    def fn(x, gate, up):
        products = [describe(x, w, Keywords()) for w in (gate, up)]
        return fuse(products, lambda g, u: both_ways(rounded(g * u)), ())

    check(backend, fn, *bf16((136, 32), (32, 272), (32, 272)), copies=2)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("forms", [by_rows, both_ways])
def test_ragged_rows(backend, target, forms, dtype):
    """Only blocks within a row stay within a group."""
    sizes = np.array([40, 0, 150, 70], np.int32)
    x, w = bf16((300, 128), (4, 128, 144))
    if dtype == "int8":
        x, w = quantized(x.shape, block=(1, 128)), quantized(w.shape, scale=(4, 1, 144))

    def fn(x, w, sizes):
        return jg.ragged_dot(x, w, sizes, epilogue=lambda z: forms(rounded(z)))

    with jg.options(fallback="xla"):
        check(backend, fn, x, w, sizes, copies=forms is by_rows)


def test_ragged_rows_in_every_tile(backend):
    sizes, (x, w) = np.array([40, 0, 150, 70], np.int32), bf16((300, 64), (4, 64, 144))
    tile = sm90.Sm90Config(tile_m=128, tile_n=128)
    for config in (tile, replace(tile, pingpong=True), replace(tile, transposed=True)):
        fn = partial(jg.ragged_dot, epilogue=by_rows, config=config)
        with backend.options("sm90", sms=2):
            check(backend, fn, x, w, sizes, copies=1)


@pytest.mark.parametrize("blocked_side", [0, 1])
@pytest.mark.parametrize("step", ["forward", "backward", "backward with h"])
def test_swiglu_on_8_bits(backend, target, step, blocked_side):
    """The reference has kernels too, since XLA's sigmoid and division may differ in a last bit."""
    dtype = q.E4M3 if target.multiplies_float8 else np.int8
    operands = [
        quantized((rows, 256), dtype, (1, 128) if side == blocked_side else None, (rows, 1), side)
        for side, rows in enumerate((296, 272))
    ]
    gate, up = np.random.default_rng(0).normal(size=(2, 296, 272)).astype(jnp.bfloat16)
    fn, args, copies = {
        "forward": (q.swiglu_forward, (gate,), 2),
        "backward": (q.swiglu_backward, (gate, up), 4),
        "backward with h": (partial(q.swiglu_backward, remakes_h=True), (gate, up), 5),
    }[step]
    assert q.copies_in_kernel(fn, *operands, *args) == copies
    with q.storing_first():
        assert q.copies_in_kernel(fn, *operands, *args) == 0
        expected = backend.run(fn, *operands, *args)
    q.assert_same_bits(backend.run(fn, *operands, *args), expected)


def test_zeros_outliers_and_what_is_not_finite(backend, target):
    x, w = bf16((256, 32), (32, 256))
    factors = np.ones((256, 256), np.float32)
    factors[3], factors[4], factors[5] = 0, 1e-12, 1e20
    factors[200, 7], factors[201, 130] = np.nan, np.inf
    fn = fusing(lambda z, factors: both_ways((abs(z) + 1) * factors))
    actual = [y.dequantize() for y in backend.run(fn, x, w, factors)]
    finite = np.nan_to_num(factors, nan=1, posinf=1)
    expected = [np.array(y.dequantize()) for y in q.on_the_cpu(fn, x, w, finite)]
    expected[0][200, :128] = expected[0][201, 128:] = expected[1][[7, 130], 128:] = np.nan
    np.testing.assert_array_equal(actual, expected)


def test_misaligned_copies(backend, target):
    if backend.is_hardware:
        pytest.skip("only the emulator can misalign several results")
    fn = fusing(lambda z: both_ways(rounded(z)))
    check(backend, fn, *bf16((256, 32), (32, 256)), copies=2, offsets=(0, 0, 3, 1, 8, 1))
