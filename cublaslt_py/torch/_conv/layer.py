"""What convert makes of nn.Conv1d, nn.Conv2d and nn.Conv3d."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled
from torch.autograd import forward_ad

import cublaslt_py as lt

from .._classes import Adopted
from .._layers import weight_and_bias
from .._recording import autocast, autocast_type, needs_grad
from .._shortcut import is_traced
from . import recorded_conv, rule
from .shapes import geometry_arguments, torch_ordered_out


class Conv(Adopted):
    """Its results are laid out as torch's. Calls that the rule does not take are left to torch."""

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        """peft makes adapters of a layer's class. They get torch's: the rule has not seen them."""
        kinds = type(self).__mro__
        self.__class__ = kinds[kinds.index(Adopted) + 1]
        self.__init__(*arguments, **options)

    def forward(self: Any, input: Tensor) -> Any:
        return convolved(self, input, lt.conv)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, by cublaslt_py"


def convolved(layer: Any, x: Tensor, direct: Callable[..., Any]) -> Any:
    """`direct` is lt.conv, or what stands in for it."""
    weight, bias = weight_and_bias(layer)
    if layer.padding_mode != "zeros" or _is_for_torch_alone(x):
        return layer._conv_forward(x, weight, bias)
    device = _is_any_autocast_enabled() and ("cuda" if x.is_cuda else "cpu")
    dtype = autocast_type(x, device) if device else x.dtype
    weight_type = autocast_type(weight, device) if device else weight.dtype
    if dtype != weight_type or not rule.takes_call(x, dtype):
        return layer._conv_forward(x, weight, bias)

    stride, padding, dilation, groups = layer.stride, layer.padding, layer.dilation, layer.groups
    if is_traced(x) or (is_grad_enabled() and needs_grad(x, weight, bias)):
        geometry = geometry_arguments(stride, padding, dilation, groups)
        return recorded_conv(x, weight, bias, {**geometry, "torch_order": True})
    if device:
        x, weight, bias = (autocast(tensor, device) for tensor in (x, weight, bias))
    return direct(
        x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups,
        out=torch_ordered_out(x, weight, stride, padding, dilation),
    )  # fmt: skip


def _is_for_torch_alone(x: Any) -> bool:
    """Such as torch.fx's proxies, other devices, torch.func's transforms and forward-mode AD."""
    return (
        not (isinstance(x, Tensor) and (x.is_cuda or x.is_cpu))
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
