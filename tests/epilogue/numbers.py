"""Arguments that find errors, and the measures of those errors."""

import jax.numpy as jnp
import numpy as np

from tests.scale import SCALE

COUNT = int(2048 * SCALE)

FAST_ERROR = 2.0**-14  # Relative, as math/functions.cuh promises.
FLUSHED = 2.0**-126

SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan])
LANDMARKS = np.float32([0.5, 1, 2, 3, 2.5, 1e-45, 1e-40, 1e-30, 1e-4, 88.7, 89.2, 104, 1e30, 3e38])
NOTABLE = np.concatenate([SPECIAL, LANDMARKS, -LANDMARKS])


def floats(seed=0):
    """Moderate values, all magnitudes, and the neighbourhoods of 0 and 1."""
    rng = np.random.default_rng(seed)

    def magnitudes(least, most):
        return rng.choice([-1, 1], COUNT) * 2 ** rng.uniform(least, most, COUNT)

    near_one = rng.choice([-1, 1], COUNT) + magnitudes(-24, 0)
    parts = [rng.normal(0, 2, COUNT), magnitudes(-10, 7), magnitudes(-149, 127.9), near_one]
    return rng.permutation(np.concatenate(parts)).astype(np.float32)


def all_pairs(values):
    return tuple(x.ravel() for x in np.meshgrid(values, values))


def ulp(values, dtype=np.float32):
    info = jnp.finfo(dtype)
    exponent = np.frexp(np.clip(abs(values), float(info.smallest_normal), float(info.max)))[1]
    return np.ldexp(float(info.eps), exponent - 1)


def assert_close(actual, exact, tolerance, arguments):
    """Where the exact result rounds to NaN or an infinity, so must the actual one."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        close = np.isfinite(rounded) & (abs(actual - exact) <= tolerance)
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    _require(close | same, actual, exact, arguments)


def assert_same(actual, expected, arguments):
    """The same values and signs of zero. Any NaN will do for another."""
    expected = expected.astype(actual.dtype)
    same = (actual == expected) & (np.signbit(actual) == np.signbit(expected))
    _require(same | (np.isnan(actual) & np.isnan(expected)), actual, expected, arguments)


def _require(holds, actual, expected, arguments):
    if not holds.all():
        first = [
            np.broadcast_to(x, holds.shape)[~holds][:6] for x in (actual, expected, *arguments)
        ]
        raise AssertionError(f"{(~holds).sum()} wrong: {first[0]}, not {first[1]}, at {first[2:]}")
