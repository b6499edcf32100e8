"""`jaxgemm.accelerate`, which moves the dots of a whole function onto kernels.

`call` keeps a traced function as it is until JAX has transformed it and lowers it. `rewrite` then
flattens it into a `graph`, rewrites any `cross_entropy` and the patterns of `algebra` there, finds
its `dots` and asks `routing` which of them a kernel could take. `complex_dots` are settled there.
`planning` makes a `kernel` of each: it finds the `region` of steps that an epilogue could compute,
with the `reductions` whose `passes` it could spare XLA. `fusing` picks the arrays to write, and
`estimate` says whether XLA would be faster. `rewrite` runs the result, with one function for the
repeated calls of each of its `blocks`, `holding` XLA to the roundings of the steps that it keeps,
and leaves `notes` for `explain`.
`permutations` proves, before any transformation, which scatters of sorted rows can be gathers.
`experts` then moves a router's weights into epilogues, and saves less for their backward pass.
`narrowing` gives the large dots operands of 8 bits, if the user asks for that.
`updates` passes on what the function did to Python objects while it was traced.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, ParamSpec, TypeVar

import jax

from jaxgemm.settings import NARROW_DTYPES
from jaxgemm.transform.accelerate import updates

P = ParamSpec("P")
R = TypeVar("R")


def accelerate(
    fn: Callable[P, R], *, quantize: Literal["fp8", "int8"] | None = None
) -> Callable[P, R]:
    """Returns `fn` with its `dot_general`s and `ragged_dot`s on jaxgemm's kernels.

    Transposes are folded into the products, and the elementwise work that follows one is fused
    into its kernel where that saves memory traffic. What XLA does better is left to XLA, and so is
    everything on a device that has no kernels. Results have the same types, and the same values up
    to rounding. `explain` prints what became of each dot, and why.

    It composes with every JAX transformation. The best place is between the two in
    `jax.jit(jax.grad(loss))`, from where it sees the forward and the backward pass together.

    Args:
      fn: A function that `jax.jit` could trace. Its arguments and results are pytrees, whose leaves
        other than JAX arrays are passed on as they are. It may update its arguments, as a Flax NNX
        step does, and what it closes over, except for NNX objects. The caller's objects change as
        without `accelerate`.
      quantize: "fp8" or "int8" runs the large products on 8 bits, forward and backward, with scales
        computed from the data. That costs each a few percent of error. Small products, those around
        a softmax or a router, and those that ask for a precision are left as they are. "fp8" needs
        Ada, Hopper or a later GPU.
    """
    if not callable(fn):
        raise TypeError(f"accelerate takes a function, not this {type(fn).__name__}")
    if not (quantize is None or (isinstance(quantize, str) and quantize in NARROW_DTYPES)):
        raise ValueError(
            'quantize must be "fp8" (for Ada, Hopper and the RTX 50 series), "int8" (for Ampere '
            f"too) or None, not {quantize!r}"
        )

    if not jax.tree_util.all_leaves([fn]):
        # NNX takes an attribute for static, and refuses arrays in it, unless it knows its type.
        if register := getattr(sys.modules.get("flax.nnx"), "register_data_type", None):
            register(Accelerated)
        return Accelerated(fn, quantize)

    # A function's attributes are marks, such as `linen.compact`'s. An object's are its state.
    @functools.wraps(fn, updated=["__dict__"] if inspect.isfunction(fn) else [])
    def accelerated(*args: P.args, **kwargs: P.kwargs) -> R:
        return updates.call(fn, quantize, args, kwargs)

    return accelerated


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Accelerated:
    """An accelerated module. It is a pytree, so that JAX can reach the module's arrays."""

    module: Callable[..., Any]
    quantize: str | None = field(default=None, metadata={"static": True})
    __wrapped__ = property(lambda self: self.module)  # `nnx.Sequential` reads its signature.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return updates.call(self.module, self.quantize, args, kwargs)
