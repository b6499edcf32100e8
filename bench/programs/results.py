"""What is measured of a program, and how it is shown."""

import functools
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from bench import output

_ON_8_BITS = "fp8", "int8", "flax-fp8"
_COMPARED = "accelerated", "matmul", "fused", "quantized", *_ON_8_BITS, "balanced", "pytorch"
# A program that takes this long in plain JAX is compared by wall time, and others by their kernels.
LONG_US = 2000
_PROFILE_ROWS = 25
_number = functools.partial(output.number, missing="-")


class Kernel(NamedTuple):
    name: str
    launches: int
    us: float  # The time of all its launches in one call.


@dataclass
class Side:
    xla_dots: int
    our_calls: int  # The calls of jaxgemm's kernels. One may do several dots.
    peak_bytes: int  # The size of the arguments, the results and the temporaries.
    scratch_bytes: int = 0  # The size of the temporaries.
    difference: float | None = None  # The largest of any array's differences in the check.
    worst_array: str | None = None
    wall_us: float | None = None
    wall_spread: float | None = None  # The range of the rounds, as a share of their median.
    gpu_us: float | None = None  # The sum of the kernels.
    kernels: list[Kernel] = field(default_factory=list)


@dataclass
class Result:
    name: str
    sides: dict[str, Side] = field(default_factory=dict)  # "plain" is the first.
    failure: str | None = None
    flops: int | None = None

    @property
    def is_long(self) -> bool:
        return "plain" in self.sides and (self.sides["plain"].wall_us or 0) >= LONG_US

    def us(self, side: str) -> float | None:
        """Returns the time by which the sides are compared."""
        if side not in self.sides:
            return None
        return self.sides[side].wall_us if self.is_long else self.sides[side].gpu_us

    def ratio(self, side: str) -> float | None:
        plain, ours = self.us("plain"), self.us(side)
        return plain / ours if plain and ours else None

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"ratios": {side: self.ratio(side) for side in list(self.sides)[1:]}}

    def fail(self, reason: str) -> None:
        self.failure = f"{self.failure}\n{reason}" if self.failure else reason

    def note(self, error: BaseException) -> None:
        self.fail("".join(traceback.format_exception(error, limit=-6)))

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(error)


def summary(result: Result) -> str:
    lines = [result.name]
    for name, side in result.sides.items():
        line = (
            f"{name:11} wall {_number(side.wall_us, ',.1f'):>9} µs "
            f"(spread {_number(side.wall_spread, '.1%')}), "
            f"kernels {_number(side.gpu_us, ',.1f')} µs, {side.peak_bytes / 2**20:,.0f} MiB "
            f"({side.scratch_bytes / 2**20:,.0f} of scratch), "
            f"{side.xla_dots} dots by XLA, {side.our_calls} by jaxgemm"
        )
        if name != "plain":
            line += f"\n{'':14}ratio {_number(result.ratio(name), '.3f')} by {_method(result)}"
        if side.worst_array:
            line += f", differs by {_number(side.difference, '.1e')} in {side.worst_array}"
        if result.flops and (us := result.us(name)):
            line += f", {result.flops / us / 1e6:.0f} TFLOP/s"
        lines.append(line)
    if result.failure:
        lines.append(f"FAILED: {result.failure:.3000}")
    return "\n  ".join(lines)


def profile(result: Result) -> str:
    lines: list[str] = []
    for name, side in result.sides.items():
        launches = sum(kernel.launches for kernel in side.kernels)
        lines += [f"  {name}: {launches} launches", "          µs  count"]
        costliest = side.kernels[:_PROFILE_ROWS]
        lines += [f"  {us:10.1f}  {count:5}  {kernel:.120}" for kernel, count, us in costliest]
    return "\n".join(lines)


def table(results: Sequence[Result]) -> output.Table:
    rows = []
    compared = [side for side in _COMPARED if any(side in x.sides for x in results)]
    for result in results:
        memory = dots = "-"
        if (plain := result.sides.get("plain")) and (ours := result.sides.get("accelerated")):
            memory = f"{plain.peak_bytes / 2**20:.0f} -> {ours.peak_bytes / 2**20:.0f}"
            dots = f"{plain.xla_dots} -> {ours.xla_dots}"
        ratios = (_number(result.ratio(side), ".3f") for side in compared)
        us, outcome = _number(result.us("plain"), ",.1f"), "FAILED" if result.failure else ""
        rows.append((result.name, us, _method(result), *ratios, memory, dots, outcome))
    header = ("program", "plain µs", "by", *compared, "peak MiB", "XLA's dots", "")
    return output.Table("The plain side's time over each other side's", header, rows)


def eight_bit_table(results: Sequence[Result]) -> output.Table:
    """Has a row for each side of the programs that train on 8 bits."""
    rows = [
        (
            result.name,
            name,
            _number(result.us(name), ",.1f"),
            _number(result.ratio(name), ".3f"),
            f"{side.peak_bytes / 2**20:.0f}",
            _number(side.difference, ".2%"),
        )
        for result in results
        if result.sides.keys() & _ON_8_BITS
        for name, side in result.sides.items()
    ]
    title = "Training on 8 bits. The error is against float32, or against plain if that has none"
    return output.Table(title, ("program", "side", "µs", "ratio", "peak MiB", "worst error"), rows)


def throughputs(results: Sequence[Result]) -> dict[str, tuple[float, float]]:
    """Returns the accelerated TFLOP/s, forward and backward, of each program whose forward pass ran
    too. The backward pass is charged with all that the gradients add."""
    costs = {x.name: (x.flops, us) for x in results if x.flops and (us := x.us("accelerated"))}
    found = {}
    for name, (flops, us) in costs.items():
        if forward := costs.get(f"{name}-forward"):
            found[name] = (
                forward[0] / forward[1] / 1e6,
                (flops - forward[0]) / (us - forward[1]) / 1e6,
            )
    return found


def throughput_table(results: Sequence[Result]) -> output.Table:
    rows = [(name, *(f"{x:.0f}" for x in both)) for name, both in throughputs(results).items()]
    return output.Table("TFLOP/s under accelerate", ("program", "forward", "backward"), rows)


def _method(result: Result) -> str:
    return "wall time" if result.is_long else "kernels"
