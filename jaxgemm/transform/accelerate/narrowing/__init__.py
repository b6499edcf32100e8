"""`accelerate(fn, quantize=...)`, which gives large products operands of 8 bits.

While the function is traced, `sensitive` finds the products that must keep their precision. After
all transformations, `rule` says of each dot whether it is narrowed, and `dense` gives it quantized
`copies` of its operands. Once kernels are planned, `epilogues` has them write those copies,
and `ordering` has them freed early.
"""

from collections.abc import Sequence
from dataclasses import replace

from jaxgemm.settings import Narrowing, Options
from jaxgemm.target import Target
from jaxgemm.transform.accelerate.dots import Dot
from jaxgemm.transform.accelerate.graph import Graph
from jaxgemm.transform.accelerate.narrowing import dense, rule, sensitive
from jaxgemm.transform.accelerate.narrowing.copies import Copies
from jaxgemm.transform.accelerate.narrowing.ragged import Ragged


def rewrite(
    dots: Sequence[Dot], graph: Graph, narrowing: Narrowing, card: Target, options: Options
) -> list[Dot]:
    """Returns the dots of a graph. Each is narrowed there, or has a remark that says why not."""
    rule.check(narrowing, card)
    narrowing = sensitive.with_late_ones(narrowing, graph)
    copies = Copies(graph, narrowing.dtype, options)
    ragged = Ragged(copies, options)

    def prepared(dot: Dot) -> dense.Narrowed | str:
        if reason := rule.objection(dot, narrowing, card, options):
            return reason
        return ragged.prepare(dot) if dot.sizes else dense.prepare(dot, copies, options)

    def finished(dot: Dot, found: dense.Narrowed | str) -> Dot:
        if isinstance(found, str):
            remarks = dot.remark, f"not quantized, because {found}"
            return replace(dot, remark="; ".join(filter(None, remarks)))
        (narrow := replace(found(), remark=f"quantized to {narrowing.name}")).install()
        return narrow

    # Every dot asks for its copies first, so that one step can make all those of an array.
    results = [*map(finished, dots, [*map(prepared, dots)])]
    graph.replace({})
    return results
