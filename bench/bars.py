"""The speeds that jaxgemm's developers hold it to on an H100. Only `--check` applies them."""

from collections.abc import Iterator, Sequence

from bench.groups import groups
from bench.programs import catalogue
from bench.programs.results import Result, throughputs
from bench.results import Run, summarize

# The least ratio of each row of a group, in the group's order. A row with 0 has no bar.
_ROWS = {
    "large": (*[0.99] * 10, 0.98, 0.98),
    "sm80": (*[0.64] * 4, *[0.58] * 4),
    "small": (1.3, 1.0, 1.0, 1.0),
    "decode": (0.98,) * 6,
    "deep": (1.2, 1.0),
    "odd": (3.2, 3.5, 2.3, 2.1),
    "batch": (0.98,) * 5,
    "waves": (1.0,) * 3,
    "stores": (1.0,) * 7,
    "fused": (1.55, 1.55, 2.0, 1.35, 1.10, 1.07, 1.35, 1.2),
    "f32": (0.97, 0.97, 1.3, 1.8, 0.93, 1.15, 1.3),
    "complex": (2.2, 0, 3.3),
    "symmetric": (1.6, *[0] * 4),
    "tiny": (2.5, 2.0, 1.9, 1.5, 1.1, 1.1, 1.1),
    "quantized": (1.03, 1.35, 0.98, 1.35, 1.0, 1.25, 1.05, 5.5, 1.0, *[0] * 8),
    "ragged": (6.5, 48, 2.3, *[0] * 3, *[0.8] * 4, *[0] * 8),
}
_MEANS = {"large": 1.0, "decode": 1.04, "ragged": 1.03, "sweep": 1.45}
_SWEEP_BAR, _SWEEP_US = 0.97, 5  # The bar holds for each shape whose baseline takes longer.
_MOST_SWEEP_LOSSES = 5  # This many shapes in all may be below that bar.
_SUSTAINED_BAR = 1.0
# The least ratio of a program's quantized side. A program that is not listed has no bar.
_QUANTIZED = {
    "int4-decode": 2.2,
    "int4-scan-decode": 2.1,
    "fp8-decode": 1.55,
    "int8-decode": 1.55,
    "mxfp4-decode": 2.3,
    **{name: 0.95 for name in catalogue.GROUPS["quantized"] if name.endswith("prefill")},
}
# The least ratio of a program's fp8 side. No side on 8 bits may need more memory than plain.
_FP8 = {"swiglu-1024": 1.35, "swiglu-2048": 1.42, "swiglu-4096": 1.58, "llama-1b-fp8": 1.28}
_LAYER_US, _LAYER_SCRATCH_BYTES = 6800, 3 * 2**29  # These are for `experts-*`, on an H200.
# SonicMoE's published TFLOP/s, forward and backward, and the share of them to reach.
_SONIC = {
    "sonic-1": (365, 405),
    "sonic-2": (465, 465),
    "sonic-3": (500, 510),
    "sonic-4": (555, 555),
}
_SONIC_SHARE = 0.95


def program_misses(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        for side, bars in (("quantized", _QUANTIZED), ("fp8", _FP8)):
            ratio, bar = result.ratio(side), bars.get(result.name, 0)
            if ratio and ratio < bar:
                yield f"MISSED {result.name}: {ratio:.3f}, for a bar of {bar}"
        for side in filter(result.sides.__contains__, ("fp8", "int8")):
            if (share := result.sides[side].peak_bytes / result.sides["plain"].peak_bytes) > 1:
                yield f"MISSED {result.name}: {side} needs {share:.3f} of plain's memory"
        if result.name.startswith("experts-") and (us := result.us("accelerated")):
            if us > _LAYER_US:
                yield f"MISSED {result.name}: {us:.0f} µs, for a bar of {_LAYER_US}"
            if (nbytes := result.sides["accelerated"].scratch_bytes) > _LAYER_SCRATCH_BYTES:
                yield f"MISSED {result.name}: {nbytes / 2**30:.2f} GiB of scratch"
    for name, found in throughputs(results).items():
        for way, ours, theirs in zip(
            ("forward", "backward"), found, _SONIC.get(name, ()), strict=False
        ):
            if ours < _SONIC_SHARE * theirs:
                yield f"MISSED {name} {way}: {ours:.0f} TFLOP/s, beside SonicMoE's {theirs}"


def misses(run: Run) -> Iterator[str]:
    """Yields a message for each ratio below its bar. A mean counts only if all its rows ran."""
    for name, results in run.by_group().items():
        bars = dict(zip(groups()[name].rows, _ROWS[name], strict=True)) if name in _ROWS else {}
        for result in results:
            is_long_sweep = name == "sweep" and (result.baseline_us or 0) > _SWEEP_US
            bar = _SWEEP_BAR if is_long_sweep else bars.get(result.row, 0)
            if result.ratio and result.ratio < bar:
                yield f"MISSED {name} {result.row}: {result.ratio:.3f}, for a bar of {bar}"
            if (ratio := result.sustained_ratio) and ratio < _SUSTAINED_BAR:
                yield f"MISSED {name} {result.row}: {ratio:.3f}, for a bar of {_SUSTAINED_BAR}"
        losses = sum((result.ratio or 1) < _SWEEP_BAR for result in results)
        if name == "sweep" and losses > _MOST_SWEEP_LOSSES:
            yield f"MISSED sweep: {losses} below {_SWEEP_BAR}, for a bar of {_MOST_SWEEP_LOSSES}"
        summary = summarize(name, results)
        if summary.mean and summary.timed >= summary.rows and summary.mean < _MEANS.get(name, 0):
            yield f"MISSED the mean of {name}: {summary.mean:.3f}, for a bar of {_MEANS[name]}"
