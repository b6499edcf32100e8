"""Launches kernels through the CUDA driver, on buffers of random numbers.

XLA takes far longer to compile a call than the call takes to measure, and a fit needs tens of
thousands. So this reads the handler's own description of a launch (runtime/launch.py).
"""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxgemm.dtypes import E8M0, bits_of, is_float
from jaxgemm.runtime.launch import Launch, describe

_INTEGER, _POINTER, _TENSOR_MAP, _OFFSET = range(4)
_MAP_BYTES = 128
_DYNAMIC_SHARED_BYTES, _CLUSTER_DIMENSION, _PROMOTE_128_BYTES = 8, 4, 2  # These are of cuda.h.
_DRAWN = 2**21  # An array repeats so many random numbers.


class Span(NamedTuple):
    address: int
    nbytes: int


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("count", c_uint),
    )


def described(launch: Launch) -> dict[str, Any]:
    """Returns what `bound` needs of a launch, in a form that is quick to pickle."""
    return {name: np.asarray(x).tolist() for name, x in describe(launch, b"").items()}


@functools.cache
def _driver() -> Any:
    cuda, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    if cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(byref(context), 0):
        raise RuntimeError("the CUDA driver has no GPU")
    cuda.cuCtxSetCurrent(context)
    return cuda


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with the status {status}")


def wait() -> None:
    _call("cuCtxSynchronize")


def allocate(nbytes: int) -> int:
    address = c_uint64()
    _call("cuMemAlloc_v2", byref(address), c_size_t(nbytes))
    return address.value


def filled(values: np.ndarray, nbytes: int) -> int:
    """Returns the address of at least so many bytes, in which the values repeat."""
    step = values.nbytes
    start = allocate(nbytes + step)
    _call("cuMemcpyHtoD_v2", c_uint64(start), c_void_p(values.ctypes.data), c_size_t(step))
    for offset in range(step, nbytes, step):
        _call("cuMemcpyDtoD_v2", c_uint64(start + offset), c_uint64(start), c_size_t(step))
    return start


def random(dtype: np.dtype, nbytes: int) -> int:
    """Returns the address of numbers like a model's. They decide how much power a kernel draws."""
    rng = np.random.default_rng(0)
    if bits_of(dtype) < 8:
        return filled(rng.integers(0, 256, _DRAWN, np.uint8), nbytes)
    values = rng.standard_normal(_DRAWN)
    if dtype == E8M0:
        values = 2**values
    elif not is_float(dtype) and dtype.kind != "b":
        limits = ml_dtypes.iinfo(dtype)
        values = np.clip((limits.min + limits.max) / 2 + 40 * values, limits.min, limits.max)
    return filled(values.astype(dtype), nbytes)


def load(cubin: bytes, entry: str, shared_bytes: int) -> c_void_p:
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), cubin)
    _call("cuModuleGetFunction", byref(function), module, entry.encode())
    _call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_BYTES, shared_bytes)
    return function


def bound(launch: dict[str, Any], buffers: Sequence[Span]) -> Callable[[c_void_p], None]:
    """Returns a function that makes the described launch of a loaded kernel, on these buffers."""
    records, values, offset = iter(launch["arguments"]), [], 0
    for tag in records:
        value = next(records)
        if tag == _OFFSET:
            offset = value
            continue
        value = value if tag == _INTEGER else buffers[value].address + offset
        values.append(_tensor_map(value, records) if tag == _TENSOR_MAP else c_uint64(value))
        offset = 0
    addresses = (c_void_p * len(values))(*map(ctypes.addressof, values))
    cluster = (c_int * 18)(_CLUSTER_DIMENSION, 0, launch["cluster"], 1, 1)
    grid, block = (launch["blocks"], 1, 1), (launch["threads"], 1, 1)
    attributes = ctypes.addressof(cluster), launch["cluster"] > 1
    config = _LaunchConfig(grid, block, launch["shared_bytes"], None, *attributes)
    cleared = [buffers[x] for x in launch.get("clear", ())]

    def run(function: c_void_p, _kept_alive: Any = (values, cluster)) -> None:
        for x in cleared:
            _call("cuMemsetD8Async", c_uint64(x.address), 0, c_size_t(x.nbytes), None)
        _call("cuLaunchKernelEx", byref(config), function, addresses, None)

    return run


def _tensor_map(base: int, records: Any) -> Any:
    def taken(kind: Any, count: int) -> Any:
        return (kind * count)(*itertools.islice(records, count))

    dtype, swizzle, rank = itertools.islice(records, 3)
    extents, strides, box = taken(c_uint64, rank), taken(c_uint64, rank - 1), taken(c_uint, rank)
    room = ctypes.create_string_buffer(2 * _MAP_BYTES)
    encoded = (ctypes.c_char * _MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % _MAP_BYTES)
    if not any(x % 16 for x in (base, *strides)):  # Otherwise the kernel does not use it.
        shape = extents, strides, box, (c_uint * rank)(*[1] * rank)
        modes = 0, swizzle, _PROMOTE_128_BYTES, 0
        _call("cuTensorMapEncodeTiled", encoded, dtype, rank, c_void_p(base), *shape, *modes)
    return encoded
