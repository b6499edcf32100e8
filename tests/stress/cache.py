"""A cache folder that cannot be written costs a warning, and nothing else."""

import contextlib
import os
import resource
import tempfile
import uuid
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxgemm
from tests.kernels import reference
from tests.stress.backends import Device


@contextlib.contextmanager
def _read_only(folder):
    if os.geteuid() == 0:  # Permissions do not stop root, but a file in the way does.
        (folder / "kernels").touch()
    folder.chmod(0o555)
    yield


@contextlib.contextmanager
def _full(folder):
    """A write stops partway through a cubin."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


FAULTS = {"read-only": _read_only, "full": _full}


def check(name, settings):
    device, rng, shift = Device(settings), np.random.default_rng(0), uuid.uuid4().int % 2**20
    a, b = (reference.integers(rng, (64, 64), jnp.bfloat16) for _ in range(2))

    def product(a, b):  # The constant makes it a kernel that this process has not seen.
        return jaxgemm.matmul(a, b, epilogue=lambda x: x + shift, preferred_element_type="float32")

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, JAXGEMM_CACHE_DIR=folder),
        device.options(None),
    ):
        with FAULTS[name](Path(folder)), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lowered = device.lower(product, a, b)
        assert any("JAXGEMM_CACHE_DIR" in str(x.message) for x in caught), "nothing warned"
        assert not list(Path(folder).glob("kernels/*")), "a part of an entry was left behind"
        assert "jaxgemm_launch" in lowered.as_text()
        if not settings.dry:
            result = jax.device_get(lowered.compile()(a, b))
            reference.assert_exact(result, reference.product(a, b) + shift)
    return {}
