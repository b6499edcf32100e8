"""`ragged_dot` on some of the groups, against all groups with zeros for the others' weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgemm as jg
from tests.ops.test_ragged import BIAS, SIZES, W, X, by_slices, with_gradients
from tests.sharding.test_sharding import make_mesh
from tests.support import assert_identical, integers

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_compiles")

OWN = W[:2]


def among_zeros(x, w, offset):
    groups = [w[i - offset] if 0 <= i - offset < len(w) else 0 * w[0] for i in range(len(SIZES))]
    return by_slices(x, jnp.stack(groups), SIZES)


def ours(x, w, offset, **keywords):
    return jg.ragged_dot(x, w, SIZES, group_offset=offset, **keywords)


@jax.jit
def ours_with_gradients(offset):
    return with_gradients(lambda x, w: ours(x, w, offset))(X, OWN)


@pytest.mark.parametrize("offset", [0, 2, 3, -1, 2**31 - 1, -(2**31)])
def test_values_and_gradients(offset):
    wanted = jax.jit(with_gradients(lambda x, w: among_zeros(x, w, offset)))(X, OWN)
    assert_identical(ours_with_gradients(np.int32(offset)), wanted)


@pytest.mark.parametrize("offset", [np.uint8([2]), 2])
def test_spellings_of_the_offset(offset):
    assert_identical(ours(X, OWN, offset), among_zeros(X, OWN, 2))


def test_a_wide_offset_does_not_wrap():
    assert not ours(X, OWN, np.int64(2**32)).any()


def test_an_epilogue_also_applies_to_the_other_rows():
    out = ours(X, OWN, 2, epilogue=jnp.add, epilogue_args=(BIAS,))
    assert_identical(out, among_zeros(X, OWN, 2) + BIAS)


def test_quantized_weights_with_an_order_for_each_group():
    order = np.int32([[4, 2, 0, 1, 3], [1, 0, 3, 2, 4]])[..., None]
    w = jg.Quantized(OWN.astype(jnp.int8), np.float32([2, 4])[:, None, None], order=order)
    assert_identical(ours(X, w, 2), among_zeros(X, w.dequantize(X.dtype), 2))


def test_vmap_over_the_rows_and_over_the_offset():
    xs = integers((3, *X.shape))
    assert_identical(*(jax.vmap(lambda x, f=f: f(x, OWN, 2))(xs) for f in (ours, among_zeros)))
    by_device = jax.vmap(ours, (None, 0, 0))(X, W.reshape(2, 2, *W.shape[1:]), np.int32([0, 2]))
    assert_identical(by_device.sum(0), by_slices(X, W, SIZES))


def test_experts_in_parallel():
    mesh = make_mesh(AxisType.Auto, (2, 1))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("x")), out_specs=P())
    def layer(x, w):
        return jax.lax.psum(ours(x, w, len(w) * jax.lax.axis_index("x")), "x")

    sides = layer, lambda x, w: by_slices(x, w, SIZES)
    assert_identical(*(jax.device_get(jax.jit(with_gradients(f))(X, W)) for f in sides))


@pytest.mark.parametrize(
    ("sizes", "offset", "message"),
    [
        (SIZES, 1.0, "one integer, not ~?float32"),
        (SIZES, np.int32([0, 1]), r"one integer, not int32\[2\]"),
        (SIZES[:1], 0, "the sizes of all groups"),
        (SIZES, None, "or a group_offset"),
    ],
)
def test_bad_arguments(sizes, offset, message):
    with pytest.raises(TypeError, match=message):
        jg.ragged_dot(X, OWN, sizes, group_offset=offset)
