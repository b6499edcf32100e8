"""Which configs are exact enough: none may have more error than XLA's dot on the same shape.

The cost model only estimates time. This one rule judges its candidates, saved winners and a
user's `config`. It does not apply under `batch_invariant`, as it depends on the sizes.
"""

from jaxgemm.dtypes import F32
from jaxgemm.kernels import float32_parts, plan
from jaxgemm.kernels.config import Config
from jaxgemm.kernels.registry import KINDS
from jaxgemm.problem import Algorithm, Problem, Ragged
from jaxgemm.settings import Options
from jaxgemm.target import TENSOR_FAMILIES, Target

# At the default precision, XLA does not round to TF32 if M, N or K is 1, or if the two operands
# have fewer than 100 elements. These limits leave a margin for other versions and other GPUs.
_THINNEST = 2
_FEWEST_ELEMENTS = 2048

# A chain's error grows with its length. cuBLAS splits long sums into small results until they fill
# the GPU, so "highest" must split them more, to be as exact.
_SHORTEST_CHAIN, _CHAINS_OF_A_LARGE_RESULT, _MOST_CHAINS = 128, 32, 256


def refusal(problem: Problem, config: Config, target: Target, options: Options) -> str | None:
    """Returns why this config has too much error, if it has."""
    if options.batch_invariant:
        return None
    if config.family in TENSOR_FAMILIES:
        if rules_out_tensor_cores(problem, options):
            return "it is for the tensor cores, and XLA is more exact on so thin or small a product"
        return None
    if (is_short := config.has_short_chains(problem)) is None:
        is_short = not (_needs_compensation(problem) or _needs_more_splits(problem, config, target))
    return None if is_short else "it adds up K in chains so long that XLA would be more exact"


def rules_out_tensor_cores(problem: Problem, options: Options) -> bool:
    """Says whether the tensor cores are too inexact. Forced, they give their best product."""
    if options.batch_invariant:
        return False
    is_forced = options.family in TENSOR_FAMILIES
    return forbids_tf32(problem) or (not is_forced and _needs_compensation(problem))


def forbids_tf32(problem: Problem) -> bool:
    """Says whether XLA may compute this float32 product exactly, at the default precision."""
    if problem.algorithm != Algorithm.FASTEST or problem.a.dtype != F32:
        return False
    m, n, k = problem.m, problem.n, problem.k * problem.slabs
    if problem.groups:  # XLA multiplies by all groups at once.
        count = problem.groups.count
        m, k = (m * count, k) if problem.is_ragged(Ragged.K) else (m, k * count)
    return is_thin_or_small(m, n, k)


def is_thin_or_small(m: int, n: int, k: int) -> bool:
    return min(m, n, k) <= _THINNEST or (m + n) * k <= _FEWEST_ELEMENTS


def _needs_compensation(problem: Problem) -> bool:
    """Says whether the sum is long and against a vector. XLA adds that up as a tree, whose error
    hardly grows with K, and only compensated sums are as exact."""
    return problem.has_a_vector and any(kind.compensates(problem) for kind in KINDS)


def _needs_more_splits(problem: Problem, config: Config, target: Target) -> bool:
    """Says whether K should be split further, and there is scratch for half as many splits again.

    Their own sum is a chain too, so more than the square root of K would add error.
    """
    if problem.algorithm != Algorithm.HIGHEST:
        return False
    k = problem.k * problem.slabs
    filling = float32_parts.filling_splits(problem, target)
    wanted = min(k / _SHORTEST_CHAIN, k**0.5, max(filling, _CHAINS_OF_A_LARGE_RESULT), _MOST_CHAINS)
    return config.splits < wanted and 1.5 * config.splits <= plan.most_splits(problem)
