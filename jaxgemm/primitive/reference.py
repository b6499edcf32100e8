"""What the primitive means, in plain JAX. It gives the result types, and is the XLA fallback."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm.dtypes import C64, F32, at_least_float32
from jaxgemm.primitive import groups
from jaxgemm.primitive.arithmetic import applicable_precision, dequantized_dtype
from jaxgemm.primitive.quantization import dequantized
from jaxgemm.primitive.spec import Labels, Operands, Side, Spec
from jaxgemm.problem import Role


def reference(*flat: jax.Array, spec: Spec, on_cpu: bool = False) -> list[jax.Array]:
    """Computes a call. For a CPU, bfloat16 and dequantized factors are multiplied in float32.

    In some layouts XLA's CPU backend cannot multiply bfloat16 into float32, and widening is exact.
    Nor does a CPU gain anything by rounding a dequantized factor to 16 bits.
    """
    operands = spec.name(flat)
    factors = operands.having(Role.FACTOR)
    if spec.is_quantized:
        dtype = dequantized_dtype(factors.lhs.dtype, factors.rhs.dtype, spec.precision)
        dtype = at_least_float32(dtype) if on_cpu else dtype
        spec = replace(spec, precision=applicable_precision(spec.precision, dtype, dtype))
        wide = {factors.slot(Role.FACTOR, x): dequantized(operands, x, dtype) for x in Side}
        factors = Operands(wide)
    elif on_cpu:
        factors = factors.map(lambda x: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x)
    products = [_product(spec, x) for x in operands.updated(factors).by_product()]
    return spec.epilogue(*products, *operands.inputs) if spec.epilogue else products


def _product(spec: Spec, operands: Operands[jax.Array]) -> jax.Array:
    if not spec.contraction.is_ragged:
        return _dense_product(spec, operands.lhs, operands.rhs)
    dense, sharding = partial(_dense_product, replace(spec, out_sharding=None)), spec.out_sharding
    product = partial(groups.product, spec.contraction, dense)
    if sharding is not None and sharding.mesh.explicit_axes:
        product = jax.sharding.auto_axes(
            product, axes=sharding.mesh.explicit_axes, out_sharding=sharding
        )
    return product(operands)


def _dense_product(spec: Spec, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    dimension_numbers, permutation = spec.contraction.as_dot_general()
    is_real_part = (lhs.dtype, rhs.dtype, spec.dtype) == (C64, C64, F32)  # cuBLAS has no such dot.
    product = lax.dot_general(
        lhs,
        rhs,
        dimension_numbers,
        # None would mean the default of now, not of when the matmul was traced.
        precision=spec.precision or lax.Precision.DEFAULT,
        preferred_element_type=C64 if is_real_part else spec.dtype,
        out_sharding=spec.out_sharding and _before_transpose(permutation, spec.out_sharding),
    )
    return lax.transpose(product.real if is_real_part else product, permutation)


def _before_transpose(permutation: Labels, sharding: jax.NamedSharding) -> jax.NamedSharding:
    """Returns the sharding that a transpose turns into this one."""
    axes = dict(zip(permutation, sharding.spec.partitions, strict=False))
    partitions = [axes.get(axis) for axis in range(len(permutation))]
    return sharding.update(spec=sharding.spec.update(partitions=partitions))
