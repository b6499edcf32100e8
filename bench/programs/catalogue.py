"""The programs' names and groups. A program's libraries are imported only when it is built."""

import pkgutil
from collections.abc import Iterable

from bench.programs.program import Program

# Each program's module in `steps`, and the function there that builds it.
GROUPS = {
    "common": {
        "llama-1b": "scanned:llama_1b",
        "qwen-lora": "scanned:qwen_lora",
        "vit": "vit:vit",
        "fp8-mlp": "fp8:fp8_mlp",
        "pinn": "pinn:pinn",
        "ppo": "ppo:ppo",
        "muon": "muon:muon",
        "nearest": "neighbours:nearest",
    },
    "models": {
        "gpt2": "models:gpt2",
        "moe": "models:mixture",
        "llama": "models:dense",
        "llama-decode": "models:decoding",
    },
    "loss": {
        "gpt2-head": "loss_head:gpt2",
        "llama-head": "loss_head:llama",
        "qwen-head": "loss_head:qwen",
    },
    "quantized": {
        f"{weights}-{phase}": f"quantized:{weights}_{phase}".replace("-", "_")
        for phase in ("decode", "prefill")
        for weights in ("int4", "int4-scan", "fp8", "int8", "nvfp4", "mxfp4")
    },
    "8-bit": {
        **{f"swiglu-{width}": f"eight_bits:swiglu_{width}" for width in (1024, 2048, 4096)},
        "swiglu-unaligned": "eight_bits:swiglu_unaligned",
        "llama-1b-fp8": "eight_bits:llama_1b",
        "mixtral-fp8": "eight_bits:mixtral",
    },
    "experts": {
        "experts-added": "experts:added",
        "experts-unsorted": "experts:unsorted",
        **{
            f"sonic-{number}{part}": f"experts:sonic_{number}{part}".replace("-", "_")
            for number in range(1, 5)
            for part in ("-forward", "")
        },
    },
    "awkward": {
        "offset-weight": "awkward:offset_weight",
        "raveled-mlp": "awkward:raveled_mlp",
        "weight-columns": "awkward:weight_columns",
        "fp8-scaled": "awkward:fp8_scaled",
        "fp8-unscaled": "awkward:fp8_unscaled",
        "highest-rbf": "awkward:highest_rbf",
        "highest-softmax": "awkward:highest_softmax",
        "kernel-sum": "awkward:kernel_sum",
        "narrow-mlp": "awkward:narrow_mlp",
        "scanned-attention": "awkward:scanned_attention",
    },
    "fields": {
        "dit": "dit:dit",
        "mamba": "mamba:mamba",
        "graph-network": "graph_network:graph_network",
        "dlrm": "dlrm:dlrm",
        "kalman": "kalman:kalman",
        "neural-ode": "neural_ode:neural_ode",
        "dmrg": "dmrg:dmrg",
        "gaussian-process": "gaussian_process:gaussian_process",
        "lstm": "lstm:lstm",
        "hmc": "hmc:hmc",
    },
}
PROGRAMS = {name: place for group in GROUPS.values() for name, place in group.items()}


def build(name: str, tiny: bool = False) -> Program:
    return pkgutil.resolve_name(f"bench.programs.steps.{PROGRAMS[name]}")(tiny)


def expand(names: Iterable[str]) -> list[str]:
    """Returns the programs that these names of programs and groups stand for, each once."""
    return list(dict.fromkeys(each for name in names for each in GROUPS.get(name, [name])))
