"""Training on 8 bits: a transformer's MLP block beside Flax's fp8, Llama, and large experts."""

import functools
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bench.programs.draw import Draw
from bench.programs.program import Program
from bench.programs.steps import experts, scanned
from bench.programs.steps.llama import rms_norm

_SCALES = nn.fp8_ops.OVERWRITE_WITH_GRADIENT  # Flax returns their successors as their gradients.


class _Block(nn.Module):
    """RMSNorm, SwiGLU and a residual. It computes in the dtype of its input."""

    hidden: int
    dot_general_cls: Any = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(
            nn.Dense,
            use_bias=False,
            dtype=x.dtype,
            param_dtype=x.dtype,
            dot_general_cls=self.dot_general_cls,
        )
        y = rms_norm(x, self.param("scale", nn.initializers.ones, x.shape[-1], x.dtype))
        gate, up = (dense(self.hidden, name=name)(y) for name in ("gate", "up"))
        return x + dense(x.shape[-1], name="down")(nn.silu(gate) * up)


def swiglu(tokens: int, hidden: int, width: int, tiny: bool) -> Program:
    """Builds the block's forward and backward passes, for a given cotangent."""
    if tiny:
        tokens, hidden, width = 256, 256, 128
    plain, on_fp8 = _Block(hidden), _Block(hidden, nn.Fp8DirectDotGeneralOp)

    def step(weights: Any, x: jax.Array, cotangent: jax.Array, _: Any) -> dict[str, Any]:
        y, pull_back = jax.vjp(plain.apply, {"params": weights}, x)
        gradients, dx = pull_back(cotangent)
        return {"y": y, "dx": dx, "gradients": gradients["params"]}

    def by_flax(weights: Any, x: jax.Array, cotangent: jax.Array, scales: Any) -> dict[str, Any]:
        y, pull_back = jax.vjp(on_fp8.apply, {"params": weights, _SCALES: scales}, x)
        gradients, dx = pull_back(cotangent)
        return {"y": y, "dx": dx, "gradients": gradients["params"], "history": gradients[_SCALES]}

    def reference(*arguments: Any) -> dict[str, Any]:
        with jax.default_matmul_precision("highest"):
            return step(*jax.tree.map(lambda x: x.astype(jnp.float32), arguments))

    def arguments(draw: Draw) -> tuple[Any, ...]:
        x, cotangent = (draw.normal(tokens, width, dtype=jnp.bfloat16) for _ in range(2))
        variables = on_fp8.init(jax.random.key(0), x)
        given = draw.weights(variables["params"]), x, cotangent
        # After one step, Flax's history has each operand's largest magnitude.
        return *given, by_flax(*given, variables[_SCALES])["history"]

    # Rounding moves a gradient by about 1% in bfloat16, 7% in fp8 and 2% in int8.
    return Program(
        step,
        arguments,
        quantize={"fp8": 0.1, "int8": 0.04},
        by_flax=by_flax,
        reference=reference,
        tolerance=0.025,
        unchecked="^history",
    )


swiglu_1024 = functools.partial(swiglu, 16384, 3072, 1024)
swiglu_2048 = functools.partial(swiglu, 8192, 8192, 2048)
swiglu_4096 = functools.partial(swiglu, 8192, 14336, 4096)
swiglu_unaligned = functools.partial(swiglu, 4 * 2047, 8192, 2048)


def llama_1b(tiny: bool) -> Program:
    """Through 16 random layers, fp8 moves a gradient nine times as far as bfloat16 does."""
    return replace(scanned.llama_1b(tiny), quantize={"fp8": 0.6})


def mixtral(tiny: bool) -> Program:
    layer = experts.mixtral(tiny)
    return replace(layer, quantize={"fp8": 0.1}, balanced=None, by_pytorch=None, flops=None)
