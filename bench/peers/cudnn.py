"""`lax.ragged_dot` on cuDNN's grouped product, which XLA uses only under a flag."""

from importlib import metadata

import jax

from bench import baselines
from bench.baselines import Baseline, Variant
from bench.gemm import Gemm
from bench.peers import Declined
from bench.ragged import RaggedGemm

_FLAG = "xla_gpu_experimental_use_ragged_dot_fusion"
_OLDEST = (9, 22)


def ragged_variants(gemm: RaggedGemm) -> dict[str, Variant]:
    for package in (
        x for major in (13, 12) for x in metadata.distributions(name=f"nvidia-cudnn-cu{major}")
    ):
        if tuple(map(int, package.version.split(".")[:2])) < _OLDEST:
            raise Declined(f"XLA needs cuDNN 9.22 for it, and this is {package.version}")
    return {f"--{_FLAG}": _flagged}


def _flagged(gemm: Gemm) -> Baseline:
    compiled = jax.jit(gemm.with_jnp()).lower(*gemm.operands).compile({_FLAG: True})
    if "__cudnn" not in str(compiled.as_text()):
        raise RuntimeError("XLA did not give the product to cuDNN")
    return baselines.of_compiled(compiled)
