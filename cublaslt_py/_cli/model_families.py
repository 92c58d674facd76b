"""The linear layers of well-known models, from the config's keys, for use without transformers."""

import re
from typing import Any, NamedTuple

from .._errors import ArgumentError
from .model_layers import Linear
from .options import parse_size

_REMEDY = (
    'Install torch and transformers (pip install torch "transformers>=5"), '
    "or list the layers for --problems."
)


class Family(NamedTuple):
    """The keys that transformers reads for a model type, where "" is none."""

    # Of q, k and v; of o; and of the MLP. Each is fixed, or a key that is false by default.
    biases: tuple[bool | str, bool | str, bool | str]
    defaults: dict[str, Any] = {}  # noqa: RUF012
    hidden: str = "hidden_size"
    heads: str = "num_attention_heads"
    kv_heads: str = "num_key_value_heads"
    head_size: str = "head_dim"
    inner: str = "intermediate_size"
    gated: bool = True
    layout: str = "nk"


def _ungated(bias: bool | str, **keys: Any) -> Family:
    return Family((bias, bias, bias), gated=False, **{"kv_heads": "", "head_size": "", **keys})


_UNBIASED = (False, False, False)
_ATTENTION = ("attention_bias", "attention_bias", False)
_LLAMA = Family(("attention_bias", "attention_bias", "mlp_bias"))
_GEMMA = Family(_ATTENTION, {"num_key_value_heads": 4, "head_dim": 256})
_GPT2 = _ungated(True, hidden="n_embd", heads="n_head", inner="n_inner")
FAMILIES = {
    "llama": _LLAMA,
    "granite": _LLAMA,
    "smollm3": _LLAMA._replace(defaults={"num_key_value_heads": 4}),
    "mistral": Family(_UNBIASED, {"num_key_value_heads": 8}),
    "ministral3": Family(_UNBIASED, {"num_key_value_heads": 8, "head_dim": 128}),
    "phi3": Family(_UNBIASED),
    "qwen2": Family((True, False, False), {"num_key_value_heads": 32}),
    "qwen3": Family(_ATTENTION, {"num_key_value_heads": 32, "head_dim": 128}),
    "gemma": Family(_ATTENTION, {"num_key_value_heads": 16, "head_dim": 256}),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA._replace(defaults={**_GEMMA.defaults, "vocab_size": 262208}),
    "olmo": Family(_ATTENTION),
    "olmo2": Family(_ATTENTION),
    "olmo3": Family(_ATTENTION),
    "cohere": Family(_ATTENTION),
    "exaone4": Family(_UNBIASED, {"num_key_value_heads": 32}),
    "stablelm": Family(("use_qkv_bias", False, False), {"num_key_value_heads": 32}, head_size=""),
    "starcoder2": Family(
        ("use_bias",) * 3, {"use_bias": True, "num_key_value_heads": 2}, gated=False
    ),
    "gpt_neox": _ungated(True, defaults={"attention_bias": True})._replace(
        biases=("attention_bias", "attention_bias", True)
    ),
    "opt": _ungated("enable_bias", defaults={"enable_bias": True}, inner="ffn_dim"),
    "bloom": _ungated(True, heads="n_head", inner=""),
    "falcon": _ungated(
        "bias", defaults={"multi_query": True}, kv_heads="num_kv_heads", inner="ffn_hidden_size"
    ),
    "gpt2": _GPT2._replace(layout="kn"),
    "gpt_bigcode": _GPT2._replace(defaults={"multi_query": True}),
}
WRAPPERS = ("gemma3", "llava", "mistral3")  # multimodal, with one of those as the language model
_FOURFOLD = ("", "n_inner", "ffn_hidden_size")  # inner sizes that default to 4 * hidden


def linears(config: dict[str, Any]) -> list[Linear]:
    """One block, and the head."""
    if config["model_type"] in WRAPPERS and isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    kind = str(config.get("model_type"))
    if kind not in FAMILIES:
        raise ArgumentError(f"the layers of {kind!r:.40} are not built in. {_REMEDY}")
    family = FAMILIES[kind]
    config = family.defaults | config

    def size(key: str, default: int = 0) -> int:
        if not key or config.get(key) is None:
            if default:
                return default
            raise ArgumentError(f"{key} is missing. {_REMEDY}")
        try:
            return parse_size(str(config[key]))
        except ArgumentError as error:
            raise ArgumentError(f"{key}: {error}") from None

    hidden, heads = size(family.hidden), size(family.heads)
    # Any other class has another head, or code of its own.
    usual = rf"\['{re.sub('_(text)?', '', kind)}(ForCausalLM|LMHeadModel)'\]|None"
    unusual = {
        "architectures": not re.fullmatch(usual, str(config.get("architectures")), re.IGNORECASE),
        "word_embed_proj_dim": size("word_embed_proj_dim", hidden) != hidden,
        "add_cross_attention": config.get("add_cross_attention"),
        "per_layer_config": config.get("per_layer_config"),
    }
    for key in filter(unusual.get, unusual):
        raise ArgumentError(f"with {key} = {config[key]!r:.60}, the layers differ. {_REMEDY}")

    kv_heads = size(family.kv_heads, heads)
    grouped = kind == "falcon" and config.get("new_decoder_architecture")
    if "multi_query" in family.defaults and not grouped:
        kv_heads = 1 if config["multi_query"] else heads
    head_size = size(family.head_size, max(hidden // heads, 1))
    inner = size(family.inner, 4 * hidden if family.inner in _FOURFOLD else 0)
    in_bias, out_bias, mlp_bias = (
        bool(config.get(x) if isinstance(x, str) else x) for x in family.biases
    )
    block = {
        "attn.qkv_proj": ((heads + 2 * kv_heads) * head_size, hidden, in_bias),
        "attn.o_proj": (hidden, heads * head_size, out_bias),
        "mlp.up_proj": (2 * inner if family.gated else inner, hidden, mlp_bias),
        "mlp.down_proj": (hidden, inner, mlp_bias),
    }
    return [
        *(Linear(f"0.{path}", *x, family.layout, heads) for path, x in block.items()),
        Linear("lm_head", size("vocab_size"), hidden, False),
    ]
