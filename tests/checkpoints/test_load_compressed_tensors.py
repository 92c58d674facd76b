"""Checkpoints that the compressed-tensors package writes, against its own decompression."""

import pytest
from checkpoint_formats import compressed, integers
from checkpoint_support import (
    LAYER,
    MANY_TOKENS,
    assert_logits,
    assert_still_quantized,
    error_of,
    float_checkpoint,
    logits_of,
    ltt,
    quantized_layers,
    reference_logits,
    torch,
)

SCHEMES = {
    "fp8 tensor": "FP8",
    "fp8 channel": "FP8_DYNAMIC",
    "fp8 block": "FP8_BLOCK",
    "int8 w8a8": "W8A8",
    "int8 group": "W8A16",
    "int8 channel": integers(8),
    "int8 asymmetric": integers(8, symmetric=False, group_size=64),
    "int4 group": "W4A16",
    "int4 group asymmetric": integers(4, symmetric=False, group_size=32),
    "int4 channel": integers(4),
    "int4 channel asymmetric": integers(4, symmetric=False),
    "nvfp4": "NVFP4",
    "nvfp4 weights only": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "mixed": [(["re:.*self_attn.*"], "FP8_DYNAMIC"), (["re:.*(mlp|moe).*"], "W4A16_ASYM")],
}


def assert_loads(folder, device, packed, twin, shards=1):
    model = ltt.from_pretrained(packed.write(folder, shards), device_map=device)
    assert_logits(model, reference_logits(twin))
    assert_still_quantized(model, packed)
    return model


def source(family, scheme, **changes):
    # The package decompresses FP4 to bfloat16, whatever the model's type.
    return float_checkpoint(family, "bfloat16" if "fp4" in scheme else "float16", **changes)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_logits_are_those_of_the_decompressed_weights(tmp_path, device, family, scheme):
    assert_loads(tmp_path, device, *compressed(source(family, scheme), SCHEMES[scheme]))


@pytest.mark.parametrize("scheme", ["fp8 tensor", "int4 group asymmetric", "nvfp4", "mixed"])
def test_mixtrals_experts_in_shards(tmp_path, device, scheme):
    pair = compressed(source("mixtral", scheme), SCHEMES[scheme])
    assert_loads(tmp_path, device, *pair, shards=5)


@pytest.mark.parametrize("scheme", ["fp8 channel", "int4 group"])
def test_biases_and_a_tied_head_in_bfloat16(tmp_path, device, scheme):
    floats = float_checkpoint("qwen2", "bfloat16", tie_word_embeddings=True)
    model = assert_loads(tmp_path, device, *compressed(floats, SCHEMES[scheme]))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_nvfp4_experts_whose_gate_and_up_share_a_global_scale(tmp_path, device):
    floats = float_checkpoint("qwen3_moe", "bfloat16")
    assert_loads(tmp_path, device, *compressed(floats, "NVFP4", one_global_scale=True))


def test_groups_in_activation_order(tmp_path, device):
    # Older versions wrote these. Shuffling a layer's columns with their groups makes one.
    packed, twin = compressed(float_checkpoint("llama"), "W4A16_ASYM")
    packed.quantization["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    torch.manual_seed(0)
    for name in (f"{x}.weight" for x in twin.projections()):
        weight = twin.tensors[name]
        order = torch.randperm(weight.shape[1])
        codes = helpers.unpack_from_int32(packed.tensors[f"{name}_packed"], 4, weight.shape)
        packed.tensors[f"{name}_packed"] = helpers.pack_to_int32(codes[:, order], 4)
        packed.tensors[f"{name}_g_idx"] = order.int() // 128
        twin.tensors[name] = weight[:, order]
    assert_loads(tmp_path, device, packed, twin)


def test_a_quantized_head(tmp_path, device):
    pair = compressed(float_checkpoint("llama"), "W4A16", ignore=())
    assert "lm_head" in quantized_layers(assert_loads(tmp_path, device, *pair))


def test_zero_points_that_do_not_fill_their_last_word(tmp_path, device):
    pair = compressed(float_checkpoint("llama", vocab_size=61), "W4A16_ASYM", ignore=())
    assert_loads(tmp_path, device, *pair)


@pytest.mark.parametrize(
    ("family", "ignored"),
    [
        ("llama", [f"{LAYER}.mlp.down_proj", "re:.*[qk]_proj"]),
        ("qwen3_moe", ["re:.*self_attn.*"]),
        ("qwen3_moe", ["re:.*experts.*"]),
        ("qwen3_moe", ["re:.*down_proj"]),
    ],
)
def test_ignored_layers_stay_in_float(tmp_path, device, family, ignored):
    pair = compressed(float_checkpoint(family), "W4A16", ["lm_head", *ignored])
    assert_loads(tmp_path, device, *pair)


def test_targets_and_ignored_layers_may_be_patterns(tmp_path, device):
    targets = {"channel": ["re:.*self_attn.*"], "group": ["Linear"]}
    groups = [(targets["channel"], "W8A8"), (targets["group"], "W4A16")]
    ignore = ["lm_head", "re:.*o_proj$"]
    packed, twin = compressed(float_checkpoint("llama"), groups, ignore)
    # This version writes each name out. Older ones kept the recipe's patterns.
    packed.quantization["ignore"] = ignore
    for group in packed.quantization["config_groups"].values():
        group["targets"] = targets[group["weights"]["strategy"]]
    assert_loads(tmp_path, device, packed, twin)


def test_an_experts_projections_may_have_different_schemes(tmp_path, device):
    groups = [(["re:.*down_proj"], "FP8_DYNAMIC"), (["re:.*(gate|up)_proj"], "W4A16")]
    assert_loads(tmp_path, device, *compressed(float_checkpoint("qwen3_moe"), groups))


def test_older_configs_name_the_format_once(tmp_path, device):
    packed, twin = compressed(float_checkpoint("llama"), "W4A16")
    for group in packed.quantization["config_groups"].values():
        del group["format"]
    assert_loads(tmp_path, device, packed, twin)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_many_tokens_with_quantized_activations(tmp_path, device, family, scheme):
    packed, twin = compressed(float_checkpoint(family), scheme)
    for name, tensor in packed.tensors.items():
        if name.endswith("input_scale"):
            tensor.fill_(1e-4)  # It would clip nearly every input, if it were used.
    model = ltt.from_pretrained(packed.write(tmp_path), device_map=device)
    error = error_of(logits_of(model, MANY_TOKENS), reference_logits(twin, MANY_TOKENS))
    assert error < (0.04 if scheme == "W8A8" else 0.12)
