"""The benchmark's programs that train on 8 bits."""

import jax
import pytest

import jaxgemm
from bench import bars
from bench.programs import catalogue, check, results
from bench.programs.results import Result, Side
from jaxgemm import target

pytestmark = pytest.mark.usefixtures("on_cpu", "quick_compiles")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("side", "least", "wrong_gain"),
    [("plain", 0.002, 1.03), ("fp8", 0.03, 1.12), ("int8", 0.008, 1.05), ("flax-fp8", 0.03, 1.2)],
)
def test_a_sides_tolerance_admits_its_rounding_and_little_more(side, least, wrong_gain):
    program = catalogue.build("swiglu-2048", tiny=True)
    arguments = program.draw()
    with jaxgemm.options(target="h100", family="sm90"):
        actual, expected = (
            check.checked(program, jax.jit(step)(*arguments))
            for step in (program.sides[side], program.reference)
        )
    found = check.differences(actual, expected)
    assert check.worst(found)[1] > least and not check.complaint(program, side, found, expected)
    wrong = check.differences(actual | {"dx": wrong_gain * actual["dx"]}, expected)
    assert "in dx" in check.complaint(program, side, wrong, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue.GROUPS["8-bit"])
def test_the_full_sizes_run_on_8_bit_kernels(name):
    # Mixtral's two weight gradients keep their precision, and XLA gathers its tokens.
    gather = "gathers the left operand, because that is faster"
    fewest, preparations = (5, {None, gather}) if name == "mixtral-fp8" else (7, {None})
    program = catalogue.build(name)
    for side in program.quantize:
        with jaxgemm.options(target="h100"):
            records = jaxgemm.explain(program.sides[side], *program.types)
        dtype = {"fp8": "(float8_e4m3fn[", "int8": "(int8["}[side]
        narrowed = [x for x in records if x.signature.startswith(dtype)]
        assert len(narrowed) >= fewest and all(x.kernel for x in narrowed)
        assert {x.prepared for x in narrowed} == preparations


def test_a_card_without_fp8_has_the_other_sides(monkeypatch):
    monkeypatch.setattr(target, "known", lambda *_: target.named("a100"))
    assert [*catalogue.build("swiglu-1024").sides] == ["plain", "accelerated", "int8"]


def result(us, mib):
    plain = Side(9, 0, 100 * 2**20, difference=0.005, gpu_us=1500)
    fp8 = Side(0, 9, mib * 2**20, difference=0.06, gpu_us=us)
    return Result("swiglu-2048", {"plain": plain, "fp8": fp8})


def test_fp8_is_held_to_its_bar_and_to_plains_memory():
    assert [*bars.program_misses([result(1000, 100)])] == []
    assert [*bars.program_misses([result(1200, 110)])] == [
        "MISSED swiglu-2048: 1.250, for a bar of 1.42",
        "MISSED swiglu-2048: fp8 needs 1.100 of plain's memory",
    ]


def test_the_table_has_each_sides_time_memory_and_error():
    other = Result("vit", {"plain": Side(1, 0, 0)})
    assert results.eight_bit_table([result(1000, 80), other]).rows == [
        ("swiglu-2048", "plain", "1,500.0", "1.000", "100", "0.50%"),
        ("swiglu-2048", "fp8", "1,000.0", "1.500", "80", "6.00%"),
    ]
