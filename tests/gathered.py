"""Models whose ragged products read gathered rows, under each transformation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name

import jaxgemm as jg
from tests.support import spec

LAYERS, EXPERTS, TOP = 3, 4, 4


def types(tokens, width, hidden, dtype=jnp.bfloat16):
    """Those of x, and of the stacks of weights, indices and sizes."""
    weights = (EXPERTS, width, hidden), (TOP * hidden, width)
    return (
        spec(tokens, width, dtype=dtype),
        [spec(LAYERS, *x, dtype=dtype) for x in weights],
        spec(LAYERS, tokens * TOP, dtype=np.int32),
        spec(LAYERS, EXPERTS, dtype=np.int32),
    )


def _project(rows, weights, sizes):
    return jnp.tanh(lax.ragged_dot(rows, weights, sizes))


def layer(x, weights, indices, sizes, gather=lambda x, i: x[i], project=_project):
    """Only the gather and its gradient have a row of x's width for each index."""
    hidden = project(gather(jnp.sin(x), indices), weights[0], sizes)
    return x + hidden.reshape(len(x), -1) @ weights[1]


def unrolled(layer):
    def model(x, *stacks):
        for i in range(LAYERS):  # Behind a barrier, each layer has arrays of its own.
            x = layer(x, *lax.optimization_barrier(jax.tree.map(lambda y, i=i: y[i], stacks)))
        return x

    return model


def scanned(layer):
    return lambda x, *stacks: lax.scan(lambda x, own: (layer(x, *own), None), x, stacks)[0]


def mapped(layer, check_vma=True):
    """Each of two devices has half of the tokens. Two others have half of each expert."""

    def on_a_device(x, weights, indices, sizes):
        own = lax.dynamic_slice_in_dim(weights[1], 0, TOP * weights[0].shape[2])
        return lax.pmean(layer(x, [weights[0], own], indices, sizes // 2), "y")

    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("x", "y"))
    specs = P("x"), [P(None, None, "y"), P()], P("x"), P()
    return jax.shard_map(
        on_a_device, mesh=mesh, in_specs=specs, out_specs=P("x"), check_vma=check_vma
    )


@jax.custom_vjp
def _with_a_rule(x, i):
    return x[i]


_with_a_rule.defvjp(
    lambda x, i: (x[i], (x, i)), lambda kept, g: (jnp.zeros_like(kept[0]).at[kept[1]].add(g), None)
)

_taking = partial(layer, gather=partial(jnp.take, axis=0, fill_value=0))
_naming = partial(layer, gather=lambda x, i: checkpoint_name(x[i], "rows"))
_around_the_product = partial(layer, project=jax.checkpoint(_project))
_POLICIES = jax.checkpoint_policies

MODELS = {
    "plain": unrolled(layer),
    "take": unrolled(_taking),
    "custom rule": unrolled(partial(layer, gather=_with_a_rule)),
    "jitted layer": unrolled(jax.jit(_taking)),
    "jitted product": unrolled(partial(layer, project=jax.jit(_project))),
    "checkpoint": unrolled(jax.checkpoint(layer)),
    "checkpoint, dots": unrolled(jax.checkpoint(layer, policy=_POLICIES.dots_saveable)),
    "checkpoint, rows": unrolled(
        jax.checkpoint(_naming, policy=_POLICIES.save_only_these_names("rows"))
    ),
    "checkpoint of the product": unrolled(_around_the_product),
    "scan": scanned(layer),
    "scan, take": jax.jit(scanned(_taking)),
    "scan, checkpoint": scanned(jax.checkpoint(layer)),
    "scan, checkpoint of the product": scanned(_around_the_product),
}
# These need four devices.
SHARDED = {
    "shard_map": lambda: unrolled(mapped(layer)),
    "shard_map, unchecked": lambda: unrolled(mapped(_taking, check_vma=False)),
    "scan, checkpoint, shard_map": lambda: scanned(jax.checkpoint(mapped(layer))),
}


def gradient(model):
    return jax.grad(lambda *args: model(*args).astype(jnp.float32).sum(), (0, 1))


ORDERS = {
    "grad inside": lambda model: jg.accelerate(gradient(model)),
    "grad outside": lambda model: gradient(jg.accelerate(model)),
}
