"""The checker itself."""

import numpy as np
import pytest

from tests.kernels.reference import assert_within


def test_infinity_is_right_only_where_the_result_overflows():
    assert_within(np.float16([np.inf, -np.inf]), np.array([65519.0, -8e4]), 2.0)
    for actual, expected in [(np.inf, 65000), (np.inf, -8e4), (65504, 8e4), (np.nan, 8e4)]:
        with pytest.raises(AssertionError, match="1 of 1 elements"):
            assert_within(np.float16([actual]), np.array([expected], float), 2.0)
