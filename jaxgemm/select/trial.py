"""Runs configs against each other on the GPU."""

import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgemm.kernels import plan as plans
from jaxgemm.kernels.config import Config
from jaxgemm.problem import Matrix, Problem
from jaxgemm.runtime import direct, timing
from jaxgemm.target import Target

_FINALISTS = 4
_DECODE_ROWS = 128
_WORTHWHILE = 0.995  # Less than this is noise, and no reason to leave the first config.
_UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0}


def fastest(
    problem: Problem, target: Target, configs: Sequence[Config], report: Callable[[str], None]
) -> tuple[Config, float, float]:
    """The fastest config whose result is right, its microseconds, and those of the first."""
    report(f"compiling {len(configs)} configs")
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda config: _compile(problem, target, config), configs))
    operands = _random_operands(problem)
    operand_sets = [
        operands,
        *([x.copy() for x in operands] for _ in range(_copies(problem, target))),
    ]
    is_right = _checker(problem, *operands)

    report("checking and timing them")
    calls = {}
    for config, program in zip(configs, programs, strict=True):
        if is_right(program(*operands)):
            calls[config] = timing.Call(program, *operand_sets)
        else:
            warnings.warn(f"{config} is wrong for {problem}. Please report this.", stacklevel=1)
    if not calls:
        raise RuntimeError(f"no config gives the right result for {problem}. Please report this.")

    heats = dict(
        zip(calls, timing.compare_us(list(calls.values()), rounds=1, calls=3), strict=True)
    )
    first = next(iter(calls))
    finalists = list(dict.fromkeys([first, *sorted(heats, key=heats.__getitem__)[:_FINALISTS]]))
    times = timing.compare_us([calls[config] for config in finalists], rounds=4, calls=5)
    best = int(np.argmin(times)) if min(times) < _WORTHWHILE * times[0] else 0
    return finalists[best], times[best], times[0]


def _copies(problem: Problem, target: Target) -> int:
    """When decoding, other layers push a layer's weights out of L2. Copies do the same."""
    nbytes = problem.a.nbytes + problem.b.nbytes
    is_decoding = min(problem.m, problem.n) <= _DECODE_ROWS and nbytes > target.l2_bytes // 16
    return 2 * target.l2_bytes // nbytes if is_decoding else 0


def _flat(matrix: Matrix) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((matrix.nbytes // matrix.dtype.itemsize,), matrix.dtype)


def _compile(problem: Problem, target: Target, config: Config) -> Callable[..., jax.Array]:
    plan = plans.build(problem, config, target)
    function = direct.as_function(plan.launches, _flat(problem.out), plan.scratch_bytes)
    return jax.jit(function).lower(_flat(problem.a), _flat(problem.b)).compile()


def _random_operands(problem: Problem) -> list[jax.Array]:
    """Not zeros or small integers: the data decide how much power the tensor cores draw."""
    keys = jax.random.split(jax.random.key(0))
    flats = map(_flat, (problem.a, problem.b))
    return [
        jax.random.normal(key, flat.shape, jnp.float32).astype(flat.dtype)
        for key, flat in zip(keys, flats, strict=True)
    ]


def _checker(problem: Problem, a: jax.Array, b: jax.Array) -> Callable[[jax.Array], bool]:
    """Compares each element with XLA's product, within one rounding and the error of the sums."""
    k = problem.k * problem.layers
    rounding = float(jnp.finfo(problem.out.dtype).eps)
    summation = math.sqrt(k) * (k + 256) * 2.0**-23

    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        operands = _unflatten(a, problem.a), _unflatten(b, problem.b)
        return jnp.einsum(
            "lxymk,lxynk->xymn", *operands, precision="default", preferred_element_type=jnp.float32
        )

    @jax.jit
    def is_close(out: jax.Array, expected: jax.Array) -> jax.Array:
        error = jnp.abs(_unflatten(out, problem.out).astype(jnp.float32) - expected)
        return jnp.all(error <= rounding * jnp.abs(expected) + summation)

    expected = jax.jit(multiply, compiler_options=_UNTUNED)(a, b)
    return lambda out: bool(is_close(out, expected))


def _unflatten(flat: jax.Array, matrix: Matrix) -> jax.Array:
    """A dense buffer as an array of (layer, batch, batch, row, column)."""
    sizes = np.array([*matrix.stack, matrix.rows, matrix.columns])
    slowest_first = np.argsort(matrix.strides)[::-1]
    return flat.reshape(sizes[slowest_first]).transpose(np.argsort(slowest_first))
