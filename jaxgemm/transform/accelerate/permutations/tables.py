"""Computes JAX's integer steps with NumPy, to the bit, or else not at all."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jaxgemm.jax_internals import equations
from jaxgemm.transform.accelerate.cross_entropy.constants import spread_shape

Table = np.ndarray

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"rem": np.fmod, "sign": np.sign, "max": np.maximum, "min": np.minimum},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "not": np.invert},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert_element_type": np.asarray,
    "div": lambda x, y: (x - np.fmod(x, y)) // y,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "shift_right_arithmetic": lambda x, y: x.view(f"i{x.itemsize}") >> y,
}
# XLA and NumPy may differ unless the second operand is in this range.
_DOMAINS = {"div": (1, math.inf), "rem": (1, math.inf), "shift_right_arithmetic": (0, 8)}


def computed(equation: JaxprEqn, *operands: Table) -> Table | None:
    """Returns the result of a step that is in `ELEMENTWISE` or `OTHERS`. It is not broadcast."""
    name, out = equation.primitive.name, result_of(equation)
    if name in _DOMAINS and not is_within(operands[1], *_DOMAINS[name]):
        return None
    if name == "select_n" and not is_within(operands[0], 0, len(operands) - 1):
        return None
    with np.errstate(all="ignore"):
        found = (
            OTHERS[name](equation, *operands) if name in OTHERS else ELEMENTWISE[name](*operands)
        )
    return None if found is None else np.asarray(found).astype(out.dtype, copy=False)


def result_of(equation: JaxprEqn) -> Any:
    return equation.outvars[0].aval


def is_within(table: Table, low: int, high: float) -> bool:
    return low <= int(table.min()) and int(table.max()) < high


def indexes_rows(equation: JaxprEqn) -> bool:
    """Says whether each index of a gather or a scatter names one whole row, of the first axis."""
    if equations.applies_a_function(equation):
        return False
    windows, dropped, indexed, *batches = equation.params["dimension_numbers"]
    avals: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    operand, indices, rows, *_ = avals
    is_first = tuple(dropped) == tuple(indexed) == (0,) and not any(map(len, batches))
    is_whole = rows.shape == (*indices.shape[:-1], *operand.shape[1:])
    return is_first and is_whole and tuple(windows) == tuple(range(indices.ndim - 1, rows.ndim))


def _broadcast(equation: JaxprEqn, x: Table) -> Table | None:
    axes = [*equation.params["broadcast_dimensions"]]
    shape = spread_shape(x.shape, axes, result_of(equation).ndim)
    return x.reshape(shape) if axes == sorted(axes) else None


def _iota(equation: JaxprEqn) -> Table | None:
    out, axis = result_of(equation), equation.params["dimension"]
    values = np.arange(out.shape[axis]).reshape(spread_shape([-1], [axis], out.ndim))
    return values if values.size - 1 <= np.iinfo(out.dtype).max else None


def _slice(equation: JaxprEqn, x: Table) -> Table:
    starts, limits = equation.params["start_indices"], equation.params["limit_indices"]
    return x[tuple(map(slice, starts, limits, equation.params["strides"] or [1] * x.ndim))]


def _cumsum(equation: JaxprEqn, x: Table) -> Table | None:
    return None if equation.params["reverse"] else x.cumsum(equation.params["axis"], x.dtype)


def _gather(equation: JaxprEqn, x: Table, indices: Table) -> Table | None:
    is_plain = indexes_rows(equation) and is_within(indices, 0, len(x))
    return x[indices[..., 0]] if is_plain else None


def _scatter(equation: JaxprEqn, x: Table, indices: Table, updates: Table) -> Table | None:
    if not (indexes_rows(equation) and is_within(indices, 0, len(x))):
        return None
    out, is_a_sum = x.copy(), equation.primitive.name == "scatter-add"
    out[indices[..., 0]] = x[indices[..., 0]] + updates if is_a_sum else updates
    return out if np.unique(indices).size == indices.size else None


# `jnp.repeat` has all of the last five if it is given a total length.
OTHERS: dict[str, Callable[..., Table | None]] = {
    "broadcast_in_dim": _broadcast,
    "iota": _iota,
    "rev": lambda equation, x: np.flip(x, equation.params["dimensions"]),
    "tile": lambda equation, x: np.tile(x, equation.params["reps"]),
    "transpose": lambda equation, x: x.transpose(equation.params["permutation"]),
    "gather": _gather,
    "concatenate": lambda equation, *xs: np.concatenate(xs, equation.params["dimension"]),
    "cumsum": _cumsum,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "slice": _slice,
}
