"""conv: straight to the library when it can be, through an operator otherwise."""

from typing import Any

from torch import Tensor, is_grad_enabled

import cublaslt_py as lt

from .._functional import record
from .._recording import is_intercepted, needs_grad, number, operator_arguments
from .operator import operator
from .shapes import channel_axis, geometry_arguments


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    channels_last: bool = False,
    **options: Any,
) -> Any:
    """cublaslt_py.conv that follows autograd and autocast, and that torch.compile can trace."""
    if (
        is_intercepted(x)
        or x.is_meta
        or (is_grad_enabled() and needs_grad(x, weight, bias, *options.values()))
    ):
        geometry = geometry_arguments(stride, padding, dilation, groups, channels_last)
        return recorded_conv(x, weight, bias, geometry, **options)
    return lt.conv(
        x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups,
        channels_last=channels_last, **options,
    )  # fmt: skip


def recorded_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: dict[str, Any],
    /,
    *,
    addend: Tensor | None = None,
    beta: Any = None,
    **options: Any,
) -> Tensor:
    tensors = {"x": x, "weight": weight, "bias": bias, "addend": addend}
    given = {**operator_arguments("conv", tensors, **options), **geometry}
    given["beta"] = number("beta", beta)
    return record("conv", operator, given, channel_axis(x, weight, given["channels_last"]))
