"""`accelerate(fn, quantize=...)` on ragged products, and on a whole layer of experts."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm as jg
from jaxgemm.transform.accelerate.narrowing import padding
from tests import gpu_compiler
from tests.kernels.test_ragged import HOSTILE
from tests.quantizing_pass import passes_lowered
from tests.support import spec
from tests.transform import mixtures
from tests.transform import test_accelerate_experts as experts
from tests.transform.test_accelerate_experts import at_any_size  # noqa: F401
from tests.transform.test_accelerate_narrowing import (
    BF16,
    F32,
    NAMES,
    TOLERANCE,
    count_narrow,
    error,
    is_narrow,
    normal,
    report,
    small_products_too,
    why,
)

pytestmark = pytest.mark.usefixtures("on_cpu")

SIZES, ROWS = np.int32([130, 0, 1, 256, 40]), 450  # Some rows are left over.
EDGES = np.cumsum([0, *SIZES])


def in_float32(fn, *args):
    return jax.jit(fn)(*jax.tree.map(lambda x: x.astype(F32) if x.dtype == BF16 else x, args))


def linear(x, w, cotangent, sizes, dot=lax.ragged_dot):
    y, pull_back = jax.vjp(lambda x, w: dot(x, w, sizes), x, w)
    return y, *pull_back(cotangent)


def narrow(name, fn, *args):
    with small_products_too():
        accelerated = jg.accelerate(fn, quantize=name)
        assert all(map(is_narrow, jg.explain(accelerated, *args)))
        return jax.jit(accelerated)(*args)


def operands(dtype=BF16):
    shapes = (ROWS, 240), (len(SIZES), 240, 144), (ROWS, 144)
    return [*(normal(*x, dtype=dtype) for x in shapes), SIZES]


@pytest.mark.parametrize("sizes", [SIZES, [128, 256, 0], [1] * 9, *HOSTILE.values()], ids=str)
@pytest.mark.parametrize("count", [9, 384])
def test_padding_gives_each_group_its_own_blocks(sizes, count):
    rows, blocks = jax.jit(padding.of, static_argnums=1)(np.int32(sizes), count)
    edges = np.minimum(np.cumsum([0, *np.maximum(np.int64(sizes), 0)]), count)
    *groups, rest = np.split(np.asarray(rows), 128 * np.cumsum(blocks))
    for own, start, end in zip(groups, edges, edges[1:], strict=False):
        assert own.tolist() == [*range(start, end), *[count] * (-(end - start) % 128)]
    assert (rest == count).all()


@NAMES
@pytest.mark.parametrize("dtype", [BF16, pytest.param(F32, marks=pytest.mark.slow)])
def test_all_three_products_have_the_error_of_8_bits(name, dtype):
    args = operands(dtype)
    pairs = zip(narrow(name, linear, *args), in_float32(linear, *args), strict=True)
    for actual, expected in pairs:
        assert actual.dtype == dtype
        assert TOLERANCE[name] / 4 < error(actual, expected) < TOLERANCE[name]
        np.testing.assert_array_equal(actual[expected == 0], 0)


@NAMES
@pytest.mark.slow
def test_each_group_keeps_its_accuracy_at_any_magnitude(name):
    x, w, cotangent, _ = operands()
    factors = np.repeat(np.float32([1e-12, 1, 1e9, 1e-6, 1, 1e20]), [*SIZES, ROWS - EDGES[-1]])
    columns = 10.0 ** normal(240, scale=3).astype(F32)
    args = (x * columns).astype(BF16), w, (cotangent * factors[:, None]).astype(BF16), SIZES
    (*_, actual), (*_, expected) = narrow(name, linear, *args), in_float32(linear, *args)
    assert error(actual[SIZES > 0], expected[SIZES > 0], axis=2) < 2 * TOLERANCE[name]


@NAMES
@pytest.mark.slow
def test_nan_stays_in_its_group(name):
    x, w, cotangent, _ = clean = operands()
    spoilt = np.r_[EDGES[2] : EDGES[3], EDGES[-1] : ROWS]
    x, cotangent = x.at[spoilt].set(np.nan), cotangent.at[spoilt].set(np.inf)
    results = narrow(name, linear, x, w.at[1:3].set(np.nan), cotangent, SIZES)
    places = EDGES[2], EDGES[2], 2
    for actual, expected, place in zip(results, narrow(name, linear, *clean), places, strict=True):
        np.testing.assert_array_equal(
            *(np.float32(x) for x in (actual, expected.at[place].set(np.nan)))
        )


GATHERS = {
    "indexed": lambda x, i: x[i],
    "filled with NaN": lambda x, i: jnp.take(x, i, axis=0),
    "filled with zeros": lambda x, i: x.at[i].get(mode="fill", fill_value=0),
    "cast": lambda x, i: x.astype(F32).at[i].get(mode="clip").astype(BF16),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", GATHERS)
def test_quantizing_before_a_gather_changes_no_value(how):
    (_, *others), tokens = operands(), normal(90, 240)
    indices = np.random.default_rng(0).integers(90, size=ROWS, dtype=np.int32)
    indices[[5, 140]] = 90, -200

    def gathering(tokens, indices, *others):
        return linear(GATHERS[how](tokens, indices), *others)

    actual = narrow("fp8", gathering, tokens, indices, *others)
    expected = narrow("fp8", linear, GATHERS[how](tokens, indices), *others)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(*map(np.float32, pair))


@pytest.mark.slow
def test_operands_in_any_layout():
    def transposed(x, w, cotangent, sizes):
        return linear(x, w, cotangent, sizes, lambda x, w, s: lax.ragged_dot(x.T, w.mT, s))

    x, w, *others = operands()
    args = x.T, w.mT, *others
    errors = jax.tree.map(error, narrow("int8", transposed, *args), in_float32(transposed, *args))
    assert max(errors) < TOLERANCE["int8"]


@pytest.mark.parametrize(
    ("target", "rows", "k", "n", "narrowed"),
    [
        ("h100", 1000, 4096, 14336, []),
        ("h100", 4096, 768, 2048, []),
        ("h100", 2048, 1024, 3584, []),
        ("h100", 4096, 4096, 14336, ["y", "dx"]),
        ("h100", 16384, 4096, 14336, ["y", "dx", "dw"]),
        ("a100", 4096, 4096, 14336, ["y", "dx", "dw"]),
    ],
)
def test_which_products_gain(target, rows, k, n, narrowed):
    args = spec(8 * rows, k), spec(8, k, n), spec(8 * rows, n), spec(8, dtype=jnp.int32)
    names = {f"[{8 * rows}, {n}]": "y", f"[{8 * rows}, {k}]": "dx", f"[8, {k}, {n}]": "dw"}
    for record in report(jg.accelerate(linear, quantize="int8"), *args, target=target):
        name = names[record.signature.split("-> bfloat16")[1]]
        assert is_narrow(record) if name in narrowed else "too small" in why(record)


WIDE = {"tokens": 16384, "width": 4096, "hidden": 14336, "experts": 8}
MEDIUM = {"tokens": 65536, "width": 4096, "hidden": 4096, "experts": 16}
SMALL = {"tokens": 320, "width": 256, "hidden": 128}
ROUTINGS = {
    "empty experts": (150, 0, 3, 487),
    "one busy expert": (0, 0, 640, 0),
    "dropped rows": (7, 300, 0, 129),
}
LAYER_TOLERANCE = {"fp8": 0.09, "int8": 0.03}


def layer(name, weighing="rows", place="around"):
    by = partial(jg.accelerate, quantize=name) if name != "plain" else lambda fn: fn
    return experts.PLACES[place](by, partial(experts.layer, weighing))


def assert_near(name, results, args, weighing="rows", place="around"):
    errors = jax.tree.map(error, results, in_float32(layer("plain", weighing, place), *args))
    most = LAYER_TOLERANCE[name] * (2 if "scan" in place else 1)  # A scan has two layers.
    assert most / 4 < max(jax.tree.leaves(errors)) < most, errors


@pytest.mark.slow
@pytest.mark.parametrize("place", experts.PLACES)
def test_a_layer_keeps_the_rewrites_for_experts(place):
    args, step = experts.types(**MEDIUM), layer("int8", place=place)
    records = report(step, *args, target="a100")
    assert count_narrow(records) == (7 + 2 * (place == "checkpoint"),) * 2, records
    assert "gathers left" in records[0].rewritten, records
    assert "reduce_sum" in experts.derivative_kernel(records).rewritten, records
    with jg.options(target="a100"):
        assert mixtures.row_scatters(step, *args) == 0


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("name", "weighing", "place"),
    [
        *(("int8", x, "around") for x in ("float32", "masked", "einsum", "hidden", "custom rule")),
        *(("fp8", "rows", x) for x in experts.PLACES),
    ],
)
def test_the_gradients_of_a_layer(name, weighing, place):
    args = experts.arguments(ROUTINGS["dropped rows"], **SMALL)
    results = narrow(name, lambda *xs: layer(name, weighing, place)(*xs), *args)
    assert_near(name, results, args, weighing, place)


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("name", "family", "is_split"), [("fp8", "sm90", True), ("int8", "sm80", False)]
)
def test_a_layer_on_the_kernels(backend, name, family, is_split):
    for sizes in ROUTINGS.values():
        args = experts.arguments(sizes, is_split=is_split, **SMALL)
        with backend.options(family), passes_lowered() as passes:
            assert all(map(is_narrow, jg.explain(layer(name), *args)))
            results = backend.run(layer(name), *args)
        assert sum(x.gather is not None for x in passes) >= 4
        assert_near(name, results, args)
        for gradient in results[1][0]:
            assert not np.float32(gradient)[np.int32(sizes) == 0].any()


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("how", ["vmap", "eager", "export", "shard_map", "mesh"])
def test_a_layer_under_other_transformations(how):
    args, step = (
        experts.arguments(ROUTINGS["empty experts"], **SMALL),
        layer("int8", place="inside"),
    )
    given = jax.tree.map(jnp.asarray, args)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    with small_products_too():
        if how == "vmap":
            step, given = jax.jit(jax.vmap(step)), jax.tree.map(lambda x: x[None], given)
        if how == "export":
            step = jax.export.export(jax.jit(step))(*args).call
        if how == "shard_map":
            step = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))
        if how == "mesh":
            step = jax.jit(step, in_shardings=jax.NamedSharding(mesh, jax.P("x")))
        assert_near("int8", jax.tree.map(jnp.squeeze, step(*given)), args)


def compiled_layers():
    """Returns the scratch without and with `quantize`, and XLA's own passes over any rows."""
    found = []
    for target, sizes in ("h100", WIDE), ("a100", MEDIUM):
        with jg.options(target=target):
            args = experts.types(**sizes)
            wide, ours = (gpu_compiler.compiled(layer(x), *args) for x in (None, "int8"))
        rows = 2 * sizes["tokens"]
        passes = re.findall(
            rf"\[{rows},(?:1,)?\d{{4,}}\]\S* (?:fusion|copy)\(.*kind=k[LI]", ours.as_text()
        )
        found.append([*(x.memory_analysis().temp_size_in_bytes for x in (wide, ours)), len(passes)])
    return found


@gpu_compiler.needs_plugin
@pytest.mark.slow
def test_a_layers_memory_and_xlas_passes():
    """The kernel of the derivative sets the peak, and its 8-bit operands add to that."""
    found = gpu_compiler.in_own_process(compiled_layers)
    _, (*_, passes) = found
    for sizes, (in_16_bits, in_8_bits, _) in zip((WIDE, MEDIUM), found, strict=True):
        operands = (sizes["tokens"] + sizes["experts"] * sizes["hidden"]) * sizes["width"]
        assert in_8_bits <= in_16_bits + 1.1 * operands
    assert passes == 0


def copies_before_the_first_product():
    def model(layers, x, *routing):
        for weights in layers:
            x += experts.layer("rows", [w.astype(BF16) for w in weights], x, *routing)
        return x

    weights, *others = experts.types(**MEDIUM)
    layers = [[spec(*w.shape, dtype=F32) for w in weights]] * 3
    with jg.options(target="h100"):
        step = jg.accelerate(experts.with_gradients(model), quantize="fp8")
        text = gpu_compiler.optimized(step, layers, *others).split("ENTRY")[1]
    assert not re.search(r"= bf16\[16,\S* fusion", text), "XLA casts weights"
    start = text[: re.search(r"= \(?bf16\[131072,4096\].* custom-call", text).start()]
    return len(re.findall(r"= \(f8e4m3fn\[16,.* custom-call", start))


@gpu_compiler.needs_plugin
@pytest.mark.slow
def test_weights_are_quantized_only_when_their_layer_runs():
    """The last layer's backward pass may start early, as its cotangent is an argument."""
    assert 1 <= gpu_compiler.in_own_process(copies_before_the_first_product) <= 3
