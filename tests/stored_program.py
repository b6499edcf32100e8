"""A program that release 0.1 exported under JAX 0.10.2, for the CPU and an H100, with its kernels.

Later releases must keep running it, so never export it again. `program` is what it was made from.
"""

import lzma

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm as jg
from tests.support import ROOT, integers

PATH = ROOT / "tests" / "data" / "exported_v1.bin.xz"


def program(x, w, bias, deep):
    """Tensor maps and an epilogue, then scratch and a second launch."""
    return [
        jg.matmul(x, w, epilogue=lambda acc: jax.nn.relu(acc + bias)),
        jg.matmul(deep, deep, transpose_b=True),
    ]


def arguments():
    shapes = (1024, 512), (512, 2048), (2048,), (64, 32768)
    return [integers(shape, jnp.bfloat16) for shape in shapes]


def load():
    """The program, arguments for it, and its results by NumPy."""
    args = arguments()
    x, w, bias, deep = (array.astype(np.float32) for array in args)
    results = [np.maximum(x @ w + bias, 0), deep @ deep.T]
    stored = jax.export.deserialize(bytearray(lzma.decompress(PATH.read_bytes())))
    return stored, args, [result.astype(jnp.bfloat16) for result in results]
