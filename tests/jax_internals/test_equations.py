"""The names and the parameters of JAX's calls."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxpr_as_fun

from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr import tracing

X = jnp.arange(2.0)


def with_jvp():
    function = jax.custom_jvp(lambda x: lax.sin(x))
    function.defjvps(lambda dot, _, x: dot)
    return function


def with_vjp():
    function = jax.custom_vjp(lambda x: lax.sin(x))
    function.defvjp(lambda x: (x, None), lambda _, dot: (dot,))
    return function


CALLS = {
    "jit": jax.jit(lax.sin),
    "checkpoint": jax.checkpoint(lax.sin),
    "custom_jvp": with_jvp(),
    "custom_vjp": with_vjp(),
}
NESTS = {
    "cond": lambda x: lax.cond(x[0] > 0, lax.sin, lax.neg, x),
    "scan": lambda x: lax.map(lax.sin, x),
    "while": lambda x: lax.while_loop(lambda x: x[1] > 0.5, lax.sin, x),
    "linear solve": lambda x: lax.custom_linear_solve(lax.neg, x, lambda _, b: lax.sin(b)),
}


def last_equation(function):
    return jax.make_jaxpr(function)(X).eqns[-1]


def names_in(*jaxprs):
    return [x.primitive.name for jaxpr in jaxprs for x in jaxpr.eqns]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_has_a_known_name_and_one_jaxpr(name):
    equation = last_equation(CALLS[name])
    assert equations.is_call(equation), f"{equation.primitive} is not among the calls"
    assert equations.can_inline(equation)
    assert names_in(equations.callee_of(equation)) == ["sin"]


@pytest.mark.parametrize("name", CALLS)
def test_an_equation_can_be_bound_again(name):
    assert equations.bind(last_equation(CALLS[name]), [X])[0].tolist() == lax.sin(X).tolist()


@pytest.mark.parametrize("name", NESTS)
def test_control_flow_has_a_known_name_and_shows_its_jaxprs(name):
    equation, changed = last_equation(NESTS[name]), []
    assert equations.nests(equation), f"{equation.primitive} is not among those that nest"
    equations.with_callees(equation, changed.append)
    assert "sin" in names_in(*changed)
    assert names_in(*changed) == names_in(*equations.callees(equation))


@pytest.mark.parametrize(
    "option",
    [
        {"donate_argnums": 0},
        {"in_shardings": jax.sharding.SingleDeviceSharding(jax.devices()[0])},
        {"out_shardings": jax.sharding.SingleDeviceSharding(jax.devices()[0])},
    ],
    ids=lambda option: next(iter(option)),
)
def test_jit_keeps_its_options_in_the_parameters_that_we_read(option):
    assert not equations.can_inline(last_equation(jax.jit(lax.sin, **option)))


@pytest.mark.parametrize("prevent_cse", [True, False])
def test_a_differentiated_checkpoint_says_whether_it_has_a_barrier(prevent_cse):
    gradient = jax.grad(lambda x: jax.checkpoint(lax.sin, prevent_cse=prevent_cse)(x).sum())
    assert equations.can_inline(last_equation(gradient)) != prevent_cse


def test_an_equation_keeps_its_metadata_and_its_context_restores_that():
    with set_xla_metadata(colour="red"):
        equation = last_equation(lax.sin)
    assert equations.is_annotated(equation)
    assert not equations.is_annotated(last_equation(lax.sin))
    with equations.context_of(equation):
        assert equations.is_annotated(last_equation(lax.cos))


def test_a_high_level_primitive_expands_into_what_it_stands_for():
    assert equations.expansion(last_equation(lax.sin)) is None
    before = jax.config.values["jax_custom_vjp3"]
    jax.config.update("jax_custom_vjp3", True)
    try:
        equation = last_equation(with_vjp())
        assert equations.is_high(equation)
        assert "sin" in str(equations.expansion(equation))
    finally:
        jax.config.update("jax_custom_vjp3", before)


@pytest.mark.parametrize("make", [with_jvp, with_vjp])
def test_only_derivative_rules_differ_between_two_traces(make):
    first, second = (tracing.fingerprint(jax.make_jaxpr(make())(X)) for _ in range(2))
    assert first == second


def test_scopes_can_be_joined_cut_and_restored():
    outer, inner = (last_equation(jax.named_scope(x)(lax.sin)) for x in ("outer", "inner"))
    joined = equations.inside(outer, inner)
    assert str(equations.scopes_of(joined)) == "outer/inner"

    def bound(x):
        with equations.source_of(joined, 1):
            return lax.cos(x)

    assert str(equations.scopes_of(last_equation(bound))) == "inner"


def test_a_scan_takes_its_constants_then_its_carry_then_its_stacks():
    def loop(a, b, first, stack):
        return lax.scan(lambda c, x: (c * a + x * b, c), first, stack)

    (scan,) = jax.make_jaxpr(loop)(X, X, X, jnp.ones((3, 2))).eqns
    assert equations.scan_counts(scan) == (2, 1)
    assert [x.aval.shape for x in scan.invars] == [(2,), (2,), (2,), (3, 2)]


def test_a_derivative_has_the_traceback_and_the_transformations_of_its_origin():
    def function(x):
        return jnp.sum(lax.dot(lax.dot(x, x), x))

    def dots(jaxpr):
        return [x for x in jaxpr.eqns if x.primitive.name == "dot_general"]

    jaxpr = jax.make_jaxpr(function)(jnp.eye(2))
    first, second = map(equations.traceback_of, dots(jaxpr))
    derived = dots(jax.make_jaxpr(jax.grad(lambda x: jaxpr_as_fun(jaxpr)(x)[0]))(jnp.eye(2)))
    origins = [first, *[second] * 3, first, first]
    assert first is not second and len(derived) == len(origins)
    assert all(equations.traceback_of(x) is y for x, y in zip(derived, origins, strict=True))
    found = [*map(equations.transformations_of, derived)]
    assert found == [{"jvp"}] * 2 + [{"jvp", "transpose"}] * 4
