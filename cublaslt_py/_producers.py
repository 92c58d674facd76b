"""What differs between the frameworks whose arrays come in, and go out as results."""

import functools
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import ArgumentError
from ._model import dtypes
from ._model.dtypes import BFLOAT16, FP8, UINT8
from ._model.strided import Strided, dense_strides, round_up
from ._native import Array, constants
from ._tensor import Tensor, reinterpreted

_HOST = (constants["kDLCPU"], 0)
_GPU_TYPES = (constants["kDLCUDA"], constants["kDLCUDAManaged"])
_HOST_TYPES = (constants["kDLCPU"], constants["kDLCUDAHost"])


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
    grad_enabled: Callable[[], bool] | None = None
    resolve: Callable[[Any], Any] | None = None  # carries out a lazy conjugation or negation
    immutable: bool = False
    has_strides: bool = True


def classify(value: Any, argument: str) -> type | Framework:
    """float or complex for a number, and the framework for an array. Asked once for each type."""
    if isinstance(value, numbers.Number | np.generic) and not isinstance(value, str | bytes):
        return complex if isinstance(value, complex | np.complexfloating) else float
    if isinstance(value, np.ndarray):
        return NUMPY
    if isinstance(value, Tensor | Array) or type(value).__name__ == "PyCapsule":
        return BARE
    for module, class_name, framework in _FRAMEWORKS:
        # Only a framework that the caller has imported can have made the array.
        if isinstance(value, getattr(sys.modules.get(module), class_name, ())):
            return framework()
    if hasattr(value, "__dlpack__"):
        return _unknown(getattr(type(value), "__dlpack_c_exchange_api__", None))
    raise TypeError(
        f"{argument} is a {type(value).__name__}, which is neither a number nor an array with "
        "__dlpack__. Pass a torch, CuPy, JAX or NumPy array."
    )


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return int((protocol() if callable(protocol) else protocol)[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if (
        isinstance(handle, bool)
        or not isinstance(handle, int | np.integer)
        or not 0 <= handle < 2**64
    ):
        raise ArgumentError(
            f"stream is {stream!r}; pass a torch or CuPy stream, an object with __cuda_stream__, "
            "or a handle as an int, where 0 is the legacy default stream."
        )
    return int(handle)


def _strides(result: Strided) -> tuple[int, ...]:
    """With the usual strides on axes of size 1, which some frameworks look at."""
    usual = dense_strides(result.shape)
    return tuple(step or dense for step, dense in zip(result.strides, usual, strict=True))


def _in_bytes(
    result: Strided, allocate: Callable[[int], Any], adopt: Callable[[Tensor], Any] = lambda x: x
) -> Result:
    """A result that is allocated as plain bytes, and becomes a Tensor."""
    layout = result.dtype, result.shape, _strides(result)
    return Result(
        functools.partial(allocate, result.span_bytes),
        lambda array, stream: adopt(Tensor(reinterpreted(array, *layout), stream)),
    )


def device_bytes(device: int, size: int) -> Array:
    memory = _native.Memory(device, size)
    start = Array(memory.address, (_GPU_TYPES[0], device), False, memory, BARE)
    return reinterpreted(start, UINT8, (size,), (1,))


def _own_result(result: Strided, device: int | None) -> Result:
    if device is None:
        return _in_bytes(result, lambda size: _export_numpy(np.empty(size, np.uint8), None, BARE))
    return _in_bytes(result, functools.partial(device_bytes, device))


def _export_dlpack(array: Any, stream: int | None) -> Any:
    device_type = array.__dlpack_device__()[0] if hasattr(array, "__dlpack_device__") else None
    if device_type not in (None, *_GPU_TYPES, *_HOST_TYPES):
        raise ValueError(
            f"it is on DLPack device type {device_type}, not an NVIDIA GPU or the host"
        )
    ordering = {"stream": stream} if device_type in _GPU_TYPES else {}
    try:
        return array.__dlpack__(max_version=(1, 1), **ordering)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**ordering)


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
    start = Array(held.ctypes.data, _HOST, read_only, held, framework or NUMPY)
    return reinterpreted(start, dtype, shape, strides)


NUMPY = Framework(
    "NumPy",
    _export_numpy,
    lambda result, _: Result(functools.partial(np.empty, result.shape, result.dtype.numpy)),
)
# A Tensor's Array names the framework that it came from, and the call goes on with that one.
BARE = Framework("DLPack", lambda x, _: x._array if isinstance(x, Tensor) else x, _own_result)
_UNKNOWN: dict[str, Framework] = {}


def _unknown(exchange_api: Any) -> Framework:
    # A capsule's repr holds its address, and the framework keeps it alive.
    framework = Framework("DLPack", _export_dlpack, _own_result, exchange_api, takes_stream=True)
    return _UNKNOWN.setdefault(repr(exchange_api), framework)


@functools.cache
def _torch() -> Framework:
    torch = sys.modules["torch"]
    # What torch.compile's own code allocates with: the same allocator, without the dispatcher.
    empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)

    def result(result: Strided, device: int | None) -> Result:
        place = torch.device("cpu") if device is None else torch.device("cuda", device)
        dtype = getattr(torch, result.dtype.name)
        layout = result.shape, _strides(result)
        if device is not None and empty_on_current_gpu:
            return Result(functools.partial(empty_on_current_gpu, *layout, dtype))
        return Result(functools.partial(torch.empty_strided, *layout, dtype=dtype, device=place))

    return Framework(
        "torch",
        lambda x, _: torch.utils.dlpack.to_dlpack(x.detach()),
        result,
        exchange_api=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        current_stream=lambda device: torch.cuda.current_stream(device).cuda_stream,
        grad_enabled=torch.is_grad_enabled,
        resolve=lambda x: x.resolve_conj().resolve_neg(),
    )


@functools.cache
def _cupy() -> Framework:
    cupy = sys.modules["cupy"]
    lacking = FP8 if int(cupy.__version__.partition(".")[0]) >= 14 else (*FP8, BFLOAT16)
    current_stream = cupy.cuda.get_current_stream

    def result(result: Strided, _: int | None) -> Result:
        if result.dtype in lacking:
            return _in_bytes(result, lambda size: cupy.ndarray((size,), np.uint8))
        dtype, strides = result.dtype.numpy, _strides(result)
        if strides == dense_strides(result.shape):
            return Result(functools.partial(cupy.ndarray, result.shape, dtype))
        size, in_bytes = result.span_bytes, tuple(step * dtype.itemsize for step in strides)
        return Result(lambda: cupy.ndarray(result.shape, dtype, cupy.cuda.alloc(size), in_bytes))

    return Framework(
        "CuPy",
        lambda x, _: x.__dlpack__(stream=-1),
        result,
        current_stream=lambda device: current_stream(device).ptr,
    )


@functools.cache
def _jax() -> Framework:
    jax = sys.modules["jax"]

    def export(array: Any, stream: int | None) -> Any:
        if isinstance(array, jax.core.Tracer):
            raise ValueError("it is a JAX tracer. Call this outside jax.jit, grad and vmap")
        if len(array.devices()) > 1:
            raise ValueError("it is sharded over several devices. Call this on each shard")
        if stream == -1:  # which JAX refuses
            stream = None
        return _export_dlpack(array, stream)

    @functools.cache
    def zeros_on(device: int | None) -> Any:
        devices = jax.local_devices(backend="cpu" if device is None else "gpu")
        place = next(d for d in devices if device in (None, d.local_hardware_id))
        sharding = jax.sharding.SingleDeviceSharding(place)
        return jax.jit(jax.numpy.zeros, static_argnums=(0, 1), out_shardings=sharding)

    def result(result: Strided, device: int | None) -> Result:
        def allocate(size: int) -> Any:
            # JAX's own memory, as it usually holds most of the GPU. It compiles for each size,
            # so sizes are rounded up by as much as an eighth.
            return zeros_on(device)(round_up(size, max(1 << size.bit_length() >> 4, 256)), "uint8")

        if jax.dtypes.canonicalize_dtype(result.dtype.numpy) != result.dtype.numpy:
            return _in_bytes(result, allocate)  # 64-bit types are switched off
        return _in_bytes(result, allocate, jax.dlpack.from_dlpack)

    return Framework("JAX", export, result, takes_stream=True, immutable=True, has_strides=False)


_FRAMEWORKS = (
    ("torch", "Tensor", _torch),
    ("cupy", "ndarray", _cupy),
    ("jax", "Array", _jax),
    ("jax.core", "Tracer", _jax),
)
