"""The gradient of a ragged product's weights on 8 bits: each group's `lhs[rows].T @ rhs[rows]`.

The tensor cores read 8 bits only along K, which here runs down the rows, and a scale serves a whole
block of K. So each group's rows are padded with zeros to whole blocks as they are quantized. No
block, and so no scale, then belongs to two groups.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm.epilogue.forms import Form
from jaxgemm.ops.product import Product
from jaxgemm.primitive import groups, quantizing
from jaxgemm.primitive.spec import GROUP, GROUP_SIZES, RAGGED, Operands, Side, Slot, Spec
from jaxgemm.problem import GROUP_BLOCK, Role
from jaxgemm.settings import Options

_M, _N, _WITHIN = range(3)
_BY_COLUMN = Form((GROUP_BLOCK, 1), transposed=True)


class Padding(NamedTuple):
    """Where the rows lie once each group is padded to whole blocks."""

    rows: jax.Array  # Each place has the number of a row, or one past the last row if it is zeros.
    sizes: jax.Array  # These count each group's blocks.


class Blocks(NamedTuple):
    """An operand's padded columns."""

    values: jax.Array  # The shape is (columns, blocks, GROUP_BLOCK).
    scale: jax.Array  # The shape is (columns, blocks, 1).


def most_blocks(rows: int, count: int) -> int:
    """Returns how many blocks so many groups can fill. Each that has a row may end in a new one."""
    return (rows + (GROUP_BLOCK - 1) * min(count, rows)) // GROUP_BLOCK


def padding(sizes: jax.Array, rows: int) -> Padding:
    edges = groups.edges_of(Operands({GROUP_SIZES: sizes}), rows)
    counts = -(-jnp.diff(edges) // GROUP_BLOCK)
    ends = jnp.cumsum(counts, dtype=np.int32)
    block = jnp.arange(most_blocks(rows, len(sizes)), dtype=np.int32)
    # Blocks that are left over follow the last group, and so lie past its end.
    group = jnp.sum(ends[:-1] <= block[:, None], axis=1, dtype=np.int32)
    first = edges[group] + (block - (ends - counts)[group]) * GROUP_BLOCK
    row = first[:, None] + jnp.arange(GROUP_BLOCK, dtype=np.int32)
    return Padding(jnp.where(row < edges[group + 1, None], row, rows).ravel(), counts)


def in_blocks(x: jax.Array, rows: jax.Array, dtype: np.dtype, options: Options) -> Blocks:
    """Quantizes these rows of a matrix. The pass reads them where they lie."""
    padded = jnp.take(x, rows, axis=0, mode="fill", fill_value=0)
    values, scale = quantizing.bind(padded, dtype, [_BY_COLUMN], options)
    return Blocks(values.reshape(*scale.shape, GROUP_BLOCK), scale[..., None])


def product(
    lhs: Blocks, rhs: Blocks, sizes: jax.Array, dtype: np.dtype, options: Options
) -> Product:
    """Describes a product of this dtype, with the shape (groups, lhs's columns, rhs's columns)."""
    operands = {GROUP_SIZES: sizes}
    for side, label, x in zip(Side, (_M, _N), (lhs, rhs), strict=True):
        labels = label, RAGGED, _WITHIN
        operands[Slot(Role.FACTOR, side, labels=labels)] = x.values
        operands[Slot(Role.SCALE, side, labels=labels, block=(1, 1, GROUP_BLOCK))] = x.scale
    named = Operands(operands)
    return Product(Spec(tuple(named), (GROUP, _M, _N), dtype, False, None, None, options), named)
