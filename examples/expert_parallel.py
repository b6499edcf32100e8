"""Trains the layer of moe.py with its experts spread over all devices.

Each device has its own tokens and its own experts. It gathers all tokens, and multiplies only the
rows that chose its experts, which `group_offset` tells `ragged_dot`. Its other rows are zeros, so a
sum over the devices gives each its tokens' results.

Without GPUs, try it on four host devices: JAX_NUM_CPU_DEVICES=4 python -m examples.expert_parallel
"""

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import AxisType, Mesh

from examples import moe

AXIS = "experts"
WEIGHTS = {"router": P(), "up": P(AXIS), "down": P(AXIS)}


def on_each_device(weights: moe.Weights, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    first_expert = len(weights["up"]) * lax.axis_index(AXIS)
    out, imbalance = moe.layer(weights, lax.all_gather(x, AXIS, tiled=True), first_expert)
    summed = lax.psum_scatter(out.astype(jnp.float32), AXIS, tiled=True)
    return summed.astype(out.dtype), lax.pmean(imbalance, AXIS)


def layer_on(mesh: Mesh) -> moe.Layer:
    return jax.shard_map(
        on_each_device, mesh=mesh, in_specs=(WEIGHTS, P(AXIS)), out_specs=(P(AXIS), P())
    )


def main(tokens_each: int = 256, experts_each: int = 2, steps: int = 100) -> None:
    count = jax.device_count()
    mesh = jax.make_mesh((count,), (AXIS,), (AxisType.Auto,))
    print(f"{count} devices with {experts_each} experts each")
    moe.main(count * tokens_each, experts=count * experts_each, steps=steps, layer=layer_on(mesh))


if __name__ == "__main__":
    main()
