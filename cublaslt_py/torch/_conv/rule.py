"""Which convolutions convert takes, and which of their calls run here: where that is faster."""

import math

import torch
from torch import Tensor, nn

from .._products import HALF_TYPES, capability

_KINDS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_STEM_CHANNELS = 8
_LEAST_1D_CHANNELS = 64


def takes_layer(layer: nn.Module) -> bool:
    if not (isinstance(layer, _KINDS) and _keeps_torchs_forward(type(layer))):
        return False
    if layer.groups != 1 or layer.padding_mode != "zeros" or math.prod(layer.kernel_size) == 1:
        return False
    is_stem = 0 < layer.in_channels <= _MOST_STEM_CHANNELS  # or a patch embedding; lazy ones have 0
    is_wide_1d = isinstance(layer, nn.Conv1d) and layer.in_channels >= _LEAST_1D_CHANNELS
    return is_stem or is_wide_1d


def takes_call(layer: nn.Module, x: Tensor, dtype: torch.dtype) -> bool:
    """`dtype` is that of both operands, after autocast."""
    return dtype in HALF_TYPES and capability(x) == (9, 0)


def _keeps_torchs_forward(kind: type) -> bool:
    return any(
        all(getattr(kind, name) is getattr(base, name) for name in ("forward", "_conv_forward"))
        for base in _KINDS
    )
