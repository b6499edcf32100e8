"""Kernels that PyTorch can call and JAX cannot: block-scaled fp8, and grouped products.

jaxgemm does not install PyTorch, and its import takes seconds, so that waits until it is needed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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

    def values(x: Operand) -> Any:  # Not every version passes fp8 through DLPack.
        return _tensor(x.values.view(jnp.uint8)).view(torch.float8_e4m3fn)

    def convert(a: Operand, b: Operand) -> tuple[Any, ...]:
        """B is K x N. It and both scales must be column-major."""
        a_scale, b_scale = a.scale.T.astype(jnp.float32), b.scale.astype(jnp.float32)
        return values(a), values(b).t(), _tensor(a_scale).t(), _tensor(b_scale).t()

    def product(*tensors: Any) -> Any:
        return torch._scaled_mm(*tensors, out_dtype=torch.bfloat16)

    return _baseline(product, [convert(*operands) for operands in operand_sets])


def grouped(operand_sets: Sequence[Sequence[Operand]]) -> tuple[timing.Call, jax.Array]:
    """The baseline for M x K against G x K x N. It takes where each group ends, and summing the
    sizes for that is not timed."""
    import torch

    def convert(a: jax.Array, b: jax.Array, sizes: jax.Array) -> tuple[Any, ...]:
        ends = jnp.asarray(np.cumsum(np.asarray(sizes), dtype=np.int32))
        return _tensor(a), _tensor(b), _tensor(ends)

    def product(a: Any, b: Any, ends: Any) -> Any:
        return torch._grouped_mm(a, b, offs=ends)

    return _baseline(product, [convert(*operands) for operands in operand_sets])


def _tensor(x: jax.Array) -> Any:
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
