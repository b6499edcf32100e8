"""Reads and applies the equations of a jaxpr: which of them are calls, and what those hold.

JAX documents neither the names of its call primitives nor their parameters.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax.extend import core, source_info_util

ACCELERATE = "jaxgemm_accelerate"  # Our own call primitive has this name.

# These calls exist only to carry a transformation's rule. By lowering, those have been applied.
_WRAPPERS = frozenset(
    {"closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "eval_jaxpr"}
)
_CALLS = _WRAPPERS | {"composite", "jit", "remat2"}
# The jaxprs of these primitives are ordinary programs, unlike that of a Pallas kernel.
_NESTING = _CALLS | {
    *(ACCELERATE, "custom_linear_solve", "linear_call", "remat_opt"),
    *("cond", "scan", "shard_map", "while"),
}
# XLA may replace a composite whose name starts so, and then never runs its jaxpr.
_XLA_COMPOSITES = ("chlo.", "mhlo.", "xla.")
_MOST_FRAMES = 64


def bind(equation: core.JaxprEqn, inputs: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies an equation to values, with these changes to its parameters."""
    primitive = equation.primitive
    with context_of(equation):
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changes))
    return outputs if primitive.multiple_results else [outputs]


def context_of(equation: core.JaxprEqn) -> Any:
    """Returns a context manager for the mesh and the metadata that an equation was traced with."""
    return equation.ctx.manager


def is_annotated(equation: core.JaxprEqn) -> bool:
    """Says whether `compute_on` or `set_xla_metadata` tells XLA something about an equation."""
    return bool(equation.ctx.xla_metadata or getattr(equation.ctx, "compute_type", None))


def applies_a_function(equation: core.JaxprEqn) -> bool:
    """Says whether a step is `.at[].apply`, which looks like `.at[].set` of zeros."""
    return equation.primitive.name == "scatter" and equation.params["update_jaxpr"] is not None


def has_side_effects(code: Any) -> bool:
    """Says whether a jaxpr or an equation has effects other than those of collectives."""
    return any(type(x).__name__ != "NamedAxisEffect" for x in code.effects)


def is_call(equation: core.JaxprEqn) -> bool:
    """Says whether an equation computes no more than its jaxpr does."""
    return equation.primitive.name in _CALLS


def can_inline(equation: core.JaxprEqn) -> bool:
    """Says whether an equation's jaxpr can take its place, with no change to what XLA is told."""
    name, params = equation.primitive.name, equation.params
    if is_annotated(equation):
        return False
    if name == "remat2":  # Otherwise a barrier keeps XLA from undoing it.
        return not (params["differentiated"] and any(jax.tree.leaves(params["prevent_cse"])))
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        layouts = (*params["in_layouts"], *params["out_layouts"])
        return not (
            any(isinstance(x, jax.sharding.Sharding) for x in shardings)
            or any(x is not None for x in layouts)
            or any(params["donated_invars"])
            or params["compiler_options_kvs"]
            or getattr(params["inline"], "name", "") in ("XLA_LATE", "XLA_EARLY")
        )
    return name in _WRAPPERS or name == ACCELERATE


def nests(equation: core.JaxprEqn) -> bool:
    """Says whether an equation holds jaxprs whose dots can be rewritten, as a loop does."""
    name = equation.primitive.name
    is_replaced = name == "composite" and equation.params["name"].startswith(_XLA_COMPOSITES)
    return name in _NESTING and not (is_replaced or is_annotated(equation))


def callee_of(call: core.JaxprEqn) -> Any:
    """Returns the one jaxpr of a call, closed or not."""
    (callee,) = filter(_is_jaxpr, call.params.values())
    return callee


def callees(equation: core.JaxprEqn) -> list[Any]:
    """Returns the jaxprs that an equation runs. A linear solve has others for its derivatives."""
    if equation.primitive.name == "custom_linear_solve":
        return [equation.params["jaxprs"].solve]
    return [*core.jaxprs_in_params(equation.params)]


def with_callees(equation: core.JaxprEqn, change: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns an equation's parameters, with a change to each jaxpr that it runs."""

    def changed(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(changed, param))
        if hasattr(param, "solve"):
            return param._replace(solve=changed(param.solve))
        return change(param) if _is_jaxpr(param) else param

    return {name: changed(x) for name, x in equation.params.items()}


def scan_counts(scan: core.JaxprEqn) -> tuple[int, int]:
    """Returns how many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in scan.params:  # JAX 0.10 has this.
        return scan.params["num_consts"], scan.params["num_carry"]
    consts, carry, _ = scan.params["ft_in"].unpack()
    return len(consts), len(carry)


def value_params(equation: core.JaxprEqn) -> Mapping[str, Any]:
    """Returns an equation's parameters but for derivative rules, which each trace makes anew."""
    params = equation.params
    return {"call_jaxpr": params["call_jaxpr"]} if "call_jaxpr" in params else params


def _is_jaxpr(param: Any) -> bool:
    return hasattr(param, "eqns")


def is_high(equation: core.JaxprEqn) -> bool:
    """Says whether an equation is, or holds, a high-level one that JAX replaces before lowering.

    Such are `custom_jvp`, `custom_vjp` and `checkpoint` under `jax_custom_jvp3` and its like.
    """
    return equation.primitive.is_high(*(x.aval for x in equation.invars), **equation.params)


def expansion(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """Returns what a high-level equation stands for, or None for any other."""
    has_jaxpr = any(map(_is_jaxpr, equation.params.values()))  # Then only what it holds is high.
    if has_jaxpr or not is_high(equation):
        return None
    expand = jax.make_jaxpr(lambda *xs: equation.primitive.to_lojax(*xs, **equation.params))
    with context_of(equation):
        return expand(*(x.aval for x in equation.invars))


def scopes_of(equation: core.JaxprEqn) -> Any:
    """Returns the stack of named scopes that an equation was traced in."""
    return equation.source_info.name_stack


def traceback_of(equation: core.JaxprEqn) -> Any:
    """Returns where an equation was traced. Those that transformations make of it have the same."""
    return equation.source_info.traceback


def callers_of(equation: core.JaxprEqn) -> str:
    """Returns the lines outside JAX that an equation was traced in."""
    return source_info_util.summarize(equation.source_info, num_frames=_MOST_FRAMES)


def transformations_of(equation: core.JaxprEqn) -> set[str]:
    """Returns the names of the transformations that made an equation, such as jvp and transpose."""
    return {x.name for x in scopes_of(equation).stack if type(x).__name__ == "Transform"}


def inside(caller: core.JaxprEqn | None, equation: core.JaxprEqn) -> core.JaxprEqn:
    """Returns an inlined equation with its caller's scopes before its own."""
    if caller is None:
        return equation
    scopes = scopes_of(caller) + scopes_of(equation)
    return equation.replace(source_info=equation.source_info.replace(name_stack=scopes))


def line_of(equation: core.JaxprEqn) -> Any:
    """Returns a context manager that gives what is bound inside an equation's traceback."""
    return source_info_util.user_context(traceback_of(equation))


@contextmanager
def source_of(equation: core.JaxprEqn, skipped: int) -> Iterator[None]:
    """Gives what is bound inside an equation's source line, and all but its first few scopes."""
    scopes = source_info_util.current_name_stack() + scopes_of(equation)[skipped:]
    with source_info_util.user_context(equation.source_info.traceback, name_stack=scopes):
        yield
