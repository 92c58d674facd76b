"""The custom operators, through which autograd and torch.compile see the library."""

from typing import Any, NoReturn

import torch
from torch import Tensor

import cublaslt_py as lt

from .._model.scales import WHOLE
from .._operations.checks import SCALES
from .._operations.quantize.arguments import new_scale_layout
from ._backward import conjugate, prepare_gradients, term_gradients
from ._operator import Operator, weight_shape, width
from ._shortcut import add_shortcut

TO_TRAIN_EXPERTS = "train with cublaslt_py.torch.linear on each expert's rows"

# Exported graphs hold these schemas, so their order is fixed.
_OPERANDS = ("Tensor x", "Tensor weight")
_SCALES = tuple(f"Tensor? {name}" for name in SCALES)
_LINEAR = (*_OPERANDS, "Tensor? bias", "Tensor? addend", *_SCALES)
_OPTIONS = (
    "float? divisor=None",
    "str? epilogue=None",
    "ScalarType? out_dtype=None",
    "str precision='default'",
    "bool batch_invariant=False",
)
_LINEAR_OPTIONS = ("Scalar? alpha=None", "Scalar? beta=None", *_OPTIONS)
_PACKING = ("float? zero=None", "str? b_dtype=None")
ALL_TENSORS = (*_LINEAR, "Tensor? zero_b")
ALL_OPTIONS = (*_LINEAR_OPTIONS, *_PACKING)


def _save(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Tensor) -> None:
    x, weight = inputs[:2]
    # Each operand serves only the other's gradient.
    operands = x if weight.requires_grad else None, weight if x.requires_grad else None
    prepare_gradients(ctx, inputs, keyword_only_inputs, output, *operands)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, scale_b, dq_scale, zero_b = ctx.saved_tensors
    alpha, precision = ctx.options["alpha"], ctx.options["precision"]

    def times(left: Tensor, right: Tensor, scale: Tensor | None = None, **stored: Any) -> Tensor:
        """left @ conj(alpha * dq_scale * scale * right)"""
        operands = left.to(ctx.dtype), right.conj().mT, None, None, None, scale, dq_scale, None
        return product(*operands, alpha=conjugate(alpha), precision=precision, **stored)

    grads = term_gradients(ctx, grad)
    if weight is not None:
        stored = {name: ctx.options.get(name) for name in ("zero", "b_dtype")}
        grads[0] = times(grad, weight, _transposed(scale_b), zero_b=_transposed(zero_b), **stored)
    if x is not None:
        grads[1] = times(_rows(grad).mT, _rows(x))
    return tuple(grads)


def _transposed(grid: Tensor | None) -> Tensor | None:
    """A weight's scale or zero point: one value or one for each row, unless it has more axes."""
    if grid is None:
        return None
    return grid.mT if grid.ndim >= 2 else grid.reshape(1, -1)


def _rows(x: Tensor) -> Tensor:
    return x[None].flatten(0, -2)


def _empty_product(given: dict[str, Any], dtype: torch.dtype) -> Tensor:
    x: Tensor = given["x"]
    rows = x.shape[:-1]
    if "experts" in given:
        rows = given["experts"].shape if given["combine"] is None else x.shape[:1]
    n = weight_shape(given["weight"], given.get("b_dtype"))[-2]
    return x.new_empty((*rows, width(n, given.get("epilogue"))), dtype=dtype)


def _linear(name: str, tensors: tuple[str, ...], options: tuple[str, ...]) -> Operator:
    operator = Operator(name, lt.linear, tensors, options, _empty_product)
    operator.returning.register_autograd(_gradients, setup_context=_save)
    return operator


linear = _linear("linear", _LINEAR, _LINEAR_OPTIONS)
# A second operator, since a tensor cannot be a keyword, nor be added before a released keyword.
packed_linear = _linear("packed_linear", ALL_TENSORS, ALL_OPTIONS)


def product(
    *tensors: Tensor | None,
    zero_b: Tensor | None = None,
    zero: float | None = None,
    b_dtype: str | None = None,
    **arguments: Any,
) -> Tensor:
    """Calls whichever of the two operators these arguments need."""
    if zero_b is None and zero is None and b_dtype is None:
        return linear(*tensors, **arguments)
    return packed_linear(*tensors, zero_b=zero_b, zero=zero, b_dtype=b_dtype, **arguments)


def _experts(name: str, indices: str, *more: str) -> Operator:
    def refuse(ctx: Any, grad: Tensor) -> NoReturn:
        """Only a graph that was traced without gradients, and then run with them, comes here."""
        raise lt.NotSupportedError(
            f"{name} has no gradient. Detach its result, or {TO_TRAIN_EXPERTS}."
        )

    tensors = *_OPERANDS, indices, "Tensor? bias", *more, *_SCALES, "Tensor? zero_b"
    options = "Scalar? alpha=None", *_OPTIONS, *_PACKING
    operator = Operator(name, getattr(lt, name), tensors, options, _empty_product)
    operator.returning.register_autograd(refuse)
    return operator


grouped_linear = _experts("grouped_linear", "Tensor offsets")
routed_linear = _experts("routed_linear", "Tensor experts", "Tensor? combine")


def _quantize(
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


quantize = torch.library.custom_op(
    "cublaslt_py::quantize",
    _quantize,
    mutates_args=(),
    schema="(Tensor x, ScalarType dtype, int[]? block, Tensor? scale, float? divisor) -> Tensor[]",
)
add_shortcut("quantize", _quantize)


@quantize.register_fake
def _quantize_results(
    x: Tensor, dtype: torch.dtype, block: list[int] | None, *given: Any
) -> list[Tensor]:
    values = x.new_empty(x.shape, dtype=dtype)
    if any(scale is not None for scale in given):
        return [values]
    layout = new_scale_layout(x.shape, None if block is None else tuple(block))
    return [values, x.new_empty_strided(*layout, dtype=torch.float32)]
