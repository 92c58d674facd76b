"""Float checkpoints, quantized while they load, and the folders of the released version."""

from pathlib import Path

import pytest
from checkpoint_support import (
    LAYER,
    MANY_TOKENS,
    TOKENS,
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

import cublaslt_py as lt

RELEASED = Path(__file__).parents[1] / "released" / "data"
MODELS = {
    "llama": ("llama", {}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "mixtral": ("mixtral", {}),
    "gpt_oss": ("gpt_oss", {}),
    "square gpt_oss": ("gpt_oss", {"intermediate_size": 256}),
}
# The largest share of the float size, and the largest error.
BOUNDS = {None: (1.05, 4e-3), "fp8": (0.6, 0.12), "int8": (0.6, 0.04), "int4": (0.36, 0.4)}

pytestmark = pytest.mark.filterwarnings("ignore:.*lm_head:UserWarning")


def assert_as_converted(folder, device, tokens=TOKENS, dtype="auto", **options):
    model = ltt.from_pretrained(folder, device_map=device, **options)
    converted = ltt.convert(plain_load(folder, device_map=device, dtype=dtype), **options)
    assert type(model) is type(converted)
    assert quantized_layers(model) == quantized_layers(converted)
    assert size_of(model.state_dict()) == size_of(converted.state_dict())
    assert torch.equal(logits_of(model, tokens), logits_of(converted, tokens))
    return model


@pytest.mark.parametrize("weights", BOUNDS)
@pytest.mark.parametrize("name", MODELS)
def test_loading_is_converting(tmp_path, device, name, weights):
    family, changes = MODELS[name]
    floats = float_checkpoint(family, **changes)
    model = assert_as_converted(floats.write(tmp_path, shards=3), device, weights=weights)
    share, error = BOUNDS[weights]
    assert size_of(model.state_dict()) < share * size_of(floats.tensors)
    assert error_of(logits_of(model), reference_logits(floats)) < error


@pytest.mark.parametrize("weights", ["fp8", "int8"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_activations(tmp_path, device, family, weights):
    folder = float_checkpoint(family).write(tmp_path)
    assert_as_converted(folder, device, MANY_TOKENS, weights=weights, activations=weights)


@pytest.mark.parametrize(
    ("family", "skip", "quantized"),
    [
        ("llama", ["lm_head", "*.self_attn.*", f"{LAYER}.mlp.up_proj"], {"gate_proj", "down_proj"}),
        ("qwen3_moe", ["*.experts", "*.[qkv]_proj"], {"o_proj", "lm_head"}),
        ("qwen3_moe", ["*.self_attn.*"], {"experts", "lm_head"}),
        ("gpt2", ["*.c_proj"], {"c_attn", "c_fc"}),
    ],
)
def test_skip(tmp_path, device, family, skip, quantized):
    folder = float_checkpoint(family).write(tmp_path)
    model = assert_as_converted(folder, device, weights="int4", skip=skip)
    assert {x.rpartition(".")[2] for x in quantized_layers(model)} == quantized


def test_a_tied_head_stays_tied_and_is_named(tmp_path):
    folder = float_checkpoint("qwen2", tie_word_embeddings=True).write(tmp_path)
    with pytest.warns(UserWarning, match="lm_head"):
        model = ltt.from_pretrained(folder, weights="int8")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_float32_is_loaded_as_bfloat16_only_to_be_quantized(tmp_path, device):
    folder = float_checkpoint("llama", "float32").write(tmp_path)
    assert ltt.from_pretrained(folder).dtype == torch.float32
    assert ltt.from_pretrained(folder, weights="int8", dtype=torch.float16).dtype == torch.float16
    model = assert_as_converted(folder, device, dtype=torch.bfloat16, weights="int8")
    assert model.dtype == torch.bfloat16


def test_names_without_the_models_prefix(tmp_path, device):
    # As GPT-2 is published.
    floats = float_checkpoint("gpt2")
    floats.tensors = {k.removeprefix("transformer."): v for k, v in floats.tensors.items()}
    assert quantized_layers(assert_as_converted(floats.write(tmp_path), device, weights="int8"))


def test_the_class_is_the_one_that_the_config_names(tmp_path):
    plain_load(float_checkpoint("llama").write(tmp_path / "whole")).model.save_pretrained(tmp_path)
    model = ltt.from_pretrained(tmp_path, weights="int8")
    assert type(model).__name__ == "LlamaModel"
    assert len(quantized_layers(model)) == 7


def test_other_options_go_to_transformers(tmp_path):
    float_checkpoint("llama").write(tmp_path / "inner")
    options = {"subfolder": "inner", "attn_implementation": "eager", "use_cache": False}
    model = ltt.from_pretrained(tmp_path, weights="int8", **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"weights": "int3"}, "weights"),
        ({"weights": "int8", "activations": "fp8"}, "activations"),
        ({"activations": "fp8"}, "activations"),
    ],
)
def test_a_wrong_option_is_named(tmp_path, options, named):
    with pytest.raises((lt.ArgumentError, lt.NotSupportedError), match=named):
        ltt.from_pretrained(float_checkpoint("llama").write(tmp_path), **options)


def test_what_the_released_version_saved(device):
    seen = torch.load(RELEASED / "outputs.pt")
    model = ltt.from_pretrained(RELEASED / "llama", device_map=device)
    assert len(quantized_layers(model)) == 8
    assert_logits(model, seen["llama"].float(), seen["tokens"].tolist())
