"""Tiny models, checkpoints that a test can edit, and the comparison of logits."""

import copy
import dataclasses
import functools
import json
import tempfile
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
ltt = pytest.importorskip("cublaslt_py.torch")

DATA = Path(__file__).parent / "data"
STORED = sorted(x.name for x in DATA.iterdir())
LAYER = "model.layers.0"
# Too few for activations to be quantized, so a result is that of the dequantized weights.
TOKENS = [[52, 9, 33, 14, 47, 21, 5, 38, 26, 57]]
MANY_TOKENS = torch.arange(0, 7 * 256, 7).remainder(61).reshape(4, 64).tolist()

SIZES = {
    "vocab_size": 64,
    "hidden_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": None,
    "eos_token_id": None,
}
GATED = {"intermediate_size": 384, "num_key_value_heads": 2}
# Each token takes all the experts, in its own order: rounding cannot then change the choice.
ROUTED = GATED | {"num_experts_per_tok": 3}
FAMILIES = {
    "llama": GATED,
    "qwen2": GATED,
    "gpt2": {},
    "mixtral": ROUTED | {"num_local_experts": 3, "intermediate_size": 128},
    "qwen3_moe": ROUTED | {"num_experts": 3, "moe_intermediate_size": 128},
    "gpt_oss": ROUTED | {"num_local_experts": 3, "intermediate_size": 128, "head_dim": 64},
    "deepseek_v3": ROUTED
    | {
        "num_key_value_heads": 4,
        "n_routed_experts": 3,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 0,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
}


@dataclasses.dataclass
class Checkpoint:
    config: dict
    tensors: dict

    @classmethod
    def read(cls, folder):
        files = sorted(folder.glob("*.safetensors"))
        tensors = {k: v.clone() for x in files for k, v in safetensors.load_file(x).items()}
        return cls(json.loads((folder / "config.json").read_text()), tensors)

    @property
    def quantization(self):
        return self.config["quantization_config"]

    def projections(self):
        """The names of the layers that quantizers take: no embedding, head or router."""
        matrices = [k for k, v in self.tensors.items() if v.ndim == 2 and ".layers." in k]
        layers = [x.removesuffix(".weight") for x in matrices if x.endswith(".weight")]
        return [x for x in layers if not x.endswith((".gate", ".router"))]

    def write(self, folder, shards=1):
        """Shards are dealt like cards, so that a layer's tensors are in different files."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        names, places = sorted(self.tensors), {}
        for i in range(shards):
            file = f"model-{i + 1:05}-of-{shards:05}" if shards > 1 else "model"
            part = {x: self.tensors[x].contiguous() for x in names[i::shards]}
            safetensors.save_file(part, folder / f"{file}.safetensors", {"format": "pt"})
            places |= dict.fromkeys(part, f"{file}.safetensors")
        if shards > 1:
            index = {"metadata": {"total_size": size_of(self.tensors)}, "weight_map": places}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder


def size_of(tensors):
    return sum(x.nbytes for x in tensors.values())


def random_weight(name, shape):
    if len(shape) == 1 or name.endswith("bias"):
        return torch.randn(shape) / 5 + (name.endswith("weight"))
    # Blocks of unlike sizes, or a scale from the wrong block would pass for the right one.
    factors = torch.rand(*shape[:-2], *(-(-x // 128) for x in shape[-2:])) + 0.4
    return torch.randn(shape) * spread(factors, shape) / 16


def spread(blocks, shape):
    """A value for each 128x128 block, as one for each element."""
    return blocks.repeat_interleave(128, -2).repeat_interleave(128, -1)[
        ..., : shape[-2], : shape[-1]
    ]


@functools.cache
def _float_checkpoint(family, dtype, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(random_weight(name, parameter.shape))
    with tempfile.TemporaryDirectory() as folder:
        model.to(getattr(torch, dtype)).save_pretrained(folder)
        return Checkpoint.read(Path(folder))


def float_checkpoint(family, dtype="float16", **changes):
    """As transformers saves it: with tensors for each expert, except in gpt-oss."""
    return copy.deepcopy(_float_checkpoint(family, dtype, **changes))


def stored(name):
    """One of make.py's checkpoints, and the logits that its library computed."""
    return Checkpoint.read(DATA / name), stored_logits(name)


def stored_logits(name, key="logits"):
    expected = json.loads((DATA / name / "expected.json").read_text())
    assert expected["tokens"] == TOKENS
    return torch.tensor(expected[key])


def plain_load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor(tokens, device=model.device)).logits.float().cpu()


def reference_logits(checkpoint, tokens=TOKENS):
    """What transformers alone makes of a float checkpoint, in float32 on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        model, report = plain_load(
            checkpoint.write(Path(folder)), dtype=torch.float32, output_loading_info=True
        )
        assert not report["missing_keys"]
        return logits_of(model, tokens)


def error_of(actual, expected):
    assert actual.shape == expected.shape
    return ((actual - expected).abs().max() / expected.abs().max()).item()


def assert_logits(model, expected, tokens=TOKENS):
    """Equal but for the rounding of the model's float type."""
    tolerance = {torch.float16: 4e-3, torch.bfloat16: 3e-2}[model.dtype]
    assert error_of(logits_of(model, tokens), expected) < tolerance


def quantized_layers(model):
    return {x.partition(".quantized_")[0] for x in model.state_dict() if ".quantized_" in x}


def assert_still_quantized(model, checkpoint):
    """Scales and zero points may widen. Weights in 16 bits would take 2 to 4 times as much."""
    held = dict(model.named_parameters()) | dict(model.named_buffers()) | model.state_dict()
    assert size_of(held) < 1.25 * size_of(checkpoint.tensors)
    scaled = {k.rpartition(".")[0] for k in checkpoint.tensors if "scale" in k.rpartition(".")[2]}
    dense = {x for x in scaled if ".experts" not in x}
    assert dense == {k for k, v in model.named_modules() if isinstance(v, ltt.QuantizedLinear)}
