"""What becomes of one matmul on CUDA: a plan of our kernels, or a reason to leave it to XLA."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from jaxgemm import target as targets
from jaxgemm.kernels import plan as plans
from jaxgemm.kernels.config import Config
from jaxgemm.primitive import fusion
from jaxgemm.primitive.core import contraction_of
from jaxgemm.primitive.fusion import Fused, Unfused
from jaxgemm.primitive.layout import Arrangement, arrange
from jaxgemm.problem import Problem
from jaxgemm.select.choose import choose
from jaxgemm.settings import Options
from jaxgemm.target import Target

# By operand dtype, the algorithm that the kernels implement. Their products are exact and their
# sums float32, which also satisfies every `Precision`.
_ALGORITHMS = {
    "bfloat16": lax.DotAlgorithmPreset.BF16_BF16_F32,
    "float16": lax.DotAlgorithmPreset.F16_F16_F32,
}


@dataclass(frozen=True)
class UseKernel:
    arrangement: Arrangement
    target: Target
    options: Options
    config: Config
    plan: plans.Plan
    # With an unfused epilogue, the plan computes one float32 product, and runs once for each.
    epilogue: Fused | Unfused | None


@dataclass(frozen=True)
class UseXla:
    reason: str


@dataclass(frozen=True)
class UseZeros:
    reason = "an axis is empty, so there is nothing to multiply"


Decision = UseKernel | UseXla | UseZeros


def decide(
    ctx: mlir.LoweringRuleContext, operand_orders: Sequence[Sequence[int]], params: dict[str, Any]
) -> Decision:
    """`operand_orders` says how lhs and rhs are stored at no cost."""
    avals: list[Any] = [*ctx.avals_in]
    lhs, rhs, *_ = avals
    if any(jax.export.is_symbolic_dim(size) for x in avals for size in x.shape):
        return UseXla("its shapes are symbolic")
    if lhs.size == 0 or rhs.size == 0:
        return UseZeros()
    uncovered = _uncovered_types(lhs, rhs, params["dtype"], params["precision"])
    if reason := uncovered or _partitioned(ctx):
        return UseXla(reason)

    options: Options = params["options"]
    target = _find_target(ctx, options)
    family = _family(target, options, params["config"])
    if family is None:
        return UseXla(f"no kernel family is meant for {target.name} ({target.arch})")

    epilogue = params["epilogue"] and fusion.attempt(params["epilogue"])
    arrangement = _arrange(lhs, rhs, operand_orders, epilogue, params)
    problem = arrangement.problem
    if plans.too_large(problem):
        return UseXla("an axis, or the number of tiles or of 16-byte chunks, exceeds 2^30")

    config = params["config"] or choose(problem, target, family, options.batch_invariant)
    if reason := _unfit(config, problem, target, options):
        raise ValueError(
            f"jaxgemm cannot use this config for {problem}: {reason}. Leave `config` out, or take "
            "one that `explain` gives for this problem and target."
        )
    plan = plans.build(problem, config, target)
    return UseKernel(arrangement, target, options, config, plan, epilogue)


def _arrange(
    lhs: Any,
    rhs: Any,
    operand_orders: Sequence[Sequence[int]],
    epilogue: Fused | Unfused | None,
    params: dict[str, Any],
) -> Arrangement:
    contraction = contraction_of(lhs.ndim, rhs.ndim, params)
    fused = epilogue if isinstance(epilogue, Fused) else None
    return arrange(
        contraction,
        dict(zip(contraction.lhs + contraction.rhs, lhs.shape + rhs.shape, strict=True)),
        [lhs.dtype, rhs.dtype, fused.dtypes[0] if fused else params["dtype"]],
        [*operand_orders, range(len(contraction.out))],
        params["options"].batch_invariant,
        fused,
    )


def _uncovered_types(lhs: Any, rhs: Any, out: np.dtype, precision: Any) -> str | None:
    algorithm = _ALGORITHMS.get(lhs.dtype.name)
    if algorithm is None or lhs.dtype != rhs.dtype or out.name not in (*_ALGORITHMS, "float32"):
        aside = " (a backward pass multiplies in the dtype of the forward result)"
        mixed = lhs.dtype != rhs.dtype
        return f"no kernel covers {lhs.dtype} x {rhs.dtype} -> {out}{aside if mixed else ''}"
    is_algorithm = isinstance(precision, lax.DotAlgorithmPreset | lax.DotAlgorithm)
    if is_algorithm and precision not in (algorithm, lax.DotAlgorithmPreset.DEFAULT):
        return f"no kernel covers the algorithm {precision} for {lhs.dtype}"
    return None


def _partitioned(ctx: mlir.LoweringRuleContext) -> str | None:
    """XLA would gather whole operands onto every device for a custom call."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.ShardingContext):
        devices = context.num_devices
    else:
        shape = context.mesh.shape
        devices = math.prod(shape[axis] for axis in shape if axis not in context.manual_axes)
    if devices > 1:
        return f"XLA partitions it over {devices} devices; under shard_map it would not"
    return None


def _find_target(ctx: mlir.LoweringRuleContext, options: Options) -> Target:
    if options.target is not None:
        return targets.named(options.target)
    backend = ctx.module_context.backend or jax.devices()[0].client
    if backend.platform == "gpu":
        # A topology, which serves to compile ahead of time, has no local devices.
        return targets.of_device((backend.local_devices() or backend.devices())[0])
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    if abstract is not None and (card := targets.of_kind(abstract.device_kind)):
        return card
    raise RuntimeError(
        "jaxgemm is lowering for CUDA, but JAX has no GPU to say which. Name one, as in "
        '`with jaxgemm.options(target="h100"):`, or check the NVIDIA driver and JAX\'s CUDA plugin.'
    )


def _family(target: Target, options: Options, config: Config | None) -> str | None:
    if options.family is not None and options.family not in target.families:
        raise ValueError(
            f"{target.name} ({target.arch}) cannot run the {options.family} kernels. "
            "Leave `family` out of jaxgemm.options."
        )
    return config.family if config else options.family or target.default_family


def _unfit(config: Config, problem: Problem, target: Target, options: Options) -> str | None:
    if options.family not in (None, config.family):
        return f"it is of the {config.family} family, but the options ask for {options.family}"
    return plans.refusal(problem, config, target, options.batch_invariant)
