"""A matmul that is spread over devices. XLA would gather whole operands for a bare custom call.

So it becomes a `Shard` on each device: through `shard_map` if the types say how everything is
sharded, and otherwise through XLA's partitioner. The primitive is then lowered again, for a shard.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.interpreters import mlir

from jaxgemm.epilogue.pointwise import Pointwise
from jaxgemm.primitive.contraction import Labels
from jaxgemm.primitive.core import contraction_of
from jaxgemm.primitive.hlo import calls
from jaxgemm.primitive.operands import Operands
from jaxgemm.primitive.planning.decision import Decision, UseKernel
from jaxgemm.primitive.planning.fusion import Fused, Unfused
from jaxgemm.primitive.sharding import automatic, meshes, splits
from jaxgemm.primitive.sharding.shards import Shard, Whole
from jaxgemm.primitive.sharding.splits import Placement, Split


def device_count(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices XLA spreads an operation here."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices
    shape = context.mesh.shape
    return math.prod(shape[axis] for axis in shape if axis not in context.manual_axes)


def is_explicit(ctx: mlir.LoweringRuleContext) -> bool:
    mesh = _mesh(ctx)
    return math.prod(mesh.shape[axis] for axis in mesh.explicit_axes) == device_count(ctx)


def obstacle(ctx: mlir.LoweringRuleContext, use: UseKernel) -> str | None:
    """Why the matmul must be left to XLA, if it must."""
    is_exported = ctx.module_context.lowering_parameters.for_export
    spread = f"it is spread over {device_count(ctx)} devices"
    if is_explicit(ctx):
        # An export refuses our custom call unless it was told otherwise, which cannot be seen here.
        insists = use.options.fallback == "error" or use.options.batch_invariant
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
    """How one matmul is lowered. `use` is what one device would do with all of it."""

    ctx: mlir.LoweringRuleContext
    use: UseKernel
    orders: Operands
    in_place: bool
    params: dict[str, Any]

    def lower(self, operands: Sequence[Any]) -> Sequence[Any]:
        ctx, epilogue = self.ctx, self.params["epilogue"]
        if epilogue is None or isinstance(self.use.epilogue, Fused):
            function = epilogue and Pointwise(epilogue.jaxpr, epilogue.products)
            return self._lower(ctx, operands, function)
        count = len(self.orders.factors)
        products = [epilogue.product] * epilogue.products
        plain = ctx.replace(avals_in=ctx.avals_in[:count], avals_out=products)
        values = self._lower(plain, operands[:count], None)
        return calls.apply(ctx, epilogue, [*values, *operands[count:]])

    def _lower(
        self, ctx: mlir.LoweringRuleContext, operands: Sequence[Any], function: Pointwise | None
    ) -> Sequence[Any]:
        rule = mlir.lower_fun(partial(self._compute, function, ctx.avals_out))
        ctx = ctx if is_explicit(ctx) else self._reader.supplied_to(ctx)
        return rule(ctx.replace(), *operands)  # A copy, as an epilogue may yet pass tokens on.

    @property
    def _reader(self) -> meshes.Reader:
        reader = meshes.reader_for(self.ctx)
        assert not isinstance(reader, str)
        return reader

    def _compute(
        self, function: Pointwise | None, results: Sequence[Any], *flat: jax.Array
    ) -> list[jax.Array]:
        count = len(self.orders.factors)
        inputs = function.prepare(*flat[count:]) if function else []
        whole = self._whole(function, [*map(jax.typeof, inputs)])
        # XLA cancels these transposes, and each shard's kernel sees those that undo them.
        pairs = zip([*flat[:count], *inputs], whole.orders, strict=True)
        stored = [x.transpose(order) for x, order in pairs]
        if is_explicit(self.ctx):
            values = _mapped(whole, self.split(), _mesh(self.ctx), stored)
        else:
            dtypes = [x.dtype for x in results]
            values = automatic.call(whole, dtypes, self._reader, self._name(whole), *stored)
        return [*map(_as_type, values, results)]

    def _whole(self, function: Pointwise | None, inputs: Sequence[Any]) -> Whole:
        params = self.params
        types = Operands.of(self.ctx.avals_in, params["epilogue"], params["blocks"])
        kept = ("precision", "dtype", "weak_type", "config", "options")
        return Whole(
            contraction_of(types.lhs.ndim, types.rhs[0].ndim, params),
            types._replace(extra=[*inputs]),
            [*self.orders.factors, *(range(x.ndim) for x in inputs)],
            function,
            self.in_place and function is not None,
            {name: params[name] for name in kept} | {"out_sharding": None},
        )

    def split(self) -> Split:
        """Under explicit axes."""
        whole, epilogue = self._whole(None, []), self.params["epilogue"]
        result: Any = self.ctx.avals_out[0]
        product = result if result.shape == whole.shape else epilogue.product
        avals = [*whole.types.factors[:2], product]
        placements = [*map(_placement, avals, whole.contraction.arrays)]
        return splits.choose(whole.contraction, whole.extents, _mesh(self.ctx).shape, placements)

    def _name(self, whole: Whole) -> str:
        """Everything that decides what the shards compute, beyond the arrays' types."""
        fused = self.use.epilogue if isinstance(self.use.epilogue, Fused) else None
        sources = [launch.source for launch in self.use.plan.launches]
        function = fused and fused.functor, self.params["epilogue"], whole.in_place
        return repr((whole.contraction, whole.types, whole.orders, whole.params, function, sources))

    def noted(self, use: Decision) -> Decision:
        """For `explain`: a shard's kernel, or under automatic axes the whole product's."""
        if not isinstance(use, UseKernel):
            return use
        devices = device_count(self.ctx)
        if not is_explicit(self.ctx):
            note = f"{devices} devices, by XLA; each shard's kernel is chosen when that compiles"
            return replace(use, sharding=note, is_provisional=True)
        summed = self.split().summed
        note = f"{devices} devices; the types and the kernel are one shard's"
        note += f", summed over {', '.join(map(str, summed))}" if summed else ""
        epilogue = use.epilogue
        if self.params["epilogue"] and isinstance(self.use.epilogue, Unfused):
            epilogue = self.use.epilogue
        elif self.params["epilogue"] and summed:
            epilogue = Unfused("it follows a sum over devices", is_best=True)
        return replace(use, sharding=note, epilogue=epilogue)


def _placement(aval: Any, labels: Labels) -> Placement:
    shape, partitions = aval.sharding.mesh.shape, dict(enumerate(aval.sharding.spec.partitions))
    return {
        label: tuple(name for name in jax.tree.leaves(partitions.get(axis)) if shape[name] > 1)
        for axis, label in enumerate(labels)
    }


def _mapped(whole: Whole, split: Split, mesh: Any, stored: Sequence[jax.Array]) -> list[jax.Array]:
    arrays, result = whole.axes(split)
    specs = [*map(splits.spec, arrays)]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            Shard(whole, split),
            in_specs=tuple(specs),
            out_specs=splits.spec(result),
            axis_names={*mesh.axis_names} - {*mesh.manual_axes},
            check_vma=False,
        )(*jax.reshard([*stored], specs))


def _as_type(value: jax.Array, aval: Any) -> jax.Array:
    """An epilogue's result may differ from the product in axes of size 1, and in its sharding."""
    value = value.reshape(aval.shape)
    if not aval.sharding.mesh.explicit_axes:
        return value
    return jax.reshard(value, aval.sharding.update(spec=jax.P(*aval.sharding.spec.partitions)))
