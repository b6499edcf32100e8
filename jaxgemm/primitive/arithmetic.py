"""From a matmul's dtypes and precision to the dtypes and the algorithm of a kernel."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm.problem import ELEMENT_TYPES, FLOAT8, WEIGHTS, Algorithm
from jaxgemm.target import Target

Preset = lax.DotAlgorithmPreset

INT4, INT8, INT32 = map(np.dtype, (jnp.int4, jnp.int8, jnp.int32))
BF16, F16, F32, F64 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64))
HALVES = (BF16, F16)

# So many products of int8 may overflow an int32.
_OVERFLOWING_DEPTH = 2**31 // 128**2

# These round the operands to a dtype.
_ROUNDING = {
    Preset.BF16_BF16_F32: (BF16, Algorithm.FASTEST),
    Preset.F16_F16_F32: (F16, Algorithm.FASTEST),
    Preset.F16_F16_F16: (F16, Algorithm.HALF_SUMS),
    Preset.F32_F32_F32: (F32, Algorithm.FMA),
    Preset.F64_F64_F64: (F64, Algorithm.FMA),
}
# These cut float32 into narrower parts. Operands that fit the listed dtypes are one part already.
_CUTTING = {
    Preset.TF32_TF32_F32: (HALVES, Algorithm.TF32),
    Preset.TF32_TF32_F32_X3: (HALVES, Algorithm.TF32_X3),
    Preset.BF16_BF16_F32_X3: ((BF16,), Algorithm.BF16_X3),
    Preset.BF16_BF16_F32_X6: ((BF16,), Algorithm.BF16_X6),
    Preset.BF16_BF16_F32_X9: ((BF16,), Algorithm.BF16_X9),
}
_OF_FLOAT8 = {
    Preset.ANY_F8_ANY_F8_F32: Algorithm.PROMOTED,
    Preset.ANY_F8_ANY_F8_ANY: Algorithm.PROMOTED,
    Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM: Algorithm.FASTEST,
    Preset.ANY_F8_ANY_F8_ANY_FAST_ACCUM: Algorithm.FASTEST,
}
_OF_ONE_LAYER = (
    Algorithm.HIGHEST,
    Algorithm.BF16_X3,
    Algorithm.BF16_X6,
    Algorithm.BF16_X9,
    Algorithm.TF32_X3,
)


@dataclass(frozen=True)
class Arithmetic:
    """What a kernel multiplies, and how. XLA first converts an operand of another dtype."""

    dtypes: tuple[np.dtype, np.dtype]  # Of lhs and rhs.
    algorithm: Algorithm = Algorithm.FASTEST

    @property
    def accumulator(self) -> np.dtype:
        if self.dtypes == (INT8, INT8) and self.algorithm == Algorithm.FASTEST:
            return INT32
        return F64 if F64 in self.dtypes else F32

    @property
    def needs_one_layer(self) -> bool:
        return self.algorithm in _OF_ONE_LAYER

    def stores(self, wanted: np.dtype) -> np.dtype:
        """The dtype that the kernel writes. If it is not the wanted one, XLA converts it."""
        is_direct = wanted.name in ELEMENT_TYPES and self.accumulator != F64
        return wanted if is_direct else self.accumulator

    def without_int4(self) -> "Arithmetic":
        lhs, rhs = (INT8 if x == INT4 else x for x in self.dtypes)
        return Arithmetic((lhs, rhs), self.algorithm)

    def without_weights(self) -> "Arithmetic":
        half = next((x for x in self.dtypes if x in HALVES), None)
        return self if half is None else Arithmetic((half, half), self.algorithm)

    def without_narrow_floats(self) -> "Arithmetic":
        return Arithmetic((BF16, BF16)) if is_float8(self.dtypes[0]) else self


def of(
    lhs: np.dtype, rhs: np.dtype, out: np.dtype, precision: Any, depth: int, target: Target
) -> Arithmetic | str:
    """Or why no kernel will do. `depth` is the number of products in each sum."""
    if isinstance(precision, lax.DotAlgorithm):
        precision = _preset_like(precision, lhs, rhs) or precision
    uncovered = f"no kernel covers {lhs} x {rhs} -> {out}"
    if any(jnp.issubdtype(x, jnp.complexfloating) for x in (lhs, rhs, out)):
        return uncovered
    if isinstance(precision, Preset | lax.DotAlgorithm) and precision != Preset.DEFAULT:
        found = _by_preset(lhs, rhs, precision, target) if _is_float(out) else None
        return found or f"{uncovered} with the algorithm {precision}"

    if lhs != rhs and not (is_float8(lhs) and is_float8(rhs)):
        # JAX converts unlike operands to the result's dtype. Where that is exact, it can wait.
        lhs, rhs = (x if holds(out, x) else out for x in (lhs, rhs))
    return _by_dtypes(lhs, rhs, out, _is_highest(precision), depth, target) or uncovered


def meeting_dtype(lhs: np.dtype, rhs: np.dtype, precision: Any) -> np.dtype:
    """What a quantized operand is dequantized to, if it must be: the other's, if that is wide."""
    widest = max(lhs, rhs, key=lambda dtype: dtype.itemsize)
    if widest.itemsize == 1:
        return F32 if _is_highest(precision) else BF16
    return widest if jnp.issubdtype(widest, jnp.inexact) else F32


def at_least_float32(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.itemsize >= F32.itemsize else F32


def fitting(precision: Any, lhs: np.dtype, rhs: np.dtype) -> Any:
    """A preset for float8 says nothing of the other products that come of it, as gradients do."""
    return (
        None if precision in _OF_FLOAT8 and not (is_float8(lhs) and is_float8(rhs)) else precision
    )


def holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide == narrow or narrow == np.bool_:
        return True
    if wide == np.bool_ or (_is_float(narrow) and not _is_float(wide)):
        return False
    if _is_float(narrow):
        outer, inner = jnp.finfo(wide), jnp.finfo(narrow)
        reaches = outer.maxexp >= inner.maxexp and outer.minexp <= inner.minexp
        return reaches and outer.nmant >= inner.nmant
    values = jnp.iinfo(narrow)
    if _is_float(wide):
        return max(values.max, -values.min) <= 2 ** (jnp.finfo(wide).nmant + 1)
    return jnp.iinfo(wide).min <= values.min and values.max <= jnp.iinfo(wide).max


def is_float8(dtype: np.dtype) -> bool:
    return dtype.name.startswith("float8")


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _is_highest(precision: Any) -> bool:
    """Like XLA, this serves both operands as the more demanding one asks."""
    return isinstance(precision, tuple) and lax.Precision.HIGHEST in precision


def _by_dtypes(
    lhs: np.dtype, rhs: np.dtype, out: np.dtype, is_highest: bool, depth: int, target: Target
) -> Arithmetic | None:
    if holds(INT8, lhs) and holds(INT8, rhs) and out != np.bool_:
        wraps = not _is_float(out) and out.itemsize <= INT32.itemsize
        if wraps or depth < _OVERFLOWING_DEPTH:
            return Arithmetic((INT8, INT8))
    if not _is_float(out):
        return None
    if F64 in (lhs, rhs, out):
        return Arithmetic((F64, F64), Algorithm.FMA)
    if is_float8(lhs) and is_float8(rhs):
        return _of_float8(lhs, rhs, Algorithm.PROMOTED, target)
    if narrow := _in_16_bits(lhs, rhs, HALVES):
        return narrow
    if not (holds(F32, lhs) and holds(F32, rhs)):
        return None
    is_exact = not is_highest or _each_fits(lhs, rhs, HALVES)  # TF32 holds both kinds of half.
    return Arithmetic((F32, F32), Algorithm.FASTEST if is_exact else Algorithm.HIGHEST)


def _by_preset(lhs: np.dtype, rhs: np.dtype, preset: Any, target: Target) -> Arithmetic | None:
    if preset in _ROUNDING:
        dtype, algorithm = _ROUNDING[preset]
        if algorithm == Algorithm.FASTEST:
            return _against(dtype, lhs, rhs)
        return Arithmetic((dtype, dtype), algorithm)
    if preset in _CUTTING:
        whole, algorithm = _CUTTING[preset]
        is_whole = _each_fits(lhs, rhs, whole)
        wide = Arithmetic((F32, F32), Algorithm.FASTEST if is_whole else algorithm)
        return _in_16_bits(lhs, rhs, whole) or wide
    if preset in _OF_FLOAT8 and is_float8(lhs) and is_float8(rhs):
        return _of_float8(lhs, rhs, _OF_FLOAT8[preset], target)
    return None


def _of_float8(
    lhs: np.dtype, rhs: np.dtype, algorithm: Algorithm, target: Target
) -> Arithmetic | None:
    if target.multiplies_float8 and lhs.name in FLOAT8 and rhs.name in FLOAT8:
        return Arithmetic((lhs, rhs), algorithm)
    return _in_16_bits(lhs, rhs, HALVES)


def _in_16_bits(lhs: np.dtype, rhs: np.dtype, halves: tuple[np.dtype, ...]) -> Arithmetic | None:
    """None unless one of these dtypes holds both operands."""
    exact = (_against(x, lhs, rhs) for x in halves if holds(x, lhs) and holds(x, rhs))
    return next(exact, None)


def _each_fits(lhs: np.dtype, rhs: np.dtype, dtypes: tuple[np.dtype, ...]) -> bool:
    return all(any(holds(wide, x) for wide in dtypes) for x in (lhs, rhs))


def _against(half: np.dtype, lhs: np.dtype, rhs: np.dtype) -> Arithmetic:
    """Both operands become `half`, but for one that the kernel can expand itself."""
    if rhs.name in WEIGHTS:
        return Arithmetic((half, rhs))
    return Arithmetic((lhs if lhs.name in WEIGHTS else half, half))


def _preset_like(algorithm: lax.DotAlgorithm, lhs: np.dtype, rhs: np.dtype) -> Preset | None:
    """The preset that means the same for these operands."""
    *_, lhs_parts, rhs_parts, operations, is_imprecise = algorithm
    dtypes = tuple(np.dtype(x) for x in algorithm[:3])
    if (lhs_parts, rhs_parts, operations) != (1, 1, 1):
        return None
    if dtypes == (lhs, rhs, F32) and is_float8(lhs) and is_float8(rhs):
        return Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM if is_imprecise else Preset.ANY_F8_ANY_F8_F32
    alike = (p for p, (x, _) in _ROUNDING.items() if dtypes == (x, x, p.accumulation_type))
    return next(alike, None)
