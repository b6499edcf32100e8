"""`jaxgemm.accelerate`.

`call` keeps a traced function as it is until JAX has transformed it and lowers it. `rewrite` then
flattens it into a `graph`, finds its `dots` and asks `routing` which of them to take. `planning`
makes a `kernel` of each: it finds the `region` of steps that an epilogue could compute, and
`fusing` picks the arrays to write. `rewrite` runs the result, and leaves `notes` for `explain`.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxgemm import settings
from jaxgemm.transform.accelerate import call

P = ParamSpec("P")
R = TypeVar("R")


def accelerate(fn: Callable[P, R]) -> Callable[P, R]:
    """The same function, with its `dot_general`s and `ragged_dot`s on jaxgemm's kernels.

    Transposes are folded into the products, and the elementwise work that follows one is fused
    into its kernel where that saves memory traffic. What XLA does better is left to XLA, and so is
    everything on a device that has no kernels. Results have the same types, and the same values up
    to rounding. `explain` prints what became of each dot, and why.

    It composes with every JAX transformation. The best place is between the two in
    `jax.jit(jax.grad(loss))`, from where it sees the forward and the backward pass together.

    Args:
      fn: A function that `jax.jit` could trace. Its arguments and results are pytrees, whose leaves
        other than JAX arrays are passed on as they are.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, not this {type(fn).__name__}")

    if not jax.tree_util.all_leaves([fn]):  # A module stays a pytree, whose arrays JAX can reach.
        return jax.tree_util.Partial(_call, fn)

    @functools.wraps(fn, updated=())
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        return _call(fn, *args, **kwargs)

    return accelerated


def _call(fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    return call.staged(_without_updates, settings.current())(fn, args, kwargs)


def _without_updates(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `fn`. It is given copies, so an update of an attribute would be lost, and raises."""
    before = dict(jax.tree.leaves_with_path((fn, args, kwargs)))
    results = fn(*args, **kwargs)
    for path, leaf in jax.tree.leaves_with_path((fn, args, kwargs)):
        is_updated = isinstance(leaf, jax.Array) and before.get(path) is not leaf
        if is_updated and any(isinstance(key, jax.tree_util.GetAttrKey) for key in path):
            name = ("fn", "args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
            raise ValueError(
                f"accelerate needs a pure function, but this one updates {name}. Return the new "
                "state instead, as with `nnx.split` and `nnx.merge(..., copy=True)`, or accelerate "
                "only the part that updates nothing."
            )
    return results
