"""What the compositions of kernel/sm80_gemm.cuh share: warps that multiply with mma.sync."""

from abc import abstractmethod
from dataclasses import dataclass

from jaxgemm.kernels import arguments
from jaxgemm.kernels.arguments import WARP_SIZE, cuda_bool, cuda_type
from jaxgemm.kernels.config import Buffers, Config
from jaxgemm.problem import Problem, ceil_div
from jaxgemm.runtime.launch import Argument, Launch
from jaxgemm.target import KIB, Target

SHARE_OF_HOPPER_PEAK = 0.62  # What mma.sync reaches there.
_REGISTERS_PER_SM = 65536


@dataclass(frozen=True, kw_only=True)
class MmaConfig(Config):
    warps_m: int
    warps_n: int

    @property
    def threads(self) -> int:
        return self.warps_m * self.warps_n * WARP_SIZE

    @property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * self.tile_k * 2

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @property
    @abstractmethod
    def registers(self) -> int:
        """As many as a thread may need."""

    def blocks_per_sm(self, target: Target) -> int:
        counts = range(1, _REGISTERS_PER_SM // (self.registers * self.threads) + 1)
        return sum(self.shared_bytes <= target.shared_bytes_each(blocks) for blocks in counts)

    def refusal(self, target: Target) -> str | None:
        if self.shared_bytes > target.shared_bytes:
            return (
                f"it needs {self.shared_bytes // KIB} KiB of shared memory, "
                f"and {target.name} has {target.shared_bytes // KIB} KiB"
            )
        return None

    def _compose(
        self,
        problem: Problem,
        target: Target,
        buffers: Buffers,
        *,
        name: str,
        parts: tuple[str, str, str],
        schedule: tuple[int, Argument],
        layered: bool = True,
    ) -> Launch:
        """`parts` are the C++ types of the scheduler, the mainloop and the epilogue."""
        a, b, out = problem.a, problem.b, problem.out
        tiles, scheduler = schedule
        separator = ",\n    "
        definitions = f"""\
using A = OperandTile<{cuda_type(a)}, {self.tile_m}, {self.tile_k}, {cuda_bool(a.column_major)}>;
using B = OperandTile<{cuda_type(b)}, {self.tile_n}, {self.tile_k}, {cuda_bool(b.column_major)}>;
using Mma = WarpMma<A, B, {self.warps_m}, {self.warps_n}>;
using OutputPiece = Piece<{cuda_type(out)}, Mma::kColumns, false, false>;
using Kernel = Sm80Gemm<
    {separator.join(parts)}>;
"""
        blocks_per_layer = arguments.divisor(ceil_div(problem.k, self.tile_k))
        operands = {
            "a": arguments.tensor(a, buffers.a, const=True),
            "b": arguments.tensor(b, buffers.b, const=True),
            "blocks_per_layer": blocks_per_layer if layered else arguments.NO_DIVISOR,
        }
        return Launch(
            entry=f"jaxgemm_{self.family}_{self.tile_m}x{self.tile_n}x{self.tile_k}_{name}",
            arch=target.arch,
            header="kernel/sm80_gemm.cuh",
            definitions=definitions,
            arguments={
                "scheduler": scheduler,
                "mainloop": {"operands": operands},
                "out": arguments.tensor(out, buffers.out, const=False),
            },
            blocks=tiles,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            blocks_per_sm=self.blocks_per_sm(target),
        )
