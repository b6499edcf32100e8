"""What the tests of the JAX layer share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm as jg
from jaxgemm.problem import Matrix, Problem
from jaxgemm.transform.accelerate import estimate

ROOT = Path(__file__).parent.parent
FAKE_CUBIN = b"\x7fELF\0fake"


def taking_every_dot():
    """In this context `accelerate` takes all that a kernel covers, though XLA may be faster."""
    return mock.patch.object(estimate, "objection", return_value=None)


def spec(*shape, dtype=jnp.bfloat16, **kwargs):
    return jax.ShapeDtypeStruct(shape, dtype, **kwargs)


def problem(m, n, k, layout="NN", out_dtype=jnp.bfloat16):
    """A plain product of bfloat16 matrices. T marks an operand that is stored transposed."""

    def dense(rows, columns, column_major, dtype=jnp.bfloat16):
        stride = rows if column_major else columns
        return Matrix(np.dtype(dtype), rows, columns, column_major, stride)

    a, b = dense(m, k, layout[0] == "T"), dense(n, k, layout[1] == "N")
    return Problem(a, b, dense(m, n, False, out_dtype))


def integers(shape, dtype=np.float32, seed=0):
    """Values whose sums of products are exact, so that the order of a sum does not matter."""
    real, imaginary = np.random.default_rng([seed, *shape]).integers(-2, 3, (2, *shape))
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return np.asarray(real + 1j * imaginary if is_complex else real).astype(dtype)


def quantized(shape, dtype=np.int8, block=None, scale=(), seed=0):
    """Small integers and powers of two. `scale` is the scale's shape, if there is no `block`."""
    if block:
        scale = [-(-n // b) for n, b in zip(shape, (1, 1, *block)[-len(shape) :], strict=True)]
    scales = np.float32(2.0 ** integers(scale, seed=seed + 1))
    return jg.Quantized(integers(shape, dtype, seed), scales, block=block)


def dequantized(q):
    """In float64, by NumPy."""
    values = np.asarray(q.values).astype(np.float64)

    def spread(entries):
        entries = np.broadcast_to(np.asarray(entries).astype(np.float64), np.shape(q.scale))
        for axis in (-2, -1)[-values.ndim :] if q.block else ():
            entries = np.take(entries, np.arange(values.shape[axis]) // q.block[axis], axis)
        return entries

    return (values - spread(0 if q.zero_point is None else q.zero_point)) * spread(q.scale)


def lower_for_cuda(fn, *args):
    """Through a new function, so that no cached lowering is used, or left behind."""
    return jax.jit(lambda *args: fn(*args)).trace(*args).lower(lowering_platforms=("cuda",))


def assert_identical(actual, expected):
    """The same pytrees, with the same types and values."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(x) == jax.typeof(y), (jax.typeof(x), jax.typeof(y))
        np.testing.assert_array_equal(np.asarray(x), np.asarray(y))


def assert_near(actual, expected, tolerance):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.float32(x), np.float32(y)
        assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y)


def start_python(script, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run_python(script, **environment):
    return output_of(start_python(script, **environment))


def import_nnx():
    """Flax's NNX uses JAX's private modules, so it can fail to import beside a newer JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
