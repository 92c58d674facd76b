"""The custom operators, through which autograd and torch.compile see the library."""

from typing import Any, cast

import torch
from torch import Tensor

import cublaslt_py as lt

from .._model.dtypes import parse
from .._model.problem import GATES
from .._model.scales import WHOLE
from .._model.strided import resized
from .._operations.checks import SCALES, default_out_dtype
from .._operations.quantize import new_scale_layout

_REMEDY = "Detach the inputs, or call under torch.no_grad()."
_TERMS = ("bias", "addend", *SCALES, "zero_b")


def torch_dtype(dtype: Any, argument: str) -> torch.dtype:
    """The torch dtype for any of the library's ways to name one."""
    if isinstance(dtype, torch.dtype):
        return dtype
    name = parse(dtype, argument).name
    named: torch.dtype = getattr(torch, f"{name}_x2" if name == "float4_e2m1fn" else name)
    return named


def weight_rows(weight: Tensor, b_dtype: str | None) -> int:
    """N. Where an element holds several values, they may be packed along either axis."""
    if b_dtype is None and weight.itemsize > 1:
        return weight.shape[0]
    bits = 8 * weight.itemsize, parse(b_dtype or weight.dtype, "b_dtype").bits
    return resized(tuple(weight.shape), weight.stride(), *bits, "weight")[0][0]


def _linear(
    x: Tensor, weight: Tensor, *terms: Any, divisor: Any = None, zero: Any = None, **options: Any
) -> Any:
    options |= zip(_TERMS, terms, strict=False)
    for name, number in (("scale_out", divisor), ("zero_b", zero)):
        if number is not None and options[name] is None:
            options[name] = number
    return lt.linear(x, weight, **options)


def _linear_result(x: Tensor, weight: Tensor, *terms: Tensor | None, **options: Any) -> Tensor:
    rows = weight_rows(weight, options.get("b_dtype"))
    columns = rows // 2 if options.get("epilogue") in GATES else rows
    dtype = options.get("out_dtype")
    if dtype is None:
        given = [*terms, *map(options.get, ("alpha", "beta", "divisor", "epilogue"))]
        plain = all(value is None for value in given)
        dtype = getattr(torch, default_out_dtype(parse(x.dtype, "x"), plain).name)
    return x.new_empty((*x.shape[:-1], columns), dtype=dtype)


def _save(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
    x, weight, bias, addend, scale_a, scale_b, dq_scale, scale_out, *more = inputs
    zero_b = more[0] if more else None
    options = keyword_only_inputs
    if any(value is not None for value in (options["epilogue"], options["divisor"], scale_out)):
        raise lt.NotSupportedError(
            "The operator has no gradient through an epilogue or scale_out. "
            "Call cublaslt_py.torch.linear, which has."
        )
    if output.itemsize == 1:
        raise lt.NotSupportedError(f"A {output.dtype} result has no gradient. {_REMEDY}")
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
                f"{_REMEDY}"
            )
    # Each operand serves only the other's gradient.
    operands = x if weight.requires_grad else None, weight if x.requires_grad else None
    ctx.save_for_backward(*operands, scale_b, dq_scale, zero_b)
    ctx.options = options
    ctx.dtype = x.dtype
    ctx.terms = [None if term is None else (term.shape, term.dtype) for term in (bias, addend)]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, scale_b, dq_scale, zero_b = ctx.saved_tensors
    alpha, beta, precision = (ctx.options[name] for name in ("alpha", "beta", "precision"))

    def times(left: Tensor, right: Tensor, scale: Tensor | None = None, **stored: Any) -> Tensor:
        """left @ conj(alpha * dq_scale * scale * right)"""
        operands = left.to(ctx.dtype), right.conj().mT, None, None, None, scale, dq_scale, None
        return product(*operands, alpha=_conjugate(alpha), precision=precision, **stored)

    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if weight is not None:
        stored = {name: ctx.options.get(name) for name in ("zero", "b_dtype")}
        grads[0] = times(grad, weight, _transposed(scale_b), zero_b=_transposed(zero_b), **stored)
    if x is not None:
        grads[1] = times(_rows(grad).mT, _rows(x))
    if ctx.needs_input_grad[2]:
        grads[2] = _summed(_rows(grad), *ctx.terms[0])
    if ctx.needs_input_grad[3]:
        grads[3] = _summed(grad if beta is None else grad * _conjugate(beta), *ctx.terms[1])
    return tuple(grads)


def _transposed(grid: Tensor | None) -> Tensor | None:
    """A weight's scale or zero point: one value or one for each row, unless it has more axes."""
    if grid is None:
        return None
    return grid.mT if grid.ndim >= 2 else grid.reshape(1, -1)


def _conjugate(number: complex | None) -> Any:
    return number.conjugate() if isinstance(number, complex) else number


def _rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2)


def _summed(grad: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The gradient of a term that was converted and broadcast."""
    return (grad if dtype.is_complex else grad.real).sum_to_size(shape).to(dtype)


def _define(name: str, more_tensors: str = "", more_options: str = "") -> Any:
    # An operator's argument has one type, so host numbers arrive apart: factors folded into
    # `alpha`, scale_out as `divisor` and zero_b as `zero`.
    schema = (
        "(Tensor x, Tensor weight, Tensor? bias, Tensor? addend, Tensor? scale_a, Tensor? scale_b, "
        f"Tensor? dq_scale, Tensor? scale_out{more_tensors}, *, Scalar? alpha=None, "
        "Scalar? beta=None, float? divisor=None, str? epilogue=None, ScalarType? out_dtype=None, "
        f"str precision='default', bool batch_invariant=False{more_options}) -> Tensor"
    )
    operator = torch.library.custom_op(name, _linear, mutates_args=(), schema=schema)
    operator.register_fake(_linear_result)
    operator.register_autograd(_gradients, setup_context=_save)
    return operator


linear = _define("cublaslt_py::linear")
# A second operator, since a tensor cannot be a keyword, nor be added before a released keyword.
packed_linear = _define(
    "cublaslt_py::packed_linear", ", Tensor? zero_b", ", float? zero=None, str? b_dtype=None"
)


def product(
    *tensors: Tensor | None,
    zero_b: Tensor | None = None,
    zero: float | None = None,
    b_dtype: str | None = None,
    **options: Any,
) -> Tensor:
    """Calls whichever of the two operators these arguments need."""
    if zero_b is None and zero is None and b_dtype is None:
        return cast(Tensor, linear(*tensors, **options))
    return cast(Tensor, packed_linear(*tensors, zero_b, zero=zero, b_dtype=b_dtype, **options))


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
