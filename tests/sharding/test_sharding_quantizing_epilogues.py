"""Quantizing epilogues on several devices, by the way that CUDA takes."""

import jax
import numpy as np
import pytest
from jax import P, lax

import jaxgemm as jg
from tests import quantizing_epilogues as q
from tests.quantizing_epilogues import both_ways, by_rows, rounded
from tests.sharded import collectives, compiled, explicit, partitioned_as_on_cuda
from tests.sharding.test_sharding_partitioned import AUTO, EXPLICIT, LAYOUTS, each, mesh_of
from tests.support import integers

pytestmark = pytest.mark.usefixtures("on_cpu")


def arrays(*shapes):
    return [integers(x, seed=seed) for seed, x in enumerate(shapes)]


def check(kinds, fn, shapes, specs):
    """Returns the program, once it has given the bits of one device's."""
    args = arrays(*shapes)
    expected = q.on_the_cpu(fn, *args)
    with jax.set_mesh(mesh_of(kinds)):
        args = [*map(jax.device_put, args, specs)]
        with partitioned_as_on_cuda() as seen, jg.options(family="sm90"):
            program = compiled(fn, *args)
        q.assert_same_bits(program(*args), expected)
    assert seen
    return program


def fusing(epilogue, out=()):
    def product(a, b):
        return jg.matmul(a, b, out_sharding=explicit(out), epilogue=epilogue)

    return product


@pytest.mark.parametrize("is_stored", [False, True])
@each([AUTO, EXPLICIT], LAYOUTS, one_in=2)
def test_layouts(kinds, layout, is_stored):
    *specs, out, _ = LAYOUTS[layout]

    def epilogue(z):
        return *[z, z.max(0)] * is_stored, *both_ways(rounded(z))[::-1]

    check(kinds, fusing(epilogue, out), [(512, 32), (32, 512)], specs)


@pytest.mark.parametrize("kinds", [AUTO, EXPLICIT])
def test_shards_of_whole_blocks_send_nothing(kinds):
    fn = fusing(lambda z: q.as_a_matrix(rounded(z)), P("x", None, "y"))
    program = check(kinds, fn, [(2, 128, 32), (32, 256)], [P("x"), P(None, "y")])
    assert not collectives(program.as_text())


@pytest.mark.parametrize("shape", [(192, 384), (131, 257), (256, 64)], ids=str)
def test_shards_that_would_cut_blocks(shape):
    def fn(a, b):
        if not jax.sharding.get_abstract_mesh().empty:
            a, b = lax.with_sharding_constraint([a, b], [P("x"), P(None, "y")])
        return jg.matmul(a, b, epilogue=lambda z: (z, both_ways(rounded(z))))

    check(AUTO, fn, [(shape[0], 32), (32, shape[1])], [P(), P()])


@pytest.mark.parametrize(
    "epilogue",
    [q.as_a_matrix, lambda z: jg.quantize(z, np.int8, block=(1, None))],
    ids=["blocks across a batch", "a scale for each row"],
)
def test_forms_that_follow_the_product(epilogue):
    check(AUTO, fusing(epilogue), [(4, 96, 32), (32, 256)], [P("x"), P(None, "y")])


def test_a_shard_quantizes_in_its_kernel():
    fn = fusing(lambda z: q.as_a_matrix(rounded(z)), P("x", None, "y"))
    with jax.set_mesh(mesh_of(EXPLICIT)), jg.options(target="h100"):
        types = [((4, 2048, 512), P("x")), ((512, 4096), P(None, "y"))]
        args = [jax.ShapeDtypeStruct(x, "bfloat16", sharding=spec) for x, spec in types]
        (record,) = jg.explain(fn, *args)
    assert (record.unfused, record.unquantized) == (None, None)
    assert "4096x2048x512" in str(record) and "along N and M" in str(record)


def test_shard_map():
    def fn(a, b):
        return jg.matmul(a, b, epilogue=lambda z: by_rows(rounded(z)))

    args = arrays((256, 32), (32, 256))
    specs = {"in_specs": (P("x"), P(None, "y")), "out_specs": P("x", "y")}
    mapped = jax.shard_map(fn, mesh=mesh_of(AUTO), **specs)
    q.assert_same_bits(jax.jit(mapped)(*args), fn(*args))
    with jg.options(target="h100", family="sm90"):
        assert q.copies_in_kernel(mapped, *args) == 1
