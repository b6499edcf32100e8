"""The highest precision from three float16 products, for the tiles whose data allow it.

This module says which problems try that, and what they become. float16_launches.py has the rest.
"""

import math
from dataclasses import replace

from jaxgemm.dtypes import F16, F32
from jaxgemm.kernels import float32_parts
from jaxgemm.kernels.float32_parts import Scheme
from jaxgemm.kernels.fusion import IDENTITY
from jaxgemm.problem import Algorithm, Fusion, Input, Matrix, Problem, round_up
from jaxgemm.target import WORD_BYTES, Target

SCHEME = Scheme(F16, 2, 3)
FACTS = ("roots", "significant", "wide")  # An operand has a word of each for each row.

# XLA's error grows with its chains of FMAs. From this length it exceeds that of three products,
# also on terms of one sign, whose truncation on the tensor cores does not average out.
_SHORTEST_CHAIN = 1024
_SCREENED_BYTES = 8192  # So much of each row is read again, to see whether its sums cancel.
_LAUNCHES_US = 25  # The further launches take this long, with those that return at once.
_LEAST_SAVING = 0.2  # Sparse data pays for a try that fails, so it must promise this share.


def suits(problem: Problem, target: Target) -> bool:
    """Says whether the sums are long enough for three products, and those worth a try."""
    if problem.algorithm != Algorithm.HIGHEST or problem.products > 1:
        return False
    one_product_us = problem.flops / target.flops_per_us
    one_product_us /= 2 if problem.symmetric else 1
    reading_us = problem.factor_bytes / target.bytes_per_us
    # Six products write parts of 1.5 times the operands. Three read those twice, and write as much.
    six_us = 6 * one_product_us + 2.5 * reading_us
    screening_us = (problem.m + problem.n) * problem.batch * _SCREENED_BYTES / target.bytes_per_us
    three_us = 3 * one_product_us + 3 * reading_us + screening_us + _LAUNCHES_US
    is_long = problem.k >= _SHORTEST_CHAIN * chains(problem, target)
    return is_long and three_us <= (1 - _LEAST_SAVING) * six_us


def chains(problem: Problem, target: Target) -> int:
    """Returns how many chains of FMAs XLA may take for each sum."""
    return max(round(float32_parts.filling_splits(problem, target)), 1)


def of_parts(problem: Problem) -> Problem:
    """Returns the problem of the float16 parts. Its first two inputs are the operands' roots."""
    fusion = problem.fusion or Fusion(IDENTITY, (), (problem.out.dtype,))
    roots = Input(F32, 1, 0, batch_strides(problem.a)), Input(F32, 0, 1, batch_strides(problem.b))
    fusion = replace(fusion, inputs=(*roots, *fusion.inputs), has_roots=True)
    return replace(float32_parts.of_parts(problem, SCHEME), fusion=fusion)


def facts_bytes(operand: Matrix) -> int:
    """Returns the scratch for an operand's `FACTS`, which lie one after the other."""
    return len(FACTS) * WORD_BYTES * math.prod(operand.stack[1:]) * _even_rows(operand)


def _even_rows(operand: Matrix) -> int:
    """An epilogue reads the roots of neighbouring rows as a pair."""
    return round_up(operand.rows, 2)


def batch_strides(operand: Matrix) -> tuple[int, ...]:
    """Returns how many words lie between the facts of the operand's matrices."""
    batch = operand.stack[1:]
    return tuple(_even_rows(operand) * math.prod(batch[:i]) * (x > 1) for i, x in enumerate(batch))
