"""torch's tensors and streams."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from .. import _runtime
from .._model import dtypes
from .._model.strided import Shape, Strided
from .._native import Array
from .framework import CUDA, HOST, Framework, Result, usual_strides


def framework(kind: Any) -> Framework:
    """DLPack's C table is fast, but older torch lacks it, and it takes a wrapper for its data."""
    plain = sys.modules["torch"].Tensor
    may_wrap = kind.__torch_dispatch__ is not plain.__torch_dispatch__
    return _framework(hasattr(plain, "__dlpack_c_exchange_api__") and not may_wrap)


@functools.cache
def _framework(exchanges: bool) -> Framework:
    torch = sys.modules["torch"]
    return Framework(
        "torch",
        _export,
        _result,
        exchange_api=torch.Tensor.__dlpack_c_exchange_api__ if exchanges else None,
        current_stream=lambda device: torch.cuda.current_stream(device).cuda_stream,
        grad_enabled=torch.is_grad_enabled,
        check=_check if exchanges else None,  # _export does it too
        resolve=lambda x: x.resolve_conj().resolve_neg() if x.is_neg() or x.is_conj() else x,
        out_of_memory=torch.cuda.OutOfMemoryError,
        free_cache=torch.cuda.empty_cache,
        is_graph_memory=_is_graph_memory,
    )


def _is_graph_memory(address: int) -> bool:
    """It is only in a capture that torch began itself, and there is no cheaper way to ask."""
    cuda = sys.modules["torch"].cuda
    segments = cuda.memory_snapshot() if cuda.get_allocator_backend() == "native" else ()
    holding = (x for x in segments if 0 <= address - x["address"] < x["total_size"])
    return any(any(segment["segment_pool_id"]) for segment in holding)


def _check(x: Any) -> None:
    if not (x.is_cuda or x.is_cpu):
        raise ValueError(f"it is on {x.device}, not an NVIDIA GPU or the host")
    if not x.numel():
        return
    size, first = x.element_size(), x.storage_offset()
    if x.data_ptr() <= first * size:
        raise ValueError(
            f"this {type(x).__name__} has no data of its own: its storage was freed, or it is fake "
            "or wraps other tensors. Pass a plain tensor, such as a DTensor's to_local(); inside "
            "torch.compile, use cublaslt_py.torch"
        )
    last = first + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    if (held := x.untyped_storage().nbytes()) < (needed := (last + 1) * size):
        raise ValueError(f"it needs {needed} bytes of a storage that was resized to {held}")


def _export(x: Any, _: int | None) -> Array:
    """Not through to_dlpack, which in older torch refuses FP8 and FP4 and changes some strides."""
    if read_only := hasattr(x, "dequantized_copy"):  # a quantized layer's weight
        x = x.dequantized_copy()
    _check(x)
    dtype = dtypes.parse(x.dtype, "its dtype")
    lanes = 2 if dtype is dtypes.FP4 else 1
    if dtype.bits * lanes != 8 * x.element_size():
        raise ValueError(f"{x.dtype} holds one value in each byte; pack 4-bit ones in pairs")
    device = (CUDA, x.get_device()) if x.is_cuda else HOST
    start = Array(x.data_ptr(), device, read_only, x.untyped_storage(), _framework(False))
    return start.reinterpreted((dtype.code, dtype.bits, lanes), tuple(x.shape), x.stride())


def _result(result: Strided, device: int | None) -> Result:
    dtype = getattr(sys.modules["torch"], result.dtype.name)
    return Result(functools.partial(_allocator(device), result.shape, usual_strides(result), dtype))


@functools.cache
def _allocator(device: int | None) -> Callable[..., Any]:
    """It takes a shape, strides and a dtype."""
    torch = sys.modules["torch"]
    place = torch.device("cpu") if device is None else torch.device("cuda", device)

    def anywhere(shape: Shape, strides: Shape, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=place)

    if device is None:
        return anywhere
    # What torch.compile's own code allocates with: the same allocator, without the dispatcher.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", anywhere)
    if torch.cuda.device_count() == 1:
        return direct
    # A call makes its device's context current, and torch follows that, except while its own
    # current device is one that has no context yet.
    current = torch._C._cuda_getDevice
    return lambda *x: direct(*x) if current() == device else _in_this_context(anywhere, *x)


def _in_this_context(allocate: Callable[..., Any], *arguments: Any) -> Any:
    """torch ends by going back to its own current device, but the launch is still to come."""
    context = _runtime.driver_call("cuCtxGetCurrent")
    try:
        return allocate(*arguments)
    finally:
        _runtime.driver_call("cuCtxSetCurrent", context)


def cuda_stream(stream: Any) -> int | None:
    """The handle of a torch.Stream, as torch.accelerator gives. None for anything else."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(stream, torch.Stream) and stream.device.type == "cuda"):
        return None
    identity = {key: getattr(stream, key) for key in ("stream_id", "device_index", "device_type")}
    return int(torch.cuda.Stream(**identity).cuda_stream)
