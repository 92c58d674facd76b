"""The custom operators, through which autograd and torch.compile see the library."""

from typing import Any

import torch
from torch import Tensor

import cublaslt_py as lt

from .._model.dtypes import parse
from .._model.problem import GATES
from .._model.scales import WHOLE
from .._operations.matmul.arguments import SCALES, default_out_dtype
from .._operations.quantize import new_scale_layout

_REMEDY = "Detach the inputs, or call under torch.no_grad()."


def torch_dtype(dtype: Any, argument: str) -> torch.dtype:
    """The torch dtype for any of the library's ways to name one."""
    if isinstance(dtype, torch.dtype):
        return dtype
    name = parse(dtype, argument).name
    named: torch.dtype = getattr(torch, f"{name}_x2" if name == "float4_e2m1fn" else name)
    return named


# An operator's argument has one type, so factors that are host numbers arrive folded into `alpha`,
# or as `divisor` for scale_out.
@torch.library.custom_op(
    "cublaslt_py::linear",
    mutates_args=(),
    schema="(Tensor x, Tensor weight, Tensor? bias, Tensor? addend, Tensor? scale_a, "
    "Tensor? scale_b, Tensor? dq_scale, Tensor? scale_out, *, Scalar? alpha=None, "
    "Scalar? beta=None, float? divisor=None, str? epilogue=None, ScalarType? out_dtype=None, "
    "str precision='default', bool batch_invariant=False) -> Tensor",
)
def linear(x: Tensor, weight: Tensor, *terms: Any, divisor: Any = None, **options: Any) -> Any:
    options |= zip(("bias", "addend", *SCALES), terms, strict=True)
    if options["scale_out"] is None:
        options["scale_out"] = divisor
    return lt.linear(x, weight, **options)


@linear.register_fake
def _linear_result(x: Tensor, weight: Tensor, *terms: Tensor | None, **options: Any) -> Tensor:
    columns = weight.shape[0] // 2 if options.get("epilogue") in GATES else weight.shape[0]
    dtype = options.get("out_dtype")
    if dtype is None:
        given = [*terms, *map(options.get, ("alpha", "beta", "divisor", "epilogue"))]
        plain = all(value is None for value in given)
        dtype = getattr(torch, default_out_dtype(parse(x.dtype, "x"), plain).name)
    return x.new_empty((*x.shape[:-1], columns), dtype=dtype)


def _save(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
    x, weight, bias, addend, scale_a, scale_b, dq_scale, scale_out = inputs
    options = keyword_only_inputs
    if any(value is not None for value in (options["epilogue"], options["divisor"], scale_out)):
        raise lt.NotSupportedError(
            "The operator has no gradient through an epilogue or scale_out. "
            "Call cublaslt_py.torch.linear, which has."
        )
    if output.itemsize == 1:
        raise lt.NotSupportedError(f"A {output.dtype} result has no gradient. {_REMEDY}")
    scaled_x = scale_a is not None or x.itemsize == 1
    scaled_weight = scale_b is not None or weight.itemsize == 1
    for name, tensor, refused in [
        ("x", x, scaled_x),
        ("weight", weight, scaled_x or scaled_weight),
        ("scale_a", scale_a, True),
        ("scale_b", scale_b, True),
        ("dq_scale", dq_scale, True),
    ]:
        if refused and tensor is not None and tensor.requires_grad:
            raise lt.NotSupportedError(
                f"{name} requires grad, but scales and quantized operands get none. {_REMEDY}"
            )
    # Each operand serves only the other's gradient.
    ctx.save_for_backward(
        x if weight.requires_grad else None, weight if x.requires_grad else None, scale_b, dq_scale
    )
    ctx.options = options
    ctx.dtype = x.dtype
    ctx.terms = [None if term is None else (term.shape, term.dtype) for term in (bias, addend)]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, scale_b, dq_scale = ctx.saved_tensors
    alpha, beta, precision = (ctx.options[name] for name in ("alpha", "beta", "precision"))

    def times(left: Tensor, right: Tensor, scale: Tensor | None) -> Tensor:
        """left @ conj(alpha * dq_scale * scale * right)"""
        if scale is not None:  # one value or one for each row of `right`, unless it has more axes
            scale = scale.mT if scale.ndim >= 2 else scale.reshape(1, -1)
        operands = left.to(ctx.dtype), right.conj().mT, None, None, None, scale, dq_scale, None
        product: Tensor = linear(*operands, alpha=_conjugate(alpha), precision=precision)
        return product

    grads: list[Tensor | None] = [None] * 8
    if weight is not None:
        grads[0] = times(grad, weight, scale_b)
    if x is not None:
        grads[1] = times(_rows(grad).mT, _rows(x), None)
    if ctx.needs_input_grad[2]:
        grads[2] = _summed(_rows(grad), *ctx.terms[0])
    if ctx.needs_input_grad[3]:
        grads[3] = _summed(grad if beta is None else grad * _conjugate(beta), *ctx.terms[1])
    return tuple(grads)


def _conjugate(number: complex | None) -> Any:
    return number.conjugate() if isinstance(number, complex) else number


def _rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2)


def _summed(grad: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The gradient of a term that was converted and broadcast."""
    return (grad if dtype.is_complex else grad.real).sum_to_size(shape).to(dtype)


linear.register_autograd(_gradients, setup_context=_save)


@torch.library.custom_op(
    "cublaslt_py::quantize",
    mutates_args=(),
    schema="(Tensor x, ScalarType dtype, int[]? block, Tensor? scale, float? divisor) -> Tensor[]",
)
def quantize(
    x: Tensor,
    dtype: torch.dtype,
    block: list[int] | None,
    scale: Tensor | None,
    divisor: float | None,
) -> list[Tensor]:
    """The values, and the scale unless it was given: an operator may not return its input."""
    given = divisor if scale is None else scale
    sizes = block and tuple(None if size == WHOLE else size for size in block)
    values, made = lt.quantize(x, dtype, block=sizes, scale=given)
    return [values, made] if given is None else [values]


@quantize.register_fake
def _quantize_results(
    x: Tensor, dtype: torch.dtype, block: list[int] | None, *given: Any
) -> list[Tensor]:
    values = x.new_empty(x.shape, dtype=dtype)
    if any(scale is not None for scale in given):
        return [values]
    layout = new_scale_layout(x.shape, None if block is None else tuple(block))
    return [values, x.new_empty_strided(*layout, dtype=torch.float32)]
