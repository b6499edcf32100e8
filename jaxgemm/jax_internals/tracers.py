"""Steers JAX's tracing, and asks which transformation is running and which one a tracer is of."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.extend.core import ClosedJaxpr, primitives

# With this `inline`, a jit leaves no call in its caller's jaxpr, so lowering sees across it.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
# Tracing raises this if the explicit shardings of a step's operands do not settle its result's.
ShardingTypeError: type[Exception] = sys.modules[core.Var.__module__].ShardingTypeError


def rematerialized(jaxpr: ClosedJaxpr, *inputs: Any) -> list[Any]:
    """Applies the jaxpr such that reverse mode keeps only its inputs for the way back.

    `jax.checkpoint` would not do: under `jax_remat3`, nothing can transpose what that binds.
    """
    params = {"prevent_cse": False, "differentiated": False, "policy": None}
    return primitives.remat_p.bind(*inputs, jaxpr=jaxpr.jaxpr, **params)


def of_current_trace() -> Callable[[object], bool]:
    """Returns a test for the tracers of the innermost transformation that is running now."""
    trace = core.find_top_trace(())

    def test(x: Any) -> bool:
        return issubclass(type(x), jax.core.Tracer) and x._trace is trace

    return test


def is_transforming() -> bool:
    """Says whether any transformation is running."""
    return type(core.find_top_trace(())).__name__ != "EvalTrace"


def tracing_for() -> str | None:
    """Returns the name of the innermost transformation that is making a jaxpr."""
    trace: Any = core.find_top_trace(())
    while trace is not None and not hasattr(trace, "frame"):
        trace = getattr(trace, "parent_trace", None)
    return None if trace is None else trace.frame.debug_info.traced_for


def is_batched(x: object) -> bool:
    """Says whether a value inside `vmap` varies along the mapped axis."""
    return getattr(x, "batch_dim", None) is not None
