"""The tiny kernel's configs, which set only the size of a block and its share of memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxgemm.kernels import plan
from jaxgemm.kernels.arguments import Buffers
from jaxgemm.kernels.config import Candidates, Config
from jaxgemm.kernels.cost.demand import Demand, joined
from jaxgemm.kernels.tiny import box_product, boxes, demand, launch
from jaxgemm.kernels.tiny.box_product import BoxProduct
from jaxgemm.kernels.tiny.boxes import TINY
from jaxgemm.problem import Algorithm, Problem, ceil_div
from jaxgemm.runtime.launch import Launch
from jaxgemm.settings import Options
from jaxgemm.target import KIB, TENSOR_FAMILIES, WORD_BYTES, Target

_OPERAND_DTYPES = ("float32", "bfloat16", "float16")
_EXACT_ENOUGH = (
    Algorithm.FASTEST,
    Algorithm.PROMOTED,
    Algorithm.HALF_SUMS,
    Algorithm.FMA,
    Algorithm.HIGHEST,
)
_SM_THREADS = 1536  # An SM of any supported GPU holds at least this many.
_OTHER_REGISTERS = 48  # A thread needs these beside those for sums and operands.
_FUSED_REGISTERS = 24
_MOST_SUM_WORDS = 32  # Each thread holds at most this many.
_SMALL = 64  # If every axis is this short, none needs to be tiny.
_NARROW = 8  # Against so few rows or columns, a matrix takes longer to read than to multiply.
_SMALL_FLOAT64_FLOPS = 2 * 128**3  # No other kernel of ours takes float64.


@dataclass(frozen=True, kw_only=True)
class TinyConfig(Config):
    families = ("simt",)
    saved_fields = ("threads", "tile_bytes", "sliced")
    rivals_tensor_cores = True

    threads: int = 128
    tile_bytes: int = 24 * KIB  # A block takes about this much shared memory at most.
    sliced: bool = False  # Whether a sum may be cut up, among threads or to be more exact.

    @classmethod
    def shipped(cls, family: str) -> Sequence["TinyConfig"]:
        return CONFIGS

    @classmethod
    def applies(cls, problem: Problem, options: Options) -> bool:
        _, middle, longest = sorted((problem.m, problem.n, problem.k))
        if middle <= TINY or longest <= _SMALL:
            return True
        if problem.a.bits == 64:
            return problem.flops <= _SMALL_FLOAT64_FLOPS
        return problem.a.bits == 32 and min(problem.m, problem.n) <= _NARROW

    @classmethod
    def least_demand(cls, problem: Problem, target: Target) -> Demand:
        """Returns a bound, which matters as these tiles take longer to design than all else."""
        return demand.least(problem, target)

    @classmethod
    def candidates(cls, problem: Problem, target: Target, options: Options) -> Candidates:
        splits_k = not options.batch_invariant
        is_long = splits_k and problem.k * problem.slabs > TINY
        may_slice = is_long or box_product.carry_every(problem, sliced=splits_k)
        allowed = [
            x for x in CONFIGS if (may_slice or not x.sliced) and x.is_candidate(problem, target)
        ]
        configs = [x for x in allowed if not x.problem_refusal(problem)]
        if is_long:
            filling = [x.filling(problem, target) for x in configs]
            configs += [x for x in filling if x.splits > 1]
        return Candidates.of(configs)

    @classmethod
    def demand(cls, problem: Problem, target: Target, candidates: Candidates) -> Demand:
        configs: Any = map(candidates.config, range(len(candidates.numbers)))
        return joined([demand.of(x, problem, target) for x in configs])

    @classmethod
    def compensates(cls, problem: Problem) -> bool:
        is_carried = box_product.carry_every(problem, sliced=True) > 0
        return is_carried and not CONFIGS[0].problem_refusal(problem)

    def is_candidate(self, problem: Problem, target: Target) -> bool:
        """A sliced sum gains nothing by the larger tile, on average."""
        return not self.sliced or self.tile_bytes == CONFIGS[0].tile_bytes

    def has_short_chains(self, problem: Problem) -> bool:
        return self.sliced or not box_product.carry_every(problem, sliced=True)

    def saved(self) -> dict[str, int]:
        """The file's format gives every entry a tile, which means nothing here."""
        return {"tile_m": 32, "tile_n": 32, "tile_k": 64} | super().saved()

    @property
    def keeps_bits(self) -> bool:
        return self.splits == 1 and not self.sliced

    def refusal(self, target: Target) -> str | None:
        return "it has no use for repacking" if self.repack_a or self.repack_b else None

    def problem_refusal(self, problem: Problem) -> str | None:
        if reason := _arithmetic_refusal((problem.a.dtype, problem.b.dtype), problem.algorithm):
            return reason
        if any((x.bits == 64) != (problem.bits == 64) for x in problem.results):
            return "it multiplies float64 into float64, and nothing else into that"
        if problem.bits == 64 and problem.inputs:
            return "it fuses nothing with float64"
        if any(problem.scales) or problem.groups:
            return "it takes no scales or ragged groups"
        return None

    def product(self, problem: Problem) -> BoxProduct:
        return _design(problem, self.threads, self.tile_bytes, self.sliced)

    def resident_blocks(self, problem: Problem, target: Target) -> int:
        """Returns how many blocks an SM holds at a time, with this problem's tile."""
        product = self.product(problem)
        is_fused = problem.fusion is not None and self.splits == 1
        registers = product.registers + _OTHER_REGISTERS + is_fused * _FUSED_REGISTERS
        fitting = target.fitting_blocks(self.threads * registers, product.shared_bytes)
        return max(min(fitting, _SM_THREADS // self.threads), 1)

    def filling(self, problem: Problem, target: Target) -> Self:
        """Returns the config with as many splits as make one wave of blocks."""
        tile = self.product(problem).tile
        wave = target.sm_count * replace(self, splits=2).resident_blocks(problem, target)
        steps = box_product.steps(problem, tile)
        most = min(wave // boxes.tiles(problem, tile), steps, plan.most_splits(problem))
        return replace(self, splits=ceil_div(steps, ceil_div(steps, max(most, 1))))

    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        return launch.build(self, problem, target, buffers)


CONFIGS = tuple(
    TinyConfig(tile_bytes=kib * KIB, sliced=sliced) for sliced in (False, True) for kib in (12, 24)
)


def _arithmetic_refusal(dtypes: Sequence[np.dtype], algorithm: Algorithm) -> str | None:
    """Returns why no config multiplies these dtypes this way, whatever their sizes."""
    names = {x.name for x in dtypes}
    if names != {"float64"} and not names.issubset(_OPERAND_DTYPES):
        return "it multiplies floats of 16 or 32 bits, or two of float64"
    return None if algorithm in _EXACT_ENOUGH else f"it has no {algorithm} arithmetic"


@functools.lru_cache(maxsize=1024)
def _design(problem: Problem, threads: int, tile_bytes: int, sliced: bool) -> BoxProduct:
    words = problem.sum_dtype.itemsize // WORD_BYTES
    words *= 2 if box_product.carry_every(problem, sliced) else 1
    tile = boxes.tile(problem, tile_bytes, threads * _MOST_SUM_WORDS // words, sliced)
    return box_product.design(problem, tile, threads, sliced)


def is_tiny(*sides: int) -> bool:
    """Says whether M, N and K suit the kernel for tiny and thin matrices, whose tiles fit them."""
    return sorted(sides)[1] <= TINY


def is_allowed(dtypes: Sequence[np.dtype], algorithm: Algorithm, options: Options) -> bool:
    """Says whether the kernel for tiny matrices may compute the product, if its sizes suit that."""
    is_asked_for = options.family == "simt" or algorithm in (Algorithm.FMA, Algorithm.HIGHEST)
    is_barred = options.family in TENSOR_FAMILIES or (options.batch_invariant and not is_asked_for)
    return not (is_barred or _arithmetic_refusal(dtypes, algorithm))
