"""DeepSeek's FP8 blocks and gpt-oss's MXFP4, against transformers' dequantization."""

import pytest
from checkpoint_formats import fp8_blocks, gpt_oss_mxfp4
from checkpoint_support import (
    LAYER,
    assert_logits,
    assert_still_quantized,
    float_checkpoint,
    logits_of,
    ltt,
    plain_load,
    reference_logits,
    torch,
    transformers,
)


@pytest.mark.parametrize("shards", [1, 5])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral"])
def test_fp8_blocks(tmp_path, device, family, shards):
    packed, _ = fp8_blocks(float_checkpoint(family))
    packed.write(tmp_path, shards)
    dequantize = transformers.FineGrainedFP8Config(dequantize=True)
    plain = plain_load(tmp_path, quantization_config=dequantize, dtype=torch.float32)
    # transformers 5.17 does not cast the router that it renames, nor lets the model be cast.
    expected = logits_of(torch.nn.Module.float(plain))
    model = ltt.from_pretrained(tmp_path, device_map=device)
    assert_logits(model, expected)
    assert_still_quantized(model, packed)


@pytest.mark.parametrize(
    ("family", "dtype", "changes"),
    [
        ("llama", "float16", {"intermediate_size": 320}),
        ("deepseek_v3", "float16", {}),  # kv_a_proj_with_mqa has 160 rows.
        ("deepseek_v3", "bfloat16", {}),
        ("qwen3_moe", "float16", {"moe_intermediate_size": 192}),  # Gate and up meet mid-block.
    ],
)
def test_fp8_with_a_partial_last_block(tmp_path, device, family, dtype, changes):
    # transformers takes the blocks to be of one size, so it is no reference here.
    packed, twin = fp8_blocks(float_checkpoint(family, dtype, **changes))
    model = ltt.from_pretrained(packed.write(tmp_path), device_map=device)
    assert_logits(model, reference_logits(twin))
    assert_still_quantized(model, packed)


def test_fp8_with_bfloat16_scales_and_a_layer_left_in_float(tmp_path, device):
    floats = float_checkpoint("qwen3_moe", "bfloat16")
    packed, twin = fp8_blocks(floats)
    layer = f"{LAYER}.self_attn.o_proj"
    del packed.tensors[f"{layer}.weight_scale_inv"]
    for checkpoint in (packed, twin):
        checkpoint.tensors[f"{layer}.weight"] = floats.tensors[f"{layer}.weight"]
    packed.tensors |= {k: v.bfloat16() for k, v in packed.tensors.items() if "scale" in k}
    packed.quantization["modules_to_not_convert"] = ["lm_head", f"{LAYER}.mlp.gate", layer]
    model = ltt.from_pretrained(packed.write(tmp_path), device_map=device)
    assert_logits(model, reference_logits(twin))
    assert_still_quantized(model, packed)


def test_tensors_of_a_layer_that_the_model_lacks_are_passed_over(tmp_path):
    # DeepSeek-V3 is published with one more layer, for predicting several tokens.
    packed, twin = fp8_blocks(float_checkpoint("deepseek_v3"))
    extra = {k: v.clone() for k, v in packed.tensors.items() if k.startswith(LAYER)}
    packed.tensors |= {k.replace(LAYER, "model.layers.61"): v for k, v in extra.items()}
    assert_logits(ltt.from_pretrained(packed.write(tmp_path)), reference_logits(twin))


@pytest.mark.parametrize("shards", [1, 5])
def test_gpt_oss(tmp_path, device, shards):
    packed, _ = gpt_oss_mxfp4(float_checkpoint("gpt_oss", "bfloat16"))
    packed.write(tmp_path, shards)
    plain = plain_load(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    model = ltt.from_pretrained(tmp_path, device_map=device)
    assert_logits(model, logits_of(plain.float()))
    assert_still_quantized(model, packed)


@pytest.mark.parametrize("size", [128, 160, 256])  # Published, it is square and 22.5 x 128 wide.
def test_gpt_oss_in_float16(tmp_path, device, size):
    packed, twin = gpt_oss_mxfp4(float_checkpoint("gpt_oss", intermediate_size=size))
    model = ltt.from_pretrained(packed.write(tmp_path), device_map=device)
    assert_logits(model, reference_logits(twin))
