"""Products whose epilogues quantize, and what they must give."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm as jg
from jaxgemm.epilogue.forms import Form
from jaxgemm.ops.fused import fuse
from jaxgemm.ops.product import Product
from jaxgemm.primitive import quantizing
from jaxgemm.primitive.spec import Contraction
from jaxgemm.select import quantizing as selection
from jaxgemm.transform.explain import lower_dry
from tests.support import spec

E4M3 = np.dtype(jnp.float8_e4m3fn)
ALONG_ROWS, TRANSPOSED = Form((1, 128)), Form((128, 1), transposed=True)


def by_rows(h, dtype=E4M3):
    return jg.quantize(h, dtype, block=(1, 128))


def both_ways(h, dtype=E4M3):
    return by_rows(h, dtype), by_rows(h.mT, dtype)


def as_a_matrix(h, forms=(ALONG_ROWS, TRANSPOSED), dtype=E4M3, axes=1):
    """What `accelerate` binds. The last `axes` make up the columns."""
    matrix = h.reshape(-1, int(np.prod(h.shape[-axes:])))
    parts = quantizing.bind(matrix, np.dtype(dtype), forms)
    return [jg.Quantized(*parts[i : i + 2], block=(1, 128)) for i in range(0, len(parts), 2)]


def rounded(z, dtype=jnp.bfloat16):
    """One product and one rounding, which no compiler can do in two ways."""
    return (z * np.float32(0.37)).astype(dtype)


def einsum_with(subscripts, epilogue):
    """A product with any axes, such as `accelerate` makes."""
    labels = (tuple(map(ord, x)) for x in subscripts.replace("->", ",").split(","))
    contraction = Contraction(*labels)

    def product(x, w):
        result = jax.make_jaxpr(lambda: jnp.einsum(subscripts, x, w))().out_avals[0]
        return fuse([Product.of(contraction, (x, w), result, None, False)], epilogue, ())

    return product


def swiglu_forward(x, w, gate, config=None):
    def epilogue(z, gate):
        up = z.astype(gate.dtype)
        return up, both_ways(jax.nn.silu(gate) * up, x.values.dtype)

    return jg.matmul(x, w.T, epilogue=epilogue, epilogue_args=(gate,), config=config)


def swiglu_backward(dy, w, gate, up, config=None, remakes_h=False):
    def epilogue(z, gate, up):
        h, pull_back = jax.vjp(lambda gate, up: jax.nn.silu(gate) * up, gate, up)
        gradients = [both_ways(x, dy.values.dtype) for x in pull_back(z.astype(h.dtype))]
        return gradients, [by_rows(h.T, dy.values.dtype)] * remakes_h

    return jg.matmul(dy, w.T, epilogue=epilogue, epilogue_args=(gate, up), config=config)


def narrow_types(m, n, k, dtype=E4M3, blocked_side=0):
    """Operands along K, one with a scale for each block and one with a scale for each row."""

    def operand(rows, has_blocks):
        scale = spec(rows, -(-k // 128) if has_blocks else 1, dtype=np.float32)
        block = (1, 128) if has_blocks else None
        return jg.Quantized(spec(rows, k, dtype=dtype), scale, block=block)

    return operand(m, blocked_side == 0), operand(n, blocked_side == 1)


def storing_first():
    """In this context kernels store their results, and the primitive runs afterwards."""
    return mock.patch.object(selection, "objection", return_value="a test says so")


def decision_of(fn, *args):
    (lowered,) = lower_dry(fn, args, {})
    return lowered.decision


def copies_in_kernel(fn, *args):
    """Counts the quantized copies that the function's one GEMM writes."""
    return len(decision_of(fn, *args).problem.copies) // 2


def assert_same_bits(actual, expected):
    """A block with NaN or infinity only has to dequantize to NaN, so these have neither."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_array_equal(np.float64(x), np.float64(y))


def on_the_cpu(fn, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(lambda *args: fn(*args))(*args)
