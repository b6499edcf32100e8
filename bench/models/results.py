"""What is measured of a model, and how it is shown."""

from dataclasses import dataclass, field

MEMORY_BAR = 1.1
_PROFILE_ROWS = 25


@dataclass
class Side:
    xla_dots: int
    peak_bytes: int  # Of the arguments, the results and the temporaries.
    wall_us: float | None = None
    gpu_us: float | None = None  # None if the profiler missed kernels.
    kernels: list[tuple[str, int, float]] = field(default_factory=list)  # Name, count, total µs.


@dataclass
class Difference:
    """Between the two sides' results: relative, and in the Euclidean norm."""

    case: str
    loss: float | None
    worst: float  # Of the gradients, or of the logits.
    worst_array: str


@dataclass
class Result:
    name: str
    bar: float
    sides: list[Side] = field(default_factory=list)  # Plain, then accelerated.
    differences: list[Difference] = field(default_factory=list)
    failure: str | None = None


def summary(result: Result) -> str:
    lines = [result.name]
    if result.sides:
        lines += _comparison(result, *result.sides)
    for x in result.differences:
        loss = "" if x.loss is None else f"{x.loss:.1e} in the loss, at worst "
        lines.append(f"difference   {x.case}: {loss}{x.worst:.1e} in {x.worst_array}")
    if result.failure:
        lines.append(f"FAILED: {result.failure}")
    return "\n  ".join(lines)


def profile(result: Result) -> str:
    lines: list[str] = []
    for name, side in zip(("plain", "accelerated"), result.sides, strict=False):
        launches = sum(count for _, count, _ in side.kernels)
        total = sum(us for _, _, us in side.kernels)
        lines += [f"  {name}: {launches} launches in {total:,.1f} µs", "          µs  count"]
        costliest = side.kernels[:_PROFILE_ROWS]
        lines += [f"  {us:10.1f}  {count:5}  {kernel:.120}" for kernel, count, us in costliest]
    return "\n".join(lines)


def _comparison(result: Result, plain: Side, ours: Side) -> list[str]:
    lines: list[str] = []
    times = {"GPU time ": (plain.gpu_us, ours.gpu_us), "wall time": (plain.wall_us, ours.wall_us)}
    for name, (before, after) in times.items():
        if before and after:
            ratio = before / after
            verdict = "" if lines else _verdict(ratio > result.bar, result.bar)
            lines.append(f"{name}    {before:,.1f} -> {after:,.1f} µs, ratio {ratio:.3f}{verdict}")
    if lines and not (plain.gpu_us and ours.gpu_us):
        lines.append("GPU time     unknown, as the profiler missed kernels")
    growth = ours.peak_bytes / plain.peak_bytes
    return [
        *lines,
        f"peak memory  {plain.peak_bytes / 2**20:,.0f} -> {ours.peak_bytes / 2**20:,.0f} MiB, "
        f"{growth:.3f} times{_verdict(growth <= MEMORY_BAR, MEMORY_BAR)}",
        f"dots         {plain.xla_dots - ours.xla_dots} of {plain.xla_dots} on jaxgemm's kernels",
    ]


def _verdict(is_met: bool, bar: float) -> str:
    return f" (bar {bar:g}: {'met' if is_met else 'MISSED'})"
