"""Each kind of kernel gives the same bits, call after call."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.stress import kinds
from tests.stress.backends import Device

_QUEUED = 100  # Calls between two waits for the device.


class Repeating(Device):
    def execute(self, fn, *args):
        compiled, args = self.compile(fn, *args), jax.device_put(args)
        first, differing = compiled(*args), np.int32(0)
        for repeat in range(1, self.settings.repeats + 1):
            differing = _compare(differing, first, compiled(*args))[0]
            if repeat % _QUEUED == 0:
                differing.block_until_ready()
        assert not differing, f"{differing} of {self.settings.repeats} repeats gave other bits"
        return jax.device_get(first)


@partial(jax.jit, donate_argnums=2)
def _compare(differing, first, results):
    """Also spoils the results, since a later call that gets their memory must not find them."""

    def bits(x):
        return lax.bitcast_convert_type(x, f"uint{8 * x.itemsize}")

    differences = jax.tree.map(lambda x, y: (bits(x) != bits(y)).any(), first, results)
    spoilt = jax.tree.map(lambda x: lax.bitcast_convert_type(~bits(x), x.dtype), results)
    return differing + jnp.stack(jax.tree.leaves(differences)).any(), spoilt


def check(name, settings):
    case = kinds.KINDS[name]
    (case if settings.dry else kinds.enlarged(case)).check(Repeating(settings))
    return {"identical repeats": settings.repeats}
