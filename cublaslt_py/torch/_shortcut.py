"""Letting a call of one of our operators pass the dispatcher by, which costs more than it does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _get_tracing_state,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None), torch.dtype, list, float))


def is_traced(x: Tensor) -> bool:
    """Whether a tracer, a mode, a tensor subclass or forward AD must see a call on x."""
    return bool(
        is_dynamo_compiling()
        or type(x) is not Tensor
        or _len_torch_dispatch_stack()
        or _get_tracing_state()
        or forward_ad._current_level >= 0
    )


def add_shortcut(name: str, kernel: Callable[..., Any]) -> None:
    """For calls in the schema's own form, as a compiled graph makes them, that nothing records.

    Add it as soon as the operator is defined, since it changes the operator's hash.
    """
    operator = getattr(torch.ops.cublaslt_py, name).default
    dispatch = operator._op  # what the operator calls
    positional = sum(not argument.kwarg_only for argument in operator._schema.arguments)

    def call(*arguments: Any, **options: Any) -> Any:
        if (
            len(arguments) != positional
            or is_traced(arguments[0])
            or not _PLAIN.issuperset(map(type, arguments))
            or (is_grad_enabled() and _any_requires_grad(*arguments))
            or arguments[0].is_meta
            or _is_torch_function_mode_enabled()
            or _are_functorch_transforms_active()
        ):
            return dispatch(*arguments, **options)
        return kernel(*arguments, **options)

    operator._op = call
