"""What counts as an array."""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp


def as_array(x: Any, user: str) -> jax.Array:
    """Unlike `jnp.asarray`, refuses sequences and whatever else can merely be iterated."""
    if convert := getattr(x, "__jax_array__", None):
        x = convert()
    with suppress(TypeError):
        if isinstance(jax.typeof(x), jax.core.ShapedArray):
            return x if isinstance(x, jax.Array) else jnp.asarray(x)
    raise TypeError(
        f"{user} requires numeric arrays, not this {type(x).__name__}. Convert it to one first."
    )
