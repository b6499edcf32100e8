"""Reductions in each kind of kernel: both axes, edges, batches, split-K and ragged groups."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxgemm
from jaxgemm.kernels import direct, reductions, simt, tiny
from tests.kernels import reference
from tests.kernels.cases import DTYPES, Case, Kernel
from tests.kernels.catalogue import SMALL_SM80, SMALL_SM90, ampere, hopper, ragged
from tests.kernels.choices import Choice
from tests.kernels.epilogues import REDUCING
from tests.kernels.forcing import forced


def on_cuda_cores(config):
    return Kernel(config, "NN", "f32", "f32", "F32_F32_F32")


KERNELS = {
    "sm80": SMALL_SM80[0],
    "sm80-tall": Kernel(ampere(128, 32, 32, 3), "NT", "f16", "f32"),
    "direct": Kernel(direct.CONFIGS[5], "TN"),
    "cooperative": SMALL_SM90[0],
    "pingpong": Kernel(hopper(128, 144, pingpong=True), "NT", "f16", "f32"),
    "transposed": SMALL_SM90[2],
    "paired": Kernel(hopper(128, 16, paired=True, transposed=True)),
    "split": SMALL_SM90[1].but(splits=2),
    "simt": on_cuda_cores(simt.CONFIGS[1]),
    "simt-narrow": on_cuda_cores(simt.CONFIGS[-1]),
    "parts": Kernel(Choice("sm90", 3), "NT", "f32", "f32", "highest"),
    "int8": Kernel(Choice("sm90", 3), "NT", "i8", "f32"),
    "int4": Kernel(Choice("sm90", 0), "NN", "bf16*i4", "f32", blocks=(None, (128, 1))),
}
NAMES = list(REDUCING)


@pytest.mark.parametrize("epilogue", NAMES)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.slow
def test_each_kernel(backend, name, epilogue):
    for m, n in ((136, 224), (131, 78), (1, 170), (150, 2)):
        if name != "int4" or n % 32 == 0:
            Case(KERNELS[name], m, n, 136 + 120 * (name == "int4"), epilogue=epilogue).check(
                backend
            )


@pytest.mark.parametrize("epilogue", NAMES)
@pytest.mark.parametrize(
    "case",
    [
        Case(KERNELS["sm80"], 70, 40, 24, (2, 3), (2, 3)),
        Case(KERNELS["cooperative"], 70, 88, 24, (3,), ()),
        Case(KERNELS["transposed"], 67, 45, 24, (2, 1), (2, 2)),
        Case(on_cuda_cores(tiny.CONFIGS[0]), 3, 5, 3, (70,), (70,)),
    ],
    ids=str,
)
def test_batches(backend, case, epilogue):
    replace(case, epilogue=epilogue).check(backend)


RAGGED = ["sm80", "simt", "sm90 cooperative", "sm90 transposed", "sm90 cluster_m"]


@pytest.mark.parametrize("epilogue", NAMES)
@pytest.mark.parametrize("kind", RAGGED)
@pytest.mark.slow
def test_ragged_groups(backend, kind, epilogue):
    case = ragged(kind, dtype="f32" if kind == "simt" else "bf16", epilogue=epilogue)
    for groups in ((70, 0, 131, 5), (1, 2, 3, 1), (0, 0, 0, 0), (16, 16, 184, 9)):
        replace(case, groups=groups).check(backend)
    replace(case, groups=(1, 2, 150, 1), skipped=21).check(backend)


def test_long_lines_take_two_passes(backend, monkeypatch):
    monkeypatch.setattr(reductions, "MOST_SLOTS", 5)
    Case(KERNELS["sm80"], 500, 40, 24, epilogue="column statistics").check(backend)
    Case(KERNELS["split"], 70, 40, 264, epilogue="rows only reduced").check(backend)


def every_reduction(z, axis):
    logsumexp = special.logsumexp if isinstance(z, np.ndarray) else jax.nn.logsumexp
    return z.sum(axis), z.max(axis), z.min(axis), z.argmax(axis), z.argmin(axis), logsumexp(z, axis)


def compare(backend, kernel, function, args, values, axis):
    """`function` reduces what NumPy has as `values`. XLA's CPU maximum may drop a NaN."""
    with backend.options(kernel.config.family, sms=2 * kernel.cluster), forced(kernel.config):
        results = backend.run(function, *args)
    with np.errstate(all="ignore"):
        expected = every_reduction(values, axis)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-6, atol=1e-6)


def of_positives(product, axis):
    """Makes NaN of every product that is 0, as no true one is, before it reduces them."""
    return partial(
        product,
        epilogue=lambda z: every_reduction(jnp.where(z > 0, z, np.nan), axis),
        preferred_element_type="float32",
    )


FEW = ["sm80", "cooperative", "transposed", "split", "simt"]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", FEW)
def test_garbage_past_an_edge_is_not_reduced(backend, name, axis):
    kernel, rng = KERNELS[name], np.random.default_rng(0)
    a, b = (rng.integers(1, 3, x).astype(DTYPES[kernel.dtype]) for x in ((67, 136), (136, 45)))
    function = of_positives(jaxgemm.matmul, axis)
    compare(backend, kernel, function, (a, b), reference.product(a, b), axis)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["sm80", "cooperative", "transposed", "simt"])
def test_the_next_group_is_not_reduced(backend, name, axis):
    """A row's product is 0, and so NaN, with the weights of any group but its own."""
    kernel, sizes = KERNELS[name], np.int32([5, 70, 0, 1, 27, 3, 3, 21])
    dtype, rng = DTYPES[kernel.dtype], np.random.default_rng(0)
    a = np.repeat(np.eye(8), sizes, 0) * rng.integers(1, 9, (130, 1))
    b = np.eye(8)[:, :, None] * rng.integers(1, 9, 40)
    function, args = (
        of_positives(jaxgemm.ragged_dot, axis),
        (a.astype(dtype), b.astype(dtype), sizes),
    )
    compare(backend, kernel, function, args, a @ b.sum(0), axis)


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("name", FEW)
@pytest.mark.slow
def test_ties_infinities_and_nan_mean_what_they_do_in_jax(backend, name, axis):
    kernel, rng = KERNELS[name], np.random.default_rng(1)
    a, b = (reference.integers(rng, x, DTYPES[kernel.dtype]) for x in ((150, 136), (136, 200)))
    x = rng.choice(np.float32([0, 4096, -4096, 300]), (150, 200), p=[0.97, 0.01, 0.01, 0.01])
    x[3], x[:, 7], x[140], x[:, 190] = -np.inf, -np.inf, np.inf, np.inf
    x[20, :199], x[:149, 30] = -np.inf, -np.inf
    x[[9, 9, 100, 120], [160, 70, 70, 199]] = np.nan
    if axis == 0:
        x[:, 7], x[:, 30] = -np.inf, [*[-np.inf] * 149, 0]
    else:
        x[3], x[20] = -np.inf, [*[-np.inf] * 199, 0]

    def function(a, b, x):
        def epilogue(z):
            return every_reduction(jnp.floor(z / 16) + x, axis)

        return jaxgemm.matmul(a, b, epilogue=epilogue, preferred_element_type="float32")

    values = np.float32(np.floor(reference.product(a, b) / 16)) + x
    compare(backend, kernel, function, (a, b, x), values, axis)
