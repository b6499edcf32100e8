"""`jaxgemm.explain` reports what becomes of each matmul in a function."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxgemm import settings
from jaxgemm.epilogue.translation import Fused, Unfused
from jaxgemm.lowering import dry_run
from jaxgemm.lowering.decision import UseKernel
from jaxgemm.primitive.spec import GROUP_SIZES, Aval, Operands, Side
from jaxgemm.problem import Role

_SIGNS = {Role.SCALE: " * ", Role.ZERO_POINT: " about ", Role.TENSOR_SCALE: " * "}


@dataclass(frozen=True)
class Record:
    """The fate of one matmul. Either `kernel`, `config` and `source` are set, or `reason`."""

    signature: str
    kernel: str | None = None
    config: object | None = None
    source: str | None = field(default=None, repr=False)
    reason: str | None = None
    unfused: str | None = None  # It says why XLA applies the epilogue to the kernel's product.
    prepared: str | None = None  # It says what XLA does to the operands first.
    _details: tuple[str, ...] = field(default=(), repr=False)
    rewritten: str | None = None  # It says what `accelerate` folded and fused into the kernel.
    _dot: str | None = field(default=None, repr=False)  # The table names the dot so.
    _is_transposed: bool = field(default=False, repr=False)  # Whether XLA transposes the result.
    # It says why the kernel stores an array that its epilogue quantizes, for a pass to do that.
    unquantized: str | None = None
    flops: int | None = None  # It is twice the multiplications of the kernel's products.

    def __str__(self) -> str:
        details = self._details or (f"XLA, because {self.reason}",)
        return "\n  ".join([self.signature, *details])


class Report(tuple[Record, ...]):
    """The records of a function. Those of `accelerate`'s dots print as a table."""

    def __repr__(self) -> str:
        table = _table([x for x in self if x._dot])
        return "\n".join([*table, *(str(x) for x in self if not x._dot)]) or "no jaxgemm matmuls"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says what becomes of each jaxgemm matmul in `fn(*args, **kwargs)`. Runs and compiles nothing.

    Arguments may be arrays or `jax.ShapeDtypeStruct`s; anything else is passed on as it is. Inside
    `options(target=...)` the answer is for that GPU, and otherwise for JAX's default device.

    Returns:
      A printable tuple of records, one for each matmul in the lowered program. A record has
      `kernel` (its name in a profile), `config` (for `matmul`'s argument) and `source` (CUDA), or
      else the `reason` why no kernel runs. If a kernel runs but leaves an epilogue to XLA,
      `unfused` says why, and `unquantized` if it leaves only the quantizing to a later pass.
      If XLA first converts or dequantizes an operand, or copies a slice, `prepared` says so.
      A matmul whose result is unused has no record. One in a loop has a single
      one, and so has one in equal calls of a `jit` or `checkpoint`, unless `grad` inlines those.

      Under `accelerate`, each of JAX's dots has a record too, and these print as a table. Such a
      dot counts for every call of an inner `jit` or `checkpoint`. `rewritten` says what was folded
      and fused into the kernel.
    """
    return Report(map(_record, lower_dry(fn, args, kwargs)))


def lower_dry(fn: Callable[..., Any], args: Any, kwargs: Any) -> list[dry_run.Lowered]:
    """Returns the decision for each matmul in `fn(*args, **kwargs)`. Compiles nothing."""
    if not callable(fn):
        raise TypeError(
            f"expected a function and then its arguments, not this {type(fn).__name__}. Write "
            "`explain(f, x)`, not `explain(f(x))`, and likewise for autotune."
        )
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}

    # A new function every time, so that no cached lowering is used, or left behind.
    def call(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)])
        # Results may have other leaves too, such as a module's functions, which jit refuses.
        return [x for x in jax.tree.leaves(fn(*args, **kwargs)) if _is_array(x)]

    traced = jax.jit(call).trace(arrays)
    with dry_run.dry_run() as lowered:
        traced.lower(lowering_platforms=("cuda",) if settings.current().target else None)
    return lowered


def _is_array(leaf: object) -> bool:
    """Meshes, dtypes and NumPy's scalars have a `shape` too, and may be static arguments."""
    looks_like_one = hasattr(leaf, "shape") and hasattr(leaf, "dtype")
    return looks_like_one and not isinstance(leaf, type | np.generic)


def _record(lowered: dry_run.Lowered) -> Record:
    signature, use = _signature(lowered), lowered.decision
    # The table leaves out an epilogue's inputs, which would make it too wide.
    dot = f"{_factors(lowered.operands)} -> {_types(lowered.results)}" if lowered.note else None
    if not isinstance(use, UseKernel):
        return Record(signature, reason=use.reason, _dot=dot)
    details = [
        f"problem  {use.problem} on {use.target.name}",
        f"kernels  {', '.join(launch.entry for launch in use.plan.launches)}",
        f"config   {use.config}",
    ]
    if use.config.mirrors(use.problem):
        details.append("symmetry one triangle is computed, and both are stored")
    is_transposed = bool(use.real_form and use.real_form.transposition)
    if use.real_form:
        after = ", whose result XLA then transposes" if is_transposed else ""
        details.append(f"complex  one real product{after}")
    if use.sharding:
        details.append(f"sharding {use.sharding}")
    steps = {side: f"copies the {side} operand, {why}" for side, why in use.copies.items()}
    steps |= {x: f"gathers the {x} operand, because {why}" for x, why in use.ungathered.items()}
    prepared = "; ".join(x for _, x in sorted({**steps, **use.preparations}.items())) or None
    if prepared:
        details.append(f"operands XLA first {prepared}")
    if sliced := [str(side) for side in Side if use.arrangement.sliced[side]]:
        details.append(f"slices   {' and '.join(sliced)}, read in place")
    if gathered := _gathered(use):
        details.append(f"gathers  {gathered}, as the kernel loads")
    unfused = use.fusion.reason if isinstance(use.fusion, Unfused) else None
    if use.fusion:
        details.append(f"epilogue {f'XLA, because {unfused}' if unfused else 'fused'}")
    unquantized = use.fusion.unquantized if isinstance(use.fusion, Fused) else None
    if unquantized:
        details.append(f"quantize after the kernel, because {unquantized}")
    elif use.problem.quantizations:
        details.append("quantize in the kernel")
    if use.plan.scratch_bytes:
        details.append(f"scratch  {sum(use.plan.scratch_bytes):,} bytes")
    rewritten = "; ".join(_rewrites(lowered, is_fused=not unfused)) or None
    if rewritten:
        details.append(f"rewrite  {rewritten}")
    gemm = use.plan.gemm
    return Record(
        signature,
        kernel=gemm.entry,
        config=use.config,
        source=gemm.source,
        unfused=unfused,
        unquantized=unquantized,
        prepared=prepared,
        _details=tuple(details),
        rewritten=rewritten,
        _dot=dot,
        _is_transposed=is_transposed,
        flops=use.problem.flops,
    )


def _gathered(use: UseKernel) -> str:
    return " and ".join(str(side) for side in Side if use.arrangement.gathers[side])


def _rewrites(lowered: dry_run.Lowered, is_fused: bool) -> Iterator[str]:
    """Yields what a kernel does for `accelerate` beside the dot. Unfused steps do not count."""
    if (note := lowered.note) is None:
        return
    if is_fused and len(lowered.operands.by_product()) == 2:
        yield "two products"
    if isinstance(use := lowered.decision, UseKernel) and _gathered(use):
        yield f"gathers {_gathered(use)}"
    if note.folded:
        yield f"folded {', '.join(note.folded)}"
    if is_fused and note.fused:
        yield f"fused {', '.join(note.fused)}"
    if note.declined:
        yield f"no epilogue, because {note.declined}"
    if note.remark:
        yield note.remark


def _table(records: list[Record]) -> list[str]:
    """Returns a line for each kind of dot, so that a model's layers share theirs."""

    def cells(x: Record) -> tuple[str, ...]:
        remarks = [
            x.reason or x.rewritten,
            x.prepared and f"XLA first {x.prepared}",
            "XLA then transposes the result" if x._is_transposed else None,
            x.unquantized and f"quantized after the kernel, because {x.unquantized}",
            x.unfused and f"XLA applies the epilogue, because {x.unfused}",
        ]
        return x._dot or "", x.kernel or "XLA", "; ".join(filter(None, remarks))

    rows = [(str(count), *row) for row, count in Counter(map(cells, records)).items()]
    rows = [("count", "dot", "runs on", "how, or why"), *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _signature(lowered: dry_run.Lowered) -> str:
    operands = lowered.operands
    text = _factors(operands)
    if GROUP_SIZES in operands:
        text += f" in {operands[GROUP_SIZES].size} groups"
    if operands.inputs:
        text += f" with {_types(operands.inputs)}"
    fusion = lowered.decision.fusion if isinstance(lowered.decision, UseKernel) else None
    hidden = fusion.stand_ins if isinstance(fusion, Fused) else ()
    return f"{text} -> {_types(x for i, x in enumerate(lowered.results) if i not in hidden)}"


def _factors(operands: Operands[Aval]) -> str:
    def of(own: Operands[Aval]) -> str:
        signs = (_SIGNS.get(slot.role, ", ") for slot in own)
        text = "".join(x + _types([y]) for x, y in zip(signs, own.flat, strict=True))
        text = text.removeprefix(", ")
        return f"({text})" if len(own) > 1 else text

    return " @ ".join(of(operands.on(side)) for side in Side) if operands else "a call"


def _types(avals: Iterable[Aval]) -> str:
    return ", ".join(f"{x.dtype}{list(x.shape)}" for x in avals)
