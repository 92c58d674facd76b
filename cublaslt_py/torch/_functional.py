"""linear and quantize: straight to the library when they can be, through an operator otherwise."""

import numbers
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _get_tracing_state, _is_any_autocast_enabled, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

import cublaslt_py as lt

from .._model.dtypes import parse
from .._model.scales import WHOLE
from . import _epilogues, _ops

_AUTOCAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_EAGER_ONLY = ("out", "stream", "algo", "transpose_a")


def is_intercepted(x: Tensor) -> bool:
    """Whether a tracer, a mode, a tensor subclass, autocast or forward AD must see a call on x."""
    return bool(
        is_dynamo_compiling()
        or type(x) is not Tensor
        or _is_any_autocast_enabled()
        or _len_torch_dispatch_stack()
        or _get_tracing_state()
        or forward_ad._current_level >= 0
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
    """cublaslt_py.linear that follows autograd and autocast, and that torch.compile can trace."""
    if is_intercepted(x) or (is_grad_enabled() and _needs_grad(x, weight, bias, *options.values())):
        return _recorded_linear(x, weight, bias, **options)
    return lt.linear(x, weight, bias, **options)


def quantize(
    x: Tensor, dtype: Any, *, block: tuple[int | None, int | None] | None = None, scale: Any = None
) -> tuple[Tensor, Any]:
    """cublaslt_py.quantize that torch.compile can trace. It has no gradient."""
    if is_grad_enabled() and _needs_grad(x, scale):
        raise lt.NotSupportedError(
            "quantize has no gradient, and its input requires one. "
            "Call it under torch.no_grad(), or on x.detach()."
        )
    if not (is_intercepted(x) and isinstance(x, Tensor)):
        return lt.quantize(x, dtype, block=block, scale=scale)
    _refuse_tangents(x, scale)
    sizes = block and [WHOLE if size is None else size for size in block]  # an int[] has no None
    given = (scale, None) if isinstance(scale, Tensor) else (None, _number("scale", scale))
    results = _ops.quantize(x, _ops.torch_dtype(dtype, "dtype"), sizes, *given)
    return results[0], results[1] if scale is None else scale


def _needs_grad(*values: Any) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _recorded_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    epilogue: str | None = None,
    addend: Tensor | None = None,
    alpha: Any = None,
    beta: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    dq_scale: Any = None,
    scale_out: Any = None,
    out_dtype: Any = None,
    precision: str = "default",
    batch_invariant: bool = False,
    b_dtype: Any = None,
    zero_b: Any = None,
    **others: Any,
) -> Tensor:
    _check_recordable(x, weight, others, bias=bias, addend=addend)
    _refuse_tangents(x, weight, bias, addend, scale_a, scale_b, dq_scale, scale_out, zero_b)
    b_dtype = None if b_dtype is None else parse(b_dtype, "b_dtype").name
    _epilogues.check(epilogue, _ops.weight_rows(weight, b_dtype))
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, bias, addend = (_autocast(term, dtype) for term in (x, bias, addend))
        weight = weight if b_dtype else _autocast(weight, dtype)  # a cast would change the bytes

    alpha = _number("alpha", alpha)
    scales = []
    for name, scale in [("scale_a", scale_a), ("scale_b", scale_b), ("dq_scale", dq_scale)]:
        scales.append(scale if isinstance(scale, Tensor) else None)
        if scale is not None and not isinstance(scale, Tensor):
            alpha = _number(name, scale) * (1 if alpha is None else alpha)
    operands = x, weight, bias, addend, *scales
    options = {
        "alpha": alpha,
        "beta": _number("beta", beta),
        "out_dtype": None if out_dtype is None else _ops.torch_dtype(out_dtype, "out_dtype"),
        "precision": precision,
        "batch_invariant": batch_invariant,
        "b_dtype": b_dtype,
    }
    if isinstance(zero_b, Tensor):
        options["zero_b"] = zero_b
    else:
        options["zero"] = _number("zero_b", zero_b)

    if is_grad_enabled() and _needs_grad(*operands, scale_out, zero_b):
        # The backward pass needs the value before the epilogue, which a fused call does not keep.
        if epilogue and x.is_complex():
            raise lt.ArgumentError(f"epilogue is {epilogue!r}, but {x.dtype} takes no activation.")
        result = _epilogues.apply(epilogue, _ops.product(*operands, None, **options))
        return result if scale_out is None else result / _divisor(scale_out)
    if isinstance(scale_out, Tensor):
        return _ops.product(*operands, scale_out, epilogue=epilogue, **options)
    divisor = _number("scale_out", scale_out)
    return _ops.product(*operands, None, divisor=divisor, epilogue=epilogue, **options)


def _check_recordable(x: Any, weight: Any, others: dict[str, Any], **terms: Any) -> None:
    for name, value in others.items():
        if name not in _EAGER_ONLY:
            raise TypeError(f"linear() got an unexpected keyword argument {name!r}")
        if value is not None and value is not False:
            raise lt.NotSupportedError(
                f"{name}= cannot be used with autograd, autocast or torch.compile. "
                "Leave it out, or call cublaslt_py.linear."
            )
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        raise TypeError(
            f"x and weight must be torch tensors, not {type(x).__name__} and "
            f"{type(weight).__name__}. cublaslt_py.linear takes any array."
        )
    for name, term in terms.items():
        if not (term is None or isinstance(term, Tensor)):
            raise TypeError(f"{name} must be a torch tensor, not {type(term).__name__}.")
    if x.ndim == 0 or weight.ndim != 2:
        raise lt.ArgumentError(
            f"x must have shape (..., K) and weight (N, K), not {tuple(x.shape)} and "
            f"{tuple(weight.shape)}."
        )


def _refuse_tangents(*values: Any) -> None:
    """A custom operator would drop them without a word."""
    unpack: Any = forward_ad.unpack_dual
    if forward_ad._current_level >= 0 and any(
        isinstance(value, Tensor) and unpack(value).tangent is not None for value in values
    ):
        raise lt.NotSupportedError("Forward-mode AD is not supported. Use backward().")


def _autocast(term: Any, dtype: torch.dtype) -> Any:
    return term.to(dtype) if isinstance(term, Tensor) and term.dtype in _AUTOCAST_TYPES else term


def _divisor(scale_out: Any) -> Any:
    """scale_out for torch to divide by, under the rules that the library has for it."""
    if not isinstance(scale_out, Tensor):
        return _number("scale_out", scale_out)
    if scale_out.numel() != 1 or not scale_out.is_floating_point():
        raise lt.ArgumentError(
            f"scale_out is {scale_out.dtype} of shape {tuple(scale_out.shape)}, but must be a "
            "number or one float element."
        )
    return scale_out.reshape(())


def _number(name: str, value: Any) -> Any:
    if isinstance(value, complex) and name not in ("alpha", "beta"):
        raise lt.ArgumentError(f"{name} is {value}, but must be real.")
    if value is None or isinstance(value, (int, float, complex)):
        return value
    if isinstance(value, numbers.Complex):
        return float(value) if isinstance(value, numbers.Real) else _number(name, complex(value))
    raise lt.ArgumentError(
        f"{name} is a {type(value).__name__}. With autograd, autocast or torch.compile, alpha and "
        "beta are numbers, and scales and zero points are numbers or torch tensors."
    )
