"""The linear layers of a transformer, from its Hugging Face config.json."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from .._model.strided import ceil_div
from .cases import OPTIONS, Case, expand, flag, parse_size, read_text

DEFAULT_ROWS = [1, 8, 32, 128, 512, 2048]

_OTHER_STRUCTURES = {
    "kv_lora_rank": "latent attention",
    "is_encoder_decoder": "an encoder and a decoder",
    "num_experts": "a mixture of experts",
    "num_local_experts": "a mixture of experts",
    "n_routed_experts": "a mixture of experts",
}


def model_cases(path: Path, tp: int, sweeps: Mapping[str, Sequence[Any]]) -> list[Case]:
    """The layers that one of `tp` tensor-parallel GPUs runs, both separate and fused."""
    for option in ("n", "k", "bias"):
        if option in sweeps:
            raise ArgumentError(
                f"--model sets {option} for each layer, so leave out {flag(option)}."
            )
    path = path / "config.json" if path.is_dir() else path
    text = read_text(path)
    try:
        config = json.loads(text)
        if not isinstance(config, dict):
            raise ArgumentError("it is not a JSON object.")
        if isinstance(config.get("text_config"), dict):  # the language part of a multimodal model
            config |= {
                key: value for key, value in config["text_config"].items() if value is not None
            }
        layers = _layers(config, tp)
        defaults = {"m": DEFAULT_ROWS, "dtype": sweeps.get("dtype") or [_dtype(config)]}
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not JSON: {error}.") from None
    return expand(layers, {**defaults, **sweeps})


def _layers(config: dict[str, Any], tp: int) -> list[dict[str, Any]]:
    for key, structure in _OTHER_STRUCTURES.items():
        if config.get(key):
            raise ArgumentError(
                f"the model has {structure} ({key}), which --model does not cover. "
                "List its layers for --problems."
            )
    hidden = _size(config, "hidden_size", "n_embd", "d_model", "dim")
    heads = _size(config, "num_attention_heads", "n_head", "n_heads")
    kv_heads = 1 if config.get("multi_query") else heads
    if not config.get("multi_query") or config.get("new_decoder_architecture"):
        kv_heads = _size(config, "num_key_value_heads", "num_kv_heads", default=heads)
    head_size = _size(config, "head_dim", default=hidden // heads)
    inner_names = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim")
    inner = _size(config, *inner_names, default=4 * hidden)
    if heads % tp or inner % tp or (kv_heads % tp and tp % kv_heads):
        raise ArgumentError(
            f"--tp {tp} cannot split {heads} attention heads, {kv_heads} key-value heads and an "
            f"intermediate size of {inner} evenly."
        )
    q, kv, inner = heads // tp * head_size, max(kv_heads // tp, 1) * head_size, inner // tp

    family = str(config.get("model_type"))
    gated = config.get("hidden_act") in ("silu", "swish") or family.startswith("gemma")
    # The older, ungated models have biases throughout, unless they say otherwise.
    biased = config.get("bias", config.get("use_bias", not gated))
    out_bias = config.get("attention_bias", biased)
    in_bias = out_bias or family.startswith("qwen2")
    mlp_bias = config.get("mlp_bias", biased)

    def layer(name: str, n: int, k: int, bias: object) -> dict[str, Any]:
        return {"name": name, "n": n, "k": k, "bias": bool(bias), "epilogue": None}

    layers = [
        layer("q", q, hidden, in_bias),
        layer("k/v", kv, hidden, in_bias),
        layer("qkv", q + 2 * kv, hidden, in_bias),
        layer("o", hidden, q, out_bias),
        layer("down", hidden, inner, mlp_bias),
        layer("up", inner, hidden, mlp_bias),
    ]
    if gated:
        layers.append(layer("gate_up", 2 * inner, hidden, mlp_bias))
    del layers[-1]["epilogue"]  # the layer before the activation is the one that takes --epilogue
    if config.get("vocab_size"):
        layers.append(layer("lm_head", ceil_div(_size(config, "vocab_size"), tp), hidden, False))
    return layers


def _size(config: dict[str, Any], *names: str, default: int = 0) -> int:
    for name in names:
        if config.get(name) is not None:
            try:
                return parse_size(str(config[name]))
            except ArgumentError as error:
                raise ArgumentError(f"{name}: {error}") from None
    if not default:
        raise ArgumentError(f"{' or '.join(names)} is missing. Is it a transformer's config.json?")
    return default


def _dtype(config: dict[str, Any]) -> Any:
    if config.get("quantization_config"):
        raise ArgumentError(
            "the model is quantized. Say how it runs with --dtype, --weight-dtype and --scales."
        )
    return OPTIONS["dtype"].parse(str(config.get("dtype") or config.get("torch_dtype") or "bf16"))
