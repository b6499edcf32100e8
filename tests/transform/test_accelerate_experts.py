"""A mixture of experts: what runs in epilogues, what is saved, and that the values are right."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm as jg
from jaxgemm.transform.accelerate import estimate
from jaxgemm.transform.accelerate.algebra import cotangents, saved
from tests import gpu_compiler
from tests.emu import lowering as emulator
from tests.emu.driver import Schedule, Timing
from tests.support import spec

pytestmark = pytest.mark.usefixtures("for_h100", "on_cpu", "quick_compiles")

F32, BF16, TOP = jnp.float32, jnp.bfloat16, 2
LARGE = {"tokens": 65536, "width": 2048, "hidden": 768, "experts": 128}
SMALL = {"tokens": 72, "width": 80, "hidden": 64, "experts": 4}


@pytest.fixture
def at_any_size():
    """Makes each rewrite pay, so that small arrays can check its values."""
    with (
        mock.patch.object(cotangents, "_FEWEST_BYTES", 0),
        mock.patch.object(saved, "_FEWEST_BYTES", 0),
        mock.patch.object(estimate, "gain_by_reducing", return_value=1),
    ):
        yield


def added(x, rows, order):
    return jnp.zeros(x.shape, rows.dtype).at[order // TOP].add(rows).astype(x.dtype)


def unsorted(rows, order):
    return rows[jnp.argsort(order)].reshape(-1, TOP, rows.shape[1])


@jax.custom_vjp
def permuted(rows, order):
    """MaxText's way to keep a scatter out of the gradient."""
    return rows[order]


permuted.defvjp(
    lambda rows, order: (rows[order], order), lambda order, x: (x[jnp.argsort(order)], None)
)


def by_a_custom_rule(x, a, down, s, order):
    rows = permuted(down(a), jnp.argsort(order)).reshape(len(x), TOP, -1)
    return jnp.einsum("tkd,tk->td", wide(rows), wide(s)).astype(x.dtype)


def by_row(shares, order):
    return shares.ravel()[order, None]


def wide(x):
    return x.astype(jnp.promote_types(x.dtype, F32))


def kept(order):
    return (order % 5 > 0)[:, None]


# Each takes the tokens, the activations, the last product, the shares and the order.
WEIGHINGS = {
    "rows": lambda x, a, down, s, order: added(x, down(a) * by_row(s, order), order),
    "float32": lambda x, a, down, s, order: added(x, wide(down(a)) * by_row(s, order), order),
    "wide product": lambda x, a, down, s, order: added(
        x, down(a, preferred_element_type=wide(a).dtype).astype(a.dtype) * by_row(s, order), order
    ),
    "twice": lambda x, a, down, s, order: added(x, by_row(s, order) * down(a) * 2.5, order),
    "masked": lambda x, a, down, s, order: added(
        x, jnp.where(kept(order), down(a), 0) * by_row(s, order), order
    ),
    "masked last": lambda x, a, down, s, order: added(
        x, jnp.where(~kept(order), 0, down(a) * by_row(s, order)), order
    ),
    "unsorted": lambda x, a, down, s, order: (unsorted(down(a), order) * s[..., None]).sum(1),
    "einsum": lambda x, a, down, s, order: jnp.einsum("tkd,tk->td", unsorted(down(a), order), s),
    "custom rule": by_a_custom_rule,
    "hidden": lambda x, a, down, s, order: added(x, down(a * by_row(s, order)), order),
}


def layer(weighing, weights, x, shares, chosen, sizes):
    order, (*first, last) = jnp.argsort(chosen.ravel()), weights
    rows = x[order // TOP]
    products = [lax.ragged_dot(rows, w, sizes) for w in first]
    gate, up = products if len(first) == 2 else jnp.split(products[0], 2, -1)
    down = partial(lax.ragged_dot, rhs=last, group_sizes=sizes)
    return WEIGHINGS[weighing](x, jax.nn.silu(gate) * up, down, shares, order)


def scanned(fn):
    def model(weights, x, *routing):
        stacks = jax.tree.map(lambda x: jnp.stack([x, x]), (weights, routing))
        return lax.scan(lambda x, own: (fn(own[0], x, *own[1]), None), x, stacks)[0]

    return model


def with_gradients(fn):
    def step(weights, x, shares, chosen, sizes, cotangent):
        out, pull = jax.vjp(lambda *moving: fn(*moving, chosen, sizes), weights, x, shares)
        return out, pull(cotangent)

    return step


# Each takes `accelerate`, or the identity, and a layer.
PLACES = {
    "around": lambda by, fn: by(with_gradients(fn)),
    "inside": lambda by, fn: with_gradients(by(fn)),
    "inside, jitted": lambda by, fn: with_gradients(by(jax.jit(fn))),
    "checkpoint": lambda by, fn: by(with_gradients(jax.checkpoint(fn))),
    "scan": lambda by, fn: by(with_gradients(scanned(fn))),
    "in a scan": lambda by, fn: with_gradients(scanned(by(fn))),
}


def types(tokens, width, hidden, experts, is_split=True, dtype=BF16):
    first = [(width, 2 * hidden)] if is_split else [(width, hidden)] * 2
    weights = [spec(experts, *x, dtype=dtype) for x in [*first, (hidden, width)]]
    x, shares = spec(tokens, width, dtype=dtype), spec(tokens, TOP, dtype=dtype)
    return weights, x, shares, spec(tokens, TOP, dtype="int32"), spec(experts, dtype="int32"), x


def arguments(sizes=(50, 0, 3, 91), **how):
    rng = np.random.default_rng(0)
    weights, x, shares, chosen, _, _ = types(**SMALL | how)

    def normal(like, deviation=1.0):
        return np.asarray(rng.normal(0, deviation, like.shape), like.dtype)

    weights = [normal(w, w.shape[1] ** -0.5) for w in weights]
    shares = np.asarray(rng.uniform(size=shares.shape), shares.dtype)
    chosen = rng.integers(len(sizes), size=chosen.shape, dtype=np.int32)
    return [weights, normal(x), shares, chosen, np.int32(sizes), normal(x)]


def steps(weighing="rows", place="around"):
    """Returns the accelerated step and the plain one."""
    return [PLACES[place](by, partial(layer, weighing)) for by in (jg.accelerate, lambda fn: fn)]


def assert_as_exact(results, plain, args):
    with jax.enable_x64():
        doubles = jax.tree.map(lambda x: x if x.dtype == np.int32 else np.float64(x), args)
        exact = jax.tree.leaves(jax.device_get(jax.jit(plain)(*doubles)))

    def errors(found):
        pairs = zip(jax.tree.leaves(found), exact, strict=True)
        return np.array([np.linalg.norm(np.float64(x) - y) for x, y in pairs])

    strict = jax.jit(plain, compiler_options={"xla_allow_excess_precision": False})(*args)
    # Equally many roundings give errors that differ by chance.
    assert np.all(errors(results) <= 1.1 * errors(strict)), errors(results) / errors(strict)


def derivative_kernel(report):
    (found,) = (x for x in report if "sub" in (x.rewritten or ""))
    return found


def written(record):
    return re.findall(r"\w+\[[\d, ]*\]", record.signature.split("->")[1])


def is_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("weighing", "place"),
    [
        ("rows", "around"),
        is_slow("rows", "inside"),
        *(is_slow(x, "around") for x in [*WEIGHINGS][1:]),
        *(is_slow(x, "inside") for x in [*WEIGHINGS][1:] if x != "custom rule"),
        *(is_slow(x, y) for x in ("einsum", "hidden", "masked") for y in [*PLACES][2:]),
    ],
)
def test_the_derivative_and_the_shares_run_in_one_epilogue(weighing, place):
    report = jg.explain(steps(weighing, place)[0], *types(**LARGE))
    assert len(report) == 6 + (place == "checkpoint") and all(x.kernel for x in report), report
    assert report[0].rewritten.startswith("two products"), report
    # The kernel also writes the weighted activations, unless the gate's kernel has done that.
    has_it_already = place == "checkpoint" or (weighing, place) == ("hidden", "around")
    *stored, sums = written(derivative_kernel(report))
    assert stored == ["bfloat16[131072, 768]"] * (2 if has_it_already else 3), report
    assert sums.endswith("[131072]"), report


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize(
    ("weighing", "place"),
    [
        *((x, "around") for x in WEIGHINGS),
        *(("masked", x) for x in [*PLACES][1:]),
        ("einsum", "scan"),
    ],
)
def test_gradients_are_as_exact_as_the_steps_one_by_one(weighing, place):
    (ours, plain), args = steps(weighing, place), arguments((150, 0, 3, 487), tokens=320)
    assert_as_exact(jax.jit(ours)(*args), plain, args)


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("is_split", [True, False])
def test_the_kernels_on_empty_experts_one_busy_expert_and_dropped_rows(is_split):
    ours, plain = steps()
    assert "reduce_sum" in derivative_kernel(jg.explain(ours, *arguments())).rewritten
    for sizes in (50, 0, 3, 91), (0, 0, 144, 0), (7, 70, 0, 20):
        args = arguments(sizes, is_split=is_split)
        results = emulator.run(ours, *args, schedules=[Schedule(Timing.EARLY, 0)])
        assert_as_exact(results, plain, args)


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_size")
def test_float32_has_the_same_gradients():
    (ours, plain), args = steps("twice"), arguments(dtype=F32)
    assert "reduce_sum" in derivative_kernel(jg.explain(ours, *args)).rewritten
    for x, y in zip(*(jax.tree.leaves(jax.jit(f)(*args)) for f in (ours, plain)), strict=True):
        assert np.linalg.norm(x - y) < 1e-5 * np.linalg.norm(y)


@pytest.mark.slow
@pytest.mark.parametrize("weighing", ["rows", "masked", "masked last"])
def test_nan_in_the_share_of_a_dropped_row_reaches_no_other_gradient(weighing):
    (ours, _), args = steps(weighing), arguments((7, 70, 0, 20))
    order = np.argsort(args[3].ravel(), kind="stable")
    _, clean = jax.jit(ours)(*args)
    dropped = (np.arange(len(order)) >= 97) | ((order % 5 == 0) & (weighing == "masked"))
    args[2].ravel()[order[dropped]] = np.nan
    _, gradients = jax.jit(ours)(*args)
    jax.tree.map(np.testing.assert_array_equal, gradients, clean)
    assert not np.any(np.float32(gradients[2]).ravel()[order[dropped]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [LARGE | {"dtype": jnp.float16}, LARGE | {"width": 256}],
    ids=["float16", "wide experts"],
)
def test_the_shares_stay_on_the_cotangent(how):
    report = jg.explain(steps()[0], *types(**how))
    assert "reduce_sum" not in derivative_kernel(report).rewritten and len(report) == 6


@pytest.mark.slow
def test_a_split_weight_that_is_cast_first_still_runs_as_the_gated_kernel():
    def casting(weights, *others):
        return layer("rows", [w.astype(BF16) for w in weights], *others)

    weights, *others = types(**LARGE)
    weights = [spec(*w.shape, dtype=F32) for w in weights]
    report = jg.explain(jg.accelerate(with_gradients(casting)), weights, *others)
    assert report[0].rewritten.startswith("two products") and len(report) == 6, report
    assert "reduce_sum" in derivative_kernel(report).rewritten


@pytest.mark.slow
def test_a_backward_call_repeats_no_product_that_it_would_need():
    def biased(x, a, down, s, order):
        return added(x, (down(a) + x[0]) * by_row(s, order), order)

    with mock.patch.dict(WEIGHINGS, biased=biased):
        for place in ("inside", "scan"):
            assert len(jg.explain(steps("biased", place)[0], *types(**LARGE))) == 6


@pytest.mark.slow
def test_no_product_is_repeated_where_lowering_leaves_the_shares_alone():
    args = types(**LARGE)
    with jg.options(batch_invariant=True):
        assert len(jg.explain(steps(place="inside")[0], *args)) == 6
    devices = jax.devices("cpu")[:2]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=devices)):
        assert str(jax.make_jaxpr(steps(place="inside")[0])(*args)).count("= ragged_dot") == 6


@pytest.mark.slow
@pytest.mark.parametrize("how", ["vmap", "eager", "export"])
def test_a_backward_call_under_other_transformations(how):
    (ours, plain), args = steps("masked", "inside"), arguments()
    given = jax.tree.map(jnp.asarray, args)
    if how == "vmap":  # JAX batches a ragged dot only if all its operands have the axis.
        ours, given = jax.jit(jax.vmap(ours)), jax.tree.map(lambda x: x[None], given)
    if how == "export":
        ours = jax.export.export(jax.jit(ours))(*args).call
    results = jax.tree.map(jnp.squeeze, ours(*given))
    assert_as_exact(results, plain, args)


@pytest.mark.slow
def test_a_second_derivative_keeps_a_custom_rule():
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvp(lambda xs, dots: (rounded(*xs), dots[0]))

    def through(x, a, down, s, order):
        return WEIGHINGS["rows"](x, rounded(4 * a), down, s, order)

    def second(step):
        def size(x):
            return jnp.square(step(weights, x, *others)[1][1]).sum()

        return jax.jit(jax.grad(size))(x)

    weights, x, *others = arguments(dtype=F32)
    with mock.patch.dict(WEIGHINGS, through=through):
        ours, plain = map(second, steps("through", "inside"))
    assert np.linalg.norm(ours - plain) < 1e-4 * np.linalg.norm(plain)


@pytest.mark.slow
@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("place", ["around", "inside"])
def test_each_device_of_a_shard_map_has_the_same_epilogue(place):
    devices = jax.devices("cpu")[:2]
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=devices)
    specs = jax.P(), *[jax.P("x")] * 5
    out_specs = jax.P("x"), specs[:3]
    sharded = partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=out_specs)
    ours, plain = steps("float32", place)
    weights, *others = arguments()
    args = [weights, *(np.concatenate([x, x[::-1]]) for x in others)]
    assert "reduce_sum" in derivative_kernel(jg.explain(sharded(ours), *args)).rewritten
    assert_as_exact(jax.jit(sharded(ours))(*args), sharded(plain), args)


def arrays_of_rows():
    """Counts XLA's passes over the activations, and the arrays that the optimized program saves."""

    def optimized(place, **how):
        with jg.options(target="h100"):
            return gpu_compiler.optimized(steps(place=place)[0], *types(**LARGE, **how))

    texts = optimized("inside"), optimized("scan"), optimized("around", is_split=False)
    passes = [re.findall(r"\[131072,(?:768|1536)\]\S* (?:fusion|copy)\(.*kLoop", x) for x in texts]
    stacks = {*re.findall(r"bf16\[2,131072,(\d\d+)\]", texts[1])}
    updates = re.findall(r"= \(bf16\[131072,2048\].*output_to_operand_aliasing", texts[2])
    return [*map(len, passes)], [*stacks], len(updates)


@gpu_compiler.needs_plugin
@pytest.mark.slow
def test_xla_makes_no_pass_over_the_activations_and_saves_only_those():
    assert gpu_compiler.in_own_process(arrays_of_rows) == [[0, 0, 0], ["768"], 1]
