"""What becomes of one matmul on CUDA: a plan of our kernels, or a reason to leave it to XLA."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters import mlir

from jaxgemm import target as targets
from jaxgemm.dtypes import F64, INT32
from jaxgemm.epilogue import translation
from jaxgemm.epilogue.translation import Fused, Unfused
from jaxgemm.jax_internals import lowering
from jaxgemm.kernels.config import Config
from jaxgemm.kernels.plan import Plan
from jaxgemm.lowering import (
    gathered_layout,
    layout,
    quantized,
    ragged_layout,
    scale_layout,
    sliced_layout,
)
from jaxgemm.lowering.layout import Arrangement, Order, Stored, Task
from jaxgemm.lowering.quantized import Candidate
from jaxgemm.primitive.arithmetic import choose_arithmetic
from jaxgemm.primitive.spec import GROUP, RAGGED, Aval, Operands, Side, Slot, Spec
from jaxgemm.problem import Algorithm, Problem, Role
from jaxgemm.select import exactness, expansion, margin, quantizing, symmetry
from jaxgemm.select.choose import plan_for
from jaxgemm.settings import Options
from jaxgemm.target import TENSOR_FAMILIES, Target


class Binding(NamedTuple):
    """How the custom call takes or gives one array."""

    dtype: np.dtype
    order: Order
    is_sliced: bool = False  # Whether the call takes the larger array that this one lies in.


class RealForm(NamedTuple):
    """The real product that a kernel computes for a complex one."""

    use: "UseKernel"
    transposition: Callable[[jax.Array], jax.Array] | None  # XLA's pass over the result, if any.


@dataclass(frozen=True)
class UseKernel:
    candidate: Candidate
    fusion: Fused | Unfused | None  # Whether the kernel or XLA applies the candidate's epilogue.
    arrangement: Arrangement
    buffers: Mapping[Slot, Binding]  # In the kernel's order, with the results last.
    target: Target
    config: Config
    plan: Plan  # Beside an unfused epilogue it computes one product, and runs once for each.
    latency_us: float | None  # The plan's time, if XLA has collectives to schedule around it.
    preparations: Mapping[Side, str]  # How XLA first changes a factor, if it does.
    copies: Mapping[Side, str]  # Why XLA copies a factor that it does not change, if it does.
    ungathered: Mapping[Side, str]  # Why XLA gathers a factor's rows, if it does.
    sharding: str | None = None  # For `explain`: how the matmul is spread over devices.
    is_provisional: bool = False  # Whether it is for the whole product, before XLA shards it.
    real_form: RealForm | None = None

    @property
    def problem(self) -> Problem:
        return self.arrangement.problem

    @property
    def options(self) -> Options:
        return self.candidate.spec.options


@dataclass(frozen=True)
class UseXla:
    reason: str


@dataclass(frozen=True)
class UseZeros:
    reason = "an axis is empty, so there is nothing to multiply"


Decision = UseKernel | UseXla | UseZeros


def decide(ctx: mlir.LoweringRuleContext, spec: Spec, stored: Operands[Stored]) -> Decision:
    """Takes the first candidate that a kernel covers."""
    types = stored.map(lambda x: x.aval)
    if any(jax.export.is_symbolic_dim(size) for x in types.flat for size in x.shape):
        return UseXla("its shapes are symbolic")
    if any(x.size == 0 for x in types.without(Role.INPUT).flat):
        return UseZeros()
    if isinstance(target := target_of(ctx, spec), UseXla):
        return target

    result: Any = ctx.avals_out[0] if ctx.avals_out else None
    candidates = quantized.candidates if spec.is_quantized else _without_scales
    for x in candidates(spec, types, result, target):
        found = x if isinstance(x, str) else _attempt(x, stored, target, lowering.has_peers(ctx))
        if not isinstance(found, str):
            return found
        reason = found
    return UseXla(str(reason))


def target_of(ctx: mlir.LoweringRuleContext, spec: Spec) -> Target | UseXla:
    """Returns the GPU to lower for, unless it is one whose matmuls are left to XLA."""
    target = targets.find(spec.options.target, ctx.module_context.backend)
    if (family := spec.options.family) and family not in target.families:
        raise ValueError(
            f"{target.name} ({target.arch}) cannot run the {family} kernels. "
            "Leave `family` out of jaxgemm.options."
        )
    if not spec.config and (reason := target.refusal(family)):
        return UseXla(reason)
    return target


def _without_scales(
    spec: Spec, types: Operands[Aval], _: Aval, target: Target
) -> Iterator[Candidate | str]:
    """Yields the ways to compute a product that has no scales, or the reason why there is none."""
    contraction, dtypes = spec.contraction, (types.lhs.dtype, types.rhs.dtype, spec.dtype)
    arithmetic = choose_arithmetic(*dtypes, spec.precision, contraction.k(types.lhs.shape), target)
    if isinstance(arithmetic, str):
        yield arithmetic
    elif contraction.is_ragged and arithmetic.accumulator == F64:
        yield "no kernel covers a ragged product in float64"
    elif GROUP not in spec.product:
        is_dual = len(types.by_product()) > 1  # A kernel for two products expands no weights.
        ways = [arithmetic, arithmetic.without_weights()][is_dual:]
        yield from (Candidate(spec, x) for x in dict.fromkeys(ways))
    elif arithmetic.accumulator == INT32:
        yield "no kernel covers a ragged sum of integers"
    else:  # A ragged sum takes floats of 16 or 32 bits.
        yield Candidate(spec, arithmetic.without_weights().without_float8())


def _attempt(
    candidate: Candidate,
    stored: Operands[Stored],
    target: Target,
    has_peers: bool,
    unquantized: str | None = None,
) -> UseKernel | UseXla | str:
    """Plans the kernels for one candidate, or says why there are none. `UseXla` is final.

    `unquantized` is any reason why the kernel must store the arrays that its epilogue quantizes.
    """
    spec, epilogue = candidate.spec, candidate.spec.epilogue
    accumulator, is_invariant = candidate.arithmetic.accumulator, spec.options.batch_invariant
    limits = is_invariant, unquantized
    translated = translation.attempt(epilogue, accumulator, *limits) if epilogue else None
    fused = translated if isinstance(translated, Fused) else None
    if epilogue and candidate.input_by_group is not None:
        if fused is None:
            return "only a fused epilogue can apply each group's scale"
        index, axis = candidate.input_by_group, spec.product.index(RAGGED)
        translated = fused = translation.for_each_group(fused, index, axis)

    stored = stored.where(lambda slot: slot in spec.operands and slot.role != Role.INPUT)
    task = Task.of(spec, stored, candidate.arithmetic, fused)
    arrangement = _arrange(task)
    if any(x.bits == 4 and not x.aligned for x in arrangement.factors):
        task = replace(task, arithmetic=task.arithmetic.in_whole_bytes())
        arrangement = _arrange(task)
    dtypes = dict(zip(Side, task.arithmetic.dtypes, strict=True))
    converted = [side for side in Side if stored.factor(side).aval.dtype != dtypes[side]]
    preparations = {x: f"converts the {x} operand to {dtypes[x]}" for x in converted}
    preparations |= candidate.preparations

    def with_scales(found: Arrangement) -> Arrangement | None:
        return scale_layout.add(found, stored) if spec.is_quantized else found

    if (scaled := with_scales(arrangement)) is None:
        return "no strides describe its scales"
    arrangement = scaled
    # XLA writes a factor that it prepares, so that one is no slice any more.
    slices = Operands(
        (x, y.slice) for x, y in stored.items() if y.slice and x.side not in preparations
    )
    if slices:
        arrangement = sliced_layout.arrange(
            arrangement, task, slices, lambda task: with_scales(_arrange(task))
        )
    left = [side for side in Side if slices.on(side) and not arrangement.sliced[side]]
    copies = dict.fromkeys(left, "a slice that no strides describe")

    if not spec.config and (reason := margin.objection(arrangement.problem, target, spec.options)):
        return UseXla(reason)
    if not spec.config and (why := expansion.objection(arrangement.problem, target, spec.options)):
        return why
    if fused and fused.quantizations:
        count, problem = len(fused.quantizations), arrangement.problem
        if why := quantizing.objection(problem, count, target, spec.options, spec.config):
            return _attempt(candidate, stored, target, has_peers, why)
    problem = symmetry.settled(arrangement.problem, target, spec.options)
    arrangement = replace(arrangement, problem=problem)
    arrangement, ungathered = gathered_layout.arrange(arrangement, candidate, stored, target)
    wishes = spec.options, spec.config, has_peers, spec.spares_memory
    choice = plan_for(arrangement.problem, target, *wishes)
    if isinstance(choice, str):
        return choice
    buffers = _buffers(spec, stored, arrangement)
    notes = preparations, copies, ungathered
    return UseKernel(candidate, translated, arrangement, buffers, target, *choice, *notes)


def _arrange(task: Task) -> Arrangement:
    arrange = ragged_layout.arrange if task.contraction.is_ragged else layout.arrange
    found = arrange(task)
    is_forced = task.options.family in TENSOR_FAMILIES and not task.options.batch_invariant
    if is_forced and exactness.forbids_tf32(found.problem):  # Only parts are then exact enough.
        in_parts = replace(task.arithmetic, algorithm=Algorithm.HIGHEST)
        return arrange(replace(task, arithmetic=in_parts))
    return found


def _buffers(spec: Spec, stored: Operands[Stored], arrangement: Arrangement) -> dict[Slot, Binding]:
    """Lays out each array of the custom call. What the arrangement leaves open stays as it is."""
    problem, (*factor_orders, out_order) = arrangement.problem, arrangement.axis_orders
    buffers = stored.map(lambda x: Binding(x.aval.dtype, x.order))
    for side, order, matrix in zip(Side, factor_orders, arrangement.factors, strict=True):
        for slot in buffers.having(Role.FACTOR).on(side):
            buffers[slot] = Binding(matrix.dtype, order, arrangement.sliced[side])
    for side, gather in zip(Side, arrangement.gathers, strict=True):
        if gather:
            buffers[Slot(Role.INDICES, side)] = Binding(INT32, (0,))
        if gather and gather.has_fill:
            buffers[Slot(Role.FILL, side)] = Binding(arrangement.factors[side].dtype, (0,))
    inputs = [Binding(x.dtype, out_order) for x in problem.inputs]
    buffers = buffers.with_inputs(inputs, like=spec.lined_up_input)
    for number, x in enumerate(x for x in problem.buffers if x.role.is_written):
        if x.role == Role.QUANTIZED:  # Its axes are not the product's. It is row-major in its own.
            buffers[Slot(x.role, number=number)] = Binding(x.dtype, ())
        else:
            buffers[Slot(x.role, number=number, labels=spec.product)] = Binding(x.dtype, out_order)

    def place(slot: Slot) -> Slot:
        """The problem's `a` comes first, and with swapped sides that is the right factor."""
        if slot.side is None or not arrangement.swapped:
            return slot
        return replace(slot, side=slot.side.other)

    return {slot: buffers[slot] for slot in sorted(buffers, key=place)}
