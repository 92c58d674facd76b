"""Makes transformers' save_pretrained write a quantized model as compressed-tensors."""

import collections
import re
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ._formats import compressed
from ._holder import BUFFERS, Holder
from ._quantized import Quantized, with_row_scales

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
        state, in_float = model.state_dict(), []
        groups = collections.defaultdict(list)
        converters = _converters(model)
        for path, layer, name, stored in _weights(model):
            for buffer in BUFFERS[name]:
                state.pop(f"{path}.{buffer}", None)
            matrices = _matrices(f"{path}.{name}", layer, stored, converters)
            forms = {key: compressed.written(x, layer.activations) for key, x in matrices.items()}
            if not forms or None in forms.values():
                in_float.append(path)
                state[f"{path}.{name}"] = getattr(layer, name).cpu().clone().contiguous()
                continue
            for key, form in forms.items():
                scheme, tensors = form  # type: ignore[misc]
                module = key.removesuffix(".weight")
                groups[scheme].append(module if name == "weight" else _any_expert(module))
                # Copies, since safetensors refuses tensors that share memory.
                state |= {
                    key + role: x.to("cpu", copy=True).contiguous() for role, x in tensors.items()
                }
        if in_float:
            warnings.warn(
                f"save_pretrained writes {len(in_float)} quantized weights in float, such as that "
                f"of {in_float[0]}: compressed-tensors has no form for them that transformers "
                "reads back. Load them with weights= to quantize them again.",
                stacklevel=3,
            )
        vars(model.config).pop("quantization_config", None)
        if groups:
            model.config.quantization_config = _config(model, groups)
        return state, {}


def _weights(model: nn.Module) -> Iterator[tuple[str, Holder, str, Quantized]]:
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, Holder):
            for name, stored in layer.quantized_weights().items():
                yield path, layer, name, stored


def _converters(model: Any) -> list[tuple[Any, Any]]:
    """Each of the model's rearrangements at loading, with the one that undoes it at saving."""
    transforms = get_model_conversion_mapping(model, add_legacy=False)
    return [(x, x.reverse_transform()) for x in transforms if isinstance(x, WeightConverter)]


def _matrices(
    key: str, layer: Holder, stored: Quantized, converters: list[tuple[Any, Any]]
) -> dict[str, Quantized]:
    """By the names that checkpoints give them. Empty if readers would not put them back."""
    if layer.is_transposed or stored.order is not None:
        return {}
    for converter, back in converters:
        if back.rename_source_key(key)[1] is not None:
            return _experts(key, stored, back) if merges_experts(converter) else {}
    return {key: stored} if len(stored.shape) == 2 else {}


def _experts(key: str, stored: Quantized, back: Any) -> dict[str, Quantized]:
    first = back.rename_source_key(key)[0]
    parts = [first.replace(back.target_patterns[0], x) for x in back.target_patterns]
    height = stored.shape[1] // len(parts)
    if height % stored.block[0] and len(parts) > 1:
        stored = with_row_scales(stored)
    matrices = {}
    for index, expert in stored.parts():
        pieces = [
            [None] * len(parts) if grid is None else grid.chunk(len(parts)) for grid in expert[:3]
        ]
        for part, *grids in zip(parts, *pieces, strict=True):
            matrices[part.replace("*", str(index))] = Quantized._make([*grids, *expert[3:]])
    return matrices


def _any_expert(module: str) -> str:
    experts, _, part = module.rsplit(".", 2)
    return rf"re:{re.escape(experts)}\.\d+\.{re.escape(part)}$"


def _config(model: nn.Module, groups: dict[compressed.Scheme, list[str]]) -> dict[str, Any]:
    written = {target for targets in groups.values() for target in targets}
    # Servers make a linear layer of a router, too.
    ignored = [
        path
        for path, module in model.named_modules(remove_duplicate=False)
        if path not in written
        and not isinstance(module, nn.Embedding)
        and getattr(getattr(module, "weight", None), "ndim", 0) == 2
    ]
    ignored += [
        rf"re:{re.escape(path)}\..*"
        for path, module in model.named_modules()
        if hasattr(module, "has_gate")
        and not any(x.startswith(f"re:{re.escape(path)}\\.") for x in written)
    ]
    formats = {scheme.format for scheme in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{index}": scheme.config(
                ["Linear"] if len(groups) == 1 else sorted(set(targets))
            )
            for index, (scheme, targets) in enumerate(groups.items())
        },
        "ignore": ignored,
    }
