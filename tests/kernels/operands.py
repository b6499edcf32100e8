"""Operands of any dtype, perhaps with block scales, and ways to spoil them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgemm.problem import ceil_div
from tests import support
from tests.kernels import reference

WHOLE = 1 << 20  # A block of this extent spans its axis.
BROADCAST = WHOLE + 1  # So does this, and the scale is then given without a block.
TAINTED_GROUPS = ("even groups tainted", "odd groups tainted")
INEXACT = ("normal", "fading", "huge", "patchy")  # The data whose sums are rounded.


class Operand(NamedTuple):
    values: np.ndarray
    scale: np.ndarray | None = None
    block: tuple[int, int] | None = None
    zero_point: np.ndarray | None = None

    def stored(self, transposed):
        if not transposed:
            return self
        return Operand(*(x.mT if isinstance(x, np.ndarray) else x and x[::-1] for x in self))

    def dequantized(self):
        return support.dequantized(self) if self.block else self.values.astype(np.float64)


def draw(rng, shape, dtype, data, block=None, scale_dtype=np.float32, zero_dtype=None):
    """`data` is one of `INEXACT`, or else it is small integers. A `Case` puts NaN and infinities
    among those if it is "tainted" or one of `TAINTED_GROUPS`."""
    any_value = reference.normal if data in INEXACT else reference.integers
    values = any_value(rng, shape, dtype)
    if data == "fading":  # Through the subnormals to zero, by element and by row.
        halvings = rng.choice([0, 0, 100], (*shape[:-1], 1)) + rng.geometric(1 / 20, shape)
        values = np.ldexp(values, -halvings).astype(dtype)
    if data == "huge":  # One value that cannot be split into parts.
        values.flat[rng.integers(values.size)] = 2.0**50
    if data == "patchy":  # One row and one column are sparse.
        row, column = rng.integers(shape[-2:])
        values[..., row, 3:], values[..., 3:, column] = 0, 0
    if data == "normal" and dtype == np.float32:
        values.view(np.uint32)[...] |= 1  # No ties for TF32, which GPUs break in two ways.
    if not block:
        return Operand(values)
    counts = (*shape[:-2], *map(ceil_div, shape[-2:], block))
    if data == "normal":
        scale = rng.uniform(0.25, 2, counts) / (64 if np.int8 in (dtype, zero_dtype) else 1)
    elif scale_dtype == jnp.float8_e8m0fnu:
        scale = rng.choice([0.5, 1, 2], counts)
    else:
        scale = rng.choice([0.5, 1, 1.5, 2, -3], counts)
    zero_point = zero_dtype and any_value(rng, counts, zero_dtype)
    return Operand(values, scale.astype(scale_dtype), block, zero_point)


def taint(a, b):
    """Spoils what lies just past the end of a clean row or matrix, or just before its start."""
    if is_float(a):
        a[..., 1::3, :] = np.nan
    if is_float(b):
        b[..., 0, 1::5] = np.inf
        b[..., -1, 3::5] = -np.inf
    for x in filter(is_float, (a, b)):
        if x.ndim > 2:
            x[1::2] = np.nan


def taint_groups(a, b, runs, parity):
    """Spoils one of every two groups, and everything that belongs to no group.

    `b` is a stack of weights, or else has rows as `a` has.
    """
    used = [group for group, run in enumerate(runs) if run.stop > run.start]
    unused = [group for group in range(len(runs)) if group not in used]
    for x in (x.values for x in (a, b) if x.values.ndim == 2 and is_float(x.values)):
        x[: runs[0].start] = x[runs[-1].stop :] = np.nan
        for group in used[parity::2]:  # These rows touch the neighbours.
            x[runs[group].start] = np.nan
            x[runs[group].stop - 1, ::3] = np.inf
    if b.values.ndim == 3 and is_float(b.values):
        b.values[unused] = np.nan
        b.values[used[parity::2], :: b.values.shape[1] - 1, ::5] = -np.inf
    if b.block:
        b.scale[unused] = np.nan


def is_float(x):
    """Those of 4 bits have no NaN."""
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype != jnp.float4_e2m1fn
