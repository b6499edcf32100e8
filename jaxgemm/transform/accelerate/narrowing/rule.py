"""Says which products run on 8 bits.

The rule looks at a product alone, and never at what could be fused around it. So a product that
`checkpoint` repeats in the backward pass gives the value that it gave in the forward pass.
"""

from jax import lax

from jaxgemm.dtypes import E4M3, F32, HALVES
from jaxgemm.epilogue.forms import BLOCK
from jaxgemm.select import margin
from jaxgemm.settings import Narrowing, Options
from jaxgemm.target import Target
from jaxgemm.transform.accelerate.dequantization import chains
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.narrowing import sensitive

# With fewer multiplications for each element of its three matrices, quantizing those takes a
# product about as long as 8 bits save it.
LEAST_INTENSITY = 384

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
    if dot.sizes:
        return "it is ragged"
    reason = _too_small(dot, options) or sensitive.reason(dot, narrowing)
    return reason or ("it is symmetric, which halves its arithmetic" if dot.twins else None)


def _too_small(dot: Dot, options: Options) -> str | None:
    if options.batch_invariant:  # No choice may depend on M, which any side but K could be.
        is_small = dot.k < BLOCK
    elif options.family:
        is_small = min(dot.sides) < BLOCK
    else:
        is_small = 1 / sum(1 / side for side in dot.sides) < LEAST_INTENSITY
    return "it is too small to gain" if is_small else None
