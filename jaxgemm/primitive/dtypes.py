"""Names for the dtypes that kernels take, and how dtypes compare."""

import jax.numpy as jnp
import numpy as np

INT4, INT8, INT32 = map(np.dtype, (jnp.int4, jnp.int8, jnp.int32))
BF16, F16, F32, F64 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64))
HALVES = (BF16, F16)


def holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide == narrow or narrow == np.bool_:
        return True
    if wide == np.bool_ or (is_float(narrow) and not is_float(wide)):
        return False
    if is_float(narrow):
        outer, inner = jnp.finfo(wide), jnp.finfo(narrow)
        reaches = outer.maxexp >= inner.maxexp and outer.minexp <= inner.minexp
        return reaches and outer.nmant >= inner.nmant
    values = jnp.iinfo(narrow)
    if is_float(wide):
        return max(values.max, -values.min) <= 2 ** (jnp.finfo(wide).nmant + 1)
    return jnp.iinfo(wide).min <= values.min and values.max <= jnp.iinfo(wide).max


def is_float8(dtype: np.dtype) -> bool:
    return dtype.name.startswith("float8")


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def at_least_float32(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.itemsize >= F32.itemsize else F32
