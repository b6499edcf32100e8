"""What becomes of one matmul on CUDA: a plan of our kernels, or a reason to leave it to XLA."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.interpreters import mlir

from jaxgemm import target as targets
from jaxgemm.kernels import plan as plans
from jaxgemm.kernels.config import Config
from jaxgemm.primitive import arithmetic as arithmetics
from jaxgemm.primitive import fusion
from jaxgemm.primitive.arithmetic import INT4, Arithmetic
from jaxgemm.primitive.core import contraction_of
from jaxgemm.primitive.fusion import Fused, Unfused
from jaxgemm.primitive.layout import Arrangement, arrange
from jaxgemm.problem import Problem
from jaxgemm.select.choose import choose
from jaxgemm.settings import Options
from jaxgemm.target import Target


@dataclass(frozen=True)
class UseKernel:
    arithmetic: Arithmetic
    arrangement: Arrangement
    target: Target
    options: Options
    config: Config
    plan: plans.Plan
    # With an unfused epilogue, the plan computes one unrounded product, and runs once for each.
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
    if reason := _partitioned(ctx):
        return UseXla(reason)

    options: Options = params["options"]
    target = _find_target(ctx, options)
    _check_family(target, options)
    if not (params["config"] or options.family or target.default_family):
        return UseXla(f"no kernel family is meant for {target.name} ({target.arch})")

    (summed, _), _ = params["dimension_numbers"]
    depth = math.prod(lhs.shape[axis] for axis in summed)
    dtypes = lhs.dtype, rhs.dtype, params["dtype"]
    arithmetic = arithmetics.of(*dtypes, params["precision"], depth, target)
    if isinstance(arithmetic, str):
        return UseXla(arithmetic)

    epilogue = params["epilogue"] and fusion.attempt(params["epilogue"], arithmetic.accumulator)
    arrangement = _arrange(lhs, rhs, operand_orders, arithmetic, epilogue, params)
    if any(
        x.dtype == INT4 and not x.aligned for x in (arrangement.problem.a, arrangement.problem.b)
    ):
        arithmetic = arithmetic.without_int4()
        arrangement = _arrange(lhs, rhs, operand_orders, arithmetic, epilogue, params)
    problem = arrangement.problem
    if plans.too_large(problem):
        return UseXla("an axis, or the number of tiles or of 16-byte chunks, exceeds 2^30")

    config = params["config"] or choose(problem, target, options.family, options.batch_invariant)
    if config is None:
        return UseXla(f"no {f'{options.family} ' if options.family else ''}kernel covers {problem}")
    if reason := _unfit(config, problem, target, options):
        raise ValueError(
            f"jaxgemm cannot use this config for {problem}: {reason}. Leave `config` out, or take "
            "one that `explain` gives for this problem and target."
        )
    plan = plans.build(problem, config, target)
    return UseKernel(arithmetic, arrangement, target, options, config, plan, epilogue)


def _arrange(
    lhs: Any,
    rhs: Any,
    operand_orders: Sequence[Sequence[int]],
    arithmetic: Arithmetic,
    epilogue: Fused | Unfused | None,
    params: dict[str, Any],
) -> Arrangement:
    contraction = contraction_of(lhs.ndim, rhs.ndim, params)
    fused = epilogue if isinstance(epilogue, Fused) else None
    sizes = dict(zip(contraction.lhs + contraction.rhs, lhs.shape + rhs.shape, strict=True))
    dtypes = [*arithmetic.dtypes, fused.dtypes[0] if fused else arithmetic.stores(params["dtype"])]
    orders = [*operand_orders, range(len(contraction.out))]
    found = arrange(contraction, sizes, dtypes, orders, params["options"].batch_invariant, fused)
    if arithmetic.needs_one_layer and found.problem.layers > 1:
        found = arrange(contraction, sizes, dtypes, orders, fixed_sum=True, fused=fused)
    return replace(found, problem=replace(found.problem, algorithm=arithmetic.algorithm))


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


def _check_family(target: Target, options: Options) -> None:
    if options.family is not None and options.family not in target.families:
        raise ValueError(
            f"{target.name} ({target.arch}) cannot run the {options.family} kernels. "
            "Leave `family` out of jaxgemm.options."
        )


def _unfit(config: Config, problem: Problem, target: Target, options: Options) -> str | None:
    if options.family not in (None, config.family):
        return f"it is of the {config.family} family, but the options ask for {options.family}"
    return plans.refusal(problem, config, target, options.batch_invariant)
