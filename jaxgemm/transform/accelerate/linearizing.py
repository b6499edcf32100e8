"""Under `grad(accelerate(f))`, lets the backward call compute some residuals for itself."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import ad

from jaxgemm.jax_internals import equations
from jaxgemm.jax_internals.reverse_mode import Jvp
from jaxgemm.jax_internals.tracers import rematerialized
from jaxgemm.jaxpr import tracing
from jaxgemm.primitive.spec import Aval

Function = Callable[..., Any]


class Passes(NamedTuple):
    forward: Function  # It takes the operands, and returns the results and then what it saves.
    is_needed: Sequence[bool]  # The backward call reads these operands.
    restore: Function  # It takes those and then what was saved, and returns the residuals.

    def needed(self, operands: Sequence[Any]) -> list[Any]:
        return [*itertools.compress(operands, self.is_needed)]


def is_possible(jaxpr: Any) -> bool:
    has_arrays = all(isinstance(x, Aval) for x in (*jaxpr.in_avals, *jaxpr.out_avals))
    return has_arrays and not equations.has_side_effects(jaxpr)


def is_partitioned(jaxpr: Any) -> bool | None:
    """Says whether XLA spreads a call over devices, or returns None if no mesh is in sight."""
    meshes = [jax.sharding.get_abstract_mesh(), *(x.sharding.mesh for x in jaxpr.in_avals)]
    if all(mesh.empty for mesh in meshes):
        return None
    return any(n > 1 and name not in x.manual_axes for x in meshes for name, n in x.shape.items())


class Linearized(NamedTuple):
    """A call as JAX splits it: a `known` part, and a linear function of that part's residuals."""

    known: core.ClosedJaxpr  # It takes the operands and the closure, and returns results first.
    closure: Sequence[Any]
    structure: Any  # This is the linear function's, as a pytree of its residuals.
    moving: Sequence[int]
    result_types: Sequence[Any]

    @classmethod
    def of(cls, jaxpr: Any, is_moving: Sequence[bool]) -> "Linearized":
        moving = [i for i, x in enumerate(is_moving) if x]
        structure: Any = None

        def linearized(*operands: Any) -> list[Any]:
            nonlocal structure

            def of_moving(*given: Any) -> list[Any]:
                changed = dict(zip(moving, given, strict=True))
                inputs = (changed.get(i, x) for i, x in enumerate(operands))
                return core.jaxpr_as_fun(jaxpr)(*inputs)

            results, linear = jax.linearize(of_moving, *(operands[i] for i in moving))
            residuals, structure = jax.tree.flatten(linear)
            return [*results, *residuals]

        known, closure = tracing.trace(linearized, jaxpr.in_avals)
        return cls(known, closure, structure, moving, jaxpr.out_avals)

    @property
    def results(self) -> int:
        return len(self.result_types)

    def with_residuals(self, residuals: Sequence[Any]) -> Function:
        return jax.tree.unflatten(self.structure, residuals)

    def rule(self, passes: Passes, stage: Function) -> Jvp:
        """Returns the call's derivative, in these passes. `stage` accelerates a function."""

        def linear(given: Sequence[Any], *tangents: Any) -> list[Any]:
            return self.with_residuals(passes.restore(*given))(*tangents)

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            operands = [*primals, *self.closure]
            made = stage(passes.forward)(*operands)
            given = [*passes.needed(operands), *made[self.results :]]
            moving = (ad.instantiate_zeros(tangents[i]) for i in self.moving)
            dots = stage(functools.partial(_in_one_piece, linear))(given, *moving)
            return made[: self.results], [
                ad.Zero(x.to_tangent_aval()) if dot.dtype == jax.dtypes.float0 else dot
                for x, dot in zip(self.result_types, dots, strict=True)
            ]

        return jvp


def _in_one_piece(function: Function, *args: Any) -> list[Any]:
    """Applies a function such that JAX moves none of its steps to the forward pass."""
    leaves, tree = jax.tree.flatten(args)
    flat, closure = tracing.trace(lambda *xs: function(*jax.tree.unflatten(tree, xs)), leaves)
    return rematerialized(flat, *leaves, *closure)
