"""The base of every kind whose candidates are its shipped tiles, with split-K and repacking."""

import functools
import itertools
import math
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from jaxgemm.kernels import float16_parts, float32_parts, plan
from jaxgemm.kernels.config import Candidates, TiledConfig
from jaxgemm.kernels.cost import counting, table, tiling
from jaxgemm.kernels.cost.demand import Demand
from jaxgemm.kernels.cost.table import Pipeline, Table
from jaxgemm.problem import Problem
from jaxgemm.settings import Options
from jaxgemm.target import Target

_WAVES_TO_FILL = np.array([[0], [0.5], [1], [2], [3]])  # Split-K fills so many. 0 leaves K whole.
_TOLERABLE_SPILLS = 16  # If a thread spills more registers, compiling takes minutes.
# Parts add a pass for each operand, and the fallback. Three products add their tests and lists too.
_PASSES_FOR_PARTS, _PASSES_FOR_THREE_PRODUCTS = 3, 9


class ModelledConfig(TiledConfig):
    """A tiled config that the cost model can judge from its `pipeline`."""

    repacks: ClassVar[bool] = True  # Whether it may gain by an aligned copy of an operand.

    @abstractmethod
    def pipeline(self, problem: Problem, target: Target) -> Pipeline:
        """Describes the config to the model, for a problem that has no real sizes."""

    def mirrors_results(self, problem: Problem) -> bool:
        """Says whether it applies the fused function to only one triangle of a symmetric result."""
        return False

    @classmethod
    def ways_to_split(cls, problem: Problem, waves: np.ndarray) -> np.ndarray:
        """Returns ascending rows of splits, for configs whose whole tiles make so many waves."""
        if problem.slabs * problem.k <= plan.SHORTEST_SPLIT_K:
            return np.ones((1, 1))
        return np.floor(_WAVES_TO_FILL / waves)

    @classmethod
    def run_length(cls, problem: Problem) -> float:
        """Returns the length of an unaligned result's rows, if the kind can store those in bulk."""
        return math.inf

    @classmethod
    def candidates(cls, problem: Problem, target: Target, options: Options) -> Candidates:
        family = str(options.family)
        problem = _multiplied(cls.shipped(family)[0], problem, target)
        sizeless = table.sizeless(problem)
        if not (configs := _fitting(cls, family, sizeless, target, options.batch_invariant)):
            return Candidates.of([])
        found = table.of(configs, sizeless, target)
        waves = tiling.tiles(problem, found) / found.tile.sms / found.tile.resident
        most = 1 if options.batch_invariant else plan.most_splits(problem)
        _, splits = tiling.ranges(
            problem, found, np.clip(cls.ways_to_split(problem, waves), 1, most)
        )
        spills = (
            counting.fused(problem, found, cls.uses_tma).registers - found.pipeline.spare_registers
        )
        # With split-K, the fused function falls to the second kernel.
        kept = (splits > 1) | (spills <= max(_TOLERABLE_SPILLS, spills.min()))
        kept &= _may_cut(problem, found, waves) | ~_cuts(found)
        kept &= ~_is_mostly_padding(problem, found, target, kept)
        kept[1:] &= ~_cuts(found)
        kept[1:] &= splits[1:] > splits[:-1]

        may_repack = (cls.repacks and not x.aligned for x in (problem.a, problem.b))
        repacks = np.array([*itertools.product(*([False, True][: 1 + x] for x in may_repack))])
        ways = np.tile([np.nonzero(kept)[1], splits[kept].astype(int)], len(repacks))
        return Candidates(configs, *ways, *repacks.repeat(kept.sum(), axis=0).T)

    @classmethod
    def demand(cls, problem: Problem, target: Target, candidates: Candidates) -> Demand:
        parts = _multiplied(candidates.configs[0], problem, target)
        found = counting.demand(parts, target, candidates, cls)
        if parts is problem:
            return found
        has_three = bool(parts.fusion and parts.fusion.has_roots)  # Then operands are read twice.
        nbytes = problem.factor_bytes * (1 + has_three) + parts.factor_bytes
        passes = _PASSES_FOR_THREE_PRODUCTS if has_three else _PASSES_FOR_PARTS
        return found._replace(
            passes=found.passes + passes, copied_bytes=found.copied_bytes + nbytes
        )


def _cuts(found: Table) -> Any:
    return found.pipeline.segments + found.pipeline.splits_last_wave > 1


def _may_cut(problem: Problem, found: Table, waves: Any) -> Any:
    """Says for each config whether its clusters would gain by cutting tiles along K."""
    if problem.groups or problem.symmetric or problem.a.slab_order:
        return np.False_
    segments, is_for_last = found.pipeline.segments, found.pipeline.splits_last_wave
    blocks, _ = tiling.ranges(problem, found, 1)
    fills = np.where(
        is_for_last, (np.ceil(waves) - waves >= 0.5) & (waves > 1), waves * segments <= 1
    )
    return fills & (blocks >= 2 * (segments + is_for_last))


def _is_mostly_padding(problem: Problem, found: Table, target: Target, kept: Any) -> Any:
    """Says for each config whether a far shorter tile would do. Before Hopper, slow memory can hide
    the arithmetic on padding from the model, but that arithmetic still draws power."""
    shortest = np.min(np.where(kept, found.a.rows, math.inf))
    return target.peaks_with_mma & (found.a.rows >= 4 * max(problem.m, shortest))


def _multiplied(config: Any, problem: Problem, target: Target) -> Problem:
    """Returns the problem that the GEMM usually gets. For float32 in parts, it is theirs."""
    if not config.uses_parts(problem):
        return problem
    if config.takes_tile_lists and float16_parts.suits(problem, target):
        return float16_parts.of_parts(problem)
    return float32_parts.of_parts(problem)


@functools.cache
def _fitting(
    kind: Any, family: str, problem: Problem, target: Target, keeps_bits: bool
) -> tuple[Any, ...]:
    shipped = [x for x in kind.shipped(family) if x.keeps_bits or not keeps_bits]
    offered = [x for x in shipped if x.is_candidate(problem, target)]
    if problem.quantizations:
        offered = [x for x in offered if not x.quantizing_refusal(problem, target)]
    return tuple(x for x in offered if not (x.refusal(target) or x.problem_refusal(problem)))
