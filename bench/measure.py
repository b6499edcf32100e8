"""Compiles rows, checks them and times them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

import jax

import jaxgemm
from bench.gemm import Gemm, Product
from bench.groups import Group
from bench.operands import Check, Draw, Pool, compile_check
from bench.results import Result
from jaxgemm.runtime import timing
from jaxgemm.target import MIB, TARGETS

_ROTATION_BYTES = 512 * MIB  # Several times any card's L2.
_BURST_US = 2000  # Short enough that the card does not throttle.


class Ours(NamedTuple):
    product: Product
    kernel: str
    config: str


def compile_ours(gemm: Gemm, options: Mapping[str, Any]) -> Ours:
    product = gemm.with_jaxgemm()
    with jaxgemm.options(fallback="error", **options):
        records = jaxgemm.explain(product, *gemm.operands)
        for record in records:
            if reason := record.reason or record.unfused:
                raise RuntimeError(f"left to XLA, because {reason}")
        compiled = jax.jit(product).lower(*gemm.operands).compile()
    kernels = "; ".join(str(record.kernel) for record in records)
    return Ours(compiled, kernels, "; ".join(str(record.config) for record in records))


def compile_baseline(gemm: Gemm, against_default: bool) -> Product:
    if against_default:
        return compile_ours(gemm, {}).product
    return jax.jit(gemm.with_jnp()).lower(*gemm.operands).compile()


def limits_us(gemm: Gemm) -> tuple[float, float]:
    """How long an H100 needs at least for the arithmetic, and for the memory traffic."""
    card = TARGETS["h100"]
    return gemm.flops / (card.sm_flops_per_us * card.sm_count), gemm.bytes_moved / card.bytes_per_us


def calls_per_burst(gemm: Gemm) -> int:
    return min(max(round(_BURST_US / max(limits_us(gemm))), 3), 12)


class _Programs(NamedTuple):
    baseline: Future[Product]
    ours: Future[Ours]
    draw: Future[Draw]
    check: Future[Check]


def run(
    results: Sequence[Result],
    groups: Mapping[str, Group],
    *,
    rounds: int,
    threads: int,
    on_compiled: Callable[[int, int], None],
) -> Iterator[Result]:
    """Fills in the results, and yields each when it is done. A failure stops only its own row."""
    pool = Pool(result.gemm for result in results)

    # XLA times a baseline's candidates while it compiles, so nothing else may use the GPU yet.
    with ThreadPoolExecutor(threads) as executor:
        shared = functools.cache(executor.submit)
        rows = [
            _Programs(
                shared(compile_baseline, result.gemm, groups[result.group].against_default),
                executor.submit(compile_ours, result.gemm, groups[result.group].options),
                shared(pool.compile_draw, result.gemm),
                shared(compile_check, result.gemm),
            )
            for result in results
        ]
        futures: set[Future[Any]] = {future for programs in rows for future in programs}
        try:
            for done, _ in enumerate(as_completed(futures), start=1):
                on_compiled(done, len(futures))
        finally:
            executor.shutdown(cancel_futures=True)  # So that an interrupt need not wait for them.

    for result, programs in zip(results, rows, strict=True):
        try:
            _measure(result, programs, groups[result.group], rounds)
        except Exception as error:
            result.failure = f"{type(error).__name__}: {error}"
        yield result


def _measure(result: Result, programs: _Programs, group: Group, rounds: int) -> None:
    ours, result.kernel, result.config = programs.ours.result()
    draw = programs.draw.result()
    a, b, *rest = draw()
    wrong, result.error = programs.check.result()(a, b, *rest, ours(a, b, *rest))
    if wrong:
        elements = sum(output.size for output in result.gemm.outputs)
        result.failure = f"{wrong:,} of {elements:,} elements are wrong"
        return

    copies = _ROTATION_BYTES // b.nbytes if group.rotate_weights else 0
    weights = [b, *(draw()[1] for _ in range(copies))]
    argument_sets = jax.block_until_ready([(a, weight, *rest) for weight in weights])
    contenders = [timing.Call(fn, *argument_sets) for fn in (programs.baseline.result(), ours)]
    result.baseline_us, result.our_us = timing.compare_us(
        contenders, rounds=rounds, calls=calls_per_burst(result.gemm)
    )
