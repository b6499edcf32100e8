"""One small case for each kind of kernel, and for each pass before or after one."""

from dataclasses import replace

import jax.numpy as jnp

from jaxgemm.kernels import simt, tiny
from tests.kernels import test_cluster_split, test_quick, test_symmetric
from tests.kernels.backends import Emulator
from tests.kernels.cases import Case, Kernel
from tests.kernels.catalogue import hopper, ragged
from tests.kernels.choices import Choice, Unforced
from tests.kernels.epilogues import REDUCING, ROUNDED
from tests.kernels.gathered import Gathered
from tests.kernels.in_blocks import InBlocks
from tests.kernels.operands import INEXACT, WHOLE
from tests.kernels.quantizing import Quantizing
from tests.kernels.symmetric import Symmetric
from tests.quantizing_pass import E4M3, E5M2, FOUR, INT8, TILES, Pass
from tests.stress.backends import Sanitized, kernels_lowered


def _on_cuda_cores(config, layout="NN"):
    return Kernel(config, layout, "f32", "f32", "F32_F32_F32")


def _highest(data):
    return Case(
        Kernel(Unforced("sm90"), "NN", "f32", "f32", "highest"), 72, 88, 520, data=data, clusters=0
    )


def _in_three(kind, layout):
    kernel = Kernel(Choice(kind, 0), layout, "f32", "f32", "highest")
    return Case(kernel, 136, 132, 1040, data="patchy", tries_three=True)


def _fused(family, operation, epilogue):
    kernel = Kernel(Unforced(family))
    return Case(kernel, 72, 88, 136, clusters=0, epilogue=epilogue, operation=operation)


def _weights(family, layout, dtype, block, entries):
    kernel = Kernel(Choice(family, 0), layout, dtype, "f32", None, (None, block), entries)
    return Case(kernel, 19, 160, 288)


def _quantizing(kernel, narrow="e4m3", shape=(264, 272, 256), **fields):
    return Quantizing(kernel, *shape, epilogue="residual", narrow=narrow, **fields)


_IN_BLOCKS = Kernel(hopper(128, 128), "NT", "e4m3", "bf16", None, ((1, 128), None))
_INT8_IN_BLOCKS = Kernel(Choice("sm80", -1), "NT", "i8", "f32", blocks=((1, 128), (WHOLE, 1)))
_SLICED = next(config for config in tiny.CONFIGS if config.sliced)

KINDS = {
    **test_quick.CASES,
    "sm80-split": Case(test_quick.SM80.but(splits=2), 40, 72, 264, epilogue="int8 affine"),
    "sm80-highest": Case(Kernel(Choice("sm80", 0), "NN", "f32", "f32", "highest"), 67, 45, 203),
    "sm80-gated": _fused("sm80", "gated_matmul", "silu"),
    "sm80-rounded": _fused("sm80", "matmul", "remainder"),
    "sm80-ragged": ragged("sm80"),
    "sm80-ragged-gradient": ragged("sm80", gradient=True),
    "sm90-split": Case(test_quick.PINGPONG.but(splits=2), 40, 72, 264, epilogue="int8 affine"),
    # With unaligned rows, racecheck would not see that one lane's arrival stands for its warp's.
    "sm90-cluster-split": test_cluster_split.CASES["staged input"],
    "sm90-last-wave": test_cluster_split.CASES["last wave"],
    "sm90-widest": Case(Kernel(hopper(128, 320, (2, 1))), 264, 328, 264),
    "sm90-fp8": Case(Kernel(Choice("sm90", 0), "NT", "e4m3", "f32"), 72, 88, 304),
    "sm80-zero-points": _weights("sm80", "NT", "bf16*u4", (32, 1), "f16-i8"),
    "sm90-zero-points": _weights("sm90", "NT", "bf16*u4", (128, 1), "f16-i8"),
    "sm90-fp8-weights": _weights("sm90", "NN", "bf16*e4m3", (128, 128), "f32"),
    "sm90-fp4-weights": _weights("sm90", "NT", "bf16*f4", (16, 1), "e4m3"),
    "sm90-runs-of-integers": _weights("sm90 mma", "NT", "bf16*u4", (128, 1), "f16-i8"),
    "sm90-runs-of-floats": _weights("sm90 mma", "NT", "bf16*f4", (32, 1), "e8m0"),
    "sm90-highest-fading": _highest("fading"),
    "sm90-highest-huge": _highest("huge"),
    "sm90-highest-patchy": _in_three("sm90 cluster_m", "NN"),
    "sm80-highest-patchy": _in_three("sm80", "TT"),
    "sm90-gated": _fused("sm90", "gated_matmul", "silu"),
    "sm90-rounded": _fused("sm90", "matmul", "remainder"),
    "sm90-ragged": ragged("sm90 cooperative", epilogue="mixed"),
    "sm90-ragged-reduced": ragged("sm90 pingpong", epilogue="columns only reduced"),
    "sm90-split-reduced": Case(
        test_quick.PINGPONG.but(splits=2), 40, 72, 264, epilogue="row statistics"
    ),
    "sm90-ragged-offset": ragged("sm90 cooperative", skipped=37),
    "sm90-ragged-transposed": ragged("sm90 transposed"),
    "sm90-ragged-gradient": ragged("sm90 pingpong", gradient=True),
    "sm90-dynamic-pingpong": Case(test_quick.TRANSPOSED.but(dynamic=True, splits=2), 131, 171, 331),
    "sm90-dynamic-ragged": ragged("sm90 dynamic"),
    "sm80-gathered": Gathered.of(ragged("sm80"), mode="fill"),
    "sm80-gathered-gradient": Gathered.of(ragged("sm80", gradient=True), sides="ab"),
    "sm90-gathered": Gathered.of(ragged("sm90 cluster_m", epilogue="mixed"), mode="fill"),
    "sm90-gathered-transposed": Gathered.of(ragged("sm90 transposed")),
    "sm90-gathered-gradient": Gathered.of(ragged("sm90 pingpong", gradient=True), sides="b"),
    "sm80-int8-blocks": Case(_INT8_IN_BLOCKS, 72, 88, 656),
    "sm80-ragged-blocks": InBlocks.of("sm80", -1, "i8"),
    "sm90-ragged-blocks": InBlocks.of("sm90 cluster_n"),
    "sm90-gathered-fp8": Gathered.of(
        ragged("sm90", dtype="e4m3", out="f32", blocks=((1, WHOLE), (128, 1)), layout="NT", k=288)
    ),
    "sm80-symmetric": Symmetric.of(test_symmetric.AMPERE, 200, 72, epilogue="residual"),
    "sm90-symmetric": Symmetric.of(test_symmetric.PINGPONG, 456, 72, epilogue="residual"),
    "sm80-quantizing": _quantizing(Kernel(Unforced("sm80")), "i8"),
    "sm90-quantizing": _quantizing(_IN_BLOCKS),
    "sm90-quantizing-unaligned": _quantizing(_IN_BLOCKS, shape=(267, 277, 256)),
    "sm90-quantizing-pingpong": _quantizing(Kernel(hopper(128, 128, pingpong=True))),
    "sm90-quantizing-ragged": _quantizing(
        Kernel(hopper(128, 128)), operation="ragged_dot", groups=(70, 0, 131, 5)
    ),
    "quantize": Pass((2, 256, 384), jnp.bfloat16, E4M3, FOUR),
    "quantize-cast": Pass((200, 376), jnp.float32, INT8, (TILES, *FOUR), is_cast=True),
    "quantize-unaligned": Pass((251, 373), jnp.float32, E5M2, FOUR),
    "simt": Case(_on_cuda_cores(simt.CONFIGS[2]), 72, 88, 136),
    "simt-unaligned": Case(
        _on_cuda_cores(simt.CONFIGS[2], "TT"), 67, 77, 75, epilogue="int8 affine"
    ),
    "simt-reduced": Case(_on_cuda_cores(simt.CONFIGS[2]), 72, 88, 40, epilogue="row statistics"),
    "simt-ragged": ragged("simt", dtype="f32"),
    "tiny-batch": Case(_on_cuda_cores(tiny.CONFIGS[0]), 3, 5, 3, (700,), (700,)),
    "tiny-long-k": Case(_on_cuda_cores(replace(_SLICED, splits=2)), 4, 4, 3000),
    "tiny-carried": Case(Kernel(_SLICED, "NN", "f32", "f32", "highest"), 70, 1, 300),
}


def check(name, settings):
    with kernels_lowered() as figures:
        KINDS[name].check(Emulator() if settings.dry else Sanitized())
    return figures


def enlarged(case):
    """The same kind of kernel on the whole GPU, with several tiles for each block.

    Normal data makes the bits depend on the order of each sum.
    """
    if isinstance(case, Pass):
        return replace(case, shape=(*case.shape[:-2], *(size + 4096 for size in case.shape[-2:])))
    case = replace(case, clusters=0)
    if case.groups:
        groups = tuple(23 * size for size in case.groups)
        return replace(case, m=23 * case.m, n=case.n + 512, k=case.k + 256, groups=groups)
    if case.data not in INEXACT and case.epilogue not in ROUNDED | REDUCING:
        case = replace(case, data="normal")
    if isinstance(case.kernel.config, Choice):
        case = replace(case, kernel=case.kernel.but(number=None))
    if case.a_batch:
        batch = 100 * case.a_batch[0]
        return replace(case, a_batch=(batch, *case.a_batch[1:]), b_batch=(batch, *case.b_batch[1:]))
    if isinstance(case.kernel.config, tiny.TinyConfig):
        return replace(case, kernel=case.kernel.but(splits=64), k=100 * case.k)
    return replace(case, m=case.m + 1536, n=case.n + 1536, k=case.k + 256)
