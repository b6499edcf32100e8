"""A kernel that compiles at once, to test the runtime apart from any GEMM."""

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxgemm.runtime import custom_call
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
    primitive = Primitive("tiny_kernel")
    primitive.def_abstract_eval(lambda x: x)

    def lower(ctx, x):
        return custom_call.emit(
            ctx, [x], launches, axis_orders=[(0,), (0,)], scratch_bytes=[4 * SIZE]
        )

    mlir.register_lowering(primitive, lower, platform="cuda")
    return lambda x: primitive.bind(x)
