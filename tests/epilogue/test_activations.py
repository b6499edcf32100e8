"""Every elementwise activation of jax.nn, with its derivative in both modes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.epilogue import numbers
from tests.epilogue.harness import Case, Program, Suite, casting, evaluate_in_float64

NAMES = (
    "celu elu gelu hard_sigmoid hard_silu hard_tanh leaky_relu log1mexp log_sigmoid mish relu "
    "relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus tanh"
)
ACTIVATIONS = {name: getattr(jax.nn, name) for name in NAMES.split()} | {
    "exact gelu": lambda x: jax.nn.gelu(x, approximate=False),
    "softcap": lambda x: 30 * jnp.tanh(x / 30),
}

MODERATE = numbers.floats()[(abs(numbers.floats()) < 64) & (abs(numbers.floats()) > 1e-12)]
HUGE = np.float32([1e4, -1e4, 1e15, -1e15, 1e30, -1e30])
X = np.concatenate([numbers.SPECIAL, HUGE, np.float32([-1, 1, -3, 3, 6, -5, -20, 1e-4]), MODERATE])
ONES = np.ones_like(X)
IS_SPECIAL = np.arange(X.size) < numbers.SPECIAL.size
IS_HUGE = np.isin(X, HUGE)
IS_MODERATE = ~IS_SPECIAL & ~IS_HUGE
EPSILON = np.finfo(np.float32).eps


def with_derivatives(function):
    def all_three(x, one):
        y, tangent = jax.jvp(function, (x,), (one,))
        return y, tangent, *jax.vjp(function, x)[1](one)

    return all_three


PRECISE = Suite({n: Case(with_derivatives(f), (X, ONES)) for n, f in ACTIVATIONS.items()})
FAST = Suite(
    {
        name: x._replace(function=casting(x.function, jnp.float16))
        for name, x in PRECISE.cases.items()
    }
)
TIERS = pytest.mark.parametrize(
    ("suite", "error"),
    [(PRECISE, 4 * EPSILON), (FAST, numbers.FAST_ERROR)],
    ids=["precise", "fast"],
)


def stable_gelu(x):
    """Even in float64, JAX's form cancels in the tail."""
    return x * jax.nn.sigmoid(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))


@functools.cache
def exact():
    gelu = Case(with_derivatives(stable_gelu), (X, ONES))
    return evaluate_in_float64(PRECISE.cases | {"gelu": gelu})


@TIERS
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.slow
def test_value_and_derivatives(device, name, suite, error):
    x = X[IS_MODERATE]
    y, *slopes = (result[IS_MODERATE] for result in suite.run(device)[name])
    exact_y, exact_slope, _ = (result[IS_MODERATE] for result in exact()[name])
    # No function can undo the rounding of an argument that the user computes.
    rounding = 4 * EPSILON * abs(x * exact_slope)
    # JAX's formulas take x from a root that is almost as large, or add 1 to a tanh near -1.
    cancels = name == "squareplus" or (name in ("gelu", "mish") and suite is PRECISE)
    rounding += cancels * EPSILON * abs(x)
    tail = 4 if name == "exact gelu" and suite is FAST else 1
    tolerance = tail * error * abs(exact_y) + rounding + 64 * numbers.FLUSHED
    numbers.assert_close(y, exact_y, tolerance, [x])
    # JAX writes slopes as sums whose terms are about 1. Next to a kink, rounding picks the side.
    scale = np.maximum(abs(exact_slope), 1)
    kink = abs(PRECISE.on_xla[name][1][IS_MODERATE] - exact_slope) > 0.1 * scale
    tolerance = np.where(kink, 1, 2 * error) * scale + cancels * 8 * EPSILON * abs(x)
    for slope in slopes:
        numbers.assert_close(slope, exact_slope, tolerance, [x])


@TIERS
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_zeros_infinities_and_nan_are_as_in_jax(device, name, suite, error):
    pairs = zip(suite.run(device)[name], PRECISE.on_xla[name], strict=True)
    for actual, expected in ((x[IS_SPECIAL], y[IS_SPECIAL]) for x, y in pairs):
        numbers.assert_close(actual, expected, error * abs(expected), [numbers.SPECIAL])


@TIERS
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_what_is_finite_in_jax_stays_finite(device, name, suite, error):
    for actual, expected in zip(suite.run(device)[name], PRECISE.on_xla[name], strict=True):
        finite = IS_HUGE & np.isfinite(expected)
        tolerance = error * abs(expected[finite]) + EPSILON * abs(X[finite])
        numbers.assert_close(actual[finite], expected[finite], tolerance, [X[finite]])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_16_bits_are_as_close_as_xla_in_float32(device, name, dtype):
    expected = exact()[name][0]
    counts = np.isfinite(expected) & (abs(expected) > 2**-118) & IS_MODERATE

    def mean_ulps(results):
        rounded = results[0][counts].astype(dtype).astype(np.float64)
        return np.mean(abs(rounded - expected[counts]) / numbers.ulp(expected[counts], dtype))

    assert mean_ulps(FAST.run(device)[name]) <= mean_ulps(PRECISE.on_xla[name]) + 0.001


# The error of a fast function would be most of these results.
MAGNIFYING = {
    "x - tanh x": (lambda x: x - jnp.tanh(x), (0.05, 0.1)),
    "expm1 x - x": (lambda x: jnp.expm1(x) - x, (0.005, 0.02)),
    "log1p x - x": (lambda x: jnp.log1p(x) - x, (0.005, 0.02)),
    "a steep sine": (lambda x: 2 + jnp.sin(2e4 * jnp.tanh(x)), (0.008, 0.012)),
    "a high power": (lambda x: (101 * jnp.tanh(x)) ** 64, (0.0095, 0.0105)),
}
MAGNIFIED = Suite(
    {
        name: Case(casting(function, jnp.bfloat16), (np.float32(np.linspace(*span, 256)),))
        for name, (function, span) in MAGNIFYING.items()
    }
)


@pytest.mark.parametrize("name", MAGNIFYING)
def test_a_function_whose_error_is_magnified_is_precise(device, name):
    (x,) = MAGNIFIED.cases[name].arguments
    (expected,) = evaluate_in_float64({name: Case(MAGNIFYING[name][0], (x,))})[name]
    numbers.assert_close(*MAGNIFIED.run(device)[name], expected, 2**-11 * abs(expected), [x])
    assert "fast::" not in MAGNIFIED.programs[name].functor.source


@pytest.mark.parametrize("name", ["sigmoid", "tanh"])
def test_derivatives_that_vanish_keep_their_relative_accuracy(device, name):
    x = MODERATE.astype(np.float64)
    expected = 1 / np.cosh(x) ** 2 if name == "tanh" else 0.25 / np.cosh(x / 2) ** 2
    for slope in FAST.run(device)[name][1:]:
        tolerance = numbers.FAST_ERROR * expected + 4 * numbers.FLUSHED
        numbers.assert_close(slope[-x.size :], expected, tolerance, [x])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_x64_leaves_only_scalars_to_xla(name):
    with jax.enable_x64():
        sizes = [x.size for x in Program(PRECISE.cases[name]).inputs]
    assert [size for size in sizes if size > 1] == [X.size, ONES.size]
