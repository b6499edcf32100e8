"""The pass and an 8-bit product, one after the other."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm as jg
from tests.quantizing_pass import E4M3, INT8, on_cpu, passes_lowered, varied
from tests.support import dequantized


@pytest.mark.parametrize(
    ("run", "dtype", "k"), [("sm80", INT8, 384), ("sm90", E4M3, 376)], indirect=["run"], ids=str
)
@pytest.mark.slow
def test_a_weights_gradient(run, dtype, k):
    def operands(x, dy):
        return jg.quantize(x.T, dtype, block=(1, None)), jg.quantize(dy, dtype, block=(128, 1))

    x, dy = varied((k, 200)), varied((k, 256))
    with passes_lowered() as calls:
        actual = run(lambda *x: jg.matmul(*operands(*x), preferred_element_type=jnp.float32), x, dy)
    assert len(calls) == 2
    a, b = map(dequantized, on_cpu(operands, x, dy))
    np.testing.assert_array_less(np.abs(actual - a @ b), 2**-10 * (np.abs(a) @ np.abs(b)))
