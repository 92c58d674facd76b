"""Checking the tensors from which a user makes a quantized layer."""

from typing import Any

import torch
from torch import Tensor

import cublaslt_py as lt

from .._model import scales
from .._model.dtypes import parse
from .._model.strided import Strided
from ._operator import torch_dtype
from ._quantized import FP4, Quantized

_FOUR_BITS = ("int4", "uint4", FP4)
_EIGHT_BITS = ("int8", "uint8", "float8_e4m3fn", "float8_e5m2")


def from_operands(weight: Any, scale: Any, zero: Any, factor: Any, b_dtype: Any) -> Quantized:
    for name, value in (("weight", weight), ("scale_b", scale)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch tensor, not {type(value).__name__}.")
    kind = parse(b_dtype or weight.dtype, "weight").name
    if weight.ndim != 2 or kind not in (*_FOUR_BITS, *_EIGHT_BITS):
        raise lt.ArgumentError(
            f"weight is {kind} of shape {tuple(weight.shape)}, but must be (N, K), of 8 or 4 bits. "
            "Name a packed type with b_dtype=, or quantize a float layer with convert."
        )
    if weight.stride(1) != 1 and parse(kind, "weight").bits != 8 * weight.itemsize:
        raise lt.ArgumentError("weight must be packed along K, its last axis, with stride 1.")
    packing = kind if kind in _FOUR_BITS else None
    values = weight.detach().contiguous().view(torch.uint8 if packing else torch_dtype(kind, ""))
    shape = Quantized(values, scale, packing=packing).shape
    if zero is not None:
        zero = _zero_points(zero, scale, kind)
    scale, zero = (x if x is None else _grid(x.detach()) for x in (scale, zero))
    described = Strided.dense("scale_b", parse(scale.dtype, "scale_b"), tuple(scale.shape))
    scales.check_type(described)
    scales.fit(described, shape, ())
    if factor is not None:
        factor = torch.as_tensor(factor, dtype=torch.float32, device=values.device).detach()
        if factor.numel() != 1:
            raise lt.ArgumentError(f"dq_scale has shape {tuple(factor.shape)}; pass one value.")
        factor = factor.reshape(())
    return Quantized(values, scale, zero, factor, None, packing)


def _grid(values: Tensor) -> Tensor:
    return values.reshape(-1, 1) if values.ndim < 2 else values


def _zero_points(zero: Any, scale: Tensor, kind: str) -> Tensor:
    if "int" not in kind:
        raise lt.ArgumentError(f"zero_b is for integer weights, and this one is {kind}.")
    if not isinstance(zero, Tensor):
        # The kernels are fastest with zero points of the weight's own signedness.
        whole = torch.uint8 if kind.startswith("u") else torch.int8
        fits = zero in range(torch.iinfo(whole).min, torch.iinfo(whole).max + 1)
        zero = torch.tensor(zero, dtype=whole if fits else torch.float32, device=scale.device)
    if zero.numel() != 1 and zero.shape != scale.shape:
        raise lt.ArgumentError(
            f"zero_b has shape {tuple(zero.shape)}, but must be one value, or have scale_b's shape "
            f"{tuple(scale.shape)}."
        )
    spread: Tensor = zero.reshape(()).expand(scale.shape) if zero.numel() == 1 else zero
    return spread.contiguous()
