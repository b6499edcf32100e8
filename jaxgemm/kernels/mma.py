"""What the compositions of kernel/sm80_gemm.cuh share: warps that multiply with mma.sync."""

from abc import abstractmethod
from dataclasses import dataclass

from jaxgemm.kernels import arguments, fusion
from jaxgemm.kernels.arguments import WARP_SIZE, cuda_bool, cuda_type, operand_tile
from jaxgemm.kernels.config import Buffers, Config
from jaxgemm.problem import Matrix, Problem, ceil_div
from jaxgemm.runtime.launch import Argument, Launch
from jaxgemm.target import KIB, Target

SHARE_OF_HOPPER_PEAK = 0.62  # What mma.sync reaches there.
_REGISTERS_PER_SM = 65536
_FRAGMENT_COLUMNS = 16
_CLIPPED_LINES = 8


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

    def problem_refusal(self, problem: Problem) -> str | None:
        if self.columns(problem) < self.warps_n * _FRAGMENT_COLUMNS:
            return "its tile is too narrow for two products"
        return None

    def _compose(
        self,
        problem: Problem,
        target: Target,
        buffers: Buffers,
        *,
        name: str,
        parts: tuple[str, str],
        schedule: tuple[int, Argument],
        staged: bool = True,
        edges: bool = True,
        layered: bool = True,
    ) -> Launch:
        """`parts` are the C++ types of the scheduler and the mainloop."""
        tiles, scheduler = schedule
        fused = fusion.fused(problem, buffers)
        tensors = arguments.results(problem, buffers)
        types = list(map(cuda_type, problem.results))
        epilogue: dict[str, Argument] = {"fusion": fused.argument}
        if staged:
            types = [_store(problem, x, edges) for x in problem.results]
            epilogue["stores"] = [{"tensor": tensor} for tensor in tensors]
        else:
            epilogue["tensors"] = tensors
        definitions = f"""\
{fused.definitions}\
using A = {operand_tile(problem.a, self.tile_m, self.tile_k)};
using B = {operand_tile(problem.b, self.columns(problem), self.tile_k, parts=problem.products)};
using Mma = WarpMma<A, B, {self.warps_m}, {self.warps_n}>;
using Kernel = Sm80Gemm<
    {parts[0]},
    {parts[1]},
    {"Epilogue" if staged else "DirectEpilogue"}<Fused, {", ".join(types)}>>;
"""
        blocks_per_layer = arguments.divisor(ceil_div(problem.k, self.tile_k))
        operands = arguments.operands(
            problem, buffers, blocks_per_layer if layered else arguments.NO_DIVISOR
        )
        return Launch(
            entry=f"jaxgemm_{self.family}_{self.tile_m}x{self.tile_n}x{self.tile_k}_{name}",
            arch=target.arch,
            header="kernel/sm80_gemm.cuh",
            definitions=definitions,
            arguments={
                "scheduler": scheduler,
                "mainloop": {"operands": operands},
                "epilogue": epilogue,
            },
            blocks=tiles,
            threads=self.threads,
            shared_bytes=self.shared_bytes,
            blocks_per_sm=self.blocks_per_sm(target),
        )


def _store(problem: Problem, result: Matrix, edges: bool) -> str:
    piece = f"Piece<{cuda_type(result)}, {fusion.piece_width(problem)}>"
    if result.aligned:
        return f"VectorStore<{piece}, {cuda_bool(edges)}>"
    return fusion.clipped_store(piece, result, _CLIPPED_LINES)
