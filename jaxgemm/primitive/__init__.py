"""Private. The JAX primitive and its rules."""

from jax.interpreters import ad, mlir, partial_eval
from jax.interpreters import batching as jax_batching

from jaxgemm.primitive import lowering
from jaxgemm.primitive.core import matmul_p
from jaxgemm.primitive.rules import batching, derivatives, pruning

ad.primitive_jvps[matmul_p] = derivatives.jvp
ad.primitive_transposes[matmul_p] = derivatives.transpose
jax_batching.fancy_primitive_batchers[matmul_p] = batching.batch
partial_eval.dce_rules[matmul_p] = pruning.prune
# JAX would lower equal calls once, out of sight of the transposes that feed them.
mlir.register_lowering(matmul_p, lowering.lower, cacheable=False)
