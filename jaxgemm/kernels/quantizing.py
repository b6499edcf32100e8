"""The part of a launch that quantizes a result (block/epilogue/quantizing.cuh)."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxgemm.dtypes import ELEMENT_TYPES
from jaxgemm.kernels.arguments import cuda_bool, cuda_type, template
from jaxgemm.kernels.config import PANEL
from jaxgemm.problem import QUANTIZED_BLOCK, Problem, Quantization
from jaxgemm.runtime.launch import Argument, Integer, Pointer

_LINES_A_WARP = 8


class Team(NamedTuple):
    """Warps whose accumulators are whole rows of a tile, which they quantize together."""

    rows: int
    columns: int
    warps: int
    teams: int  # A block has so many.
    first_barrier: int

    @property
    def type(self) -> str:
        return template("Team", *self)

    def nbytes(self, problem: Problem) -> int:
        """Returns the shared memory in which all teams hold their tiles."""
        return self.teams * sum(map(self.tile_bytes, problem.quantizations))

    def tile_bytes(self, quantization: Quantization) -> int:
        return self.rows * self.columns * quantization.dtype.itemsize

    def refusal(self, problem: Problem) -> str | None:
        """Returns why its tile does not suit a problem, as the kernel sees that, if it does not."""
        for over_rows in ways(problem):
            length, lines = (self.rows, self.columns) if over_rows else (self.columns, self.rows)
            is_even = lines % (self.warps * _LINES_A_WARP) == self.columns % PANEL == 0
            if length % QUANTIZED_BLOCK or not is_even:
                return "its tile does not hold whole blocks of the quantized result"
        return None


def ways(problem: Problem) -> set[bool]:
    """Returns each `over_rows` that a quantized copy has."""
    return {over_rows for x in problem.quantizations for over_rows in x.over_rows}


def include(problem: Problem) -> str:
    """Returns the line of source that a kernel needs to quantize, if the problem asks for that."""
    return '#include "jaxgemm/block/epilogue/quantizing.cuh"\n' * bool(problem.quantizations)


def epilogue(
    problem: Problem, team: Team, types: Sequence[str], argument: Argument
) -> tuple[str, Argument]:
    """Returns the C++ type and the argument of the epilogue with this fusion and these sinks."""
    if not problem.quantizations:
        return template("Epilogue", *types), argument
    return template("QuantizingEpilogue", team.type, *types), [argument]  # That is its base.


def sink(
    problem: Problem,
    number: int,
    buffers: tuple[int, ...],
    team: Team,
    shape: str,
    has_stmatrix: bool,
) -> tuple[str, Argument]:
    """Returns the C++ type and the argument of the sink with this number among the problem's.

    `shape` is the `SubtileShape` that all sinks share.
    """
    *earlier, own = (x for x in problem.sinks[: number + 1] if isinstance(x, Quantization))
    narrow, matrices = ELEMENT_TYPES[own.narrow.name], problem.quantized(own)[::2]
    types = []
    copies: list[Argument] = []
    for x, values, scales in zip(matrices, buffers[::2], buffers[1::2], strict=True):
        types.append(f"QuantizedCopy<{narrow}, Lines::{'kColumns' if x.column_major else 'kRows'}>")
        stride, *batch = (
            Integer(y // x.inner, "long long") for y in (x.stride, *x.stack_strides[1:])
        )
        copies.append(
            {
                "values": Pointer(values, f"{narrow}*"),
                "scales": Pointer(scales, "float*"),
                "outer": Integer(x.outer),
                "inner": Integer(x.inner),
                "stride": stride,
                "batch_stride": [*batch],
            }
        )
    offset = sum(map(team.tile_bytes, earlier))
    kind = template(
        "Quantizing", shape, cuda_type(own), cuda_bool(has_stmatrix), team.type, offset, *types
    )
    return kind, {"copies": copies}
