"""What a dequantization costs XLA, and whether a kernel gains by taking it over."""

from dataclasses import replace

from jaxgemm.dtypes import bits_of
from jaxgemm.jaxpr.dataflow import Array, Step, postorder
from jaxgemm.primitive.spec import Side
from jaxgemm.select import expansion
from jaxgemm.settings import Options
from jaxgemm.target import Target
from jaxgemm.transform.accelerate import kinds, products, prologue
from jaxgemm.transform.accelerate.dequantization import chains
from jaxgemm.transform.accelerate.dequantization.chains import Chain
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.graph import Graph, nbytes
from jaxgemm.transform.accelerate.kernel import Kernel
from jaxgemm.transform.accelerate.products import LAUNCH_US, memory_us

# A dot of XLA's that converts weights as it goes takes as long as reading so many bytes for each.
_BYTES_A_FUSED_WEIGHT = 1.6


def other_use(chain: Chain, graph: Graph) -> str | None:
    """Says why a chain's result is in memory whatever its dots do, if it is."""
    forms = _forms(chain[-1].after, graph)
    if not graph.returned.isdisjoint(forms):
        return "the function returns it, or saves it for a gradient"
    users = (x for x in _users(forms, graph) if not (kinds.is_dot(x) or kinds.reads_lazily(x)))
    return next((f"the step `{x.name}` needs it in memory too" for x in users), None)


def priced(dot: Dot, wide: Dot, graph: Graph, card: Target, options: Options) -> Dot | str:
    """Returns the dot with what it spares XLA, or why a kernel is faster on the `wide` dot."""
    assert dot.narrow
    if dot.sizes or options.family:  # No estimate judges these.
        return dot
    side = Side.LEFT if dot.lhs.aval.dtype.itemsize == 1 else Side.RIGHT
    own, weights = dot.facing(side), wide.facing(side).lhs
    packed = own.lhs.size * bits_of(own.lhs.aval.dtype) // 8
    scaling_us = dot.narrow.scales_the_other * (LAUNCH_US + memory_us(2 * nbytes(own.rhs), card))
    ours = products.on_a_kernel(Kernel.plain(dot), card)
    written = products.arranged(wide, card).problem
    if ours is None or expansion.objection(ours.problem, card, Options(), written, scaling_us):
        return "a kernel is estimated to be faster after that"
    pass_us = expansion.widening_us(ours.problem, written, card)
    sharers = sum(map(kinds.is_dot, _users(_forms(weights, graph), graph)))
    spared_us, is_fused = pass_us / max(sharers, 1), _is_fused(own, wide.facing(side), graph)
    if is_fused:
        xla = products.on_xla(wide, written, card)
        read = packed if prologue.is_a_sum(own) else _BYTES_A_FUSED_WEIGHT * weights.size
        fused_us = max(xla.fused_math_us, xla.memory_us + memory_us(read - nbytes(weights), card))
        spared_us = min(spared_us, fused_us - xla.busy_us)
    priced = replace(dot.narrow, wide=wide, spared_us=spared_us - scaling_us, is_fused=is_fused)
    return replace(dot, narrow=priced)


def _is_fused(dot: Dot, wide: Dot, graph: Graph) -> bool:
    """Says whether XLA dequantizes lhs as it multiplies. It does not if a loop sums columns."""
    if prologue.is_a_sum(dot):
        return [x for x in dot.contraction.lhs if dot.size(x) > 1][-1:] != dot.row_axes[-1:]
    return prologue.stored_bytes(wide, graph) < wide.lhs.size


def _forms(array: Array, graph: Graph) -> list[Array]:
    """Returns all the arrays that only moves link to this one."""

    def moved(x: Array) -> list[Array]:
        return [y for step in graph.users[x] if chains.moves(step) for y in step.outputs]

    return postorder([chains.before_moves(array)], moved)


def _users(forms: list[Array], graph: Graph) -> list[Step]:
    return [x for form in forms for x in graph.users[form] if not chains.moves(x)]
