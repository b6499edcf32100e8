"""Operands, and what their product must be, element by element."""

import jax.numpy as jnp
import numpy as np

_SHOWN = 5


def integers(rng, shape, dtype):
    """Sums of these are exact in any order. None is zero, so every term counts."""
    is_unsigned = jnp.issubdtype(dtype, jnp.unsignedinteger)
    return rng.choice([4, 3, 1, 2] if is_unsigned else [-2, -1, 1, 2], shape).astype(dtype)


def normal(rng, shape, dtype):
    """For integers, any value of the type."""
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        return rng.integers(info.min, info.max + 1, shape).astype(dtype)
    return rng.standard_normal(shape).astype(dtype)


def product(a, b):
    with np.errstate(invalid="ignore"):
        return np.matmul(a.astype(np.float64), b.astype(np.float64))


def fma_chain(a, b):
    """The product of two float32 matrices, summed in order with one rounding for each term."""
    total = np.zeros((a.shape[0], b.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        for column, row in zip(a.T.astype(np.float64), b.astype(np.float64), strict=True):
            total = (total + column[:, None] * row).astype(np.float32)
    return total


def assert_exact(actual, expected):
    """`actual` is `expected`, rounded once or wrapped, with NaN and infinities in their places."""
    if jnp.issubdtype(actual.dtype, jnp.integer):
        expected = expected.astype(np.int64)
    rounded = expected.astype(actual.dtype).astype(np.float64)
    assert actual.shape == expected.shape
    actual = actual.astype(np.float64)
    _report((actual == rounded) | (np.isnan(actual) & np.isnan(rounded)), actual, rounded)


def assert_within(actual, expected, error):
    """`actual` is no further than `error` from `expected`, before it is rounded to its dtype."""
    assert actual.shape == expected.shape
    info = jnp.finfo(actual.dtype)
    magnitude = np.maximum(np.abs(expected) + error, float(info.tiny))
    half_ulp = np.exp2(np.floor(np.log2(magnitude))) * float(info.eps) / 2
    with np.errstate(over="ignore"):
        furthest = (expected + np.copysign(error, expected)).astype(actual.dtype)
    overflows = np.isinf(furthest) & (actual == furthest)
    actual = actual.astype(np.float64)
    _report((np.abs(actual - expected) <= error + half_ulp) | overflows, actual, expected)


def _report(right, actual, expected):
    wrong = np.argwhere(~right)
    if len(wrong):
        lines = [
            f"  {at} is {actual[at]}, not {expected[at]}"
            for at in map(tuple, wrong[:_SHOWN].tolist())
        ]
        raise AssertionError(
            f"{len(wrong)} of {right.size} elements are wrong, between {wrong.min(0).tolist()} "
            f"and {wrong.max(0).tolist()}:\n" + "\n".join(lines)
        )
