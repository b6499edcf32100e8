"""Where the rows of ragged groups lie once each group is padded with zeros to whole blocks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm.primitive import groups
from jaxgemm.primitive.spec import GROUP_SIZES, Operands
from jaxgemm.problem import GROUP_BLOCK


class Padding(NamedTuple):
    rows: jax.Array  # Each place has the number of its row, or the count of rows if it is zeros.
    sizes: jax.Array  # These count each group's blocks.


def most_blocks(rows: int, count: int) -> int:
    """Returns how many blocks so many groups can fill. Each that has a row may end in a new one."""
    return (rows + (GROUP_BLOCK - 1) * min(count, rows)) // GROUP_BLOCK


def of(sizes: jax.Array, rows: int) -> Padding:
    edges = groups.edges_of(Operands({GROUP_SIZES: sizes.astype(np.int32)}), rows)
    counts = -(-jnp.diff(edges) // GROUP_BLOCK)
    ends = jnp.cumsum(counts, dtype=np.int32)
    block = jnp.arange(most_blocks(rows, len(sizes)), dtype=np.int32)
    # The blocks that are left over count as the last group's, and so lie past its end.
    group = jnp.sum(ends[:-1] <= block[:, None], axis=1, dtype=np.int32)
    first = edges[group] + (block - (ends - counts)[group]) * GROUP_BLOCK
    row = first[:, None] + jnp.arange(GROUP_BLOCK, dtype=np.int32)
    return Padding(jnp.where(row < edges[group + 1, None], row, rows).ravel(), counts)
