"""The winners of `autotune`, in one JSON file for each model of GPU.

    {"format": "jaxgemm-tuning", "version": 1, "gpu": <name>, "winners": {<key>: <entry>}}

Several releases may share the file, so whatever this one does not know is skipped and kept. Release
0.1 keeps any key, but ignores the whole file if its version or one config in "winners" is new.
So an entry for a newer config goes into a table "later winners", of the same form.

A key is made of these parts, with "; " between them. They describe a problem, and are frozen.

    sm90 invariant                             the family, and whether `batch_invariant` is set
    bfloat16 1x1x1x256x1024 by 0,0,0,1024,1    a, then b and the result: dtype, extents, strides
    ... by 0,0,0,1024,1 from 2                 the start's alignment, if only that is unaligned
    add,max in JAX 0.10.2 of 1 to bfloat16     if fused: the function, products and results
    ... to bfloat16 as int8 along N and M      a result that is quantized, and its copies
    bfloat16 by 0,0,0,1                        each array that the function reads
    highest                                    any algorithm but the default
    4 groups of rows                           if ragged
    b scaled float32 1x128 by 0,0,1,512        each operand's block scales
    a gathered from 16384                      the rows of each gathered operand's source
    symmetric                                  if one triangle of the product is to be computed

Release 0.1 has a digest of the function's CUDA in the function's place.

An entry has a kind's `saved_fields`, which tell its kind, and the choices that any config may have.
Fields end up in CUDA source, so they only pick among the configs that jaxgemm ships. Users keep the
entries, so a released config stays in its kind.
"""

import fcntl
import functools
import json
import re
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxgemm.kernels.config import Config
from jaxgemm.kernels.registry import KINDS
from jaxgemm.problem import Algorithm, Fusion, Matrix, Problem
from jaxgemm.runtime import cache
from jaxgemm.settings import Options
from jaxgemm.target import CHUNK_BYTES, FAMILIES, TENSOR_FAMILIES, Target

_FORMAT, _VERSION = "jaxgemm-tuning", 1
# Any config may come with these choices. `fixed_shape` follows from the problem, and is not tuned.
_CHOICES = {"splits": int, "repack_a": bool, "repack_b": bool}
# It ends a key, once or more, if a winner that this version cannot read has the plain key.
_SPARE = "'"
# Release 0.1 ignores a whole file if its "winners" name one of these configs, which it lacks.
_LATER: tuple[dict[str, int], ...] = (
    {"tile_m": 128, "tile_n": 128, "tile_k": 64, "warps_m": 2, "warps_n": 4, "stages": 3},
    {"tile_m": 128, "tile_n": 128, "tile_k": 32, "warps_m": 2, "warps_n": 4, "stages": 4},
    {"tile_m": 64, "tile_n": 128, "tile_k": 16, "staged": True},
    {"tile_m": 32, "tile_n": 128, "tile_k": 32, "staged": True},
    *({"slices": slices} for slices in (4, 8, 16)),
    *({"cluster_k": x} for x in (2, 3, 4, 8)),
    {"splits_last_wave": True},
    {"tile_m": 256, "tile_k": 128, "pingpong": False},
    {"tile_k": 256, "pingpong": False},
)
_LATER_TABLE = "later winners"

_FUSED = re.compile(
    r"(?P<before>(?:[^;]*; ){4})(?:(?P<primitives>[^; ]*) in JAX (?P<jax>[^; ]+)|[0-9a-f]{16}) "
    r"(?P<results>of \d+ to [^;]+)(?P<inputs>(?:; \w+ by [\d,]+)*)(?P<after>.*)"
)

Entries = dict[str, Any]  # This maps keys to entries, as the file has them.


class _Meaning(NamedTuple):
    """What a key says."""

    family: str
    problem: str  # This is all but the fused function, with its inputs in a fixed order.
    primitives: str | None = ""  # The function has these. None means that only its digest is known.
    jax_version: str | None = None  # This version named those primitives.


def path(target: Target) -> Path:
    return cache.directory() / "tuning" / f"{re.sub('[^a-z0-9]+', '-', target.name.lower())}.json"


def winners(target: Target, key: str) -> list[Config]:
    """Returns the saved winners for a key.

    Each version of JAX writes functions with its own primitives, and a digest names none. So if a
    fused function has no winner, any that may be the same function under another name lends one.
    """
    wanted = _meaning(key)
    own, lent = [], []
    for name, entry in _by_problem(path(target), target.name).get(wanted.problem, {}).items():
        saved, config = _meaning(name), decode(entry, wanted.family)
        if config and saved.primitives == wanted.primitives:
            own.append(config)
        elif config and saved.jax_version != wanted.jax_version:
            lent.append(config)
    return own or lent


def save(target: Target, key: str, config: Config) -> None:
    """Adds a winner for this process and, if the file allows, for later ones."""
    file = path(target)
    known, problem = _by_problem(file, target.name), _meaning(key).problem
    known[problem] = _with_winner(known.get(problem, {}), key, config)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Others may have saved since this process read.
            content = _read(file, target.name)
            content = _with_entries(content, _with_winner(_entries(content), key, config))
            cache.publish(file, json.dumps(content, indent=1).encode())
    except (OSError, ValueError) as error:
        warnings.warn(
            f"jaxgemm leaves {file} as it is ({error}), so only this process has the results of "
            "autotune. Move the file away, or set JAXGEMM_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )


def _with_winner(entries: Entries, key: str, config: Config) -> Entries:
    """Returns the entries, with this winner in place of those for its problem and function."""
    new = _meaning(key)

    def is_replaced(name: str) -> bool:
        old = _meaning(name)
        is_same = (old.problem, old.primitives) == (new.problem, new.primitives)
        return is_same and decode(entries[name], new.family) is not None

    kept = {name: entry for name, entry in entries.items() if not is_replaced(name)}
    while key in kept:
        key += _SPARE
    return dict(sorted((kept | {key: encode(config)}).items()))


def _entries(content: dict[str, Any]) -> Entries:
    """Returns both tables as one. A key in both was last tuned by release 0.1."""
    return content.get(_LATER_TABLE, {}) | content["winners"]


def _with_entries(content: dict[str, Any], entries: Entries) -> dict[str, Any]:
    """Returns the content with these entries, each in its table."""

    def is_later(entry: Any) -> bool:
        return isinstance(entry, dict) and any(x.items() <= entry.items() for x in _LATER)

    later = {key: x for key, x in entries.items() if is_later(x)}
    tables = {"winners": {key: x for key, x in entries.items() if key not in later}}
    return content | tables | ({_LATER_TABLE: later} if later or _LATER_TABLE in content else {})


@functools.cache
def _by_problem(file: Path, gpu: str) -> dict[str, Entries]:
    """Returns the file as this process first read it, with what it has saved since."""
    known: dict[str, Entries] = {}
    try:
        for key, entry in _entries(_read(file, gpu)).items():
            known.setdefault(_meaning(key).problem, {})[key] = entry
    except (OSError, ValueError) as error:
        warnings.warn(
            f"jaxgemm ignores the tuning file {file} ({error}). Move it away and tune again.",
            stacklevel=1,
        )
    return known


def _read(file: Path, gpu: str) -> dict[str, Any]:
    """Returns the whole content, with its entries as they are."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {"format": _FORMAT, "version": _VERSION, "gpu": gpu, "winners": {}}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from error
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError("it is not one of jaxgemm's tuning files")
    if (version := content.get("version")) != _VERSION:
        raise ValueError(f"it has version {version}, and this jaxgemm reads version {_VERSION}")
    if content.get("gpu") != gpu:
        raise ValueError(f"it is for {content.get('gpu')}, not {gpu}")
    if not all(
        isinstance(x, dict) for x in (content.get("winners"), content.get(_LATER_TABLE, {}))
    ):
        raise ValueError("it has no table of winners")
    return content


def key(problem: Problem, target: Target, options: Options) -> str:
    family = options.family or str(target.default_family)
    parts = [f"{family} invariant" if options.batch_invariant else family]
    parts += map(_describe_matrix, (problem.a, problem.b, problem.out))
    if problem.fusion:
        parts += _describe_fusion(problem.fusion)
    if problem.algorithm != Algorithm.FASTEST:
        parts.append(problem.algorithm)
    if problem.groups:
        parts.append(f"{problem.groups.count} groups of {problem.groups.along}")
    for name, x in zip("ab", problem.scales, strict=True):
        if x is not None:
            dtypes, strides = _listed(dtype for _, dtype in x.dtypes), _listed(x.strides)
            parts.append(f"{name} scaled {dtypes} {x.block_rows}x{x.block_k} by {strides}")
    for name, gather in zip("ab", problem.gathers, strict=True):
        if gather:
            parts.append(f"{name} gathered from {gather.rows}")
    if problem.symmetric:
        parts.append("symmetric")
    return "; ".join(parts)


def _meaning(key: str) -> _Meaning:
    """Returns what any text says as a key. An unknown form equals no problem of `key`'s."""
    key = key.rstrip(_SPARE)
    family = re.split("[ ;]", key)[0]
    if not (fused := _FUSED.fullmatch(key)):
        return _Meaning(family, key)
    inputs = "; ".join(sorted(fused["inputs"].split("; ")))  # The generated source orders them.
    problem = fused["before"] + fused["results"] + inputs + fused["after"]
    return _Meaning(family, problem, fused["primitives"], fused["jax"])


def _describe_matrix(x: Matrix) -> str:
    sizes = "x".join(map(str, x.shape))
    starts_unaligned = not x.aligned and replace(x, start_alignment=CHUNK_BYTES).aligned
    start = f" from {x.start_alignment}" if starts_unaligned else ""
    return f"{x.dtype} {sizes} by {_listed(x.strides)}{start}"


def _describe_fusion(fusion: Fusion) -> list[str]:
    function = f"{_listed(fusion.functor.primitives)} in JAX {jax.__version__}"
    inputs = [f"{x.dtype} by {_listed(x.strides)}" for x in fusion.inputs]
    return [f"{function} of {fusion.products} to {_listed(fusion.sinks)}", *sorted(inputs)]


def _listed(items: Iterable[object]) -> str:
    return ",".join(map(str, items))


def encode(config: Config) -> dict[str, int]:
    return config.saved() | {name: vars(config)[name] for name in _CHOICES}


def decode(entry: Any, family: str) -> Config | None:
    """Returns the config that an entry under a key of this family names, if this version has it."""
    if not isinstance(entry, dict) or family not in FAMILIES:
        return None
    choices: dict[str, Any] = {name: entry.get(name) for name in _CHOICES}
    if any(type(choices[name]) is not x for name, x in _CHOICES.items()) or choices["splits"] < 1:
        return None
    for kind in KINDS:
        # A key has the GPU's default family if none is forced, and then the CUDA cores may win.
        own = family if kind.families[0] in TENSOR_FAMILIES else kind.families[0]
        for config in kind.shipped(own) if own in kind.families else ():
            if entry == config.saved() | choices:
                return replace(config, **choices)
    return None
