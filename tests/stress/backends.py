"""Where a check runs, and which kernels it has run."""

import contextlib
from unittest import mock

import jax

from jaxgemm import target as targets
from jaxgemm.kernels import plan
from jaxgemm.problem import Algorithm
from jaxgemm.target import CHUNK_BYTES
from jaxgemm.transform.explain import lower_dry
from tests.kernels.backends import Emulator, Gpu
from tests.quantizing_pass import passes_lowered
from tests.stress.sanitizers import LAST_CHUNK
from tests.support import lower_for_cuda


class Device(Gpu):
    """JAX's own device. In a dry run that is the CPU, where XLA stands in for the kernels."""

    def __init__(self, settings):
        self.settings = settings

    def target(self, family, card):
        return targets.named("h100") if self.settings.dry else super().target(family, card)

    def lower(self, fn, *args):
        """For CUDA, which compiles the kernels."""
        return lower_for_cuda(fn, *args) if self.settings.dry else jax.jit(fn).lower(*args)

    def compile(self, fn, *args):
        if self.settings.dry:
            lower_dry(fn, args, {})  # Kernels are still chosen.
        return jax.jit(lambda *args: fn(*args)).lower(*args).compile()


class Sanitized(Gpu):
    """Tells `sanitizers.Reports` where operands end."""

    def execute(self, fn, *args):
        arrays = jax.device_put(args)
        for x in jax.tree.leaves(arrays):
            if part := x.nbytes % CHUNK_BYTES:
                print(f"{LAST_CHUNK}{x.unsafe_buffer_pointer() + x.nbytes - part:#x}", flush=True)
        return super().execute(fn, *arrays)


def backend_for(settings):
    return Emulator() if settings.dry else Gpu()


@contextlib.contextmanager
def kernels_lowered():
    """Gives the traits of the kernels that are lowered inside, as figures."""
    figures, build = {}, plan.build

    def noting(problem, config, *rest):
        built = build(problem, config, *rest)
        figures[f"family: {config.family}"] = 1
        figures.update({f"kernel: {x}": 1 for x in _traits(problem, config, built)})
        return built

    with mock.patch.object(plan, "build", noting), passes_lowered() as passes:
        yield figures
    if passes:
        figures["kernel: quantize"] = 1
    assert figures, "no kernel of jaxgemm's ran"


def _traits(problem, config, built):
    for launch in built.launches:
        yield "_".join(x for x in launch.entry.split("_")[1:] if not x[0].isdigit())
    traits = {
        "cluster": built.gemm.cluster > 1,
        "paired": getattr(config, "paired", False),
        "transposed": getattr(config, "transposed", False),
        "short-lived": not getattr(config, "persistent", True),
        "dynamic": config.needs_counter,
        "promoted": problem.algorithm == Algorithm.PROMOTED,
        "weights": problem.has_weights,
        "block scales": any(problem.scales),
        "slabs": problem.slabs > 1,
        "one shape" if config.fixed_shape else "any shape": True,
    }
    yield from (name for name, applies in traits.items() if applies)
