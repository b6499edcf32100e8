"""The description of a test problem: which kernel, which operation, and on what."""

import zlib
from contextlib import nullcontext
from dataclasses import MISSING, dataclass, fields, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgemm
from jaxgemm.kernels.config import Config, TiledConfig
from jaxgemm.kernels.sm90 import Sm90Config
from jaxgemm.transform.explain import lower_dry
from tests.kernels import expected, operands, reference
from tests.kernels.axes import Axes
from tests.kernels.backends import ALIGNED
from tests.kernels.choices import Choice, Unforced
from tests.kernels.epilogues import EPILOGUES, GATE_SCALE, GATES
from tests.kernels.forcing import forced, trying_three_products

LAYOUTS = ("NN", "NT", "TN", "TT")  # Whether a and b are given transposed.
DTYPES = {
    "bf16": jnp.bfloat16,
    "f16": jnp.float16,
    "f32": jnp.float32,
    "f64": jnp.float64,
    "e4m3": jnp.float8_e4m3fn,
    "e5m2": jnp.float8_e5m2,
    "e8m0": jnp.float8_e8m0fnu,
    "f4": jnp.float4_e2m1fn,
    "i4": jnp.int4,
    "u4": jnp.uint4,
    "u8": jnp.uint8,
    "i8": jnp.int8,
    "i32": jnp.int32,
}
FLOAT8 = {"e4m3", "e5m2"}
FOUR_BITS = {"i4", "u4", "f4"}


@dataclass(frozen=True)
class Kernel:
    """What is compiled in. Compiling dominates the suite's time, so cases share these."""

    config: Config | Choice | Unforced
    layout: str = "NN"
    dtype: str = "bf16"  # Of both operands, or of each, as in "bf16*i4".
    out: str = "bf16"
    precision: str | None = None  # "highest", or the name of a preset.
    blocks: tuple = (None, None)  # That share a scale: a's as M x K, and b's as K x N.
    # It may be followed by that of zero points, as in "f16-i8". Only one operand can have those.
    scale_dtype: str = "f32"

    def __str__(self):
        blocks = ["x".join(map(str, x or "0")) for x in self.blocks if any(self.blocks)]
        words = [_name(self.config), self.layout, self.dtype, self.out, self.precision, *blocks]
        words += [self.scale_dtype] if self.scale_dtype not in ("f32", "bf16", "f16") else []
        return "-".join(filter(None, words))

    @property
    def dtypes(self):
        names = self.dtype.split("*")
        return names[0], names[-1]

    @property
    def entry_dtypes(self):
        return [DTYPES[x] for x in self.scale_dtype.split("-")]

    @property
    def is_float8(self):
        """Whether the tensor cores multiply fp8, and not weights that are expanded from it."""
        return {*self.dtypes} <= FLOAT8

    @property
    def transposes(self):
        return tuple(letter == "T" for letter in self.layout)

    @property
    def is_forced(self):
        return not isinstance(self.config, Unforced)

    @property
    def cluster(self):
        return self.config.cluster if isinstance(self.config, Sm90Config) else 1

    @property
    def footprint(self):
        """The rows and columns of the result that one cluster computes at a time."""
        config = self.config
        if not isinstance(config, Sm90Config):
            return config.tile_m, config.tile_n
        sides = config.tile_m * config.cluster_m, config.tile_n * config.cluster_n
        return sides[::-1] if config.transposed else sides

    def but(self, **changes):
        """With these fields of the config changed."""
        return replace(self, config=replace(self.config, **changes))

    def run(self, backend, a, b):
        """Returns the product of two `Operand`s."""
        stored = [x.stored(flag) for x, flag in zip((a, b), self.transposes, strict=True)]
        case = Case(self, a.values.shape[-2], b.values.shape[-1], a.values.shape[-1])
        result = case.run(backend, _buffers(stored), seed=0)
        assert result.dtype == DTYPES[self.out]
        return result


@dataclass(frozen=True)
class Case:
    """One call of the public API.

    Its operands are drawn as stacks of M x K and K x N, and then stored as the call takes them.
    """

    kernel: Kernel
    m: int
    n: int
    k: int
    a_batch: tuple[int, ...] = ()
    b_batch: tuple[int, ...] = ()
    offsets: tuple[int, int, int] = ALIGNED  # Of a, b and the result, in elements.
    data: str = "integers"  # `operands.draw` lists the others.
    clusters: int = 2  # This many run at a time. With 0, as many do as the GPU holds.
    epilogue: str | None = None  # One of `EPILOGUES`, or for `gated_matmul`, of `GATES`.
    # A function of jaxgemm's, or "ragged gradient": that of `ragged_dot`'s weights alone, whose
    # second operand is the cotangent.
    operation: str = "matmul"
    groups: tuple[int, ...] = ()  # These are the sizes of a ragged operation's groups.
    skipped: int = 0  # So many rows come first, in a group that `group_offset` skips.
    gradient: bool = False  # Whether the results are the gradients of both operands.
    batch_invariant: bool = False
    tries_three: bool = False  # Whether "highest" tries float16 parts, as for a large result.

    def __str__(self):
        changed = [f"{x.name}={getattr(self, x.name)}" for x in _changed_fields(self)]
        return "-".join([str(self.kernel), f"{self.m}x{self.n}x{self.k}", *changed]).replace(
            " ", ""
        )

    def check(self, backend):
        expected.verify(self, self.run(backend, self.arrays, self._seed))

    # How it runs.

    def run(self, backend, arrays, seed):
        kernel, offsets = self.kernel, self.offsets
        if offsets != ALIGNED:
            entries = sum(map(bool, kernel.blocks)) * len(kernel.entry_dtypes)
            sizes_at = 2 + entries if self.groups else None
            offsets = (
                *offsets[:2],
                *(int(i == sizes_at) for i in range(2, len(arrays))),
                offsets[2],
            )
        has_float8 = kernel.is_forced and kernel.is_float8
        card = "rtx4090" if has_float8 and kernel.config.family == "sm80" else None
        options = partial(backend.options, kernel.config.family, card=card)

        config = kernel.config if kernel.is_forced else None
        if isinstance(config, Choice):
            with options() as target:
                (lowered,) = lower_dry(self.function, arrays, {})
            self._assert_unconverted(lowered.decision.problem, target)
            config = config.config(lowered.decision.problem, target)
        with (
            options(sms=self.clusters * replace(kernel, config=config).cluster) as target,
            jax.enable_x64(kernel.dtype == "f64"),
            trying_three_products() if self.tries_three else nullcontext(),
        ):
            if config and config.refusal(target) and backend.is_hardware:
                pytest.skip(f"{_name(config)} does not fit this GPU")
            function = self.function if self.groups else partial(self.function, config=config)
            with forced(config) if config and self.groups else nullcontext():
                return backend.run(function, *arrays, offsets=offsets, seed=seed)

    def _assert_unconverted(self, problem, target):
        """Had XLA widened or scaled an operand first, another kernel would be under test."""
        names, blocks = self.kernel.dtypes, self.kernel.blocks
        if self.kernel.is_float8 and not target.multiplies_float8:
            pytest.skip(f"{target.name} does not multiply fp8")
        assert {problem.a.dtype, problem.b.dtype} == {np.dtype(DTYPES[x]) for x in names}
        # A scale that spans K is left to the epilogue.
        blocks = [x for x, axis in zip(blocks, (1, 0), strict=True) if x and x[axis] < problem.k]
        assert len(blocks) <= sum(x is not None for x in problem.scales)

    def function(self, *arrays, config=None):
        if self.operation == "ragged gradient":
            a, cotangent, sizes = arrays
            weights = self.stored(jnp.zeros((len(sizes), self.k, self.n), a.dtype), 1)
            _, pull_back = jax.vjp(lambda b: self._call([a, b, sizes], (), config), weights)
            return pull_back(cotangent)[0]
        arrays = iter(arrays)
        factors = [next(arrays) for _ in range(3 if self.operation == "gated_matmul" else 2)]
        for i, block in enumerate(self.kernel.blocks):
            if block:
                block = block[::-1] if self.kernel.transposes[i] else block
                block = None if operands.BROADCAST in block else block
                scale = next(arrays)
                zero = next(arrays) if "-" in self.kernel.scale_dtype else None
                factors[i] = jaxgemm.Quantized(factors[i], scale, block=block, zero_point=zero)
        sizes = [next(arrays)] if self.groups else []
        with jaxgemm.options(batch_invariant=self.batch_invariant):
            if not self.gradient:
                return self._call([*factors, *sizes], tuple(arrays), config)
            _, pull_back = jax.vjp(lambda *xs: self._call([*xs, *sizes], (), config), *factors)
            return pull_back(next(arrays))

    def _call(self, arguments, inputs, config):
        precision, dtypes = self.kernel.precision, self.result_dtypes
        keywords = {
            "precision": lax.DotAlgorithmPreset.__members__.get(precision, precision),
            "preferred_element_type": dtypes if self._epilogue.later_dtypes else dtypes[0],
            **({"config": config} if config else {}),
        }
        if self.operation == "einsum":
            return jaxgemm.einsum(self._axes.equation, *arguments, **keywords)
        if self.operation == "dot_general":
            return jaxgemm.dot_general(*arguments, self._axes.dimension_numbers, **keywords)
        transpose_a, keywords["transpose_b"] = self.kernel.transposes
        if not self.groups:
            keywords["transpose_a"] = transpose_a
        if self.skipped:
            arguments = [*arguments[:2], jnp.insert(arguments[2], 0, self.skipped)]
            keywords["group_offset"] = 1
        if self.operation == "gemm":
            return jaxgemm.gemm(*arguments, inputs[0], alpha=0.5, beta=inputs[1], **keywords)
        if self.operation == "gated_matmul":
            gate, _ = GATES[self.epilogue]
            return jaxgemm.gated_matmul(
                *arguments, activation=lambda x: gate(x / GATE_SCALE), **keywords
            )
        if self.epilogue:
            keywords |= {"epilogue": self._epilogue.function, "epilogue_args": inputs}
        return (jaxgemm.ragged_dot if self.groups else jaxgemm.matmul)(*arguments, **keywords)

    @property
    def _epilogue(self):
        return EPILOGUES[None if self.operation == "gated_matmul" else self.epilogue]

    @property
    def result_dtypes(self):
        out, count = DTYPES[self.kernel.out], 2 if self.gradient else self._epilogue.results
        return out, *(self._epilogue.later_dtypes or [out] * (count - 1))

    # What it runs on.

    @cached_property
    def arrays(self):
        """These are the arguments of `function`, in the order of the kernel's buffers."""
        factors, sizes = self.factors, [np.int32(self.groups)] if self.groups else []
        if self._axes:
            factors = [x._replace(values=self.stored(x.values, i)) for i, x in enumerate(factors)]
        elif self.operation != "ragged gradient":
            factors = [x.stored(self.kernel.transposes[i > 0]) for i, x in enumerate(factors)]
        rest = [self.stored(self.cotangent, 2)] if self.gradient else self.inputs
        return [*_buffers(factors), *sizes, *rest]

    @cached_property
    def factors(self):
        kernel, rng = self.kernel, self._rng("factors")
        a_shape = *self.a_batch, self.m, self.k
        b_shape = *([len(self.groups)] if self.groups else self.b_batch), self.k, self.n
        shapes = a_shape, (self.m, self.n) if self.operation == "ragged gradient" else b_shape
        a, b = zip(shapes, kernel.dtypes, kernel.blocks, strict=True)
        factors = [
            operands.draw(rng, shape, DTYPES[name], self.data, block, *kernel.entry_dtypes)
            for shape, name, block in ([a, b, b] if self.operation == "gated_matmul" else [a, b])
        ]
        if self.data == "tainted":
            operands.taint(*(x.values for x in factors))
        if self.data in operands.TAINTED_GROUPS:
            operands.taint_groups(*factors, self.runs, operands.TAINTED_GROUPS.index(self.data))
        return factors

    @cached_property
    def inputs(self):
        rng, sizes, inputs = self._rng("inputs"), {"m": self.m, "n": self.n, "1": 1}, []
        names = ["i8"] if self.kernel.out in ("i8", "i32") else ["f32", "bf16", "f16"]
        for i, axes in enumerate(self._epilogue.inputs):
            shape = self._result_shape if axes == "*" else [sizes[axis] for axis in axes]
            dtypes = self._epilogue.input_dtypes
            dtype = dtypes[i] if dtypes else DTYPES[rng.choice(names)]
            inputs.append(np.asarray(reference.integers(rng, shape, dtype)))
        if self.epilogue == "beta 0":
            return [np.full_like(inputs[0], np.nan), np.zeros_like(inputs[1])]
        return inputs

    @cached_property
    def cotangent(self):
        return reference.integers(self._rng("cotangent"), self._result_shape, self.result_dtypes[0])

    @property
    def runs(self):
        """These are the groups' rows. A negative size counts as 0, and none passes the last row."""
        sizes = np.maximum(np.int64([self.skipped, *self.groups]), 0)
        edges = np.minimum(np.cumsum(sizes), self.m).tolist()
        return list(map(slice, edges, edges[1:]))

    def stored(self, x, place):
        """`place` is 0 for an array that is shaped as a is, 1 for b, and 2 for the result."""
        if self._axes:
            return self._axes.stored(x, place)
        return x.swapaxes(-1, -2) if (*self.kernel.transposes, False)[place] else x

    @cached_property
    def _axes(self):
        if self.operation not in ("dot_general", "einsum"):
            return None
        sizes = self.m, self.n, self.k
        return Axes(self._rng("axes"), self.a_batch, sizes, self.operation == "einsum")

    @property
    def _result_shape(self):
        return *np.broadcast_shapes(self.a_batch, self.b_batch), self.m, self.n

    @property
    def _seed(self):
        return zlib.crc32(repr(self).encode()) >> 8

    def _rng(self, purpose):
        return np.random.default_rng([self._seed, *purpose.encode()])


def _buffers(factors):
    scales, zero_points = [x.scale for x in factors], [x.zero_point for x in factors]
    return [x.values for x in factors] + [x for x in scales + zero_points if x is not None]


def _changed_fields(instance):
    return [x for x in fields(instance) if x.default not in (MISSING, getattr(instance, x.name))]


def _name(config):
    if not isinstance(config, Config):
        return str(config)
    is_tiled = isinstance(config, TiledConfig)
    words = [
        config.family,
        f"{config.tile_m}x{config.tile_n}x{config.tile_k}" if is_tiled else "tiny",
    ]
    for field in _changed_fields(config):
        value = getattr(config, field.name)
        if field.name not in ("tile_k", "family"):
            words.append(field.name if value is True else f"{field.name}{value:d}")
    return "-".join(words)
