"""When `quantize` runs the pass, what XLA makes of the call, and how its kernels compile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export, lax
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxgemm as jg
from jaxgemm import target as targets
from jaxgemm.dtypes import BF16, F16, F32
from jaxgemm.jax_internals.producers import FUSES_SLICES
from jaxgemm.problem import round_up
from jaxgemm.runtime import cache
from jaxgemm.runtime.launch import TARGET
from jaxgemm.transform.explain import lower_dry
from tests.gpu_compiler import h100s, in_own_process, needs_plugin
from tests.lowering.overwrites import Program
from tests.quantizing_pass import (
    COLUMNS,
    E4M3,
    E5M2,
    FOUR,
    INT8,
    ROWS,
    TILES,
    WHOLE_COLUMNS,
    WHOLE_ROWS,
    assert_same_bits,
    passes_lowered,
    quantizer,
    varied,
)
from tests.sharded import collectives
from tests.support import lower_for_cuda, spec
from tests.test_compile import assert_compiles_well

pytestmark = pytest.mark.usefixtures("on_cpu", "fake_compiler", "for_h100")


def passes(fn, *args):
    with passes_lowered() as calls:
        text = lower_for_cuda(fn, *args).as_text()
    assert (TARGET in text) == bool(calls)
    return calls


@pytest.mark.parametrize(
    ("x", "dtype", "block", "count"),
    [
        (spec(512, 512), E4M3, (1, 128), 1),
        (spec(3, 512, 500, dtype=F32), INT8, (None, 1), 1),
        (spec(512, 512, dtype=F16), E5M2, (128, 128), 1),
        (spec(128, 256), E4M3, (1, 128), 0),
        (spec(16, 8192), E4M3, (1, 128), 0),
        (spec(0, 512), E4M3, (1, 128), 0),
        (spec(2**20), E4M3, (1, 128), 0),
        (spec(512, 512), E4M3, (1, 32), 0),
        (spec(512, 512), E4M3, None, 0),
        (spec(512, 512), jnp.int4, (1, 128), 0),
        (spec(512, 512, dtype=jnp.int32), INT8, (1, 128), 0),
    ],
)
def test_what_the_pass_takes(x, dtype, block, count):
    assert len(passes(lambda x: jg.quantize(x, dtype, block=block), x)) == count


def test_a_form_that_nothing_reads_is_not_made():
    (call,) = passes(lambda x: quantizer(E4M3, FOUR)(x)[2], spec(512, 512))
    assert [copy.of_columns for copy in call.copies] == [True]


def test_float32_that_xla_computes_is_stored_in_16_bits():
    fn = quantizer(E4M3, [ROWS], lambda x: jnp.tanh(x).astype(BF16))
    (call,) = passes(fn, spec(512, 512, dtype=F32))
    assert call.source.dtype == BF16


@pytest.mark.parametrize("k", [1024, 1000])
def test_a_product_reads_the_values_as_they_are_stored(monkeypatch, k):
    """`explain` knows that, and compiles nothing."""

    def fn(x, w):
        return jg.quantize(x.T, E4M3, block=(1, 128)) @ jg.quantize(w, E4M3, block=(None, 1))

    monkeypatch.setattr(cache, "cubin", None)
    (product,) = lower_dry(fn, (spec(k, 4096), spec(k, 4096)), {})
    problem = product.decision.problem
    assert len(product.decision.plan.launches) == 1
    assert problem.a.stride == problem.b.stride == round_up(k, 16)


def test_xla_does_not_copy_values_out_byte_by_byte():
    text = lower_for_cuda(quantizer(E4M3, (ROWS, COLUMNS)), spec(1023, 1025)).as_text()
    assert TARGET in text and "stablehlo.slice" not in text


def test_export():
    fn, x = jax.jit(quantizer(E4M3, FOUR)), varied((256, 256))
    allowed = [export.DisabledSafetyCheck.custom_call(TARGET)]
    both = export.export(fn, platforms=("cpu", "cuda"), disabled_checks=allowed)(x)
    assert TARGET in lower_for_cuda(both.call, x).as_text()
    assert_same_bits(both.call(x), fn(x))

    any_rows = spec(*export.symbolic_shape("128 * n, 256"))
    symbolic = export.export(fn, platforms=("cpu", "cuda"))(any_rows)
    assert_same_bits(symbolic.call(x), fn(x))


@pytest.mark.parametrize(
    ("card", "source", "cast", "dtype", "forms"),
    [
        ("h100", BF16, BF16, E4M3, FOUR),
        ("h100", F32, BF16, E4M3, (WHOLE_ROWS, WHOLE_COLUMNS)),
        ("h100", F32, F32, INT8, (TILES, ROWS, COLUMNS)),
        ("a100", BF16, BF16, INT8, FOUR),
        ("a100", F32, F16, E4M3, (ROWS, WHOLE_COLUMNS)),
        ("rtx3090", F16, F16, INT8, FOUR),
        ("rtx4090", F32, BF16, E5M2, FOUR),
        ("rtx5090", BF16, BF16, E4M3, (TILES, *FOUR)),
    ],
)
@pytest.mark.slow
def test_the_kernels_compile_without_spills(card, source, cast, dtype, forms):
    fn = quantizer(dtype, forms, lambda x: x.astype(cast))
    (call,) = passes(fn, spec(512, 512, dtype=source))
    for launch in call.launches(targets.named(card)):
        assert_compiles_well(launch)


@pytest.mark.parametrize(("card", "source"), [("h100", BF16), ("a100", F32), ("rtx5090", BF16)])
@pytest.mark.slow
def test_the_kernel_that_gathers_compiles_without_spills(card, source):
    fn = quantizer(INT8, [COLUMNS], lambda x: x.at[x[:, 0].astype(int)].get(mode="fill"))
    (call,) = passes(fn, spec(512, 512, dtype=source))
    assert call.gather
    assert_compiles_well(*call.launches(targets.named(card)))


def _layers(x, stack):
    """Quantizes the halves of each float32 weight of a stack, and keeps a copy of each x."""

    def layer(x, w):
        x8, scales, *saved = quantizer(E4M3, (ROWS, COLUMNS))(x)
        x8 = jg.Quantized(x8, scales, block=(1, 128))
        gate, up = (
            jg.Quantized(*quantizer(E4M3, [WHOLE_COLUMNS])(half))
            for half in jnp.split(w.astype(BF16), 2, axis=1)
        )
        return (x8 @ gate.T) * (x8 @ up.T), saved

    return lax.scan(layer, x, stack)


def _updated(x):
    """The scales go into the array that is read."""
    _, scales = quantizer(INT8, [COLUMNS])(x[: 2**22].reshape(2048, 2048))
    return lax.dynamic_update_slice(x, scales.ravel(), (0,))


def compiled_programs():
    weight = quantizer(E4M3, (WHOLE_ROWS, WHOLE_COLUMNS), lambda w: w.astype(BF16))
    programs = {
        "weight": Program(weight, spec(2048, 4096, dtype=F32)),
        "transposed": Program(quantizer(E4M3, [ROWS], jnp.transpose), spec(2048, 4096)),
        "layers": Program(_layers, spec(2048, 2048), spec(3, 2048, 4096, dtype=F32)),
        "updated": Program(_updated, spec(2**23, dtype=F32), donate=(0,)),
    }
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = Mesh(np.array(h100s(2)), ("x",), axis_types=(kind,))
        x = spec(2048, 4096, sharding=NamedSharding(mesh, P("x")))
        with jax.set_mesh(mesh):
            programs[kind.name] = Program(quantizer(E4M3, (ROWS, WHOLE_COLUMNS)), x)
    return {
        name: {
            "calls": len(x.calls),
            "copies": [type for _, type in x.copies()],
            "faults": x.overwritten(),
            "casts": x.text.count("bf16[2048,4096]"),
            "collectives": [*collectives(x.text)],
        }
        for name, x in programs.items()
    }


@needs_plugin
@pytest.mark.slow
def test_xla_copies_nothing_around_the_pass():
    found = in_own_process(compiled_programs)
    assert not any(x["faults"] for x in found.values()), found
    assert [x["calls"] for x in found.values()] == [1, 1, 5, 1, 1, 1], found
    assert not any(found[x]["copies"] for x in ("weight", "transposed", "Auto", "Explicit")), found
    if FUSES_SLICES:  # The loop starts with a copy of x.
        assert found["layers"]["copies"] == ["bf16[2048,2048]"]
    assert found["weight"]["casts"] == 0
    assert found["Auto"]["collectives"] == found["Explicit"]["collectives"] == ["all-reduce"]
