"""Estimates the time of each real form, with XLA's passes around it, and of XLA's complex dot."""

import math
from typing import NamedTuple

from jax import lax

from jaxgemm.dtypes import F32
from jaxgemm.kernels.config import Config
from jaxgemm.lowering.complex64.forms import Form, Product, forms
from jaxgemm.lowering.layout import Task, arrange
from jaxgemm.primitive.arithmetic import choose_arithmetic, is_highest
from jaxgemm.primitive.spec import Precision
from jaxgemm.problem import Problem
from jaxgemm.select import choose, exactness
from jaxgemm.settings import Options
from jaxgemm.target import Target

_LAUNCH_US = 2
_SHARE_OF_BANDWIDTH = 0.8
# XLA's dot is cuBLAS's, with TF32 below "highest". It reaches at most this share of TF32's peak.
# On Hopper, it has the speed of `mma.sync`.
_SHARE_OF_PEAK, _SHARE_ON_HOPPER = 0.9, 0.38
# A real form must win by this much.
_MARGIN_SHARE, _MARGIN_US = 0.05, 4
# Below this side, cuBLAS may have exact kernels on the CUDA cores, and memory sets the time.
_THINNEST = 32


class Estimate(NamedTuple):
    form: Form
    problem: Problem
    config: Config
    us: float
    copied_bytes: int  # XLA's passes write these.


def fastest(product: Product, target: Target, options: Options) -> Estimate | None:
    """Returns the fastest form that a kernel covers, or the first if no size may have a say."""
    found = [x for form in forms(product) if (x := _estimate(product, form, target, options))]
    return min(found[:1] if options.batch_invariant else found, key=lambda x: x.us, default=None)


def objection(product: Product, us: float, target: Target) -> str | None:
    """Says why XLA should keep a product whose real form takes this long, if it should."""
    if min(product.sides) < _THINNEST:
        return "its complex matrices are thin or small, and XLA is as fast and may be more exact"
    if us * (1 + _MARGIN_SHARE) + _MARGIN_US > _xla_us(product, target):
        return "XLA's complex dot is estimated to be as fast at this shape"
    return None


def real_precision(product: Product, options: Options) -> Precision:
    """Keeps float32 where a real product of the complex one's shape would."""
    is_exact = exactness.is_thin_or_small(*product.sides) and not options.batch_invariant
    return (lax.Precision.HIGHEST,) * 2 if is_exact else product.precision


def pass_us(nbytes: int, target: Target) -> float:
    """Returns the time of a pass that reads and writes so many bytes in all."""
    return _LAUNCH_US + nbytes / (_SHARE_OF_BANDWIDTH * target.bytes_per_us)


def _estimate(product: Product, form: Form, target: Target, options: Options) -> Estimate | None:
    contraction, precision = form.contraction, real_precision(product, options)
    k = contraction.k(form.shape(contraction.lhs))
    arithmetic = choose_arithmetic(form.dtypes[0], form.dtypes[1], F32, precision, k, target)
    assert not isinstance(arithmetic, str)
    found = arrange(Task(contraction, form.sizes, form.orders, arithmetic, F32, options=options))
    if (best := choose.fastest(found.problem, target, options)) is None:
        return None
    passes = []  # Each has the bytes that it reads, and those that it writes.
    for i, is_moved in enumerate(form.moved(found.axis_orders)):
        nbytes = F32.itemsize * math.prod(form.shape(contraction.arrays[i]))
        if i in form.expansions or (*form.dtypes, F32)[i] != F32:
            passes.append((product.nbytes[i], nbytes))
        if is_moved:
            passes.append((nbytes, nbytes))
    config, us = best
    us = max(us, (found.problem.read_bytes + found.problem.written_bytes) / target.bytes_per_us)
    us += sum(pass_us(sum(x), target) for x in passes)
    return Estimate(form, found.problem, config, us, sum(written for _, written in passes))


def _xla_us(product: Product, target: Target) -> float:
    """XLA makes a real factor complex, and computes both parts where one is wanted."""
    share = _SHARE_ON_HOPPER if target.default_family == "sm90" else _SHARE_OF_PEAK
    rate = share * target.sm_flops_per_us / 2
    if is_highest(product.precision):
        rate = target.cublas_fma_flops_per_us
    flops = 8 * product.size(tuple(product.sizes))
    return max(flops / (rate * target.sm_count), sum(product.nbytes) / target.bytes_per_us)
