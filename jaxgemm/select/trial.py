"""Runs configs against each other on the GPU."""

import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm.dtypes import E8M0, WEIGHTS, bits_of, is_float
from jaxgemm.kernels.config import Config
from jaxgemm.problem import GROUP_BLOCK, Algorithm, Buffer, Matrix, Problem, Ragged, Role
from jaxgemm.runtime import direct, timing
from jaxgemm.select.choose import build
from jaxgemm.target import CACHE_LINE_BYTES, Target

_FINALISTS = 4
_EVENNESS = 4  # Ragged groups then differ from their mean by about half of it.
DECODE_ROWS = 128
_WORTHWHILE = 0.995  # Less than this is noise, and no reason to leave the first config.
_SLACK = 2.0**-16  # This allows for what a compiler does to a functor in only some kernels.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0}

# A program maps a problem's flat operands to its flat results.
Program = Callable[..., list[jax.Array]]


def fastest(
    problem: Problem, target: Target, configs: Sequence[Config], report: Callable[[str], None]
) -> tuple[Config, float, float]:
    """Returns the fastest config whose result is right, its microseconds, and the first's."""
    report(f"compiling {len(configs)} configs")
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda config: _compile(problem, target, config), configs))
    # The operands are not zeros or small integers: data decide the tensor cores' power draw.
    operands = _random(problem, _normal)
    operand_sets = [
        operands,
        *([x.copy() for x in operands] for _ in range(rotated_copies(problem, target))),
    ]
    is_plain = problem.a.bits == problem.b.bits == 16 and problem.algorithm == Algorithm.FASTEST
    if is_plain and not (problem.fusion or problem.groups or problem.symmetric):
        is_right = _checker(problem, *operands)
    else:
        is_right = _agreement_checker(problem, programs[0])

    report("checking and timing them")
    calls = {}
    for config, program in zip(configs, programs, strict=True):
        if is_right(program):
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


def rotated_copies(problem: Problem, target: Target) -> int:
    """Returns how many copies of the operands push each other out of L2, as in decoding."""
    nbytes = problem.factor_bytes
    is_decoding = min(problem.m, problem.n) <= DECODE_ROWS and nbytes > target.l2_bytes // 16
    return 2 * target.l2_bytes // nbytes if is_decoding else 0


def _flat(x: Buffer | Matrix) -> jax.ShapeDtypeStruct:
    """Returns the type of an array's memory. A slice has gaps, and may start past its beginning."""
    last = np.subtract(x.shape, 1) @ x.strides
    start = 8 * _offset_bytes(x) // bits_of(x.dtype)
    return jax.ShapeDtypeStruct((start + int(last) + 1,), x.dtype)


def _offset_bytes(x: Buffer | Matrix) -> int:
    return x.start_alignment % CACHE_LINE_BYTES


def _operands(problem: Problem) -> list[Buffer]:
    return [x for x in problem.buffers if not x.role.is_written]


def _flat_operands(problem: Problem) -> list[jax.ShapeDtypeStruct]:
    return list(map(_flat, _operands(problem)))


def _compile(problem: Problem, target: Target, config: Config) -> Program:
    plan = build(problem, config, target)
    offsets = dict(enumerate(map(_offset_bytes, _operands(problem))))
    launches = [x.shifted(offsets) for x in plan.launches]
    written = [_flat(x) for x in problem.buffers if x.role.is_written]
    function = direct.as_function(launches, written, plan.scratch_bytes)
    with jax.enable_x64(problem.bits == 64):  # This is another thread than the caller's.
        return jax.jit(function).lower(*_flat_operands(problem)).compile()


def _normal(key: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Narrow integers cover their range as quantized values do."""
    normal = jax.random.normal(key, like.shape)
    if like.dtype.name not in WEIGHTS or is_float(like.dtype):
        return normal
    limits = jnp.iinfo(like.dtype)
    middle = (limits.min + limits.max + 1) // 2
    return middle + (limits.max - middle) / 3 * normal


def _random(problem: Problem, draw: Callable[[jax.Array, Any], jax.Array]) -> list[jax.Array]:
    def data(key: jax.Array, x: Buffer) -> jax.Array:
        if x.dtype == E8M0:  # It has only powers of two.
            return (2.0 ** draw(key, _flat(x))).astype(x.dtype)
        if x.role == Role.GROUP_START:
            return jnp.zeros(x.shape, x.dtype)
        if x.role == Role.INDICES and (gather := problem.gathers[x.side or 0]):
            return jax.random.randint(key, x.shape, 0, gather.rows, x.dtype)
        if x.role != Role.GROUP_SIZES:
            return draw(key, _flat(x)).astype(x.dtype)
        extent = problem.k if problem.is_ragged(Ragged.K) else problem.m
        rng = np.random.default_rng(0)
        shares = rng.dirichlet(np.full(x.shape, _EVENNESS))
        step = GROUP_BLOCK if problem.groups and problem.groups.in_blocks else 1
        return jnp.asarray(step * rng.multinomial(extent // step, shares), x.dtype)

    operands = _operands(problem)
    a, b, *others = map(data, jax.random.split(jax.random.key(0), len(operands)), operands)
    if problem.has_symmetric_results:  # Random inputs would give each triangle its own results.
        others = [*map(jnp.ones_like, others)]
    return [a, _as_b(problem, a, b) if problem.symmetric else b, *others]


@partial(jax.jit, static_argnums=0)
def _as_b(problem: Problem, a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns b with a's elements, each in its own place. That makes their product symmetric."""
    places = _unflatten(jnp.arange(b.size), problem.b)
    return b.at[places].set(_unflatten(a, problem.a))


def _agreement_checker(problem: Problem, trusted: Program) -> Callable[[Program], bool]:
    """Compares with the config in use, since JAX cannot compute a functor or every algorithm.

    The products are exact in any order, or a step in the function could tell two orders apart. They
    are also near 1 if the dtype allows, where no activation is flat.
    """
    a, *others = _random(problem, lambda key, like: jax.random.randint(key, like.shape, -2, 3))
    if problem.a.bits >= 16:
        a *= 2.0 ** -round(math.log2(4 * problem.k * problem.slabs) / 2)
    operands = [a, *others]

    @partial(jax.jit, static_argnums=2)
    def is_close(x: jax.Array, y: jax.Array, is_reduced: bool) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.array_equal(x, y)
        rounding = max(float(jnp.finfo(x.dtype).eps), _SLACK)
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
        # Each config adds in its own order, and a sum can cancel.
        scale = jnp.max(abs(y), where=jnp.isfinite(y), initial=1) if is_reduced else 1
        return jnp.allclose(x, y, rtol=rounding, atol=_SLACK * scale, equal_nan=True)

    expected = trusted(*operands)
    are_reduced = [x.role == Role.REDUCED for x in problem.buffers if x.role.is_written]
    return lambda program: all(map(is_close, program(*operands), expected, are_reduced))


def _checker(problem: Problem, a: jax.Array, b: jax.Array) -> Callable[[Program], bool]:
    """Compares each element with XLA's product, within one rounding and the error of the sums."""
    k = problem.k * problem.slabs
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

    expected = jax.jit(multiply, compiler_options=UNTUNED)(a, b)
    return lambda program: bool(is_close(*program(a, b), expected))


def _unflatten(flat: jax.Array, matrix: Matrix) -> jax.Array:
    """Returns a buffer as an array of (slab, batch, batch, row, column)."""
    sizes = matrix.shape
    slowest_first = np.argsort(matrix.strides)[::-1]
    x = flat[_offset_bytes(matrix) // flat.dtype.itemsize :]
    for axis in slowest_first:  # Each cuts the last axis into its steps.
        *done, length = x.shape
        size, step = sizes[axis], matrix.strides[axis] if sizes[axis] > 1 else length
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * len(done) + [(0, size * step - length, 0)])
        x = x.reshape(*done, size, step)
    return x[..., 0].transpose(np.argsort(slowest_first))
