"""Says which products run on 8 bits, and how many of their values share a scale.

The rule looks at a product alone, and never at what could be fused around it. So a product that
`checkpoint` repeats in the backward pass gives the value that it gave in the forward pass.
"""

from jax import lax

from jaxgemm.dtypes import E4M3, F32, HALVES
from jaxgemm.primitive.spec import GROUP, RAGGED
from jaxgemm.problem import QUANTIZED_BLOCK
from jaxgemm.select import margin
from jaxgemm.settings import Narrowing, Options
from jaxgemm.target import Target
from jaxgemm.transform.accelerate.dequantization import chains
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.narrowing import sensitive

# With fewer multiplications for each element of its three matrices, quantizing those takes a
# product about as long as 8 bits save it.
LEAST_INTENSITY = 512
# A ragged product's copies serve it alone, so each of its groups needs this many.
LEAST_RAGGED_INTENSITY = 1280
# A sum over groups has scales on both sides, with which wgmma saves only half as much time.
_FOR_SUMS_ON_WGMMA = 2
# Beside a result that is this many times as large, a second read of an operand costs little.
_WIDENING = 2

_DEFAULT_PRECISIONS = None, (lax.Precision.DEFAULT, lax.Precision.DEFAULT)


def check(narrowing: Narrowing, card: Target) -> None:
    if narrowing.dtype == E4M3 and not card.multiplies_float8:
        raise ValueError(
            f'quantize="fp8" needs the tensor cores of Ada, Hopper or a later GPU, and {card.name} '
            f'({card.arch}) has none for fp8. Use quantize="int8".'
        )


def objection(dot: Dot, narrowing: Narrowing, card: Target, options: Options) -> str | None:
    """Returns why a dot keeps its precision, if it does."""
    if any(chains.find(x) or x.aval.dtype.itemsize == 1 for x in (dot.lhs, dot.rhs)):
        return "an operand already has 8 bits or fewer"
    if any(x.aval.dtype not in (*HALVES, F32) for x in (dot.lhs, dot.rhs, dot.out)):
        return "only products in bfloat16, float16 and float32 are"
    if dot.precision not in _DEFAULT_PRECISIONS:
        return "it asks for a precision"
    if options.family == "simt" or margin.applies(card, options):
        return "no kernel on 8 bits would be faster"
    reason = _too_ragged(dot, card, options) if dot.sizes else _too_small(dot, options)
    reason = reason or sensitive.reason(dot, narrowing)
    return reason or ("it is symmetric, which halves its arithmetic" if dot.twins else None)


def blocks(dot: Dot, options: Options) -> list[int | None]:
    """Returns for lhs and rhs how much of K a scale serves. None stands for all of it.

    One pass or an epilogue can find the scales of blocks, but the kernel's main loop must apply
    them, and is much slower if both operands have them. A scale for all of K takes a second read.
    """
    if options.batch_invariant:  # Which array is larger depends on M.
        return [QUANTIZED_BLOCK, QUANTIZED_BLOCK]
    if dot.out.size >= _WIDENING * max(dot.lhs.size, dot.rhs.size):
        return [None, None]
    return [QUANTIZED_BLOCK, None] if dot.lhs.size >= dot.rhs.size else [None, QUANTIZED_BLOCK]


def _too_small(dot: Dot, options: Options) -> str | None:
    if options.batch_invariant:  # No choice may depend on M, which any side but K could be.
        is_small = dot.k < QUANTIZED_BLOCK
    elif options.family:
        is_small = min(dot.sides) < QUANTIZED_BLOCK
    else:
        is_small = intensity(*dot.sides) < LEAST_INTENSITY
    return "it is too small to gain" if is_small else None


def _too_ragged(dot: Dot, card: Target, options: Options) -> str | None:
    """Judges a group of the mean size."""
    sides = [x for label, x in dot.extents.items() if label not in (GROUP, RAGGED)]
    if options.batch_invariant or options.family:
        return "it is too small to gain" if min(sides) < QUANTIZED_BLOCK else None
    rows = dot.size(RAGGED) / dot.size(GROUP)
    factor = _FOR_SUMS_ON_WGMMA if GROUP in dot.contraction.out and not card.peaks_with_mma else 1
    is_small = intensity(rows, *sides) < factor * LEAST_RAGGED_INTENSITY
    return "its groups are too small to gain" if is_small else None


def intensity(*sides: float) -> float:
    """Returns the multiplications for each element of the matrices that have these sides."""
    return 1 / sum(1 / side for side in sides)
