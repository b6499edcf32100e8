"""A matmul that is spread over devices. XLA would gather whole operands for a bare custom call.

So it becomes a `Shard` on each device: through `shard_map` if the types say how everything is
sharded, and otherwise through XLA's partitioner. The primitive is then lowered again, for a shard.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgemm.epilogue import views
from jaxgemm.epilogue.pointwise import Pointwise
from jaxgemm.epilogue.translation import Fused, Unfused
from jaxgemm.jax_internals.lowering import spread_over, users_metadata
from jaxgemm.jaxpr import tracing
from jaxgemm.lowering.decision import Decision, UseKernel
from jaxgemm.lowering.hlo import emit
from jaxgemm.lowering.layout import Stored
from jaxgemm.primitive.spec import Aval, Operands, Spec
from jaxgemm.problem import Role
from jaxgemm.settings import Options
from jaxgemm.sharding import automatic, explicit, meshes, quantizing
from jaxgemm.sharding.shards import Shard
from jaxgemm.sharding.whole import Whole


def is_explicit(ctx: mlir.LoweringRuleContext) -> bool:
    mesh = _mesh(ctx)
    return math.prod(mesh.shape[axis] for axis in mesh.explicit_axes) == spread_over(ctx)


def obstacle(ctx: mlir.LoweringRuleContext, options: Options) -> str | None:
    """Says why the operation must be left to XLA, if it must."""
    is_exported = ctx.module_context.lowering_parameters.for_export
    spread = f"it is spread over {spread_over(ctx)} devices"
    if is_explicit(ctx):
        # An export refuses our custom call unless it was told otherwise, which cannot be seen here.
        insists = options.fallback == "error" or options.batch_invariant
        is_refused = is_exported and not insists
        return f'{spread}, and exported without fallback="error"' if is_refused else None
    if is_exported:
        return f"{spread} by automatic axes, whose kernels cannot be exported"
    if not jax.config.values["jax_use_shardy_partitioner"]:
        return f"{spread} by automatic axes, and Shardy is turned off"
    reader = meshes.reader_for(ctx)
    return f"{spread} by automatic axes, and {reader}" if isinstance(reader, str) else None


def _mesh(ctx: mlir.LoweringRuleContext) -> Any:
    avals: list[Any] = [*ctx.avals_out, *ctx.avals_in]
    return next((x.sharding.mesh for x in avals if not x.sharding.mesh.empty), automatic.NO_MESH)


@dataclass(frozen=True)
class Partitioned:
    """The lowering of one matmul on several devices."""

    ctx: mlir.LoweringRuleContext
    spec: Spec
    stored: Operands[Stored]
    use: UseKernel  # What one device would do with all of it.
    in_place: bool

    def lower(self, values: Sequence[ir.Value]) -> Sequence[ir.Value]:
        operands, epilogue = self.spec.name(values), self.spec.epilogue
        taken = operands if self._function else operands.without(Role.INPUT)
        avals = [self.stored[slot].aval for slot in taken]
        # The context is always a copy, as an epilogue that is left to XLA may yet pass tokens on.
        ctx = self.ctx.replace(avals_in=avals, avals_out=self._results)
        ctx = ctx if is_explicit(ctx) else self._reader.supplied_to(ctx)
        rule = mlir.lower_fun(lambda *flat: self._compute(Operands(zip(taken, flat, strict=True))))
        results = rule(ctx, *taken.flat)
        if self._function or epilogue is None:
            return results
        return emit.unfused(self.ctx, epilogue, [*results, *operands.inputs])

    def _compute(self, operands: Operands[jax.Array]) -> list[jax.Array]:
        whole, function, given = self._whole, self._function, operands.inputs
        inputs = function.line_up(*given) if function else []
        operands = operands.with_inputs(inputs, like=self.spec.lined_up_input)
        # XLA cancels these transposes, and each shard's kernel sees those that undo them.
        stored = [x.transpose(whole.orders[slot]) for slot, x in operands.items()]
        if is_explicit(self.ctx):
            results = explicit.call(self._explicit_shard, _mesh(self.ctx), stored)
        else:
            metadata = users_metadata(self.ctx)
            results = automatic.call(whole, self._reader, self._name, metadata, *stored)
        if function and function.is_cut:
            return function.finish(*whole.grouped(results), given)
        return [*map(views.as_type, results, self._results)]

    @cached_property
    def _function(self) -> Pointwise | None:
        """The epilogue, if each device can apply it to its own part."""
        epilogue = self.spec.epilogue
        if epilogue is None or not isinstance(self.use.fusion, Fused):
            return None
        return Pointwise(epilogue.jaxpr, epilogue.products, quantizes=not self._unquantized)

    @property
    def _unquantized(self) -> str | None:
        """Why the devices store the arrays that the epilogue quantizes, if they store all."""
        epilogue, fusion = self.spec.epilogue, self.use.fusion
        if epilogue is None or not isinstance(fusion, Fused):
            return None
        if all(quantizing.can_divide(x, epilogue.product.shape) for x in fusion.quantizations):
            return None if fusion.quantizations else fusion.unquantized
        return "its blocks span several axes, which devices may divide"

    @property
    def _results(self) -> Sequence[Aval]:
        """The types of what the devices compute, which for any other epilogue is its products."""
        epilogue = self.spec.epilogue
        if epilogue and not self._function:
            return [epilogue.product] * epilogue.products
        return emit.types_of(self.ctx, self.spec)[1]

    @cached_property
    def _whole(self) -> Whole:
        function, given = self._function, [x.aval for x in self.stored.inputs]
        avals: list[Any] = tracing.trace(function.line_up, given)[0].out_avals if function else []
        inputs = (Stored(x, range(x.ndim)) for x in avals)
        stored = self.stored.with_inputs(inputs, like=self.spec.lined_up_input)
        return Whole(
            replace(self.spec.taking(stored), epilogue=None, out_sharding=None, note=None),
            stored.map(lambda x: x.aval),
            stored.map(lambda x: x.order),
            function,
            function.dtypes if function else [x.dtype for x in self._results],
            self.in_place and function is not None and not function.is_cut,
        )

    @cached_property
    def _explicit_shard(self) -> Shard:
        product, epilogue = self._results[0], self.spec.epilogue
        if epilogue and (
            product.shape != self._whole.shape or (self._function and self._function.is_cut)
        ):
            product = epilogue.product
        return explicit.shard_of(self._whole, _mesh(self.ctx), product)

    @property
    def _reader(self) -> meshes.Reader:
        reader = meshes.reader_for(self.ctx)
        assert not isinstance(reader, str)
        return reader

    @property
    def _name(self) -> str:
        """The name holds all that decides what the shards compute, beyond the arrays' types."""
        whole, fusion = self._whole, self.use.fusion
        functor = fusion.functor if isinstance(fusion, Fused) else None
        sources = [launch.source for launch in self.use.plan.launches]
        symmetry = (whole.spec.twins, whole.spec.keeps_symmetry) if whole.spec.twins else ()
        function = functor, self.spec.epilogue, whole.in_place, *symmetry
        return repr((whole.spec, whole.types, whole.orders, function, sources))

    def noted(self, use: Decision) -> Decision:
        """Describes a shard's kernel for `explain`, or under automatic axes the whole product's."""
        if not isinstance(use, UseKernel):
            return use
        count = spread_over(self.ctx)
        if not is_explicit(self.ctx):
            note = f"{count} devices, by XLA; each shard's kernel is chosen when that compiles"
            return replace(use, sharding=note, is_provisional=True)
        partition = self._explicit_shard.partition
        summed = ", ".join(map(str, partition.summed))
        note = f"{count} devices; the types and the kernel are one shard's"
        note += f", summed over {summed}" if summed else ""
        fusion = use.fusion
        if self.spec.epilogue and isinstance(self.use.fusion, Unfused):
            fusion = self.use.fusion
        elif self.spec.epilogue and not partition.is_fused:
            step = "a sum over" if summed else "the product's move between"
            fusion = Unfused(f"it follows {step} devices", is_best=True)
        elif isinstance(fusion, Fused) and isinstance(whole := self.use.fusion, Fused):
            reason = self._unquantized or whole.unquantized or fusion.unquantized
            fusion = replace(fusion, unquantized=reason)
        use = replace(use, copies={**self.use.copies, **use.copies}, ungathered=self.use.ungathered)
        return replace(use, sharding=note, fusion=fusion)
