"""What NVRTC makes of the functors, and that the other tests leave none of the table out."""

import functools
import re
import subprocess
import tempfile
from collections import Counter
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxgemm.epilogue.operations import FAST, OPERATIONS
from jaxgemm.epilogue.primitives import COMPOSITES
from jaxgemm.runtime import nvrtc
from tests.epilogue import test_activations, test_exact, test_functions
from tests.epilogue.harness import Case, Program, casting
from tests.scale import thinned

SUITES = (test_functions.PRECISE, test_functions.FAST, test_activations.PRECISE, test_exact.SUITE)
RECENT_PRIMITIVES = ("fmuladd", "log2", "one_minus_square", "polynomial")
NOT_IN_THIS_JAX = {name for name in RECENT_PRIMITIVES if not hasattr(jax.lax, f"{name}_p")}
DISASSEMBLER = "nvidia-cuda-nvdisasm"
NOT_ARITHMETIC = {"BRA", "EXIT", "LDC", "LDG", "NOP", "STG", "ULDC"}


def unrolled(programs, times=1):
    """A kernel that applies each functor, of floats, to that many elements, with no loop."""
    functors, lines = [], []
    for n, program in enumerate(programs):
        functors.append(f"namespace case{n} {{\n{program.functor.source}}}\n")
        for at in range(n * times, (n + 1) * times):
            arguments = ", ".join(f"in[{2 * at + i}]" for i in range(len(program.inputs)))
            lines.append(f"out[{at}] = case{n}::Function::apply({arguments}).get<0>();")
    return f"""
        #include "jaxgemm/math/functions.cuh"
        #include "jaxgemm/tuple.cuh"
        using namespace jaxgemm;
        {"".join(functors)}
        extern "C" __global__ void run(const float* in, float* out) {{ {"".join(lines)} }}"""


def opcodes(source):
    if not any(metadata.distributions(name=DISASSEMBLER)):
        pytest.skip(f"needs {DISASSEMBLER}, of the test extra")
    (tool,) = (x for x in metadata.files(DISASSEMBLER) if x.name == "nvdisasm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(nvrtc.compile_cubin(source, "sm_90a").cubin)
        file.flush()
        listing = subprocess.check_output([tool.locate(), "--print-code", file.name], text=True)
    return Counter(re.findall(r"\*/\s+(?:@!?\w+ )?([A-Z]\w+)", listing))


@functools.cache
def every_function():
    suites = (test_functions.PRECISE, test_functions.FAST)
    source = unrolled([program for suite in suites for program in suite.programs.values()])
    return source, opcodes(source)


@pytest.mark.parametrize("arch", thinned(["sm_90a", "sm_80"], 2))
@pytest.mark.parametrize(
    "suite",
    [test_functions.PRECISE, test_functions.FAST, test_exact.SUITE],
    ids=["precise", "fast", "exact"],
)
def test_no_stack_spill_or_call(suite, arch):
    cubin, log = nvrtc.compile_cubin(suite.launch(arch).source, arch)
    assert re.findall(r"(\d+) bytes (?:stack frame|spill \w+)", log) == ["0", "0", "0"], log
    assert "warning" not in log, log
    assert b"$__internal" not in cubin  # How ptxas names its subroutines.


def test_no_function_branches():
    _, counts = every_function()
    assert (counts["BRA"], counts["CALL"]) == (1, 0)  # Every kernel ends in a branch to itself.


def test_the_compiler_finds_nothing_to_contract(monkeypatch):
    source, counts = every_function()
    monkeypatch.setattr(nvrtc, "FLAGS", (*nvrtc.FLAGS, "--fmad=false"))
    assert opcodes(source) == counts


@pytest.mark.parametrize(
    ("function", "budget"),
    [
        pytest.param(lambda x, bias: jax.nn.gelu(x + bias), 8, id="gelu"),
        pytest.param(lambda x, bias: jax.nn.gelu(x + bias, approximate=False), 16, id="exact gelu"),
        pytest.param(lambda gate, up: jax.nn.silu(gate) * up, 6, id="swiglu"),
        pytest.param(lambda x, _: 30 * jnp.tanh(x / 30), 8, id="softcap"),
        pytest.param(lambda x, _: jax.nn.relu(x) ** 2, 2, id="squared relu"),
    ],
)
def test_instructions_an_element(function, budget):
    elements, constants = 16, 2  # A constant or two go into registers, once for all elements.
    program = Program(Case(casting(function, jnp.bfloat16), (np.ones(2, np.float32),) * 2))
    assert program.functor.instructions == budget
    counts = opcodes(unrolled([program], elements))
    arithmetic = sum(count for name, count in counts.items() if name not in NOT_ARITHMETIC)
    assert arithmetic <= budget * elements + constants, counts
    assert counts["MUFU"] <= 2 * elements


def test_every_operation_has_a_case():
    sources = "".join(p.functor.source for suite in SUITES for p in suite.programs.values())

    def is_used(code):
        return re.search(" = " + re.sub(r"\\{\w\\}", r"[\\w. ]+", re.escape(code)), sources)

    unused = {name for name, operation in OPERATIONS.items() if not is_used(operation.code)}
    assert {name.removeprefix(FAST) for name in unused} <= NOT_IN_THIS_JAX


def test_every_composite_has_a_case():
    text = "".join(str(p.jaxpr) for suite in SUITES for p in suite.programs.values())
    assert COMPOSITES.keys() - set(re.findall(r" = (\w+)", text)) <= NOT_IN_THIS_JAX
