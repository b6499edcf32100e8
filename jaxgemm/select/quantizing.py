"""Whether a kernel should quantize its results, or store them for a pass that does.

To quantize, its tiles must hold whole blocks and it cannot split K. That slows a small product by
more than the pass takes.
"""

from dataclasses import replace

import numpy as np

from jaxgemm.kernels.config import Config
from jaxgemm.kernels.cost import model
from jaxgemm.problem import Problem, Quantization
from jaxgemm.select import choose
from jaxgemm.settings import Options
from jaxgemm.target import Target

_WORTH_MEMORY = 0.8  # An array that the program did not ask for must be estimated clearly faster.


def objection(
    problem: Problem, wanted: int, target: Target, options: Options, config: Config | None = None
) -> str | None:
    """Returns why the results should be stored, if they should.

    The epilogue has `wanted` quantizations. The problem lacks any that its layout has no room for.
    """
    if len(problem.quantizations) < wanted:
        is_ragged = problem.groups is not None
        return f"its blocks cross {'ragged groups' if is_ragged else 'the tiles of the result'}"
    if config:
        reason = choose.refusal(config, problem, target, options)
        return reason and f"the config refuses: {reason}"
    if choose.chooser.get()(problem, target, options) is None:
        return "no kernel for this product has tiles of whole blocks, and the room to hold them"
    if options.family or options.batch_invariant or choose.chooser.get() is not choose.choose:
        return None
    fused, apart = (choose.fastest(x, target, options) for x in (problem, storing(problem)))
    size = problem.batch * problem.m * problem.n
    us = sum(pass_us(size, x.dtype, len(x.over_rows), target) for x in problem.quantizations)
    if fused and apart and apart[1] + us < _WORTH_MEMORY * fused[1]:
        return "that is faster for so few tiles"
    return None


def pass_us(elements: int, dtype: np.dtype, copies: int, target: Target) -> float:
    """Returns the time of a pass that makes some quantized copies of an array."""
    return model.pass_us(elements * (dtype.itemsize + copies), target)


def storing(problem: Problem) -> Problem:
    """Returns the problem that stores what this one quantizes."""
    assert problem.fusion
    sinks = tuple(x.dtype if isinstance(x, Quantization) else x for x in problem.fusion.sinks)
    return replace(problem, fusion=replace(problem.fusion, sinks=sinks))
