"""On several devices, the pass quantizes each shard where it lies."""

from unittest import mock

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxgemm as jg
from jaxgemm.dtypes import BF16, F32
from jaxgemm.jax_internals.lowering import spread_over
from jaxgemm.lowering.quantizing import rule
from tests.quantizing_pass import (
    COLUMNS,
    E4M3,
    FOUR,
    INT8,
    ROWS,
    TILES,
    WHOLE_COLUMNS,
    assert_same_bits,
    on_cpu,
    passes_lowered,
    quantizer,
    varied,
)
from tests.sharded import collectives, compiled

pytestmark = pytest.mark.usefixtures("on_cpu", "fake_compiler")
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)


def only_planned():
    """A shard's pass is lowered and dropped, and plain JAX does its work. The emulator's callbacks
    cannot pass through XLA's partitioner, and on several devices they may deadlock."""

    def choose(ctx, operands, *, cuda, default, **_):
        results = cuda(ctx, *operands)
        return results if spread_over(ctx) > 1 else default(ctx, *operands)

    return mock.patch.object(rule, "lower_by_platform", choose)


def run(fn, x, spec, kind):
    """Checks the bits. Returns the passes that the shards make, and the collectives."""
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"), axis_types=(kind,) * 2)
    x[..., 5, 7] = np.nan
    placed = jax.device_put(x, NamedSharding(mesh, spec))
    options = jg.options(target="h100", batch_invariant=True)
    with jax.set_mesh(mesh), options, passes_lowered() as calls, only_planned():
        program = compiled(fn, placed)
        actual = jax.device_get(program(placed))
    assert_same_bits(actual, on_cpu(fn, x))
    return calls, collectives(program.as_text())


@KINDS
def test_whole_blocks_need_no_collective(kind):
    (call,), moved = run(quantizer(E4M3, (ROWS, COLUMNS)), varied((512, 512)), P("a", "b"), kind)
    assert (call.source.outer, call.source.inner) == (256, 256)
    assert not moved


@KINDS
@pytest.mark.parametrize(
    ("spec", "given"), [(P("a", "b"), [True, True]), (P(("b", "a")), [False, True])], ids=str
)
def test_only_the_maxima_of_a_divided_axis_travel(kind, spec, given):
    (call,), moved = run(quantizer(INT8, FOUR), varied((512, 512)), spec, kind)
    assert [x.has_maxima for x in call.copies[2:]] == given
    assert moved.keys() == {"all-reduce"}


@KINDS
@pytest.mark.parametrize("columns", [200, 384, 1100])
def test_blocks_that_cross_shards_are_not_gathered(kind, columns):
    x = varied((256, columns))
    (call,), moved = run(quantizer(E4M3, (ROWS, COLUMNS)), x, P(None, ("a", "b")), kind)
    assert [copy.of_columns for copy in call.copies] == [True]
    assert moved.keys() == {"all-reduce"}


def test_shards_with_padding():
    def fn(x):
        uneven = x[:250, :301]
        if not jax.sharding.get_abstract_mesh().empty:
            uneven = jax.lax.with_sharding_constraint(uneven, P(None, ("a", "b")))
        return quantizer(E4M3, FOUR)(uneven)

    (call,), _ = run(fn, varied((256, 304)), P(None, ("a", "b")), AxisType.Auto)
    assert call.source.inner == 76


@KINDS
def test_a_shard_reads_through_a_cast_or_a_transpose(kind):
    forms, x = (ROWS, WHOLE_COLUMNS), varied((256, 512), F32)
    (call,), moved = run(quantizer(E4M3, forms, lambda x: x.astype(BF16)), x, P(None, "a"), kind)
    assert (call.source.dtype, call.rounded_to, moved) == (F32, BF16, {})
    (call,), moved = run(quantizer(E4M3, [ROWS], lambda x: x.T), x, P(None, "a"), kind)
    assert call.copies[0].of_columns and not moved


@KINDS
@pytest.mark.parametrize("columns", [512, 384])
def test_square_blocks_are_left_to_xla(kind, columns):
    x = varied((256, columns))
    calls, _ = run(quantizer(E4M3, [TILES]), x, P("a", "b"), kind)
    assert not calls


@KINDS
def test_inside_shard_map(kind):
    quantize = quantizer(INT8, [ROWS])

    def fn(x):
        if jax.sharding.get_abstract_mesh().empty:
            return quantize(x)
        return jax.shard_map(quantize, in_specs=P("a", "b"), out_specs=P("a", "b"))(x)

    (call,), moved = run(fn, varied((200, 512)), P("a", "b"), kind)
    assert (call.source.outer, call.source.inner, moved) == (100, 256, {})


@KINDS
def test_under_vmap_with_a_mesh_axis(kind):
    def fn(x):
        is_named = jax.sharding.get_abstract_mesh().auto_axes
        return jax.vmap(quantizer(E4M3, FOUR), spmd_axis_name="a" if is_named else None)(x)

    (call,), moved = run(fn, varied((2, 136, 144)), P("a"), kind)
    assert (call.source.stack, moved) == ((1, 1, 1), {})


@KINDS
def test_inside_a_shard_map_that_leaves_an_axis(kind):
    quantize, specs = quantizer(INT8, [ROWS]), {"in_specs": P("a"), "out_specs": P("a")}

    def fn(x):
        if jax.sharding.get_abstract_mesh().empty:
            return quantize(x)
        return jax.shard_map(quantize, axis_names={"a"}, **specs)(x)

    (call,), moved = run(fn, varied((200, 512)), P("a", "b"), kind)
    assert (call.source.outer, call.source.inner) == (100, 256)
    # JAX 0.10 gathers around any such shard_map, whatever it computes.
    assert not moved or (kind == AxisType.Explicit and jax.__version_info__ < (0, 11))
