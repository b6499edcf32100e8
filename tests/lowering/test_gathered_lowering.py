"""What becomes of a ragged product whose rows are gathered: who gathers, and with what result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export, lax
from jax.sharding import AxisType, NamedSharding

import jaxgemm as jg
from jaxgemm.kernels.simt import SimtConfig
from jaxgemm.runtime.launch import TARGET
from jaxgemm.transform.explain import lower_dry
from tests.gpu_compiler import in_own_process, needs_plugin
from tests.lowering.overwrites import Program
from tests.ops.test_ragged import by_slices
from tests.sharding.test_sharding import make_mesh
from tests.support import assert_identical, integers, lower_for_cuda, spec

X, W = spec(512, 256), spec(8, 256, 384)
ARGS = X, W, spec(8, dtype=np.int32), spec(2048, dtype=np.int32)


def product(x, w, sizes, indices, **keywords):
    return jg.ragged_dot(x[indices], w, sizes, **keywords)


def with_gradients(fn):
    return jax.value_and_grad(lambda *args: fn(*args).astype(np.float32).sum(), (0, 1))


def gathering(fn, *args):
    """How many factors each of the function's kernels gathers."""
    return [sum(map(bool, x.decision.problem.gathers)) for x in lower_dry(fn, args, {})]


@pytest.mark.usefixtures("on_cpu", "for_h100", "fake_compiler")
class TestDecisions:
    def test_the_product_and_the_gradient_of_the_weights_gather(self):
        assert gathering(with_gradients(product), *ARGS) == [1, 1, 0]
        (record,) = jg.explain(product, *ARGS)
        assert "gathers  left, as the kernel loads" in str(record) and not record.prepared

    def test_a_barrier_leaves_the_gather_to_xla(self):
        def apart(x, w, sizes, indices):
            return jg.ragged_dot(lax.optimization_barrier(x[indices]), w, sizes)

        assert gathering(apart, *ARGS) == [0]

    def test_explain_says_why_xla_gathers(self):
        (record,) = jg.explain(product, spec(512, 250), spec(8, 250, 384), *ARGS[2:])
        assert record.prepared.startswith("gathers the left operand, because rows are gathered")

    def test_a_config_that_cannot_gather_still_runs(self):
        args = spec(*X.shape, dtype=np.float32), spec(*W.shape, dtype=np.float32), *ARGS[2:]
        with jg.options(family="simt"):
            (record,) = jg.explain(product, *args)
        assert isinstance(record.config, SimtConfig)
        (record,) = jg.explain(lambda *xs: product(*xs, config=record.config), *args)
        assert "its config cannot gather" in record.prepared

    def test_a_larger_source_is_not_computed_for_a_few_rows(self):
        few = spec(2**16, 256), *ARGS[1:]
        assert gathering(product, *few) == [1]
        assert gathering(lambda x, *others: product(jnp.sin(x), *others), *few) == [0]

    def test_each_shard_of_a_shard_map_gathers(self):
        mesh = make_mesh(AxisType.Auto)
        step = jax.shard_map(
            lambda *args: with_gradients(product)(*args)[1],
            mesh=mesh,
            in_specs=P("x"),
            out_specs=P("x"),
        )
        assert gathering(step, *ARGS) == [1, 0]

    @pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
    def test_xla_gathers_for_a_product_on_several_devices(self, kind):
        everywhere = NamedSharding(mesh := make_mesh(kind), P())
        args = [spec(*x.shape, dtype=x.dtype, sharding=everywhere) for x in ARGS]
        wanted = everywhere if kind == AxisType.Explicit else None
        with jax.set_mesh(mesh):
            (record,) = jg.explain(lambda *xs: product(*xs, out_sharding=wanted), *args)
        assert record.kernel and "other devices" in record.prepared

    @pytest.mark.slow
    @pytest.mark.parametrize(("platforms", "rows"), [(["cuda"], 512), (["cpu", "cuda"], 2048)])
    def test_an_export_for_cuda_alone_gathers(self, platforms, rows):
        allowed = [export.DisabledSafetyCheck.custom_call(TARGET)]
        exporter = export.export(jax.jit(product), platforms=platforms, disabled_checks=allowed)
        program = export.deserialize(exporter(*ARGS).serialize())
        text = lower_for_cuda(program.call, *ARGS).as_text()
        (call,) = (x for x in text.splitlines() if f"@{TARGET}" in x)
        assert f": (tensor<{rows}x256xbf16>" in call

    def test_a_source_of_symbolic_length_is_left_to_xla(self):
        x = spec(*export.symbolic_shape("tokens"), 256)
        allowed = [export.DisabledSafetyCheck.custom_call(TARGET)]
        exporter = export.export(jax.jit(product), platforms=["cuda"], disabled_checks=allowed)
        assert ": (tensor<2048x256xbf16>" in exporter(x, *ARGS[1:]).mlir_module()


SIZES = np.int32([30, 0, 41, 20])
INDICES = np.random.default_rng(0).integers(-50, 50, 100).astype(np.int32)
SCALE = np.float32(2.0 ** np.arange(4)).reshape(4, 1, 1)


def _gradient(dot, x, w):
    _, pull_back = jax.vjp(lambda w: dot(x[INDICES], w), w)
    return pull_back(jnp.take(x, INDICES[::-1], axis=0, fill_value=1))[0]


SPELLINGS = {
    "take": lambda dot, x, w: dot(jnp.take(x, INDICES, axis=0), w),
    "repeat": lambda dot, x, w: dot(jnp.repeat(x, 2, axis=0)[INDICES], w),
    "cast": lambda dot, x, w: dot(x.astype(np.float32)[INDICES].astype(x.dtype), w),
    "slice": lambda dot, x, w: dot(x.ravel()[4:-60].reshape(-1, 64)[INDICES], w),
    "both factors": _gradient,
    "vmap over sources": lambda dot, x, w: jax.vmap(lambda x: dot(x[INDICES], w))(
        x.reshape(2, -1, 64)
    ),
    "vmap over indices": lambda dot, x, w: jax.vmap(lambda i: dot(x[i], w), 1)(
        np.stack([INDICES, INDICES // 3], 1)
    ),
    "scaled weights": lambda dot, x, w: dot(
        x[INDICES], jg.Quantized(w.astype(np.int8), jnp.asarray(SCALE))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_kernel_gathers_the_rows_that_jax_would(backend, name):
    def ours(x, w):
        return SPELLINGS[name](lambda x, w: jg.ragged_dot(x, w, SIZES), x, w)

    def plain(x, w):
        w = w.values * w.scale if isinstance(w, jg.Quantized) else w
        return by_slices(x.astype(np.float32), w.astype(np.float32), SIZES).astype(x.dtype)

    args = integers((40, 64), jnp.bfloat16), integers((4, 64, 64), jnp.bfloat16, seed=1)
    with backend.options(None):
        assert gathering(ours, *args) == [2 if name == "both factors" else 1]
        result = backend.run(ours, *args)
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.jit(lambda *args: SPELLINGS[name](plain, *args))(*args)
    np.testing.assert_array_equal(np.float32(result), np.float32(wanted))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_batch_invariant_bits_do_not_depend_on_who_gathers(backend, dtype):
    def both(x, w):
        rows = x[INDICES], lax.optimization_barrier(x[INDICES])
        return [jg.ragged_dot(y, w, SIZES) for y in rows]

    random = np.random.default_rng(0)
    args = (random.normal(size=shape).astype(dtype) for shape in ((40, 128), (4, 128, 64)))
    with backend.options(None), jg.options(batch_invariant=True):
        assert_identical(*backend.run(both, *args))


def _update(x, w, sizes, indices):
    return x + lax.ragged_dot(x[indices], w, sizes)


def _update_from_a_part(x, w, sizes, indices):
    return x + lax.ragged_dot(x[:1024][indices], w, sizes)


def _unseen(x, *others):
    def update(x, same, w, sizes, indices):
        return x + lax.ragged_dot(same[indices], w, sizes)

    return jax.jit(jg.accelerate(update))(x, x, *others)


def _in_a_loop(x, *others):
    return lax.fori_loop(0, 3, lambda _, x: _update(x, *others), x)


def _in_a_stack(x, w, sizes, indices):
    def step(i, stack):
        return stack.at[i].set(lax.ragged_dot(stack[i][indices], w, sizes))

    return lax.fori_loop(0, 2, step, jnp.stack([x, -x]))


def overwritten():
    args = spec(2048, 256), spec(8, 256, 256), *ARGS[2:]
    updates = map(jg.accelerate, (_update, _update_from_a_part, _in_a_loop, _in_a_stack))
    with jg.options(target="h100"):
        programs = [Program(x, *args, donate=0) for x in (*updates, _unseen)]
    return [(len(x.calls[0].operands), x.overwritten()) for x in programs]


@pytest.mark.slow
@needs_plugin
def test_no_result_lies_in_the_source_of_a_gather():
    # The source, the weights, the indices, the sizes and any residual are the operands.
    assert in_own_process(overwritten) == [[5, []], [5, []], [5, []], [4, []], [5, []]]
