"""A damaged or unsupported checkpoint gives an error that says where. Never random weights."""

import pytest
from checkpoint_formats import compressed, fp8_blocks, gpt_oss_mxfp4, integers
from checkpoint_support import LAYER, Checkpoint, float_checkpoint, ltt, stored

import cublaslt_py as lt

DOWN = f"{LAYER}.mlp.down_proj"
EXPERT = f"{LAYER}.mlp.experts.1"
MIXTRAL = f"{LAYER}.block_sparse_moe.experts"
# transformers renames and fuses experts, so either name of theirs will do.
EXPERTS = r"layers\.0\.\w+\.experts"
MADE = {
    "float": lambda: float_checkpoint("llama"),
    "float experts": lambda: float_checkpoint("qwen3_moe"),
    "fp8": lambda: fp8_blocks(float_checkpoint("llama"))[0],
    "fp8 experts": lambda: fp8_blocks(float_checkpoint("qwen3_moe"))[0],
    "mxfp4": lambda: gpt_oss_mxfp4(float_checkpoint("gpt_oss"))[0],
    "w4a16": lambda: compressed(float_checkpoint("llama"), "W4A16_ASYM")[0],
    "w4a16 experts": lambda: compressed(float_checkpoint("qwen3_moe"), "W4A16_ASYM")[0],
    "w8a8": lambda: compressed(float_checkpoint("llama"), "W8A8")[0],
    "nvfp4": lambda: compressed(float_checkpoint("llama"), "NVFP4")[0],
}


def sound(name):
    return MADE[name]() if name in MADE else stored(name)[0]


def assert_refused(folder, checkpoint, named):
    options = {} if "quantization_config" in checkpoint.config else {"weights": "int8"}
    with pytest.raises((lt.ArgumentError, lt.NotSupportedError), match=named):
        ltt.from_pretrained(checkpoint.write(folder), **options)


def layer_of(tensor):
    return EXPERTS if ".experts." in tensor else tensor.rpartition(".")[0]


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("awq", f"{DOWN}.qweight"),
        ("awq", f"{DOWN}.qzeros"),
        ("awq", f"{DOWN}.scales"),
        ("awq", f"{DOWN}."),
        ("awq", f"{LAYER}.self_attn.q_proj.bias"),
        ("awq", f"{LAYER}.input_layernorm.weight"),
        ("awq", "lm_head.weight"),
        ("awq-experts", f"{EXPERT}.up_proj.scales"),
        ("awq-experts", f"{EXPERT}.down_proj."),
        ("awq-experts", f"{EXPERT}."),
        ("awq-experts", f"{LAYER}.mlp.experts.3."),
        ("awq-experts", f"{LAYER}.mlp.experts."),
        ("awq-experts", f"{LAYER}.mlp.gate.weight"),
        ("gptq-asymmetric", f"{DOWN}.qzeros"),
        ("gptq-desc-act", f"{DOWN}.g_idx"),
        ("gptq-experts-desc-act", f"{MIXTRAL}.2.w2.g_idx"),
        ("gptq-experts", f"{MIXTRAL}.0.w3.qweight"),
        ("fp8", f"{DOWN}.weight_scale_inv"),
        ("fp8 experts", f"{EXPERT}.gate_proj.weight_scale_inv"),
        ("mxfp4", f"{LAYER}.mlp.experts.down_proj_scales"),
        ("mxfp4", f"{LAYER}.mlp.experts.gate_up_proj_blocks"),
        ("mxfp4", f"{LAYER}.mlp.experts.gate_up_proj_bias"),
        ("w4a16", f"{DOWN}.weight_packed"),
        ("w4a16", f"{DOWN}.weight_zero_point"),
        ("w4a16 experts", f"{EXPERT}.up_proj.weight_zero_point"),
        ("w8a8", f"{DOWN}.weight_scale"),
        ("nvfp4", f"{DOWN}.weight_global_scale"),
        ("float", f"{DOWN}.weight"),
        ("float", "model.norm.weight"),
        ("float experts", f"{EXPERT}.up_proj.weight"),
        ("float experts", f"{EXPERT}."),
    ],
)
def test_a_missing_tensor(tmp_path, name, prefix):
    checkpoint = sound(name)
    kept = {k: v for k, v in checkpoint.tensors.items() if not k.startswith(prefix)}
    assert_refused(tmp_path, Checkpoint(checkpoint.config, kept), layer_of(prefix))


@pytest.mark.parametrize(
    ("name", "tensor", "axis"),
    [
        ("awq", f"{DOWN}.qweight", 0),
        ("awq", f"{DOWN}.qweight", 1),
        ("awq", f"{DOWN}.scales", 0),
        ("awq", f"{DOWN}.qzeros", 0),
        ("awq", f"{LAYER}.self_attn.q_proj.bias", 0),
        ("awq", f"{LAYER}.input_layernorm.weight", 0),
        ("awq", "lm_head.weight", 0),
        ("awq", "model.embed_tokens.weight", 1),
        ("awq-experts", f"{EXPERT}.up_proj.scales", 0),
        ("awq-experts", f"{EXPERT}.down_proj.qweight", 1),
        ("gptq-symmetric", f"{DOWN}.qweight", 0),
        ("gptq-symmetric", f"{DOWN}.scales", 0),
        ("gptq-desc-act", f"{DOWN}.g_idx", 0),
        ("fp8", f"{DOWN}.weight", 0),
        ("fp8", f"{DOWN}.weight_scale_inv", 0),
        ("fp8 experts", f"{EXPERT}.up_proj.weight_scale_inv", 1),
        ("mxfp4", f"{LAYER}.mlp.experts.down_proj_blocks", 0),
        ("mxfp4", f"{LAYER}.mlp.experts.down_proj_scales", 2),
        ("w4a16", f"{LAYER}.mlp.up_proj.weight_scale", 1),
        ("w4a16", f"{DOWN}.weight_packed", 1),
        ("w4a16", f"{DOWN}.weight_zero_point", 0),
        ("w8a8", f"{DOWN}.weight_scale", 0),
        ("nvfp4", f"{DOWN}.weight_scale", 1),
        ("float", f"{DOWN}.weight", 1),
        ("float", "model.norm.weight", 0),
        ("float experts", f"{EXPERT}.up_proj.weight", 0),
    ],
)
def test_half_a_tensor(tmp_path, name, tensor, axis):
    checkpoint = sound(name)
    checkpoint.tensors[tensor] = checkpoint.tensors[tensor].chunk(2, axis)[0]
    assert_refused(tmp_path, checkpoint, layer_of(tensor))


def test_half_the_groups_in_both_scales_and_zero_points(tmp_path):
    # They would pass for groups twice the config's size.
    checkpoint = sound("awq")
    for tensor in (f"{DOWN}.scales", f"{DOWN}.qzeros"):
        checkpoint.tensors[tensor] = checkpoint.tensors[tensor].chunk(2)[0]
    assert_refused(tmp_path, checkpoint, DOWN)


@pytest.mark.parametrize(
    ("name", "tensor"), [("awq", f"{DOWN}.qweight"), ("w4a16", f"{DOWN}.weight_packed")]
)
def test_words_that_were_cast_to_float(tmp_path, name, tensor):
    checkpoint = sound(name)
    checkpoint.tensors[tensor] = checkpoint.tensors[tensor].float()
    assert_refused(tmp_path, checkpoint, DOWN)


@pytest.mark.parametrize("group", [-1, 8])
def test_an_order_that_names_no_group(tmp_path, group):
    checkpoint = sound("gptq-desc-act")
    checkpoint.tensors[f"{DOWN}.g_idx"][5] = group
    assert_refused(tmp_path, checkpoint, DOWN)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("awq", "quant_method", "squeezellm"),
        ("awq", "quant_method", "bitsandbytes"),
        ("awq", "bits", 3),
        ("awq", "version", "gemv"),
        ("awq", "group_size", 96),
        ("gptq-symmetric", "bits", 3),
        ("gptq-symmetric", "group_size", 96),
        ("gptq-symmetric", "checkpoint_format", "marlin"),
        ("w4a16", "format", "marlin-24"),
    ],
)
def test_a_field_that_is_not_supported(tmp_path, name, field, value):
    checkpoint = sound(name)
    checkpoint.quantization[field] = value
    assert_refused(tmp_path, checkpoint, f"{field}.*{value}")


@pytest.mark.parametrize(
    ("scheme", "named"),
    [(integers(3, group_size=128), "bits.*3|3.bit"), (integers(4, group_size=96), "group.*96")],
)
def test_a_scheme_that_is_not_supported(tmp_path, scheme, named):
    packed, _ = compressed(float_checkpoint("llama"), [(["re:.*down_proj"], scheme)])
    assert_refused(tmp_path, packed, named)


def test_a_rotated_model(tmp_path):
    # Its weights are right only for inputs that are rotated as it runs.
    checkpoint = sound("w4a16")
    rotation = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": "input"}]}
    checkpoint.quantization["transform_config"] = {"config_groups": {"v": rotation}}
    assert_refused(tmp_path, checkpoint, "transform_config")


@pytest.mark.parametrize("name", ["awq", "fp8", "w8a8"])
def test_quantized_tensors_without_their_config(tmp_path, name):
    checkpoint = sound(name)
    del checkpoint.config["quantization_config"]
    assert_refused(tmp_path, checkpoint, r"layers\.0\.|quantization_config")
