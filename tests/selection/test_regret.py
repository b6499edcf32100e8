"""The cost model against saved timings of problems that no fit has seen."""

import numpy as np
import pytest

from jaxgemm.kernels.cost import model
from tools.fit import records, solve
from tools.fit.samples import Samples


@pytest.fixture(scope="module")
def held_out():
    return records.read(records.HELD_OUT)


def test_choices_are_nearly_the_best_and_estimates_near_the_times(held_out):
    data, weights = Samples(held_out), model.fitted()
    regrets = data.regrets(weights)
    assert len(regrets) > 300 and regrets.mean() < 0.024
    errors = np.log(data.estimates(weights) / data.us)[data.choices(weights)]
    assert abs(errors).mean() < 0.1


@pytest.mark.slow
def test_no_held_out_problem_is_in_the_fit(held_out):
    fitted = {x.case.problem for x in records.read(records.FITTED)}
    assert fitted.isdisjoint(x.case.problem for x in held_out)


@pytest.mark.slow
def test_the_fit_finds_a_weight_that_made_the_timings(held_out):
    weights = model.fitted()
    wanted = weights._replace(launch=2 * weights.launch, byte=1.3 * weights.byte)
    singles = [x._replace(us={config: 1}) for x in held_out[::8] for config in [*x.us][:2]]
    times = Samples(singles).estimates(wanted)
    made = [x._replace(us=dict.fromkeys(x.us, us)) for x, us in zip(singles, times, strict=True)]
    found = solve.fit(Samples(made), weights)
    assert found.byte == pytest.approx(wanted.byte, rel=0.05)


@pytest.mark.slow
def test_records_come_back_as_they_were_written(held_out, tmp_path):
    records.write(tmp_path / "copy.xz", held_out)
    assert records.read(tmp_path / "copy.xz") == held_out
