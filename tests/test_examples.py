"""The scripts in examples/."""

import re

import jax
import numpy as np
import pytest

import jaxgemm
from examples import mlp
from tests.support import ROOT


def test_the_mlp_trains_like_its_twin(capsys):
    mlp.main()
    curves = [line.split() for line in capsys.readouterr().out.splitlines()[2:-1]]
    _, ours, twin = (list(map(float, column)) for column in zip(*curves, strict=True))
    assert ours == pytest.approx(twin, rel=mlp.TOLERANCE)
    assert ours[-1] < ours[0] / 2


def test_every_product_of_the_mlp_has_a_kernel():
    weights = [
        jax.ShapeDtypeStruct(shape, "float32")
        for shape in ((mlp.FEATURES, mlp.HIDDEN), (mlp.HIDDEN, mlp.CLASSES))
    ]
    xs = jax.ShapeDtypeStruct((mlp.BATCH, mlp.FEATURES), "bfloat16")
    labels = jax.ShapeDtypeStruct((mlp.BATCH,), "int32")
    with jaxgemm.options(target="h100"):
        report = jaxgemm.explain(mlp.step, weights, jaxgemm.matmul, xs, labels)
    assert [record.reason for record in report] == [None] * 5


@pytest.mark.parametrize(
    ("ours", "twin", "message"),
    [(1.0, 1.1, "losses part"), (float("nan"), 1.0, "losses part"), (1.0, 1.0, "did not fall")],
)
def test_the_mlp_fails_on_bad_curves(monkeypatch, ours, twin, message):
    def flat_curve(dot):
        return np.full(mlp.STEPS, ours if dot is jaxgemm.matmul else twin)

    monkeypatch.setattr(mlp, "train", flat_curve)
    with pytest.raises(SystemExit, match=message):
        mlp.main()


def test_the_readme_example_runs(capsys):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    names = {}
    exec(code, names)
    assert names["gradient"].shape == names["embedding"].shape
    assert "bfloat16[1001, 768]" in capsys.readouterr().out
