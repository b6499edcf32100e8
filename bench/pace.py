"""How fast a product could run, and how many calls of it make a burst."""

from bench.gemm import Gemm
from jaxgemm.target import TARGETS

_BURST_US = 2000  # A burst is short enough that the card does not throttle.


def limits_us(gemm: Gemm) -> tuple[float, float]:
    """Returns how long an H100 needs at least for the arithmetic, and for the memory traffic."""
    card = TARGETS["h100"]
    arithmetic_us = gemm.flops / card.flops_per_us
    if (
        gemm.real_dtype == "float32"
    ):  # TF32 has half the rate, and more exact products a sixth or less.
        arithmetic_us *= 6 if gemm.precision else 2
    return arithmetic_us, gemm.bytes_moved / card.bytes_per_us


def calls_per_burst(gemm: Gemm) -> int:
    return min(max(round(_BURST_US / max(limits_us(gemm))), 3), 12)
