"""One call of jaxgemm's primitive, in the place of one or two dots and the steps after them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgemm.dtypes import F32
from jaxgemm.epilogue.forms import QUANTIZE
from jaxgemm.epilogue.function import Epilogue
from jaxgemm.epilogue.translation import Fused, Unfused, attempt
from jaxgemm.epilogue.views import spread_over
from jaxgemm.jax_internals import equations
from jaxgemm.jaxpr import tracing
from jaxgemm.jaxpr.dataflow import Array, Step, bind_elementwise, postorder
from jaxgemm.ops.fused import accumulator_dtype, fuse
from jaxgemm.primitive.spec import Note
from jaxgemm.settings import Options
from jaxgemm.transform.accelerate import structure
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.reductions import Reduction
from jaxgemm.transform.accelerate.region import Region
from jaxgemm.transform.accelerate.terms import Term

_PLAIN_NAMES = {"add_any": "add", "convert_element_type": "cast", QUANTIZE: "quantize"}
_accumulator_dtype = cache(accumulator_dtype)  # JAX promotes slowly.


@dataclass(frozen=True)
class Quantizing:
    """A step that quantizes a member of the region, or a reshape of one."""

    step: Step
    member: Array
    outputs: tuple[Array, ...]

    def apply(self, x: jax.Array) -> dict[Array, jax.Array]:
        results = equations.bind(self.step.equation, [x.reshape(self.step.inputs[0].aval.shape)])
        return dict(zip(self.outputs, results, strict=True))


@dataclass(eq=False)
class Kernel:
    dots: Sequence[Dot]  # If there are two, they have the same lhs.
    written: Sequence[Array]  # Each has an element for each of the product's.
    steps: Sequence[Term] = ()  # The epilogue computes these, in order.
    leaves: Sequence[Term] = ()  # The epilogue reads these.
    reductions: Sequence[Reduction] = ()
    quantized: Sequence[Quantizing] = ()
    declined: str | None = None  # It says why an epilogue was considered and left out.
    in_place: bool = False
    stacked: bool = False  # Whether the first two results should lie side by side.
    awaited: Sequence[Array] = ()  # It does not read these, but starts only once they are ready.
    translation: Fused | None = field(default=None, compare=False)

    @classmethod
    def plain(cls, dot: Dot, declined: str | None = None) -> "Kernel":
        return cls([dot], [dot.out], declined=declined)

    @classmethod
    def fused(
        cls,
        dots: Sequence[Dot],
        region: Region,
        results: Sequence[Array],
        reductions: Sequence[Reduction] = (),
    ) -> "Kernel":
        computed = [*results, *(x.member for x in reductions)]
        order = postorder([*map(Term.whole, computed)], region.inputs)
        others = [x for x in order if x.array not in region.products and not x.is_literal]
        steps = [x for x in others if region.inputs(x)]
        leaves = [x for x in others if x not in steps]
        in_place = not reductions and _is_an_update(region, results, leaves)
        return cls(dots, results, steps, leaves, reductions, in_place=in_place)

    @property
    def has_epilogue(self) -> bool:
        return bool(self.steps or self.reductions or self.quantized)

    @property
    def keeps_symmetry(self) -> bool:
        """Whether it has an epilogue whose results are all as symmetric as the product."""
        is_elementwise = bool(self.steps) and not (self.reductions or self.quantized)
        return is_elementwise and all(map(self.dots[0].is_mirrored, self.written))

    @property
    def outputs(self) -> list[Array]:
        copies = (x for quantizing in self.quantized for x in quantizing.outputs)
        return [*self.written, *(x.out for x in self.reductions), *copies]

    @property
    def inputs(self) -> list[Array]:
        operands = [x for dot in self.dots for x in dot.operands]
        return [*operands, *(x.array for x in self.leaves if not x.is_iota), *self.awaited]

    @cached_property
    def key(self) -> Hashable:
        """A key that is equal for kernels that compute the same from their inputs."""
        terms = [*self.steps, *(x for reduction in self.reductions for x in reduction.between)]
        steps = [(x.array.step, x.inputs()) for x in terms]
        iotas = [x.array.step for x in self.leaves if x.is_iota]
        return structure.key(self, steps, iotas, self.keeps_symmetry)

    @property
    def accumulator(self) -> np.dtype:
        dot = self.dots[0]
        return F32 if dot.scales else _accumulator_dtype(dot.lhs.aval.dtype, dot.rhs.aval.dtype)

    @property
    def note(self) -> Note:
        folded = dict.fromkeys(x for dot in self.dots for x in dot.folded)
        names = [x.array.step.name for x in self.steps if x.array.step]
        names += [*(x.name for x in self.reductions), *(x.step.name for x in self.quantized)]
        fused = dict.fromkeys(_PLAIN_NAMES.get(x, x) for x in names)
        return Note(tuple(folded), tuple(fused), self.declined, self.dots[0].remark)

    def translate(self) -> Fused | Unfused:
        """Returns the epilogue as a functor, or why no kernel would take it."""
        shape = self.dots[0].out.aval.shape
        products = [jax.ShapeDtypeStruct(shape, self.accumulator)] * len(self.dots)
        leaves = [jax.ShapeDtypeStruct(x.extents(shape), x.array.aval.dtype) for x in self.leaves]
        with equations.context_of(self.dots[0].step.equation):  # It has a shard's own mesh.
            jaxpr, _ = tracing.trace(self._epilogue, [*products, *leaves])
        return attempt(Epilogue(jaxpr, len(products), False), self.accumulator)

    def run(self, values: dict[Array, jax.Array], options: Options) -> list[jax.Array]:
        if self.awaited:  # A barrier on the smallest operand can hide nothing large from lowering.
            least = min(self.dots[0].operands, key=lambda x: x.size)
            ready, *_ = lax.optimization_barrier([values[x] for x in (least, *self.awaited)])
            values = values | {least: ready}
        products = [x.product(values, options, self.note, self.keeps_symmetry) for x in self.dots]
        if not self.has_epilogue:
            out = products[0].compute()
            return [out.mT if self.dots[0].column_major[2] else out]
        shape = self.dots[0].out.aval.shape
        leaves = [x.aligned(values, shape) for x in self.leaves]
        dtypes = tuple(x.aval.dtype for x in self.outputs)
        results = fuse(products, self._epilogue, leaves, dtypes, self.in_place, self.stacked)
        return [y.reshape(x.aval.shape) for x, y in zip(self.outputs, results, strict=True)]

    def _epilogue(self, *inputs: jax.Array) -> list[jax.Array]:
        """Applies the original steps in the product's shape, which makes their reshapes vanish."""
        accumulators, leaves = inputs[: len(self.dots)], inputs[len(self.dots) :]
        values = {x: spread_over(y, inputs[0]) for x, y in zip(self.leaves, leaves, strict=True)}
        for dot, accumulator in zip(self.dots, accumulators, strict=True):
            # A sum over devices takes the dtype of a first cast. The copy hides any later one.
            values[Term.whole(dot.out)] = jnp.copy(accumulator.astype(dot.out.aval.dtype))

        def read(x: Term) -> jax.Array:
            return spread_over(x.literal, inputs[0]) if x.is_literal else values[x]

        for term in self.steps:
            assert term.array.step
            values[term] = bind_elementwise(term.array.step, [*map(read, term.inputs())])
        results = {x: values[Term.whole(x)] for x in self.written}
        for reduction in self.reductions:
            results[reduction.out] = reduction.apply(values[Term.whole(reduction.member)], results)
        for quantizing in self.quantized:
            results |= quantizing.apply(values[Term.whole(quantizing.member)])
        return [results[x] for x in self.outputs]


def _is_an_update(region: Region, results: Sequence[Array], leaves: Sequence[Term]) -> bool:
    """Says whether a kernel returns an argument's new value, such as a weight or a gradient sum.

    If that is donated, or carried by a loop, XLA would otherwise copy the result over it. A sum of
    ragged products is updated too, since each term has a row for every token and choice of expert.
    """
    (result, *others), large = results, [x.array for x in leaves if x.is_large]
    program = region.program
    if others or len(large) != 1 or large[0].aval != result.aval or program.is_returned(large[0]):
        return False
    if step := large[0].step:
        is_private = len(program.users(large[0])) == 1 and not program.graph.is_spread
        return step.name == "ragged_dot_general" and is_private
    return large[0].constant is None and program.is_returned(result)
