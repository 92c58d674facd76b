"""grouped_linear and routed_linear: straight to the library, or through an operator."""

from typing import Any

from torch import Tensor, is_grad_enabled

import cublaslt_py as lt

from . import _ops
from ._recording import is_intercepted, needs_grad, operator_arguments, refuse_gradient


def grouped_linear(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None, **options: Any
) -> Any:
    """cublaslt_py.grouped_linear for autocast and torch.compile. It has no gradient."""
    if is_intercepted(x) or (is_grad_enabled() and needs_grad(x, weight, bias, *options.values())):
        tensors = {"x": x, "weight": weight, "offsets": offsets, "bias": bias}
        return _ops.grouped_linear(**_arguments("grouped_linear", tensors, options))
    return lt.grouped_linear(x, weight, offsets, bias, **options)


def routed_linear(
    x: Tensor,
    weight: Tensor,
    experts: Tensor,
    bias: Tensor | None = None,
    *,
    combine: Tensor | None = None,
    **options: Any,
) -> Any:
    """cublaslt_py.routed_linear for autocast and torch.compile. It has no gradient."""
    if is_intercepted(x) or (
        is_grad_enabled() and needs_grad(x, weight, bias, combine, *options.values())
    ):
        tensors = {"x": x, "weight": weight, "experts": experts, "bias": bias, "combine": combine}
        return _ops.routed_linear(**_arguments("routed_linear", tensors, options))
    return lt.routed_linear(x, weight, experts, bias, combine=combine, **options)


def _arguments(function: str, tensors: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    refuse_gradient(function, {**tensors, **options}, _ops.TO_TRAIN_EXPERTS)
    given = operator_arguments(function, tensors, **options)
    # A tracer needs the ranks for the result's shape. The library checks the rest as it runs.
    x, weight, experts = given["x"], given["weight"], given.get("experts")
    if x.ndim not in ((2,) if experts is None else (2, 3)) or weight.ndim != 3:
        wanted = "(M, K)" if experts is None else "(T, K) or (T, S, K)"
        raise lt.ArgumentError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}, but they must be "
            f"{wanted}, and (E, N, K)."
        )
    if experts is not None and experts.ndim != 2:
        raise lt.ArgumentError(
            f"experts has shape {tuple(experts.shape)}, but it must be (T, S): the S experts of "
            "each token."
        )
    return given
