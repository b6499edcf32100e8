"""Which config computes a problem."""

from dataclasses import replace

from jaxgemm.kernels import sm80
from jaxgemm.kernels.config import Config
from jaxgemm.kernels.sm90 import Sm90Config
from jaxgemm.problem import Problem
from jaxgemm.target import Target


def choose(problem: Problem, target: Target, family: str, batch_invariant: bool) -> Config:
    config: Config
    if family == "sm90":
        config = Sm90Config(tile_m=128, tile_n=256, cluster_m=2)
    else:
        config = next(c for c in sm80.CONFIGS if c.refusal(problem, target) is None)
    return replace(config, repack_a=True, repack_b=True)
