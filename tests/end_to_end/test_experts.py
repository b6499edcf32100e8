"""A mixture of experts under `accelerate`, on the kernels."""

from unittest import mock

import jax
import pytest

import jaxgemm as jg
from jaxgemm.transform.accelerate import estimate
from tests import in_place, stacked
from tests.transform import test_accelerate_experts as experts


@pytest.mark.gpu
@pytest.mark.usefixtures("on_kernels")
@pytest.mark.parametrize("is_split", [True, False])
def test_gradients_with_an_empty_expert_and_dropped_rows(is_split):
    ours, plain = experts.steps()
    sizes = 7001, 40_000, 0, 15_003
    args = experts.arguments(sizes, tokens=32768, width=264, hidden=256, is_split=is_split)
    with mock.patch.object(estimate, "gain_by_reducing", return_value=1):
        assert "reduce_sum" in experts.derivative_kernel(jg.explain(ours, *args)).rewritten
        results = jax.jit(ours)(*args)
    experts.assert_as_exact(results, plain, args)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["sm80", "sm90"], indirect=True)
def test_a_batch_of_layers(run):
    program, args = stacked.batch_of_experts, stacked.arguments(200)
    ours = in_place.versions(program)["accelerated"]
    assert [x.kernel is not None for x in jg.explain(ours, *args)] == [True] * 3
    stacked.verify(run(ours, *args), stacked.expected(program, *args))
