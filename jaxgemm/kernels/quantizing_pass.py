"""The launches of the pass that quantizes an array, in several forms from one read."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxgemm.dtypes import F32
from jaxgemm.kernels import arguments, passes
from jaxgemm.kernels.arguments import WARP_SIZE, cuda_bool, cuda_type, template
from jaxgemm.problem import QUANTIZED_BLOCK, Gather, Matrix, ceil_div, round_up
from jaxgemm.runtime.launch import Argument, Launch
from jaxgemm.target import CHUNK_BYTES, WORD_BYTES, Target

_WARPS = 8
_REGISTERS = 64  # These hold a thread's eight chunks in flight, and then its 32 floats.
_BITS = np.dtype(np.uint32)  # Maxima are compared as their bits.

Shape = tuple[int, int, int]  # The matrices of a stack, the lines of each, and a line's length.
Job = tuple[str, Argument]  # A C++ type, and its members.


class Span(enum.StrEnum):
    """What shares a scale. The values name the types in kernel/quantize.cuh."""

    LINE = "LineForm"  # 128 neighbours do.
    TILE = "TileForm"  # 128 x 128 elements do.
    AXIS = "AxisForm"  # A whole row or column does.


class Copy(NamedTuple):
    """One quantized form. Its stored rows are the source's rows, or else the source's columns."""

    of_columns: bool
    span: Span
    has_maxima: bool = False  # Whether an operand gives the maxima of a whole axis.


@dataclass(frozen=True)
class Quantizing:
    """One call. Its buffers are the source, any indices and fill, the given maxima, each copy's
    values and scales, and then scratch for any other maxima."""

    source: Matrix
    rounded_to: np.dtype  # The source's elements are cast to this first.
    dtype: np.dtype
    copies: tuple[Copy, ...]
    gather: Gather | None = None  # With this, the source's stored rows are picked by indices.

    @property
    def _gathering_buffers(self) -> range:
        return range(1, 2 + self.gather.has_fill if self.gather else 1)

    def values_shape(self, copy: Copy) -> Shape:
        """Rows are padded with zeros to whole chunks, so that a product reads them aligned. For
        any other reader XLA copies them out, which it does quickly only in whole words."""
        source, count = self.source, math.prod(self.source.stack)
        lines, length = (source.outer, source.inner)[:: -1 if copy.of_columns else 1]
        is_padded = count * lines * length % WORD_BYTES == 0
        return count, lines, round_up(length, CHUNK_BYTES) if is_padded else length

    def scales_shape(self, copy: Copy) -> Shape:
        count, lines, length = self.values_shape(copy)
        blocks = 1 if copy.span == Span.AXIS else ceil_div(length, QUANTIZED_BLOCK)
        return count, ceil_div(lines, QUANTIZED_BLOCK) if copy.span == Span.TILE else lines, blocks

    @property
    def scratch_bytes(self) -> list[int]:
        searched = (x for x in self.copies if x.span == Span.AXIS and not x.has_maxima)
        return [math.prod(self.scales_shape(x)) * _BITS.itemsize for x in searched]

    def launches(self, target: Target) -> list[Launch]:
        first_given = self._gathering_buffers.stop
        first_result = first_given + sum(x.has_maxima for x in self.copies)
        given, cleared = iter(range(first_given, first_result)), list[int]()
        searches, forms = list[Job](), list[Job]()
        for i, copy in enumerate(self.copies):
            way = f"Lines::{'kColumns' if copy.of_columns else 'kRows'}"
            values, scales = _dense(self.dtype, self.values_shape(copy)), self.scales_shape(copy)
            members = {
                "values": arguments.tensor(values, first_result + 2 * i, const=False),
                "scales": arguments.tensor(
                    _dense(F32, scales), first_result + 2 * i + 1, const=False
                ),
            }
            if copy.span == Span.AXIS:
                maxima, scratch = _dense(_BITS, scales), first_result + 2 * len(self.copies)
                buffer = next(given) if copy.has_maxima else scratch + len(cleared)
                members["maxima"] = arguments.tensor(maxima, buffer, const=True)
                if not copy.has_maxima:
                    found = {"maxima": arguments.tensor(maxima, buffer, const=False)}
                    searches.append((template("AxisMaxima", way), found))
                    cleared.append(buffer)
            forms.append((template(copy.span, cuda_type(values), way), members))
        last = self._launch(forms, target, backwards=False)
        if not searches:
            return [last]
        first = self._launch(searches, target, backwards=True)
        return [replace(first, entry="jaxgemm_maxima", clear=tuple(cleared)), last]

    def _gathering(self) -> Job:
        if self.gather is None:
            return "NoGather", {}
        kind = template("Gather", cuda_type(self.source), cuda_bool(self.gather.has_fill))
        return kind, arguments.gathering(self.gather, self.source, *self._gathering_buffers)

    def _launch(self, jobs: Sequence[Job], target: Target, *, backwards: bool) -> Launch:
        source, threads = self.source, _WARPS * WARP_SIZE
        across, down = (
            ceil_div(source.inner, QUANTIZED_BLOCK),
            ceil_div(source.outer, QUANTIZED_BLOCK),
        )
        tiles, grid = arguments.cell_grid(source, across, down)
        types = cuda_type(source), cuda_type(replace(source, dtype=self.rounded_to))
        shared_bytes = (
            QUANTIZED_BLOCK * QUANTIZED_BLOCK * self.rounded_to.itemsize + _WARPS * _BITS.itemsize
        )
        picking, picks = self._gathering()
        return passes.launch(
            "quantize",
            template(
                "Quantize", *types, picking, cuda_bool(backwards), *(kind for kind, _ in jobs)
            ),
            target,
            arguments={
                "grid": grid,
                "source": arguments.tensor(source, 0, const=True),
                "gather": picks,
                **{f"job{i}": members for i, (_, members) in enumerate(jobs)},
            },
            blocks=tiles,
            threads=threads,
            shared_bytes=shared_bytes,
            blocks_per_sm=target.fitting_blocks(threads * _REGISTERS, shared_bytes),
        )


def stack_of(dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> Matrix:
    """Describes matrices along one batch axis. `strides` are a matrix's and a stored row's."""
    count, outer, inner = shape
    return Matrix(dtype, outer, inner, False, strides[1], (1, count, 1), (0, strides[0], 0))


def _dense(dtype: np.dtype, shape: Shape) -> Matrix:
    return stack_of(dtype, shape, (shape[1] * shape[2], shape[2]))
