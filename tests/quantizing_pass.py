"""What the tests of the quantizing pass share: forms, hard data, and the bits that it must give."""

import contextlib
import functools
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm.epilogue.forms import Form
from jaxgemm.kernels.quantizing_pass import Quantizing
from jaxgemm.primitive import quantizing

ROWS, COLUMNS = Form((1, 128)), Form((128, 1), transposed=True)
WHOLE_ROWS, WHOLE_COLUMNS = Form((1, None)), Form((None, 1), transposed=True)
TILES = Form((128, 128))
FOUR = ROWS, COLUMNS, WHOLE_ROWS, WHOLE_COLUMNS
E4M3, E5M2, INT8 = map(np.dtype, (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8))


@contextlib.contextmanager
def passes_lowered():
    """Gives a list that receives each `Quantizing` that is lowered inside."""
    calls, launches = [], Quantizing.launches

    def noting(call, target):
        calls.append(call)
        return launches(call, target)

    with mock.patch.object(Quantizing, "launches", noting):
        yield calls


def quantizer(dtype, forms, before=lambda x: x):
    """Quantizes each matrix of `before(x)`."""

    def quantize(x):
        x = before(x)
        stacked = [form._replace(block=(1,) * (x.ndim - 2) + form.block) for form in forms]
        return quantizing.bind(x, dtype, stacked)

    return quantize


def varied(shape, dtype=jnp.bfloat16, seed=0):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    rng = np.random.default_rng([seed, *shape])
    rows, columns = rng.uniform(-3, 3, (*shape[:-1], 1)), rng.uniform(-3, 3, shape[-1])
    return (rng.standard_normal(shape) * 2 ** (rows + columns)).astype(dtype)


def on_cpu(fn, *args):
    """What primitive/rounding.py gives. A GPU's XLA divides less exactly."""
    with jax.default_device(jax.devices("cpu")[0]):
        # XLA would drop a cast that a wider one follows.
        jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
        return jax.device_get(jit(lambda *args: fn(*args))(*args))


def assert_same_bits(actual, expected):
    """Any NaN equals any other."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for number, (x, y) in enumerate(pairs):
        assert (x.shape, x.dtype) == (y.shape, y.dtype), number
        wide = (np.asarray(z).astype(np.float32) for z in (x, y))
        bits = (np.where(np.isnan(z), np.float32("nan"), z).view(np.uint32) for z in wide)
        np.testing.assert_array_equal(*bits, err_msg=f"result {number}")


@dataclass(frozen=True)
class Pass:
    """A kind of kernel for the stress. The array is cast to bfloat16 if it `is_cast`."""

    shape: tuple[int, ...]
    source: type
    dtype: np.dtype
    forms: tuple[Form, ...]
    is_cast: bool = False

    def check(self, backend):
        fn = quantizer(
            self.dtype, self.forms, lambda x: x.astype(jnp.bfloat16) if self.is_cast else x
        )
        x = varied(self.shape, self.source)
        with backend.options(None):
            actual = backend.run(fn, x)
        assert_same_bits(actual, on_cpu(fn, x))
