"""cuBLAS's block-scaled fp8 product, which PyTorch can call and JAX cannot.

jaxgemm does not install PyTorch, and its import takes seconds, so that waits until it is needed.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bench.storage import Operand
from jaxgemm.runtime import timing


class Work:
    """What JAX's profiler waits on, in place of an array."""

    def block_until_ready(self) -> None:
        import torch

        torch.cuda.synchronize()


def block_scaled(operand_sets: Sequence[Sequence[Operand]]) -> tuple[timing.Call, jax.Array]:
    """The baseline for M x K in blocks of 1 x 128 against N x K in blocks of 128 x 128."""
    import torch

    def tensor(x: jax.Array) -> Any:
        return torch.from_dlpack(x.block_until_ready())

    def values(x: Operand) -> Any:  # Not every version passes fp8 through DLPack.
        return tensor(x.values.view(jnp.uint8)).view(torch.float8_e4m3fn)

    def convert(a: Operand, b: Operand) -> tuple[Any, ...]:
        """B is K x N. It and both scales must be column-major."""
        a_scale, b_scale = a.scale.T.astype(jnp.float32), b.scale.astype(jnp.float32)
        return values(a), values(b).t(), tensor(a_scale).t(), tensor(b_scale).t()

    def product(*tensors: Any) -> Any:
        return torch._scaled_mm(*tensors, out_dtype=torch.bfloat16)

    def launch(*tensors: Any) -> Work:
        product(*tensors)
        return Work()

    tensor_sets = [convert(*operands) for operands in operand_sets]
    out = product(*tensor_sets[0])
    torch.cuda.synchronize()
    return timing.Call(launch, *tensor_sets), jnp.from_dlpack(out)
