"""Under `accelerate`, rows that only ragged products read are neither stored nor saved."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

import jaxgemm as jg
from jaxgemm.runtime.launch import TARGET
from jaxgemm.transform.accelerate.algebra import saved
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.program import Program
from tests import gathered
from tests.gathered import EXPERTS, LAYERS, MODELS, ORDERS, SHARDED, TOP
from tests.gpu_compiler import in_own_process, needs_plugin, optimized
from tests.support import lower_for_cuda, spec
from tests.transform import test_accelerate_experts as experts

pytestmark = pytest.mark.usefixtures("for_h100", "on_cpu")

TOKENS, WIDTH, HIDDEN = 1024, 512, 384
TYPES = gathered.types(TOKENS, WIDTH, HIDDEN)
QUICK = ("jitted layer", "grad inside"), ("scan", "grad outside")
# JAX 0.10 tells no call within another that it is differentiated in reverse.
NESTED = ("scan", "scan, take", "scan, checkpoint of the product", *[*SHARDED][:2])
SEES_INTO_BODIES = jax.__version_info__ >= (0, 11)


def model(name):
    return MODELS.get(name) or SHARDED[name]()


def is_covered(name, order):
    return SEES_INTO_BODIES or order == "grad inside" or name not in NESTED


def cases(quick=()):
    every = ((x, y) for x in MODELS | SHARDED for y in ORDERS if is_covered(x, y))
    return [pytest.param(*x, marks=() if x in quick else pytest.mark.slow) for x in every]


@pytest.mark.usefixtures("fake_compiler")
@pytest.mark.parametrize(("name", "order"), cases(QUICK))
def test_no_kernel_reads_a_copy_of_the_rows(name, order):
    text = lower_for_cuda(ORDERS[order](model(name)), *TYPES).as_text()
    operands = re.findall(rf"custom_call @{TARGET}.* : \((.*)\) ->", text)
    rows = TOKENS * TOP // (2 if name in SHARDED else 1)
    assert sum(f"<{rows}xi32>" in x for x in operands) >= 2
    assert not [x for x in operands if f"<{rows}x{WIDTH}x" in x]


def copies():
    """The gathers of the rows that XLA would run, and any stacks of them."""

    def count(step):
        text, rows = optimized(step, *TYPES), TOKENS * TOP
        gathers = re.findall(rf"\[{rows},(?:1,)?{WIDTH}\]\S* gather\(", text)
        return [len(gathers), f"[{LAYERS},{rows},{WIDTH}]" in text]

    names = "take", "jitted layer", "checkpoint", "checkpoint of the product", "scan"
    with jg.options(target="h100"):
        found = {
            f"{x}, {y}": count(ORDERS[y](MODELS[x]))
            for x in names
            for y in ORDERS
            if is_covered(x, y)
        }
        with jg.options(batch_invariant=True):  # The loop then stays as JAX wrote it.
            return found, count(ORDERS["grad inside"](MODELS["scan"]))


@pytest.mark.slow
@needs_plugin
def test_xla_neither_gathers_the_rows_nor_stacks_them():
    found, (gathers, has_a_stack) = in_own_process(copies)
    assert gathers and has_a_stack
    assert found == {name: [0, False] for name in found}


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(("name", "order"), cases())
def test_the_gradients_are_those_of_jax(name, order):
    random = np.random.default_rng(0)
    x, weights, indices, _ = gathered.types(8, 16, 8, np.float32)
    floats = jax.tree.map(lambda y: np.float32(random.normal(0, 0.3, y.shape)), (x, weights))
    sizes = np.int32([[8, 8, 8, 8], [0, 32, 0, 0], [6, 0, 10, 4]])
    assert sizes.shape == (LAYERS, EXPERTS)
    args = *floats, random.integers(-10, 10, indices.shape, np.int32), sizes
    with mock.patch.object(saved, "_FEWEST_BYTES", 0):
        ours = jax.jit(ORDERS[order](model(name)))(*args)
    theirs = jax.jit(gathered.gradient(model(name)))(*args)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5), ours, theirs)


def test_the_planner_knows_that_the_source_is_stored_and_the_rows_are_not():
    def product(x, w, sizes, indices):
        return lax.ragged_dot(jnp.take(jnp.sin(x), indices, axis=0), w, sizes)

    types = spec(64, 32), spec(4, 32, 16), spec(4, dtype=np.int32), spec(128, dtype=np.int32)
    graph = Graph(jax.make_jaxpr(product)(*types), False, ())
    (source,), (rows,) = (x.outputs for x in graph.steps if x.name in ("sin", "gather"))
    program = Program(graph)
    assert program.is_in_memory(source) and not program.is_in_memory(rows)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_backward_shard_map_needs_no_result_of_the_experts(kind):
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])
    specs = jax.P(), *[jax.P("x")] * 5
    layer = partial(experts.layer, "float32")
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=specs[:5], out_specs=jax.P("x"))
    plain = experts.with_gradients(mapped)
    weights, *others = experts.arguments()
    args = weights, *(np.concatenate([x, x[::-1]]) for x in others)
    args = [jax.device_put(x, NamedSharding(mesh, y)) for x, y in zip(args, specs, strict=True)]
    with jax.set_mesh(mesh):
        report = jg.explain(jg.accelerate(plain), *args)
        ours, theirs = (jax.jit(x)(*args) for x in (jg.accelerate(plain), plain))
    assert len(report) == 6 and sum("gathers" in (x.rewritten or "") for x in report) == 4
    for x, y in zip(*(map(np.float32, jax.tree.leaves(z)) for z in (ours, theirs)), strict=True):
        assert np.linalg.norm(x - y) < 0.01 * np.linalg.norm(y)
