"""A jaxpr as a graph of arrays, with its calls inlined and its dead code out of reach."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend import core

from jaxgemm.epilogue.unfusable import Unfusable
from jaxgemm.epilogue.walk import postorder

# Primitives that only call the jaxpr that they hold. Derivatives have been taken by now.
_CALLS = frozenset(
    {
        "closed_call",
        "composite",
        "custom_jvp_call",
        "custom_vjp_call",
        "custom_vmap_call",
        "eval_jaxpr",
        "jit",
        "remat2",
    }
)


@dataclass(eq=False)
class Array:
    """The result of a step, a constant, or else an argument of the jaxpr."""

    aval: Any
    step: "Step | None" = None
    constant: Any = None
    from_product: bool = False  # Whether it depends on an accumulator.

    @property
    def sources(self) -> Sequence["Array"]:
        return self.step.inputs if self.step else ()


@dataclass(eq=False)
class Step:
    equation: core.JaxprEqn
    inputs: list[Array]
    outputs: list[Array] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params


def inline(jaxpr: Any, arguments: Sequence[Array]) -> list[Array]:
    """The results of a jaxpr, closed or not."""
    consts = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    arrays = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, const in zip(jaxpr.constvars, consts, strict=True):
        arrays[variable] = Array(variable.aval, constant=const)

    def read(atom: Any) -> Array:
        is_literal = isinstance(atom, core.Literal)
        return Array(atom.aval, constant=atom.val) if is_literal else arrays[atom]

    for equation in jaxpr.eqns:
        outputs = _outputs(equation, [read(atom) for atom in equation.invars])
        arrays.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _outputs(equation: core.JaxprEqn, inputs: list[Array]) -> list[Array]:
    step = Step(equation, inputs)
    if step.name in _CALLS:
        (callee,) = (x for x in step.params.values() if hasattr(x, "eqns"))
        return inline(callee, inputs)
    if equation.effects:
        raise Unfusable(f"`{step.name}` has a side effect")
    from_product = any(x.from_product for x in inputs)
    step.outputs = [Array(x.aval, step, from_product=from_product) for x in equation.outvars]
    return step.outputs


def evaluate(wanted: Sequence[Array], arguments: Mapping[Array, Any]) -> list[Any]:
    """Computes arrays with plain JAX, running only the steps that they need."""
    values = dict(arguments)
    for array in postorder(wanted, lambda array: array.sources):
        if array in values:
            continue
        if step := array.step:
            outputs = _bind(step.equation, [values[x] for x in step.inputs])
            values.update(zip(step.outputs, outputs, strict=True))
        else:
            values[array] = array.constant
    return [values[array] for array in wanted]


def _bind(equation: core.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]
