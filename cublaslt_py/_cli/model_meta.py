"""Builds a model on the meta device and finds its linear layers, in the builder's process."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from .._errors import ArgumentError
from .model_experts import expert_calls, is_router
from .model_layers import TOWERS, Linear

_REMEDY = "List its layers for --problems."
_NO_CODE = "and a model's own code is never run. Upgrade it, or list the layers for --problems."
# These name code to fetch or to run, and none changes a layer's shape.
_CODE = re.compile(r"auto_map|quantization_config|\w*_implementation\w*")
_NOT_MULTIPLIED = re.compile(r"embed|pos|token|bias|norm|A_log")
_NOT_LINEAR = (torch.nn.Embedding, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def build(settings: dict[str, Any], scratch: Path) -> Any:
    kind, version = settings["model_type"], transformers.__version__
    if kind not in transformers.CONFIG_MAPPING:
        raise ArgumentError(f"transformers {version} has no model type {kind!r:.40}, {_NO_CODE}")
    (scratch / "config.json").write_text(json.dumps(_without_code(settings)))
    config = transformers.AutoConfig.from_pretrained(scratch, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise ArgumentError(f"--model does not cover encoder-decoder models. {_REMEDY}")
    usual = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
        or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
        or modeling_auto.MODEL_MAPPING_NAMES.get(kind)
    )
    name = str((config.architectures or [usual])[0])
    # Older configs have LLaMA and MPT, for Llama and Mpt.
    model: Any = getattr(
        transformers, str(usual) if name.lower() == str(usual).lower() else name, None
    )
    if PreTrainedModel not in getattr(model, "__mro__", ()):
        raise ArgumentError(f"transformers {version} has no model {name!r:.60}, {_NO_CODE}")
    if model.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    with torch.device("meta"):
        return model._from_config(config, attn_implementation="eager")


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_code(x) for key, x in value.items() if not _CODE.fullmatch(key)}


def linears_of(model: Any) -> list[Linear]:
    """Those of the language model, if there are towers beside it."""
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    plan = getattr(text, "base_model_tp_plan", None) or {}
    modules = dict(model.named_modules())
    in_text: dict[str, bool] = {}
    towers = [type(getattr(text, key, None)) for key in TOWERS]
    found = []
    for path, module in modules.items():
        above = path.rpartition(".")[0]
        if not isinstance(module, PreTrainedModel):
            in_text[path] = in_text[above]
        elif text is model.config:
            in_text[path] = type(module.config) not in towers
        else:
            in_text[path] = type(module.config) is type(text)
        if not (in_text[path] or module is head) or isinstance(module, _NOT_LINEAR):
            continue
        if path.endswith("experts") and not path.endswith("shared_experts"):
            if not (calls := expert_calls(path, module, modules[above])):
                raise ArgumentError(
                    f"--model does not cover this kind of mixture of experts ({path}). {_REMEDY}"
                )
            found += calls
            continue
        is_linear = isinstance(module, torch.nn.Linear | Conv1D) and module.weight.ndim == 2
        if is_linear or is_router(module, modules[above]):
            layout = "kn" if isinstance(module, Conv1D) else "nk"
            n, k = module.weight.shape[:: -1 if layout == "kn" else 1]
            size = getattr(modules[above], "head_dim", None)
            heads = k // size if size else getattr(text, "num_attention_heads", 0)
            pattern = re.sub(r"\.\d+\.", ".*.", path)
            split = next((how for key, how in plan.items() if pattern.endswith(key)), "")
            name = "lm_head" if module is head else path
            biased = getattr(module, "bias", None) is not None
            found.append(Linear(name, n, k, biased, layout, heads, split))
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            if weight.squeeze().ndim > 1 and not _NOT_MULTIPLIED.search(name.rpartition(".")[2]):
                raise ArgumentError(
                    f"{name}, of shape {tuple(weight.shape)}, is in no linear layer, as in a "
                    f"mixture of experts. {_REMEDY}"
                )
    return found
