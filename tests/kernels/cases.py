"""One matmul to check: which kernel, and on what."""

import zlib
from dataclasses import MISSING, dataclass, fields, replace

import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm.kernels.config import Config
from jaxgemm.kernels.sm90 import Sm90Config
from tests.kernels import reference
from tests.kernels.backends import ALIGNED

LAYOUTS = ("NN", "NT", "TN", "TT")  # Whether a and b are given transposed.
DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}


@dataclass(frozen=True)
class Kernel:
    """What is compiled in. Compiling dominates the suite's time, so cases share these."""

    config: Config
    layout: str = "NN"
    dtype: str = "bf16"
    out: str = "bf16"

    def __str__(self):
        config = self.config
        words = [config.family, f"{config.tile_m}x{config.tile_n}x{config.tile_k}"]
        for field in fields(config):
            value = getattr(config, field.name)
            if field.default not in (MISSING, value) and field.name != "tile_k":
                words.append(field.name if value is True else f"{field.name}{value:d}")
        return "-".join([*words, self.layout, self.dtype, self.out])

    @property
    def cluster(self):
        return self.config.cluster if isinstance(self.config, Sm90Config) else 1

    @property
    def footprint(self):
        """The rows and columns of the result that one cluster computes at a time."""
        config = self.config
        if not isinstance(config, Sm90Config):
            return config.tile_m, config.tile_n
        sides = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        return sides[::-1] if config.transposed else sides

    def but(self, **changes):
        """With these fields of the config changed."""
        return replace(self, config=replace(self.config, **changes))


@dataclass(frozen=True)
class Case:
    kernel: Kernel
    m: int
    n: int
    k: int
    a_batch: tuple[int, ...] = ()
    b_batch: tuple[int, ...] = ()
    offsets: tuple[int, int, int] = ALIGNED  # Of a, b and the result, in elements.
    data: str = "integers"  # Or "normal", or "tainted": integers with NaN and infinity among them.
    clusters: int = 2  # How many run at a time.

    def check(self, backend):
        kernel, config = self.kernel, self.kernel.config
        seed = zlib.crc32(repr(self).encode()) >> 8
        a, b = self._operands(np.random.default_rng(seed))
        transpose_a, transpose_b = (letter == "T" for letter in kernel.layout)

        def multiply(a, b):
            return jaxgemm.matmul(
                a,
                b,
                transpose_a=transpose_a,
                transpose_b=transpose_b,
                preferred_element_type=DTYPES[kernel.out],
                config=config,
            )

        with backend.options(config.family, sms=self.clusters * kernel.cluster) as target:
            if config.family == "sm80" and config.shared_bytes > target.shared_bytes:
                pytest.skip(f"this GPU has too little shared memory for {kernel}")
            stored = (
                a.swapaxes(-1, -2) if transpose_a else a,
                b.swapaxes(-1, -2) if transpose_b else b,
            )
            result = backend.run(multiply, *stored, offsets=self.offsets, seed=seed)

        assert result.dtype == DTYPES[kernel.out]
        if self.data == "normal":
            reference.assert_close(result, a, b)
        else:
            reference.assert_exact(result, reference.product(a, b))

    def _operands(self, rng):
        draw = reference.normal if self.data == "normal" else reference.integers
        a = draw(rng, (*self.a_batch, self.m, self.k), DTYPES[self.kernel.dtype])
        b = draw(rng, (*self.b_batch, self.k, self.n), DTYPES[self.kernel.dtype])
        if self.data == "tainted":
            # What lies just past the end of a clean line or matrix, or just before its start.
            a[..., 1::3, :] = np.nan
            b[..., 0, 1::5] = np.inf
            b[..., -1, 3::5] = -np.inf
            for x in (a, b):
                if x.ndim > 2:
                    x[1::2] = np.nan
        return a, b
