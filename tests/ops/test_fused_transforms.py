"""Transformations of fused matmuls, each compared with the same program in plain JAX."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import P, lax
from jax.sharding import AxisType

import jaxgemm as jg
from tests.sharding.test_sharding import make_mesh, operands
from tests.support import assert_identical, integers

pytestmark = pytest.mark.usefixtures("on_cpu")

A, B, BIAS = integers((3, 4)), integers((4, 5)), integers((5,))


def ours(epilogue, a, b, *args, **kwargs):
    return jg.matmul(a, b, epilogue=epilogue, epilogue_args=args, **kwargs)


def plain(epilogue, a, b, *args, **kwargs):
    return epilogue(jnp.matmul(a, b, **kwargs), *args)


def compare(program, *args):
    """`program(fused, *args)`. One jit holds both versions, as compiling is the slow part."""
    both = jax.jit(lambda *args: [program(fused, *args) for fused in (ours, plain)])
    assert_identical(*both(*args))


def with_derivatives(fn, *args):
    """The result stands in for its cotangent, and the arguments for their tangents."""
    out, pull_back = jax.vjp(fn, *args)
    return out, pull_back(out), jax.jvp(fn, args, args)


def squared_relu(acc, bias):
    return jax.nn.relu(acc + bias) ** 2


@st.composite
def nested_vmaps(draw):
    """The shapes of a, b and an argument, and the in_axes of some vmaps, innermost first."""
    shapes = [[3, 4], [4, 5], list(draw(st.sampled_from([(), (5,), (3, 1), (3, 5)])))]
    levels = []
    for size in draw(st.lists(st.integers(1, 3), min_size=1, max_size=2)):
        choices = itertools.product(*([None, *range(len(shape) + 1)] for shape in shapes))
        levels.append(draw(st.sampled_from([axes for axes in choices if set(axes) != {None}])))
        for shape, axis in zip(shapes, levels[-1], strict=True):
            if axis is not None:
                shape.insert(axis, size)
    return shapes, levels


@settings(max_examples=6)
@given(nested_vmaps())
@pytest.mark.slow
def test_nested_vmaps_and_their_derivatives(case):
    shapes, levels = case

    def program(fused, *args):
        fn = functools.partial(fused, squared_relu)
        return with_derivatives(functools.reduce(jax.vmap, levels, fn), *args)

    compare(program, *(integers(shape, seed=seed) for seed, shape in enumerate(shapes)))


def test_per_example_gradients_of_a_closure():
    def program(fused, biases):
        return jax.vmap(jax.grad(lambda bias: fused(lambda acc: acc * bias**2, A, B).sum()))(biases)

    compare(program, integers((2, 5)))


def test_an_epilogue_may_name_the_mapped_axis():
    def program(fused):
        shifted = lambda: fused(lambda acc: acc + lax.axis_index("i"), A, B)  # noqa: E731
        return jax.vmap(shifted, axis_name="i", axis_size=2)()

    compare(program)


@pytest.mark.parametrize("wrt", [0, 1, 2])
def test_an_eager_gradient_of_one_operand(wrt):
    def gradient(fused):
        return jax.grad(lambda *args: fused(squared_relu, *args).sum(), wrt)(A, B, BIAS)

    assert_identical(gradient(ours), gradient(plain))


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_derivatives(outer, inner):
    def program(fused, *args):
        return outer(inner(lambda args: fused(squared_relu, *args).sum()))(args)

    compare(program, integers((2, 3)), integers((3, 2)), integers((2,)))


def test_custom_jvp_rules_are_honoured():
    def gradient(fused, slope):
        sign = jax.custom_jvp(lambda x: jnp.sign(x))
        sign.defjvps(lambda dot, _, x: slope * x * dot)
        return jax.grad(lambda a: fused(sign, a, B).sum())(A)

    for slope in (2.0, 3.0, BIAS):  # Eager calls with these epilogues share an executable.
        assert_identical(gradient(ours, slope), gradient(plain, slope))


def test_custom_vjp_rules_are_honoured():
    scale = jax.custom_vjp(lambda x, s: x * s)
    scale.defvjp(lambda x, s: (x * s, x), lambda x, ct: (jnp.clip(ct * x, -1, 1), ct.sum(0)))

    def program(fused, *args):
        gradient = jax.grad(lambda *args: (fused(scale, *args) ** 2).sum(), (0, 1, 2))
        return gradient(*args), jax.vmap(gradient, (0, None, None))(args[0][:, None], *args[1:])

    compare(program, A, B, BIAS)


def test_results_and_arguments_that_have_no_derivative():
    def epilogue(acc, mask, bias):
        return (
            acc > 0,
            jnp.where(mask, acc * acc, bias),
            acc.astype(jnp.int32),
            lax.stop_gradient(acc),
        )

    def program(fused, a, bias):
        def total(a, bias):
            results = fused(epilogue, a, B, BIAS > 0, bias)
            return sum(results).sum() + fused(lambda acc: acc < 0, a, B).sum()

        return with_derivatives(total, a, bias)

    compare(program, A, BIAS)


def test_a_scale_on_an_integer_product_has_a_gradient():
    a, b = A.astype(np.int32), B.astype(np.int32)
    compare(lambda f, s: with_derivatives(lambda s: f(jnp.multiply, a, b, s), s), BIAS)


def test_derivatives_with_an_empty_sum():
    def program(fused, *args):
        return with_derivatives(functools.partial(fused, squared_relu), *args)

    compare(program, A[:, :0], B[:0], BIAS)


def test_a_float32_result_rounds_nothing_on_the_way_back():
    def squared(a):
        b = jnp.ones((2, 1), a.dtype)
        return ours(lambda acc: (acc - 256) ** 2, a, b, preferred_element_type=jnp.float32).sum()

    np.testing.assert_array_equal(jax.grad(squared)(jnp.array([[256, 1]], jnp.bfloat16)), [[2, 2]])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_gradient_through_scan(wrap):
    def program(fused, *args):
        def layer(x, params):
            w, bias = params
            return fused(lambda acc: x + jax.nn.hard_tanh(acc + bias + 0.5), x, w), None

        return with_derivatives(lambda x, *params: lax.scan(wrap(layer), x, params)[0], *args)

    compare(program, A, integers((3, 4, 4)), integers((3, 4)))


def test_symbolic_shapes_export():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 4"), A.dtype)
    gradients = [jax.grad(lambda a, f=f: f(squared_relu, a, B, BIAS).sum()) for f in (ours, plain)]
    exported = jax.export.export(jax.jit(gradients[0]), platforms=["cpu"])(rows)
    assert_identical(exported.call(A), gradients[1](A))


SHAPES = (4, 6), (6, 8), (4, 8)


@pytest.mark.parametrize(
    "specs",
    [
        (P("x"), P(None, "y"), P("x", "y")),
        (P("x"), P(), P("x", "y")),
        (P("x"), P(None, "y"), P()),
    ],
    ids=["alike", "argument varies more", "argument varies less"],
)
def test_shard_map(specs):
    def program(fused, *args):
        def local(a, b, x):
            return fused(lambda acc: squared_relu(acc, x[:2, :1]), a, b)

        return with_derivatives(jax.shard_map(local, in_specs=specs, out_specs=P("x", "y")), *args)

    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
        compare(program, *operands(mesh, SHAPES, specs))


@pytest.mark.parametrize(
    ("specs", "out_sharding"),
    [
        ((P("x"), P(None, "y"), P()), None),
        ((P("x"), P(), P(None, "y")), None),
        ((P("x", "y"), P("y"), P("x")), P("x")),
    ],
)
def test_explicit_axes(specs, out_sharding):
    def program(fused, *args):
        fn = functools.partial(fused, squared_relu, out_sharding=out_sharding)
        return with_derivatives(fn, *args)

    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
        compare(program, *operands(mesh, SHAPES, specs))


@pytest.mark.parametrize("in_axes", [(0, None, None), (0, None, 0), (None, None, 0)])
def test_vmap_over_an_explicit_axis(in_axes):
    def program(fused, *args):
        return with_derivatives(jax.vmap(functools.partial(fused, squared_relu), in_axes), *args)

    shapes = [x if axis is None else (2, *x) for x, axis in zip(SHAPES, in_axes, strict=True)]
    specs = [P() if axis is None else P("x") for axis in in_axes]
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
        compare(program, *operands(mesh, shapes, specs))
