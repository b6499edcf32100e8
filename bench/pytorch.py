"""Kernels on PyTorch's tensors: its block-scaled fp8 and grouped products, and those of peers.

jaxgemm does not install PyTorch, and its import takes seconds, so that waits until it is needed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.gemm import Gemm
from bench.storage import Operand
from jaxgemm.runtime import timing


class Work:
    """What JAX's profiler waits on, in place of an array."""

    def block_until_ready(self) -> None:
        import torch

        torch.cuda.synchronize()


def block_scaled(operand_sets: Sequence[Sequence[Operand]]) -> tuple[timing.Call, jax.Array]:
    """Multiplies M x K in blocks of 1 x 128 by N x K in blocks of 128 x 128."""
    import torch

    def values(x: Operand) -> Any:  # Not every version passes fp8 through DLPack.
        return tensor(x.values.view(jnp.uint8)).view(torch.float8_e4m3fn)

    def convert(a: Operand, b: Operand) -> tuple[Any, ...]:
        """B is K x N. It and both scales must be column-major."""
        a_scale, b_scale = a.scale.T.astype(jnp.float32), b.scale.astype(jnp.float32)
        return values(a), values(b).t(), tensor(a_scale).t(), tensor(b_scale).t()

    def product(*tensors: Any) -> Any:
        return torch._scaled_mm(*tensors, out_dtype=torch.bfloat16)

    return _baseline(product, [convert(*operands) for operands in operand_sets])


def grouped(operand_sets: Sequence[Sequence[Operand]]) -> tuple[timing.Call, jax.Array]:
    """The baseline for M x K against G x K x N, or with a cotangent for the latter's gradient. It
    takes where each group ends, and summing the sizes for that is not timed."""
    import torch

    def convert(a: jax.Array, b: jax.Array, *rest: jax.Array) -> tuple[Any, ...]:
        *cotangent, sizes = rest
        ends = jnp.asarray(np.cumsum(np.asarray(sizes), dtype=np.int32))
        pair = (tensor(a).t(), tensor(*cotangent)) if cotangent else (tensor(a), tensor(b))
        return *pair, tensor(ends)

    def product(a: Any, b: Any, ends: Any) -> Any:
        return torch._grouped_mm(a, b, offs=ends)

    return _baseline(product, [convert(*operands) for operands in operand_sets])


def of_kernel(
    gemm: Gemm, kernel: Callable[[Any, Any, Any], object]
) -> Callable[[Sequence[Sequence[Operand]]], tuple[timing.Call, jax.Array]]:
    """Returns the baseline for a kernel that takes A, B and the tensor to write."""
    import torch

    def baseline(operand_sets: Sequence[Sequence[Operand]]) -> tuple[timing.Call, jax.Array]:
        # A new tensor may hold the right result of the last kernel.
        dtype, device = getattr(torch, gemm.dtype), tensor(operand_sets[0][0]).device
        out = torch.full(gemm.result.shape, torch.nan, dtype=dtype, device=device)

        def product(a: Any, b: Any) -> Any:
            kernel(a, b, out)
            return out

        return _baseline(product, [tuple(map(tensor, operands)) for operands in operand_sets])

    return baseline


def tensor(x: jax.Array) -> Any:
    import torch

    return torch.from_dlpack(x.block_until_ready())


def _baseline(
    product: Callable[..., Any], tensor_sets: Sequence[Sequence[Any]]
) -> tuple[timing.Call, jax.Array]:
    def launch(*tensors: Any) -> Work:
        product(*tensors)
        return Work()

    out = product(*tensor_sets[0])
    Work().block_until_ready()
    return timing.Call(launch, *tensor_sets), jnp.from_dlpack(out)
