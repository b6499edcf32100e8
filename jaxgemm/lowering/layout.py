"""From a contraction of arrays to a problem of strided matrices, with as few copies as can be.

If strides cannot describe the arrays as they are, XLA is asked to store some of them in another
order, smallest first, or to broadcast the inputs of a fusion. Those are stored in out's order.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxgemm.epilogue.forms import Copy
from jaxgemm.epilogue.reduction import Axes
from jaxgemm.epilogue.translation import Fused
from jaxgemm.kernels import float32_parts, tiny
from jaxgemm.lowering import modes
from jaxgemm.lowering.modes import BATCH, LHS, MATRICES, OUT, K, Kind, M, N, kind_of
from jaxgemm.lowering.slices import Slice
from jaxgemm.primitive.arithmetic import Arithmetic
from jaxgemm.primitive.spec import (
    GROUP_START,
    RAGGED,
    Aval,
    Contraction,
    Labels,
    Operands,
    Spec,
    Twins,
)
from jaxgemm.problem import (
    QUANTIZED_BLOCK,
    Algorithm,
    Fusion,
    Gather,
    Input,
    Matrix,
    Problem,
    Quantization,
    Reduction,
    Sink,
    round_up,
)
from jaxgemm.settings import Options

Order = Sequence[int]  # An array's axes as they are stored, slowest first.

_KINDS: tuple[Kind, ...] = (BATCH, M, N, K)

# The tensor cores do about this many multiplications while a byte is written and read again.
MULTIPLICATIONS_A_BYTE = 256


class Picked(NamedTuple):
    """Where a gathered operand's rows come from."""

    gather: Gather
    is_stored: bool  # Whether the source is in memory anyway, in the operand's dtype.


class Stored(NamedTuple):
    """How an operand lies in memory if nothing copies it."""

    aval: Aval
    order: Order
    slice: Slice | None = None  # Its place in a larger array, if a kernel may read it there.
    picked: Picked | None = None


@dataclass(frozen=True)
class Task:
    """A product to lay out."""

    contraction: Contraction
    sizes: Mapping[int, int]  # By label.
    axis_orders: Sequence[Order]  # How lhs, rhs and out are stored at no cost.
    arithmetic: Arithmetic
    dtype: np.dtype  # The product's, unless an epilogue is fused.
    fused: Fused | None = None
    options: Options = field(default_factory=Options)
    gaps: Collection[int] = ()  # Labels that merge with no faster one, if they can help it.
    twins: Twins = ()
    keeps_symmetry: bool = False  # Whether the twins may trade places in the fused results too.
    has_group_start: bool = False
    stacked: bool = False  # This is `Epilogue.stacked`.

    @classmethod
    def of(
        cls, spec: Spec, stored: Operands[Stored], arithmetic: Arithmetic, fused: Fused | None
    ) -> "Task":
        sizes = spec.extents(stored.map(lambda x: x.aval))
        orders = stored.lhs.order, stored.rhs.order, range(len(spec.product))
        dtype = spec.epilogue.product.dtype if spec.epilogue else spec.dtype
        task = cls(spec.contraction, sizes, orders, arithmetic, dtype, fused, spec.options)
        stacked = bool(spec.epilogue and spec.epilogue.stacked)
        task = replace(task, has_group_start=GROUP_START in stored, stacked=stacked)
        return replace(task, twins=spec.twins, keeps_symmetry=spec.keeps_symmetry)

    @property
    def dtypes(self) -> list[np.dtype]:
        """The dtypes in which the kernel has lhs, rhs and out."""
        out = self.fused.dtypes[0] if self.fused else self.arithmetic.stored_dtype(self.dtype)
        return [*self.arithmetic.dtypes, out]

    @property
    def algorithm(self) -> Algorithm:
        """One extreme row changes how all rows are summed in parts, so they are not invariant."""
        is_in_parts = self.arithmetic.algorithm in float32_parts.SCHEMES
        is_barred = is_in_parts and self.options.batch_invariant
        return Algorithm.HIGHEST if is_barred else self.arithmetic.algorithm

    @property
    def may_swap(self) -> bool:
        """Whether lhs and rhs may trade places. Two products share their lhs, and cannot."""
        return self.fused is None or self.fused.products == 1

    def is_symmetric(self, problem: Problem, rows: Labels, columns: Labels) -> bool:
        """Says whether a kernel may mirror the problem, if these labels make up M and N.

        The mirror image of a row lies in all other rows, which rules out `batch_invariant`.
        """
        only_stores = not (problem.reductions or problem.quantizations)
        if self.options.batch_invariant or not only_stores or problem.products > 1:
            return False
        is_paired = len(rows) == len(columns) and {*zip(rows, columns, strict=True)} == {
            *self.twins
        }
        return bool(self.twins) and is_paired and problem.a.dtype == problem.b.dtype

    def fusion(
        self, inputs: tuple[Input, ...], rows: Labels, columns: Labels, column_major: bool = False
    ) -> tuple[Fusion | None, tuple[Axes, ...]]:
        """Returns the fusion if these labels make up M and N, and the axes that it reduces.

        A reduction takes the result's contiguous axis if it can, and else the other. Any further
        axes are left to XLA. If it can take neither, its values are stored.
        """
        if self.fused is None:
            return None, ()
        out, reduced = self.contraction.out, []
        axes = [tuple(out.index(x) for x in y if self.sizes[x] > 1) for y in (columns, rows)]
        sinks = [*self._quantizing(self.fused, axes, column_major)]
        for x in self.fused.reductions:
            choices = (i for i in (column_major, not column_major) if x.can_start_with(axes[i]))
            over_rows = next(choices, None)
            sinks.append(x.dtype if over_rows is None else Reduction(x.reducer, x.dtype, over_rows))
            reduced.append(() if over_rows is None else axes[over_rows])
        fusion = replace(self.fused.reading(inputs, sinks), keeps_symmetry=self.keeps_symmetry)
        return fusion, tuple(reduced)

    def _quantizing(self, fused: Fused, axes: Sequence[Axes], column_major: bool) -> Iterator[Sink]:
        """Yields each quantization's sink, given the axes of N and of M. If its blocks do not lie
        as those of the kernel's tiles do, that is only a dtype."""

        def lies_along(copy: Copy, over_rows: bool) -> bool:
            own, labels = axes[over_rows], [self.contraction.out[x] for x in copy.run]
            if self.contraction.is_ragged and RAGGED in labels:  # Its tiles start anywhere.
                return False
            if own == copy.run:
                return True
            is_whole = math.prod(self.sizes[x] for x in labels) % QUANTIZED_BLOCK == 0
            return over_rows == column_major and is_whole and own[-len(copy.run) :] == copy.run

        for x, dtype in zip(fused.quantizations, fused.dtypes[fused.stored :], strict=False):
            ways = tuple(i for copy in x.copies for i in (False, True) if lies_along(copy, i))
            is_placed = len({*ways}) == len(x.copies)
            yield Quantization(dtype, x.narrow, ways) if is_placed else dtype

    def runs(self, order: Labels) -> list[set[int]]:
        """Returns the labels of each run of quantized blocks that must merge with no others, if
        out is stored in this order."""
        found = []
        for x in self.fused.quantizations if self.fused else ():
            for labels in (tuple(self.contraction.out[i] for i in y.run) for y in x.copies):
                is_whole = math.prod(self.sizes[x] for x in labels) % QUANTIZED_BLOCK == 0
                if not (is_whole and order[-len(labels) :] == labels):
                    found.append({*labels})
        return found


@dataclass(frozen=True)
class Arrangement:
    """A problem, and how the arrays must be stored for it."""

    problem: Problem
    swapped: bool  # Whether the problem's `a` is the right factor.
    axis_orders: tuple[tuple[int, ...], ...]  # Those of lhs, rhs and out.
    input_shapes: tuple[tuple[int, ...], ...]  # What the fusion's inputs must be broadcast to.
    sliced: tuple[bool, ...] = (False, False)  # Whether each side is read in a larger array.
    reduced_axes: tuple[Axes, ...] = ()  # The kernel reduces these, for each reduction.

    @property
    def factors(self) -> tuple[Matrix, Matrix]:
        """The matrices of the left and the right side."""
        a, b = self.problem.a, self.problem.b
        return (b, a) if self.swapped else (a, b)

    @property
    def gathers(self) -> tuple[Gather | None, ...]:
        """How the kernel gathers the left and the right side, if it does."""
        return self.problem.gathers[::-1] if self.swapped else self.problem.gathers


def arrange(task: Task) -> Arrangement:
    """Lays out a dense product."""
    allows_tiny = tiny.is_allowed(task.arithmetic.dtypes, task.algorithm, task.options)
    found = _search(task, task.options.batch_invariant, allows_tiny)
    problem = found.problem
    takes_slabs = allows_tiny and tiny.is_tiny(problem.m, problem.n, problem.k)
    # The parts of a float32 are stored as the slabs of a problem, which must have no others.
    if task.arithmetic.algorithm in float32_parts.SCHEMES and problem.slabs > 1 and not takes_slabs:
        return _search(replace(task, gaps=()), fixed_sum=True, allows_tiny=False)
    return found


def _search(task: Task, fixed_sum: bool, allows_tiny: bool) -> Arrangement:
    """Returns the first arrangement that strides describe, in the order of the bytes to copy.

    With `fixed_sum`, several summed axes become one K in an order that no size affects. With
    `allows_tiny`, matrices that suit the tiny kernel are not merged to fill tiles.
    """
    arrays = zip(task.contraction.arrays, task.axis_orders, strict=True)
    stored = [tuple(labels[axis] for axis in order) for labels, order in arrays]
    summed = [x for x in task.contraction.lhs if kind_of(x, stored) == K and task.sizes[x] > 1]
    for orders in _reorderings(task, stored, fixed_sum):
        found = _cheapest(task, orders, allows_tiny)
        in_order = [label for label in orders[LHS] if label in summed] == summed
        if found and (not fixed_sum or (in_order and found.problem.slabs == 1)):
            return found
    if task.gaps:
        return _search(replace(task, gaps=()), fixed_sum, allows_tiny)
    raise AssertionError("with every array reordered, each kind of axis merges into one mode")


def _reorderings(task: Task, stored: list[Labels], fixed_sum: bool) -> Iterator[list[Labels]]:
    """Yields orders for lhs, rhs and out, from those that copy no bytes to those that copy all."""
    nbytes = [
        math.prod(map(task.sizes.__getitem__, stored[i])) * task.dtypes[i].itemsize
        for i in MATRICES
    ]
    # A copy that keeps its stored rows whole is cheaper.
    innermost = [kind_of(labels[-1], stored) if labels else BATCH for labels in stored]
    if not task.may_swap:
        innermost[OUT] = N
    subsets = [moved for count in range(4) for moved in itertools.combinations(MATRICES, count)]
    for moved in sorted(subsets, key=lambda moved: sum(nbytes[i] for i in moved)):
        # A copied array orders the axes of each kind as an array that stays does.
        models = {kind: stored[min(kind, key=moved.__contains__)] for kind in _KINDS}
        if fixed_sum:
            models[K] = task.contraction.lhs
        yield [
            _grouped(i, stored, models, innermost[i]) if i in moved else stored[i] for i in MATRICES
        ]


def _grouped(
    array: int, stored: Sequence[Labels], models: Mapping[Kind, Labels], innermost: Kind
) -> Labels:
    """Orders an array's labels kind by kind, batches first, and each kind as its model does."""
    return tuple(
        label
        for kind in sorted(_KINDS, key=lambda kind: kind == innermost != BATCH)
        if array in kind
        for label in models[kind]
        if kind_of(label, stored) == kind
    )


def _cheapest(task: Task, orders: Sequence[Labels], allows_tiny: bool) -> Arrangement | None:
    """Chooses between reading a fusion's inputs as they are, and having XLA broadcast them.

    An input that has only some of the axes of M, say, keeps those axes from merging. So does a
    reduction or a quantization along only some of them, whose values must otherwise be stored.
    """
    out = task.contraction.out
    as_given = [
        {label for label, extent in zip(out, x.shape, strict=True) if extent > 1}
        for x in (task.fused.inputs if task.fused else ())
    ]
    kinds = [{kind_of(label, orders) for label in labels} for labels in as_given]
    broadcast = [{label for label in out if kind_of(label, orders) in own} for own in kinds]
    reduced = [{out[i] for i in x.axes} for x in (task.fused.reductions if task.fused else ())]
    apart = [*reduced, *task.runs(orders[OUT])]
    merged = _in_orders(task, orders, broadcast, allows_tiny)
    if merged is None or not (as_given or apart):
        return merged
    strided = _in_orders(task, orders, as_given, allows_tiny, apart)
    return strided if strided and _work(strided) <= _work(merged) + modes.WORTH_A_COPY else merged


def _in_orders(
    task: Task,
    orders: Sequence[Labels],
    inputs: Sequence[set[int]],
    allows_tiny: bool,
    apart: Sequence[set[int]] = (),
) -> Arrangement | None:
    """Builds the problem for these orders and these labels of inputs, if strides describe it.

    The labels of each set in `apart` merge only with each other.
    """
    fused, subsets = task.fused, [*inputs, *apart]
    found = modes.express(
        [*orders, *(tuple(filter(labels.__contains__, orders[OUT])) for labels in subsets)],
        task.sizes,
        [*task.dtypes, *(x.dtype for x in (fused.inputs if fused else ()))],
        row_major=not task.may_swap,
        allows_tiny=allows_tiny,
        gaps=task.gaps,
    )
    if found is None:
        return None
    swapped = found.problem.out.column_major
    fusion, reduced_axes = task.fusion(found.inputs, found.rows, found.columns, swapped)
    problem = replace(found.problem, fusion=fusion, algorithm=task.algorithm)
    problem = replace(problem, symmetric=task.is_symmetric(problem, found.rows, found.columns))
    return Arrangement(
        problem.transposed() if swapped else problem,
        swapped,
        tuple(tuple(map(task.contraction.arrays[i].index, orders[i])) for i in MATRICES),
        tuple(
            tuple(task.sizes[label] if label in labels else 1 for label in task.contraction.out)
            for labels in inputs
        ),
        reduced_axes=reduced_axes,
    )


def multiplications(problem: Problem, tile: int) -> int:
    """Counts the multiplications of a problem in whole tiles of this side."""
    area = problem.batch * round_up(problem.m, tile) * round_up(problem.n, tile)
    return area * problem.slabs * problem.k * problem.products


def _work(arrangement: Arrangement) -> int:
    """Counts the multiplications, and the equivalent of the bytes that the fusion moves."""
    inputs = zip(arrangement.input_shapes, arrangement.problem.inputs, strict=True)
    nbytes = sum(math.prod(shape) * x.dtype.itemsize for shape, x in inputs)
    nbytes += arrangement.problem.written_bytes
    return multiplications(arrangement.problem, modes.TILE) + nbytes * MULTIPLICATIONS_A_BYTE
