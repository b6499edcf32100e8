"""Who applies the scales of quantized operands: the epilogue, the kernel's main loop or XLA."""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm.primitive import arithmetic as arithmetics
from jaxgemm.primitive import groups, jaxprs
from jaxgemm.primitive.arithmetic import BF16, F32, Arithmetic
from jaxgemm.primitive.contraction import GROUP, RAGGED, Contraction, Labels
from jaxgemm.primitive.epilogue import Epilogue, Operands
from jaxgemm.primitive.scaled import Scaled, spread, values_of
from jaxgemm.problem import WEIGHTS, Algorithm
from jaxgemm.target import Target

# What the depth of a block must be a multiple of, for a kernel to apply its scale.
_DEPTH_OF_8_BITS = 128
_DEPTH_OF_WEIGHTS = 32


class Way(enum.Enum):
    NONE = enum.auto()  # The operand has no scale.
    EPILOGUE = enum.auto()  # The scale does not vary along K, so it can wait for the sum.
    KERNEL = enum.auto()
    ONTO_OTHER = enum.auto()  # XLA multiplies the other operand by it, and the values stay narrow.
    DEQUANTIZE = enum.auto()  # By XLA, into memory.


@dataclass(frozen=True)
class Scaling:
    """One way to compute a product. Pairs are of lhs and rhs."""

    contraction: Contraction
    ways: tuple[Way, ...]
    arithmetic: Arithmetic

    def epilogue(
        self, types: Operands, epilogue: Epilogue | None, results: Sequence[Any]
    ) -> Epilogue | None:
        """The epilogue that goes with `operands`. `results` are the types of the call's.

        Of a scale that differs by group, it takes one group's.
        """
        late = self._that_go(Way.EPILOGUE, types)
        if not late:
            return epilogue

        def scaling_first(product: jax.Array, *rest: jax.Array) -> list[jax.Array]:
            for (x, labels), scale in zip(late, rest, strict=False):
                factor = spread(scale.astype(F32), x.block, x.shape)
                factor = _aligned(factor, labels, self.contraction.out).astype(product.dtype)
                if self.contraction.is_ragged:  # Rows past the last group stay zero, at any scale.
                    factor = jnp.where(product == 0, 1, factor)
                product *= factor
            extra = rest[len(late) :]
            return epilogue(product, *extra) if epilogue else [product.astype(results[0].dtype)]

        unrounded = _sum_dtype(types.lhs, types.rhs[0])
        product = epilogue.product if epilogue else results[0].update(dtype=unrounded)
        # A kernel has one device, where a scale's sharding could only clash with the product's.
        unsharded = product.sharding.update(spec=jax.P())
        scales = [x.scale.update(sharding=unsharded) for x, _ in late]
        if (index := self.late_by_group(types)) is not None:
            scales[index] = scales[index].update(shape=(1, *scales[index].shape[1:]))
        jaxpr, _ = jaxprs.trace(scaling_first, [product, *scales, *types.extra])
        return Epilogue(jaxpr, products=1, in_place=bool(epilogue and epilogue.in_place))

    def late_by_group(self, types: Operands) -> int | None:
        """Which of that epilogue's operands is a scale that differs by group, if any is."""
        late = enumerate(self._that_go(Way.EPILOGUE, types))
        return next((i for i, (x, labels) in late if GROUP in _varying(x, labels)), None)

    def operands(self, given: Operands) -> Operands:
        """In plain JAX, the same with only those operands `Scaled` that the kernel scales."""
        factors, labels = [given.lhs, *given.rhs], (self.contraction.lhs, self.contraction.rhs)
        for side, (way, dtype) in enumerate(zip(self.ways, self.arithmetic.dtypes, strict=True)):
            x, other = factors[side], 1 - side
            if way == Way.ONTO_OTHER:
                scale, own = x.spread_scale(), labels[side]
                if GROUP in _varying(x, own):
                    rows = factors[other].shape[labels[other].index(RAGGED)]
                    scale, own = groups.by_row(scale, given.sizes, rows), (RAGGED, *own[1:])
                moved = factors[other].astype(F32) * _aligned(scale, own, labels[other])
                factors[other] = moved.astype(self.arithmetic.dtypes[other])
            if way != Way.KERNEL:
                factors[side] = x.astype(dtype) if way == Way.DEQUANTIZE else values_of(x)
        late = [x.scale for x, _ in self._that_go(Way.EPILOGUE, given)]
        return Operands(factors[0], factors[1:], [*late, *given.extra], given.sizes)

    def _that_go(self, way: Way, operands: Operands) -> list[tuple[Scaled, Labels]]:
        sides = (operands.lhs, self.contraction.lhs), (operands.rhs[0], self.contraction.rhs)
        return [side for side, own in zip(sides, self.ways, strict=True) if own == way]


def candidates(
    lhs: Any, rhs: Any, contraction: Contraction, params: dict[str, Any], target: Target
) -> list[Scaling]:
    """For two operand types, of which one at least is `Scaled`. XLA writes least for the first."""
    found = [*_all(lhs, rhs, contraction, params["precision"], target)]

    def rewritten(scaling: Scaling, sizes: tuple[int, int]) -> int:
        sides = zip((lhs, rhs), scaling.arithmetic.dtypes, sizes, strict=True)
        return sum(size for x, dtype, size in sides if x.dtype != dtype)

    if not params["options"].batch_invariant:
        return sorted(found, key=lambda x: rewritten(x, (_size(lhs), _size(rhs))))
    # If the choice depended on M, so would the bits of a row. Only a lone row's scale can move onto
    # rhs, and whether a second choice is needed depends on how the rows merge with a batch.
    steady = (x for x in found if x.ways[0] != Way.ONTO_OTHER)
    return sorted(steady, key=lambda x: rewritten(x, (1, 2)))[:1]


def _all(
    lhs: Any, rhs: Any, contraction: Contraction, precision: Any, target: Target
) -> Iterator[Scaling]:
    wide = arithmetics.meeting_dtype(lhs.dtype, rhs.dtype, precision)
    sides = (lhs, contraction.lhs), (rhs, contraction.rhs)
    choices = (
        _choices(lhs, contraction.lhs, rhs, contraction.rhs, contraction.out, wide),
        _choices(rhs, contraction.rhs, lhs, contraction.lhs, contraction.out, wide),
    )
    kept = (*contraction.out, GROUP)
    depth = math.prod(lhs.shape[axis] for axis in _summed(contraction.lhs, kept))
    for (lhs_way, lhs_dtype), (rhs_way, rhs_dtype) in itertools.product(*choices):
        ways = lhs_way, rhs_way
        # Scales are small, so float16 would lose much of an operand that is multiplied by them.
        lhs_dtype = BF16 if rhs_way == Way.ONTO_OTHER else lhs_dtype
        rhs_dtype = BF16 if lhs_way == Way.ONTO_OTHER else rhs_dtype
        arithmetic = arithmetics.of(
            lhs_dtype,
            rhs_dtype,
            _sum_dtype(lhs, rhs),
            arithmetics.fitting(precision, lhs_dtype, rhs_dtype),
            _DEPTH_OF_8_BITS if Way.KERNEL in ways else depth,
            target,
        )
        if isinstance(arithmetic, str):
            continue
        is_narrow = all(x.itemsize == 1 for x in arithmetic.dtypes)
        if is_narrow and Way.KERNEL in ways:
            arithmetic = replace(arithmetic, algorithm=Algorithm.PROMOTED)
        if all(
            _is_possible(way, x, _summed(labels, kept), dtype, is_narrow)
            for way, (x, labels), dtype in zip(ways, sides, arithmetic.dtypes, strict=True)
        ):
            yield Scaling(contraction, ways, arithmetic)


def _choices(
    x: Any, labels: Labels, other: Any, other_labels: Labels, out: Labels, wide: np.dtype
) -> list[tuple[Way, np.dtype]]:
    """Each way for an operand, with the dtype that it then has."""
    if GROUP in out:  # A ragged sum takes neither scales nor narrow operands.
        return [(Way.DEQUANTIZE if isinstance(x, Scaled) else Way.NONE, wide)]
    dtypes = [x.dtype, wide] if x.dtype.itemsize == 1 else [x.dtype]
    if not isinstance(x, Scaled):
        return [(Way.NONE, dtype) for dtype in dtypes]
    varying = _varying(x, labels)
    if varying <= {*out, GROUP}:
        # Only a kernel can give an epilogue each group's scale, and it may not be fusable.
        otherwise = [(Way.DEQUANTIZE, wide)] if GROUP in varying else []
        return [*((Way.EPILOGUE, dtype) for dtype in dtypes), *otherwise]
    can_move = varying <= {*other_labels, GROUP} and other.dtype in arithmetics.HALVES
    moved = [(Way.ONTO_OTHER, x.dtype)] if can_move else []
    return [(Way.KERNEL, x.dtype), *moved, (Way.DEQUANTIZE, wide)]


def _is_possible(way: Way, x: Any, summed: Sequence[int], dtype: np.dtype, is_narrow: bool) -> bool:
    """`dtype` is the operand's in the kernel, and `is_narrow` whether both have 8 bits there."""
    if way == Way.KERNEL:
        step = _DEPTH_OF_8_BITS if is_narrow else _DEPTH_OF_WEIGHTS
        is_deep = any(x.block[axis] % step == 0 and x.scale.shape[axis] > 1 for axis in summed)
        is_single = sum(x.shape[axis] > 1 for axis in summed) == 1
        return is_deep and is_single and (is_narrow or dtype.name in WEIGHTS)
    return way != Way.ONTO_OTHER or dtype.name in WEIGHTS


def _varying(x: Scaled, labels: Labels) -> set[int]:
    return {label for label, extent in zip(labels, x.scale.shape, strict=True) if extent > 1}


def _sum_dtype(lhs: Any, rhs: Any) -> np.dtype:
    return arithmetics.at_least_float32(arithmetics.meeting_dtype(lhs.dtype, rhs.dtype, None))


def _summed(labels: Labels, out: Labels) -> list[int]:
    return [axis for axis, label in enumerate(labels) if label not in out]


def _size(x: Any) -> int:
    return math.prod(x.shape)


def _aligned(x: jax.Array, labels: Labels, wanted: Labels) -> jax.Array:
    """The array with its axes where `wanted` has them. Those that `wanted` lacks have size 1."""
    kept = [label for label in labels if label in wanted]
    order = [kept.index(label) for label in wanted if label in kept]
    ordered = jnp.squeeze(x, _summed(labels, wanted)).transpose(order)
    return jnp.expand_dims(ordered, _summed(wanted, labels))
