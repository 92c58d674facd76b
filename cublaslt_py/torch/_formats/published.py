"""Readers for GPTQ, AWQ, FP8, MXFP4, and the names that our own layers give their tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import cublaslt_py as lt

from ..._model.strided import ceil_div
from .._quantized import FP4, Quantized, as_bytes, packed
from .._rounding import GROUP
from .found import FLOATS, FP8, OWN, Found, Read, block_size, codes_in, group_size, setting

_WORDS = (torch.int32,)
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # of eight columns' codes in their word


def gptq(config: Mapping[str, Any]) -> Callable[[Found], Read]:
    bits, group = setting(config, "bits", (4, 8)), group_size(config)
    field = "checkpoint_format" if config.get("checkpoint_format") else "format"
    zero_offset = setting(config, field, ("gptq", "gptq_v2"), "gptq") == "gptq"

    def read(found: Found) -> Read:
        rows, columns = _matrix(found)
        words = found.take(".qweight", _WORDS, (ceil_div(columns * bits, 32), rows))
        scale, zero_words = _scales_and_zeros(found, bits, group)
        zero = (codes_in(zero_words, bits)[:, :rows] + zero_offset) & (2**bits - 1)
        values = as_bytes(words.T)[:, : columns * bits // 8].contiguous()
        if config.get("desc_act") and group:
            found.take(".g_idx", (torch.int32, torch.int64), (columns,))
        packing = "uint4" if bits == 4 else None
        weight = Quantized(values, scale, zero.T.contiguous(), packing=packing)
        return Read(found.in_groups(weight, ".g_idx"))

    return read


def awq(config: Mapping[str, Any]) -> Callable[[Found], Read]:
    setting(config, "bits", (4,), config.get("w_bit"))
    setting(config, "version" if config.get("version") else "format", ("gemm",), "gemm")
    group = group_size({"group_size": config.get("q_group_size"), **config})

    def by_row(words: Tensor, rows: int) -> Tensor:
        codes = codes_in(words, 4).reshape(len(words), -1, 8)[..., _AWQ_PLACES]
        return codes.flatten(1)[:, :rows].T.contiguous()

    def read(found: Found) -> Read:
        rows, columns = _matrix(found)
        words = found.take(".qweight", _WORDS, (columns, ceil_div(rows, 8)))
        scale, zero_words = _scales_and_zeros(found, 4, group)
        values = packed(by_row(words, rows))
        return Read(Quantized(values, scale, by_row(zero_words, rows), packing="uint4"))

    return read


def _matrix(found: Found) -> tuple[int, int]:
    if len(found.shape) != 2 or found.shape[1] % 2:
        raise lt.NotSupportedError(f"{found.key} has shape {found.shape}, which cannot be packed.")
    return found.shape[0], found.shape[1]


def _scales_and_zeros(found: Found, bits: int, group: int | None) -> tuple[Tensor, Tensor]:
    rows, groups = found.grid(1, group)[0]
    scale = found.take(".scales", FLOATS, (groups, rows)).T.contiguous()
    return scale, found.take(".qzeros", _WORDS, (groups, ceil_div(rows * bits, 32)))


def fp8(config: Mapping[str, Any]) -> Callable[[Found], Read]:
    has_blocks = config.get("weight_block_size") is not None
    block = block_size(config, "weight_block_size") if has_blocks else (None, None)

    def read(found: Found) -> Read:
        values = found.take("", FP8, found.shape)
        role = "_scale" if "_scale" in found.tensors else "_scale_inv"  # both multiply
        scale = found.take(role, (*FLOATS, torch.float8_e8m0fnu), *found.grid(*block))
        return Read(Quantized(values, scale), "fp8")

    return read


def mxfp4(config: Mapping[str, Any]) -> Callable[[Found], Read]:
    def read(found: Found) -> Read:
        grid = (*found.shape[:-1], found.shape[-1] // 32)
        values = found.take("_blocks", (torch.uint8,), (*grid, 16)).flatten(-2)
        scale = found.take("_scales", (torch.uint8,), grid).view(torch.float8_e8m0fnu)
        return Read(Quantized(values, scale, packing=FP4))

    return read


def state_dict(found: Found) -> Read:
    """What convert makes. Its first release saved that, with nothing in the config."""
    if OWN not in found.tensors and set(found.tensors) - {"_scale", "_zero"}:
        raise lt.ArgumentError(
            f"{found.key} is quantized in the checkpoint, but config.json has no "
            "quantization_config to say how."
        )
    if OWN in found.tensors and found.tensors[OWN].dtype == torch.uint8:
        values = found.take(OWN, (torch.uint8,), (*found.shape[:-1], found.shape[-1] // 2))
        scale = found.take("_scale", FLOATS, *found.grid(1, GROUP))
        zero = found.take("_zero", (torch.uint8,), *found.grid(1, GROUP))
        return Read(Quantized(values, scale, zero, packing="uint4"))
    values = found.take(OWN, (torch.int8, *FP8), found.shape)
    return Read(Quantized(values, found.take("_scale", FLOATS, *found.grid(1, None))))
