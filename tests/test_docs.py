"""docs/epilogues.md says what is so."""

import re

from jax import lax

from jaxgemm.epilogue.operations import OPERATIONS
from jaxgemm.epilogue.primitives import COMPOSITES
from tests.support import ROOT

PAGE = (ROOT / "docs" / "epilogues.md").read_text(encoding="utf-8")


def test_the_examples_run(capsys):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(code, names)
    assert "epilogue fused" in capsys.readouterr().out
    assert names["swiglu"].shape == names["y"].shape


def test_the_list_of_primitives_is_the_table():
    table = PAGE.partition("| Kind | Primitives |")[2].partition("\n\n")[0]
    listed = set(re.findall(r"`(\w+)`", table))
    primitives = {name for name in OPERATIONS if hasattr(lax, f"{name}_p")} | {*COMPOSITES}
    assert primitives <= listed <= {*OPERATIONS, *COMPOSITES}
