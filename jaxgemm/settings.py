"""`jaxgemm.options`: settings that hold for a block of code."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxgemm import target as targets
from jaxgemm.dtypes import E4M3, INT8

NARROW_DTYPES = {"fp8": E4M3, "int8": INT8}


class Origin(NamedTuple):
    """A product that keeps its precision, and so do those of its derivatives."""

    traceback: Any  # They all have this very object.
    reason: str


class Narrowing(NamedTuple):
    """What `accelerate(fn, quantize=name)` asks of one traced function."""

    name: str
    sensitive: tuple[Origin, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return NARROW_DTYPES[self.name]

    def __repr__(self) -> str:
        return repr(self.name)


@dataclass(frozen=True)
class Options:
    """The settings in force. `options` says what each means."""

    target: str | None = None
    family: str | None = None
    batch_invariant: bool = False
    fallback: str = "xla"
    narrowing: Narrowing | None = None  # Only a call that `accelerate` has staged has this.


# A user context is part of jit's cache key, so a change of options traces again.
_context = jax.make_user_context(Options())


def current() -> Options:
    return _context.value


def using(chosen: Options) -> AbstractContextManager[None]:
    """Puts exactly these options in force."""
    return _context(chosen)


@contextmanager
def options(
    *,
    target: str | None = None,
    family: Literal["sm80", "sm90", "simt"] | None = None,
    batch_invariant: bool | None = None,
    fallback: Literal["xla", "error"] | None = None,
) -> Iterator[None]:
    """Sets options for the matmuls that this thread traces inside a `with` block.

    Blocks nest, and an option that is left out is inherited. A matmul keeps the options it was
    traced with, through lowering and in its derivatives.

    Args:
      target: The GPU to lower for, such as "h100", "a100", "l40", "rtx4090" or "rtx3090". By
        default, the one that JAX runs on. With it, lowering and `explain` work without a GPU.
      family: Forces the "sm90" (Hopper) or "sm80" (Ampere and later) kernels for tensor cores, or
        the "simt" ones for CUDA cores, which take float32 and float64.
      batch_invariant: If true, a row of the result has the same bits whatever other rows or batch
        entries are in the call. On CUDA, a matmul that no kernel covers then raises.
      fallback: On CUDA, what becomes of a matmul that no kernel covers. "xla", the default, leaves
        it to XLA; "error" raises `NotImplementedError`.
    """
    if target is not None:
        target = targets.named(target).name
    _check_choice("family", family, targets.FAMILIES)
    _check_choice("batch_invariant", batch_invariant, (False, True))
    _check_choice("fallback", fallback, ("xla", "error"))
    given: dict[str, Any] = {
        "target": target,
        "family": family,
        "batch_invariant": batch_invariant,
        "fallback": fallback,
    }
    with using(replace(current(), **{k: v for k, v in given.items() if v is not None})):
        yield


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"unknown {name} {value!r}: choose {' or '.join(map(repr, choices))}")
