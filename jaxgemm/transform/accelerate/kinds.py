"""Says what kind of thing a step of a program is, to jaxgemm and to XLA."""

from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jaxgemm.epilogue.forms import QUANTIZE
from jaxgemm.epilogue.operations import COMPARISONS, OPERATIONS
from jaxgemm.epilogue.primitives import COMPOSITES
from jaxgemm.epilogue.views import IDENTITIES
from jaxgemm.jax_internals.equations import callees, is_high
from jaxgemm.jaxpr.dataflow import Array, Step

SLICES = frozenset({"dynamic_slice", "slice", "split"})
_DOTS = frozenset({"dot_general", "ragged_dot_general"})
# A key is the start of a primitive's name.
_OTHER_PRODUCTS = {
    "scaled_dot": "a `scaled_dot`, whose scales XLA applies",
    "scaled_matmul": "a `scaled_matmul`, whose scales XLA applies",
    "dot_product_attention": "part of cuDNN's attention",
}
_MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
# These are elementwise too, but no epilogue has them.
_UNTRANSLATED = frozenset(
    {"complex", "conj", "digamma", "erf_inv", "imag", "lgamma", "nextafter", "real"}
)
# XLA fuses these, like elementwise steps, with the steps before and after them.
_INDEXING = SLICES | {"concatenate", "gather", "iota", "pad", "rev", "stack"}
# XLA fuses the primitives whose names start so with the steps before them only.
_UPDATES = ("dynamic_update_slice", "scatter")
_CONSUMER_PREFIXES = ("argm", "reduce_", *_UPDATES)
_REDUCTIONS = frozenset({"argmax", "argmin", "reduce_max", "reduce_min", "reduce_sum"})
# These call cuSOLVER, which XLA cannot record in a CUDA graph.
SOLVERS = frozenset({"cholesky", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"})
_EXACT = frozenset(
    {"abs", "add", "add_any", "convert_element_type", "max", "min", "mul", "neg", "select_n", "sub"}
)
_CASTS = frozenset({"convert_element_type", "pvary"})


def is_dot(step: Step) -> bool:
    return step.name in _DOTS


def is_outer_product(step: Step | None) -> bool:
    """Says whether a step is a dot that sums nothing, which XLA makes a multiplication."""
    if step is None or step.name != "dot_general":
        return False
    (summed, _), _ = step.params["dimension_numbers"]
    lhs: Any = step.equation.invars[0].aval  # The step's own inputs may have been folded.
    return all(lhs.shape[axis] == 1 for axis in summed)


def is_elementwise(step: Step) -> bool:
    return step.name in OPERATIONS or step.name in COMPOSITES


def is_exact(step: Step) -> bool:
    """Says whether a kernel and XLA surely get the same bits for an elementwise step."""
    return step.name in _EXACT or step.name in COMPARISONS


def is_reduction(step: Step) -> bool:
    """Says whether a step is one of the reductions that epilogues have."""
    return step.name in _REDUCTIONS


def quantizes(step: Step) -> bool:
    return step.name == QUANTIZE


def only_moves(step: Step) -> bool:
    """Says whether a step only copies, repeats or reorders its operand's elements."""
    return step.name in _MOVES or _is_identity(step)


def _is_identity(step: Step) -> bool:
    if step.name == "sharding_constraint":  # Models that can be sharded have one after each layer.
        sharding = step.params["sharding"]
        is_plain = step.params["layout"] is None and sharding.memory_kind in (None, "device")
        return is_plain and sharding.num_devices == 1
    return step.name in IDENTITIES


def before_moves(array: Array) -> Array:
    while array.step and only_moves(array.step):
        array = array.step.inputs[0]
    return array


def is_alias(step: Step) -> bool:
    """Says whether a step's result is its operand, with the elements in the same order."""
    if step.name == "broadcast_in_dim":
        return keeps_order(step) and step.inputs[0].size == step.outputs[0].size
    if step.name == "reshape":
        return step.params["dimensions"] is None
    if step.name == "transpose":
        return (order := _long_axes(step)) == sorted(order)
    return step.name == "squeeze" or _is_identity(step)


def keeps_values(step: Step) -> bool:
    """Says whether a step's result has its operand's values, in the same order."""
    if step.name == "reduce_precision":  # `checkpoint` adds one to what it saves.
        info = jnp.finfo(step.inputs[0].aval.dtype)
        bits = step.params["exponent_bits"], step.params["mantissa_bits"]
        return bits == (info.nexp, info.nmant)
    return is_alias(step)


def moves_the_last_axis(step: Step) -> bool:
    """Says whether a step is a transpose that cannot keep its operand's rows whole."""
    if step.name != "transpose":
        return False
    long = _long_axes(step)
    return long[-1:] != sorted(long)[-1:]


def _long_axes(transpose: Step) -> list[int]:
    """Returns a transpose's permutation without the axes of size 1."""
    shape = transpose.inputs[0].aval.shape
    return [axis for axis in transpose.params["permutation"] if shape[axis] != 1]


def keeps_order(broadcast: Step) -> bool:
    axes = list(broadcast.params["broadcast_dimensions"])
    return axes == sorted(axes)


def is_update(step: Step) -> bool:
    """Says whether a step's result is its first operand with some elements changed."""
    return step.name.startswith(_UPDATES)


def is_lazy(step: Step | None) -> bool:
    """Says whether XLA can compute a step's result inside a user, and never write it to memory."""
    if step is None:
        return False
    is_other = step.name in _INDEXING or step.name in _UNTRANSLATED or step.name == "random_bits"
    return is_elementwise(step) or only_moves(step) or is_other


def reads_lazily(step: Step) -> bool:
    """Says whether XLA can compute a step's operands inside it."""
    return is_lazy(step) or step.name.startswith(_CONSUMER_PREFIXES)


def seeks_ties(step: Step) -> bool:
    """Says whether a step compares two computed floats, as the derivative of `max` does.

    That works only if both were rounded alike, so such a step reads arrays that are in memory.
    """
    if step.name not in COMPARISONS:
        return False
    x, y = step.inputs
    is_float = jnp.issubdtype(x.aval.dtype, jnp.floating)
    return is_float and x is not y and not (is_constant(x) or is_constant(y))


def is_constant(array: Array) -> bool:
    while (step := array.step) and (only_moves(step) or step.name in _CASTS):
        array = step.inputs[0]
    return array.constant is not None


def other_product(equation: core.JaxprEqn) -> str | None:
    """Describes an equation that multiplies its first two operands as matrices, and is no dot."""
    name = equation.primitive.name
    return next((what for start, what in _OTHER_PRODUCTS.items() if name.startswith(start)), None)


def exports_dots(equation: core.JaxprEqn) -> bool:
    """Says whether an equation calls a `jax.export`ed function whose StableHLO has a dot."""
    is_exported = equation.primitive.name == "call_exported"
    return is_exported and b"dot_general_v" in equation.params["exported"].mlir_module_serialized


def multiplies(equation: core.JaxprEqn) -> bool:
    is_a_product = equation.primitive.name in _DOTS or other_product(equation) is not None
    return is_a_product or exports_dots(equation)


def holds_dot(jaxpr: Any) -> bool:
    """Says whether rewriting may find a product in a jaxpr, to take or to report."""
    return any(multiplies(x) or is_high(x) or any(map(holds_dot, callees(x))) for x in jaxpr.eqns)
