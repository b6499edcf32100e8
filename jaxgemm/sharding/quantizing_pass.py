"""Quantizes an array that is spread over devices. Each keeps its shard, and only maxima travel."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgemm.dtypes import F32
from jaxgemm.epilogue.forms import Form
from jaxgemm.primitive import quantizing, rounding
from jaxgemm.problem import ceil_div
from jaxgemm.settings import Options
from jaxgemm.sharding.automatic import NO_MESH
from jaxgemm.sharding.grid import Axes, Grid, Tiling, spec
from jaxgemm.sharding.meshes import Reader


@dataclass(frozen=True)
class Spread:
    """One call of the primitive, for the whole array."""

    shape: tuple[int, ...]
    order: Sequence[int]  # The array's axes are stored in this order.
    rounded_to: np.dtype  # Each shard is cast to this first.
    dtype: np.dtype
    forms: Sequence[Form]
    options: Options
    devices: int

    @staticmethod
    def takes(forms: Sequence[Form]) -> bool:
        """Says whether every block lies along one axis."""
        return all(sum(size != 1 for size in form.block) == 1 for form in forms)

    def explicitly(self, x: jax.Array) -> list[jax.Array]:
        mesh = jax.typeof(x).sharding.mesh
        grid = Grid.of(mesh)
        tiling = grid.tiling(jax.typeof(x))
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                partial(self._shard, grid, tiling),
                in_specs=spec(self._stored(tiling)),
                out_specs=[*map(spec, self._result_tilings(grid, tiling))],
                axis_names={*mesh.axis_names} - {*mesh.manual_axes},
                check_vma=False,
            )(x.transpose(self.order))

    def automatically(
        self, x: jax.Array, reader: Reader, metadata: Mapping[str, Any]
    ) -> list[jax.Array]:
        @custom_partitioning
        def partitioned(stored: jax.Array) -> list[jax.Array]:
            # Only the types are used.
            return quantizing.reference(self._restored(stored), dtype=self.dtype, forms=self.forms)

        partitioned.def_partition(
            partial(self._partition, reader, metadata),
            decode_shardings=False,
            sharding_rule=self._rule(),
        )
        # The program holds only the callback's address, which tells JAX's persistent cache nothing.
        with set_xla_metadata(jaxgemm=hashlib.sha256(repr(self).encode()).hexdigest()):
            return partitioned(x.transpose(self.order))

    def _partition(
        self, reader: Reader, metadata: Mapping[str, Any], _: Any, arrays: Sequence[Any], __: Any
    ) -> tuple[Any, ...]:
        mesh, all_devices, (stored,) = reader.read(arrays)
        grid, tiling = Grid.of(mesh), tuple(stored[i] for i in np.argsort(self.order))

        def compute(x: jax.Array) -> list[jax.Array]:
            with jax.sharding.use_abstract_mesh(NO_MESH), set_xla_metadata(**metadata):
                return self._shard(grid, tiling, x)

        results = [jax.NamedSharding(mesh, spec(x)) for x in self._result_tilings(grid, tiling)]
        return all_devices, compute, results, (jax.NamedSharding(mesh, spec(stored)),)

    def _rule(self) -> SdyShardingRule:
        """Values lie as the array does. So do scales, if any division keeps their blocks whole."""
        whole: list[Any] = [f"a{axis}" for axis in range(len(self.shape))]
        sizes: dict[str, Any] = {}
        for axis, size in map(_extent, self.forms):
            if size and self.shape[axis] % (size * self.devices) == 0:
                whole[axis], sizes[f"b{axis}"] = CompoundFactor(f"a{axis}", f"b{axis}"), size
        results: list[ArrayMapping] = []
        for number, form in enumerate(self.forms):
            (axis, size), scales = _extent(form), [*whole]
            scales[axis] = f"a{axis}" if size and f"b{axis}" in sizes else f"u{number}"
            results += (ArrayMapping(*_oriented(form, x)) for x in (whole, scales))
        return SdyShardingRule((ArrayMapping(*self._stored(whole)),), tuple(results), **sizes)

    def _result_tilings(self, grid: Grid, tiling: Tiling) -> list[Tiling]:
        results: list[Tiling] = []
        for form in self.forms:
            scales = [*tiling]
            if self._crosses(form, grid, tiling):
                scales[_extent(form)[0]] = ()
            results += _oriented(form, tiling), _oriented(form, scales)
        return results

    def _crosses(self, form: Form, grid: Grid, tiling: Tiling) -> bool:
        """Says whether a block reaches over several shards. Each then has all its axis's scales."""
        axis, size = _extent(form)
        return quantizing.crosses_shards(size, self.shape[axis], grid.count(tiling[axis]))

    def _shard(self, grid: Grid, tiling: Tiling, stored: jax.Array) -> list[jax.Array]:
        x = self._restored(stored).astype(self.rounded_to)
        maxima, results = {}, {}
        for form in self.forms:
            if self._crosses(form, grid, tiling):
                axis, size = _extent(form)
                blocks = _CrossingBlocks(axis, size, self.shape[axis], tiling[axis])
                if size is None:
                    maxima[form] = blocks.maxima(x)
                else:
                    pair = blocks.quantized(x, self.dtype)
                    results[form] = [y.mT if form.transposed else y for y in pair]
        if rest := [form for form in self.forms if form not in results]:
            flat = quantizing.bind(x, self.dtype, rest, self.options, maxima)
            results |= {form: flat[2 * i : 2 * i + 2] for i, form in enumerate(rest)}
        return [y for form in self.forms for y in results[form]]

    def _stored(self, axes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(axes[i] for i in self.order)

    def _restored(self, stored: jax.Array) -> jax.Array:
        return stored.transpose(np.argsort(self.order))


def _extent(form: Form) -> tuple[int, int | None]:
    """Returns the axis that a form's blocks lie along, and their size."""
    return next((axis, size) for axis, size in enumerate(form.block) if size != 1)


def _oriented(form: Form, axes: Sequence[Any]) -> tuple[Any, ...]:
    return (*axes[:-2], axes[-1], axes[-2]) if form.transposed else tuple(axes)


@dataclass(frozen=True)
class _CrossingBlocks:
    """Blocks along an axis of this `length`, which `devices` divide elsewhere than between them."""

    axis: int
    size: int | None
    length: int
    devices: Axes

    def maxima(self, x: jax.Array) -> jax.Array:
        """Returns the largest magnitude of every block of the whole axis."""
        axis, positions = self.axis, self._positions(x)
        # Without a barrier, XLA would take the maxima of values that it has not yet rounded.
        magnitudes = rounding.magnitude_bits(lax.optimization_barrier(x))
        is_padding = jnp.expand_dims(positions >= self.length, range(1, x.ndim - axis))
        magnitudes = jnp.where(is_padding, 0, magnitudes)
        if (size := self.size) is None:
            own = rounding.largest_of_each(magnitudes, axis, None)
        else:
            shifted = self._placed(magnitudes, positions[0] % size, size)
            count, own = ceil_div(self.length, size), rounding.largest_of_each(shifted, axis, size)
            own = self._placed(own, positions[0] // size, count)
            own = lax.slice_in_dim(own, 0, count, axis=axis)
        return lax.pmax(own, self.devices).view(F32)

    def quantized(self, x: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        x, size = lax.optimization_barrier(x), self.size or self.length
        scales = rounding.scales_for(self.maxima(x), dtype)
        reciprocals = jnp.take(1 / scales, self._positions(x) // size, self.axis, mode="clip")
        return rounding.narrowed(x.astype(F32) * reciprocals, dtype), scales

    def _positions(self, x: jax.Array) -> jax.Array:
        own = x.shape[self.axis]
        return lax.axis_index(self.devices) * own + lax.iota(np.int32, own)

    def _placed(self, x: jax.Array, start: jax.Array, room: int) -> jax.Array:
        """Returns x from `start` on, among so many zeros."""
        shape = [size + room * (axis == self.axis) for axis, size in enumerate(x.shape)]
        return lax.dynamic_update_slice_in_dim(jnp.zeros(shape, x.dtype), x, start, self.axis)
