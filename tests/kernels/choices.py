"""Placeholders for a config, for the dtypes whose kernels take only some of the shipped configs."""

from dataclasses import dataclass, fields, replace

import numpy as np

from jaxgemm.kernels import direct, plan, simt, sm80, sm90
from jaxgemm.kernels.cost import model
from jaxgemm.settings import Options


def _hopper(is_of_kind):
    """Leaves out the configs that sum K in another order, which are kinds of their own."""
    return [config for config in sm90.CONFIGS if config.keeps_bits and is_of_kind(config)]


# The shipped configs by kind, the first word of which is the family.
KINDS = {
    "sm80": sm80.CONFIGS,
    "simt": simt.CONFIGS,
    "sm90": _hopper(lambda x: True),
    "sm90 cluster_k": [config for config in sm90.CONFIGS if config.cluster_k > 1],
    "sm90 last-wave": [config for config in sm90.CONFIGS if config.splits_last_wave],
    "sm90 cooperative": _hopper(lambda x: not (x.pingpong or x.transposed or x.paired)),
    "sm90 pingpong": _hopper(lambda x: x.pingpong and not (x.transposed or x.paired)),
    "sm90 transposed": _hopper(lambda x: x.transposed),
    "sm90 cluster_m": _hopper(lambda x: x.cluster_m > 1),
    "sm90 cluster_n": _hopper(lambda x: x.cluster_n > 1),
    "sm90 paired": _hopper(lambda x: x.paired),
    "sm90 mma": [config for config in sm90.CONFIGS if config.uses_mma and config.cluster_k == 1],
    "sm90 short-lived": _hopper(lambda x: not x.persistent),
    "sm90 dynamic": [replace(config, dynamic=True) for config in _hopper(lambda x: True)],
    "sm90 multistage": sm80.Sm80Config.shipped("sm90"),
    **{f"{x} direct": direct.DirectConfig.shipped(x) for x in ("sm80", "sm90")},
}


def candidates(kind, problem, target, **options):
    """Returns the configs that a kind for the CUDA cores offers for a problem, fastest first."""
    options = Options(family="simt", **options)
    if not kind.applies(problem, options):
        return []
    found = kind.candidates(problem, target, options)
    us = model.estimate_us(kind.demand(problem, target, found), target) if found.configs else []
    return [found.config(i) for i in np.argsort(us, kind="stable")]


@dataclass(frozen=True)
class Choice:
    """One of a kind's configs that accept the problem. They are numbered from the smallest tile
    up, and the numbers wrap around. Without a number, the selector chooses from the family."""

    kind: str
    number: int | None = None
    splits: int = 1
    repack_a: bool = False
    repack_b: bool = False

    def __str__(self):
        changed = [x.name for x in fields(self)[2:] if getattr(self, x.name) != x.default]
        number = "chosen" if self.number is None else self.number
        return "-".join([*self.kind.split(), str(number), *changed])

    @property
    def family(self):
        return self.kind.split()[0]

    def config(self, problem, target):
        """None if the selector is to choose."""
        if self.number is None:
            return None
        changes = {"splits": self.splits, "repack_a": self.repack_a, "repack_b": self.repack_b}
        configs = [replace(config, **changes) for config in KINDS[self.kind]]
        configs = [x for x in configs if not plan.refusal(problem, x, target, Options())]
        assert configs, f"no config of {self} takes {problem}"
        configs.sort(key=lambda config: config.tile_m * config.tile_n)
        return configs[self.number % len(configs)]


@dataclass(frozen=True)
class Unforced:
    """The call runs as a user's would. So operands may be converted first, and float32 may be
    multiplied more exactly than as TF32."""

    family: str | None = None

    def __str__(self):
        return self.family or "any"
