"""Pallas on Mosaic GPU: the Hopper kernels that JAX ships, and one of our own for TF32."""

import functools
import math

from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as shipped
from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu

from bench import baselines, machine
from bench.baselines import Baseline, Variant
from bench.gemm import Gemm
from bench.peers import Declined, pallas_tf32
from bench.ragged import RaggedGemm

_M, _N = shipped.MatmulDimension.M, shipped.MatmulDimension.N


# The tile is a warpgroup's. A block has two of them, along `wg_dimension`.
_config = functools.partial(
    shipped.TuningConfig, tile_k=64, max_concurrent_steps=4, grid_tile_width=8
)
_CONFIGS = {
    "128x256": _config(128, 128, wg_dimension=_N),
    "128x256, cluster along M": _config(128, 128, wg_dimension=_N, cluster_dimension=_M),
    "128x256 in rows, cluster along M": _config(64, 256, wg_dimension=_M, cluster_dimension=_M),
    "256x128, cluster along N": _config(128, 128, wg_dimension=_M, cluster_dimension=_N),
}
_TF32_TILES = ((128, 256), (256, 128))
_RAGGED_TILES = ((128, 128, 5), (192, 128, 4), (128, 256, 3))  # Each has M, N and the stages.
_MULTIPLE = 256  # Of every tile and cluster.


def variants(gemm: Gemm) -> dict[str, Variant]:
    if gemm.is_full_float32:
        raise Declined("Mosaic GPU multiplies matrices only on the tensor cores")
    if gemm.m % _MULTIPLE or gemm.n % _MULTIPLE or gemm.k % _MULTIPLE:
        raise Declined(f"it needs multiples of {_MULTIPLE}")
    if not machine.is_hopper():
        raise Declined("it is set up only for Hopper")
    if gemm.dtype == "float32":
        aside = "" if gemm.layout == "NT" else ", after XLA's transpose"
        return {f"{m}x{n}{aside}": functools.partial(_tf32, m, n) for m, n in _TF32_TILES}
    if gemm.layout != "NN":
        raise Declined("JAX's kernel takes only NN")
    return {name: functools.partial(_shipped, config) for name, config in _CONFIGS.items()}


def ragged_variants(gemm: RaggedGemm) -> dict[str, Variant]:
    if not machine.is_hopper():
        raise Declined("it is set up only for Hopper")
    tiles = (x for x in _RAGGED_TILES if gemm.n % x[1] == gemm.k % 64 == 0)
    return {f"{m}x{n}": functools.partial(_ragged, m, n, stages) for m, n, stages in tiles}


def _ragged(tile_m: int, tile_n: int, stages: int, gemm: Gemm) -> Baseline:
    kernel = functools.partial(
        ragged_dot_mgpu.ragged_dot,
        block_m=tile_m,
        block_n=tile_n,
        block_k=64,
        max_concurrent_steps=stages,
        grid_block_n=math.gcd(gemm.n // tile_n, 8),
    )
    return baselines.of_jax(gemm, lambda a, b, sizes: kernel(a, b, group_sizes=sizes))


def _shipped(config: shipped.TuningConfig, gemm: Gemm) -> Baseline:
    return baselines.of_jax(gemm, lambda a, b: shipped.matmul(a, b, None, config))


def _tf32(tile_m: int, tile_n: int, gemm: Gemm) -> Baseline:
    matmul = gemm.with_jnp(lambda a, b, precision: pallas_tf32.matmul(a, b.T, tile_m, tile_n))
    return baselines.of_jax(gemm, matmul)
