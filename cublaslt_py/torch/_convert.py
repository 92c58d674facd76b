"""Swapping a model's linear layers."""

import collections
import contextlib
import dis
import inspect
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import cublaslt_py as lt

from ._layers import HALF_TYPES, Linear, QuantizedLinear
from ._operator import torch_dtype

Model = TypeVar("Model", bound=nn.Module)

_WEIGHT_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
_FLOAT_TYPES = (*HALF_TYPES, torch.float32, torch.float64, torch.complex64, torch.complex128)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NAMES_SHOWN = 5


def convert(model: Model, weights: Any = None) -> Model:
    """Turns the model's nn.Linear layers into this library's, in place, and returns the model.

    `weights="int8"` or `"fp8"` also quantizes them, with a scale for each output channel.
    One warning lists the layers that were left alone or left unquantized, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    dtype = None if weights is None else _weight_type(weights)

    names = {
        layer: name or "the model"
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | QuantizedLinear)
    }
    if not names:
        warnings.warn(f"convert found no nn.Linear in this {type(model).__name__}.", stacklevel=2)

    taken: list[Any] = []
    left = collections.defaultdict(list)
    for layer, name in names.items():
        if isinstance(layer, QuantizedLinear):
            if dtype not in (None, layer.quantized_weight.dtype):
                left["left alone (already quantized to another type)"].append(name)
        elif reason := _why_not_swap(layer):
            left[f"left alone ({reason})"].append(name)
        else:
            _swap(layer)
            taken.append(layer)
    if dtype is not None:
        for layer, reason in _quantize(model, taken, dtype):
            left[f"not quantized ({reason})"].append(names[layer])
    if left:
        warnings.warn(_report(left, len(names)), stacklevel=2)
    return model


def _weight_type(weights: Any) -> torch.dtype:
    with contextlib.suppress(lt.ArgumentError):
        if (dtype := torch_dtype(weights, "weights")) in _WEIGHT_TYPES:
            return dtype
    raise lt.ArgumentError(f'weights must be None, "int8" or "fp8", not {weights!r}.')


def _why_not_swap(layer: nn.Linear) -> str | None:
    if nn.utils.parametrize.is_parametrized(layer):
        return "it is parametrized"
    if type(layer) not in (nn.Linear, Linear):
        return f"{type(layer).__name__} is a subclass of nn.Linear"
    if "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has hooks or its own forward"
    if type(layer.weight) is not nn.Parameter:
        return f"its weight is a {type(layer.weight).__name__}, not a plain Parameter"
    if layer.weight.layout != torch.strided or layer.weight.dtype not in _FLOAT_TYPES:
        return f"its weight is {layer.weight.dtype}, {layer.weight.layout}"
    return None


def _swap(layer: Any) -> None:
    """Changing the class keeps the parameters, their ties, and every reference to the layer."""
    layer.__class__ = Linear
    vars(layer).setdefault("epilogue", None)


def _quantize(
    model: nn.Module, layers: list[Linear], dtype: torch.dtype
) -> Iterator[tuple[Linear, str]]:
    """Quantizes each weight once for all that share it. Yields the other layers, with a reason."""
    holders = collections.defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)].append(module)
    read = {child for module in model.modules() for child in _read_directly(module)}
    willing = set(layers) - read

    for layer in layers:
        if isinstance(layer, QuantizedLinear):  # along with a layer that it is tied to
            continue
        weight: Tensor = layer.weight.detach()
        sharing = holders[id(layer.weight)]
        if weight.dtype not in HALF_TYPES:
            yield layer, f"it is {weight.dtype}; call .half() or .bfloat16() on the model first"
        elif weight.is_meta:
            yield layer, "its weight is on the meta device; load it first"
        elif layer in read:
            yield layer, "its parent reads .weight directly"
        elif not willing.issuperset(sharing):
            yield layer, "its weight is tied to a module that needs it in float"
        else:
            quantized, scale = lt.quantize(weight, dtype, block=(1, None))
            for holder in sharing:
                QuantizedLinear.take_over(holder, quantized, scale)


def _read_directly(parent: nn.Module) -> list[nn.Module]:
    """The children whose weight the parent's forward mentions, as in `self.child.weight`."""
    forward = inspect.unwrap(type(parent).forward)
    if not inspect.isfunction(forward):
        return []
    steps = (step for step in dis.get_instructions(forward) if step.opname != "EXTENDED_ARG")
    mentioned = {
        first.argval
        for first, second in itertools.pairwise(steps)
        if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight"
    }
    return [child for name, child in parent.named_children() if name in mentioned]


def _report(left: dict[str, list[str]], total: int) -> str:
    lines = [f"convert passed over {sum(map(len, left.values()))} of {total} linear layers:"]
    for reason, names in left.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  {reason}: {', '.join(names[:_NAMES_SHOWN])}{more}")
    return "\n".join(lines)
