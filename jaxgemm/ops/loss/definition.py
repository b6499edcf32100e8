"""What the loss is: its arrays, its options, and its value from one product that stores nothing."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm import settings
from jaxgemm.dtypes import at_least_float32
from jaxgemm.ops.matmul import matmul
from jaxgemm.sharding.grid import spec

IGNORED = -1  # A token with this label has a loss of 0. Its features must be finite.


class Head(NamedTuple):
    """The arrays that a loss can be differentiated by, or something for each, such as a gradient.

    None stands for a bias that is absent, or a gradient that is not wanted.
    """

    x: Any
    w: Any
    bias: Any

    @classmethod
    def of(cls, flags: "Head", given: Iterable[Any]) -> "Head":
        """Puts what is given, in order, where there are flags."""
        remaining = iter(given)
        return cls(*(next(remaining) if flag else None for flag in flags))

    def only(self, flags: "Head") -> list[Any]:
        return [*compress(self, flags)]


@dataclass(frozen=True)
class Formula:
    """The arguments of `linear_cross_entropy` that are compiled in."""

    transpose_b: bool
    soft_cap: float | None
    z_loss: float
    label_smoothing: float
    precision: Any
    options: settings.Options

    def with_options(self) -> AbstractContextManager[None]:
        """Restores the call's options, since derivatives and lowering trace products later."""
        return settings.using(self.options)

    @property
    def vocabulary_axis(self) -> int:
        return -2 if self.transpose_b else -1

    def with_logits(self, head: Head, function: Callable[[jax.Array], Any], **keywords: Any) -> Any:
        """Runs the product, with an epilogue that ends in this function of the logits."""

        def epilogue(z: jax.Array) -> Any:
            if head.bias is not None:
                z += lax.broadcast_to_rank(head.bias, z.ndim).astype(z.dtype)
            return function(self.soft_cap * jnp.tanh(z / self.soft_cap) if self.soft_cap else z)

        return matmul(
            head.x,
            head.w,
            transpose_b=self.transpose_b,
            precision=self.precision,
            preferred_element_type=at_least_float32(head.x.dtype),
            epilogue=epilogue,
            **keywords,
        )

    def loss(
        self, labels: jax.Array, surprisal: jax.Array, logsumexp: jax.Array, mean: Any
    ) -> jax.Array:
        """Returns each token's loss. Only label smoothing needs the `mean` of the logits."""
        loss = surprisal
        if smoothing := self.label_smoothing:
            loss = (1 - smoothing) * loss + smoothing * (logsumexp - mean)
        if self.z_loss:
            loss += self.z_loss * logsumexp**2
        return jnp.where(labels == IGNORED, 0, loss)


def losses(formula: Formula, head: Head, labels: jax.Array) -> jax.Array:
    """Returns each token's loss. JAX can differentiate this to any order, by storing the logits."""
    columns = jnp.arange(head.w.shape[formula.vocabulary_axis], dtype=labels.dtype)

    def reduced(z: jax.Array) -> tuple[Any, ...]:
        is_label = lax.broadcast_to_rank(columns, z.ndim) == labels[..., None]
        total = z.sum(-1) if formula.label_smoothing else None
        return jax.nn.logsumexp(z, -1), jnp.where(is_label, z, 0).sum(-1), total

    sharding = _sharding_of_logits(formula, head)
    if sharding and head.bias is not None:
        head = head._replace(
            bias=jax.reshard(head.bias, sharding.update(spec=jax.P(sharding.spec[-1])))
        )
    with formula.with_options():
        logsumexp, picked, total = formula.with_logits(head, reduced, out_sharding=sharding)
    mean = None if total is None else total / columns.size
    return formula.loss(labels, logsumexp - picked, logsumexp, mean)


def mesh_of(first: jax.Array, second: jax.Array) -> Any:
    """Returns the mesh that two arrays' types name. One that was never placed names none."""
    mesh = jax.typeof(first).sharding.mesh
    return jax.typeof(second).sharding.mesh if mesh.empty else mesh


def _sharding_of_logits(formula: Formula, head: Head) -> jax.NamedSharding | None:
    """Under explicit axes, tokens stay where they are, and the vocabulary keeps the other axes."""
    x, w = (jax.typeof(array).sharding for array in (head.x, head.w))
    if not (mesh := mesh_of(head.x, head.w)).explicit_axes:
        return None
    tokens = x.spec.partitions[:-1]
    columns = jax.tree.leaves(w.spec.partitions[formula.vocabulary_axis])
    free = tuple(axis for axis in columns if axis not in jax.tree.leaves(tokens))
    return jax.NamedSharding(mesh, spec((*tokens, free)))
