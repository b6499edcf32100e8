"""Other libraries' kernels, as optional columns: `python -m bench --peers`.

A peer is a module of this package with a function `variants`, `ragged_variants` or both. Each takes
a product and returns a few good configs by name, or raises `Declined`. A peer is imported only when
it is asked for, because jaxgemm installs none of what the peers need.
"""

import importlib
from dataclasses import replace

from bench.baselines import Variant
from bench.gemm import Gemm
from bench.ragged import RaggedGemm

# A run records the versions of these.
PACKAGES = ("torch", "triton", "nvidia-cutlass", "nvidia-cudnn-cu13")
# Each peer's heading in the tables, by the name of its module.
TITLES = {
    "cublas": "cuBLAS",
    "triton": "Triton",
    "pallas": "Pallas",
    "cutlass": "CUTLASS",
    "cudnn": "cuDNN",
}


class Declined(Exception):
    """Says why a peer has no kernel for a product."""


def variants(name: str, gemm: Gemm) -> dict[str, Variant]:
    """Returns what the peer offers for a product, or raises `Declined` if that is nothing."""
    sizes = gemm.m, gemm.n, gemm.k
    plain, kind, function = Gemm(*sizes, gemm.layout, gemm.dtype), "plain", "variants"
    if isinstance(gemm, RaggedGemm):
        plain, kind, function = (
            RaggedGemm(*sizes, experts=gemm.experts),
            "ragged",
            "ragged_variants",
        )
    if replace(gemm, precision=None) != plain:
        raise Declined("it takes only plain products of two arrays")
    if gemm.dtype not in ("bfloat16", "float16", "float32"):
        raise Declined(f"it is not set up for {gemm.dtype}")
    if gemm.precision is not None and not gemm.is_full_float32:
        raise Declined(f"it is not set up for {gemm.precision}")
    try:
        module = importlib.import_module(f"{__name__}.{name}")
        if not hasattr(module, function):
            raise Declined(f"it is not set up for {kind} products")
        found: dict[str, Variant] = getattr(module, function)(gemm)
    except ModuleNotFoundError as error:
        raise Declined(f"{error.name} is not installed") from None
    if not found:
        raise Declined("none of its configs fits the shape")
    return found
