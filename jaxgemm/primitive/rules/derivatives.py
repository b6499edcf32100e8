"""Forward and reverse derivatives: JAX's own of the epilogue, over those of plain products."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import ad

from jaxgemm.dtypes import BF16, HALVES, INT4, INT8
from jaxgemm.primitive import jaxprs
from jaxgemm.primitive.arithmetic import dequantized_dtype
from jaxgemm.primitive.core import bind_fused, contraction_of, matmul_p
from jaxgemm.primitive.epilogue import Epilogue
from jaxgemm.primitive.operands import Operands
from jaxgemm.primitive.rules import bias, bilinear
from jaxgemm.primitive.scaled import Scaled, any_scaled


def jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, epilogue: Epilogue | None, **params: Any
) -> tuple[list[Any], list[Any]]:
    operands, dots = (Operands.of(x, epilogue, params["blocks"]) for x in (primals, tangents))
    if epilogue is None:
        (out,) = matmul_p.bind(*primals, epilogue=None, **params)
        factors = operands.lhs, *operands.rhs, dots.lhs, *dots.rhs
        params["sizes"] = operands.sizes
        dot = bilinear.tangent(*factors, **params) if _is_inexact(out) else None
        return [out], [_zero(out) if dot is None else dot]
    if not any(map(_is_inexact, epilogue.jaxpr.out_avals)):
        results = matmul_p.bind(*primals, epilogue=epilogue, **params)
        return results, [*map(_zero, results)]
    return _fused_jvp(operands, dots, epilogue, params)


def _fused_jvp(
    primals: Operands, tangents: Operands, epilogue: Epilogue, params: dict[str, Any]
) -> tuple[list[Any], list[Any]]:
    dtype = _working_dtype(primals.lhs, primals.rhs[0], epilogue, params)
    plain = params | {"dtype": dtype, "sizes": primals.sizes}
    product_dots = [
        bilinear.tangent(primals.lhs, rhs, tangents.lhs, rhs_dot, **plain)
        for rhs, rhs_dot in zip(primals.rhs, tangents.rhs, strict=True)
    ]
    all_dots = [*product_dots, *(None if isinstance(x, ad.Zero) else x for x in tangents.extra)]
    dots = {i: x for i, x in enumerate(all_dots) if x is not None and _is_inexact(x)}

    # The kernel writes only those products that the derivative turns out to read.
    derivative, closure = _derivative(epilogue, dtype, dots)
    derivative, used = jaxprs.prune(derivative, [True] * len(derivative.out_avals))
    results, saved = _also_saving(primals, epilogue, used[: epilogue.products], dtype, params)
    others = compress([*primals.extra, *dots.values(), *closure], used[epilogue.products :])
    # Otherwise, reverse mode would keep the derivative's float32 intermediates for the way back.
    result_dots = iter(jax.checkpoint(jaxpr_as_fun(derivative), prevent_cse=False)(*saved, *others))
    return results, [next(result_dots) if _is_inexact(x) else _zero(x) for x in results]


def _derivative(
    epilogue: Epilogue, dtype: np.dtype, dots: dict[int, Any]
) -> tuple[ClosedJaxpr, list[Any]]:
    """The epilogue's derivative as a jaxpr, and the arrays that it closes over.

    It takes the epilogue's inputs, then the tangents in `dots`, which are keyed by their input's
    index. Products and their tangents come in `dtype`. It gives the inexact results' tangents.
    """
    avals: list[Any] = epilogue.jaxpr.in_avals
    function = bias.with_rounded_tangent(epilogue, dtype)

    def push_forward(*flat: Any) -> list[Any]:
        def widened(index: int, x: Any) -> Any:
            return x.astype(avals[index].dtype) if index < epilogue.products else x

        inputs = {i: widened(i, x) for i, x in enumerate(flat[: len(avals)])}
        input_dots = {i: widened(i, x) for i, x in zip(dots, flat[len(avals) :], strict=True)}

        def of_moving(moving: dict[int, Any]) -> list[Any]:
            return [*filter(_is_inexact, function(*(inputs | moving).values()))]

        return jax.jvp(of_moving, [{i: inputs[i] for i in dots}], [input_dots])[1]

    rounded = [x.update(dtype=dtype) if i < epilogue.products else x for i, x in enumerate(avals)]
    return jaxprs.trace(push_forward, [*rounded, *map(jax.typeof, dots.values())])


def _also_saving(
    operands: Operands,
    epilogue: Epilogue,
    wanted: Sequence[bool],
    dtype: np.dtype,
    params: dict[str, Any],
) -> tuple[list[Any], list[Any]]:
    """The results, and the wanted products in `dtype`, all from one kernel."""

    def extended(*inputs: Any) -> list[Any]:
        return [*epilogue(*inputs), *(x.astype(dtype) for x in compress(inputs, wanted))]

    ranks = bilinear.ndim(operands.lhs), bilinear.ndim(operands.rhs[0])
    contraction = contraction_of(*ranks, params)
    results = bind_fused(contraction, operands, extended, in_place=epilogue.in_place, **params)
    count = len(epilogue.jaxpr.out_avals)
    return results[:count], results[count:]


def transpose(
    cotangents: Sequence[Any], *flat: Any, epilogue: Epilogue | None, **params: Any
) -> list[Any]:
    if all(isinstance(x, ad.Zero) for x in cotangents):
        return [None] * len(flat)
    operands = Operands.of(flat, epilogue, params["blocks"])
    params["sizes"] = operands.sizes
    have_linear_parts = [_has_linear_part(x) for x in (operands.lhs, *operands.rhs)]
    if epilogue is None and not any(have_linear_parts):
        pair = bilinear.transpose(cotangents[0], operands.lhs, operands.rhs[0], **params)
        return pair + [None] * (len(flat) - len(pair))

    # Only `linear_transpose` gets here: of a linear epilogue, such as `gemm`'s, or of a scale.
    linear = {i: x.aval for i, x in enumerate(flat) if ad.is_undefined_primal(x)}
    nonzero = [not isinstance(x, ad.Zero) and _is_inexact(x) for x in cotangents]

    def unfused(given: dict[int, Any]) -> list[Any]:
        arrays = [given.get(i, x) for i, x in enumerate(flat)]
        lhs, rhs, extra, _ = Operands.of(arrays, epilogue, params["blocks"])
        dtype = _working_dtype(lhs, rhs[0], epilogue, params) if epilogue else params["dtype"]
        pairs = zip([lhs, *rhs], have_linear_parts, strict=True)
        lhs, *rhs = (x.astype(np.float32) if is_linear else x for x, is_linear in pairs)
        plain = params | {"dtype": dtype, "config": None}
        products = [bilinear.product(lhs, x, **plain).astype(params["dtype"]) for x in rhs]
        return [*compress(epilogue(*products, *extra) if epilogue else products, nonzero)]

    (gradients,) = jax.linear_transpose(unfused, linear)([*compress(cotangents, nonzero)])
    return [gradients.get(i) for i in range(len(flat))]


def _working_dtype(lhs: Any, rhs: Any, epilogue: Epilogue, params: dict[str, Any]) -> np.dtype:
    """The dtype of saved products and their tangents. 16 bits keep backward products 16-bit."""
    results: list[Any] = [*filter(_is_inexact, epilogue.jaxpr.out_avals)]
    if any(x.dtype.itemsize > 2 for x in results):
        return params["dtype"]
    if any_scaled(lhs, rhs):
        dtype = dequantized_dtype(lhs.dtype, rhs.dtype, params["precision"])
    elif {lhs.dtype, rhs.dtype} <= {BF16, INT8, INT4} and BF16 in (lhs.dtype, rhs.dtype):
        dtype = BF16  # Unlike float16, it has the range for unscaled sums of such weights.
    else:
        dtype = lhs.dtype if lhs.dtype == rhs.dtype else params["dtype"]
    return dtype if dtype in HALVES else params["dtype"]


def _has_linear_part(x: Any) -> bool:
    """Whether it is a quantized operand whose values or scale are being transposed."""
    return isinstance(x, Scaled) and any(map(ad.is_undefined_primal, (x.values, x.scale)))


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def _zero(x: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())
