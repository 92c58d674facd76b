"""Published models' shapes, built by transformers with random weights, so nothing is downloaded."""

from typing import Any

import torch
import transformers
from torch import nn

VOCABULARY = 1024  # small, so that the layers are nearly the whole model


def llama_3_8b(layers: int) -> transformers.PreTrainedConfig:
    return transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        hidden_size=4096,
        intermediate_size=14336,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
    )


def small_llama() -> transformers.PreTrainedConfig:
    return transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=4,
        hidden_size=512,
        intermediate_size=1536,
        num_attention_heads=8,
    )


def qwen3_30b(layers: int = 48, vocabulary: int = VOCABULARY) -> transformers.PreTrainedConfig:
    return transformers.Qwen3MoeConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=2048,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )


def gpt_oss_20b() -> transformers.PreTrainedConfig:
    return transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)  # of the 120b's


def minilm() -> transformers.PreTrainedConfig:
    return transformers.BertConfig(
        num_hidden_layers=6, hidden_size=384, intermediate_size=1536, num_attention_heads=12
    )


def build(
    config: transformers.PreTrainedConfig,
    dtype: torch.dtype = torch.bfloat16,
    *,
    head: bool = False,
    device: str = "cuda",
    **options: Any,
) -> nn.Module:
    """Draws the weights on the device itself, since the host takes a minute for a large model."""
    factory = transformers.AutoModelForCausalLM if head else transformers.AutoModel
    with torch.device(device):
        return factory.from_config(config, dtype=dtype, **options).eval()


def size(module: nn.Module) -> int:
    """The bytes of everything that the module would save."""
    return sum(tensor.nbytes for tensor in module.state_dict().values())
