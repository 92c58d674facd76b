"""What a framework must supply, and the two that need no import: NumPy and bare memory."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._model import dtypes
from .._model.dtypes import UINT8
from .._model.strided import Strided, dense_strides
from .._native import Array, constants
from .._tensor import Tensor, reinterpreted

HOST = (constants["kDLCPU"], 0)
CUDA = constants["kDLCUDA"]


class Result(NamedTuple):
    """How the warm call makes one result: allocate(), and after the launch wrap(array, stream)."""

    allocate: Callable[[], Any]
    wrap: Callable[[Array, int | None], Any] | None = None


@dataclass(frozen=True, eq=False)
class Framework:
    """native/python/producer.cpp reads these fields."""

    name: str
    export: Callable[[Any, int | None], Any]  # (array, DLPack stream) to a capsule or an Array
    result: Callable[[Strided, int | None], Result]  # for a GPU, or None for the host
    exchange_api: Any = None  # DLPack's C table, which replaces export and current_stream
    current_stream: Callable[[int], int] | None = None
    takes_stream: bool = False  # export itself orders the array's writers before that stream
    compiles: bool = False  # a call with one of its arrays goes to the hook call_compiled first
    grad_enabled: Callable[[], bool] | None = None
    check: Callable[[Any], None] | None = None  # refuses an array that lacks its memory
    resolve: Callable[[Any], Any] | None = None  # carries out a lazy conjugation or negation
    immutable: bool = False
    strides_scales: bool = True  # or those that quantize makes are C-contiguous
    out_of_memory: type[BaseException] | None = None  # what its allocator raises
    free_cache: Callable[[], None] = lambda: None
    # Whether an address that it handed out in a capture stays that graph's once it is freed.
    is_graph_memory: Callable[[int], bool] = lambda _: False


def usual_strides(result: Strided) -> tuple[int, ...]:
    """With the usual strides on axes of size 1, which some frameworks look at."""
    if all(result.strides):
        return result.strides
    shape, usual = result.shape, dense_strides(result.shape)
    if any(result.strides[2:]) and result.strides[1] == 1:  # channels last
        first, *pixels, _ = dense_strides((shape[0], *shape[2:], shape[1]))
        usual = (first, 1, *pixels)
    return tuple(step or dense for step, dense in zip(result.strides, usual, strict=True))


def in_bytes(
    result: Strided, allocate: Callable[[int], Any], adopt: Callable[[Tensor], Any] = lambda x: x
) -> Result:
    """A result that is allocated as plain bytes, and becomes a Tensor."""
    layout = result.dtype, result.shape, usual_strides(result)
    return Result(
        functools.partial(allocate, result.span_bytes),
        lambda array, stream: adopt(Tensor(reinterpreted(array, *layout), stream)),
    )


def as_ndarray(result: Strided, ndarray: Any, allocate: Callable[[int], Any]) -> Result:
    """NumPy's or CuPy's. With strides of its own, it is made over bytes from `allocate`."""
    dtype, strides = result.dtype.numpy, usual_strides(result)
    if strides == dense_strides(result.shape) or not result.size:
        return Result(functools.partial(ndarray, result.shape, dtype))
    size, steps = result.span_bytes, tuple(step * dtype.itemsize for step in strides)
    return Result(lambda: ndarray(result.shape, dtype, allocate(size), strides=steps))


def device_bytes(device: int, size: int) -> Array:
    memory = _native.Memory(device, size)
    start = Array(memory.address, (CUDA, device), False, memory, BARE)
    return reinterpreted(start, UINT8, (size,), (1,))


def own_result(result: Strided, device: int | None) -> Result:
    if device is None:
        return in_bytes(result, lambda size: _export_numpy(np.empty(size, np.uint8), None, BARE))
    return in_bytes(result, functools.partial(device_bytes, device))


def _export_numpy(array: NDArray[Any], _: int | None, framework: Framework | None = None) -> Array:
    """Not through __dlpack__, which refuses ml_dtypes' types."""
    dtype = dtypes.parse(array.dtype.name, "its dtype")
    shape, held = array.shape, array
    if dtype.bits == 4:  # ml_dtypes keeps a value in each byte
        nibbles = np.atleast_1d(array).view(np.uint8) & 15
        held = nibbles[..., 0::2].copy()
        held[..., : nibbles.shape[-1] // 2] |= nibbles[..., 1::2] << 4
        strides = dense_strides(shape, 2)
    else:
        if not array.dtype.isnative or any(step % array.itemsize for step in array.strides):
            held = array.astype(dtype.numpy, order="C")
        strides = tuple(step // held.itemsize for step in held.strides)
    read_only = held is not array or not array.flags.writeable
    start = Array(held.ctypes.data, HOST, read_only, held, framework or NUMPY)
    return reinterpreted(start, dtype, shape, strides)


NUMPY = Framework(
    "NumPy",
    _export_numpy,
    lambda result, _: as_ndarray(result, np.ndarray, functools.partial(np.empty, dtype=np.uint8)),
    strides_scales=False,
)
# A Tensor's Array names the framework that it came from, and the call goes on with that one.
BARE = Framework("DLPack", lambda x, _: x._array if isinstance(x, Tensor) else x, own_result)
