"""The emulator's counterpart of the FFI handler and the CUDA driver.

It runs a launch from the description that the handler gets (`runtime/launch.py`), and refuses
what the driver would.
"""

import ctypes
import enum
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxgemm.dtypes import bits_of
from jaxgemm.runtime.launch import Launch, describe
from tests.emu import build

POISON = 0xFF  # Bytes of this are NaN in every float type.

_KIB = 1024
_SHARED_BYTES = {"sm_80": 163 * _KIB, "sm_90": 227 * _KIB, "sm_90a": 227 * _KIB}
_SHARED_BYTES_ELSEWHERE = 99 * _KIB
_ALLOCATION_ALIGNMENT = 256
_MARGIN_BYTES = 64 * _KIB  # Keeps a stray access from landing in another buffer.
_CHUNK_BYTES = 16
_MAX_RANK = 5
_SHAPE = ("blocks", "threads", "cluster", "shared_bytes")

_INTEGER, _POINTER, _TENSOR_MAP, _OFFSET = range(4)
_TFLOAT32 = 11
_ELEMENT_BYTES = {0: 1, 1: 2, 2: 4, _TFLOAT32: 4}  # The keys are CUtensorMapDataType.
_SWIZZLE_BYTES = {1: 32, 2: 64, 3: 128}  # The keys are CUtensorMapSwizzle.
_VALUE_BYTES, _VALUE_ALIGNMENT = 128, 64  # These fit a CUtensorMap, the largest argument.

_core_in_use = threading.Lock()


class KernelFault(Exception):
    """A kernel, or its launch, broke a rule of the hardware."""


class Timing(enum.IntEnum):
    """When asynchronous operations complete."""

    EARLY = 0  # Operations complete at their issue.
    LATE = 1  # Operations complete only when a wait forces them to.
    MIXED = 2  # One of the two is drawn for each kind of operation and each cluster.


class Schedule(NamedTuple):
    timing: Timing
    seed: int  # Decides the order of clusters, warps and lanes.

    def __str__(self) -> str:
        return f"{self.timing.name.lower()} timing, seed {self.seed}"


class _Buffer(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("bytes", ctypes.c_int64), ("writable", ctypes.c_bool))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("buffers", ctypes.POINTER(_Buffer)),
        *((name, ctypes.c_int) for name in ("buffer_count", *_SHAPE, "blocks_per_sm", "timing")),
        ("seed", ctypes.c_uint32),
    )


class _Map(ctypes.Structure):
    _fields_ = (
        ("base", ctypes.c_void_p),
        ("extents", ctypes.c_int64 * _MAX_RANK),
        ("byte_strides", ctypes.c_int64 * _MAX_RANK),
        ("box", ctypes.c_int * _MAX_RANK),
        ("rank", ctypes.c_int),
        ("swizzle_bytes", ctypes.c_int),
        ("rounds_to_tf32", ctypes.c_bool),
    )


def allocate(size: int, offset: int = 0) -> np.ndarray:
    """Poisoned bytes that start `offset` past an aligned address, with poison all around."""
    memory = np.full(size + 2 * _MARGIN_BYTES, POISON, np.uint8)
    start = _MARGIN_BYTES - memory.ctypes.data % _ALLOCATION_ALIGNMENT + offset
    return memory[start : start + size]


def upload(array: np.ndarray, offset: int = 0) -> np.ndarray:
    """A buffer that holds the array in row-major order, and that kernels may only read.

    As on a GPU, 4-bit elements are packed two to a byte, with the first in the low bits.
    """
    data = np.frombuffer(array.tobytes(), np.uint8)
    if bits_of(array.dtype) == 4:
        nibbles = np.pad(data & 0xF, (0, data.size % 2))
        data = nibbles[::2] | nibbles[1::2] << 4
    buffer = allocate(data.size, offset)
    buffer[:] = data
    buffer.flags.writeable = False
    return buffer


def run(launch: Launch, buffers: Sequence[np.ndarray], schedule: Schedule) -> None:
    description = describe(launch, cubin=b"")
    converts = "f8e" in launch.source and launch.arch not in ("sm_80", "sm_86", "sm_87")
    macros = "#define JAXGEMM_WIDENS_E4M3\n#define JAXGEMM_PACKS_FLOAT8\n"
    source = macros * converts + launch.source
    kernel = build.kernel(source, description["entry"])
    shape = [int(description[key]) for key in _SHAPE]
    _check_shape(launch.arch, *shape)
    values = [_place(value) for value in _arguments(description["arguments"], buffers)]
    _require(len(values) == kernel.emu_parameter_count(), "one argument for each parameter")
    for index in description.get("clear", ()):
        buffers[index][:] = 0

    request = _Launch(
        ctypes.cast(kernel.emu_kernel, ctypes.c_void_p),
        (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values)),
        (_Buffer * len(buffers))(*((b.ctypes.data, b.nbytes, b.flags.writeable) for b in buffers)),
        len(buffers),
        *shape,
        launch.blocks_per_sm,
        *schedule,
    )
    with _core_in_use:
        start = build.core().emu_launch
        start.restype = ctypes.c_char_p
        fault = start(ctypes.byref(request))
    if fault:
        raise KernelFault(f"{fault.decode()}\n  of {launch.entry}, with {schedule}")


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise KernelFault(f"invalid launch: it needs {rule}")


def _check_shape(arch: str, blocks: int, threads: int, cluster: int, shared_bytes: int) -> None:
    most_bytes = _SHARED_BYTES.get(arch, _SHARED_BYTES_ELSEWHERE)
    most_blocks = 8 if arch.startswith("sm_90") else 1
    _require(0 < blocks < 2**31, "1 to 2^31 - 1 blocks")
    _require(0 < threads <= 1024 and threads % 32 == 0, "1 to 32 whole warps")
    _require(0 < cluster <= most_blocks, f"clusters of at most {most_blocks} on {arch}")
    _require(blocks % cluster == 0, "a grid of whole clusters")
    _require(shared_bytes <= most_bytes, f"at most {most_bytes} bytes of shared memory on {arch}")


def _arguments(records: np.ndarray, buffers: Sequence[np.ndarray]) -> Iterator[Any]:
    reader = iter(records.tolist())
    for tag in reader:
        offset, kind = (next(reader), next(reader)) if tag == _OFFSET else (0, tag)
        if kind == _INTEGER:
            yield ctypes.c_int64(next(reader))
        elif kind == _POINTER:
            yield ctypes.c_void_p(buffers[next(reader)].ctypes.data + offset)
        else:
            _require(kind == _TENSOR_MAP, "arguments of known kinds")
            yield _tensor_map(reader, buffers, offset)


def _tensor_map(reader: Iterator[int], buffers: Sequence[np.ndarray], offset: int) -> _Map:
    def take(count: int) -> tuple[int, ...]:
        return tuple(next(reader) for _ in range(count))

    buffer, data_type, swizzle, rank = take(4)
    _require(1 <= rank <= _MAX_RANK, "tensor maps of rank 1 to 5")
    extents, strides, box = take(rank), take(rank - 1), take(rank)
    base = buffers[buffer].ctypes.data + offset
    if any(value % _CHUNK_BYTES for value in (base, *strides)):
        return _Map()  # The handler also leaves this map blank.

    size, span = _ELEMENT_BYTES[data_type], _SWIZZLE_BYTES[swizzle]
    _require(all(0 < extent <= 2**32 for extent in extents), "tensor extents of 1 to 2^32")
    _require(all(0 < stride < 2**40 for stride in strides), "tensor strides of 16 to 2^40 - 16")
    _require(all(0 < extent <= 256 for extent in box), "box extents of 1 to 256")
    # The driver also allows shorter rows, which are not modelled.
    _require(box[0] * size == span, "a box whose rows are as long as its swizzle")
    return _Map(base, extents, (size, *strides), box, rank, span, data_type == _TFLOAT32)


def _place(value: Any) -> np.ndarray:
    memory = np.zeros(_VALUE_BYTES + _VALUE_ALIGNMENT, np.uint8)
    memory = memory[-memory.ctypes.data % _VALUE_ALIGNMENT :]
    memory[: ctypes.sizeof(value)] = np.frombuffer(value, np.uint8)
    return memory
