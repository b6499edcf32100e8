"""What lowering can learn of the slices behind an operand.

XLA passes a contiguous slice to a call as a pointer, however that is aligned, and copies any other.
A call that takes the whole array instead needs no copy, and its kernels are chosen for the slice's
true alignment. Where that cannot be, a misaligned slice is better copied than read on a kernel's
slow path.

The callers of an inner function are still being lowered, so its parameters are judged by what they
have computed so far. A wrong guess costs time, and never changes a result.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxgemm.jax_internals import producers
from jaxgemm.jax_internals.producers import SLICES, buffer_of, producer_name, shape_of, size_of
from jaxgemm.lowering.slices import Slice
from jaxgemm.target import CHUNK_BYTES

_MOST_STEPS = 64  # A longer chain of slices is not followed, as the functions here recurse.
_CONTROL_FLOW = ("stablehlo.while", "stablehlo.case")
_UPDATING = (*_CONTROL_FLOW, "stablehlo.dynamic_update_slice", "stablehlo.scatter")
# XLA stores all of their results, even if only a slice is used.
_STORING = (producers.BARRIER, *_UPDATING, "stablehlo.dot_general", "stablehlo.all_gather")
_OVERWRITING = (*_UPDATING, "func.call")


class Located(NamedTuple):
    array: Any
    part: Slice


def locate(value: Any, cast: Any = None) -> Located:
    """Returns the array that static slices and rearrangements take a value from, or that itself.

    `cast` is the result of a cast on the way, which is seen through too.
    """
    if cast is not None and value == cast:
        return locate(value.owner.operands[0])
    itself, name = Located(value, Slice.whole(shape_of(value))), producer_name(value)
    if name not in (*producers.REARRANGEMENTS, *SLICES):
        return itself
    array, part = locate(value.owner.operands[0], cast)
    moved: Slice | None = part
    if name == "stablehlo.transpose":
        moved = part.transposed(integers(value, "permutation"))
    elif name == "stablehlo.slice":
        starts, steps = integers(value, "start_indices"), integers(value, "strides")
        moved = part.cut(starts, shape_of(value), steps)
    elif name == "stablehlo.dynamic_slice":
        fixed = _fixed_starts(value)
        moved = None if fixed is None else part.cut(fixed, shape_of(value))
    elif name != producers.CONSTRAINT:
        moved = part.reshaped(shape_of(value))
    return itself if moved is None else Located(array, moved)


def run_of(operand: Any, order: Sequence[int]) -> Located | None:
    """Locates an operand if its elements lie side by side, with its axes in this order."""
    long = [axis for axis in order if shape_of(operand)[axis] > 1]
    if long == sorted(long):
        operand = producers.source_of(operand)
        order = range(len(shape_of(operand)))
    if not _is_plain(operand):
        return None
    found = locate(operand)
    return found if found.part.transposed(order).is_contiguous else None


def stored_slice(operand: Any, module: Any, overwritten_size: int | None) -> Slice | None:
    """Returns where a sliced operand lies, if a call loses nothing by taking the whole array.

    The call may overwrite an array of `overwritten_size` elements, which this one must not be.
    """
    if not _is_plain(operand):
        return None
    array, part = locate(operand)
    # An inner parameter may be a slice itself, as in a scan, and XLA follows only one of the two.
    if _is_in_memory(buffer_of(operand), module) and not _is_an_inner_parameter(array):
        return None
    if size_of(array) in (size_of(operand), overwritten_size) or _is_overwritten(array):
        return None
    return part if is_stored(array, module) else None


def before_cast(operand: Any, cast: Any, module: Any) -> Located | None:
    """Locates an operand in the array behind a cast, if a call can take that and cast for itself.

    A wider array must be in memory anyway, and so must one of which the operand is only a part.
    """
    uncast = cast.owner.operands[0]
    if not (_is_plain(operand) and _is_plain(uncast)):
        return None
    array, _ = found = locate(operand, cast)
    is_narrower = producers.element_bits(array) < producers.element_bits(operand)
    if is_narrower and size_of(array) == size_of(operand):
        return found
    is_behind = array.type.element_type == uncast.type.element_type
    return found if is_behind and is_stored(array, module) and not _is_overwritten(array) else None


def is_copied(operand: Any, module: Any) -> bool:
    """Says whether XLA copies an operand out of a stored array, if the call does not take that."""
    part = buffer_of(operand)
    if producer_name(part) not in SLICES or not _is_plain(part) or _is_in_memory(part, module):
        return False
    array, _ = locate(part)
    return size_of(array) > size_of(part) and _is_in_memory(array, module)


def may_be_misaligned(operand: Any, module: Any) -> bool:
    """Says whether XLA may pass an operand as a pointer that lies within a chunk."""
    if not (producers.FUSES_SLICES and _is_plain(operand)):
        return False
    return producers.is_a_pointer_size(operand) and _may_start_askew(operand, module)


def _may_start_askew(value: Any, module: Any) -> bool:
    value = buffer_of(value)
    if producer_name(value) == "func.call":
        return _may_start_askew(_returned(value, module), module)
    if producer_name(value) in SLICES:
        if not is_contiguous(value):
            return False
        source = value.owner.operands[0]
        is_part = size_of(value) < size_of(source)
        return is_part and (not _starts_on_a_chunk(value) or _may_start_askew(source, module))
    if not _is_an_inner_parameter(value):
        return False
    kinds = stablehlo.SliceOp, stablehlo.DynamicSliceOp
    slices = (x for kind in kinds for x in _results(module, kind) if _is_as_large(x, value))
    return any(_may_start_askew(x, module) for x in slices)


def is_stored(array: Any, module: Any) -> bool:
    """Says whether an array is in memory anyway. Of most others, XLA computes only used parts."""
    if not _is_an_inner_parameter(array):
        return _is_in_memory(array, module)
    own = _function_of(array)
    unfinished = filter(_is_unfinished, module.body.operations)
    callers = (x for x in unfinished if own is None or x.operation != own)
    arguments = (x for caller in callers for x in _results(caller) if x.type == array.type)
    return all(_is_in_memory(x, module) for x in arguments)


def _is_in_memory(value: Any, module: Any, in_a_loop: bool = False) -> bool:
    """Says whether a value is stored row-major and aligned. A loop's own call is `in_a_loop`."""
    name = producer_name(value)
    if name == "func.call":
        in_a_loop = value.owner.operation.parent.name == "stablehlo.while"
        returned = _returned(value, module)
        is_passed_on = producer_name(buffer_of(returned)) is None
        return not is_passed_on and _is_in_memory(returned, module, in_a_loop)
    if name in ("stablehlo.reshape", producers.CONSTRAINT):
        return _is_in_memory(value.owner.operands[0], module, in_a_loop)
    if name in SLICES:
        # XLA follows only offsets that are fixed, or go by a loop's counter, as those of a scan do.
        is_followed = name == "stablehlo.slice" or in_a_loop
        is_pointer = producers.FUSES_SLICES and is_followed and producers.is_a_pointer_size(value)
        is_aligned = is_pointer and is_contiguous(value) and _starts_on_a_chunk(value)
        return is_aligned and _is_in_memory(value.owner.operands[0], module)
    return name is None or name in _STORING


def _is_overwritten(array: Any) -> bool:
    """Says whether an earlier step may take over an array's buffer, which XLA would then copy."""
    for use in array.uses:
        user = use.owner.operation
        if user.name in (*producers.REARRANGEMENTS, producers.BARRIER):
            if _is_overwritten(user.results[use.operand_number]):
                return True
        elif _may_overwrite(user) and any(x.type == array.type for x in user.results):
            return True
    return False


def _may_overwrite(operation: Any) -> bool:
    return operation.name in _OVERWRITING or producers.has_aliases(operation)


def is_contiguous(value: Any) -> bool:
    """Says whether a slice is contiguous within the array that it is cut from."""
    whole, shape = Slice.whole(shape_of(value.owner.operands[0])), shape_of(value)
    steps = integers(value, "strides") if producer_name(value) == "stablehlo.slice" else None
    return whole.cut([0] * len(shape), shape, steps).is_contiguous


def _starts_on_a_chunk(value: Any) -> bool:
    """Says whether a slice surely starts on a chunk, if the array that it is cut from does."""
    source, *indices = value.owner.operands
    whole = Slice.whole(shape_of(source))
    if indices:
        axes = zip(indices, whole.strides, whole.shape, shape_of(value), strict=True)
        offset = math.gcd(*(_factor(i) * stride for i, stride, *sizes in axes if len({*sizes}) > 1))
    else:
        offset = whole.cut(integers(value, "start_indices"), shape_of(value)).offset
    return offset * producers.element_bits(value) % (8 * CHUNK_BYTES) == 0


def _factor(index: Any, depth: int = 8) -> int:
    """Returns a number that divides an index, unless that is negative or out of range."""
    name = producer_name(index)
    if name == "stablehlo.constant":
        return _constant(index)
    if name is None or depth == 0:
        return 1
    factors = (_factor(x, depth - 1) for x in index.owner.operands)
    if name == "stablehlo.multiply":
        return math.prod(factors)
    if name in ("stablehlo.add", "stablehlo.subtract", "stablehlo.convert"):
        return math.gcd(*factors)
    # JAX wraps a negative index around with a selection.
    return _factor(index.owner.operands[2], depth - 1) if name == "stablehlo.select" else 1


def _fixed_starts(value: Any) -> list[int] | None:
    """Returns a dynamic slice's starts, clamped into range, if its indices are constants."""
    source, *indices = value.owner.operands
    if any(producer_name(x) != "stablehlo.constant" for x in indices):
        return None
    axes = zip(indices, shape_of(source), shape_of(value), strict=True)
    return [min(max(_constant(index), 0), whole - size) for index, whole, size in axes]


def _constant(value: Any) -> int:
    return int(ir.DenseIntElementsAttr(value.owner.attributes["value"])[0])


def integers(value: Any, attribute: str) -> list[int]:
    return list(ir.DenseI64ArrayAttr(value.owner.attributes[attribute]))


def _returned(result: Any, module: Any) -> Any:
    """Returns what a call's result is inside the function."""
    name = ir.FlatSymbolRefAttr(result.owner.attributes["callee"]).value
    operations = ir.SymbolTable(module.operation)[name].regions[0].blocks[0].operations
    return operations[len(operations) - 1].operands[ir.OpResult(result).result_number]


def _results(root: Any, kind: Any = None) -> Iterator[Any]:
    return (x for operation in producers.operations_in(root, kind) for x in operation.results)


def _is_an_inner_parameter(value: Any) -> bool:
    """Says whether a value is a parameter of an inlined function or of a `shard_map`."""
    if producer_name(value) is not None:
        return False
    owner = value.owner.owner.operation
    if name := producers.function_name(owner):
        return name != "main"
    return owner.name == "sdy.manual_computation"


def _function_of(parameter: Any) -> Any:
    """Returns a parameter's function. A region has none: its argument is computed beside it."""
    owner = parameter.owner.owner.operation
    return owner if owner.name == "func.func" else None


def _is_unfinished(function: Any) -> bool:
    if function.operation.name != "func.func":
        return False
    operations = function.regions[0].blocks[0].operations
    count = len(operations)
    return count > 0 and operations[count - 1].operation.name != "func.return"


def _is_plain(value: Any) -> bool:
    """Says whether a value comes of a few steps, each on a fixed number of numbers."""
    chain = [*itertools.islice(producers.taken_from(value), _MOST_STEPS)]
    is_numeric = isinstance(value.type.element_type, ir.FloatType | ir.IntegerType | ir.ComplexType)
    is_fixed = all(x.type.has_static_shape and size_of(x) > 0 for x in chain)
    return is_numeric and is_fixed and len(chain) < _MOST_STEPS


def _is_as_large(value: Any, other: Any) -> bool:
    return value.type.element_type == other.type.element_type and size_of(value) == size_of(other)
