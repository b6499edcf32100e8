"""Compiles rows, checks them and times them."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from bench import baselines, peers, sustained
from bench.baselines import Baseline, Variant
from bench.check import Check
from bench.gemm import Gemm, bytes_of
from bench.groups import Against, Group
from bench.operands import Draw, Pool
from bench.ours import Ours, compile_ours
from bench.pace import calls_per_burst
from bench.peers import trial
from bench.results import PeerResult, Result, describe
from jaxgemm.runtime import timing
from jaxgemm.target import MIB

_ROTATION_BYTES = 512 * MIB  # This is several times any card's L2.
_TIE = 1.01  # Errors this close come from equally exact sums in different orders.
# These baselines are kernels of this repository, so a wrong value in one fails its row.
_OUR_OWN_BASELINES = (Against.TRITON_MMA, Against.BLOCK_API)


class _Programs(NamedTuple):
    baselines: dict[str, Future[Baseline]]
    ours: Future[Ours]
    draw: Future[Draw]
    check: Future[Check]
    peers: dict[str, dict[str, Future[Baseline]]]  # The keys are a peer and a config.

    @property
    def futures(self) -> tuple[Future[Any], ...]:
        of_peers = (future for configs in self.peers.values() for future in configs.values())
        return (*self.baselines.values(), self.ours, self.draw, self.check, *of_peers)


def run(
    results: Sequence[Result],
    groups: Mapping[str, Group],
    *,
    rounds: int,
    threads: int,
    on_compiled: Callable[[int, int], None],
    peer_names: Sequence[str] = (),
) -> Iterator[Result]:
    """Fills in the results, and yields each when it is done. A failure stops only its own row."""
    pool = Pool(result.row.gemm for result in results)

    # XLA times a baseline's candidates while it compiles, so nothing else may use the GPU yet.
    with ThreadPoolExecutor(threads) as executor:
        shared = functools.cache(executor.submit)

        def submit_all(variants: Mapping[str, Variant], gemm: Gemm) -> dict[str, Future[Baseline]]:
            return {name: shared(variant, gemm) for name, variant in variants.items()}

        def submit(result: Result) -> _Programs:
            gemm, group = result.row.gemm, groups[result.group]
            data = replace(gemm, precision=None)
            return _Programs(
                submit_all(baselines.of_row(result.row, group), baselines.counterpart(gemm)),
                executor.submit(compile_ours, gemm, {"family": result.row.family, **group.options}),
                shared(pool.compile_draw, data),
                shared(Check, data),
                {name: submit_all(_peer_variants(result, name), gemm) for name in peer_names},
            )

        rows = list(map(submit, results))
        futures = {future for programs in rows for future in programs.futures}
        try:
            for done, _ in enumerate(as_completed(futures), start=1):
                on_compiled(done, len(futures))
        finally:
            executor.shutdown(cancel_futures=True)  # An interrupt then need not wait for them.

    for result, programs in zip(results, rows, strict=True):
        try:
            with result.row.gemm.dtypes_enabled():
                _measure(result, programs, rounds, groups[result.group].is_sustained)
        except Exception as error:
            result.failure = describe(error)
        yield result


def _peer_variants(result: Result, name: str) -> dict[str, Variant]:
    """Enters the peer in the result, with the reason if it offers nothing."""
    result.peers[name] = PeerResult()
    try:
        return peers.variants(name, result.row.gemm)
    except peers.Declined as reason:
        result.peers[name].reason = str(reason)
    except Exception as error:
        result.peers[name].reason = describe(error)
    return {}


def _measure(result: Result, programs: _Programs, rounds: int, is_sustained: bool) -> None:
    gemm = result.row.gemm
    ours, result.kernel, result.config, result.scratch_bytes = programs.ours.result()
    draw = programs.draw.result()
    a, b, *rest = draw()
    check = functools.partial(programs.check.result(), a, b, *rest, precision=gemm.precision)
    verdict = check(ours(a, b, *rest))
    result.error, result.failure = verdict.error, verdict.complaint
    if result.failure:
        return

    copies = _ROTATION_BYTES // bytes_of(b) if result.row.rotate_weights else 0
    weights = [b, *(draw()[1] for _ in range(copies))]
    operand_sets = jax.block_until_ready([(a, weight, *rest) for weight in weights])
    calls, errors = {}, {}
    for name, baseline in programs.baselines.items():
        try:
            call, out = baseline.result()(operand_sets)
            found = None if out is None else check(out)
        except Exception as error:  # Our time is worth having without it.
            result.baseline_failure = f"{name}: {describe(error)}"
            continue
        if found and found.complaint and result.row.against in _OUR_OWN_BASELINES:
            result.failure = f"{name}: {found.complaint}"
            return
        calls[name], errors[name] = call, found.error if found else None

    winners, check_peer = {}, functools.partial(check, peer=True)
    for name, configs in programs.peers.items():
        if winner := trial.winner(result.peers[name], gemm, configs, operand_sets, check_peer):
            winners[name] = winner

    our_call = timing.Call(ours, *operand_sets)
    *times, result.our_us = timing.compare_us(
        [*calls.values(), *winners.values(), our_call],
        rounds=rounds,
        calls=calls_per_burst(gemm),
    )
    for name, us in zip(winners, times[len(calls) :], strict=True):
        result.peers[name].us = us
    if calls:
        result.baseline_us, result.baseline = min(zip(times[: len(calls)], calls, strict=True))
        result.baseline_error = errors[result.baseline]
        if is_sustained:
            result.sustained_baseline_us, result.sustained_our_us = _sustained_us(
                {"baseline": calls[result.baseline], "ours": our_call},
                min(*times, result.our_us),
                rounds,
            )
    most_error = math.inf if result.baseline_error is None else _TIE * result.baseline_error
    if gemm.precision == "highest" and result.error > most_error:
        result.failure = "its error is larger than the baseline's"


def _sustained_us(
    calls: Mapping[str, Callable[[], Any]], burst_us: float, rounds: int
) -> list[float]:
    """Returns each call's median wall time. None of them is faster than `burst_us`."""
    runs = {name: sustained.run_of(call) for name, call in calls.items()}
    walls = sustained.interleaved_us(runs, dict.fromkeys(runs, burst_us), rounds, sustained.SECONDS)
    return list(map(statistics.median, walls.values()))
