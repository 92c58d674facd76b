"""The quantizer through which transformers' loader gives our layers their weights."""

import math
import re
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import cublaslt_py as lt

from . import _formats
from ._adoption import adopt, hold, oriented, weight_names, why_not_adopt
from ._convert import Request, why_not_quantize
from ._formats.found import Found, Read
from ._holder import named
from ._products import HALF_TYPES, takes_activations
from ._quantized import stacked, without_idle_zeros
from ._rounding import INT4, quantized
from ._saving import METHOD, Saver
from ._survey import Source, Sources, survey

_ROOM = "_room"  # after a weight's name: a stand-in of the size that it will have


@register_quantization_config(METHOD)
class Loading(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, request: Request, published: Any, keeps_dtype: bool) -> None:
        self.quant_method = METHOD
        self.request, self.published, self.keeps_dtype = request, published, keeps_dtype

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}


class _Weight(NamedTuple):
    module: nn.Module
    name: str
    like: nn.Parameter  # the float weight, on the meta device
    is_taken: bool  # whether the module is a layer that holds it quantized


@register_quantizer(METHOD)
class Loader(Saver):
    """Quantized tensors, and the parts of experts, come through a `_Gatherer`. Other float weights
    come as transformers' on-the-fly quantization hands them over, after its own rearrangements.
    """

    def __init__(self, quantization_config: Loading, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._request = quantization_config.request
        self._recipe: Any = self._request.recipe
        self._read = _formats.reader(quantization_config.published)
        self._weights: dict[str, _Weight] = {}
        self._gathered: dict[str, Sources] = {}

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        config = self.quantization_config
        is_float = self._recipe is None and config.published is None
        return dtype if config.keeps_dtype or is_float or dtype in HALF_TYPES else torch.bfloat16

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        self._model, self._files = model, given["checkpoint_files"]
        self._in_float32 = model._get_dtype_plan(model.config.dtype)
        self._types = {name: x.dtype for name, x in model.named_parameters()}

    def update_weight_conversions(self, transforms: list[Any], *_: Any) -> list[Any]:
        model = self._model
        headers = {k: v for file in self._files for k, v in load_state_dict(file, "meta").items()}
        found, own = survey(model, headers, transforms)
        for key, dtype in own.items():  # transformers fills these, by undoing what it did
            layer = model.get_submodule(key.removesuffix(".weight"))
            adopt(layer)
            hold(layer, "weight", quantized(layer.weight, dtype), layer.weight.dtype)
            layer._is_hf_initialized = True
        stored = {key for key, x in found.items() if any(y.is_quantized for y in x.all)}
        self._weights = self._chosen(model, stored)
        self._gathered = {
            key: found[key]
            for key in self._weights
            if key in stored or (key in found and found[key].part_shape)
        }
        # With it set, transformers casts no tensor of ours. Without, it reads one at a time.
        self.pre_quantized = bool(stored or own) or not self._weights
        renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
        routes: dict[str, str] = {}
        for key, sources in self._gathered.items():
            names = [name for source in sources.all for name in source.roles.values()]
            routes |= {rename_source_key(name, renamings, [])[0]: key + _ROOM for name in names}
            module, name, like, is_taken = self._weights[key]
            size = sum(headers[x].nbytes for x in names) if key in stored else self._bytes(like)
            del module._parameters[name]
            room = like.new_empty(math.ceil(size / like.itemsize) if is_taken else like.shape)
            module.register_buffer(name + _ROOM, room)
        return [_Gatherer(self, routes), *transforms]

    def _chosen(self, model: Any, stored: set[str]) -> dict[str, _Weight]:
        """The weights that arrive quantized, and those that are to be."""
        skipped = set().union(*self._request.skipped(model).values())
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        recipe, weights = self._recipe, {}
        for key, like in model.named_parameters(remove_duplicate=False):
            path, _, name = key.rpartition(".")
            module = model.get_submodule(path)
            is_taken = name in weight_names(module) and not (
                module in skipped or key in tied or why_not_adopt(module)
            )
            if key in stored or (
                is_taken
                and recipe is not None
                and not why_not_quantize(oriented(module, like), recipe)
                and not self._is_float32(key)
            ):
                weights[key] = _Weight(module, name, like, is_taken)
        for weight in weights.values():
            if weight.is_taken:
                adopt(weight.module)
        return weights

    def _is_float32(self, key: str) -> bool:
        return any(re.search(pattern.replace("*", ".*"), key) for pattern in self._in_float32)

    def _bytes(self, like: Tensor) -> float:
        """Once it is quantized, with its scales."""
        return like.numel() * (0.53 if self._recipe == INT4 else 1.01)

    def param_needs_quantization(self, model: Any, key: str, **_: Any) -> bool:
        return key in self._weights and key not in self._gathered and not self.pre_quantized

    def param_element_size(self, model: Any, key: str, weight: Tensor) -> float:
        if self.param_needs_quantization(model, key):
            return self._bytes(weight) / max(weight.numel(), 1)
        return weight.itemsize

    def get_new_dtype(self, converter: Any, *others: Any) -> Any:
        is_ours = isinstance(converter, _Gatherer)
        return None if is_ours else super().get_new_dtype(converter, *others)

    def get_quantize_ops(self) -> "Loader":
        return self

    def convert(self, floats: dict[str, Any], missing_keys: set[str], **_: Any) -> dict[str, Any]:
        """As transformers' operation that quantizes."""
        for key in floats.keys() & self._weights.keys():
            given, module = floats.pop(key), self._weights[key].module
            weight = oriented(module, given[0] if isinstance(given, list) else given)
            floats |= self._place(key, Read(quantized(weight, self._recipe)))
            missing_keys.discard(key)
        return floats

    def gather(self, key: str, pending: dict[str, Any]) -> dict[str, Tensor]:
        """Takes the weight's tensors out of `pending`, one expert's part at a time."""
        sources, (module, name, like, _) = self._gathered[key], self._weights[key]
        is_stored = any(source.is_quantized for source in sources.all)
        shape = sources.part_shape or tuple(oriented(module, like).shape)

        def read(source: Source) -> Read:
            tensors = {role: _loaded(pending.pop(name)) for role, name in source.roles.items()}
            if not is_stored:
                return Read(quantized(tensors[""], self._recipe))
            if len(shape) < 2 or ("" in tensors and oriented(module, like) is not like):
                raise lt.NotSupportedError(f"{source.key} is quantized, but not stored as (N, K).")
            return self._read(Found(source.key, tensors, shape))

        experts = [[read(source) for source in parts] for parts in sources.experts]
        weight, activations = experts[0][0]
        if sources.part_shape:
            weight = stacked(key, [[part.weight for part in parts] for parts in experts])
        del module._buffers[name + _ROOM]
        weight = without_idle_zeros(weight) if is_stored else weight
        return self._place(key, Read(weight, activations))

    def _place(self, key: str, read: Read) -> dict[str, Tensor]:
        """Gives the module its tensors. transformers gets them too, as it may offload them."""
        (module, name, like, is_taken), weight = self._weights[key], read.weight
        if not is_taken:
            module.register_parameter(name, like)
            return {key: oriented(module, weight.dequantized(like.dtype)).contiguous()}
        hold(module, name, weight, like.dtype)
        vars(module)["_is_hf_initialized"] = True
        if read.activations and takes_activations(weight, read.activations):
            vars(module)["activations"] = read.activations
        return named(key.removesuffix(name), name, weight)

    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Leaves the model as if it had been converted."""
        del model.hf_quantizer, model.quantization_method, model.config.quantization_config
        model.is_quantized = False
        # transformers 5.17 does not cast the float tensors that it renames in a quantized model.
        for key, weight in model.named_parameters():
            if weight.dtype != self._types.get(key, weight.dtype) and not self._is_float32(key):
                weight.data = weight.data.to(self._types[key])


class _Gatherer(WeightConverter):  # type: ignore[misc]
    """Collects tensors by their exact names. One object serves every weight."""

    def __init__(self, loader: Loader, routes: dict[str, str]) -> None:
        super().__init__(METHOD, METHOD, operations=[loader])
        self._loader, self._routes = loader, routes
        self._pending: dict[str, Any] = {}

    def __deepcopy__(self, memo: Any) -> "_Gatherer":
        return self

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (self._routes[key], METHOD) if key in self._routes else (key, None)

    def add_tensor(self, target: str, source: str, pattern: str, pending: Any) -> None:
        self._pending[source] = pending

    def convert(self, target: str, loading_info: Any, **_: Any) -> dict[str, Tensor]:
        loading_info.missing_keys.discard(target)
        return self._loader.gather(target.removesuffix(_ROOM), self._pending)


def _loaded(pending: Any) -> Any:
    return pending.result() if isinstance(pending, Future) else pending()
