"""From an arrangement for XLA's copies of gathered factors to one that gathers as it loads."""

from dataclasses import replace

from jaxgemm.kernels import gathering, plan
from jaxgemm.lowering.layout import Arrangement, Stored
from jaxgemm.lowering.quantized import Candidate
from jaxgemm.primitive.spec import Operands, Side, Spec
from jaxgemm.problem import Matrix, Problem
from jaxgemm.select import choose
from jaxgemm.target import Target

_LAUNCH_US = 3  # XLA's gather takes at least this long.


def arrange(
    copied: Arrangement, candidate: Candidate, stored: Operands[Stored], target: Target
) -> tuple[Arrangement, dict[Side, str]]:
    """Has the kernel gather what rows it can, and says for each other side why XLA does."""
    arrangement, reasons = copied, {}
    for side in Side:
        if stored.factor(side).picked and side not in candidate.preparations:
            found = _gathering(arrangement, side, stored.factor(side), candidate.spec, target)
            if isinstance(found, str):
                reasons[side] = found
            else:
                arrangement = found
    return arrangement, reasons


def _gathering(
    copied: Arrangement, side: Side, factor: Stored, spec: Spec, target: Target
) -> Arrangement | str:
    matrix, order, picked = copied.factors[side], copied.axis_orders[side], factor.picked
    assert picked
    if order[-1] != len(order) - 1 or matrix.bits < 8:
        return "its rows are not stored as a kernel reads them"
    is_stored = picked.is_stored and matrix.dtype == factor.aval.dtype
    if picked.gather.rows > matrix.outer and not is_stored:
        return "XLA would have to write all of their larger source"
    gathers = [*copied.problem.gathers]
    gathers[side.other if copied.swapped else side] = picked.gather
    problem = replace(copied.problem, gathers=tuple(gathers))
    if reason := plan.too_large(problem) or gathering.refusal(problem):
        return reason
    config = spec.config or choose.chooser.get()(problem, target, spec.options)
    if config is None or choose.refusal(config, problem, target, spec.options):
        return f"{'its config' if spec.config else 'a kernel'} cannot gather for this product"
    if not spec.config and _is_slower(problem, copied.problem, matrix, spec, target):
        return "that is faster"
    return replace(copied, problem=problem)


def _is_slower(gathered: Problem, copied: Problem, copy: Matrix, spec: Spec, gpu: Target) -> bool:
    """XLA's gather reads each row and writes it. Without estimates, the copy is spared."""
    one, other = (choose.fastest(x, gpu, spec.options) for x in (gathered, copied))
    copy_us = _LAUNCH_US + 2 * copy.nbytes / gpu.bytes_per_us
    return bool(one and other and one[1] > other[1] + copy_us)
