"""save_pretrained writes compressed-tensors, which we and transformers read back."""

import warnings

import pytest
from checkpoint_formats import compressed, decompressed, fp8_blocks, gpt_oss_mxfp4
from checkpoint_support import (
    DATA,
    LAYER,
    MANY_TOKENS,
    STORED,
    Checkpoint,
    assert_logits,
    error_of,
    float_checkpoint,
    logits_of,
    ltt,
    plain_load,
    quantized_layers,
    reference_logits,
    size_of,
    torch,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*lm_head:UserWarning")

WEIGHTS = ["fp8", "int8", "int4"]
MODELS = {
    "llama": ("llama", {}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {}),
    "mixtral": ("mixtral", {}),
}


def converted(folder, device, floats, weights, **options):
    model = plain_load(floats.write(folder / "float"), device_map=device)
    return ltt.convert(model, weights, **options)


def saved(model, folder, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "save_pretrained")
        model.save_pretrained(folder / "saved", **options)
    return folder / "saved"


def assert_we_read(folder, model, skip=()):
    again = ltt.from_pretrained(folder, skip=skip, device_map=model.device.type)
    assert quantized_layers(again) == quantized_layers(model)
    assert size_of(Checkpoint.read(folder).tensors) < 1.1 * size_of(model.state_dict())
    assert torch.equal(logits_of(again), logits_of(model))
    return again


def assert_the_package_reads(folder, model):
    assert_logits(model, reference_logits(decompressed(Checkpoint.read(folder))))


def assert_transformers_reads(folder, model):
    package = pytest.importorskip("compressed_tensors")
    config = package.QuantizationConfig.model_validate(Checkpoint.read(folder).quantization)
    plain, report = plain_load(folder, output_loading_info=True)
    assert not any(report.values()), report
    if any(x.input_activations for x in config.config_groups.values()):
        # It rounds the activations of even a few tokens.
        assert error_of(logits_of(plain), logits_of(model)) < 0.12
    else:
        assert_logits(plain, logits_of(model))


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("name", MODELS)
class TestAConvertedModel:
    @pytest.fixture
    def model(self, tmp_path, device, name, weights):
        family, changes = MODELS[name]
        return converted(tmp_path, device, float_checkpoint(family, **changes), weights)

    def test_we_read_it(self, tmp_path, model):
        assert_we_read(saved(model, tmp_path), model)

    def test_the_package_reads_it(self, tmp_path, model):
        assert_the_package_reads(saved(model, tmp_path), model)

    def test_transformers_reads_it(self, tmp_path, model):
        assert_transformers_reads(saved(model, tmp_path), model)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_saving_leaves_the_model_as_it_was(tmp_path, device, family):
    model = converted(tmp_path, device, float_checkpoint(family), "int4")
    state, logits = {k: v.clone() for k, v in model.state_dict().items()}, logits_of(model)
    first, second = (Checkpoint.read(saved(model, tmp_path / x)) for x in "ab")
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert torch.equal(logits_of(model), logits)
    assert first.config == second.config
    torch.testing.assert_close(first.tensors, second.tensors, rtol=0, atol=0)


def test_an_unquantized_model_is_saved_as_transformers_would(tmp_path):
    floats = float_checkpoint("qwen3_moe")
    written = Checkpoint.read(saved(converted(tmp_path, "cpu", floats, None), tmp_path))
    assert "quantization_config" not in written.config
    torch.testing.assert_close(written.tensors, floats.tensors, rtol=0, atol=0)


def test_shards_in_bfloat16(tmp_path, device):
    model = converted(tmp_path, device, float_checkpoint("qwen3_moe", "bfloat16"), "fp8")
    folder = saved(model, tmp_path, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert_we_read(folder, model)
    assert_transformers_reads(folder, model)


@pytest.mark.parametrize("weights", ["fp8", "int8"])
def test_activations_are_kept(tmp_path, device, weights):
    model = converted(tmp_path, device, float_checkpoint("llama"), weights, activations=weights)
    folder = saved(model, tmp_path)
    for group in Checkpoint.read(folder).quantization["config_groups"].values():
        inputs = group["input_activations"]
        assert (inputs["num_bits"], inputs["strategy"], inputs["dynamic"]) == (8, "token", True)
    again = assert_we_read(folder, model)
    assert torch.equal(logits_of(again, MANY_TOKENS), logits_of(model, MANY_TOKENS))
    assert_transformers_reads(folder, model)


@pytest.mark.parametrize(
    ("family", "skip"),
    [("llama", ["lm_head", "*.down_proj"]), ("qwen3_moe", ["*.experts"]), ("mixtral", ["*_proj"])],
)
def test_skipped_layers_stay_in_float(tmp_path, device, family, skip):
    model = converted(tmp_path, device, float_checkpoint(family), "int8", skip=skip)
    assert_we_read(saved(model, tmp_path), model, skip)
    assert_the_package_reads(tmp_path / "saved", model)
    assert_transformers_reads(tmp_path / "saved", model)


def test_layers_of_different_types(tmp_path, device):
    model = converted(tmp_path, device, float_checkpoint("llama"), "int4", skip=["*.self_attn.*"])
    ltt.convert(model.get_submodule(f"{LAYER}.self_attn"), "fp8")
    assert_we_read(saved(model, tmp_path), model)
    assert_the_package_reads(tmp_path / "saved", model)
    assert_transformers_reads(tmp_path / "saved", model)


@pytest.mark.parametrize("k", [192, 160])
def test_int4_where_k_is_not_a_multiple_of_128(tmp_path, device, k):
    model = converted(tmp_path, device, float_checkpoint("llama", intermediate_size=k), "int4")
    assert f"{LAYER}.mlp.down_proj" in quantized_layers(model)
    assert_we_read(saved(model, tmp_path), model)
    assert_the_package_reads(tmp_path / "saved", model)
    assert_transformers_reads(tmp_path / "saved", model)


@pytest.mark.parametrize("name", [x for x in STORED if "desc-act" not in x])
def test_awq_and_gptq_are_saved_again(tmp_path, device, name):
    model = ltt.from_pretrained(DATA / name, device_map=device)
    assert_we_read(saved(model, tmp_path), model)
    assert_the_package_reads(tmp_path / "saved", model)
    assert_transformers_reads(tmp_path / "saved", model)


@pytest.mark.parametrize(
    "scheme", ["deepseek", "FP8", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "NVFP4A16", "MXFP4A16"]
)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_other_formats_are_saved_again(tmp_path, device, family, scheme):
    floats = float_checkpoint(family, "bfloat16" if "FP4" in scheme else "float16")
    if scheme == "deepseek":
        packed, _ = fp8_blocks(floats)
    else:
        packed, _ = compressed(floats, scheme, one_global_scale=True)
    model = ltt.from_pretrained(packed.write(tmp_path / "first"), device_map=device)
    assert_we_read(saved(model, tmp_path), model)
    assert_the_package_reads(tmp_path / "saved", model)
    assert_transformers_reads(tmp_path / "saved", model)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("gpt2", "c_attn"),
        ("gpt_oss", "experts"),
        ("mxfp4", "experts"),
        ("nvfp4", "experts"),  # Gate and up have different global scales.
        ("k = 200", "down_proj"),
        ("gptq-desc-act", "_proj"),
        ("gptq-experts-desc-act", "_proj|experts"),
    ],
)
def test_layers_that_the_format_cannot_hold_are_dequantized(tmp_path, device, name, named):
    if name in STORED:
        model = ltt.from_pretrained(DATA / name, device_map=device)
    elif name == "mxfp4":
        packed, _ = gpt_oss_mxfp4(float_checkpoint("gpt_oss"))
        model = ltt.from_pretrained(packed.write(tmp_path / "first"), device_map=device)
    elif name == "nvfp4":
        packed, _ = compressed(float_checkpoint("qwen3_moe", "bfloat16"), "NVFP4A16")
        model = ltt.from_pretrained(packed.write(tmp_path / "first"), device_map=device)
    elif name == "k = 200":
        model = converted(
            tmp_path, device, float_checkpoint("llama", intermediate_size=200), "int4"
        )
    else:
        model = converted(tmp_path, device, float_checkpoint(name), "int8")
    folder, expected = tmp_path / "saved", logits_of(model)
    with pytest.warns(UserWarning, match=named):
        model.save_pretrained(folder)
    assert_logits(ltt.from_pretrained(folder, device_map=device), expected)
    if "quantization_config" in Checkpoint.read(folder).config:
        pytest.importorskip("compressed_tensors")
    assert_logits(plain_load(folder), expected)
