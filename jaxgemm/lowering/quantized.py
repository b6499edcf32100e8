"""The ways to compute a product that has scales, best first, and who applies the scales in each.

Each way is a rewrite of the call: XLA first does its part, and a kernel then makes a simpler call.
"""

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm.dtypes import BF16, F32, HALVES, at_least_float32
from jaxgemm.epilogue import views
from jaxgemm.epilogue.function import Epilogue
from jaxgemm.jaxpr import tracing
from jaxgemm.lowering import ragged_layout
from jaxgemm.primitive import groups
from jaxgemm.primitive.arithmetic import (
    Arithmetic,
    applicable_precision,
    choose_arithmetic,
    dequantized_dtype,
)
from jaxgemm.primitive.quantization import dequantized, spread, spread_entries
from jaxgemm.primitive.spec import GROUP, RAGGED, Aval, Labels, Operands, Side, Slot, Spec, T
from jaxgemm.problem import Algorithm, Role
from jaxgemm.target import Target

# A kernel applies the scales of blocks whose length along K is a multiple of these.
_BLOCK_K_OF_8_BITS = 128
_BLOCK_K_OF_WEIGHTS = 16

Arrays = Sequence[jax.Array]


@dataclass(frozen=True)
class Candidate:
    """One way to compute a product. Without scales, the call stays as it is."""

    spec: Spec  # The call that is left for a kernel.
    arithmetic: Arithmetic
    # XLA's part, in plain JAX: from the given operands to those of that call.
    prepare: Callable[[Operands[jax.Array]], Operands[jax.Array]] | None = None
    preparations: Mapping[Side, str] = field(default_factory=dict)  # That part, in words.
    # The epilogue's input that differs by group. It was traced with one group's entry.
    input_by_group: int | None = None


class _Scaling(enum.Enum):
    """How one factor's scale is applied."""

    NONE = enum.auto()  # The factor has no scale.
    EPILOGUE = enum.auto()  # The scale does not vary along K, so it can wait for the sum.
    KERNEL = enum.auto()  # The main loop applies it, block by block.
    ONTO_OTHER = enum.auto()  # XLA multiplies the other factor by it, and the values stay narrow.
    DEQUANTIZE = enum.auto()  # XLA writes the factor to memory in a wider dtype.


def candidates(
    spec: Spec, types: Operands[Aval], result: Aval, target: Target
) -> Iterator[Candidate | str]:
    """Yields at least one candidate, or else the reason why there is none."""
    ranked = _ranked([*_covered(spec, types, target)], types, spec.options.batch_invariant)
    yield from (x.candidate(result) for x in ranked)
    if not ranked:
        dtypes = f"{types.lhs.dtype} x {types.rhs.dtype}"
        yield f"no kernel covers {dtypes} at precision {spec.precision}"


@dataclass(frozen=True)
class _Rewrite:
    spec: Spec
    types: Operands[Aval]
    scalings: Sequence[_Scaling]  # By side.
    arithmetic: Arithmetic

    def candidate(self, result: Aval) -> Candidate:
        deferred, dtypes = self._deferred(), self.arithmetic.dtypes
        by_group = (i for i, x in enumerate(deferred) if GROUP in _varying(x, self.types))
        index = next(by_group, None)
        epilogue = self._epilogue(result, index) if deferred else self.spec.epilogue
        types = self._moved(self.types, self._mask_types())
        spec = replace(self.spec.taking(types), epilogue=epilogue)
        words = {
            side: f"multiplies the {side} operand by the other's scale, in {dtypes[side]}"
            for side in Side
            if self.scalings[side.other] == _Scaling.ONTO_OTHER
        } | {
            side: f"dequantizes the {side} operand to {dtypes[side]}"
            for side in Side
            if self.scalings[side] == _Scaling.DEQUANTIZE
        }
        return Candidate(spec, self.arithmetic, self._prepare, words, index)

    def _deferred(self) -> list[Slot]:
        """Returns the scales that multiply the finished sums."""
        roles = {_Scaling.EPILOGUE: Role.SCALE, _Scaling.KERNEL: Role.TENSOR_SCALE}
        wanted = [(roles.get(self.scalings[side]), side) for side in Side]
        return [slot for slot in self.types if (slot.role, slot.side) in wanted]

    def _mask_types(self) -> list[Aval]:
        """Returns the type of a mask of the rows that belong to a group, if scales need that.

        The other rows stay zero at any scale, while a scale of NaN must reach a group's zero sums.
        """
        if RAGGED not in self.spec.product or not self._deferred():
            return []
        rows = self.spec.extents(self.types)[RAGGED]
        return [Aval(tuple(rows if x == RAGGED else 1 for x in self.spec.product), np.dtype(bool))]

    def _moved(self, operands: Operands[T], masks: Sequence[T]) -> Operands[T]:
        """Keeps the main loop's scales, and puts those of the epilogue before its other inputs."""
        inputs = [*map(operands.__getitem__, self._deferred()), *masks, *operands.inputs]
        kept = [side for side in Side if self.scalings[side] == _Scaling.KERNEL]
        by_block = operands.where(lambda x: x.block is None or x.side in kept)
        return by_block.without(Role.TENSOR_SCALE).with_inputs(inputs)

    def _prepare(self, operands: Operands[jax.Array]) -> Operands[jax.Array]:
        for side, scaling in zip(Side, self.scalings, strict=True):
            own, other = (operands.slot(Role.FACTOR, x) for x in (side, side.other))
            if scaling == _Scaling.DEQUANTIZE:
                wide = dequantized(operands, side, self.arithmetic.dtypes[side])
                operands = operands.updated({own: wide})
            elif scaling == _Scaling.ONTO_OTHER:
                scale, labels = spread_entries(operands, Role.SCALE, side), own.labels
                if GROUP in _varying(operands.slot(Role.SCALE, side), self.types):
                    rows = operands[other].shape[other.labels.index(RAGGED)]
                    scale = groups.by_row(scale, operands, rows)
                    labels = (RAGGED, *labels[1:])
                scaled = operands[other].astype(F32) * _aligned(scale, labels, other.labels)
                dtype = self.arithmetic.dtypes[side.other]
                operands = operands.updated({other: scaled.astype(dtype)})
        masks = [groups.has_group(operands, x.size).reshape(x.shape) for x in self._mask_types()]
        return self._moved(operands, masks)

    def _epilogue(self, result: Aval, by_group: int | None) -> Epilogue:
        """Returns the user's epilogue, preceded by the scales that wait for the sum."""
        spec, epilogue, deferred = self.spec, self.spec.epilogue, self._deferred()
        shapes = [self.types.factor(Side(slot.side or 0)).shape for slot in deferred]

        def scaling_first(
            product: jax.Array, scales: Arrays, masks: Arrays, inputs: Arrays
        ) -> list[jax.Array]:
            for slot, shape, scale in zip(deferred, shapes, scales, strict=True):
                scale = spread(scale.astype(F32), slot.block or (), shape)
                product *= _aligned(scale, slot.labels, spec.product).astype(product.dtype)
            for mask in masks:
                product = jnp.where(mask, product, 0)
            return epilogue(product, *inputs) if epilogue else [product.astype(result.dtype)]

        product = epilogue.product if epilogue else result.update(dtype=_sum_dtype(self.types))
        # A kernel has one device, where a scale's sharding could only clash with the product's.
        unsharded = product.sharding.update(spec=jax.P())
        scales = [self.types[x].update(sharding=unsharded) for x in deferred]
        if by_group is not None:
            scales[by_group] = scales[by_group].update(shape=(1, *scales[by_group].shape[1:]))
        masks = [
            product.update(shape=x.shape, dtype=x.dtype, sharding=unsharded)
            for x in self._mask_types()
        ]
        jaxpr, _ = tracing.trace(scaling_first, [product, scales, masks, [*self.types.inputs]])
        return replace(epilogue, jaxpr=jaxpr) if epilogue else Epilogue(jaxpr, 1, in_place=False)


def _ranked(found: list[_Rewrite], types: Operands[Aval], batch_invariant: bool) -> list[_Rewrite]:
    """Sorts the rewrites by the number of elements that XLA converts before the kernel runs."""

    def converted(rewrite: _Rewrite, sizes: Sequence[int]) -> int:
        return sum(sizes[x] for x in Side if types.factor(x).dtype != rewrite.arithmetic.dtypes[x])

    if not batch_invariant:
        sizes = [math.prod(types.factor(side).shape) for side in Side]
        return sorted(found, key=lambda x: converted(x, sizes))
    # If the choice depended on M, so would the bits of a row. So rhs always counts as the larger.
    # The scale of lhs never moves onto it, which only that of a lone row could. And there is no
    # second choice, since the need for one depends on how the rows merge with a batch.
    steady = (x for x in found if x.scalings[Side.LEFT] != _Scaling.ONTO_OTHER)
    return sorted(steady, key=lambda x: converted(x, (1, 2)))[:1]


def _covered(spec: Spec, types: Operands[Aval], target: Target) -> Iterator[_Rewrite]:
    """Yields each pair of the factors' choices that a kernel covers."""
    for choices in itertools.product(*(_choices(side, spec, types) for side in Side)):
        scalings = [scaling for scaling, _ in choices]
        # Scales are small, so float16 would lose much of a factor that is multiplied by them.
        lhs, rhs = (
            BF16 if scalings[x.other] == _Scaling.ONTO_OTHER else choices[x][1] for x in Side
        )
        has_blocks = _Scaling.KERNEL in scalings
        k = _BLOCK_K_OF_8_BITS if has_blocks else spec.contraction.k(types.lhs.shape)
        precision = applicable_precision(spec.precision, lhs, rhs)
        arithmetic = choose_arithmetic(lhs, rhs, _sum_dtype(types), precision, k, target)
        if isinstance(arithmetic, str):
            continue
        if has_blocks and _is_narrow(arithmetic):
            arithmetic = replace(arithmetic, algorithm=Algorithm.PROMOTED)
        rewrite = _Rewrite(spec, types, scalings, arithmetic)
        if all(_is_possible(rewrite, side) for side in Side):
            yield rewrite


def _choices(side: Side, spec: Spec, types: Operands[Aval]) -> list[tuple[_Scaling, np.dtype]]:
    """Returns each scaling for a factor, with the dtype that the factor then has."""
    own, scales = types.factor(side).dtype, types.on(side).having(Role.SCALE)
    wide = dequantized_dtype(types.lhs.dtype, types.rhs.dtype, spec.precision)
    if GROUP in spec.product:  # A ragged sum takes narrow factors only in whole blocks.
        widened = (_Scaling.DEQUANTIZE if scales else _Scaling.NONE, wide)
        is_whole = len(types.on(side)) == 2 and ragged_layout.sums_whole_blocks(spec, types)
        return [(_Scaling.KERNEL, own), widened] if is_whole else [widened]
    dtypes = [own, wide] if own.itemsize == 1 else [own]
    if not scales:
        return [(_Scaling.NONE, dtype) for dtype in dtypes]
    varying = _varying(scales.slot(Role.SCALE, side), types)
    can_wait = varying <= {*spec.product, GROUP}
    # Only the main loop takes a zero point or a second scale.
    if len(types.on(side)) > 2 or (can_wait and spec.scales_terms):
        return [(_Scaling.KERNEL, own), (_Scaling.DEQUANTIZE, wide)]
    if can_wait:
        # Only a kernel can give an epilogue each group's scale, and it may not be fusable.
        otherwise = [(_Scaling.DEQUANTIZE, wide)] if GROUP in varying else []
        return [*((_Scaling.EPILOGUE, dtype) for dtype in dtypes), *otherwise]
    other = types.slot(Role.FACTOR, side.other)
    can_move = varying <= {*other.labels, GROUP} and types[other].dtype in HALVES
    moved = [(_Scaling.ONTO_OTHER, own)] if can_move else []
    return [(_Scaling.KERNEL, own), *moved, (_Scaling.DEQUANTIZE, wide)]


def _is_possible(rewrite: _Rewrite, side: Side) -> bool:
    """Says whether a side's scaling suits the dtype in which the kernel reads its values."""
    types, is_narrow = rewrite.types, _is_narrow(rewrite.arithmetic)
    is_expanded = rewrite.arithmetic.dtypes[side].itemsize == 1 and not is_narrow
    if rewrite.scalings[side] != _Scaling.KERNEL:
        return rewrite.scalings[side] != _Scaling.ONTO_OTHER or is_expanded
    if not is_expanded and (not is_narrow or types.on(side).having(Role.ZERO_POINT)):
        return False
    if GROUP in rewrite.spec.product:
        return is_narrow
    slot = types.slot(Role.SCALE, side)
    step = _BLOCK_K_OF_8_BITS if is_narrow else _BLOCK_K_OF_WEIGHTS
    summed = [i for i, x in enumerate(slot.labels) if x not in (*rewrite.spec.product, GROUP)]
    blocks = [(slot.block or ())[i] for i in summed if types[slot].shape[i] > 1]
    is_single = sum(types.factor(side).shape[i] > 1 for i in summed) == 1
    return not blocks or (is_single and blocks[0] % step == 0)


def _is_narrow(arithmetic: Arithmetic) -> bool:
    return all(x.itemsize == 1 for x in arithmetic.dtypes)


def _varying(slot: Slot, types: Operands[Aval]) -> set[int]:
    """Returns the labels along which a scale has more than one entry."""
    return {label for label, size in zip(slot.labels, types[slot].shape, strict=True) if size > 1}


def _sum_dtype(types: Operands[Aval]) -> np.dtype:
    return at_least_float32(dequantized_dtype(types.lhs.dtype, types.rhs.dtype, None))


def _aligned(x: jax.Array, labels: Labels, wanted: Labels) -> jax.Array:
    """Puts an array's axes where `wanted` has them. Those that `wanted` lacks have size 1."""
    places = [wanted.index(label) for label, size in zip(labels, x.shape, strict=True) if size != 1]
    return views.align(x, places, len(wanted))
