"""Scans whose kernels write straight into their stacks."""

from itertools import product

import jax

from tests import in_place, stacked
from tests.stress.backends import Device, kernels_lowered

_PROGRAMS = stacked.PROGRAMS | {"batch of experts": stacked.batch_of_experts}
NAMES = [*map("-".join, product(("sm90", "sm80"), _PROGRAMS))]
_SIZE_IN_A_DRY_RUN = 128


def check(name, settings):
    family, program = name.split("-")
    program, device = _PROGRAMS[program], Device(settings)
    x, ws = stacked.arguments(_SIZE_IN_A_DRY_RUN if settings.dry else stacked.SIZE, settings.seed)
    specs = [jax.ShapeDtypeStruct((*y.shape[:-2], *[stacked.SIZE] * 2), y.dtype) for y in (x, ws)]
    right = stacked.expected(program, x, ws)
    with device.options(family):
        for function in in_place.versions(program).values():
            with kernels_lowered() as figures:
                device.lower(function, *specs)
            stacked.verify(jax.jit(function)(x, ws), right)
    return figures
