"""What every kind of kernel must say about itself, and what the tiled kinds share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from jaxgemm.kernels import float32_parts
from jaxgemm.kernels.arguments import WARP_SIZE, Buffers
from jaxgemm.kernels.cost.demand import Demand
from jaxgemm.problem import Algorithm, Matrix, Problem, Reduction
from jaxgemm.runtime.launch import Launch
from jaxgemm.settings import Options
from jaxgemm.target import Target

SHORTEST_ROW_BYTES = 32  # Shorter rows of a shared tile cannot be swizzled.
STRIP_ROWS = 16  # A warp's accumulators on the tensor cores come in strips this tall.
PANEL = 64  # This many 16-bit elements fill a shared tile's row: the 128 bytes of the swizzle.
_LEAST_K_A_SPLIT = 64

Transposable = TypeVar("Transposable", Problem, Reduction)


class Candidates(NamedTuple):
    """Configs of one kind, as arrays, so that a thousand cost little more than one."""

    configs: tuple[Any, ...]  # These have no split-K or repacking, and `numbers` index them.
    numbers: np.ndarray
    splits: np.ndarray
    repack_a: np.ndarray
    repack_b: np.ndarray

    @classmethod
    def of(cls, configs: Sequence["Config"]) -> "Candidates":
        bare = [
            replace(x, splits=1, repack_a=False, repack_b=False, fixed_shape=False) for x in configs
        ]
        places = {x: number for number, x in enumerate(dict.fromkeys(bare))}
        choices = (np.array([vars(x)[name] for x in configs]) for name in cls._fields[2:])
        return cls(tuple(places), np.array([places[x] for x in bare]), *choices)

    def config(self, index: int) -> "Config":
        choices = {name: getattr(self, name)[index].item() for name in self._fields[2:]}
        return replace(self.configs[self.numbers[index]], **choices)


@dataclass(frozen=True, kw_only=True)
class Config(ABC):
    """How to compute a problem. A config may change the rounding, but never the meaning.

    Each concrete subclass is one kind of kernel. Its class members answer the selector, and matter
    only for the kinds in registry.py. Its instances refuse problems and make launches.
    """

    # The kind serves these families, and is built on the first.
    families: ClassVar[tuple[str, ...]]
    # A tuning file names a config by these fields, and no two kinds have the same. They are frozen.
    saved_fields: ClassVar[tuple[str, ...]]
    # Whether a kind for the CUDA cores is a candidate even where no precision asks for those.
    rivals_tensor_cores: ClassVar[bool] = False
    uses_tma: ClassVar[bool] = False
    can_gather: ClassVar[bool] = False  # Whether it can gather an operand's rows as it loads them.
    can_quantize: ClassVar[bool] = False  # Whether it has a sink that quantizes a result.
    # Whether a block lives so briefly that reading its sizes slows even a long call.
    has_brief_blocks: ClassVar[bool] = False

    splits: int = 1  # Split-K sums at most this many ranges apart, and a second kernel adds them.
    repack_a: bool = False  # Whether to copy an unaligned operand into aligned scratch first.
    repack_b: bool = False
    fixed_shape: bool = False  # Whether sizes are compiled in, and not passed as arguments.

    @classmethod
    def shipped(cls, family: str) -> Sequence[Self]:
        """Returns the kind's configs in one of its families, without split-K or repacking."""
        return ()

    @classmethod
    def applies(cls, problem: Problem, options: Options) -> bool:
        """Says whether the kind is worth estimating. `options.family` is one that it serves."""
        return True

    @classmethod
    def least_demand(cls, problem: Problem, target: Target) -> Demand | None:
        """Returns less than any candidate demands, if that can spare a slow search for them."""
        return None

    @classmethod
    def candidates(cls, problem: Problem, target: Target, options: Options) -> Candidates:
        """Returns the configs to estimate. Under `batch_invariant`, they all keep their bits."""
        raise NotImplementedError

    @classmethod
    def demand(cls, problem: Problem, target: Target, candidates: Candidates) -> Demand:
        """Returns what each of these configs would ask of the GPU."""
        raise NotImplementedError

    @classmethod
    def compensates(cls, problem: Problem) -> bool:
        """Says whether the kind can add up this problem's K with compensated sums, and needs to."""
        return False

    @property
    def family(self) -> str:
        return self.families[0]

    @property
    def keeps_bits(self) -> bool:
        """Whether it adds the steps of K in order, on its family's own instruction."""
        return self.splits == 1

    @property
    def needs_counter(self) -> bool:
        """Whether its blocks claim their tiles from a counter in scratch."""
        return False

    def saved(self) -> dict[str, int]:
        """Returns the fields that name it in a tuning file, apart from split-K and repacking."""
        return {name: vars(self)[name] for name in self.saved_fields}

    def refusal(self, target: Target) -> str | None:
        """Returns why this config does not fit a GPU that can run its family, if it does not."""
        return None

    def problem_refusal(self, problem: Problem) -> str | None:
        """Returns why it cannot read these operands, multiply them so, or store these results."""
        return None

    def quantizing_refusal(self, problem: Problem, target: Target) -> str | None:
        """Returns why it cannot quantize this problem's results, for a problem that asks for it."""
        return "it has no sink that quantizes"

    def is_candidate(self, problem: Problem, target: Target) -> bool:
        """Says whether the model may choose the config for a problem and a GPU that it fits."""
        return True

    def has_short_chains(self, problem: Problem) -> bool | None:
        """Says whether the config keeps long sums exact enough. None means only split-K does."""
        return None

    def block_k(self, problem: Problem) -> int:
        """Returns the elements in a block of K. Split-K leaves each range at least one block."""
        return _LEAST_K_A_SPLIT

    def reduction_span(self, problem: Problem, reduction: Reduction) -> int | None:
        """Returns how many rows or columns its kernel reduces into one partial state.

        None means that it has no sink that reduces, and stores the values in scratch instead.
        """
        return None

    def mirrors(self, problem: Problem) -> bool:
        """Says whether it computes one triangle of a symmetric problem, and stores both."""
        return False

    def uses_parts(self, problem: Problem) -> bool:
        """Says whether the config multiplies the operands in parts (float32_parts.py)."""
        return False

    def transposes(self, problem: Problem) -> tuple[bool, bool]:
        """Says whether a, and b, must first be copied with K as the contiguous axis."""
        return False, False

    def prepared(self, problem: Problem) -> Problem:
        """Returns the problem that its GEMM gets, once a and b are transposed or repacked."""

        def copy(x: Matrix, transposes: bool, repacks: bool) -> Matrix:
            if transposes:
                return replace(x, column_major=False).in_scratch()
            return x.in_scratch() if repacks and not x.aligned else x

        repacks = self.repack_a, self.repack_b
        a, b = map(copy, (problem.a, problem.b), self.transposes(problem), repacks)
        return replace(problem, a=a, b=b)

    def beside_collectives(self, problem: Problem, target: Target, us: float) -> Self:
        """Returns the config for a call of `us` microseconds while collectives may hold some SMs.

        A kernel with a block for each tile needs no change, as the hardware finds the free SMs.
        """
        return self

    def balanced(self, problem: Problem, target: Target, us: float) -> Self:
        """Returns the config for a call of `us` microseconds, if its tiles take unequal times."""
        return self

    @abstractmethod
    def launch(self, problem: Problem, target: Target, buffers: Buffers) -> Launch:
        """Returns the GEMM kernel's launch. It splits K among the slabs of `problem.out`."""


@dataclass(frozen=True, kw_only=True)
class TiledConfig(Config):
    """A config whose tile is the same for every problem. Such kinds share scheduling.py."""

    takes_tile_lists: ClassVar[bool] = True  # Whether its launch obeys `Buffers.tiles`.

    tile_m: int
    tile_n: int
    tile_k: int = 64

    @property
    def cluster_shape(self) -> tuple[int, int]:
        """The blocks of a cluster, along the kernel's own rows and columns."""
        return 1, 1

    def oriented(self, x: Transposable) -> Transposable:
        """Returns a problem or a reduction as the kernel sees it, or turns that back."""
        return x

    def block_k(self, problem: Problem) -> int:
        return self.tile_k

    def columns(self, problem: Problem) -> int:
        """Returns the columns in a tile of the result. Several products share `tile_n`."""
        return self.tile_n // problem.products

    def skips_half_tiles(self, problem: Problem) -> bool:
        """Says whether a tile's lower half takes no time if it lies past a group of ragged rows.
        The problem is as the kernel sees it."""
        return False

    def span(self, problem: Problem) -> tuple[int, int]:
        """Returns the result's rows and columns that a block, or a cluster, computes at a time."""
        return self.own_span(problem)

    def own_span(self, problem: Problem) -> tuple[int, int]:
        """Returns the same along the kernel's own rows and columns."""
        rows, columns = self.cluster_shape
        return self.tile_m * rows, self.columns(problem) * columns

    @abstractmethod
    def blocks_per_sm(self, target: Target) -> int:
        """Returns how many of the GEMM kernel's blocks an SM holds at a time."""


@dataclass(frozen=True, kw_only=True)
class WarpsConfig(TiledConfig):
    """A config whose block is a grid of warps on one tile."""

    warps_m: int
    warps_n: int

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def threads(self) -> int:
        return self.warps * WARP_SIZE

    @property
    def accumulators(self) -> int:
        """The sums that each thread holds."""
        return self.tile_m * self.tile_n // (self.warps * WARP_SIZE)


@dataclass(frozen=True, kw_only=True)
class TensorConfig(TiledConfig):
    """A config for the tensor cores.

    Its `tile_k` counts elements of 16 bits. In any other type, a block of K has the same bytes.
    """

    def block_k(self, problem: Problem) -> int:
        return self.tile_k * 16 // problem.bits

    def uses_parts(self, problem: Problem) -> bool:
        return problem.algorithm in float32_parts.SCHEMES

    def transposes(self, problem: Problem) -> tuple[bool, bool]:
        a, b = (x.column_major and problem.bits == 8 for x in (problem.a, problem.b))
        return a, b

    def problem_refusal(self, problem: Problem) -> str | None:
        if problem.algorithm == Algorithm.FMA:
            return "it is for the tensor cores, and this precision needs the CUDA cores"
        return None
