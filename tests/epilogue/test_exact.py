"""The operations that have one right answer, against XLA."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxgemm.dtypes import ELEMENT_TYPES, HALVES
from tests.epilogue import numbers
from tests.epilogue.harness import Case, Suite

DTYPES = [np.dtype(name) for name in ELEMENT_TYPES]
INTEGERS = [dtype for dtype in DTYPES if dtype.kind in "iu"]
NARROW = [dtype for dtype in DTYPES if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4]
COMPARISONS = (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)

# XLA's CPU flushes subnormals, so these neither are nor give any.
EDGES = np.float32([0.49999997, 0.5, 1, 1.5, 2.5, 127.5, 300, 2**23 + 1, 2**31, 2**32, 3e38])
FLOATS = np.concatenate([numbers.SPECIAL, EDGES, -EDGES])


def integers(dtype):
    info = np.iinfo(dtype)
    counts = [0, 1, 2, 3, 7, 100, info.bits - 1, info.bits, 33, -1, -2, -7]
    return np.array([*counts, info.min, info.max, 0x12345678]).astype(dtype)


def ties(dtype):
    """Values of a narrow float, the points halfway between them, and the floats next to those."""
    step = 1 if dtype.itemsize == 1 else 97
    bits = np.arange(0, 2 ** (8 * dtype.itemsize), step).astype(f"u{dtype.itemsize}")
    with np.errstate(all="ignore"):
        values = np.append(bits.view(dtype).astype(np.float32), float(jnp.finfo(dtype).max))
        halfway = np.float32(values + np.copysign(numbers.ulp(values, dtype) / 2, values))
    beside = [np.nextafter(halfway, np.float32(side)) for side in (-np.inf, np.inf)]
    values = np.concatenate([values, halfway, *beside], dtype=np.float32)
    return np.concatenate([FLOATS, values[~(abs(values) < numbers.FLUSHED)]])


def of_operands(function, *operands):
    """A case that ignores its product."""
    product = np.zeros(operands[0].shape, np.float32)
    return Case(lambda _, *xs: function(*xs), (product, *operands))


def applying(*functions):
    return lambda *xs: [function(*xs) for function in functions]


def casts(x):
    return [x.astype(dtype) for dtype in DTYPES if dtype not in NARROW]


def rounded(x, dtype):
    """Through the bits, because XLA may skip a pair of casts."""
    return lax.bitcast_convert_type(x.astype(dtype), f"u{dtype.itemsize}").view(dtype).astype("f4")


def narrow_floats():
    for dtype in NARROW:
        yield f"round to {dtype}", Case(lambda x, dtype=dtype: rounded(x, dtype), (ties(dtype),))
        with np.errstate(all="ignore"):
            values = ties(dtype).astype(dtype)
        yield f"read {dtype}", of_operands(lambda x: x.astype(np.float32), values)


def halves():
    """Each operation on its own, as XLA too rounds a program's results."""
    binary = applying(lax.add, lax.sub, lax.mul, lax.div, lax.max, lax.min, *COMPARISONS)
    unary = applying(lax.neg, lax.abs, lax.square)
    for dtype in HALVES:
        edges = [3, 7, 30, 0.3, 65504] + [2**-24, 3 * 2**-24, 2**-14] * (dtype == jnp.float16)
        with np.errstate(all="ignore"):
            values = np.concatenate([FLOATS[abs(FLOATS) != EDGES[-1]], edges]).astype(dtype)
        yield f"binary {dtype}", of_operands(bits_of(binary), *numbers.all_pairs(values))
        yield f"unary {dtype}", of_operands(bits_of(unary), values)


def bits_of(function):
    """The function with its 16-bit results widened, so that the functor rounds them."""
    return lambda *xs: [y if y.dtype == bool else rounded(y, y.dtype) for y in function(*xs)]


def integer_cases():
    shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
    logic = (lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor)
    arithmetic = (lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min)
    binary = applying(*arithmetic, *shifts)
    counts = (lax.population_count, lax.clz)
    unary = applying(lax.neg, jnp.abs, lax.sign, lax.bitwise_not, *counts, lambda x: x**3, casts)
    for dtype in INTEGERS:
        pairs = numbers.all_pairs(integers(dtype))
        yield f"binary {dtype}", of_operands(binary, *pairs)
        if dtype.name in ("int8", "uint32"):  # These are C++'s own operators.
            yield f"logic {dtype}", of_operands(applying(*logic, *COMPARISONS), *pairs)
        yield f"unary {dtype}", of_operands(unary, integers(dtype))


def literals(x):
    payload = np.uint32(0x7FC12345).view(np.float32)
    floats = np.float32([-0.0, -np.inf, payload, 1e-45, 0.1, 1 / 3, 2**24, np.finfo("f4").max])
    words = [np.int8(-128), np.int32(-(2**31)), np.uint32(2**32 - 1), True]
    return [jnp.full(x.shape, value) for value in (*floats, *words)]


def rounding(method):
    return lambda x: lax.round(x, method)


ROUNDINGS = (lax.floor, lax.ceil, *map(rounding, lax.RoundingMethod))
WHOLE = np.arange(1, 513, dtype=np.float32)
SQUARES = (1 + WHOLE / 2**13) ** 2
INDEX = np.arange(FLOATS.size, dtype=np.int32) % 3

CASES = {
    "unary float": Case(
        applying(lax.neg, lax.abs, lax.sign, lax.square, lax.is_finite, *ROUNDINGS, casts),
        (FLOATS,),
    ),
    "binary float": Case(
        applying(lax.add, lax.sub, lax.mul, lax.max, lax.min, *COMPARISONS),
        numbers.all_pairs(FLOATS),
        products=2,
    ),
    "bool": of_operands(
        applying(jnp.logical_and, jnp.logical_or, jnp.logical_xor, lax.max, lax.min, *COMPARISONS),
        *numbers.all_pairs(np.array([False, True])),
    ),
    "unary bool": of_operands(applying(jnp.logical_not, casts), np.array([False, True])),
    "one condition twice": Case(
        lambda x: [jnp.where(above := x > 1, x, -1), jnp.where(above, 2, x)], (FLOATS,)
    ),
    "where and clip": Case(
        lambda x: [jnp.where(x > 1, x, -1), jnp.clip(x, -1, 2), lax.clamp(-1.0, x, 2.0)], (FLOATS,)
    ),
    "select of three": Case(lambda x, i: lax.select_n(i, x, -x, x + 1), (FLOATS, INDEX)),
    "bitcast": Case(lambda x: (x.view(np.int32) & -0x10000).view(np.float32), (FLOATS,)),
    "reduce_precision": Case(
        lambda x: [lax.reduce_precision(x, 8, bits) for bits in (7, 23)],
        (ties(np.dtype(jnp.bfloat16)),),
    ),
    "integer to narrow float": of_operands(lambda i: rounded(i, NARROW[0]), integers(np.int16)),
    "literals": Case(literals, (FLOATS,)),
    "integer powers": Case(lambda x: [x**n for n in (0, 1, 2, 3, 5, 6)], (WHOLE[:12],)),
    "products in sums": Case(lambda x: [x * x + 1, 3 - x * 5, x * 7 - x], (WHOLE,)),
    **dict(narrow_floats()),
    **dict(halves()),
    **dict(integer_cases()),
}
if hasattr(lax, "polynomial_p"):
    CASES["polynomial"] = Case(lambda x: jnp.polyval(np.float32([2, -3, 5]), x), (WHOLE,))
if hasattr(lax, "fmuladd_p"):
    CASES["fma"] = Case(lambda x: [lax.fma(x, x, -x), lax.fmuladd(x, x, -x)], (WHOLE,))

# These are approximate in general, and XLA's may be so even here.
KNOWN = {
    "quotients": (lambda x: (x * x) / x, WHOLE, WHOLE),
    "roots": (lambda x: jnp.sqrt(x * x), WHOLE, WHOLE),
    "negative powers": (lambda x: x**-2, 2 ** WHOLE[:30], 0.25 ** WHOLE[:30]),
    "powers of two": (jnp.exp2, WHOLE[:250] - 125, 2.0 ** (WHOLE[:250] - 125)),
    "normal powers of two": (
        lambda x: jnp.where(x < -126, 0, jnp.exp2(x)),
        -2 * WHOLE[:250] - 1,
        np.where(WHOLE[:250] < 63, 0.25 ** WHOLE[:250] / 2, 0),
    ),
    "a step keeps its argument precise": (
        lambda x: jnp.floor(x / 41).astype(jnp.bfloat16),
        41 * WHOLE,
        WHOLE,
    ),
    "so does a comparison": (
        lambda x: jnp.where((x * x) / x == x, x, 0).astype(jnp.float16),
        WHOLE,
        WHOLE,
    ),
    "so does a sign": (lambda x: jnp.sign((x * x) / x - x).astype(jnp.float16), WHOLE, 0 * WHOLE),
    "a cast in the middle rounds": (
        lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
        WHOLE,
        WHOLE.astype(jnp.bfloat16),
    ),
    "a final cast is left to the store": (lambda x: x.astype(jnp.bfloat16), WHOLE, WHOLE),
    "arithmetic in 16 bits rounds": (
        lambda x: (x.astype(jnp.float16) * 257).astype(jnp.float32),
        WHOLE[:250],
        (WHOLE[:250] * 257).astype(jnp.float16),
    ),
    "a product and a sum round apart": (lambda x: x * x - 1, 1 + WHOLE / 2**13, SQUARES - 1),
    "also before a cast": (
        lambda x: (x * x - 1).astype(jnp.bfloat16),
        1 + WHOLE / 2**13,
        SQUARES - 1,
    ),
    "literal factors stay apart": (lambda x: x * 1e30 * 1e-30, WHOLE * 1e10, WHOLE * np.inf),
    "8 bits round between two of 16": (
        lambda x: x.astype(jnp.bfloat16).astype(jnp.float8_e5m2).astype(jnp.bfloat16).astype("f4"),
        WHOLE[:256],
        WHOLE[:256].astype(jnp.float8_e5m2),
    ),
}

SUITE = Suite(CASES)
KNOWN_SUITE = Suite({name: Case(function, (x,)) for name, (function, x, _) in KNOWN.items()})


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_same_as_xla(device, name):
    for actual, expected in zip(SUITE.run(device)[name], SUITE.on_xla[name], strict=True):
        numbers.assert_same(actual, expected, CASES[name].arguments)


@pytest.mark.slow
def test_literals_keep_their_bits(device):
    pairs = zip(SUITE.run(device)["literals"], SUITE.on_xla["literals"], strict=True)
    assert all(actual.tobytes() == expected.tobytes() for actual, expected in pairs)


@pytest.mark.parametrize("name", KNOWN)
def test_known_answer(device, name):
    _, x, expected = KNOWN[name]
    numbers.assert_same(*KNOWN_SUITE.run(device)[name], expected, [x])
