"""The winners of `autotune`, in one JSON file for each model of GPU.

    {"format": "jaxgemm-tuning", "version": 1, "gpu": <name>, "winners": {<key>: <config's fields>}}

Users keep these files, so `key` is frozen, a config's new fields need defaults, and no config
leaves a `CONFIGS`.
"""

import fcntl
import functools
import hashlib
import json
import re
import warnings
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jaxgemm.kernels import direct, simt, sm80, tiny
from jaxgemm.kernels.config import Config
from jaxgemm.problem import Algorithm, Fusion, Matrix, Problem
from jaxgemm.runtime import cache, files
from jaxgemm.select.table import CONFIGS
from jaxgemm.target import FAMILIES, Target

_FORMAT, _VERSION = "jaxgemm-tuning", 1

Winners = dict[str, Config]


def key(problem: Problem, family: str, batch_invariant: bool) -> str:
    def describe(x: Matrix) -> str:
        sizes = "x".join(map(str, (*x.stack, x.rows, x.columns)))
        return f"{x.dtype} {sizes} by {','.join(map(str, x.strides))}"

    kind = f"{family} invariant" if batch_invariant else family
    suffix = _describe_fusion(problem.fusion) if problem.fusion else []
    if problem.algorithm != Algorithm.FASTEST:
        suffix.append(problem.algorithm)
    if problem.groups:
        suffix.append(f"{problem.groups.count} groups of {problem.groups.along}")
    for name, x in zip("ab", problem.scales, strict=True):
        if x is not None:
            strides = ",".join(map(str, (*x.batch_strides, x.row_stride, x.depth_stride)))
            suffix.append(f"{name} scaled {x.dtype} {x.block_rows}x{x.block_depth} by {strides}")
    return "; ".join([kind, *map(describe, (problem.a, problem.b, problem.out)), *suffix])


def _describe_fusion(fusion: Fusion) -> list[str]:
    digest = hashlib.sha256(fusion.functor.source.encode()).hexdigest()[:16]
    inputs = [
        f"{x.dtype} by {','.join(map(str, (*x.batch_strides, x.row_stride, x.column_stride)))}"
        for x in fusion.inputs
    ]
    return [f"{digest} of {fusion.products} to {','.join(map(str, fusion.dtypes))}", *inputs]


def path(target: Target) -> Path:
    return cache.directory() / "tuning" / f"{re.sub('[^a-z0-9]+', '-', target.name.lower())}.json"


def winners(target: Target) -> Winners:
    return _known(path(target), target.name)


def save(target: Target, name: str, config: Config) -> None:
    """Adds a winner for this process and, if the file allows, for later ones."""
    winners(target)[name] = config
    file = path(target)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Others may have saved since this process read.
            merged = _read(file, target.name) | {name: config}
            entries = {name: _fields(merged[name]) for name in sorted(merged)}
            content = {
                "format": _FORMAT,
                "version": _VERSION,
                "gpu": target.name,
                "winners": entries,
            }
            files.publish(file, json.dumps(content, indent=1).encode())
    except (OSError, ValueError) as error:
        warnings.warn(
            f"jaxgemm leaves {file} as it is ({error}), so only this process has the results of "
            "autotune. Move the file away, or set JAXGEMM_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )


@functools.cache
def _known(file: Path, gpu: str) -> Winners:
    try:
        return _read(file, gpu)
    except (OSError, ValueError) as error:
        warnings.warn(
            f"jaxgemm ignores the tuning file {file} ({error}). Move it away and tune again.",
            stacklevel=1,
        )
        return {}


def _read(file: Path, gpu: str) -> Winners:
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from error
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError("it is not one of jaxgemm's tuning files")
    if (version := content.get("version")) != _VERSION:
        raise ValueError(f"it has version {version}, and this jaxgemm reads version {_VERSION}")
    if content.get("gpu") != gpu:
        raise ValueError(f"it is for {content.get('gpu')}, not {gpu}")
    if not isinstance(entries := content.get("winners"), dict):
        raise ValueError("it has no table of winners")
    return {name: _config(name, fields) for name, fields in entries.items()}


def _fields(config: Config) -> dict[str, Any]:
    """`fixed_shape` follows from the problem, and is not tuned."""
    return {key: value for key, value in asdict(config).items() if key != "fixed_shape"}


def _config(name: str, fields: Any) -> Config:
    """Fields end up in CUDA source, so they only pick among the configs that jaxgemm ships."""
    family = re.split("[ ;]", name)[0]
    if family in FAMILIES and isinstance(fields, dict):
        choices: dict[str, Any] = {
            choice: fields.get(choice) for choice in ("splits", "repack_a", "repack_b")
        }
        fixed = {key: value for key, value in fields.items() if key not in choices}
        if list(map(type, choices.values())) == [int, bool, bool] and fields["splits"] > 0:
            for kind, shipped in _shipped(family).items():
                with suppress(TypeError, KeyError):  # Of another class, or not shipped.
                    return replace(shipped[kind(**fixed)], **choices)
    raise ValueError(f"the config for '{name}' is not one that this jaxgemm has")


@functools.cache
def _shipped(family: str) -> dict[type[Config], dict[Config, Config]]:
    """By class, and then by whatever equals them, as a config with 128.0 for 128 does."""
    table: dict[type[Config], dict[Config, Config]] = {}
    on_tensor_cores = (*CONFIGS.get(family, ()), *direct.CONFIGS.get(family, ()))
    borrowed = sm80.ON_HOPPER if family == "sm90" else ()
    for config in (*on_tensor_cores, *borrowed, *simt.CONFIGS, *tiny.CONFIGS):
        table.setdefault(type(config), {})[config] = config
    return table
