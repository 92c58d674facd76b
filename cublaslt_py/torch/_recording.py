"""When a call must go through an operator, and how its arguments become the operator's."""

import numbers
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

import cublaslt_py as lt

from .._model.dtypes import parse
from ._operator import torch_dtype
from ._shortcut import is_traced

_AUTOCAST_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_EAGER_ONLY = ("stream", "algo", "transpose_a")
_OPTIONAL = ("bias", "addend", "combine", "out")


def is_intercepted(x: Tensor) -> bool:
    """Whether a call on x must go through an operator, whatever its gradients."""
    return is_traced(x) or _is_any_autocast_enabled()


def autocast_type(x: Tensor, device: str) -> torch.dtype:
    """The type in which autocast on that type of device would pass x to a product."""
    is_cast = x.dtype in _AUTOCAST_TYPES and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def autocast(x: Any, device: str) -> Any:
    """A tensor, or None, in that type."""
    return x if x is None or x.dtype == (dtype := autocast_type(x, device)) else x.to(dtype)


def needs_grad(*values: Any) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def refuse_gradient(subject: str, arguments: dict[str, Any], remedy: str) -> None:
    if is_grad_enabled():
        for name, value in arguments.items():
            if needs_grad(value):
                raise lt.NotSupportedError(
                    f"{subject} has no gradient, but {name} requires grad. Call it under "
                    f"torch.no_grad() or torch.inference_mode(), or {remedy}."
                )


def refuse_tangents(*values: Any) -> None:
    """A custom operator would drop them without a word."""
    unpack: Any = forward_ad.unpack_dual
    if forward_ad._current_level >= 0 and any(
        isinstance(value, Tensor) and unpack(value).tangent is not None for value in values
    ):
        raise lt.NotSupportedError("Forward-mode AD is not supported. Use backward().")


def operator_arguments(
    function: str,
    tensors: dict[str, Any],
    /,
    *,
    epilogue: str | None = None,
    alpha: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    dq_scale: Any = None,
    scale_out: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "default",
    batch_invariant: bool = False,
    b_dtype: Any = None,
    zero_b: Any = None,
    **others: Any,
) -> dict[str, Any]:
    """From a function's own `tensors` and the options that every product takes, after autocast."""
    given = {**tensors, "out": out}
    _check(function, given, others)
    refuse_tangents(*given.values(), scale_a, scale_b, dq_scale, scale_out, zero_b)
    device = given["x"].device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        # A cast would change a packed weight's bytes, and round a sum that is kept in out.
        cast = ["x", "bias"] if b_dtype is not None else ["x", "bias", "weight"]
        if given.get("addend") is not out:
            cast.append("addend")
        for name in cast:
            if name in given:
                given[name] = autocast(given[name], device)

    # An operator's argument has one type, so host numbers arrive apart: factors folded into
    # `alpha`, scale_out as `divisor` and zero_b as `zero`.
    alpha = number("alpha", alpha)
    for name, scale in [("scale_a", scale_a), ("scale_b", scale_b), ("dq_scale", dq_scale)]:
        given[name], factor = tensor_or_number(name, scale)
        if factor is not None:
            alpha = factor * (1 if alpha is None else alpha)
    given["scale_out"], given["divisor"] = tensor_or_number("scale_out", scale_out)
    given["zero_b"], given["zero"] = tensor_or_number("zero_b", zero_b)
    return {
        **given,
        "alpha": alpha,
        "epilogue": epilogue,
        "out_dtype": None if out_dtype is None else torch_dtype(out_dtype, "out_dtype"),
        "precision": precision,
        "batch_invariant": batch_invariant,
        "b_dtype": None if b_dtype is None else parse(b_dtype, "b_dtype").name,
    }


def _check(function: str, tensors: dict[str, Any], others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name not in _EAGER_ONLY:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        if value is not None and value is not False:
            raise lt.NotSupportedError(
                f"{name}= cannot be used with autograd, autocast or torch.compile. "
                f"Leave it out, or call cublaslt_py.{function}."
            )
    for name, value in tensors.items():
        if not (isinstance(value, Tensor) or (value is None and name in _OPTIONAL)):
            raise TypeError(
                f"{name} must be a torch tensor, not {type(value).__name__}. "
                f"cublaslt_py.{function} takes any array."
            )


def tensor_or_number(name: str, value: Any) -> tuple[Tensor | None, Any]:
    return (value, None) if isinstance(value, Tensor) else (None, number(name, value))


def number(name: str, value: Any) -> Any:
    if isinstance(value, complex) and name not in ("alpha", "beta"):
        raise lt.ArgumentError(f"{name} is {value}, but must be real.")
    if value is None or isinstance(value, (int, float, complex)):
        return value
    if isinstance(value, numbers.Complex):
        return float(value) if isinstance(value, numbers.Real) else number(name, complex(value))
    raise lt.ArgumentError(
        f"{name} is a {type(value).__name__}. With autograd, autocast or torch.compile, alpha and "
        "beta are numbers, and scales and zero points are numbers or torch tensors."
    )
