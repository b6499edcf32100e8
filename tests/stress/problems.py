"""Random calls of the public API. A seed and a number give the same one anywhere."""

import contextlib
import math
import random
import time
from dataclasses import replace

import jaxgemm
from jaxgemm.kernels.tiny import TINY
from jaxgemm.select.choose import choose
from tests.kernels import epilogues
from tests.kernels.cases import FOUR_BITS, LAYOUTS, Case
from tests.kernels.choices import Unforced
from tests.kernels.expected import SPLITTING
from tests.kernels.forcing import forced
from tests.kernels.gathered import Gathered
from tests.kernels.operands import BROADCAST, INEXACT
from tests.kernels.symmetric import Symmetric
from tests.kernels.test_precisions import KINDS, kind
from tests.stress.backends import backend_for, kernels_lowered

_OPERATIONS = {
    "matmul": 8,
    "gemm": 2,
    "gated_matmul": 2,
    "ragged_dot": 3,
    "dot_general": 2,
    "einsum": 3,
}
_ROWS, _COLUMNS, _MATRICES = (1, BROADCAST), (BROADCAST, 1), (BROADCAST, BROADCAST)
_COMMON = [kind("bf16", "bf16"), kind("f16", "f16"), kind("f32", "f32")]
_KINDS = [
    *_COMMON * 6,
    *KINDS,
    kind("bf16", "f32"),
    kind("f16", "f32"),
    kind("bf16", "f16"),
    kind("f32", "f32", "highest"),
    kind("f32", "f32", "F32_F32_F32"),
    kind("f32", "f32", "F32_F32_F32"),
    kind("f64", "f64"),
    kind("e4m3", "bf16", blocks=(_MATRICES, _MATRICES)),
    kind("i8", "f32", blocks=(_ROWS, _COLUMNS)),
    kind("bf16*i8", "bf16", blocks=(None, _COLUMNS)),
]
_BATCHES = [((), ())] * 7 + [
    ((3,), (3,)),
    ((2, 3), (2, 3)),
    ((), (4,)),
    ((5,), ()),
    ((2, 1), (1, 3)),
    ((2, 2), (2,)),
]
# The most of M, N and K, and of the batch, and how often each form is drawn.
_FORMS = {
    (40, 40, 40, 1): 2,
    (TINY, TINY, TINY, 3000): 2,
    (300, 300, 700, 1): 8,
    (1200, 1200, 1200, 1): 5,
    (3200, 3200, 1500, 1): 0.5,
    (48, 3000, 2500, 1): 1.5,
    (3000, 48, 2500, 1): 1,
    (150, 150, 4000, 1): 1.5,
    (60_000, 8, 8, 1): 0.5,
    (8, 8, 60_000, 1): 0.5,
}
# They keep the reference quick.
_MOST_ELEMENTS, _MOST_PRODUCTS = 2**23, 2**33
_LONGEST_SHORT_SUM = 4096  # Sums in float16, and the product of two sums, are exact up to here.


def names(settings):
    return map(str, range(settings.start, settings.start + settings.count))


def check(name, settings):
    start, backend = time.process_time(), backend_for(settings)
    case = runnable(draw(settings.seed, int(name), is_small=settings.dry), backend)
    shapes = forced(_for_any_shape) if int(name) % 2 else contextlib.nullcontext()
    try:
        with kernels_lowered() as figures, shapes:
            case.check(backend)
    except Exception as error:
        error.add_note(repr(case))
        raise
    return figures | dict.fromkeys(_traits(case), 1) | {"CPU seconds": time.process_time() - start}


def _for_any_shape(problem, target, options):
    """Only long problems share kernels between shapes, and their references would take too long."""
    config = choose(problem, target, options)
    return config and replace(config, fixed_shape=False)


def runnable(case, backend):
    if case.kernel.config.family not in backend.target(None, None).families:
        case = _with(case, config=Unforced())
    if case.data == "normal" and any(case.kernel.blocks):
        with backend.options(case.kernel.config.family):
            (record,) = jaxgemm.explain(case.function, *case.arrays)
        if record.prepared:  # XLA rounds a scaled operand to 16 bits, which hold small integers.
            case = replace(case, data="integers")
    return case


def draw(seed, number, is_small=False):
    rng = random.Random(f"{seed} {number}")
    (operation,) = rng.choices([*_OPERATIONS], [*_OPERATIONS.values()])
    gradient = operation not in ("gemm", "gated_matmul") and rng.random() < 0.12
    types = rng.choice(_COMMON if gradient else [x for x in _KINDS if _takes(operation, x)])
    case = Case(types, 1, 1, 1, operation=operation, gradient=gradient)
    is_misaligned = not gradient and FOUR_BITS.isdisjoint(types.dtypes) and rng.random() < 0.12
    case = _with_shape(rng, case, is_small, is_misaligned)
    case = replace(case, epilogue=_epilogue(rng, case))
    if is_misaligned and case.epilogue not in ("two results", "remainder", *epilogues.REDUCING):
        case = replace(case, offsets=tuple(rng.choices([0, 1, 3, 4, 6], k=3)))
    if not any(case.kernel.blocks) and rng.random() < 0.05:
        case = replace(case, batch_invariant=True)
    if case.kernel.precision == "highest" and case.k >= 1024:
        case = replace(case, tries_three=rng.random() < 0.7)
    if _can_be_symmetric(case) and rng.random() < 0.5:
        side = min(case.m, case.n)
        case = Symmetric(**vars(case) | {"m": side, "n": side})
    if _can_be_gathered(case) and rng.random() < 0.5:
        case = Gathered.of(case, mode=rng.choice(["clip", "fill"]))
    return replace(
        _with(case, config=Unforced(rng.choice(_families(case)))),
        data=_data(rng, case),
        # Few SMs get the tiles, and the number of them for each block, that large problems get.
        clusters=rng.choice([0, 0, 4, 16]),
    )


def _with(case, **changes):
    return replace(case, kernel=replace(case.kernel, **changes))


def _can_be_symmetric(case):
    """The diagonal sums squares, which narrow sums and results could not hold."""
    types = case.kernel
    is_wide = types.out in ("bf16", "f32", "i32") and types.precision in (None, "highest")
    is_alike = "*" not in types.dtype and not any(types.blocks) and case.a_batch == case.b_batch
    is_plain = not case.gradient and case.epilogue not in epilogues.ROUNDED | epilogues.REDUCING
    return case.operation in ("matmul", "gemm") and is_wide and is_alike and is_plain


def _can_be_gathered(case):
    is_whole = FOUR_BITS.isdisjoint(case.kernel.dtypes[:1]) and not any(case.offsets)
    return case.operation == "ragged_dot" and is_whole


def _takes(operation, types):
    if operation == "gated_matmul":
        return (
            not any(types.blocks) and types.out in ("bf16", "f16", "f32") and "*" not in types.dtype
        )
    if operation == "gemm":
        return types.out in ("bf16", "f16", "f32")
    if operation == "ragged_dot":
        return types.dtype != "f64"
    return operation == "matmul" or not any(types.blocks)


def _with_shape(rng, case, is_small, is_misaligned):
    forms = [x for x in _FORMS if case.kernel.dtype != "f64" or sorted(x[:3])[1] <= TINY]
    ((*most, most_batch),) = rng.choices(forms, [_FORMS[x] for x in forms])
    if is_small:
        most, most_batch = [min(x, 200) for x in most], min(most_batch, 5)
    if case.kernel.precision or case.kernel.out == "f16" or case.operation == "gated_matmul":
        most[2] = min(most[2], _LONGEST_SHORT_SUM)
    # XLA hands over a misaligned slice only if its bytes are a multiple of 256.
    step = 32 if FOUR_BITS & {*case.kernel.dtypes} else rng.choice([1, 1, 8, 16, 64])
    step = 16 if is_misaligned else step
    m, n, k = (rng.randrange(step, x + 1, step) if x >= step else rng.randint(2, x) for x in most)
    if case.operation in ("matmul", "gemm", "gated_matmul") and rng.random() < 0.05:
        m, n, k = rng.choice([(1, n, k), (m, 1, k), (m, n, 1)])
    if case.kernel.precision == "highest" and most[2] in (700, 1200) and rng.random() < 0.6:
        k += 1024  # Three products need such a K.
    case = replace(case, m=m, n=n, k=max(k, 2 if case.operation == "einsum" else 1))
    stack = max(min(_MOST_ELEMENTS // (m * k + k * n + m * n), _MOST_PRODUCTS // (m * n * k)), 1)

    if case.operation == "ragged_dot":
        count = min(rng.choice([1, 2, 3, 8, 8, 40]), max(_MOST_ELEMENTS // (k * n), 2))
        ends = sorted(rng.choices(range(m + 1), k=count - 1))
        ends = [rng.choice([0, x, x, x]) for x in ends] + [rng.choice([m, m, m * 3 // 4, m + 9])]
        ends.sort()
        groups = tuple(end - start for start, end in zip([0, *ends], ends, strict=False))
        skipped = rng.choice([0, 0, rng.randint(1, m)])
        return _with(replace(case, groups=groups, skipped=skipped), layout=rng.choice(["NN", "NT"]))
    if most_batch > 1:
        batches = [((min(rng.randint(2, most_batch), stack),),) * 2]
    else:
        batches = [x for x in _BATCHES if math.prod(x[0]) * math.prod(x[1]) <= stack]
    if case.operation in ("dot_general", "einsum"):
        batches = [(a, b) for a, b in batches if a == b]
    else:
        case = _with(case, layout=rng.choice(LAYOUTS))
    a_batch, b_batch = rng.choice(batches)
    return replace(case, a_batch=a_batch, b_batch=b_batch)


def _epilogue(rng, case):
    if case.operation == "gemm":
        return rng.choice(["beta", "beta", "beta 0"])
    if case.operation == "gated_matmul":
        return rng.choice(["relu", "silu"])
    if case.operation in ("dot_general", "einsum") or case.gradient or case.kernel.dtype == "f64":
        return None
    of_floats = [*epilogues.ACTIVATIONS, *epilogues.ROUNDED, *epilogues.REDUCING] * (
        case.kernel.out in ("bf16", "f16", "f32")
    )
    return rng.choice([None, rng.choice([*epilogues.LINEAR, *of_floats])])


def _families(case):
    dtype, precision = case.kernel.dtype, case.kernel.precision
    cannot_split = (case.groups or case.batch_invariant) and precision in ("highest", *SPLITTING)
    if case.groups and "f32" in dtype and not precision and _may_be_exact(case):
        return [None]
    if precision == "F32_F32_F32" or dtype == "f64" or cannot_split:
        return [None, "simt"]
    has_simt = dtype == "f32" and precision in (None, "highest")
    return [None, None, "sm90", "sm80"] + ["simt"] * has_simt


def _may_be_exact(case):
    """Whether the product or a gradient is so thin that float32 stays off the tensor cores."""
    shortest, middle, longest = sorted((case.m, case.n, case.k))
    return shortest <= 2 or shortest * (middle + longest) <= 2048


def _data(rng, case):
    """Integers show a misplaced term, normal data a lost bit, and tainted data a stray read.
    Fading, huge and patchy data show the ends of what can be multiplied in parts."""
    dtype, out, precision = case.kernel.dtype, case.kernel.out, case.kernel.precision
    if case.gradient or out == "e5m2" or case.epilogue in epilogues.ROUNDED | epilogues.REDUCING:
        return "integers"
    if precision == "highest" and dtype == out == "f32" and not case.epilogue:
        return rng.choice(["integers", *INEXACT])
    may_taint = dtype in ("bf16", "f16", "f32") and not (case.epilogue or precision)
    return rng.choice(["integers", "integers", "normal", "tainted" if may_taint else "normal"])


def _traits(case):
    yield f"operation: {case.operation}{' gradient' * case.gradient}"
    yield f"dtype: {case.kernel.dtype}{' scaled' * any(case.kernel.blocks)}"
    yield f"precision: {case.kernel.precision or 'default'}"
    yield f"epilogue: {case.epilogue or 'none'}"
    yield f"data: {case.data}"
    yield f"tries three products: {case.tries_three}"
    is_general = case.operation in ("dot_general", "einsum")
    yield f"layout: {'shuffled axes' if is_general else case.kernel.layout}"
    if case.a_batch or case.b_batch:
        yield "layout: batched"
    if isinstance(case, Symmetric):
        yield "layout: symmetric"
    if isinstance(case, Gathered):
        yield "layout: gathered"
    if any(case.offsets):
        yield "layout: misaligned"
