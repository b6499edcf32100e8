"""The primitive that marks a function for rewriting.

It is an ordinary call, so `grad`, `vmap` and `checkpoint` transform the original function, with its
custom rules, and mark what comes of that. Only lowering, or an eager call, rewrites anything.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

from jaxgemm import target as targets
from jaxgemm.jax_internals import calls, equations, interpreters, reverse_mode
from jaxgemm.jax_internals.lowering import spread_over
from jaxgemm.jaxpr import tracing
from jaxgemm.lowering import dry_run
from jaxgemm.primitive import fallback
from jaxgemm.select import margin
from jaxgemm.settings import NARROW_DTYPES, Narrowing, Options
from jaxgemm.transform.accelerate import kinds, rewrite
from jaxgemm.transform.accelerate.cross_entropy import reverse
from jaxgemm.transform.accelerate.dequantization import reverse as dequantizing
from jaxgemm.transform.accelerate.experts import nesting
from jaxgemm.transform.accelerate.experts import reverse as with_experts
from jaxgemm.transform.accelerate.graph import Graph, Shapes
from jaxgemm.transform.accelerate.narrowing import rule, sensitive
from jaxgemm.transform.accelerate.permutations import marking

call_p = calls.CallPrimitive(
    equations.ACCELERATE,
    lambda fn, params: staged(fn, params["options"]),
    advice="put the transformation inside, as in accelerate(checkify(fn))",
)


def staged(
    fn: Callable[..., Any], options: Options, quantize: str | None = None
) -> Callable[..., Any]:
    """Returns `fn` as one call. Arguments and results that are not arrays go around that."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given, rebuild_arguments = _arrays_of((args, kwargs))
        rebuild_results: Any = None

        def flat(*arrays: Any) -> list[Any]:
            nonlocal rebuild_results
            args, kwargs = rebuild_arguments(arrays)
            results, rebuild_results = _arrays_of(fn(*args, **kwargs))
            return results

        jaxpr, closure = tracing.trace(flat, given)
        operands = [*given, *closure]
        if reason := calls.obstacle(jaxpr):
            if options.batch_invariant and kinds.holds_dot(jaxpr):
                fallback.check_early_fallback(options, reason)
            return rebuild_results(core.jaxpr_as_fun(jaxpr)(*operands))
        asked = _narrowing(options, quantize, jaxpr) if quantize else options
        if marking.sorts_for_experts(jaxpr) and not isinstance(_default_device(options), str):
            jaxpr = marking.marked(jaxpr, closure)
        results = call_p.bind(*operands, call_jaxpr=jaxpr, options=asked)
        # JAX sees that a returned operand needs no saving only if it is the same object.
        inputs = zip(jaxpr.jaxpr.invars, operands, strict=True)
        passed: dict[Any, Any] = {x: y for x, y in inputs if isinstance(y, jax.Array)}
        pairs = zip(jaxpr.jaxpr.outvars, results, strict=True)
        return rebuild_results([passed.get(x, y) if type(x) is core.Var else y for x, y in pairs])

    return call


def _narrowing(options: Options, name: str, jaxpr: Any) -> Options:
    """Returns the options of a call that quantizes, before any transformation has changed it."""
    narrowing = Narrowing(name, sensitive.find(jaxpr, NARROW_DTYPES[name]))
    if not isinstance(device := _default_device(options), str):
        rule.check(narrowing, device)
    return replace(options, narrowing=narrowing)


def _arrays_of(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """Returns the arrays in a pytree, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, x in enumerate(leaves) if isinstance(x, jax.Array)]
    others = [None if isinstance(x, jax.Array) else x for x in leaves]  # A kept tracer would leak.

    def rebuild(arrays: Sequence[Any]) -> Any:
        new = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [new.get(i, x) for i, x in enumerate(others)])

    return [leaves[i] for i in places], rebuild


def _transformed(transform: Callable[..., Any], call_jaxpr: Any, options: Options, **_: Any) -> Any:
    """The transformation moves inside the call, so the dots that it makes run on kernels too."""
    return staged(transform(core.jaxpr_as_fun(call_jaxpr)), options)


def _in_reverse(
    is_moving: Sequence[bool], call_jaxpr: Any, options: Options, **_: Any
) -> reverse_mode.Jvp | None:
    """Returns a rule of its own for a function whose two passes must be rewritten together."""
    if isinstance(device := _default_device(options), str) or margin.applies(device, options):
        return None
    stage = functools.partial(staged, options=options)
    with_a_loss = reverse.derivative(call_jaxpr, is_moving, device, options, stage)
    found = with_a_loss or dequantizing.derivative(call_jaxpr, is_moving, stage)
    if found or options.batch_invariant:
        return found
    return with_experts.derivative(call_jaxpr, is_moving, stage, options.narrowing)


def _for_reverse(call_jaxpr: Any, options: Options, **others: Any) -> dict[str, Any]:
    """Returns a call's parameters, with an inner call in each body that needs `_in_reverse`."""
    marked = nesting.with_marked_bodies(call_jaxpr, _marked, options)
    return {"call_jaxpr": marked, "options": options, **others}


def _run_eagerly(
    *operands: Any, call_jaxpr: Any, options: Options, scanned: Shapes = ()
) -> list[Any]:
    device = _default_device(options)
    graph = Graph(call_jaxpr, is_eager=True, scanned=scanned, narrowing=options.narrowing)
    results = rewrite.run(graph, operands, options, device, _marked)
    # Constants become arrays. If inlining made two results one array, the second is copied,
    # because the caller may donate each.
    owners: dict[int, Any] = {}
    for i, (variable, x) in enumerate(zip(call_jaxpr.jaxpr.outvars, results, strict=True)):
        if not isinstance(x, jax.Array):
            results[i] = x if variable.aval.dtype == jax.dtypes.float0 else jnp.asarray(x)
        elif owners.setdefault(id(x), variable) is not variable:
            results[i] = x.copy()
    return results


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    call_jaxpr: Any,
    options: Options,
    scanned: Shapes = (),
) -> Any:
    module = ctx.module_context
    device = _device(options, ctx.platforms or module.platforms, module.backend)
    # JAX lowers equal jaxprs once, and `explain` counts the dots of every call.
    mark = _marked if dry_run.records.get() is None else _marked.__wrapped__
    if not isinstance(device, str) and marking.sorts_for_experts(call_jaxpr):
        call_jaxpr = marking.marked(call_jaxpr)  # Tracing may not have known of the GPU.

    def rewritten(*values: Any) -> list[Any]:
        graph = Graph(call_jaxpr, False, scanned, spread_over(ctx), options.narrowing)
        return rewrite.run(graph, values, options, device, mark)

    return mlir.lower_fun(rewritten)(ctx, *operands)


def _default_device(options: Options) -> targets.Target | str:
    return _device(options, [targets.default_platform()], jax.devices()[0].client)


def _device(options: Options, platforms: Sequence[str], backend: Any) -> targets.Target | str:
    """Returns the GPU to rewrite for, or why there is none."""
    if options.target is None and "cuda" not in platforms:
        return f"the platform is {'/'.join(platforms)}, not CUDA"
    # If the GPU is not known yet, lowering each product finds the real one, or raises.
    target = targets.known(options.target, backend) or targets.named("h100")
    return target.refusal(options.family) or target


# An eager call compiles an inner jit again unless its jaxpr is the same object.
@functools.lru_cache(maxsize=256)
def _marked(jaxpr: Any, options: Options, scanned: Shapes) -> Any:
    """Returns a jaxpr that only calls this one, which is rewritten when that is lowered."""
    return call_p.around(jaxpr, options=options, **({"scanned": scanned} if scanned else {}))


interpreters.register(call_p, _transformed)
reverse_mode.register(call_p, _in_reverse, _for_reverse)
call_p.def_impl(_run_eagerly)
mlir.register_lowering(call_p, _lower, cacheable=False)
