"""save_pretrained writes compressed-tensors, for us, its package and transformers to read back."""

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

IN_FLOAT = "quantized weights in float"
MISREAD = "transformers' own from_pretrained fails"


@pytest.fixture
def converted(tmp_path, device):
    def convert(floats, weights, **options):
        model = plain_load(floats.write(tmp_path / "source"), device_map=device)
        return ltt.convert(model, weights, **options)

    return convert


@pytest.fixture
def loaded(tmp_path, device):
    return lambda packed: ltt.from_pretrained(packed.write(tmp_path / "source"), device_map=device)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved"


def save(model, folder, expected=(), **options):
    """Returns the warnings, which must be just the expected ones."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(folder, **options)
    text = "\n".join(str(x.message) for x in caught if x.category is UserWarning)
    assert {x for x in (IN_FLOAT, MISREAD) if x in text} == set(expected)
    return text


def real_weights(model):
    held = [x.split(".quantized_") for x in model.state_dict() if ".quantized_" in x]
    return {(path, x): getattr(model.get_submodule(path), x).clone() for path, x in held}


def assert_round_trip(model, folder, misread=False, **options):
    """`misread`: transformers cannot load such experts, whoever wrote them."""
    save(model, folder, [MISREAD] * misread, **options)
    written, logits = Checkpoint.read(folder), logits_of(model)
    assert written.quantization["quant_method"] == "compressed-tensors"
    assert size_of(written.tensors) < 1.1 * size_of(model.state_dict())
    again = ltt.from_pretrained(folder, device_map=model.device.type)
    torch.testing.assert_close(real_weights(again), real_weights(model), rtol=0, atol=0)
    assert_logits(again, logits)  # A GPU may add them up in another order.
    assert_logits(model, reference_logits(decompressed(written)))
    if not misread:
        assert_transformers_reads(folder, logits)


def assert_transformers_reads(folder, logits):
    fields = Checkpoint.read(folder).config.get("quantization_config", {})
    if fields:
        pytest.importorskip("compressed_tensors")
    plain, report = plain_load(folder, output_loading_info=True)
    assert not any(report.values()), report
    if any(x["input_activations"] for x in fields.get("config_groups", {}).values()):
        tolerance = 0.12  # It rounds the activations of even a few tokens.
    else:
        # 5.17 takes a float16 model's FP8 experts through bfloat16.
        tolerance = 1e-2 if plain.dtype == torch.float16 else 3e-2
    assert error_of(logits_of(plain), logits) < tolerance


@pytest.mark.parametrize("weights", ["fp8", "int8", "int4"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "mixtral"])
def test_a_converted_model(converted, folder, family, weights):
    floats = float_checkpoint(family, tie_word_embeddings=family == "qwen2")
    misread = weights == "int4" and family in ("qwen3_moe", "mixtral")
    assert_round_trip(converted(floats, weights), folder, misread)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_saving_leaves_the_model_as_it_was(converted, tmp_path, family):
    model = converted(float_checkpoint(family), "int8")
    state, logits = {k: v.clone() for k, v in model.state_dict().items()}, logits_of(model)
    for name in "ab":
        save(model, tmp_path / name)
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert torch.equal(logits_of(model), logits)
    first, second = (Checkpoint.read(tmp_path / name) for name in "ab")
    assert first.config == second.config
    torch.testing.assert_close(first.tensors, second.tensors, rtol=0, atol=0)


def test_an_unquantized_model_is_saved_as_transformers_would(converted, folder):
    floats = float_checkpoint("qwen3_moe")
    save(converted(floats, None), folder)
    written = Checkpoint.read(folder)
    assert "quantization_config" not in written.config
    torch.testing.assert_close(written.tensors, floats.tensors, rtol=0, atol=0)


def test_shards_in_bfloat16(converted, folder):
    model = converted(float_checkpoint("qwen3_moe", "bfloat16"), "fp8")
    assert_round_trip(model, folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 3


@pytest.mark.parametrize("weights", ["fp8", "int8"])
def test_activations_are_kept(converted, folder, device, weights):
    model = converted(float_checkpoint("llama"), weights, activations=weights)
    assert_round_trip(model, folder)
    for group in Checkpoint.read(folder).quantization["config_groups"].values():
        inputs = group["input_activations"]
        assert (inputs["num_bits"], inputs["strategy"], inputs["dynamic"]) == (8, "token", True)
    again = ltt.from_pretrained(folder, device_map=device)
    assert torch.equal(logits_of(again, MANY_TOKENS), logits_of(model, MANY_TOKENS))


@pytest.mark.parametrize(
    ("family", "weights", "skip", "misread"),
    [
        ("llama", "int8", ["lm_head", "*.down_proj"], False),
        ("mixtral", "int8", ["*_proj"], False),
        ("mixtral", "int8", ["*.experts"], True),
    ],
)
def test_skipped_layers_stay_in_float(converted, folder, family, weights, skip, misread):
    assert_round_trip(converted(float_checkpoint(family), weights, skip=skip), folder, misread)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_layers_of_different_types(converted, folder, family):
    model = converted(float_checkpoint(family), "fp8", skip=["*.self_attn.*"])
    ltt.convert(model.get_submodule(f"{LAYER}.self_attn"), "int4")
    assert f"{LAYER}.self_attn.q_proj" in quantized_layers(model)
    assert_round_trip(model, folder)


@pytest.mark.parametrize("k", [192, 160])
def test_int4_where_k_is_not_a_multiple_of_128(converted, folder, k):
    model = converted(float_checkpoint("llama", intermediate_size=k), "int4")
    assert f"{LAYER}.mlp.down_proj" in quantized_layers(model)
    assert_round_trip(model, folder)


@pytest.mark.parametrize("name", [x for x in STORED if "desc-act" not in x])
def test_awq_and_gptq_are_saved_again(folder, device, name):
    model = ltt.from_pretrained(DATA / name, device_map=device)
    assert_round_trip(model, folder, misread=name == "awq-experts")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_fp8_blocks_are_saved_again(loaded, folder, family):
    packed, _ = fp8_blocks(float_checkpoint(family))
    assert_round_trip(loaded(packed), folder, misread=family == "qwen3_moe")


@pytest.mark.parametrize("scheme", ["FP8", "W8A8", "W8A16", "W4A16", "NVFP4A16", "MXFP4A16"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_compressed_tensors_are_saved_again(loaded, folder, family, scheme):
    # Two groups along each K, or the experts would be saved in two schemes.
    changes = {"moe_intermediate_size": 256} if family == "qwen3_moe" else {}
    floats = float_checkpoint(family, "bfloat16" if "FP4" in scheme else "float16", **changes)
    packed, _ = compressed(floats, scheme, one_global_scale=True)
    misread = family == "qwen3_moe" and scheme in ("W8A8", "NVFP4A16")
    assert_round_trip(loaded(packed), folder, misread)


def assert_saved_in_float(model, folder, named, misread=False):
    assert named in save(model, folder, [IN_FLOAT] + [MISREAD] * misread)
    logits = logits_of(model)
    assert_logits(ltt.from_pretrained(folder, device_map=model.device.type), logits)
    if not misread:
        assert_transformers_reads(folder, logits)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gpt2", {}, "c_attn"),
        ("gpt_oss", {}, "experts"),
        ("llama", {"intermediate_size": 200}, "down_proj"),  # No group size divides it.
    ],
)
def test_layers_that_the_format_cannot_hold(converted, folder, family, changes, named):
    assert_saved_in_float(converted(float_checkpoint(family, **changes), "int4"), folder, named)


@pytest.mark.parametrize("name", ["gptq-desc-act", "gptq-experts-desc-act"])
def test_activation_order_is_saved_in_float(folder, device, name):
    assert_saved_in_float(ltt.from_pretrained(DATA / name, device_map=device), folder, "q_proj")


def test_mxfp4_in_gpt_oss_is_saved_in_float(loaded, folder):
    packed, _ = gpt_oss_mxfp4(float_checkpoint("gpt_oss"))
    assert_saved_in_float(loaded(packed), folder, "experts")


def test_nvfp4_experts_with_two_global_scales_are_saved_in_float(loaded, folder):
    packed, _ = compressed(float_checkpoint("qwen3_moe", "bfloat16"), "NVFP4A16")
    assert_saved_in_float(loaded(packed), folder, "experts", misread=True)
