"""docs/epilogues.md, docs/quantized.md and docs/ragged.md say what is so."""

import re

from jax import lax

from jaxgemm.epilogue.operations import OPERATIONS
from jaxgemm.epilogue.primitives import COMPOSITES
from tests.support import ROOT

PAGE = (ROOT / "docs" / "epilogues.md").read_text(encoding="utf-8")


def run_examples(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    return names


def test_the_quantized_examples_run():
    names = run_examples((ROOT / "docs" / "quantized.md").read_text(encoding="utf-8"))
    assert names["dx"].shape == names["x"].shape


def test_the_ragged_examples_run():
    names = run_examples((ROOT / "docs" / "ragged.md").read_text(encoding="utf-8"))
    assert names["dw"].shape == names["w"].shape and not names["dw"][1].any()


def test_the_examples_run(capsys):
    names = run_examples(PAGE)
    assert "epilogue fused" in capsys.readouterr().out
    assert names["swiglu"].shape == names["y"].shape


def test_the_list_of_primitives_is_the_table():
    table = PAGE.partition("| Kind | Primitives |")[2].partition("\n\n")[0]
    listed = set(re.findall(r"`(\w+)`", table))
    primitives = {name for name in OPERATIONS if hasattr(lax, f"{name}_p")} | {*COMPOSITES}
    assert primitives <= listed <= {*OPERATIONS, *COMPOSITES}


def test_the_sharding_example_runs(capsys):
    run_examples((ROOT / "docs" / "sharding.md").read_text(encoding="utf-8"))
    assert "summed over model" in capsys.readouterr().out
