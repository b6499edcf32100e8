"""What the compositions of kernel/sm80_gemm.cuh share: warps that multiply with mma.sync."""

from abc import abstractmethod
from dataclasses import dataclass, field

from jaxgemm.dtypes import INT8, is_float8
from jaxgemm.kernels import arguments, fusion, quantizing, reductions, triangle
from jaxgemm.kernels.arguments import Buffers, cuda_bool, cuda_type, template
from jaxgemm.kernels.config import SHORTEST_ROW_BYTES, STRIP_ROWS, TensorConfig, WarpsConfig
from jaxgemm.kernels.cost.table import Pipeline
from jaxgemm.kernels.cost.tiled import ModelledConfig
from jaxgemm.kernels.scheduling import Schedule
from jaxgemm.problem import Algorithm, Matrix, Problem, Quantization, Reduction
from jaxgemm.runtime.launch import Argument, Launch
from jaxgemm.target import KIB, Target

_FRAGMENT_COLUMNS = 16
_SUBTILE_BYTES = 2 * KIB
_SUMS = {Algorithm.PROMOTED: "PromotedSums", Algorithm.HALF_SUMS: "HalfSums"}


def speedup(problem: Problem, target: Target) -> int:
    """Returns how many times faster a byte of K is multiplied than with sums in float32."""
    is_narrow = (
        problem.algorithm == Algorithm.HALF_SUMS or problem.a.dtype == problem.b.dtype == INT8
    )
    return 2 if is_narrow and target.halves_float32_sums else 1


def sums_blocks(problem: Problem) -> bool:
    """Says whether integers are summed for a whole block of K, and only then scaled."""
    return problem.algorithm == Algorithm.PROMOTED and problem.a.dtype == INT8


def flops_per_us(problem: Problem, target: Target) -> float:
    """Returns an SM's peak on mma.sync. Its flops count as those on as many bytes of 16 bits."""
    if target.outruns_kernels and is_float8(problem.a.dtype):  # ptxas widens these to float16.
        return target.mma_flops_per_us / 2
    return target.mma_flops_per_us * speedup(problem, target)


@dataclass(frozen=True, kw_only=True)
class MmaConfig(WarpsConfig, TensorConfig, ModelledConfig):
    """A config whose warps multiply with mma.sync. Hopper runs these kernels too."""

    families = ("sm80", "sm90")

    # The kernel is named after the family in which it was chosen, and belongs to that one alone.
    family: str = field(default="sm80", repr=False)

    @property
    @abstractmethod
    def registers(self) -> int:
        """The most registers that a thread may need."""

    @property
    def stage_bytes(self) -> int:
        """The size of a stage of 16-bit operands. No others take more."""
        return (self.tile_m + self.tile_n) * self.tile_k * 2

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that any problem takes."""
        return self._shared_bytes(self.stage_bytes, self._subtiles_bytes)

    @abstractmethod
    def _shared_bytes(self, stage_bytes: int, subtiles_bytes: int) -> int:
        """Returns a block's shared memory, with stages and stored subtiles of these sizes."""

    @property
    def _subtiles_bytes(self) -> int:
        return self.warps * _SUBTILE_BYTES

    def blocks_per_sm(self, target: Target) -> int:
        return target.fitting_blocks(self.registers * self.threads, self.shared_bytes)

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
        if problem.has_weights and min(self._row_bytes(problem)) < SHORTEST_ROW_BYTES:
            return "its tile of the weights has rows too short to swizzle"
        if problem.algorithm == Algorithm.PROMOTED and self.accumulators >= self.registers // 2:
            return "it has no registers for sums that wait to be promoted"
        is_narrow = problem.has_weights and min(self.tile_m, self.tile_n) == STRIP_ROWS
        taken = self.accumulators // (2 if is_narrow else 1)  # A narrow tile has fewer fragments.
        if self._scale_registers(problem) > self.registers // 2 - taken:
            return "it has no registers for these scales"
        return super().problem_refusal(problem)

    def team(self, problem: Problem) -> quantizing.Team:
        """Returns the warps that quantize together, which are all."""
        return quantizing.Team(self.tile_m, self.columns(problem), self.warps, 1, first_barrier=1)

    def _ending_bytes(self, problem: Problem) -> int:
        """Returns the shared memory of the epilogue, which takes the place of the stages."""
        return self._subtiles_bytes * bool(problem.results) + self.team(problem).nbytes(problem)

    def reduction_span(self, problem: Problem, reduction: Reduction) -> int:
        return STRIP_ROWS if reduction.over_rows else self.columns(problem) // self.warps_n

    def pipeline(self, problem: Problem, target: Target) -> Pipeline:
        """Describes the products, in one stage. Each warp expands all the weights that it reads."""
        area, block_k = self.tile_m * self.tile_n, self.block_k(problem)
        depth = block_k * problem.bits / 16
        promoting = (problem.algorithm == Algorithm.PROMOTED) * area * depth / 16
        if sums_blocks(problem):  # Each sum takes an addition, and a multiplication for each scale.
            promoting = area * (1 + sum(x is not None for x in problem.scales))
        # Each float32 is rounded. If ldmatrix cannot read it, it is addressed and loaded too.
        a_rows, b_rows = self.tile_m * self.warps_n, self.tile_n * self.warps_m
        sides = (a_rows, problem.a), (b_rows, problem.b)
        singles = sum(rows * (3 if x.column_major else 1) for rows, x in sides)
        return Pipeline(
            stages=1,
            warps=self.warps,
            a_readers=self.warps_n,
            b_readers=self.warps_m,
            mma_us=2 * area * depth / flops_per_us(problem, target),
            instructions=promoting + (problem.bits == 32) * singles * block_k,
            scales=self._scale_registers(problem) * self.warps * arguments.WARP_SIZE,
            weights=problem.has_weights
            * (a_rows if problem.a.bits < problem.b.bits else b_rows)
            * block_k,
        )

    def _row_bytes(self, problem: Problem) -> list[int]:
        """Returns the length of a stored row in each operand's tile, after any transposed copy."""
        operands = (
            (problem.a, problem.b),
            (self.tile_m, self.columns(problem)),
            self.transposes(problem),
        )
        return [
            (rows if x.column_major and not is_copied else self.block_k(problem)) * x.bits // 8
            for x, rows, is_copied in zip(*operands, strict=True)
        ]

    def _scale_registers(self, problem: Problem) -> int:
        block_k = self.block_k(problem)
        own_rows = self.tile_m // self.warps_m // 8
        own_columns = self.tile_n // self.warps_n // (8 if problem.has_weights else 4)
        for_a = arguments.scale_registers(problem, 0, self.tile_m, block_k, own_rows)
        return for_a + arguments.scale_registers(problem, 1, self.tile_n, block_k, own_columns)

    def _compose(
        self,
        problem: Problem,
        target: Target,
        buffers: Buffers,
        *,
        name: str,
        mainloop: str,
        schedule: Schedule,
        staged: bool = True,
        edges: bool = True,
        has_slabs: bool = True,
    ) -> Launch:
        """Returns the launch of the kernel around `mainloop`, which is a C++ type. Results pass
        through shared memory if `staged`. Without `edges` the tiles must divide the problem, and
        without `has_slabs` K must be one slab."""
        fused = fusion.fused(problem, buffers)
        epilogue: dict[str, Argument] = {"fusion": fused.argument}
        if staged:
            numbered = enumerate(arguments.sinks(problem, buffers))
            sinks = [self._sink(problem, i, *x, edges) for i, x in numbered]
            types, epilogue["sinks"] = [kind for kind, _ in sinks], [x for _, x in sinks]
        else:
            types = list(map(cuda_type, problem.results))
            epilogue["tensors"] = arguments.results(problem, buffers)
        sums = (
            "IntegerBlockSums"
            if sums_blocks(problem)
            else _SUMS.get(problem.algorithm, "PlainSums")
        )
        # Blackwell's ptxas would spill these sums.
        is_paced = target.capability >= 100 and problem.bits == 8 and any(problem.scales)
        block_k = self.block_k(problem)
        stage_bytes = (self.tile_m * problem.a.bits + self.tile_n * problem.b.bits) * block_k // 8
        shared_bytes = self._shared_bytes(stage_bytes, self._ending_bytes(problem))
        argument: Argument = epilogue
        if staged:
            team = self.team(problem)
            ending, argument = quantizing.epilogue(problem, team, ("Fused", *types), epilogue)
        else:
            ending = template("DirectEpilogue", "Fused", *types)
        if self.mirrors(problem):
            image = fusion.fused(triangle.image(problem), buffers)
            name += "_symmetric"
            ending = template("Mirrored", ending, template("Epilogue", image.type, *types))
            argument = {"direct": epilogue, "mirror": epilogue | {"fusion": image.argument}}
        definitions = f"""\
{quantizing.include(problem)}{fused.definitions}\
{arguments.operand_tiles(problem, (*self.span(problem), block_k))}\
using Mma = WarpMma<A, B, {self.warps_m}, {self.warps_n}, {sums}, {cuda_bool(is_paced)}>;
using Mainloop = {mainloop};
using Kernel = Sm80Gemm<
    {schedule.type},
    Mainloop,
    {ending}>;
"""
        return Launch(
            entry=f"jaxgemm_{self.family}_{self.tile_m}x{self.tile_n}x{block_k}_{name}",
            arch=target.arch,
            header="kernel/sm80_gemm.cuh",
            definitions=definitions,
            arguments={
                "scheduler": schedule.argument,
                "mainloop": {"operands": arguments.operands(problem, buffers, block_k, has_slabs)},
                "epilogue": argument,
            },
            blocks=schedule.tiles,
            threads=self.threads,
            shared_bytes=shared_bytes,
            blocks_per_sm=self.blocks_per_sm(target),
        )

    def _sink(
        self,
        problem: Problem,
        number: int,
        sink: Matrix | Reduction | Quantization,
        buffers: tuple[int, ...],
        edges: bool,
    ) -> tuple[str, Argument]:
        """Returns a sink's C++ type and its argument."""
        width = fusion.subtile_width(problem)
        if isinstance(sink, Quantization):
            team, shape = self.team(problem), f"SubtileShape<{width}>"
            return quantizing.sink(problem, number, buffers, team, shape, has_stmatrix=False)
        if isinstance(sink, Reduction):
            span = self.reduction_span(problem, sink)
            kind, argument = reductions.partials(problem, sink, span, buffers)
            return f"Reduction<SubtileShape<{width}>, {kind}>", argument
        subtile = f"Subtile<{cuda_type(sink)}, {width}>"
        vector_store = f"VectorStore<{subtile}, {cuda_bool(edges)}>"
        store = vector_store if sink.aligned else fusion.clipped_store(subtile, sink)
        tensor = arguments.tensor(sink, *buffers, const=False)
        return f"Storing<{store}>", {"store": {"tensor": tensor}}
