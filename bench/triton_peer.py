"""The sm80 kernels against Triton on the same instructions: `python -m bench.triton_peer`.

On Hopper, jnp.matmul uses wgmma, so it says little about how good an mma.sync kernel is. This needs
PyTorch and Triton, which jaxgemm does not install.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import jax

from bench import machine, tables
from bench.check import Check
from bench.gemm import Gemm
from bench.groups import groups
from bench.operands import Draw, Pool
from bench.ours import Ours, compile_ours
from bench.pace import calls_per_burst
from jaxgemm.runtime import timing

try:
    import triton

    from bench.peers.triton import Config, compiled, way
except ImportError as error:
    raise SystemExit(f"This benchmark needs PyTorch and Triton ({error}).") from None

_CONFIGS = (
    Config(128, 256, 64, 8, 3),
    Config(128, 256, 64, 8, 4),
    Config(256, 128, 64, 8, 3),
    Config(128, 128, 64, 4, 3),
    Config(128, 128, 32, 4, 4),
)


def _compare(gemm: Gemm, ours: Ours, draw: Draw, check: Check) -> tuple[str, ...]:
    a, b = jax.block_until_ready(draw())
    if complaint := check(a, b, ours.product(a, b)).complaint:
        raise SystemExit(f"{gemm}, jaxgemm: {complaint}.")

    calls = {}
    for config in _CONFIGS:
        ptx = compiled(config, gemm).asm["ptx"]
        if "wgmma" in ptx or "mma.sync" not in ptx:
            raise SystemExit(f"Triton {triton.__version__} did not keep to mma.sync.")
        try:
            calls[config], out = way(config, gemm)([(a, b)])
        except triton.OutOfResources:  # Too much shared memory for this card.
            continue
        if complaint := check(a, b, out).complaint:
            raise SystemExit(f"{gemm}, Triton with {config}: {complaint}.")

    our_us, *their_us = timing.compare_us(
        [timing.Call(ours.product, (a, b)), *calls.values()],
        rounds=4,
        calls=calls_per_burst(gemm),
    )
    best_us, best = min(zip(their_us, calls, strict=True))
    speeds = (f"{gemm.tflops(us):.0f}" for us in (best_us, our_us))
    return (str(gemm), str(best), *speeds, f"{best_us / our_us:.3f}")


def main() -> None:
    os.environ["DISABLE_MMA_V3"] = "1"
    machine.require_gpu()
    print(tables.facts_line(machine.describe("triton")), flush=True)
    group = groups()["sm80"]
    gemms = [row.gemm for row in group.rows]
    pool = Pool(gemms)
    with ThreadPoolExecutor() as executor:
        ours = executor.map(lambda gemm: compile_ours(gemm, group.options), gemms)
        draws, checks = executor.map(pool.compile_draw, gemms), executor.map(Check, gemms)
        for gemm in {gemm.layout: gemm for gemm in gemms}.values():  # Sizes share their kernels.
            for config in _CONFIGS:
                executor.submit(compiled, config, gemm)
    header = ("MxNxK", "Triton's best config", "Triton TFLOP/s", "ours TFLOP/s", "ratio")
    rows = list(map(_compare, gemms, ours, draws, checks))
    tables.show(tables.Table('family="sm80" against Triton on mma.sync', header, rows))


if __name__ == "__main__":
    main()
