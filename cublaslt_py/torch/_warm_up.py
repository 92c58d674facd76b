"""Compiling every kernel that a model's layers will need."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

import cublaslt_py as lt

from ._adoption import is_convolution, oriented, weight_names
from ._conv.layer import Conv, convolved
from ._holder import Holder
from ._layers import Linear
from ._products import DIRECT, HALF_TYPES, Calls, float_linear, quantized_linear
from ._transformers import Experts

_ROWS = 4


@torch.no_grad()
def warm_up(model: nn.Module, /, *inputs: Any, **named_inputs: Any) -> None:
    """Compiles and loads the kernels of every converted layer on a GPU, for any number of rows.

    Call it under the autocast that the model will run in, if any. A convolution's kernels depend
    on the size of its images, so those are warmed only if there are inputs to run the model on.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    parents = {child: module for module in model.modules() for child in module.children()}
    layers = [module for module in model.modules() if isinstance(module, Linear | Holder)]
    if not (layers or _may_be_converted(model)):
        raise lt.ArgumentError(
            f"This {type(model).__name__} has no layer of cublaslt_py. Call convert on it first."
        )
    seen: set[Hashable] = set()
    if inputs or named_inputs:
        _run_convolutions(model, inputs, named_inputs, _warming(lt.conv, seen))
    functions = [_warming(function, seen) for function in DIRECT[:3]]
    plain = Calls._make([*functions, lambda *_: False])
    quantizing = plain._replace(quantizing_pays=lambda *_: True)
    for layer in layers:
        weight = oriented(layer, getattr(layer, weight_names(layer)[0]))
        if not (weight.is_cuda and weight.numel()):
            continue
        x = torch.zeros(_ROWS, weight.shape[-1], dtype=weight.dtype, device=weight.device)
        for calls in (plain, quantizing) if getattr(layer, "activations", None) else (plain,):
            if isinstance(layer, Experts):
                _run_experts(layer, x, _top_k(layer, parents.get(layer, layer)), calls)
            else:
                _run_linear(layer, x, weight, calls)


def _may_be_converted(model: nn.Module) -> bool:
    """Of a model with no linear layer of ours."""
    modules = list(model.modules())
    only_convolutions = any(map(is_convolution, modules)) and not any(map(weight_names, modules))
    return only_convolutions or any(isinstance(module, Conv) for module in modules)


def _run_convolutions(
    model: nn.Module, inputs: Any, named_inputs: Any, warming: Callable[..., Any]
) -> None:
    def warm(layer: nn.Module, arguments: Any, options: Any) -> None:
        x = arguments[0] if arguments else options["input"]
        if x.is_cuda and x.numel():
            convolved(layer, x, warming)

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, Conv):
                hooks.enter_context(layer.register_forward_pre_hook(warm, with_kwargs=True))
        model(*inputs, **named_inputs)


def _run_linear(layer: Any, x: Tensor, weight: Tensor, calls: Calls) -> None:
    terms = layer.bias, getattr(layer, "epilogue", None)
    if isinstance(layer, Holder) and (stored := layer.stored("weight")):
        quantized_linear(x, stored, *terms, layer.activations, calls)
    else:
        float_linear(x, weight, *terms, calls)


def _run_experts(layer: Experts, x: Tensor, top_k: int, calls: Calls) -> None:
    if x.dtype in HALF_TYPES:
        experts = x.new_zeros(_ROWS, top_k, dtype=torch.int64)
        for dtype in (x.dtype, torch.float32):  # routers give their weights in either
            layer.mixed(x, experts, torch.zeros_like(experts, dtype=dtype), calls)


def _top_k(experts: Experts, mixture: nn.Module) -> int:
    counts = [getattr(module, "top_k", None) for module in mixture.modules()]
    counts.append(getattr(experts.config, "num_experts_per_tok", None))
    return next((count for count in counts if isinstance(count, int)), 1)


def _warming(function: Callable[..., Any], seen: set[Hashable]) -> Callable[..., Any]:
    """It also makes the call, whose result the layer's next call needs."""

    def described(value: Any) -> Hashable:
        is_tensor = isinstance(value, Tensor)
        return (value.shape, value.stride(), value.dtype, value.device) if is_tensor else value

    def call(*arguments: Any, **options: Any) -> Any:
        kind = function, *options, *map(described, (*arguments, *options.values()))
        if kind not in seen:
            seen.add(kind)
            lt.warm_up(function, *arguments, **options)
        return function(*arguments, **options)

    return call
