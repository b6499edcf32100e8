"""A kernel that compiles at once, to test the runtime apart from any GEMM."""

import jax
import numpy as np

from jaxgemm.runtime import direct
from jaxgemm.runtime.launch import Integer, Launch, Pointer

SIZE = 64
SPEC = jax.ShapeDtypeStruct((SIZE,), np.int32)

_DEFINITIONS = f"""\
struct Kernel {{
  static constexpr int kThreads = {SIZE};
  static constexpr int kSharedBytes = 0;
  static __device__ void run(const int* in, int* out, int factor) {{
    out[threadIdx.x] += factor * in[threadIdx.x];
  }}
}};
"""


def accumulate(source, destination, factor, *, clear=(), arch="sm_80"):
    """Adds `factor` times one buffer to another."""
    return Launch(
        entry="accumulate",
        arch=arch,
        header="types.cuh",
        definitions=_DEFINITIONS,
        arguments={
            "in": Pointer(source, "const int*"),
            "out": Pointer(destination, "int*"),
            "factor": Integer(factor),
        },
        blocks=1,
        threads=SIZE,
        clear=clear,
    )


def as_function(*launches):
    """A JAX function of these launches. Buffer 0 is its operand, 1 its result, 2 scratch."""
    return direct.as_function(launches, SPEC, scratch_bytes=[4 * SIZE])
