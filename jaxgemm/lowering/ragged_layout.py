"""From a ragged contraction to a problem with groups.

One array is a stack of matrices. The other two each have one of its axes, and share the rest: the
ragged axis, and any that `vmap` has added. Those merge into rows, with the ragged axis slowest, so
that a group stays in one piece.

A ragged sum of 8-bit operands is the exception, since the tensor cores read those only along K. Its
operands are stored with the merged axis last. That takes groups of whole blocks of K.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from jaxgemm.epilogue.translation import Fused
from jaxgemm.lowering.layout import Arrangement, Task
from jaxgemm.lowering.modes import LHS, MATRICES, OUT, RHS
from jaxgemm.primitive.spec import (
    GROUP,
    GROUP_SIZES,
    GROUP_START,
    RAGGED,
    Aval,
    Contraction,
    Labels,
    Operands,
    Spec,
)
from jaxgemm.problem import GROUP_BLOCK, Groups, Input, Matrix, Problem, Ragged, Role


def arrange(task: Task) -> Arrangement:
    """Lays out a ragged product. The stack's matrices are taken in whichever layout they have."""
    contraction, sizes, fused = task.contraction, task.sizes, task.fused
    arrays = contraction.arrays
    stack = next(i for i in MATRICES if GROUP in arrays[i])
    rows = _row_labels(contraction)
    sides = [
        arrays[stack][axis] for axis in task.axis_orders[stack] if arrays[stack][axis] != GROUP
    ]
    orders = [
        (GROUP, *sides) if i == stack else (*rows, *set(sides).intersection(arrays[i]))
        for i in MATRICES
    ]
    matrices = [_row_major(task.dtypes[i], orders[i], sizes) for i in MATRICES]

    in_blocks = stack == OUT and task.dtypes[LHS].itemsize == 1
    if stack == OUT:
        swapped = sides[0] in contraction.rhs
        a, b = (matrices[i].transposed() for i in ((RHS, LHS) if swapped else (LHS, RHS)))
        if in_blocks:
            a, b = (replace(x, column_major=False, stride=x.columns) for x in (a, b))
            orders[:OUT] = [(x[-1], *rows) for x in orders[:OUT]]
    else:
        swapped = stack == LHS
        a, b = (matrices[i] for i in ((RHS, LHS) if swapped else (LHS, RHS)))
        b = b if sides[0] in contraction.out else b.transposed()
    inputs, shapes = _inputs(fused, contraction.out, rows, sizes) if fused else ((), ())
    *out_rows, out_columns = (label for label in orders[OUT] if label != GROUP)
    fusion, reduced_axes = task.fusion(inputs, (*out_rows,), (out_columns,))
    if fusion and _writes_halves(task, matrices[OUT]):
        fusion = replace(fusion, has_halves=True)
    along = Ragged.K if stack == OUT else Ragged.ROWS
    groups = Groups(sizes[GROUP], along, task.has_group_start, in_blocks)
    problem = Problem(a, b, matrices[OUT], fusion, task.algorithm, groups=groups)
    by_axis = tuple(tuple(map(arrays[i].index, orders[i])) for i in MATRICES)
    return Arrangement(problem, swapped, by_axis, shapes, reduced_axes=reduced_axes)


def with_sizes_in_rows(spec: Spec, operands: Operands[jax.Array]) -> Operands[jax.Array]:
    """Counts the groups' sizes and start in the problem's rows, in plain JAX."""
    length, *merged = map(spec.extents(operands).__getitem__, _row_labels(spec.contraction))
    if not merged:
        return operands
    counts = operands.where(lambda slot: slot in (GROUP_SIZES, GROUP_START))
    return operands.updated(counts.map(lambda x: x.clip(0, length) * math.prod(merged)))


def sums_whole_blocks(spec: Spec, types: Operands[Aval]) -> bool:
    """Says whether each step of a ragged sum is a block of K, in which no scale changes."""
    _, *merged = _row_labels(spec.contraction)
    scales = types.having(Role.SCALE).items()
    extents = [x.shape[slot.labels.index(label)] for slot, x in scales for label in merged]
    length = math.prod(map(spec.extents(types).__getitem__, merged))
    return length % GROUP_BLOCK == 0 and all(size == 1 for size in extents)


def _writes_halves(task: Task, out: Matrix) -> bool:
    """Says whether two results share their rows. A ragged product could not read them stacked."""
    dtypes = task.fused.dtypes[: task.fused.stored] if task.fused and task.stacked else ()
    is_a_matrix = task.contraction.out[:-1] == (RAGGED,)
    return dtypes[:2] == (out.dtype, out.dtype) and is_a_matrix and out.aligned


def _row_labels(contraction: Contraction) -> Labels:
    """Returns the axes that merge into rows: the ragged one, then those that `vmap` added."""
    first, second = (labels for labels in contraction.arrays if RAGGED in labels)
    return (RAGGED, *(label for label in first if label in second and label != RAGGED))


def _row_major(dtype: np.dtype, order: Labels, sizes: Mapping[int, int]) -> Matrix:
    count = sizes[GROUP] if GROUP in order else 1
    rows = math.prod(sizes[label] for label in order[:-1] if label != GROUP)
    columns = sizes[order[-1]]
    return Matrix(dtype, rows, columns, False, columns, (1, count, 1)).packed(columns)


def _inputs(
    fused: Fused, out: Labels, rows: Labels, sizes: Mapping[int, int]
) -> tuple[tuple[Input, ...], tuple[tuple[int, ...], ...]]:
    """Returns the inputs and their shapes. One with any axis of the rows is broadcast to all."""
    inputs, shapes = [], []
    for index, x in enumerate(fused.inputs):
        extents = dict(zip(out, x.shape, strict=True))
        (columns,) = (extents[label] for label in out if label not in rows)
        has_rows = any(extents[label] > 1 for label in rows)
        if has_rows:
            extents |= {label: sizes[label] for label in rows}
        group_stride = 0
        if index in fused.by_group:
            extents[RAGGED], group_stride = sizes[GROUP], columns
        inputs.append(Input(x.dtype, columns * has_rows, int(columns > 1), (group_stride, 0)))
        shapes.append(tuple(extents.values()))
    return tuple(inputs), tuple(shapes)
