"""What became of each dot, for `explain`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from jaxgemm.epilogue.dataflow import Step
from jaxgemm.transform.accelerate.kernel import Kernel


class Note(NamedTuple):
    factors: Sequence[Any]  # The types of lhs and of each rhs.
    results: Sequence[Any]
    reason: str | None = None  # Why it was left to XLA.
    rewritten: str | None = None  # What else a kernel does.


_notes: ContextVar[list[Note] | None] = ContextVar("notes", default=None)


@contextmanager
def collected() -> Iterator[list[Note]]:
    notes: list[Note] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def add_left_to_xla(step: Step, reason: str) -> None:
    _add(Note([x.aval for x in step.inputs[:2]], [step.outputs[0].aval], reason))


def add_kernel(kernel: Kernel) -> None:
    first = kernel.dots[0]
    folded = dict.fromkeys(x for dot in kernel.dots for x in dot.folded)
    fused = dict.fromkeys(_name(x.array.step) for x in kernel.steps if x.array.step)
    parts = [
        "two products" if len(kernel.dots) == 2 else None,
        folded and f"folded {', '.join(folded)}",
        fused and f"fused {', '.join(fused)}",
        kernel.declined and f"no epilogue, because {kernel.declined}",
    ]
    factors = [first.lhs.aval, *(dot.rhs.aval for dot in kernel.dots)]
    results = [first.out.aval.update(dtype=x.aval.dtype) for x in kernel.results]
    _add(Note(factors, results, rewritten="; ".join(x for x in parts if x) or None))


def _name(step: Step) -> str:
    return {"add_any": "add", "convert_element_type": "cast"}.get(step.name, step.name)


def _add(note: Note) -> None:
    if (notes := _notes.get()) is not None:
        notes.append(note)
