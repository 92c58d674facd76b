"""Writing a quantized matrix as compressed-tensors."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

import cublaslt_py as lt

from ..._model.strided import ceil_div
from .._quantized import FP4, Quantized, as_bytes, packed, reinterpreted, with_row_scales
from .compressed import E4M3, E8M0, Scheme, read_by
from .found import GROUPS, Found

Written = tuple[Scheme, dict[str, Tensor]]  # with the tensors by role


def written(weight: Quantized, activations: str | None) -> Written | None:
    """None if the format cannot hold it."""
    if weight.order is not None or weight.values.dtype == torch.float8_e5m2:
        return None
    if weight.packing == FP4:
        return _written_fp4(weight)
    if weight.scale.itemsize == 1 or weight.factor is not None:
        weight = weight._replace(scale=weight.whole_scale())
    values, scale, (rows, columns) = weight.values, weight.scale, weight.shape
    fp8 = Scheme("float", 8, (None, None), True, activations)
    if values.dtype == E4M3 and scale.numel() == 1:
        return fp8, {"": values, "_scale": scale.flatten()}
    if values.dtype == E4M3 and scale.shape == (ceil_div(rows, 128), ceil_div(columns, 128)):
        return fp8._replace(block=(128, 128)), {"": values, "_scale": scale}

    group = math.gcd(weight.block[1], columns)  # its groups must divide a row
    if group != columns and group not in GROUPS:
        return None
    weight, block = (
        _regrouped(with_row_scales(weight), group),
        (1, None if group == columns else group),
    )
    if values.dtype == E4M3:
        return fp8._replace(block=block), {"": values, "_scale": weight.scale}
    bits = 4 if weight.packing else 8
    if (tensors := _written_integers(weight, bits, activations)) is None:
        return None
    return Scheme("int", bits, block, "_zero_point" not in tensors, activations), tensors


def read_saved(found: Found, like: Quantized) -> Quantized:
    """What `written` made of a weight of that form."""
    saved = written(like.mapped(lambda tensor: tensor.to("meta")), None)
    if saved is None:
        raise lt.ArgumentError(f"{found.key} is in compressed-tensors form, unlike the layer.")
    weight = read_by(found, saved[0])
    repeats = like.block[1] // weight.block[1]
    zero = None if weight.zero is None else weight.zero[:, ::repeats].contiguous()
    return weight._replace(scale=weight.scale[:, ::repeats].contiguous(), zero=zero)


def _written_fp4(weight: Quantized) -> Written | None:
    scheme, form = Scheme("float", 4, weight.block), (weight.scale.dtype, weight.block)
    if weight.shape[1] % weight.block[1]:
        return None
    if form == (E8M0, (1, 32)) and weight.factor is None:
        return scheme, {"_packed": weight.values, "_scale": as_bytes(weight.scale)}
    if form == (E4M3, (1, 16)):
        divisor = torch.ones(1) if weight.factor is None else 1 / weight.factor.reshape(1)
        return scheme, {"_packed": weight.values, "_scale": weight.scale, "_global_scale": divisor}
    return None


def _regrouped(weight: Quantized, group: int) -> Quantized:
    groups = torch.arange(0, weight.shape[1], group, device=weight.values.device) // weight.block[1]
    zero = None if weight.zero is None else weight.zero[:, groups]
    return weight._replace(scale=weight.scale[:, groups], zero=zero)


def _written_integers(
    weight: Quantized, bits: int, activations: str | None
) -> dict[str, Tensor] | None:
    if activations:
        return {"": weight.values, "_scale": weight.scale}
    half = 1 << bits - 1
    is_signed = weight.packing == "int4" or weight.values.dtype == torch.int8
    codes = as_bytes(weight.values) ^ (0x88 if bits == 4 else 0x80) * is_signed
    tensors = {
        "_packed": _words(codes),
        "_scale": weight.scale,
        "_shape": torch.tensor(weight.shape),
    }
    if is_signed and weight.zero is None:
        return tensors
    zero = torch.zeros_like(weight.scale) if weight.zero is None else weight.zero
    zero = zero.float().T + half * is_signed
    if not (zero.is_meta or torch.equal(zero, zero.round().clamp(0, 2 * half - 1))):
        return None
    zero = pad(zero, (0, zero.shape[1] % 2)).to(torch.uint8)
    return {**tensors, "_zero_point": _words(packed(zero) if bits == 4 else zero).T}


def _words(codes: Tensor) -> Tensor:
    return reinterpreted(pad(codes, (0, -codes.shape[1] % 4)), torch.int32)
