"""The lowering rule of the primitive that quantizes. What the pass leaves is plain JAX."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import no_effects
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgemm import target as targets
from jaxgemm.dtypes import F32
from jaxgemm.epilogue.forms import Form
from jaxgemm.jax_internals import producers
from jaxgemm.jax_internals.lowering import lower_by_platform, spread_over, users_metadata
from jaxgemm.lowering import partitioning
from jaxgemm.lowering.hlo import slicing
from jaxgemm.lowering.quantizing import call, source
from jaxgemm.primitive import quantizing
from jaxgemm.settings import Options
from jaxgemm.sharding import meshes
from jaxgemm.sharding.quantizing_pass import Spread
from jaxgemm.target import Target

Context = mlir.LoweringRuleContext
Values = Sequence[ir.Value]

_lower_to_xla = mlir.lower_fun(quantizing.reference)


def lower(ctx: Context, *values: ir.Value, **params: Any) -> Values:
    cuda, default = partial(_lower_on_cuda, **params), partial(_lower_to_xla, **params)
    return lower_by_platform(ctx, values, cuda=cuda, default=default, effects=no_effects)


def _lower_on_cuda(
    ctx: Context,
    *values: ir.Value,
    dtype: np.dtype,
    forms: Sequence[Form],
    options: Options,
    given: Sequence[bool] = (),
) -> Values:
    x: Any = ctx.avals_in[0]
    if call.covers(x, dtype, forms, options) and (target := _target(ctx, options)):
        if spread_over(ctx) == 1:
            return call.emit(ctx, values, dtype, forms, given or [False] * len(forms), target)
        if Spread.takes(forms) and not partitioning.obstacle(ctx, options):
            return _lower_spread(ctx, values[0], dtype, forms, options)
    return _lower_to_xla(ctx, *values, dtype=dtype, forms=forms, given=given)


def _target(ctx: Context, options: Options) -> Target | None:
    try:
        target = targets.find(options.target, ctx.module_context.backend)
    except RuntimeError:  # Plain JAX needs to know no GPU.
        return None
    return target if target.families and not target.refusal(options.family) else None


def _lower_spread(
    ctx: Context, operand: Any, dtype: np.dtype, forms: Sequence[Form], options: Options
) -> Values:
    """Moves a transposition or a stored array's cast into each shard, where the pass sees it."""
    x: Any = ctx.avals_in[0]
    is_explicit = partitioning.is_explicit(ctx)
    order = producers.axis_order(operand)
    spread = Spread(x.shape, order, x.dtype, dtype, forms, options, spread_over(ctx))
    # Under explicit axes, one constraint follows every operation. Any other moves the array.
    is_own = is_explicit and producers.producer_name(operand) == producers.CONSTRAINT
    cast = operand.owner.operands[0] if is_own else operand
    is_rounded = x.dtype != F32 and source.is_cast(cast)
    if is_rounded and slicing.before_cast(cast, cast, ctx.module_context.module):
        operand, ctx = cast.owner.operands[0], ctx.replace(avals_in=[x.update(dtype=F32)])
    if is_explicit:
        return mlir.lower_fun(spread.explicitly)(ctx, operand)
    reader = meshes.reader_for(ctx)
    assert not isinstance(reader, str)

    def compute(x: jax.Array) -> list[jax.Array]:
        return spread.automatically(x, reader, users_metadata(ctx))

    return mlir.lower_fun(compute)(reader.supplied_to(ctx), operand)
