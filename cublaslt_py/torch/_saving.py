"""Makes transformers' save_pretrained write a quantized model as compressed-tensors."""

import collections
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ._formats.compressed import Scheme
from ._formats.writing import written
from ._holder import BUFFERS, Holder
from ._quantized import Quantized, with_row_scales
from ._transformers import expert_weights

METHOD = "cublaslt_py"


def attach(model: nn.Module) -> None:
    for module in model.modules():
        is_free = isinstance(module, PreTrainedModel) and not getattr(module, "hf_quantizer", None)
        if is_free and any(_weights(module)):
            vars(module)["hf_quantizer"] = Saver(QuantizationConfigMixin(METHOD))


def merges_experts(converter: Any) -> bool:
    """Whether all that it does is to stack the experts' matrices, each of one or more parts."""
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


class Saver(HfQuantizer):  # type: ignore[misc]
    """The model is not marked as quantized, so transformers still lets it be moved and cast."""

    is_trainable = True  # through adapters
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        # transformers overwrites its state_dict= with our result, and does not pass it on.
        state = dict(sys._getframe(1).f_locals.get("state_dict") or model.state_dict())
        names = _Names(model)
        groups: dict[Scheme, set[str]] = collections.defaultdict(set)
        in_float, of_experts = [], set()
        for path, layer, name, held in _weights(model):
            keys = [f"{path}.{buffer}" for buffer in BUFFERS[name]]
            if keys[0] not in state:
                continue
            stored = Quantized._make([*(_taken(model, state, key) for key in keys), held.packing])
            matrices = {} if layer.is_transposed else names.matrices(f"{path}.{name}", stored)
            forms: Any = {key: written(x, layer.activations) for key, x in matrices.items()}
            if not forms or None in forms.values():
                in_float.append(path)
                weight = stored.dequantized(getattr(layer, name).dtype)
                state[f"{path}.{name}"] = layer.oriented(weight).cpu().contiguous()
                continue
            for key, (scheme, tensors) in forms.items():
                # Copies, since safetensors refuses tensors that share memory.
                for role, tensor in tensors.items():
                    state[key + role] = tensor.to("cpu", copy=True).contiguous()
                if name == "weight":
                    groups[scheme] |= names.of(path)
                else:
                    groups[scheme] |= names.within(path, key.split(".")[-2])
                    of_experts.add(scheme)
        vars(model.config).pop("quantization_config", None)
        if groups:
            model.config.quantization_config = _config(groups, _ignored(model, state, names))
            _warn_of_experts(model, state, names, of_experts)
        if in_float:
            warnings.warn(
                f"save_pretrained writes {len(in_float)} quantized weights in float, such as that "
                f"of {in_float[0]}: compressed-tensors has no form for them that transformers "
                "reads back. Load them with weights= to quantize them again.",
                stacklevel=3,
            )
        return state, {}


class _Names:
    """What checkpoints call a model's modules. Readers go by those names, or by the model's."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        undone = [(x, x.reverse_transform()) for x in reversed(transforms)]
        self._renamings = [back for x, back in undone if isinstance(x, WeightRenaming)]
        self._converters = [(x, back) for x, back in undone if isinstance(x, WeightConverter)]
        self._known: dict[str, set[str]] = {}

    def of(self, path: str) -> set[str]:
        if path not in self._known:
            saved = rename_source_key(f"{path}.weight", self._renamings, [])[0]
            self._known[path] = {path, saved.rpartition(".")[0]}
        return self._known[path]

    def within(self, experts: str, part: str = r"\w+") -> set[str]:
        return {rf"re:{re.escape(path)}\.\d+\.{part}$" for path in self.of(experts)}

    def undoing(self, key: str) -> tuple[Any, Any] | None:
        """How loading rearranges this weight, and how saving undoes that."""
        return next((x for x in self._converters if x[1].rename_source_key(key)[1]), None)

    def matrices(self, key: str, stored: Quantized) -> dict[str, Quantized]:
        """A weight's matrices by name. Empty if readers would not put them back."""
        if (pair := self.undoing(key)) is None:
            return {key: stored} if len(stored.shape) == 2 else {}
        converter, back = pair
        if not merges_experts(converter):
            return {}
        first = back.rename_source_key(key)[0]
        parts = [first.replace(back.target_patterns[0], x) for x in back.target_patterns]
        if len(parts) > 1 and stored.shape[1] // len(parts) % stored.block[0]:
            stored = with_row_scales(stored)
        matrices = {}
        for index, expert in stored.parts():
            grids = [[None] * len(parts) if x is None else x.chunk(len(parts)) for x in expert[:3]]
            for part, *own in zip(parts, *grids, strict=True):
                matrices[part.replace("*", str(index))] = Quantized._make([*own, *expert[3:]])
        return matrices


def _weights(model: nn.Module) -> Iterator[tuple[str, Holder, str, Quantized]]:
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, Holder):
            for name, stored in layer.quantized_weights().items():
                yield path, layer, name, stored


def _taken(model: nn.Module, state: dict[str, Tensor], key: str) -> Any:
    tensor = state.pop(key, None)
    is_offloaded = tensor is not None and tensor.is_meta and hasattr(model, "hf_device_map")
    return load_offloaded_parameter(model, key) if is_offloaded else tensor


def _float_experts(model: nn.Module, state: dict[str, Tensor]) -> list[str]:
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        for name in getattr(module, "weight_names", None) or expert_weights(module) or ()
        if f"{path}.{name}" in state
    ]


def _ignored(model: nn.Module, state: dict[str, Tensor], names: _Names) -> set[str]:
    """Everything in float that a server may make a linear layer of, routers too."""
    ignored = set()
    for path, module in model.named_modules(remove_duplicate=False):
        weight = state.get(f"{path}.weight")
        is_matrix = weight is not None and weight.ndim == 2 and weight.itemsize > 1
        if is_matrix and not isinstance(module, nn.Embedding):
            ignored |= names.of(path)
    for key in _float_experts(model, state):
        pair = names.undoing(key)
        parts = [x.split(".")[-2] for x in pair[1].target_patterns] if pair else [r"\w+"]
        ignored.update(*(names.within(key.rpartition(".")[0], part) for part in parts))
    return ignored


def _config(groups: dict[Scheme, set[str]], ignored: set[str]) -> dict[str, Any]:
    formats = {scheme.format for scheme in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": scheme.config(["Linear"] if len(groups) == 1 else sorted(targets))
            for index, (scheme, targets) in enumerate(groups.items())
        },
        "ignore": sorted(ignored),
    }


def _warn_of_experts(
    model: nn.Module, state: dict[str, Tensor], names: _Names, schemes: set[Scheme]
) -> None:
    """The file is sound, but transformers' reader of experts takes only the simplest."""

    def is_simple(scheme: Scheme) -> bool:
        if scheme.format == "float-quantized":
            return scheme.block[1] is None
        return scheme.symmetric and scheme.format in ("pack-quantized", "mxfp4-pack-quantized")

    has_floats = any(map(names.undoing, _float_experts(model, state)))
    # It reads all by one scheme, though FP8 scales only have to broadcast.
    kinds = {
        scheme._replace(block=(None, None)) if scheme.kind == "float" else scheme
        for scheme in schemes
    }
    if has_floats or len(kinds) > 1 or not all(map(is_simple, schemes)):
        warnings.warn(
            "transformers' own from_pretrained fails on compressed-tensors with experts like "
            "these, or misreads them. Load this model with cublaslt_py.torch.from_pretrained.",
            stacklevel=4,
        )
