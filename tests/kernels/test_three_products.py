"""Which tiles of "highest" take three float16 products, and how exact those are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from tests.kernels import reference, test_in_place
from tests.kernels.cases import Case, Kernel
from tests.kernels.choices import Choice
from tests.kernels.forcing import trying_three_products
from tests.kernels.test_float32 import (
    FAMILIES,
    LARGEST,
    each_family,
    multiply,
    normal,
    outliers,
    positive,
    scaled_rows,
    subnormal,
    wide_rows,
)
from tests.kernels.test_float32_range import errors, rms, softmax
from tests.scale import thinned

SIDE, K = 16, 1024


def in_three(backend, choice, a, b):
    """Returns the product, and where its bits differ from those of six products."""
    with trying_three_products():
        result = multiply(backend, choice, "highest", a, b)
    return result, result.view(np.uint32) != multiply(backend, choice, "highest", a, b).view("u4")


def rectified(m, n, k):
    a, b = normal(m, n, k)
    return np.maximum(a, 0), b


def opposite_scales(m, n, k):
    """Either row's scale alone would make the sums overflow or underflow."""
    a, b = normal(m, n, k)
    return a * 1e37, b * 1e-33


def subnormal_sums(m, n, k):
    a, b = normal(m, n, k)
    return a * np.geomspace(1e-17, 1e-23, m)[:, None], b * np.geomspace(1e-20, 1e-23, n)


def padded(m, n, k):
    a, b = normal(m, n, k)
    a[3 * m // 4 :], b[:, ::3] = 0, 0
    return a, b


def halves_cancel(m, n, k):
    a, b = normal(m, n, k)
    a[:, k // 2 :], b[k // 2 :] = -a[:, : k // 2], b[: k // 2] * 1.0001
    return a, b


def neighbours_cancel(m, n, k):
    a, b = normal(m, n, k)
    a[:, 1::2], b[1::2] = -a[:, ::2], b[::2] * 1.0001
    return a, b


def last_term_dominates(m, n, k):
    a, b = normal(m, n, k)
    a[:, -1], b[-1] = 40 + a[:, -1], 40 + b[-1]
    return a, b


def one_column_cancels(m, n, k):
    """A signal with an offset meets oscillating rows, beside ordinary signals."""
    b = normal(m, n, k)[1]
    b[:, 5] += 300
    return np.cos(np.linspace(1, 3, m)[:, None] * np.arange(k)), b


def one_row_cancels(m, n, k):
    a, b = one_column_cancels(n, m, k)
    return b.T, a.T


def small_integers(m, n, k):
    """float32 sums these exactly, and one term has two factors of 12 bits."""
    a, b = (np.round(100 * x) for x in normal(m, n, k))
    a[:, 7], b[7] = 2049, 2051
    return a, b


def disjoint(m, n, k):
    """Each operand is half dense, and only one term has two factors."""
    a, b = normal(m, n, k)
    a[:, k // 2 + 1 :], b[: k // 2] = 0, 0
    return a, b


DENSE = (normal, positive, scaled_rows, rectified, opposite_scales, subnormal_sums, padded)
DENSE += (halves_cancel,)
OTHERS = (neighbours_cancel, one_column_cancels, one_row_cancels, last_term_dominates)
OTHERS += (small_integers, disjoint, wide_rows, outliers, softmax, subnormal)
by_name = functools.partial(pytest.mark.parametrize, ids=lambda x: getattr(x, "__name__", x))


@each_family
@by_name("data", DENSE)
def test_dense_sums_take_three_products_and_beat_a_chain_of_fmas(backend, family, data):
    a, b = map(np.float32, data(SIDE, SIDE, K))
    result, differs = in_three(backend, Choice(family, 0), a, b)
    assert differs.any()
    assert rms(errors(result, a, b)) <= rms(errors(reference.fma_chain(a, b), a, b))


@by_name("data", OTHERS)
@pytest.mark.slow
def test_other_sums_do_not(backend, data):
    _, differs = in_three(backend, Choice("sm80", 0), *data(SIDE, SIDE, K))
    assert not differs.any()


@each_family
def test_a_permutation_moves_values_exactly(backend, family):
    values, picked = normal(SIDE, SIDE, K)[0], np.random.default_rng(0).permutation(K)[:SIDE]
    result, _ = in_three(backend, Choice(family, 0), values, np.eye(K)[:, picked])
    reference.assert_exact(result, values[:, picked])


@each_family
@pytest.mark.parametrize("value", [0, np.inf, np.nan])
@pytest.mark.slow
def test_only_the_tiles_of_a_sparse_or_infinite_row_take_six_products(backend, family, value):
    a, b = normal(200, SIDE, K)
    a[3], a[3, 77] = value, 1
    result, differs = in_three(backend, Choice(family, 0), a, b)
    np.testing.assert_array_equal(result[3], reference.fma_chain(a[3:4], b)[0])
    assert not differs[:16].any() and differs[128:].mean() > 0.3


@pytest.mark.slow
def test_dense_tiles_take_three_products_among_a_majority_of_sparse_ones(backend):
    a, b = normal(160, SIDE, K)
    a[64:] = np.eye(K)[:96]
    result, differs = in_three(backend, Choice("sm80", 0), a, b)
    reference.assert_exact(result[64:], b[:96])
    assert differs[:64].mean() > 0.3


@pytest.mark.parametrize("family", thinned(FAMILIES, 2))
@pytest.mark.parametrize("is_huge", [False, True])
@pytest.mark.slow
def test_each_tile_is_added_once_to_a_result_in_place(backend, family, is_huge):
    rng = np.random.default_rng(0)
    a, b, c = (reference.integers(rng, x, np.float32) for x in ((200, K), (K, 24), (200, 24)))
    a[3, 1:], a[3, 0], b[0] = 0, LARGEST if is_huge else 1, 0
    with trying_three_products():
        test_in_place.check(
            backend, Kernel(Choice(family, 0), "NT", "f32", "f32", "highest"), a, b, c
        )


def case(kind, layout, m=133, n=75, k=1031, splits=1, **fields):
    kernel = Kernel(Choice(kind, 0, splits), layout, "f32", "f32", "highest")
    return Case(kernel, m, n, k, **{"data": "patchy", **fields}, tries_three=True)


CASES = [
    case("sm90 cluster_m", "NN", 264, 72, 1088, epilogue="residual"),
    case("sm80", "TN", 35, 37, a_batch=(2, 1), b_batch=(2,), epilogue="affine"),
    case("sm90 transposed", "TT", splits=5),
    case("sm80", "NT", 36, 40, 1040, offsets=(1, 3, 0), splits=2),
    case("sm90 dynamic", "NT", data="integers", epilogue="row statistics"),
    case("sm90 cluster_n", "TN", 40, 300, b_batch=(2,)),
    case("sm80", "NN", 36, 40, data="fading"),
    case("sm80 direct", "NN", 36, 40),
]


@pytest.mark.parametrize("case", thinned(CASES, 1.5), ids=str)
@pytest.mark.slow
def test_each_layout_schedule_and_ending(backend, case):
    case.check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 4096, 1024), (2048, 2048, 4096)], ids=str)
def test_it_is_as_exact_as_jnp_dot(shape):
    """The data share one test, because XLA is slow to compile its dot."""
    ours, theirs = (
        jax.jit(functools.partial(x, precision="highest")) for x in (jaxgemm.matmul, jnp.dot)
    )
    rows, ratios = slice(None, None, 128), {}
    for data in (*DENSE, neighbours_cancel, one_column_cancels, wide_rows):
        a, b = map(np.float32, data(*shape))
        with jaxgemm.options(fallback="error"):
            found = [rms(errors(np.asarray(x(a, b))[rows], a[rows], b)) for x in (ours, theirs)]
        ratios[data.__name__] = found[0] / found[1]
    assert max(ratios.values()) <= 1.01, ratios


@pytest.mark.gpu
@each_family
def test_many_waves_of_both_kinds_of_tiles(family):
    rng = np.random.default_rng(0)
    a, b = (reference.integers(rng, x, np.float32) for x in ((6000, 1100), (1100, 5000)))
    a[::700, 5:], b[5:, ::900] = 0, 0
    with jaxgemm.options(family=family, fallback="error"):
        result = jax.jit(lambda a, b: jaxgemm.matmul(a, b, precision="highest"))(a, b)
    np.testing.assert_array_equal(result, a @ b)
