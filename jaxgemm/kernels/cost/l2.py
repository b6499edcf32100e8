"""What L2 fails to keep, so that memory has to send it again."""

from typing import Any

import numpy as np

from jaxgemm.problem import Problem, Ragged
from jaxgemm.target import Target

# L2 is two halves that each keep their own copy of a cache line, so misses begin when about half is
# used.
_SHARE_WITHOUT_MISSES, _SHARE_WITHOUT_HITS = 0.5, 0.8


def _misses(nbytes: Any, target: Target) -> Any:
    """Returns the share of reads that miss, if so many bytes are used in turn."""
    return np.interp(nbytes / target.l2_bytes, (_SHARE_WITHOUT_MISSES, _SHARE_WITHOUT_HITS), (0, 1))


def refetched_bytes(problem: Problem, target: Target, wave_elements: Any) -> Any:
    """Returns the bytes of operands that are lost between waves of so many results each.

    A wave covers a square in a band of rows (scheduling.py), and its blocks share what they read.
    The next wave needs the band's rows of `a` again, and the next band needs all of `b`.
    """
    groups = problem.groups.count if problem.groups else 1
    m, n, k = problem.m, problem.n, problem.k * problem.slabs
    height, depth = (m, k / groups) if problem.is_ragged(Ragged.K) else (m / groups, k)
    rows = np.minimum(np.maximum(np.sqrt(wave_elements), wave_elements / n), height)
    columns = np.minimum(wave_elements / rows, n)
    band_bytes = rows * depth * problem.a.bits / 8
    column_bytes = problem.products * depth * problem.b.bits / 8
    of_a = (n / columns - 1) * _misses(band_bytes + columns * column_bytes, target)
    of_b = (height / rows - 1) * _misses(band_bytes + n * column_bytes, target)
    return of_a * problem.a.nbytes + of_b * problem.products * problem.b.nbytes
