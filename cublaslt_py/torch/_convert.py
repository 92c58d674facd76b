"""Swapping a model's layers, and quantizing their weights."""

import collections
import contextlib
import fnmatch
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

import cublaslt_py as lt

from . import _peft
from ._adoption import adopt, float_weights, hold, is_layer, oriented, weight_names, why_not_adopt
from ._conv.layer import Conv
from ._holder import Holder
from ._operator import torch_dtype
from ._products import ACTIVATIONS, HALF_TYPES, check_activations, takes_activations
from ._report import Report
from ._rounding import INT4, Recipe, quantized, recipe_of
from ._transformers import Experts, has_recent_transformers

Model = TypeVar("Model", bound=nn.Module)

_WEIGHT_TYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


class Request(NamedTuple):
    recipe: Recipe | None
    activations: str | None
    skip: tuple[str, ...]

    @classmethod
    def of(cls, weights: Any, activations: Any, skip: Any) -> "Request":
        recipe = None if weights is None else _recipe(weights)
        check_activations(activations)
        if activations and recipe not in (None, *ACTIVATIONS[activations]):
            raise lt.ArgumentError(
                f"activations={activations!r} needs weights={activations!r}, not {weights!r}."
            )
        patterns = tuple(skip) if isinstance(skip, Iterable) and type(skip) is not str else (skip,)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"skip must hold module names or glob patterns, not {skip!r:.80}.")
        return cls(recipe, activations, patterns)

    def skipped(self, model: nn.Module) -> dict[str, set[nn.Module]]:
        """For each pattern, the modules that it names and all within them."""
        modules = dict(model.named_modules(remove_duplicate=False))
        return {
            pattern: {
                x for name in fnmatch.filter(modules, pattern) for x in modules[name].modules()
            }
            for pattern in self.skip
        }


def convert(
    model: Model, weights: Any = None, *, activations: str | None = None, skip: Iterable[str] = ()
) -> Model:
    """Turns the model's linear layers and experts into this library's, in place, and returns it.

    It also takes the kinds of convolution that it runs faster, and never quantizes them.
    `weights` is "int8" or "fp8", with a scale for each output channel, or "int4", in groups of
    128 with zero points. `activations`, the same as `weights`, also quantizes each token where
    that is faster. `skip` names modules to leave alone, or holds glob patterns.
    One warning says what share of the weights was passed over, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    carry_out(Request.of(weights, activations, skip), model)
    return model


def carry_out(request: Request, model: nn.Module) -> None:
    recipe, activations, _ = request
    if activations and recipe is None and not any(_takers(model.modules(), activations)):
        raise lt.ArgumentError(
            f"activations={activations!r} needs weights={activations!r}, or a model that already "
            "has such weights."
        )
    matches = request.skipped(model)
    skipped = set(_peft.adapters(model)).union(*matches.values())
    report = Report(model, skipped, [pattern for pattern, found in matches.items() if not found])
    offloaded = {x for module in model.modules() if _is_offloaded(module) for x in module.modules()}
    taken: list[nn.Module] = []
    for layer in model.modules():
        if not is_layer(layer) or layer in skipped or isinstance(layer, Conv):
            continue
        if isinstance(layer, Holder) and not float_weights(layer):
            taken.append(layer)
        elif reason := "it is offloaded" if layer in offloaded else why_not_adopt(layer):
            report.left[layer] = f"left alone ({reason})"
        else:
            adopt(layer)
            taken.append(layer)
    if recipe is not None:
        report.left.update(_quantize(model, taken, recipe))
    for layer in taken:
        if isinstance(layer, Experts):
            layer.lay_out()
    if activations:
        for layer in _takers(taken, activations):
            layer.activations = activations
    if "transformers.modeling_utils" in sys.modules and has_recent_transformers():
        from ._saving import attach

        attach(model)
    if text := report.text(quantizing=recipe is not None):
        warnings.warn(text, stacklevel=3)


def _recipe(weights: Any) -> Recipe:
    if isinstance(weights, str) and weights == INT4:
        return INT4
    with contextlib.suppress(lt.ArgumentError, AttributeError):
        if (dtype := torch_dtype(weights, "weights")) in _WEIGHT_TYPES:
            return dtype
    raise lt.ArgumentError(f'weights must be None, "int8", "fp8" or "int4", not {weights!r}.')


def _is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate fetches its parameters by name for each call."""
    hook = vars(module).get("_hf_hook")
    hooks = getattr(hook, "hooks", [hook])
    is_leaf = next(module.children(), None) is None or bool(weight_names(module))
    return any(
        getattr(hook, "offload", False) and (is_leaf or hook.place_submodules) for hook in hooks
    )


def _takers(modules: Iterable[nn.Module], activations: str) -> Iterator[Holder]:
    for module in modules:
        if isinstance(module, Holder):
            weights = module.quantized_weights().values()
            if weights and all(takes_activations(stored, activations) for stored in weights):
                yield module


def why_not_quantize(weight: torch.Tensor, recipe: Recipe) -> str | None:
    """`weight` is (..., N, K)."""
    if weight.dtype not in HALF_TYPES:
        return f"it is {weight.dtype}; call .half() or .bfloat16() on the model first"
    if recipe == INT4 and weight.shape[-1] % 2:
        return "4-bit weights need an even number of inputs"
    return None


def _quantize(
    model: nn.Module, layers: list[nn.Module], recipe: Recipe
) -> Iterator[tuple[nn.Module, str]]:
    """Quantizes each weight once for all that share it. Yields the other layers, with a reason."""
    holders = collections.defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[id(parameter)].append((module, name))
    willing = {(layer, name) for layer in layers for name in weight_names(layer)}

    encoders = (x for x in model.modules() if isinstance(x, nn.TransformerEncoderLayer))
    fused = {child for encoder in encoders for child in encoder.children()}

    for layer in layers:
        held = layer.quantized_weights().values() if isinstance(layer, Holder) else ()
        if any(recipe_of(stored) != recipe for stored in held):
            yield layer, "left alone (already quantized to another type)"
        for name in float_weights(layer):
            sharing = holders[id(getattr(layer, name))]
            weight = oriented(layer, getattr(layer, name).detach())
            if reason := why_not_quantize(weight, recipe):
                yield layer, f"not quantized ({reason})"
            elif layer in fused:
                yield layer, "not quantized (its parent's fused kernel takes it in float)"
            elif not willing.issuperset(sharing) or any(
                oriented(other, getattr(other, its)).stride() != weight.stride()
                for other, its in sharing
            ):
                yield layer, "not quantized (its weight is tied to a module that needs it in float)"
            else:
                stored = quantized(weight, recipe)
                for other, its in sharing:
                    hold(other, its, stored, weight.dtype)
