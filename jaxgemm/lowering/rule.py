"""The primitive's lowering rule. It runs after vmap and shard_map, so kernels are chosen here."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from jax.extend.core import no_effects
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxgemm.epilogue.translation import Unfused
from jaxgemm.jax_internals.lowering import lower_by_platform, spread_over
from jaxgemm.lowering import dry_run, partitioning, symmetry
from jaxgemm.lowering.complex64.call import ComplexCall
from jaxgemm.lowering.decision import Decision, UseKernel, UseXla, UseZeros, decide
from jaxgemm.lowering.hlo import emit, storage
from jaxgemm.lowering.partitioning import Partitioned
from jaxgemm.primitive.fallback import check_fallback
from jaxgemm.primitive.reference import reference
from jaxgemm.primitive.spec import Spec

Context = mlir.LoweringRuleContext
Values = Sequence[ir.Value]

_lower_to_xla = mlir.lower_fun(reference, multiple_results=True)


def lower(ctx: Context, *values: ir.Value, spec: Spec) -> Values:
    return lower_by_platform(
        ctx,
        values,
        cuda=partial(_lower_on_cuda, spec=spec, outside=values),
        default=partial(_lower_elsewhere, spec=spec),
        effects=spec.epilogue.jaxpr.effects if spec.epilogue else no_effects,
    )


def _lower_elsewhere(ctx: Context, *values: ir.Value, spec: Spec) -> Values:
    platforms = ctx.platforms or ctx.module_context.platforms
    _observe(ctx, spec, UseXla(f"the platform is {'/'.join(platforms)}, not CUDA"))
    on_cpu = "cpu" in platforms and bool(spec.epilogue or spec.is_quantized)
    return _lower_to_xla(ctx, *values, spec=spec, on_cpu=on_cpu)


def _lower_on_cuda(ctx: Context, *values: ir.Value, spec: Spec, outside: Values) -> Values:
    """Decides and emits. JAX may wrap this rule in a function, whose parameters `values` then are.

    `outside` are that function's arguments, which show the transposes and donations behind them.
    """
    is_spread, spec = spread_over(ctx) > 1, symmetry.noted(spec, outside)
    in_place = storage.is_free_to_overwrite(ctx, spec, outside)
    stored = storage.of_operands(ctx, spec, outside, () if is_spread else values)
    # The user's config is meant for one shard, so it is not tried on the whole product.
    whole = replace(spec, config=None) if is_spread else spec
    if complex_call := ComplexCall.of(ctx, whole, stored, values, is_spread):
        values, decision = complex_call.decide(values)
    elif isinstance(decision := decide(ctx, whole, stored), UseKernel):
        values, decision = storage.realigned(ctx, spec, values, decision)
        storage.read_stacks_in_place(ctx, decision)
    if is_spread and isinstance(decision, UseKernel):
        if not (reason := partitioning.obstacle(ctx, spec.options)):
            use = storage.left_to_gather(ctx, spec, values, decision)
            return _lower_spread(Partitioned(ctx, spec, stored, use, in_place), values)
        decision = UseXla(reason)

    if _observe(ctx, spec, decision):
        return _lower_to_xla(ctx, *values, spec=spec)
    if isinstance(decision, UseZeros):
        return emit.zeros(ctx, spec.epilogue, spec.name(values).inputs)
    if isinstance(decision, UseXla):
        check_fallback(spec.options, decision.reason)
        epilogue = spec.epilogue and spec.epilogue.for_xla()
        return _lower_to_xla(ctx, *values, spec=replace(spec, epilogue=epilogue))
    if complex_call and decision.real_form:
        return complex_call.emit(ctx, values, decision.real_form)
    _check_fused(decision)
    return emit.kernel(ctx, spec, values, decision, in_place)


def _lower_spread(matmul: Partitioned, values: Values) -> Values:
    ctx, spec = matmul.ctx, matmul.spec
    if (records := dry_run.records.get()) is None:
        _check_fused(matmul.use)
        return matmul.lower(values)
    if not partitioning.is_explicit(ctx):
        _observe(ctx, spec, matmul.noted(matmul.use))
        return _lower_to_xla(ctx, *values, spec=spec)
    with dry_run.dry_run() as shards:
        results = matmul.lower(values)
    records += (x._replace(note=spec.note, decision=matmul.noted(x.decision)) for x in shards)
    return results


def _observe(ctx: Context, spec: Spec, decision: Decision) -> bool:
    """Records the decision if this is a dry run, and returns whether it is."""
    if (records := dry_run.records.get()) is not None:
        records.append(dry_run.Lowered(*emit.types_of(ctx, spec), spec.note, decision))
    return records is not None


def _check_fused(use: UseKernel) -> None:
    if isinstance(x := use.fusion, Unfused) and not x.is_best and use.options.fallback == "error":
        raise NotImplementedError(
            f"jaxgemm would leave this matmul's epilogue to XLA, because {x.reason}. "
            'Change the epilogue, or lift fallback="error" around it.'
        )
