"""What becomes of one matmul on CUDA: a plan of our kernels, or a reason to leave it to XLA."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jaxgemm import target as targets
from jaxgemm.kernels import plan as plans
from jaxgemm.kernels import split, tiny
from jaxgemm.kernels.config import Config
from jaxgemm.primitive import arithmetic as arithmetics
from jaxgemm.primitive.arithmetic import INT4
from jaxgemm.primitive.contraction import GROUP, RAGGED
from jaxgemm.primitive.core import contraction_of
from jaxgemm.primitive.epilogue import Epilogue, Operands
from jaxgemm.primitive.planning import fusion, ragged_layout, scale_strides
from jaxgemm.primitive.planning import scaling as scalings
from jaxgemm.primitive.planning.fusion import Fused, Unfused
from jaxgemm.primitive.planning.layout import Arrangement, arrange
from jaxgemm.primitive.planning.modes import is_tiny
from jaxgemm.primitive.planning.scaling import Scaling, Way
from jaxgemm.primitive.scaled import any_scaled
from jaxgemm.problem import Algorithm, Problem, Scales
from jaxgemm.select.choose import choose, reused
from jaxgemm.settings import Options
from jaxgemm.target import TENSOR_FAMILIES, Target


@dataclass(frozen=True)
class UseKernel:
    scaling: Scaling
    arrangement: Arrangement
    scale_orders: tuple[Sequence[int], ...]  # Of the scales that the kernel applies.
    target: Target
    options: Options
    config: Config
    plan: plans.Plan
    function: Epilogue | None  # The epilogue, with any scales that it applies first.
    # If that is unfused, the plan computes one unrounded product, and runs once for each.
    epilogue: Fused | Unfused | None
    sharding: str | None = None  # For `explain`: how the matmul is spread over devices.
    is_provisional: bool = False  # Whether this is for the whole, as its shards are not yet known.

    @property
    def side_orders(self) -> tuple[Sequence[int], ...]:
        """Of the buffers between the last rhs and the functor's inputs: scales, then sizes."""
        return (*self.scale_orders, (0,)) if self.arrangement.problem.groups else self.scale_orders


@dataclass(frozen=True)
class UseXla:
    reason: str


@dataclass(frozen=True)
class UseZeros:
    reason = "an axis is empty, so there is nothing to multiply"


Decision = UseKernel | UseXla | UseZeros


def decide(ctx: mlir.LoweringRuleContext, orders: Operands, params: dict[str, Any]) -> Decision:
    """`orders` says how each operand is stored at no cost."""
    avals: list[Any] = [*ctx.avals_in]
    if any(jax.export.is_symbolic_dim(size) for x in avals for size in x.shape):
        return UseXla("its shapes are symbolic")
    types = Operands.of(avals, params["epilogue"], params["blocks"])
    if any(x.size == 0 for x in types.factors):
        return UseZeros()

    options: Options = params["options"]
    target = _find_target(ctx, options)
    _check_family(target, options)
    if not (params["config"] or options.family or target.default_family):
        return UseXla(f"no kernel family is meant for {target.name} ({target.arch})")

    found = _scalings(types, params, target)
    if isinstance(found, str):
        return UseXla(found)
    for scaling in found:
        function = scaling.epilogue(types, params["epilogue"], ctx.avals_out)
        decision = _attempt(types, orders, scaling, function, target, params)
        if isinstance(decision, UseKernel):
            break
    return decision


def _scalings(types: Operands, params: dict[str, Any], target: Target) -> list[Scaling] | str:
    """The ways to compute the product, best first, or the reason why there is none."""
    lhs, (rhs, *second), *_ = types
    contraction = contraction_of(lhs.ndim, rhs.ndim, params)
    if any_scaled(lhs, rhs):
        uncovered = f"no kernel covers {lhs.dtype} x {rhs.dtype} at precision {params['precision']}"
        return scalings.candidates(lhs, rhs, contraction, params, target) or uncovered
    axes = zip(contraction.lhs, lhs.shape, strict=True)
    depth = math.prod(size for label, size in axes if label not in (*contraction.out, GROUP))
    dtypes = lhs.dtype, rhs.dtype, params["dtype"]
    arithmetic = arithmetics.of(*dtypes, params["precision"], depth, target)
    if isinstance(arithmetic, str):
        return arithmetic
    if contraction.is_ragged and arithmetic.accumulator == arithmetics.F64:
        return "no kernel covers a ragged product in float64"
    if GROUP in contraction.out:  # A ragged sum takes floats of 16 or 32 bits.
        if arithmetic.accumulator == arithmetics.INT32:
            return "no kernel covers a ragged sum of integers"
        arithmetic = arithmetic.without_weights().without_narrow_floats()
    arithmetic = arithmetic.without_weights() if second else arithmetic
    return [Scaling(contraction, (Way.NONE, Way.NONE), arithmetic)]


def _attempt(
    types: Operands,
    orders: Operands,
    scaling: Scaling,
    function: Epilogue | None,
    target: Target,
    params: dict[str, Any],
) -> UseKernel | UseXla:
    options: Options = params["options"]
    epilogue = fusion.attempt(function, scaling.arithmetic.accumulator) if function else None
    if function and (scale := scaling.late_by_group(types)) is not None:
        if not isinstance(epilogue, Fused):
            return UseXla("only a fused epilogue can apply each group's scale")
        ragged_axis = scaling.contraction.out.index(RAGGED)
        epilogue = fusion.for_each_group(epilogue, function, scale, ragged_axis)
    product = function.product.dtype if function else params["dtype"]
    arrangement = _arrange(types, orders, scaling, epilogue, product, options)
    if any(x.dtype == INT4 and not x.aligned for x in arrangement.operands):
        scaling = replace(scaling, arithmetic=scaling.arithmetic.without_int4())
        arrangement = _arrange(types, orders, scaling, epilogue, product, options)
    if Way.KERNEL in scaling.ways:
        if (scaled := _with_scales(arrangement, types, orders, scaling)) is None:
            return UseXla("no strides describe its scales")
        arrangement = scaled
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
    config = reused(config, problem, target)
    plan = plans.build(problem, config, target)
    sides = zip((orders.lhs, orders.rhs[0]), scaling.ways, strict=True)
    scale_orders = tuple(x.scale for x, way in sides if way == Way.KERNEL)
    return UseKernel(
        scaling, arrangement, scale_orders, target, options, config, plan, function, epilogue
    )


def _arrange(
    types: Operands,
    orders: Operands,
    scaling: Scaling,
    epilogue: Fused | Unfused | None,
    product: np.dtype,
    options: Options,
) -> Arrangement:
    contraction, arithmetic = scaling.contraction, scaling.arithmetic
    fused = epilogue if isinstance(epilogue, Fused) else None
    shapes = types.lhs.shape + types.rhs[0].shape
    sizes = dict(zip(contraction.lhs + contraction.rhs, shapes, strict=True))
    dtypes = [*arithmetic.dtypes, fused.dtypes[0] if fused else arithmetic.stores(product)]
    stored = [*orders.factors[:2], range(len(contraction.out))]
    algorithm = arithmetic.algorithm
    if options.batch_invariant and algorithm in split.SCHEMES:
        algorithm = Algorithm.HIGHEST  # One extreme row changes how all rows are summed in parts.
    if contraction.is_ragged:
        sizes[GROUP] = types.sizes.size
        found = ragged_layout.arrange(contraction, sizes, dtypes, stored, fused)
        return replace(found, problem=replace(found.problem, algorithm=algorithm))
    allows_tiny = _allows_tiny(arithmetic.dtypes, algorithm, options)
    found = arrange(contraction, sizes, dtypes, stored, options.batch_invariant, fused, allows_tiny)
    problem = found.problem
    if arithmetic.needs_one_layer and problem.layers > 1:
        if allows_tiny and is_tiny(problem.m, problem.n, problem.k):
            algorithm = Algorithm.FMA  # It is as exact, and spares the copy.
        else:
            found = arrange(contraction, sizes, dtypes, stored, fixed_sum=True, fused=fused)
    return replace(found, problem=replace(found.problem, algorithm=algorithm))


def _allows_tiny(dtypes: Sequence[np.dtype], algorithm: Algorithm, options: Options) -> bool:
    is_asked_for = options.family == "simt" or algorithm in (Algorithm.FMA, Algorithm.HIGHEST)
    is_barred = options.family in TENSOR_FAMILIES or (options.batch_invariant and not is_asked_for)
    return not (is_barred or tiny.arithmetic_refusal(dtypes, algorithm))


def _with_scales(
    arrangement: Arrangement, types: Operands, orders: Operands, scaling: Scaling
) -> Arrangement | None:
    scales: list[Scales | None] = [None, None]
    for side, (x, order) in enumerate([(types.lhs, orders.lhs), (types.rhs[0], orders.rhs[0])]):
        if scaling.ways[side] == Way.KERNEL:
            values_order, matrix = arrangement.axis_orders[side], arrangement.operands[side]
            scales[side] = scale_strides.express(x, values_order, order.scale, matrix)
            if scales[side] is None:
                return None
    in_order = scales[::-1] if arrangement.swapped else scales
    return replace(arrangement, problem=replace(arrangement.problem, scales=tuple(in_order)))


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
