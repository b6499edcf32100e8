"""What a tracer and the current trace tell about themselves."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import checkify

from jaxgemm.jax_internals import tracers

X = jnp.arange(2.0)


def test_a_tracer_names_its_trace():
    def outer(x):
        def inner(y):
            assert [*map(tracers.of_current_trace(), (X, x, y, x + y))] == [0, 0, 1, 1]

        jax.make_jaxpr(inner)(X)

    jax.make_jaxpr(outer)(X)


def test_a_trace_names_the_transformation_that_makes_its_jaxpr():
    names = []
    checkify.checkify(jax.vmap(lambda x: names.append(tracers.tracing_for())))(X)
    assert names == ["checkify"]
    assert tracers.tracing_for() is None


def test_only_a_batched_tracer_has_a_batch_dim():
    def look(x, y):
        assert [*map(tracers.is_batched, (x + y, y + y))] == [True, False]
        return x

    jax.jit(jax.vmap(look, (0, None)))(X, X)


def test_shardings_that_disagree_raise_one_class_of_error():
    mesh = jax.sharding.AbstractMesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)
    shardings = (jax.NamedSharding(mesh, jax.P(axis)) for axis in "xy")
    with pytest.raises(tracers.ShardingTypeError):
        jax.eval_shape(jnp.add, *(jax.ShapeDtypeStruct((4,), "f", sharding=x) for x in shardings))


def test_whether_a_transformation_is_running():
    seen = []

    def note(x):
        seen.append(tracers.is_transforming())
        return x.sum()

    for function in (note, jax.jit(note), jax.grad(note), jax.vmap(note)):
        function(jax.numpy.ones(2))
    assert seen == [False, True, True, True]
