"""What jaxgemm is compared with. Of several variants of a product, the fastest counts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxgemm
from bench import block_gemm, machine, pytorch
from bench.gemm import Gemm, Product
from bench.groups import Against, Group, Row
from bench.ours import compile_ours
from bench.ragged import RaggedGemm
from bench.storage import Operand, decode
from jaxgemm.runtime import direct, timing

# A baseline takes sets of operands. It returns a call that rotates through them, and its result for
# the first set. That is None if the call computes something else, and only sets the pace.
Baseline = Callable[[Sequence[Sequence[Operand]]], tuple[timing.Call, Any]]
Variant = Callable[[Gemm], Baseline]  # A variant compiles a baseline.

_XLA_PRECISIONS: dict[str | None, str | None] = {
    "F32_F32_F32": "highest",  # That is how a user gets cuBLAS on the CUDA cores.
    "F16_F16_F16": None,  # XLA refuses it.
    "ANY_F8_ANY_F8_F32_FAST_ACCUM": None,  # With it, XLA widens the operands first.
}
# Each of Triton's configs on `mma.sync` is a tile's M, N and K, the warps and the stages.
_TRITON_MMA = (
    (128, 256, 64, 8, 3),
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 3),
    (128, 128, 64, 4, 3),
    (128, 128, 32, 4, 4),
)


def of_row(row: Row, group: Group) -> dict[str, Variant]:
    match row.against:
        case Against.NOTHING:
            return {}
        case Against.TORCH:
            return {"torch._grouped_mm": _grouped_mm}
        case Against.BALANCED:
            return {"einsum on equal groups": _balanced}
        case Against.FORWARD:
            return {"jaxgemm, forward": functools.partial(_our_forward, options=group.options)}
        case Against.TRITON_MMA:
            return {f"Triton {x}": functools.partial(_triton_mma, x) for x in _TRITON_MMA}
        case Against.BLOCK_API:
            return {"block_gemm.cuh": _block_gemm}
    return {"jaxgemm": _our_default} if group.against_default else variants(row.gemm)


def variants(gemm: Gemm) -> dict[str, Variant]:
    """Returns the variants of a row with the usual baseline."""
    if isinstance(gemm, RaggedGemm):
        return {"lax.ragged_dot": _matmul}
    if gemm.storage is None:
        return {"jnp.matmul": _matmul}
    if gemm.storage == "e4m3 blocks":  # XLA has no such kernel for Hopper.
        return {"torch._scaled_mm": _scaled_mm}
    if all(x.block is None for x in gemm.formats):
        return {"lax.dot": _scale_product}
    if any(x.has_scales_along_k for x in gemm.formats):
        return {"dequantize, jnp.matmul": _dequantize}
    return {"dequantize, jnp.matmul": _dequantize, "lax.dot, scale": _scale_product}


def counterpart(gemm: Gemm) -> Gemm:
    """Returns the product that the baseline computes."""
    return replace(gemm, precision=_XLA_PRECISIONS.get(gemm.precision, gemm.precision))


def of_jax(gemm: Gemm, product: Product) -> Baseline:
    with gemm.dtypes_enabled():
        return of_compiled(jax.jit(product).lower(*gemm.operands).compile())


def of_compiled(product: Product) -> Baseline:
    return lambda operand_sets: (timing.Call(product, *operand_sets), product(*operand_sets[0]))


def _our_forward(gemm: Gemm, options: Mapping[str, Any]) -> Baseline:
    assert isinstance(gemm, RaggedGemm)
    forward = compile_ours(gemm.forward, options).product
    return lambda sets: (timing.Call(forward, *[(a, b, sizes) for a, b, _, sizes in sets]), None)


def _balanced(gemm: Gemm) -> Baseline:
    """Gives each group as many rows, which makes an ordinary batch of them."""
    assert isinstance(gemm, RaggedGemm) and gemm.gradient != "lhs"

    def product(a: jax.Array, b: jax.Array, *rest: jax.Array) -> jax.Array:
        rows = a.reshape(len(b), -1, gemm.k)
        return rows.mT @ rest[0].reshape(len(b), -1, gemm.n) if gemm.gradient else rows @ b

    compiled = jax.jit(product).lower(*gemm.operands).compile()
    return lambda sets: (timing.Call(compiled, *sets), None)


def _our_default(gemm: Gemm) -> Baseline:
    return of_compiled(compile_ours(gemm, {}).product)


def _grouped_mm(gemm: Gemm) -> Baseline:
    assert (gemm.layout, gemm.dtype) == ("NN", "bfloat16"), "PyTorch has one kernel for bfloat16"
    return pytorch.grouped


def _triton_mma(fields: tuple[int, int, int, int, int], gemm: Gemm) -> Baseline:
    from bench.peers import triton  # jaxgemm installs neither PyTorch nor Triton.

    config = triton.Config(*fields)
    ptx = triton.compiled(config, gemm).asm["ptx"]
    if "wgmma" in ptx or "mma.sync" not in ptx:
        raise RuntimeError("Triton did not keep to mma.sync")
    return triton.variant(config, gemm)


def _block_gemm(gemm: Gemm) -> Baseline:
    """The timed call takes flat operands and has a flat result, so XLA adds nothing to it."""
    card = machine.card()
    launch = block_gemm.launch(gemm, card.arch)
    if card.shared_bytes < launch.shared_bytes:
        raise RuntimeError(f"the kernel needs more shared memory than {card.name} has")
    a, b, c = (jax.ShapeDtypeStruct((x.size,), x.dtype) for x in (*gemm.operands, gemm.result))
    product = jax.jit(direct.as_function([launch], c)).lower(a, b).compile()

    def baseline(sets: Sequence[Sequence[Operand]]) -> tuple[timing.Call, Any]:
        call = timing.Call(product, *[(a.ravel(), b.ravel()) for a, b in sets])
        return call, call().reshape(gemm.result.shape)

    return baseline


def _matmul(gemm: Gemm) -> Baseline:
    return of_jax(gemm, gemm.with_jnp())


def _dequantize(gemm: Gemm) -> Baseline:
    matmul = gemm.with_jnp()
    return of_jax(gemm, lambda a, b: matmul(decode(a, gemm.dtype), decode(b, gemm.dtype)))


def _scale_product(gemm: Gemm) -> Baseline:
    """Multiplies the stored values, and then the product by any scales."""

    def product(a: Operand, b: Operand) -> jax.Array:
        values, scales = [], []
        for x, transposed in ((a, gemm.transpose_a), (b, gemm.transpose_b)):
            x = jax.tree.map(jnp.transpose, x) if transposed else x
            quantized = isinstance(x, jaxgemm.Quantized)
            values.append(x.values if quantized else x)
            scales += [x.scale] if quantized else []
        # Tensor cores mix the two kinds of fp8, and nothing else.
        widest = max((x.dtype for x in values), key=lambda dtype: dtype.itemsize)
        lhs, rhs = (x.astype(widest) if widest.itemsize > 1 else x for x in values)
        out = lax.dot(lhs, rhs, precision=gemm.precision, preferred_element_type=gemm.dtype)
        for scale in scales:
            out *= scale.astype(out.dtype)
        return out

    return of_jax(gemm, product)


def _scaled_mm(gemm: Gemm) -> Baseline:
    assert (gemm.layout, gemm.dtype) == ("NT", "bfloat16"), "cuBLAS needs stored rows along K"
    return pytorch.block_scaled
