"""Finds where a dot's operand lies, whoever multiplies it."""

import itertools

from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.lowering.slices import Slice, needs_no_copy
from jaxgemm.transform.accelerate import kinds, prologue
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.graph import Graph, nbytes
from jaxgemm.transform.accelerate.program import Program

_MOST_STEPS = 64  # A search goes back so far, so that a long chain costs no more for each dot.


def before_aliases(array: Array) -> Array:
    while array.step and kinds.is_alias(array.step):
        array = array.step.inputs[0]
    return array


def is_stored_anyway(dot: Dot, program: Program) -> bool:
    """Says whether a kernel finds lhs in memory, with no pass that XLA's dot would spare."""
    operand = before_aliases(dot.lhs)
    step = operand.step
    if step is None or not kinds.is_lazy(step) or _is_a_pointer(step):
        return True
    if operand in program.written or program.is_returned(operand) or _has_strides(dot, program):
        return True
    if program.is_a_source(operand):
        return True
    return any(not (kinds.reads_lazily(x) or kinds.is_dot(x)) for x in program.users(operand))


def is_computed_for_dots(dot: Dot, program: Program) -> bool:
    """Says whether XLA would compute all of lhs in a pass of its own, which only dots need."""
    operand = before_aliases(dot.lhs)
    is_private = all(map(kinds.is_dot, program.users(operand))) and not program.is_returned(operand)
    is_stored = prologue.stored_bytes(dot, program.graph) >= nbytes(operand)
    return is_private and is_stored and operand not in program.written


def is_in_place(array: Array) -> bool:
    """Says whether an array's layout is settled: it is an argument, or its part or update."""
    while step := before_aliases(array).step:
        if not (kinds.is_update(step) or _is_a_pointer(step) or step.name == "pvary"):
            return False
        array = step.inputs[0]
    return True


def updates_a_slice(array: Array, graph: Graph) -> bool:
    """Says whether an array updates a part of a stack, such as one layer's cache in a scan."""
    is_updated = False
    while (step := (array := before_aliases(array)).step) and kinds.is_update(step):
        array, is_updated = step.inputs[0], True
    return is_updated and (_is_a_pointer(step) if step else array in graph.scanned)


def follows_a_transpose(array: Array, program: Program) -> bool:
    """Says whether elementwise steps make an array from a matrix that the program transposes.

    XLA can give all of those steps the matrix's own layout. A custom call after them would have the
    elements really moved.
    """
    found = [array]
    for x in itertools.islice(found, _MOST_STEPS):
        step = x.step
        if x in program.transposed or (step and kinds.moves_the_last_axis(step)):
            return True
        keeps_layout = step and (kinds.is_elementwise(step) or kinds.is_alias(step))
        if keeps_layout and x not in program.written:
            found += [y for y in x.sources if y.aval.size == x.aval.size and y not in found]
    return False


def _has_strides(dot: Dot, program: Program) -> bool:
    """Says whether lhs is a static slice of a stored array, which a kernel reads where it lies."""
    array = before_aliases(dot.lhs)
    step = array.step
    if step is None or step.name not in ("slice", "split"):
        return False
    source = before_aliases(step.inputs[0])
    if kinds.is_lazy(source.step) and source not in program.written:
        return False
    whole, shape = Slice.whole(step.inputs[0].aval.shape), array.aval.shape
    if step.name == "slice":
        part = whole.cut(step.params["start_indices"], shape, step.params["strides"])
    else:
        start = sum(step.params["sizes"][: step.outputs.index(array)])
        part = whole.cut([start * (i == step.params["axis"]) for i in range(len(shape))], shape)
    lhs, rhs, out = dot.contraction.arrays
    roles = [(label in rhs, label in out) for label in lhs]
    operand = part.reshaped(dot.lhs.aval.shape)
    return operand is not None and needs_no_copy(operand, roles, array.aval.dtype)


def _is_a_pointer(step: Step) -> bool:
    """Says whether a step slices a stored stack along the first axis, which costs no copy."""
    if step.name not in kinds.SLICES:
        return False
    stack, part = step.inputs[0], step.outputs[0]
    is_whole = stack.aval.shape[1:] == part.aval.shape[1:] and not step.params.get("strides")
    return is_whole and not kinds.is_lazy(before_aliases(stack).step)
