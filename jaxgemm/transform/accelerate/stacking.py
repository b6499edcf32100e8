"""Two arrays as one, which costs nothing if one kernel writes them both."""

from dataclasses import replace
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from jaxgemm.lowering.hlo import pairs
from jaxgemm.transform.accelerate import storage
from jaxgemm.transform.accelerate.kernel import Kernel
from jaxgemm.transform.accelerate.program import Program


def stack(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns `jnp.stack([first, second])`. Planning takes it to need both arrays in memory."""
    return _stack_p.bind(first, second)


def side_by_side(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns `jnp.hstack([first, second])` of matrices. That is how a ragged product joins two."""
    return _side_by_side_p.bind(first, second)


def arranged(kernel: Kernel, program: Program) -> Kernel:
    """Returns the kernel, asked to write side by side any two of its results that are stacked."""
    steps = (x for array in kernel.written for x in program.users(array))
    for step in (x for x in steps if x.equation.primitive in (_stack_p, _side_by_side_p)):
        pair = dict.fromkeys(map(storage.before_aliases, step.inputs))
        if len(pair) == 2 and all(x in kernel.written for x in pair):
            return replace(kernel, written=[*pair | dict.fromkeys(kernel.written)], stacked=True)
    return kernel


def _type(first: Any, _: Any) -> Any:
    spec = jax.P(None, *first.sharding.spec)
    return first.update(shape=(2, *first.shape), sharding=first.sharding.update(spec=spec))


_stack_p = core.Primitive("jaxgemm_stack")
_stack_p.def_abstract_eval(_type)
mlir.register_lowering(_stack_p, lambda _, *xs: [pairs.stacked(*xs)], cacheable=False)

_side_by_side_p = core.Primitive("jaxgemm_side_by_side")
_side_by_side_p.def_abstract_eval(lambda x, _: x.update(shape=(x.shape[0], 2 * x.shape[1])))
mlir.register_lowering(_side_by_side_p, lambda _, *xs: [pairs.side_by_side(*xs)], cacheable=False)
