"""The calls that a layer makes for its weight, and where it leaves the work to torch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

import cublaslt_py as lt

from . import _epilogues, _experts, _functional
from ._quantized import Quantized
from ._recording import autocast, needs_grad
from ._shortcut import is_traced

HALF_TYPES = (torch.float16, torch.bfloat16)
ACTIVATIONS = {"fp8": (torch.float8_e4m3fn, torch.float8_e5m2), "int8": (torch.int8,)}


def capability(x: Tensor) -> tuple[int, int]:
    """NumPy stands in for a Hopper."""
    if not x.is_cuda:
        return (9, 0)
    if is_dynamo_compiling():  # which warns of a cache
        return torch.cuda.get_device_capability(x.device)
    return _capability_of(x.get_device())


@functools.cache
def _capability_of(device: int) -> tuple[int, int]:
    """torch takes microseconds to answer."""
    return torch.cuda.get_device_capability(device)


def _quantizing_pays(x: Tensor, rows: int, weight: Quantized) -> bool:
    """Whether a pass over x, and then an 8-bit product, is faster. `rows` meet each matrix.

    Fitted on an H200. The first rows ride free on reading the weight, and the pass costs a launch
    and about as much as the product gains in 512 columns.
    """
    *experts, n, k = weight.values.shape
    paying_rows = (rows - 32) * experts[0] if experts else rows - 64
    if not x.is_cuda:  # where speed is not the point, it shows the effect on accuracy
        return paying_rows > 0
    if paying_rows * max(n - 512, 0) * k < 3_400_000_000:
        return False
    return weight.values.dtype == torch.int8 or capability(x) >= (8, 9)


class Calls(NamedTuple):
    linear: Callable[..., Any]
    routed_linear: Callable[..., Any]
    quantize: Callable[..., Any]
    quantizing_pays: Callable[[Tensor, int, Quantized], bool] = _quantizing_pays


DIRECT = Calls(lt.linear, lt.routed_linear, lt.quantize)
RECORDED = Calls(_functional.linear, _experts.routed_linear, _functional.quantize)


def calls_for(x: Tensor) -> Calls:
    return RECORDED if is_traced(x) or is_grad_enabled() else DIRECT


def check_activations(activations: Any) -> None:
    if activations not in (None, *ACTIVATIONS):
        raise lt.ArgumentError(f'activations must be None, "fp8" or "int8", not {activations!r}.')


def takes_activations(weight: Quantized, activations: str) -> bool:
    """Whether the library has a fast product of such activations with this weight."""
    groups = weight.scale.shape[-1] > 1
    return (
        weight.values.dtype in ACTIVATIONS[activations]
        and weight.zero is None
        and (not groups or (activations == "fp8" and weight.block[1] == 128))
    )


def float_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: str | None, calls: Calls
) -> Any:
    if x.is_nested:
        return _epilogues.apply(epilogue, functional.linear(x, weight, bias))
    if calls is not RECORDED and _is_any_autocast_enabled():
        x, bias = _autocast(x, bias)
        if weight.dtype != x.dtype:  # torch keeps a weight's cast for its next call
            return _epilogues.apply(epilogue, functional.linear(x, weight, bias))
    return calls.linear(x, weight, bias, epilogue=epilogue)


def quantized_linear(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None,
    epilogue: str | None,
    activations: str | None,
    calls: Calls,
) -> Any:
    if _is_any_autocast_enabled():
        x, bias = _autocast(x, bias)
    if x.dtype not in HALF_TYPES or x.is_nested:
        return float_linear(x, weight.dequantized(x.dtype), bias, epilogue, calls)
    values, scale, zero, factor, order, packing = weight
    if order is not None:
        x = _in_order(x, order[0])
    if (
        activations
        and x.ndim > 1
        and calls.quantizing_pays(x, x.shape[:-1].numel(), weight)
        and not (is_grad_enabled() and needs_grad(x, bias))
    ):
        options = _quantized_operands(x, weight, activations, calls)
        return calls.linear(bias=bias, epilogue=epilogue, **options)
    return calls.linear(
        x, values, bias, epilogue=epilogue, scale_b=scale, zero_b=zero, dq_scale=factor,
        b_dtype=packing,
    )  # fmt: skip


def routed_linear(
    x: Tensor,
    weight: Tensor | Quantized,
    experts: Tensor,
    activations: str | None,
    calls: Calls,
    **terms: Any,
) -> Any:
    """`terms` are `bias`, and `epilogue` or `combine`."""
    if isinstance(weight, Tensor):
        return calls.routed_linear(x, weight, experts, **terms)
    values, scale, zero, factor, order, packing = weight
    if order is not None:
        if order.shape[1] > 1:
            return _part_by_part(x, weight, experts, calls, **terms)
        columns = order[experts.clamp(0, len(order) - 1), 0]
        x = (x if x.ndim == 3 else x[:, None].expand(columns.shape)).gather(2, columns)
    if activations and calls.quantizing_pays(x, experts.numel() // len(values), weight):
        options = _quantized_operands(x, weight, activations, calls)
        return calls.routed_linear(experts=experts, **terms, **options)
    return calls.routed_linear(
        x, values, experts, **terms, scale_b=scale, zero_b=zero, dq_scale=factor, b_dtype=packing
    )


def _part_by_part(
    x: Tensor, weight: Quantized, experts: Tensor, calls: Calls, bias: Any, epilogue: str | None
) -> Tensor:
    """A gate and its value that order their inputs differently run as experts of their own."""
    order: Any = weight.order
    parts = order.shape[1]
    grids = weight._replace(order=None, factor=None)
    apart = grids.mapped(lambda grid: grid.reshape(len(grid) * parts, -1, grid.shape[2]))
    factor = None if weight.factor is None else weight.factor.repeat_interleave(parts)
    apart = apart._replace(order=order.flatten(0, 1)[:, None], factor=factor)
    ids = (experts[..., None] * parts + torch.arange(parts, device=x.device)).flatten(1)
    bias = None if bias is None else bias.reshape(len(apart.values), -1)
    result = routed_linear(x, apart, ids, None, calls, bias=bias)
    return _epilogues.apply(epilogue, result.unflatten(1, (-1, parts)).flatten(2))


def _quantized_operands(
    x: Tensor, weight: Quantized, activations: str, calls: Calls
) -> dict[str, Any]:
    block = (1, 128 if weight.scale.shape[-1] > 1 else None)
    values, scale = calls.quantize(x, activations, block=block)
    return {
        "x": values,
        "weight": weight.values,
        "scale_a": scale,
        "scale_b": weight.scale,
        "dq_scale": weight.factor,
        "out_dtype": x.dtype,
    }


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    if x.shape[-1:] != order.shape:  # indexing would hide it
        raise lt.ArgumentError(
            f"x has shape {tuple(x.shape)}, but the layer takes {len(order)} inputs."
        )
    return x.index_select(-1, order)


def _autocast(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    device = "cuda" if x.is_cuda else "cpu"
    return autocast(x, device), autocast(bias, device)
