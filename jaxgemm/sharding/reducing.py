"""An epilogue's reductions on several devices. Each reduces its tile, and they join the states."""

from collections.abc import Callable
from itertools import chain, islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm.dtypes import INT32
from jaxgemm.epilogue.reduction import AxisReduction, State
from jaxgemm.problem import Reducer, ceil_div
from jaxgemm.sharding import quantizing
from jaxgemm.sharding.grid import Axes, Grid, Tiling
from jaxgemm.sharding.whole import Whole


class Reducing(NamedTuple):
    whole: Whole
    grid: Grid
    tiling: Tiling  # The product lies so when the epilogue is applied.

    def function(self) -> Callable[..., list[jax.Array]]:
        """Returns one device's epilogue. It gives `Whole.results`, with states of its own tile."""
        whole, function = self.whole, self.whole.function
        assert function
        if not (whole.reductions or whole.quantizations):
            return function
        starts = [*map(self._start, self.whole.shape, self.tiling)]

        def of_a_tile(*arrays: jax.Array) -> list[jax.Array]:
            results = iter(function(*arrays))
            stored = [*islice(results, function.stored)]
            copies = [quantizing.copies(whole, how, next(results)) for how in whole.quantizations]
            pairs = zip(whole.reductions, results, strict=True)
            states = (how.of(self._without_padding(how, x, starts), starts) for how, x in pairs)
            return [*stored, *chain(*states), *chain(*copies)]

        return of_a_tile

    def joined(self, results: list[jax.Array]) -> list[jax.Array]:
        """Returns the results with the states of the whole product."""
        stored, states, copies = self.whole.grouped(results)
        return [*stored, *chain(*map(self._across_devices, self.whole.reductions, states)), *copies]

    def _start(self, extent: int, names: Axes) -> jax.Array | int:
        return lax.axis_index(names) * ceil_div(extent, self.grid.count(names)) if names else 0

    def _without_padding(
        self, how: AxisReduction, values: jax.Array, starts: list[jax.Array | int]
    ) -> jax.Array:
        for axis in how.axes:
            if (extent := self.whole.shape[axis]) % self.grid.count(self.tiling[axis]):
                is_inside = lax.broadcasted_iota(INT32, values.shape, axis) < extent - starts[axis]
                values = jnp.where(is_inside, values, how.neutral)
        return values

    def _across_devices(self, how: AxisReduction, state: State) -> State:
        """A collective's maximum may drop NaN, so only sums are left to one."""
        names = tuple(chain(*(self.tiling[axis] for axis in how.axes)))
        if not names:
            return state
        if how.reducer == Reducer.SUM:
            return lax.psum(state, names)
        words = jnp.stack([lax.bitcast_convert_type(x, INT32) for x in state])
        gathered = lax.all_gather(words, names, axis=1)
        states = [*map(lax.bitcast_convert_type, gathered, how.dtypes)]
        return [x[0] for x in how.joined(states, (0,))]
