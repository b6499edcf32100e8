"""`jax.export`, and the format in which exported programs store their launches."""

import dataclasses
import hashlib
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, export
from jax.sharding import AxisType, NamedSharding

import jaxgemm as jg
from jaxgemm.runtime import cache
from jaxgemm.runtime.launch import TARGET, Integer, Pointer, TensorMap, describe
from tests import stored_program, tiny_kernel
from tests.support import assert_identical, integers, lower_for_cuda, run_python, spec

pytestmark = pytest.mark.usefixtures("on_cpu", "fake_compiler")

ALLOWED = [export.DisabledSafetyCheck.custom_call(TARGET)]
A, B = integers((6, 8), jnp.bfloat16), integers((16, 8), jnp.bfloat16)
PRODUCT = A.astype(np.float32) @ B.astype(np.float32).T


def exported(platforms, *args, **options):
    fn = jax.jit(lambda a, b: jg.matmul(a, b.T))
    with jg.options(target="h100", **options):
        return export.export(fn, platforms=platforms, disabled_checks=ALLOWED)(*args)


@pytest.mark.slow
def test_one_export_serves_cpu_and_cuda_in_another_process():
    script = f"""
        from jaxgemm.runtime import cache
        from {__name__} import A, B, exported
        cache.cubin = lambda source, arch: b"cubin"
        print(exported(("cpu", "cuda"), A, B, fallback="error").serialize(vjp_order=1).hex())
    """
    program = export.deserialize(bytearray.fromhex(run_python(script, JAX_PLATFORMS="cpu")))
    np.testing.assert_array_equal(program.call(A, B).astype(np.float32), PRODUCT)

    on_cuda = lower_for_cuda(program.call, A, B).as_text()
    assert re.search(
        rf"@{TARGET}.*operand_layouts = \[dense<\[1, 0\]>[^,]*, dense<\[0, 1\]>", on_cuda
    )
    assert program.vjp().mlir_module().count(f"custom_call @{TARGET}") == 2


def every_operation(a, b, sizes):
    weights = jg.quantize(b.T, jnp.int8, block=(None, 1))
    return [
        jg.matmul(a, b.T, epilogue=lambda acc: (jax.nn.relu(acc), acc > 0)),
        jg.matmul(a, weights),
        jg.gemm(a, b, a[:, :1], alpha=2, transpose_b=True),
        jg.gated_matmul(a, b, -b, activation=jax.nn.relu, transpose_b=True),
        jg.dot_general(a, b, (((1,), (1,)), ((), ()))),
        jg.einsum("mk,nk->nm", a, b),
        jg.ragged_dot(a, b.reshape(2, 8, 8), sizes),
    ]


def test_every_operation_makes_the_round_trip():
    args = A, B, np.int32([2, 4])
    with jg.options(target="h100", fallback="error"):
        exporter = export.export(
            jax.jit(every_operation), platforms=("cpu", "cuda"), disabled_checks=ALLOWED
        )
        program = export.deserialize(exporter(*args).serialize())
    assert program.mlir_module().count(f"custom_call @{TARGET}") == 7
    assert_identical(*(jax.jit(fn)(*args) for fn in (program.call, every_operation)))


def lowered_text():
    """With a stand-in for each cubin that depends on all that the real one does."""
    stand_in = mock.patch.object(cache, "cubin", lambda source, arch: (arch + source).encode())
    with stand_in, jg.options(target="h100", fallback="error"):
        text = lower_for_cuda(every_operation, A, B, np.int32([2, 4])).as_text()
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.slow
def test_a_new_process_lowers_the_same_program():
    """JAX's persistent cache is keyed by it. test_gpu_runtime.py has the hit itself."""
    script = f"from {__name__} import lowered_text; print(lowered_text())"
    assert run_python(script, JAX_PLATFORMS="cpu", PYTHONHASHSEED=1) == lowered_text()


def spread_over(kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))
    return [jax.device_put(x, NamedSharding(mesh, P(axis))) for x, axis in ((A, "x"), (B, "y"))]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_partitioned_program_is_exported_with_xlas_dot(kind):
    """It then needs no `disabled_checks`."""
    args = spread_over(kind)
    with jg.options(target="h100"):
        exporter = export.export(jax.jit(lambda a, b: jg.matmul(a, b.T)), platforms=("cpu", "cuda"))
        program = export.deserialize(exporter(*args).serialize())
    with jax.set_mesh(args[0].sharding.mesh):
        np.testing.assert_array_equal(np.float32(program.call(*args)), PRODUCT)


def test_only_explicit_axes_can_export_their_kernels():
    args = spread_over(AxisType.Explicit)
    program = exported(("cpu", "cuda"), *args, fallback="error")
    program = export.deserialize(program.serialize())
    assert TARGET in program.mlir_module()
    with jax.set_mesh(args[0].sharding.mesh):
        np.testing.assert_array_equal(np.float32(program.call(*args)), PRODUCT)
    with pytest.raises(NotImplementedError, match="automatic axes"):
        exported(["cuda"], *spread_over(AxisType.Auto), fallback="error")


@pytest.mark.parametrize("name", stored_program.PROGRAMS)
def test_a_stored_program_loads(name):
    program, args, expected = stored_program.load(name)
    assert_identical(program.call(*args), expected)
    on_cuda = lower_for_cuda(program.call, *args).as_text()
    assert on_cuda.count(f"custom_call @{TARGET}") == len(expected)
    words = {word for entry in re.findall(r'entry = "(\w+)"', on_cuda) for word in entry.split("_")}
    assert words.issuperset(stored_program.PROGRAMS[name].kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("name", stored_program.PROGRAMS)
def test_a_stored_program_runs_its_kernels(name):
    gpu = jax.devices()[0]
    if gpu.compute_capability != "9.0":
        pytest.skip("its kernels are for Hopper")
    program, args, expected = stored_program.load(name)
    assert_identical(program.call(*jax.device_put(args, gpu)), expected)


def test_symbolic_shapes_go_to_xla():
    rows, depth = export.symbolic_shape("rows, depth")
    args = spec(rows, depth), spec(16, depth)
    np.testing.assert_array_equal(exported(["cpu"], *args).call(A, B).astype(np.float32), PRODUCT)
    assert "dot_general" in exported(["cuda"], *args).mlir_module()
    with pytest.raises(NotImplementedError, match="symbolic"):
        exported(["cuda"], *args, fallback="error")


def test_symbolic_batch_axes_broadcast():
    (batch,) = export.symbolic_shape("batch")
    out = jax.eval_shape(jg.matmul, spec(batch, 1, 3, 4), spec(1, batch, 4, 5))
    assert out.shape == (batch, batch, 3, 5)


def test_the_v1_format_is_frozen():
    """Programs that were exported with this description must run for ever. Do not edit it."""
    first = dataclasses.replace(
        tiny_kernel.accumulate(0, 2, 1, clear=(1, 2)),
        arguments={
            "count": Integer(-7),
            "pair": [Pointer(2, "int*"), TensorMap(0, 2, (100, 50), (208,), (64, 8))],
            "narrow": {"map": TensorMap(1, 4, (9,), (), (8,))},
            "bytes": TensorMap(2, 1, (99,), (), (64,)),
        },
        blocks=6,
        cluster=2,
        shared_bytes=1024,
    )
    fn = tiny_kernel.as_function(first, tiny_kernel.accumulate(2, 1, 3))
    text = lower_for_cuda(fn, tiny_kernel.SPEC).as_text()
    text = re.sub(r"dense<\[([^]]*)\]> : tensor<\d+xi64>", r"array<i64: \1>", text)  # Equivalent.

    assert "custom_call @jaxgemm_launch_v1(" in text
    assert "-> (tensor<64xi32>, tensor<256xui8>)" in text
    assert re.search(r"launches = (\{.*?\}\})", text)[1] == (
        '{"0" = {'
        "arguments = array<i64: 0, -7, 1, 2, 2, 0, 1, 3, 2, 100, 50, 208, 64, 8, "
        "2, 1, 2, 1, 1, 9, 8, 2, 2, 0, 2, 1, 99, 64>, "
        "blocks = 6 : i64, clear = array<i64: 1, 2>, cluster = 2 : i64, "
        r'cubin = "\7FELF\00fake", entry = "accumulate", '
        "shared_bytes = 1024 : i64, threads = 64 : i64}, "
        '"1" = {'
        "arguments = array<i64: 1, 2, 1, 1, 0, 3>, blocks = 1 : i64, cluster = 1 : i64, "
        r'cubin = "\7FELF\00fake", entry = "accumulate", '
        "shared_bytes = 0 : i64, threads = 64 : i64}}"
    )


def test_an_offset_is_a_record_before_its_pointer_or_tensor_map():
    arguments = {
        "pair": [Pointer(0, "int*"), Pointer(1, "int*")],
        "map": TensorMap(1, 4, (9,), (), (8,)),
    }
    launch = dataclasses.replace(tiny_kernel.accumulate(0, 1, 1), arguments=arguments)
    records = describe(launch.shifted({1: 48}), b"")["arguments"]
    assert records.tolist() == [1, 0, 3, 48, 1, 1, 3, 48, 2, 1, 2, 1, 1, 9, 8]
