"""Saved timings: a line of JSON for each problem, compressed by xz."""

import enum
import json
import lzma
from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxgemm import problem as problems
from jaxgemm.kernels.config import Config
from jaxgemm.kernels.registry import KINDS
from jaxgemm.problem import Functor, Problem

FITTED = Path(__file__).with_name("data") / "fitted.jsonl.xz"
HELD_OUT = FITTED.with_name("held-out.jsonl.xz")
_CLASSES = vars(problems) | {kind.__name__: kind for kind in KINDS}


class Case(NamedTuple):
    kind: str  # It is a kind of problem, as problems.py names them.
    problem: Problem
    family: str | None = None  # This family is forced.


class Record(NamedTuple):
    case: Case
    card: str
    us: dict[Config, float]  # A time is the sum over all kernels of the call.


def write(file: Path, records: Iterable[Record]) -> None:
    with lzma.open(file, "wt") as lines:
        for case, card, us in records:
            line = _encoded((case, card, tuple(us.items())))
            print(json.dumps(line, separators=(",", ":")), file=lines)


def read(file: Path) -> list[Record]:
    with lzma.open(file, "rt") as lines:
        found = [_decoded(json.loads(line)) for line in lines]
    return [Record(Case(*case), card, dict(us)) for case, card, us in found]


def _encoded(x: Any) -> Any:
    """Returns the value as JSON. An instance of a class has its name under the empty key."""
    if isinstance(x, Functor):  # No estimate reads the source.
        x = replace(x, source="")
    if is_dataclass(x):
        given = ((f.name, getattr(x, f.name), f.default) for f in fields(x))
        changed = {
            name: _encoded(value)
            for name, value, default in given
            if value is not default and (isinstance(value, np.dtype) or value != default)
        }
        return {"": type(x).__name__, **changed}
    if isinstance(x, enum.Enum):
        return {"": type(x).__name__, "value": x.value}
    if isinstance(x, np.dtype):
        return {"": "dtype", "name": x.name}
    return [*map(_encoded, x)] if isinstance(x, tuple) else x


def _decoded(x: Any) -> Any:
    if isinstance(x, list):
        return tuple(map(_decoded, x))
    if not isinstance(x, dict):
        return x
    if (name := x.pop("")) == "dtype":
        return np.dtype(x["name"])
    return _CLASSES[name](**{key: _decoded(value) for key, value in x.items()})
