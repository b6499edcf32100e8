"""What the cost model is fitted to: random problems of each kind that users bring."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxgemm
from bench.gemm import Gemm, Product, problem_of
from bench.ragged import RaggedGemm
from bench.symmetric import SymmetricGemm
from tools.fit.records import Case

Range = tuple[int, int]

# Each shape has the ranges of M, N, K and the batch.
_SHAPES: dict[str, tuple[Range, ...]] = {
    "large": ((2000, 16000), (700, 12000), (700, 8000), (1, 1)),
    "middle": ((400, 3000), (400, 3000), (400, 3000), (1, 1)),
    "decode": ((1, 160), (3000, 16000), (3000, 16000), (1, 1)),
    "deep": ((100, 1500), (100, 3000), (8000, 60000), (1, 1)),
    "shallow": ((4000, 16000), (1000, 16000), (32, 800), (1, 1)),
    "short": ((32, 100000), (32, 1000), (16, 160), (1, 1)),
    "batch": ((48, 1000), (48, 1000), (16, 1000), (30, 2000)),
    "any": ((16, 16384), (16, 16384), (16, 16384), (1, 1)),
    "small": ((16, 1000), (16, 1000), (16, 600), (1, 1)),
    "brief": ((16, 16384), (16, 16384), (16, 1024), (1, 1)),
    "tiny": ((2, 48), (2, 48), (2, 48), (1000, 1000000)),
    "tall": ((10000, 4000000), (1, 32), (2, 32), (1, 1)),
    "long": ((1, 32), (1, 32), (10000, 4000000), (1, 1)),
    "narrow": ((500, 30000), (1, 8), (100, 8000), (1, 1)),
}
_USUAL = ("large", "middle", "decode", "deep", "shallow", "short", "batch", "any", "any")
_LAYERS = ("large", "large", "middle", "shallow", "any")
_THIN = ("tiny", "tiny", "tall", "long", "narrow")
_MOST_FLOPS = 1.0e12


@dataclass(frozen=True, kw_only=True)
class _Reducing(Gemm):
    """A product that is stored, and reduced as a loss or the gradient of a bias is."""

    axis: int

    def with_jaxgemm(self, **keywords: Any) -> Product:
        def epilogue(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            wide = x.astype(jnp.float32)
            return x, jax.nn.logsumexp(wide, 1) if self.axis else wide.sum(0)

        return partial(jaxgemm.matmul, transpose_b=self.transpose_b, epilogue=epilogue)


def _ragged(m: int, n: int, k: int, layout: str, batch: int, **fields: Any) -> Gemm:
    experts = 2 ** random.Random(m * n * k).randint(2, 7)
    return RaggedGemm(4 * m, min(n, 4096), min(k, 4096), experts=experts, **fields)


def _symmetric(m: int, n: int, k: int, layout: str, batch: int) -> Gemm:
    return SymmetricGemm(n, n, k, "NT")


def _layer(m: int, n: int, k: int, layout: str, **fields: Any) -> Gemm:
    """Rounds the sizes as a network's are: to a power of two, or a small multiple of one."""

    def rounded(size: int) -> int:
        step = 2 ** max(size.bit_length() - 2 - (size % 3 == 0), 0)
        return step * round(size / step)

    return Gemm(rounded(m), rounded(n), rounded(k), layout, **fields)


@dataclass(frozen=True)
class Kind:
    count: int  # A measurement draws so many problems.
    kernels: int  # They share so many kernels.
    make: Callable[..., Gemm] = Gemm
    shapes: tuple[str, ...] = _USUAL
    layout: str | None = None  # Without one, each seed has its own, since each needs its kernels.
    steps: tuple[int, ...] = (16, 64, 64, 256)  # The sizes are multiples of one of these.
    slowdown: float = 1  # Its flops take so many times longer than those of bfloat16.
    family: str | None = None
    fixed_shape: bool = False  # Whether each problem gets kernels of its own, and so fewer configs.
    most_bytes: float = 600e6


def _of(**fields: Any) -> Callable[..., Gemm]:
    return partial(Gemm, **fields)


_F32, _WEIGHTS = {"dtype": "float32"}, ("decode", "decode", "large", "middle")
KINDS = {
    "aligned": Kind(300, 200, steps=(8, 64, 64, 256)),
    "round": Kind(80, 120, _layer, (*_USUAL, "large", "large"), steps=(16,)),
    "unaligned": Kind(100, 100, steps=(1,)),
    "small": Kind(40, 320, shapes=("small", "small", "short"), steps=(1, 8, 64), fixed_shape=True),
    "brief": Kind(50, 400, shapes=("brief",), steps=(1, 64), fixed_shape=True, most_bytes=20e6),
    "sm80": Kind(60, 25, slowdown=1.6, family="sm80"),
    "tf32": Kind(60, 45, _of(**_F32), slowdown=2),
    "highest": Kind(40, 50, _of(**_F32, precision="highest"), slowdown=5),
    "fma": Kind(50, 20, _of(**_F32, precision="F32_F32_F32"), steps=(1, 16, 64), slowdown=16),
    "thin": Kind(36, 170, _of(**_F32), _THIN, steps=(1,)),
    "thin bfloat16": Kind(10, 50, Gemm, _THIN, steps=(1,)),
    "fp8": Kind(40, 30, _of(storage="e4m3"), layout="NT"),
    "fp8 blocks": Kind(20, 10, _of(storage="e4m3 blocks"), _LAYERS, "NT", (128,)),
    "int8 weights": Kind(30, 22, _of(storage="int8 weights"), _WEIGHTS, steps=(128,)),
    "int4 weights": Kind(30, 25, _of(storage="int4 weights"), _WEIGHTS, "NT", (128,)),
    "activation": Kind(45, 35, _of(layer="bias+GELU"), _LAYERS),
    "gated": Kind(25, 16, _of(layer="SwiGLU"), _LAYERS, slowdown=2),
    "residual": Kind(35, 28, _of(layer="gated residual"), _LAYERS),
    "row reduction": Kind(20, 18, partial(_Reducing, axis=1), _LAYERS, "NT"),
    "column reduction": Kind(20, 18, partial(_Reducing, axis=0), _LAYERS, "NT"),
    "ragged rows": Kind(35, 22, _ragged, ("large", "middle", "decode")),
    "ragged K": Kind(20, 16, partial(_ragged, gradient="rhs"), ("large", "middle")),
    "symmetric": Kind(25, 20, _symmetric, ("large", "middle", "deep")),
}


def case(name: str, seed: int, number: int) -> Case:
    kind, rng = KINDS[name], random.Random(f"{name} {seed} {number}")
    layout = kind.layout or ("NN", "NT", "TN")[seed % 3]

    def size(bounds: Range, step: int = 1) -> int:
        low, high = bounds
        value = low * (high / low) ** rng.random()
        return round(value) if low == 1 else step * math.ceil(value / step - 0.5) or step

    while True:
        *sides, batch = _SHAPES[kind.shapes[number % len(kind.shapes)]]
        step = rng.choice(kind.steps)
        gemm = kind.make(*(size(x, step) for x in sides), layout, batch=size(batch))
        if gemm.flops * kind.slowdown < _MOST_FLOPS and gemm.bytes_moved < kind.most_bytes:
            problem = replace(problem_of(gemm), symmetric=isinstance(gemm, SymmetricGemm))
            return Case(name, problem, kind.family)
