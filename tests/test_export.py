"""`jax.export`, and the format in which exported programs store their launches."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxgemm as jg
from jaxgemm.runtime.attributes import TARGET
from jaxgemm.runtime.launch import Integer, Pointer, TensorMap
from tests import tiny_kernel
from tests.support import fake_compiler, integers, lower_for_cuda, on_cpu, run_python, spec  # noqa: F401

pytestmark = pytest.mark.usefixtures("fake_compiler")

A, B = integers((6, 8), jnp.bfloat16), integers((16, 8), jnp.bfloat16)
PRODUCT = A.astype(np.float32) @ B.astype(np.float32).T


def exported(platforms, *args, **options):
    fn = jax.jit(lambda a, b: jg.matmul(a, b.T))
    allowed = [export.DisabledSafetyCheck.custom_call(TARGET)]
    with jg.options(target="h100", **options):
        return export.export(fn, platforms=platforms, disabled_checks=allowed)(*args)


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
