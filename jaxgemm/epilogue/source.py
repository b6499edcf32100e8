"""Writes expressions as a CUDA functor, one line an operation."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxgemm.dtypes import ELEMENT_TYPES
from jaxgemm.epilogue.expression import BOOL, FLOAT, Call, Element, Literal, Node, in_order
from jaxgemm.epilogue.operations import OPERATIONS
from jaxgemm.epilogue.unfusable import Unfusable
from jaxgemm.problem import Functor

_TEMPLATE = """\
#include "jaxgemm/math/functions.cuh"
#include "jaxgemm/tuple.cuh"

struct Function {{
  static JAXGEMM_DEVICE Tuple<{types}> apply({parameters}) {{
{body}    return {{{results}}};
  }}
}};
"""


def write(results: Sequence[Node], parameters: Mapping[Element, str]) -> Functor:
    calls = [node for node in in_order(results) if isinstance(node, Call)]
    names: dict[Node, str] = {node: f"v{index}" for index, node in enumerate(calls)}
    names.update(parameters.items())

    def spell(node: Node) -> str:
        return _literal(node) if isinstance(node, Literal) else names[node]

    def line(node: Call) -> str:
        named_type = cuda_type(node.format or node.dtype.name)
        code = OPERATIONS[node.operation].code.format(*map(spell, node.arguments), T=named_type)
        return f"    const {cuda_type(node.dtype.name)} {names[node]} = {code};\n"

    source = _TEMPLATE.format(
        types=", ".join(cuda_type(node.dtype.name) for node in results),
        parameters=", ".join(f"{cuda_type(x.dtype.name)} {names[x]}" for x in parameters),
        body="".join(map(line, calls)),
        results=", ".join(map(spell, results)),
    )
    return Functor(source, sum(OPERATIONS[node.operation].instructions for node in calls))


def cuda_type(dtype: str) -> str:
    if dtype not in ELEMENT_TYPES:
        raise Unfusable(f"kernels do not compute in {dtype}")
    return ELEMENT_TYPES[dtype]


def _literal(node: Literal) -> str:
    if node.dtype == BOOL:
        return str(node.value).lower()
    if node.dtype != FLOAT:
        return f"static_cast<{cuda_type(node.dtype.name)}>({node.value})"
    if math.isfinite(node.value):
        digits = np.format_float_scientific(np.float32(node.value))  # The fewest that are exact.
        return f"{float(digits)}f"
    return f"from_bits<float>({np.frombuffer(node.bits, np.uint32).item():#x})"
