"""Times the pass that quantizes an array to 8 bits, beside plain JAX.

The bandwidth counts one read of the array and one write of each form. A scale that spans a whole
axis needs a second read, which is not counted.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench import machine
from bench.output import Table
from jaxgemm.dtypes import BF16, E4M3, F32, INT8
from jaxgemm.epilogue.forms import Form
from jaxgemm.primitive import quantizing
from jaxgemm.problem import ceil_div
from jaxgemm.runtime import timing
from jaxgemm.runtime.launch import TARGET
from jaxgemm.target import MIB

Arrays = list[jax.Array]

_ROTATION_BYTES = 256 * MIB  # This is several times any card's L2.
_MOST_DIFFERING = 1e-2  # XLA divides less exactly, which tips a few values that lie near a tie.
_FORMS = {
    "1x128": Form((1, 128)),
    "128x1": Form((128, 1), transposed=True),
    "rows": Form((1, None)),
    "columns": Form((None, 1), transposed=True),
    "128x128": Form((128, 128)),
}


class Row(NamedTuple):
    shape: tuple[int, int]
    forms: tuple[str, ...]
    stored: np.dtype = BF16  # It is cast to bfloat16 first.


ROWS: Sequence[Row] = (
    Row((8192, 2048), ("1x128",)),
    Row((8192, 2048), ("1x128", "128x1")),
    Row((8192, 2048), ("1x128", "columns")),
    Row((8192, 14336), ("1x128",)),
    Row((8192, 14336), ("128x1",)),
    Row((8192, 14336), ("1x128", "128x1")),
    Row((8191, 14335), ("1x128", "128x1")),
    Row((4096, 14336), ("128x128",)),
    Row((4096, 14336), ("rows",), F32),
    Row((4096, 14336), ("rows", "columns"), F32),
)


def report() -> Iterator[Table]:
    machine.announce()
    header = ("Array", "Forms", "XLA µs", "ours µs", "ratio", "GB/s", "of peak")
    for dtype in (E4M3, INT8) if machine.card().multiplies_float8 else (INT8,):
        yield Table(f"Quantizing to {dtype}", header, [_measured(row, dtype) for row in ROWS])


def _measured(row: Row, dtype: np.dtype) -> list[str]:
    x = jax.random.normal(jax.random.key(0), row.shape, row.stored)
    copies = [(x + i,) for i in range(ceil_div(_ROTATION_BYTES, x.nbytes))]
    forms = [_FORMS[name] for name in row.forms]
    plain, ours = (
        _compiled(partial(way, dtype=dtype, forms=forms), x)
        for way in (quantizing.reference, quantizing.bind)
    )
    _check(ours, plain, x)
    calls = [timing.Call(fn, *copies) for fn in (plain, ours)]
    plain_us, us = timing.compare_us(calls, rounds=6, calls=10)
    rate = (x.nbytes + sum(y.nbytes for y in ours(x))) / us
    array = f"{row.shape[0]}x{row.shape[1]} {row.stored}"
    figures = f"{plain_us:.1f}", f"{us:.1f}", f"{plain_us / us:.2f}", f"{rate / 1e3:.0f}"
    return [array, " + ".join(row.forms), *figures, f"{rate / machine.card().bytes_per_us:.0%}"]


def _compiled(quantize: Callable[[jax.Array], Arrays], x: jax.Array) -> jax.stages.Compiled:
    """XLA would otherwise skip the cast, and so give other values."""
    lowered = jax.jit(lambda x: quantize(x.astype(BF16))).lower(x)
    return lowered.compile({"xla_allow_excess_precision": False})


def _check(ours: jax.stages.Compiled, plain: jax.stages.Compiled, x: jax.Array) -> None:
    if TARGET not in (ours.as_text() or ""):
        raise SystemExit(f"An array of shape {x.shape} was left to XLA.")
    if any(jnp.mean(y != z) > _MOST_DIFFERING for y, z in zip(ours(x), plain(x), strict=True)):
        raise SystemExit(f"An array of shape {x.shape} was quantized wrongly.")
