"""JAX's dots as jaxgemm's products, with the transposes and the casts around them folded in."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgemm.dtypes import BF16, F32, HALVES, INT32, holds
from jaxgemm.jaxpr.dataflow import Array, Step
from jaxgemm.lowering.layout import Stored
from jaxgemm.ops.operands import Scaled
from jaxgemm.ops.product import Product
from jaxgemm.primitive.arithmetic import Arithmetic, choose_arithmetic
from jaxgemm.primitive.spec import (
    GROUP,
    RAGGED,
    Block,
    Contraction,
    Labels,
    Note,
    Operands,
    Side,
    Slot,
    Twins,
)
from jaxgemm.problem import Algorithm, Role
from jaxgemm.select import exactness
from jaxgemm.settings import Options
from jaxgemm.target import Target
from jaxgemm.transform.accelerate.graph import Graph

# Newer versions of JAX add parameters, which a dot that jaxgemm takes leaves unset.
_UNDERSTOOD = frozenset(
    {
        "dimension_numbers",
        "out_sharding",
        "precision",
        "preferred_element_type",
        "ragged_dot_dimension_numbers",
    }
)
CAST = "widening cast"
_choose_arithmetic = lru_cache(maxsize=1024)(choose_arithmetic)  # Planning asks often for each dot.


@dataclass(frozen=True)
class Dequantization:
    """What a kernel applies to a dot's operand of 8 or 4 bits. The other operand has 16."""

    arrays: tuple[tuple[Role, Array], ...]  # These are its scales and zero points.
    block: Block
    # The program made them of these, which must stay in memory in case XLA keeps the dot.
    sources: Sequence[Array] = field(compare=False)
    # The main loop reads these. It is None if there are no scales.
    stored: Operands[Stored] | None = field(default=None, compare=False)
    scales_the_other: bool = False  # Whether XLA multiplies the other operand by the scale.
    wide: "Dot | None" = field(default=None, compare=False)  # It has the dequantized operand.
    spared_us: float = field(default=0, compare=False)  # XLA takes so much longer than that dot.
    is_fused: bool = field(default=False, compare=False)  # Whether XLA does both in one kernel.


class Scale(NamedTuple):
    """The scales of an operand that `accelerate` has quantized."""

    array: Array
    block: Block


@dataclass(frozen=True)
class Dot:
    """A step that multiplies, with the arrays that a kernel would read and write instead."""

    step: Step
    contraction: Contraction
    lhs: Array
    rhs: Array
    out: Array
    sizes: Array | None = None  # A ragged dot has its groups' sizes here.
    folded: tuple[str, ...] = ()
    narrow: Dequantization | None = None
    scales: tuple[Scale, ...] = ()  # A narrowed dot has one for lhs and one for rhs.
    remark: str | None = None  # It says what became of a dequantization, or of `quantize=`.
    column_major: tuple[bool, ...] = (False, False, False)  # A kernel takes lhs, rhs or out so.
    twins: Twins = ()  # A symmetric dot has these.
    # It says whether a later array has equal bits across the diagonal, if `out` has.
    is_mirrored: Callable[[Array], bool] = field(default=lambda _: False, compare=False)
    unfolded: "Dot | None" = field(default=None, compare=False)  # This is the program's own.
    transpose: Step | None = field(default=None, compare=False)  # It makes `out` in the program.

    def install(self) -> None:
        """Makes the step read and write these arrays."""
        inputs = [*self.operands, *(self.narrow.sources if self.narrow else ())]
        self.step.inputs, self.step.outputs, self.out.step = inputs, [self.out], self.step

    def uninstall(self) -> None:
        """Gives the step its own arrays back, so that XLA sees the dot as it was written."""
        self.out.step = self.transpose
        (self.unfolded or self).install()

    @property
    def operands(self) -> list[Array]:
        scales = [x for _, x in self.narrow.arrays] if self.narrow else [x for x, _ in self.scales]
        return [self.lhs, self.rhs, *([self.sizes] if self.sizes else []), *scales]

    @property
    def for_xla(self) -> "Dot":
        """The same product, of operands that XLA has dequantized."""
        return (self.narrow and self.narrow.wide) or self

    @property
    def precision(self) -> Any:
        return self.step.params["precision"]

    def axes(self, lhs: bool, rhs: bool, out: bool) -> list[int]:
        """Returns the labels that are on exactly the flagged arrays and longer than 1, in order."""
        return [*self._long_labels.get((lhs, rhs, out), ())]

    def size(self, *labels: int) -> int:
        return math.prod(map(self.extents.__getitem__, labels))

    @cached_property
    def extents(self) -> dict[int, int]:
        """The size of each label."""
        shapes = self.lhs.aval.shape + self.rhs.aval.shape + self.out.aval.shape
        return dict(zip(sum(self.contraction.arrays, ()), shapes, strict=True))

    @cached_property
    def _long_labels(self) -> dict[tuple[bool, ...], list[int]]:
        lhs, rhs, out = self.contraction.arrays
        found: dict[tuple[bool, ...], list[int]] = {}
        for x in dict.fromkeys(out + lhs):
            if self.extents[x] > 1:
                found.setdefault((x in lhs, x in rhs, x in out), []).append(x)
        return found

    @property
    def batch_axes(self) -> list[int]:
        return self.axes(True, True, True)

    @property
    def row_axes(self) -> list[int]:
        return self.axes(True, False, True)

    @property
    def column_axes(self) -> list[int]:
        return self.axes(False, True, True)

    @cached_property
    def k(self) -> int:
        return self.size(*self.axes(True, True, False))

    @cached_property
    def sides(self) -> tuple[int, int, int]:
        """The product's M, N and K."""
        return self.size(*self.row_axes), self.size(*self.column_axes), self.k

    def arithmetic(self, card: Target, dtype: Any = None) -> Arithmetic | str:
        """Returns how a kernel would compute the dot, or why none can. `dtype` is the result's."""
        if any(max(x.block) > 1 for x in self.scales):
            return Arithmetic((self.lhs.aval.dtype, self.rhs.aval.dtype), Algorithm.PROMOTED)
        dtypes = self.lhs.aval.dtype, self.rhs.aval.dtype, dtype or self.out.aval.dtype
        return _choose_arithmetic(*dtypes, self.precision, self.k, card)

    def swapped(self) -> "Dot":
        return self._swapped

    def facing(self, side: Side) -> "Dot":
        """Returns the dot with this side as lhs, or undoes that."""
        return self if side == Side.LEFT else self.swapped()

    @cached_property
    def _swapped(self) -> "Dot":
        lhs, rhs, out = self.contraction.arrays
        sides = replace(self, lhs=self.rhs, rhs=self.lhs, twins=tuple(x[::-1] for x in self.twins))
        return replace(sides, contraction=Contraction(rhs, lhs, out), scales=self.scales[::-1])

    @property
    def scales_terms(self) -> bool:
        """Whether the sum needs scaled weights. Against float16, unscaled ones cannot overflow."""
        return bool(self.narrow) and BF16 in (self.lhs.aval.dtype, self.rhs.aval.dtype)

    def factors(self, values: Mapping[Array, Any]) -> list[Any]:
        """Returns lhs and rhs as the operations pass them, from the operands' values or types."""
        if self.scales:
            sides = zip((self.lhs, self.rhs), self.scales, strict=True)
            return [Scaled(values[x], {Role.SCALE: values[y]}, block) for x, (y, block) in sides]
        if not (self.narrow and self.narrow.arrays):
            return [values[self.lhs], values[self.rhs]]
        by_block, block = {role: values[x] for role, x in self.narrow.arrays}, self.narrow.block
        pair = values[self.lhs], values[self.rhs]
        return [Scaled(x, by_block, block) if x.dtype.itemsize == 1 else x for x in pair]

    @property
    def stored(self) -> Operands[Stored] | None:
        """The factors with the scales that the main loop reads, if it reads any."""
        if not self.scales:
            return self.narrow.stored if self.narrow else None
        found: dict[Slot, Any] = {}
        for side, (scale, block) in zip(Side, self.scales, strict=True):
            slot = Slot(Role.FACTOR, side, labels=self.contraction.arrays[side])
            found[slot] = self.operands[side].aval
            if max(block) > 1:
                found[replace(slot, role=Role.SCALE, block=block)] = scale.aval
        return Operands((slot, Stored(x, range(x.ndim))) for slot, x in found.items())

    def product(
        self, values: dict[Array, Any], options: Options, note: Note, keeps_symmetry: bool
    ) -> Product:
        """Returns the dot as a call, which gives the transpose of a column-major result."""
        out: Any = self.out.aval
        given = {x: jnp.asarray(values[x]) for x in self.operands}
        sizes = given[self.sizes].astype(INT32) if self.sizes else None
        # Lowering would look through a bare transpose, and ask for the array itself row-major.
        pairs = zip(self.factors(given), self.column_major, strict=False)
        factors = [lax.optimization_barrier(x.mT) if flag else x for x, flag in pairs]
        if self.column_major[2]:
            (out,) = jax.make_jaxpr(jnp.matrix_transpose)(out).out_avals
        arrays = zip(self.contraction.arrays, self.column_major, strict=True)
        contraction = Contraction(*((*x[:-2], x[-1], x[-2]) if flag else x for x, flag in arrays))
        typed = out, self.precision, bool(out.sharding.mesh.explicit_axes)
        found = Product.of(contraction, factors, *typed, sizes)
        spec = replace(
            found.spec,
            options=options,
            note=note,
            spares_memory=True,
            twins=self.twins,
            keeps_symmetry=keeps_symmetry,
            scales_terms=self.scales_terms,
        )
        return found._replace(spec=spec)


def describe(step: Step) -> Dot | str:
    """Returns the step as a product of jaxgemm's, or why it is none."""
    for name, value in step.params.items():
        if name not in _UNDERSTOOD and value is not None:
            return f"it has a {name}"
    lhs, rhs, *sizes = step.inputs
    if step.name == "dot_general":
        numbers, order = step.params["dimension_numbers"], range(step.outputs[0].aval.ndim)
        contraction = Contraction.of(lhs.aval.ndim, rhs.aval.ndim, numbers, tuple(order))
        return Dot(step, contraction, lhs, rhs, step.outputs[0])
    ragged = _ragged(step.params["ragged_dot_dimension_numbers"], *(x.aval for x in step.inputs))
    if ragged is None:
        return "no kernel takes a ragged dot with these axes"
    return Dot(step, ragged, lhs, rhs, step.outputs[0], sizes[0])


def _ragged(numbers: lax.RaggedDotDimensionNumbers, lhs: Any, rhs: Any, sizes: Any) -> Any:
    """Returns the contraction of `lax.ragged_dot` or of its gradients, in any layout."""
    (lhs_summed, rhs_summed), (batch, _) = numbers.dot_dimension_numbers
    if batch or (lhs.ndim, sizes.ndim, len(lhs_summed)) != (2, 1, 1):
        return None

    def matrix(label: int, axis: int, other: int) -> Labels:
        return (label, other) if axis == 0 else (other, label)

    m, n, k = range(3)
    (ragged,), groups = numbers.lhs_ragged_dimensions, list(numbers.rhs_group_dimensions)
    if ragged not in lhs_summed and groups == [0] and rhs.ndim == 3:
        stack = (GROUP, *matrix(k, rhs_summed[0] - 1, n))
        return Contraction(matrix(RAGGED, ragged, k), stack, (RAGGED, n))
    if ragged in lhs_summed and not groups and rhs.ndim == 2:
        pair = matrix(RAGGED, ragged, m), matrix(RAGGED, rhs_summed[0], n)
        return Contraction(*pair, (GROUP, m, n))
    return None


def fold_transposes(dot: Dot, graph: Graph) -> Dot:
    return fold_result(fold_operands(dot), graph)


def fold_operands(dot: Dot) -> Dot:
    dot = _fold_lhs(dot, "left")
    is_transposed = dot.rhs.step and dot.rhs.step.name == "transpose"
    return _fold_lhs(dot.swapped(), "right").swapped() if is_transposed else dot


def _fold_lhs(dot: Dot, side: str) -> Dot:
    """Reads lhs from before its transposes."""
    while (step := dot.lhs.step) and step.name == "transpose":
        order = step.params["permutation"]
        labels = tuple(dot.contraction.lhs[order.index(i)] for i in range(len(order)))
        if GROUP in labels[1:]:
            break
        dot = replace(dot, contraction=replace(dot.contraction, lhs=labels), lhs=step.inputs[0])
        dot = _noting(dot, f"{side} transpose")
    return dot


def fold_casts(dot: Dot, card: Target) -> Dot:
    """Reads operands from before a cast that only widens them, if a kernel takes them so."""
    lhs, rhs = map(before_widening, (dot.lhs, dot.rhs))
    if (lhs, rhs) == (dot.lhs, dot.rhs) or sums_in_float32(dot, card):
        return dot
    for pair in ((lhs, rhs), (dot.lhs, rhs), (lhs, dot.rhs)):
        narrow = replace(dot, lhs=pair[0], rhs=pair[1])
        found, dtypes = narrow.arithmetic(card), tuple(x.aval.dtype for x in pair)
        # Products of 8-bit operands are summed in another way than those of wider ones.
        is_16_bit = any(x in HALVES for x in dtypes)
        reads_them = isinstance(found, Arithmetic) and found.dtypes == dtypes
        if pair != (dot.lhs, dot.rhs) and is_16_bit and reads_them:
            return _noting(narrow, CAST)
    return dot


def sums_in_float32(dot: Dot, card: Target) -> bool:
    """Says whether a dot needs better sums than those of the tensor cores, which truncate."""
    found = dot.arithmetic(card)
    if isinstance(found, str) or found.dtypes != (F32, F32):
        return False
    is_tf32 = found.algorithm in (Algorithm.FASTEST, Algorithm.TF32)
    return not is_tf32 or (not dot.sizes and exactness.is_thin_or_small(*dot.sides))


def before_widening(array: Array) -> Array:
    if array.step and array.step.name == "convert_element_type":
        (source,) = array.step.inputs
        dtypes = array.aval.dtype, source.aval.dtype
        is_real = all(jnp.issubdtype(x, jnp.floating) or x.name[:3] == "int" for x in dtypes)
        if is_real and dtypes[0] != dtypes[1] and holds(*dtypes):
            return source
    return array


def fold_result(dot: Dot, graph: Graph) -> Dot:
    """Writes the result as the transposes after it would, as long as its rows stay whole."""
    best, moved = dot, dot
    while (step := graph.sole_user(moved.out)) and step.name == "transpose":
        labels = tuple(moved.contraction.out[i] for i in step.params["permutation"])
        moved = replace(dot, contraction=replace(dot.contraction, out=labels), out=step.outputs[0])
        if _has_whole_rows(dot, labels) and (not dot.sizes or labels[0] == GROUP):
            best = _noting(replace(moved, transpose=step), "result transpose")
    return best


def _has_whole_rows(dot: Dot, labels: Labels) -> bool:
    """Says whether a result with its axes in this order is matrices that strides describe.

    The last of two batch axes may lie between the rows, as attention's heads do.
    """
    batch, rows, columns = dot.batch_axes, dot.row_axes, dot.column_axes
    order = [x for x in labels if x in batch + rows + columns]
    places = (1, 2) if len(batch) == 2 and rows and columns else (len(batch),)
    sides = (rows, columns), (columns, rows)
    return any(order == batch[:i] + x + batch[i:] + y for i in places for x, y in sides)


def _noting(dot: Dot, what: str) -> Dot:
    return dot if what in dot.folded else replace(dot, folded=(*dot.folded, what))
