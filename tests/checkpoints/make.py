"""Writes data/: tiny random models, each quantized and saved by a library of its format.

Each folder's expected.json holds tokens, and the logits that the same library computes with the
packed layers. It needs no GPU. Run it in an environment of its own:

    pip install torch==2.13.0 transformers==4.51.3 peft==0.15.2 accelerate datasets zstandard
    pip install --no-deps autoawq==0.2.9 auto-gptq==0.7.1
    python tests/checkpoints/make.py
"""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import auto_gptq
import awq
import torch
import transformers

DATA = Path(__file__).parent / "data"
TOKENS = [[52, 9, 33, 14, 47, 21, 5, 38, 26, 57]]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    # Large enough that every layer shows in the logits.
    "initializer_range": 0.08,
}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "mixtral": {"intermediate_size": 128, "num_local_experts": 4},
    "qwen3_moe": {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2},
}


def save_float_model(family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(1 if "norm" in name else 0, 0.2)
    model.half().save_pretrained(folder)


def calibration():
    return torch.randint(SIZES["vocab_size"], (8, 64)).tolist()


def write_awq(source, folder, group_size, skip=None):
    model = awq.AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    model.modules_to_not_convert = skip
    config = {"w_bit": 4, "q_group_size": group_size, "zero_point": True, "version": "GEMM"}
    model.quantize(None, config, calib_data=calibration(), max_calib_seq_len=64)
    model.save_quantized(str(folder))
    return model.model


def write_gptq(source, folder, bits=4, **options):
    config = auto_gptq.BaseQuantizeConfig(bits=bits, model_file_base_name="model", **options)
    examples = [{"input_ids": x, "attention_mask": [1] * len(x)} for x in calibration()]
    # The algorithm is plain torch, but the library takes a GPU for granted.
    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, synchronize=lambda: None),
        mock.patch("auto_gptq.modeling._base.CUDA_0", torch.device("cpu")),
    ):
        model = auto_gptq.AutoGPTQForCausalLM.from_pretrained(source, config)
        model.quantize(examples)
    model.quantize_config.model_name_or_path = None
    model.save_quantized(str(folder))
    return model.model


def logits_of(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(TOKENS)).logits.double().round(decimals=4).tolist()


def make(name, family, write, **options):
    folder = DATA / name
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as source:
        save_float_model(family, source)
        model = write(source, folder, **options)
    (folder / "generation_config.json").unlink(missing_ok=True)
    expected = {"tokens": TOKENS, "logits": logits_of(model)}
    if family == "mixtral" and options["desc_act"]:
        # Calibration gives an expert's gate and up one order. After this they have two.
        first, second = model.model.layers[0].block_sparse_moe.experts[:2]
        first.w3, second.w3 = second.w3, first.w3
        expected["logits with w3 swapped"] = logits_of(model)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    make("awq", "qwen2", write_awq, group_size=64)
    make("awq-experts", "qwen3_moe", write_awq, group_size=64, skip=["mlp.gate"])
    make("gptq-symmetric", "llama", write_gptq, group_size=128, sym=True, desc_act=False)
    make("gptq-asymmetric", "qwen2", write_gptq, group_size=32, sym=False, desc_act=False)
    make("gptq-channels", "llama", write_gptq, group_size=-1, sym=False, desc_act=True)
    make("gptq-desc-act", "llama", write_gptq, group_size=32, sym=False, desc_act=True)
    make("gptq-8-bit", "llama", write_gptq, bits=8, group_size=64, sym=True, desc_act=False)
    make("gptq-experts", "mixtral", write_gptq, group_size=64, sym=True, desc_act=False)
    make("gptq-experts-desc-act", "mixtral", write_gptq, group_size=32, sym=False, desc_act=True)
