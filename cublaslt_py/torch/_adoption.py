"""Which modules are layers of ours, or can become one, and how they do."""

from typing import Any

import torch
from torch import nn

from ._classes import adopted, change_class
from ._conv import rule
from ._conv.layer import Conv
from ._holder import Holder
from ._layers import Linear, QuantizedLinear
from ._products import HALF_TYPES
from ._quantized import Quantized
from ._transformers import Conv1D, Experts, expert_weights, gate_epilogue, is_named

_FLOAT_TYPES = (*HALF_TYPES, torch.float32, torch.float64, torch.complex64, torch.complex128)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def weight_names(module: nn.Module) -> tuple[str, ...]:
    """Those that can be quantized. Empty unless it is a linear layer or experts that we run."""
    if isinstance(module, Experts):
        return module.weight_names
    if isinstance(module, nn.Linear | Conv1D) or is_named(module, "Conv1D"):
        return ("weight",)
    return expert_weights(module) or ()


def is_layer(module: nn.Module) -> bool:
    """Whether it is of a kind that we run."""
    return bool(weight_names(module)) or isinstance(module, Conv) or rule.takes_layer(module)


def is_convolution(module: nn.Module) -> bool:
    """Of any kind, transposed ones too."""
    return isinstance(module, nn.modules.conv._ConvNd)


def why_not_adopt(layer: nn.Module) -> str | None:
    kind = type(layer)
    if nn.utils.parametrize.is_parametrized(layer):
        return "it is parametrized"
    is_plain = kind in (nn.Linear, Linear, QuantizedLinear) or is_named(layer, "FalconLinear")
    if isinstance(layer, nn.Linear) and not is_plain:
        return f"{kind.__name__} is a subclass of nn.Linear"
    forward = vars(layer).get("_old_forward" if "_hf_hook" in vars(layer) else "forward")
    has_own_forward = forward not in (None, kind.forward.__get__(layer))
    if has_own_forward or any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has hooks or its own forward"
    for name in ["weight"] if is_convolution(layer) else float_weights(layer):
        weight = getattr(layer, name)
        if type(weight) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__}, not a plain Parameter"
        if weight.layout != torch.strided or weight.dtype not in _FLOAT_TYPES:
            return f"its weight is {weight.dtype}, {weight.layout}"
    return None


def float_weights(layer: nn.Module) -> list[str]:
    held = layer.quantized_weights() if isinstance(layer, Holder) else ()
    return [name for name in weight_names(layer) if name not in held]


def adopt(layer: Any) -> None:
    """Makes it a layer of ours, with the weights that it has."""
    if isinstance(layer, Holder | Conv):
        return
    if isinstance(layer, nn.Linear):
        change_class(layer, Linear)
        vars(layer).setdefault("epilogue", None)
    elif is_convolution(layer):
        change_class(layer, adopted(Conv, layer.__class__))
    elif names := expert_weights(layer):
        vars(layer).update(weight_names=names, epilogue=gate_epilogue(layer))
        change_class(layer, adopted(Experts, layer.__class__))
    else:
        change_class(layer, adopted(Conv1D, layer.__class__))


def hold(layer: Any, name: str, stored: Quantized, dtype: torch.dtype) -> None:
    """Gives an adopted layer a quantized weight."""
    if type(layer) is Linear:
        change_class(layer, QuantizedLinear)
    layer.hold(name, stored, dtype)


def oriented(layer: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """One of a module's float weights as (..., N, K), or back."""
    is_transposed = getattr(layer, "is_transposed", False) or is_named(layer, "Conv1D")
    return weight.mT if is_transposed else weight
