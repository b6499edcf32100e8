"""Lets a backward scan compute an activation's residuals again, from the arrays that it also saves.

Without `checkpoint`, a scan saves five arrays for SwiGLU's derivative. No epilogue reads so many,
and two of them determine the rest. Outside a loop, planning finds that by itself. Nor need a
scan save a dequantized weight, whose narrow values the backward one can read where they lie.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence

import jax

from jaxgemm.jaxpr import dataflow
from jaxgemm.jaxpr.dataflow import Array
from jaxgemm.transform.accelerate import kinds
from jaxgemm.transform.accelerate.algebra import patterns
from jaxgemm.transform.accelerate.algebra.calls import Scan
from jaxgemm.transform.accelerate.dequantization import chains
from jaxgemm.transform.accelerate.graph import Graph, nbytes
from jaxgemm.transform.accelerate.terms import is_fusable


def residuals(saved: Mapping[Array, Array], forward: Graph, backward: Graph) -> bool:
    """Changes the backward graph, and says whether it did.

    `saved` maps arrays of the forward graph to the backward one's arguments that get their values.
    """
    changes: dict[Array, Array] = {}
    for value in (x for step in forward.steps for x in step.outputs if x in saved):
        entry = saved[value]
        users = [x for form in patterns.forms(entry, backward) for x in backward.users[form]]
        if not users or not all(kinds.reads_lazily(x) and not kinds.seeks_ties(x) for x in users):
            continue
        sources = _sources(value, saved, changes)
        if sources and sum(map(nbytes, sources)) <= 2 * nbytes(value):  # It saves a write too.
            again = functools.partial(_computed, value, sources)
            (changes[entry],) = backward.trace(again, [saved[x] for x in sources], users[0])
    if changes:
        backward.replace(changes)
    return bool(changes)


def weights(saved: Mapping[Array, Array], forward: Scan, backward: Scan) -> set[Array]:
    """Has the backward scan dequantize for itself. Returns the saved arrays that this spares."""
    entries = dict.fromkeys(forward.entries)
    found = chains.made_from({*entries}, forward.body)
    entry_for = functools.partial(backward.sharing, other=forward)
    changes: dict[Array, Array] = {}
    for value, entry in saved.items():
        if value in found and (users := backward.body.users[entry]):
            sources = [x for x in dataflow.ancestors([value]) if x in entries]
            again = functools.partial(_computed, value, sources)
            (changes[entry],) = backward.body.trace(again, [*map(entry_for, sources)], users[0])
    if changes:
        backward.body.replace(changes)
    return {x for x, entry in saved.items() if entry in changes}


def _computed(value: Array, sources: Sequence[Array], *xs: jax.Array) -> list[jax.Array]:
    return dataflow.evaluate([value], dict(zip(sources, xs, strict=True)))


def _sources(
    value: Array, saved: Mapping[Array, Array], dropped: Mapping[Array, Array]
) -> list[Array]:
    """Returns the arrays that stay saved from which an epilogue could compute this one, if any."""
    found, sources = [value], []
    for array in itertools.islice(found, patterns.MOST_ARRAYS):
        if array is not value and array in saved and saved[array] not in dropped:
            sources.append(array)
        elif step := array.step:
            if not (is_fusable(step) or kinds.is_alias(step) or kinds.is_constant(array)):
                return []
            found += [x for x in dict.fromkeys(step.inputs) if x not in found]
        elif array.constant is None:
            return []
    return sources if len(found) <= patterns.MOST_ARRAYS else []
