"""What the backward passes of linear and conv share: the refusals, and the terms' gradients."""

from typing import Any

import torch
from torch import Tensor

import cublaslt_py as lt

REMEDY = "Detach the inputs, or call under torch.no_grad()."


def prepare_gradients(
    ctx: Any, inputs: Any, options: dict[str, Any], output: Tensor, *operands: Tensor | None
) -> None:
    """Refuses what has no gradient, and saves `operands` with the weight's factors."""
    x, weight, bias, addend, scale_a, scale_b, dq_scale, scale_out, *more = inputs
    zero_b = more[0] if more else None
    if any(value is not None for value in (options["epilogue"], options["divisor"], scale_out)):
        raise lt.NotSupportedError(
            "The operator has no gradient through an epilogue or scale_out. "
            "Call its function in cublaslt_py.torch, which has."
        )
    if output.itemsize == 1:
        raise lt.NotSupportedError(f"A {output.dtype} result has no gradient. {REMEDY}")
    scaled_x = scale_a is not None or x.itemsize == 1
    scaled_weight = scale_b is not None or weight.itemsize == 1 or options.get("b_dtype")
    for name, tensor, refused in [
        ("x", x, scaled_x),
        ("weight", weight, scaled_x or scaled_weight),
        ("scale_a", scale_a, True),
        ("scale_b", scale_b, True),
        ("dq_scale", dq_scale, True),
        ("zero_b", zero_b, True),
    ]:
        if refused and tensor is not None and tensor.requires_grad:
            raise lt.NotSupportedError(
                f"{name} requires grad, but scales, zero points and quantized operands get none. "
                f"{REMEDY}"
            )
    ctx.save_for_backward(*operands, scale_b, dq_scale, zero_b)
    ctx.options = options
    ctx.dtype = x.dtype
    ctx.terms = [None if term is None else (term.shape, term.dtype) for term in (bias, addend)]


def term_gradients(ctx: Any, grad: Tensor, channels: int = -1) -> list[Tensor | None]:
    """One for each input, with the bias's and the addend's filled in."""
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    beta = ctx.options["beta"]
    if ctx.needs_input_grad[2]:
        grads[2] = _summed(grad[None].movedim(channels, -1), *ctx.terms[0])
    if ctx.needs_input_grad[3]:
        grads[3] = _summed(grad if beta is None else grad * conjugate(beta), *ctx.terms[1])
    return grads


def conjugate(number: complex | None) -> Any:
    return number.conjugate() if isinstance(number, complex) else number


def _summed(grad: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The gradient of a term that was converted and broadcast."""
    return (grad if dtype.is_complex else grad.real).sum_to_size(shape).to(dtype)
