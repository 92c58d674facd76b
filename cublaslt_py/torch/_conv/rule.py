"""Which convolutions convert takes, and which of their calls run here: where that is faster."""

import math
import operator

import torch
from torch import Tensor, nn

from ..._model.windows import MOST_SPAN, MOST_STRIDE
from .._products import HALF_TYPES, capability

_KINDS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_STEM_CHANNELS, _LEAST_OUT_CHANNELS = 4, 32
_STEP_CHANNELS = 64  # that the tile kernel takes from a pixel at once


def takes_layer(layer: nn.Module) -> bool:
    """`benchmarks/conv.py` times each kind that it takes, and some that it leaves."""
    if not (isinstance(layer, _KINDS) and _keeps_torchs_forward(type(layer))):
        return False
    if layer.groups != 1 or layer.padding_mode != "zeros" or math.prod(layer.kernel_size) == 1:
        return False
    if not layer.in_channels or layer.out_channels < _LEAST_OUT_CHANNELS:  # a lazy layer has 0
        return False
    steps = layer.stride, layer.dilation, *[layer.padding] * (not isinstance(layer.padding, str))
    if not all(isinstance(x, tuple) and len(x) == len(layer.kernel_size) for x in steps):
        return False  # torch lets a program write these in short
    is_stem = layer.in_channels <= _MOST_STEM_CHANNELS
    return is_stem or layer.stride == layer.kernel_size or _is_read_in_place(layer)


def _is_read_in_place(layer: nn.Conv1d | nn.Conv2d | nn.Conv3d) -> bool:
    """And with little waste. In three dimensions that gains little."""
    spans = [(n - 1) * step + 1 for n, step in zip(layer.kernel_size, layer.dilation, strict=True)]
    sides = () if isinstance(layer.padding, str) else layer.padding
    if max(layer.stride) > MOST_STRIDE or any(map(operator.ge, sides, spans)):
        return False
    if isinstance(layer, nn.Conv1d):
        return layer.in_channels >= _STEP_CHANNELS
    fills_steps = layer.in_channels % _STEP_CHANNELS == 0
    return isinstance(layer, nn.Conv2d) and fills_steps and max(spans) <= MOST_SPAN[2]


def takes_call(x: Tensor, dtype: torch.dtype) -> bool:
    """`dtype` is that of both operands, after autocast."""
    return dtype in HALF_TYPES and capability(x) == (9, 0)


def _keeps_torchs_forward(kind: type) -> bool:
    return any(
        all(getattr(kind, name) is getattr(base, name) for name in ("forward", "_conv_forward"))
        for base in _KINDS
    )
