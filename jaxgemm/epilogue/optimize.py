"""Chooses the operations that compute an expression: which identities, how accurate, which FMAs."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxgemm.epilogue.algebra import is_normal, scale, shorten_cubic, simplify
from jaxgemm.epilogue.expression import (
    FLOAT,
    Call,
    Literal,
    Node,
    arguments_of,
    call,
    in_order,
    register_dtype,
    rewrite,
)
from jaxgemm.epilogue.operations import COMPARISONS, FAST, OPERATIONS

# The least error in the argument of one of these can make its result jump.
_JUMPING = frozenset({"ceil", "convert", "floor", "round_away", "round_to_even", "sign", "to_bits"})

# The hardware's exponential has base 2. The change of base can often join another factor.
_IN_BASE_TWO = {
    "exp": "fast exp2",
    "logistic": "fast logistic2",
    "logistic_complement": "fast logistic2_complement",
}


def optimize(results: Sequence[Node], dtypes: Sequence[np.dtype]) -> list[Node]:
    """The results are for a kernel that rounds them to these dtypes as it stores them."""
    results = [_unrounded(*pair) for pair in zip(results, dtypes, strict=True)]
    results = rewrite(results, lambda node, _: simplify(node))
    precise = _precise_nodes(results, dtypes)
    results = rewrite(results, lambda node, old: node if old in precise else _relax(node))
    return rewrite(_with_fmas(results), lambda node, _: shorten_cubic(node))


def _unrounded(result: Node, dtype: np.dtype) -> Node:
    """Without a last rounding that the store does anyway."""
    match result:
        case Call("narrow", (x,), format=dtype.name):
            return x
    return result


def _precise_nodes(results: Sequence[Node], dtypes: Sequence[np.dtype]) -> set[Node]:
    """Those that reach an operation that can jump, or a result that is not a narrow float."""
    wide = [x for x, dtype in zip(results, dtypes, strict=True) if register_dtype(dtype) == dtype]
    jumps = [x for x in in_order(results) if _can_jump(x)]
    return set(in_order(wide + jumps))


def _can_jump(node: Node) -> bool:
    if not isinstance(node, Call) or node.arguments[0].dtype != FLOAT:
        return False
    if node.operation in COMPARISONS:
        x, y = node.arguments
        # No small error makes a NaN or an infinity, which is all that some comparisons look for.
        return x != y and not (isinstance(y, Literal) and math.isinf(y.value))
    return node.operation in _JUMPING


def _relax(node: Call) -> Node:
    """The cheapest form that is accurate enough for 16 bits."""
    if node.dtype != FLOAT:
        return node
    match node:
        case Call("div", (x, Literal(divisor))) if is_normal(divisor):
            return scale(1 / divisor, x)
        case Call(operation, (x,)) if operation in _IN_BASE_TWO:
            return call(_IN_BASE_TWO[operation], scale(math.log2(math.e), x))
        case Call(operation, arguments) if FAST + operation in OPERATIONS:
            return call(FAST + operation, *arguments)
    return simplify(node)


def _with_fmas(results: Sequence[Node]) -> list[Node]:
    """Makes an FMA of each sum with a product that has no other use.

    The compiler may make none of its own, as its choice could differ from one kernel to another.
    """
    uses = Counter([*results, *(x for node in in_order(results) for x in arguments_of(node))])

    def rule(node: Call, old: Call) -> Node:
        if node.dtype != FLOAT or node.operation not in ("add", "sub"):
            return node
        x, y = node.arguments
        subtracts = node.operation == "sub"
        if (factors := _factors(y)) and uses[old.arguments[1]] == 1:
            return call("fma", scale(-1, factors[0]) if subtracts else factors[0], factors[1], x)
        if (factors := _factors(x)) and uses[old.arguments[0]] == 1:
            return call("fma", *factors, call("neg", y) if subtracts else y)
        return node

    return rewrite(results, rule)


def _factors(node: Node) -> tuple[Node, ...]:
    return node.arguments if isinstance(node, Call) and node.operation == "mul" else ()
