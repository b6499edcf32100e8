"""Private. Turns a call of the primitive into a custom call that launches our kernels.

`rule` is the entry, and sees the final shapes. `decision` lays the arrays out as a `Problem`, and
asks the selector for its launches. `hlo/` reads and writes the StableHLO around the call.
`complex64/` first makes a complex product a real one. `quantizing/` lowers the other primitive.
"""

from jax.interpreters import mlir

from jaxgemm.lowering import rule
from jaxgemm.lowering.quantizing import rule as quantizing_rule
from jaxgemm.primitive import quantizing
from jaxgemm.primitive.core import matmul_p

# JAX would lower equal calls once, out of sight of the transposes that feed them.
mlir.register_lowering(matmul_p, rule.lower, cacheable=False)
mlir.register_lowering(quantizing.quantize_p, quantizing_rule.lower, cacheable=False)
