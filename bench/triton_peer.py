"""The sm80 kernels against Triton on the same instructions: `python -m bench.triton_peer`.

On Hopper, jnp.matmul uses wgmma, so it says little about how good an mma.sync kernel is. This needs
PyTorch and Triton, which jaxgemm does not install.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bench import machine, measure, pytorch, tables
from bench.check import Check
from bench.gemm import Gemm
from bench.groups import groups
from bench.operands import Draw, Pool
from jaxgemm.runtime import timing

try:
    import torch
    import triton
except ImportError as error:
    raise SystemExit(f"This benchmark needs PyTorch and Triton ({error}).") from None

from bench.triton_kernel import matmul


class _Config(NamedTuple):
    tile_m: int
    tile_n: int
    tile_k: int
    num_warps: int
    num_stages: int

    def __str__(self) -> str:
        return "{}x{}x{}, {} warps, {} stages".format(*self)


_CONFIGS = (
    _Config(128, 256, 64, 8, 3),
    _Config(128, 256, 64, 8, 4),
    _Config(256, 128, 64, 8, 3),
    _Config(128, 128, 64, 4, 3),
    _Config(128, 128, 32, 4, 4),
)


def _triton(gemm: Gemm, config: _Config, *tensors: Any, compile_only: bool = False) -> Any:
    return matmul.run(
        *tensors,
        *(gemm.m, gemm.n, gemm.k, gemm.transpose_a, gemm.transpose_b),
        **config._asdict(),
        grid=(gemm.m // config.tile_m * (gemm.n // config.tile_n),),
        warmup=compile_only,
    )


def _launch(gemm: Gemm, config: _Config, *tensors: Any) -> pytorch.Work:
    _triton(gemm, config, *tensors)
    return pytorch.Work()


def _compare(gemm: Gemm, ours: measure.Ours, draw: Draw, check: Check) -> tuple[str, ...]:
    a, b = jax.block_until_ready(draw())
    if check(a, b, ours.product(a, b)).wrong:
        raise SystemExit(f"{gemm}: jaxgemm's result is wrong.")
    out = torch.empty(gemm.result.shape, dtype=getattr(torch, gemm.dtype), device="cuda")
    tensors = (torch.from_dlpack(a), torch.from_dlpack(b), out)

    peers = {}
    for config in _CONFIGS:
        out.fill_(float("nan"))
        try:
            ptx = _triton(gemm, config, *tensors).asm["ptx"]
        except triton.OutOfResources:  # Too much shared memory for this card.
            continue
        torch.cuda.synchronize()
        if "wgmma" in ptx or "mma.sync" not in ptx:
            raise SystemExit(f"Triton {triton.__version__} did not keep to mma.sync.")
        if check(a, b, jnp.from_dlpack(out)).wrong:
            raise SystemExit(f"{gemm}: Triton's result is wrong with {config}.")
        peers[config] = timing.Call(functools.partial(_launch, gemm, config), tensors)

    our_us, *peer_us = timing.compare_us(
        [timing.Call(ours.product, (a, b)), *peers.values()],
        rounds=4,
        calls=measure.calls_per_burst(gemm),
    )
    best_us, best = min(zip(peer_us, peers, strict=True))
    speeds = (f"{gemm.flops / us / 1e6:.0f}" for us in (best_us, our_us))
    return (str(gemm), str(best), *speeds, f"{best_us / our_us:.3f}")


def main() -> None:
    os.environ["DISABLE_MMA_V3"] = "1"
    machine.require_gpu()
    print(tables.facts_line(machine.describe() | {"triton": triton.__version__}), flush=True)
    group = groups()["sm80"]
    gemms = [row.gemm for row in group.rows]
    pool = Pool(gemms)
    with ThreadPoolExecutor() as executor:
        ours = executor.map(lambda gemm: measure.compile_ours(gemm, group.options), gemms)
        draws, checks = executor.map(pool.compile_draw, gemms), executor.map(Check, gemms)
        # Sizes are arguments, so one shape of each layout compiles all that is needed.
        with triton.AsyncCompileMode(executor, ignore_errors=True):
            for gemm in {gemm.layout: gemm for gemm in gemms}.values():
                stand_in = triton.MockTensor(getattr(torch, gemm.dtype))
                for config in _CONFIGS:
                    _triton(gemm, config, stand_in, stand_in, stand_in, compile_only=True)
    header = ("MxNxK", "Triton's best config", "Triton TFLOP/s", "ours TFLOP/s", "ratio")
    rows = list(map(_compare, gemms, ours, draws, checks))
    tables.show(tables.Table('family="sm80" against Triton on mma.sync', header, rows))


if __name__ == "__main__":
    main()
