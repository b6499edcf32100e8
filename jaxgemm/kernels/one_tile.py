"""What the sm80, direct and simt kernels share: each block is a grid of warps on one tile."""

from abc import abstractmethod
from dataclasses import dataclass

from jaxgemm.kernels.arguments import WARP_SIZE
from jaxgemm.kernels.config import Config


@dataclass(frozen=True, kw_only=True)
class OneTileConfig(Config):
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
        return self.tile_m * self.tile_n // self.threads

    @property
    @abstractmethod
    def registers(self) -> int:
        """The most that a thread may need."""
