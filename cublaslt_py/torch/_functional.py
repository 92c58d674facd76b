"""linear and quantize: straight to the library when they can be, through an operator otherwise."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled

import cublaslt_py as lt

from .._model.scales import WHOLE
from . import _epilogues, _ops
from ._operator import torch_dtype, weight_shape
from ._recording import (
    is_intercepted,
    needs_grad,
    number,
    operator_arguments,
    refuse_gradient,
    refuse_tangents,
    tensor_or_number,
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
    """cublaslt_py.linear that follows autograd and autocast, and that torch.compile can trace."""
    if is_intercepted(x) or (is_grad_enabled() and needs_grad(x, weight, bias, *options.values())):
        return _recorded_linear(x, weight, bias, **options)
    return lt.linear(x, weight, bias, **options)


def quantize(
    x: Tensor, dtype: Any, *, block: tuple[int | None, int | None] | None = None, scale: Any = None
) -> tuple[Tensor, Any]:
    """cublaslt_py.quantize that torch.compile can trace. It has no gradient."""
    if is_grad_enabled() and needs_grad(x, scale):
        raise lt.NotSupportedError(
            "quantize has no gradient, and its input requires one. "
            "Call it under torch.no_grad(), or on x.detach()."
        )
    if not (is_intercepted(x) and isinstance(x, Tensor)):
        return lt.quantize(x, dtype, block=block, scale=scale)
    refuse_tangents(x, scale)
    sizes = block and [WHOLE if size is None else size for size in block]  # an int[] has no None
    given = tensor_or_number("scale", scale)
    results = _ops.quantize(x, torch_dtype(dtype, "dtype"), sizes, *given)
    return results[0], results[1] if scale is None else scale


def _recorded_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    addend: Tensor | None = None,
    beta: Any = None,
    **options: Any,
) -> Tensor:
    tensors = {"x": x, "weight": weight, "bias": bias, "addend": addend}
    given = operator_arguments("linear", tensors, **options)
    given["beta"] = number("beta", beta)
    if x.ndim == 0 or weight.ndim != 2:
        raise lt.ArgumentError(
            f"x must have shape (..., K) and weight (N, K), not {tuple(x.shape)} and "
            f"{tuple(weight.shape)}."
        )
    return record("linear", _ops.product, given)


def record(
    function: str, operator: Callable[..., Tensor], given: dict[str, Any], channels: int = -1
) -> Tensor:
    """Calls an operator that has a gradient. `channels` is N's axis in the result, from the end."""
    _epilogues.check(given["epilogue"], weight_shape(given["weight"], given["b_dtype"])[0])
    if given["out"] is not None:
        refuse_gradient(f"{function} with out=", given, "take the returned tensor")
    if is_grad_enabled() and needs_grad(*given.values()):
        return _unfused(operator, channels, **given)
    return operator(**given)


def _unfused(
    operator: Callable[..., Tensor],
    channels: int,
    epilogue: str | None,
    scale_out: Tensor | None,
    divisor: Any,
    **given: Any,
) -> Tensor:
    """The backward pass needs the value before the epilogue, which a fused call does not keep."""
    if epilogue and given["x"].is_complex():
        raise lt.ArgumentError(
            f"epilogue is {epilogue!r}, but {given['x'].dtype} takes no activation."
        )
    result = _epilogues.apply(epilogue, operator(**given, scale_out=None), channels)
    if scale_out is None:
        return result if divisor is None else result / divisor
    if scale_out.numel() != 1 or not scale_out.is_floating_point():
        raise lt.ArgumentError(
            f"scale_out is {scale_out.dtype} of shape {tuple(scale_out.shape)}, but must be a "
            "number or one float element."
        )
    return result / scale_out.reshape(())
