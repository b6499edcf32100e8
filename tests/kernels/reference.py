"""Operands, and what their product must be, element by element."""

import jax.numpy as jnp
import numpy as np

_SHOWN = 5


def integers(rng, shape, dtype):
    """Sums of these are exact in any order. None is zero, so every term counts."""
    return rng.choice([-2, -1, 1, 2], shape).astype(dtype)


def normal(rng, shape, dtype):
    return rng.standard_normal(shape).astype(dtype)


def product(a, b):
    with np.errstate(invalid="ignore"):
        return np.matmul(a.astype(np.float64), b.astype(np.float64))


def assert_exact(actual, expected):
    """`actual` is `expected`, rounded once. NaN and infinities must be in the same places."""
    rounded = expected.astype(actual.dtype).astype(np.float64)
    assert actual.shape == expected.shape
    actual = actual.astype(np.float64)
    _report((actual == rounded) | (np.isnan(actual) & np.isnan(rounded)), actual, rounded)


def assert_close(actual, a, b):
    """`actual` is a float32 sum of exact products, rounded once to its dtype."""
    expected = product(a, b)
    assert actual.shape == expected.shape
    # Tensor cores truncate: the sum every 8 or 16 terms, and within those the terms themselves.
    truncations = a.shape[-1] / 8 + 16
    summing = truncations * np.finfo(np.float32).eps * product(np.abs(a), np.abs(b))
    info = jnp.finfo(actual.dtype)
    magnitude = np.maximum(np.abs(expected) + summing, float(info.tiny))
    half_ulp = np.exp2(np.floor(np.log2(magnitude))) * float(info.eps) / 2
    actual = actual.astype(np.float64)
    _report(np.abs(actual - expected) <= summing + half_ulp, actual, expected)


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
