"""An epilogue as a function of any part of the product, such as one device's shard.

An epilogue's jaxpr has the whole product's shapes, and may use an element's position. `line_up`
computes all that depends on those. The rest takes arrays of any one shape, element by element.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from jaxgemm.epilogue import views
from jaxgemm.epilogue.elementwise import Elementwise, inline, leaf_of
from jaxgemm.epilogue.expression import Element, Literal
from jaxgemm.epilogue.reducing import Cut, is_constant
from jaxgemm.epilogue.reduction import State
from jaxgemm.epilogue.rounding import as_written
from jaxgemm.epilogue.views import View
from jaxgemm.jaxpr import dataflow
from jaxgemm.jaxpr.dataflow import Step


class Pointwise:
    """A jaxpr of some products and further operands, read element by element.

    It gives the elementwise results, then the array of each of its `quantizations`, and then the
    values of each of its `reductions`, all shaped as the products. Unless it `quantizes`, `finish`
    does. Raises `Unfusable` if the jaxpr has no such form.
    """

    def __init__(self, jaxpr: ClosedJaxpr, products: int, quantizes: bool = True) -> None:
        arguments, results = inline(jaxpr, products)
        self._cut = cut = Cut(results, arguments[0], quantizes)
        self.stand_ins = tuple(i for i, x in enumerate(results) if cut.forms and is_constant(x))
        self.reductions = tuple(x.how for x in cut.reduced)
        self.quantizations = tuple(how for _, how in cut.quantized)
        self.unquantized, self.is_cut = cut.unquantized, cut.is_made
        unstored = [*(x.array for x, _ in cut.quantized), *(x.values for x in cut.reduced)]
        self.walk = Elementwise([*cut.elementwise, *unstored], arguments[0])
        self.stored = len(cut.elementwise)
        self.dtypes = tuple(x.aval.dtype for x in cut.elementwise)
        self.dtypes += tuple(x.dtype for x, _ in cut.quantized)
        self.dtypes += tuple(x.dtype for x in self.reductions)
        self.primitives = tuple(sorted({*self.walk.primitives, *cut.primitives}))
        self.shape = arguments[0].aval.shape
        self.products = [*map(View.aligned, arguments[:products])]
        self.operands = arguments[products:]
        others = (x for x in self.walk.leaves if not x.array.from_product)
        self._inputs = [x for x in others if isinstance(leaf_of(x), Element)]

    def line_up(self, *operands: jax.Array) -> list[jax.Array]:
        """Returns the inputs that a call takes after the products."""
        return self.computed(self._inputs, *operands)

    def computed(self, inputs: Sequence[View], *operands: jax.Array) -> list[jax.Array]:
        """Computes these views, each with the product's rank, and its extents or 1."""
        given = dict(zip(self.operands, operands, strict=True))
        arrays = [x.array for x in inputs if not x.is_iota]
        values = dict(zip(arrays, dataflow.evaluate(arrays, given), strict=True))
        return [views.line_up(values, x, self.shape) for x in inputs]

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        """Returns one part of the results, from the same part of the products and the inputs."""
        given = dict(zip([*self.products, *self._inputs], arrays, strict=True))

        def leaf(view: View) -> jax.Array:
            value = given[view] if view in given else _constant(view)
            return jnp.broadcast_to(value, arrays[0].shape)

        pairs = zip(self.walk.evaluate(leaf, _bind), self.dtypes, strict=True)
        return [x if x.dtype == dtype else x.astype(dtype) for x, dtype in pairs]

    def finish(
        self,
        stored: Sequence[jax.Array],
        states: Sequence[State],
        copies: Sequence[jax.Array],
        operands: Sequence[jax.Array],
    ) -> list[jax.Array]:
        """Returns the jaxpr's results, once the whole product has been reduced to these states.

        `copies` has the values and the scales of each `Copy` in turn.
        """
        # `as_written` would have XLA pass over each array that it reshapes on the way.
        forms = self._cut.all_forms(stored, copies)
        given, tree = jax.tree.flatten((stored, states, [*operands, *forms]))
        arrays = [*self.operands, *self._cut.forms]

        def finishing(*flat: jax.Array) -> list[jax.Array]:
            stored, states, known = jax.tree.unflatten(tree, flat)
            return self._cut.finish(stored, states, dict(zip(arrays, known, strict=True)))

        return as_written(finishing, *given)

    @property
    def first_cast(self) -> np.dtype | None:
        """The dtype to which the function converts the products, if it only converts them."""
        products = {*self.products}
        readers = [x.array for x, sources in self.walk.sources.items() if products & {*sources}]
        dtypes = {x.aval.dtype for x in readers}
        only_casts = all(x.step and x.step.name == "convert_element_type" for x in readers)
        is_returned = bool(products & {*self.walk.results})
        return dtypes.pop() if only_casts and len(dtypes) == 1 and not is_returned else None


def _constant(view: View) -> np.ndarray:
    literal = leaf_of(view)
    assert isinstance(literal, Literal)
    return np.frombuffer(literal.bits, literal.dtype).reshape(()).astype(view.array.aval.dtype)


def _bind(step: Step, inputs: Sequence[jax.Array]) -> jax.Array:
    result = dataflow.bind_elementwise(step, inputs)
    return lax.convert_element_type(result, step.outputs[0].aval.dtype)
