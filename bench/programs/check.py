"""Compares a side's results with plain JAX's, or with those of the program's reference."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp

from bench.programs.program import Program

# Adam's second moment says nothing that its first does not, and would double each difference.
_SECOND_MOMENT = r"\.nu\b"

Named = dict[str, jax.Array]


def checked(program: Program, results: Any) -> Named:
    """Returns the arrays that are compared, by their places in the results."""
    skipped = re.compile("|".join(filter(None, (_SECOND_MOMENT, program.unchecked))))
    named = {
        jax.tree_util.keystr(path, simple=True, separator=".") or "result": x
        for path, x in jax.tree.leaves_with_path(results)
    }
    return {name: x for name, x in named.items() if not skipped.search(name)}


@jax.jit
def differences(actual: Named, expected: Named) -> Named:
    """Returns relative differences in the Euclidean norm, or the share of integers that differ."""

    def difference(x: jax.Array, y: jax.Array) -> jax.Array:
        if not jnp.issubdtype(y.dtype, jnp.floating):
            return jnp.mean(x != y)
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
        error = jnp.sum(jnp.square(x - y))
        return jnp.where(error == 0, 0, jnp.sqrt(error / jnp.sum(jnp.square(y))))

    return jax.tree.map(difference, actual, expected)


def complaint(program: Program, side: str, found: Named, expected: Named) -> str | None:
    for name, difference in jax.device_get(found).items():
        tolerance = program.tolerance_of(side) if expected[name].ndim else program.loss_tolerance
        if not difference <= tolerance:
            return f"differs by {difference:.1e} in {name}, where {tolerance:g} is allowed"
    return None


def worst(found: Named) -> tuple[str, float]:
    """Returns the largest difference and its array's name. A NaN is larger than any number."""
    pairs = ((name, float(x)) for name, x in jax.device_get(found).items())
    return max(pairs, key=lambda pair: (math.isnan(pair[1]), pair[1]))
