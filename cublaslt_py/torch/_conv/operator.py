"""The operator of conv, with torch's own backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import cublaslt_py as lt

from .._backward import REMEDY, prepare_gradients, term_gradients
from .._operator import Operator
from .._ops import ALL_OPTIONS, ALL_TENSORS
from .shapes import channel_axis, filter_axes, result_layout, torch_ordered_out

# Exported graphs hold the schema, so its order is fixed.
_GEOMETRY = (
    "int[] stride",
    "int[] padding",
    "int[] dilation",
    "int groups",
    "bool channels_last",
    "str? named_padding=None",
    "bool torch_order=False",  # a converted layer's call, which has no other options
)


def _run(named_padding: str | None = None, torch_order: bool = False, **given: Any) -> Any:
    if named_padding is not None:
        given["padding"] = named_padding
    if torch_order and "out" not in given:
        names = "x", "weight", "stride", "padding", "dilation"
        given["out"] = torch_ordered_out(*(given[name] for name in names))
    return lt.conv(**given)


def _empty(given: dict[str, Any], dtype: torch.dtype) -> Tensor:
    x: Tensor = given["x"]
    return x.new_empty_strided(*result_layout(x, given["weight"], given), dtype=dtype)


def _save(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
    x, weight = inputs[:2]
    if output.is_complex():
        raise lt.NotSupportedError(f"x is {x.dtype}, for which conv has no gradient. {REMEDY}")
    if x.requires_grad and keyword_only_inputs["b_dtype"]:
        raise lt.NotSupportedError(
            f"x requires grad, but conv has none through a weight with b_dtype. {REMEDY}"
        )
    prepare_gradients(ctx, inputs, keyword_only_inputs, output, x, weight)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, scale_b, dq_scale, zero_b = ctx.saved_tensors
    options, wanted = ctx.options, ctx.needs_input_grad[:2]
    grads = term_gradients(ctx, grad, channel_axis(x, weight, options["channels_last"]))
    if any(wanted):
        if options["alpha"] is not None:
            grad = grad * options["alpha"]
        if dq_scale is not None:
            grad = grad * dq_scale.reshape(())
        weight = _real(weight, scale_b, options["zero"] if zero_b is None else zero_b, x.dtype)
        grads[:2] = _operand_gradients(grad.to(x.dtype), x, weight, options, wanted)
    return tuple(grads)


def _real(weight: Tensor, scale: Tensor | None, zero: Any, dtype: torch.dtype) -> Tensor:
    if scale is None and zero is None:
        return weight.to(dtype)
    wide = torch.promote_types(dtype, torch.float32)

    def by_channel(values: Any, default: int) -> Any:
        if isinstance(values, Tensor):
            return values.to(weight.device, wide).reshape(-1, *[1] * (weight.ndim - 1))
        return default if values is None else values

    real: Tensor = (weight.to(wide) - by_channel(zero, 0)) * by_channel(scale, 1)
    return real.to(dtype)


def _operand_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, options: dict[str, Any], wanted: tuple[bool, bool]
) -> tuple[Tensor | None, Tensor | None]:
    """torch takes a batch, with channels first, and the same padding at both ends."""
    is_batched, last = x.ndim == weight.ndim, options["channels_last"]
    grad, image = ((t if is_batched else t[None]).movedim(-1 if last else 1, 1) for t in (grad, x))
    unpadded = tuple(map(slice, image.shape))
    axes, afters = zip(*filter_axes(weight, options), strict=True)
    odd = [after - axis.before for axis, after in zip(axes, afters, strict=True)]
    if any(odd):
        image = functional.pad(image, [n for extra in reversed(odd) for n in (0, extra)])
    _, _, stride, dilation, padding = zip(*axes, strict=True)
    of_x, of_weight, _ = torch.ops.aten.convolution_backward(
        grad, image, weight, None, stride, padding, dilation, False, [0] * len(axes),
        options["groups"], [*wanted, False],
    )  # fmt: skip
    if wanted[0]:
        of_x = (of_x[unpadded] if any(odd) else of_x).movedim(1, -1 if last else 1)
        of_x = of_x if is_batched else of_x[0]
    return of_x if wanted[0] else None, of_weight if wanted[1] else None


operator = Operator("conv", _run, ALL_TENSORS, (*_GEOMETRY, *ALL_OPTIONS), _empty)
operator.returning.register_autograd(_gradients, setup_context=_save)
