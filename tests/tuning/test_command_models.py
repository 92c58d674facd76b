"""How the command finds a model's layers, with transformers and without."""

import json
import subprocess
import sys

import pytest
from command_helpers import cases

from cublaslt_py import ArgumentError
from cublaslt_py._cli import model_builder
from cublaslt_py._cli.cases import Case
from cublaslt_py._cli.model_families import FAMILIES, WRAPPERS
from cublaslt_py._cli.problems import problem_of
from cublaslt_py._model.arguments import Arguments
from cublaslt_py._model.dtypes import BFLOAT16, INT64
from cublaslt_py._model.strided import Strided
from cublaslt_py._operations.experts import ROUTED

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 2,
    "intermediate_size": 14336,
    "vocab_size": 128256,
    "torch_dtype": "float16",
}
# Each family is tried with each, since to heed a key that transformers ignores is also wrong.
BIASES = ("attention_bias", "mlp_bias", "bias", "use_bias", "use_qkv_bias", "enable_bias")
CHANGES = [
    {},
    *({key: value} for key in BIASES for value in (False, True)),
    {"num_key_value_heads": 2},
    {"num_key_value_heads": 16, "head_dim": 48},
    {"hidden_act": "gelu", "tie_word_embeddings": True},
    {"multi_query": False},
    {"new_decoder_architecture": True, "num_kv_heads": 8},
]


def layers(path, *options):
    return [
        (x.name, x.n, x.k, x.bias, x.layout) for x in cases("--model", path, "--m", 1, *options)
    ]


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers", minversion="5")


@pytest.fixture
def built(transformers, monkeypatch, tmp_path_factory):
    """Builds in this process, which spares each test the imports."""
    from cublaslt_py._cli.model_meta import build, linears_of

    scratch = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(model_builder, "linears", lambda config: linears_of(build(config, scratch)))


@pytest.fixture
def built_in(monkeypatch):
    monkeypatch.setattr(model_builder, "available", lambda: False)


@pytest.fixture(params=["built", "built_in"])
def either(request):
    request.getfixturevalue(request.param)


def test_a_model_is_split_over_its_gpus(either, file):
    found = cases("--model", file(LLAMA), "--tp", 2, "--m", 64, "--epilogue", "swiglu")
    assert [(case.name, case.n, case.k, case.epilogue) for case in found] == [
        ("q", 2048, 4096, None),
        ("k/v", 512, 4096, None),
        ("qkv", 3072, 4096, None),
        ("o", 4096, 2048, None),
        ("down", 4096, 7168, None),
        ("up", 7168, 4096, None),
        ("gate_up", 14336, 4096, "swiglu"),
        ("lm_head", 64128, 4096, None),
    ]
    assert {(case.m, case.dtype, case.bias) for case in found} == {(64, "float16", False)}
    assert ("k/v", 128, 4096, False, "nk") in layers(file(LLAMA), "--tp", 16)


def test_conv1d_is_stored_kn_unless_the_option_says_otherwise(either, file):
    path = file({"model_type": "gpt2", "n_embd": 768, "n_head": 12, "vocab_size": 50257})
    assert layers(path)[-3:] == [
        ("down", 768, 3072, True, "kn"),
        ("up", 3072, 768, True, "kn"),
        ("lm_head", 50257, 768, False, "nk"),
    ]
    assert {x[-1] for x in layers(path, "--layout", "nk")} == {"nk"}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_vision_tower_is_left_out_with_a_note(either, file, capsys, wrapper):
    text = LLAMA | {"model_type": "gemma3_text" if wrapper == "gemma3" else "llama"}
    whole = {"model_type": wrapper, "text_config": text, "vision_config": {"num_hidden_layers": 1}}
    assert layers(file(whole)) == layers(file(text))
    assert "Only the language model" in capsys.readouterr().err


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_built_in_family_is_what_transformers_builds(
    built, transformers, monkeypatch, file, kind
):
    family = FAMILIES[kind]
    least = {family.hidden: 2048, family.heads: 32, "vocab_size": 1001, "pad_token_id": 0}
    least |= {"model_type": kind, "num_hidden_layers": 1, "sliding_window_pattern": 1}
    least |= {family.inner: 640} if family.inner else {}
    saved = json.loads(transformers.AutoConfig.for_model(kind).to_json_string())
    for config in [saved, *(least | change for change in CHANGES)]:
        if kind == "falcon" and "head_dim" in config:
            continue  # its config forbids the key
        expected = layers(file(config))
        with monkeypatch.context() as patch:
            patch.setattr(model_builder, "available", lambda: False)
            assert layers(file(config)) == expected, config


DENSE_NEMOTRON = {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("nemotron_h", DENSE_NEMOTRON),
        *((kind, {}) for kind in ("qwen3_5_text", "gemma4_text", "glm4", "mpt", "phi", "gptj")),
        *((kind, {}) for kind in ("bert", "mamba2", "minicpm3", "blt", "phi3", "falcon")),
        ("opt", {"word_embed_proj_dim": 512}),
    ],
)
def test_the_layers_are_the_models_own(built, transformers, torch, tmp_path, kind, settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        modules = transformers.AutoModelForCausalLM.from_config(config).modules()
    real = {
        (*x.weight.shape, x.bias is not None) for x in modules if isinstance(x, torch.nn.Linear)
    }
    listed = layers(tmp_path)
    assert real <= {x[1:4] for x in listed}
    derived = {"q", "k/v", "up"} if kind in ("mpt", "phi3", "falcon", "glm4") else set()
    assert {x[0] for x in listed if x[1:4] not in real} <= {"qkv", "gate_up", *derived}


@pytest.mark.parametrize(
    ("kind", "experts", "top_k", "hidden", "inner"),
    [
        ("qwen3_moe", 128, 8, 2048, 768),
        ("qwen2_moe", 60, 4, 2048, 1408),
        ("mixtral", 8, 2, 4096, 14336),
        ("deepseek_v3", 256, 8, 7168, 2048),
        ("gpt_oss", 128, 4, 2880, 2880),
    ],
)
@pytest.mark.parametrize("tp", [1, 4])
def test_a_mixture_gives_the_keys_of_a_servers_calls(
    built, file, kind, experts, top_k, hidden, inner, tp
):
    path = file({"model_type": kind, "num_hidden_layers": 4})
    found = {x.name: x for x in cases("--model", path, "--m", 5, "--tp", tp)}
    inner, biased = inner // tp, kind == "gpt_oss"

    def key(x, n, biased, **options):
        """Of arrays that have no memory, since the weights would take gigabytes."""
        shapes = {"a": x, "b": (experts, n, x[-1])} | ({"bias": (experts, n)} if biased else {})
        arrays = {slot: Strided.dense(slot, BFLOAT16, shape) for slot, shape in shapes.items()}
        arrays["experts"] = Strided.dense("experts", INT64, (5, top_k))
        if len(x) == 3:
            arrays["combine"] = Strided.dense("combine", BFLOAT16, (5, top_k))
        return str(ROUTED.describe(ROUTED.options(**options), Arguments(0, arrays)))

    assert [str(problem_of(x, 0)) for x in found.values() if x.experts] == [
        key((5, hidden), 2 * inner, biased, epilogue=None if biased else "swiglu"),
        key((5, top_k, inner), hidden, biased),
    ]
    assert found["router"] == Case(name="router", m=5, n=experts, k=hidden, bias=biased)


def test_a_shared_expert_is_split_and_its_weight_is_not(built, file):
    found = layers(file({"model_type": "qwen2_moe", "num_hidden_layers": 1}), "--tp", 2)
    assert [x[:3] for x in found if "shared" in x[0]] == [
        ("shared_down", 2048, 2816),
        ("shared_up", 2816, 2048),
        ("shared_gate_up", 5632, 2048),
        ("mlp.shared_expert_gate", 1, 2048),
    ]


def test_deepseeks_dense_blocks_and_latent_attention_are_split(built, file):
    found = layers(file({"model_type": "deepseek_v3", "num_hidden_layers": 4}), "--tp", 8)
    assert {x[:3] for x in found} >= {
        ("self_attn.q_a_proj", 1536, 7168),
        ("self_attn.q_b_proj", 16 * 192, 1536),
        ("self_attn.kv_a_proj_with_mqa", 576, 7168),
        ("self_attn.kv_b_proj", 16 * 256, 512),
        ("self_attn.o_proj", 7168, 16 * 128),
        ("gate_up", 4608, 7168),
        ("shared_gate_up", 512, 7168),
    }


@pytest.mark.parametrize(
    ("config", "options", "name", "epilogue"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, [], "experts_gate_up", "geglu"),
        ({"hidden_act": "gelu"}, [], "experts_gate_up", None),  # geglu is the tanh form
        ({}, ["--epilogue", "none"], "experts_gate_up", None),
        ({"model_type": "nemotron_h"}, ["--epilogue", "relu"], "experts_up", "relu"),
    ],
)
def test_experts_take_their_own_gate_unless_told(built, file, config, options, name, epilogue):
    found = cases("--model", file({"model_type": "mixtral"} | config), "--m", 1, *options)
    routed = [(x.name, x.epilogue) for x in found if x.experts]
    assert routed == [(name, epilogue), ("experts_down", None)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_experts_per_tok": 9}, "takes 9 of 8 experts"),
        ({"intermediate_size": 14338}, "an intermediate size of 14338"),
    ],
)
def test_a_mixture_that_cannot_run_says_why(built, refusal, file, change, cause):
    path = file({"model_type": "mixtral", "num_hidden_layers": 1} | change)
    assert cause in refusal("profile", "--dry-run", "--model", path, "--tp", 4)


def test_each_kind_of_block_is_split_by_its_own_heads(built, file):
    found = layers(file({"model_type": "gemma4_unified_text"}), "--tp", 8)
    assert [x[1] for x in found if x[0] == "k/v"] == [256, 512]


def test_another_layer_is_split_as_transformers_plans(built, file):
    assert ("self_attn.gate_proj", 768, 1536, False, "nk") in layers(
        file({"model_type": "hrm_text"}), "--tp", 2
    )


def test_the_head_is_that_of_the_named_class(built, file):
    found = layers(file(LLAMA | {"architectures": ["LlamaForSequenceClassification"]}))
    assert [x[:3] for x in found[-2:]] == [("gate_up", 28672, 4096), ("score", 2, 4096)]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"num_attention_heads": 2, "num_key_value_heads": 2}, "--tp 4 cannot split 2"),
        (LLAMA | {"intermediate_size": 14338}, "an intermediate size of 14338"),
        (LLAMA | {"intermediate_size": 2**31 - 4, "vocab_size": 2**40}, "2^31 - 1"),
        (LLAMA | {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        (LLAMA | {"num_hidden_layers": 10**6}, "over the limit of 1,000 layers"),
        ({"model_type": "llava", "vision_config": {"depth": 10**6}}, "over the limit"),
        (LLAMA | {"architectures": ["LlamaForCausalLMEagle3"]}, "LlamaForCausalLMEagle3"),
        ({"do_sample": True}, "model_type is missing"),
        ("[]", "not a JSON object"),
        ("{", "not JSON"),
    ],
)
def test_a_config_that_cannot_be_used_says_why(either, refusal, file, config, cause):
    assert cause in refusal("profile", "--dry-run", "--model", file(config), "--tp", 4)


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("llama4_text", [], "this kind of mixture of experts"),
        ("jetmoe", [], "mixture of experts"),
        ("mixtral", ["--top-k", 2], "leave out --top-k"),
        ("t5", [], "encoder-decoder"),
        ("chatglm", [], "own code is never run"),
        ("qwen3_5_text", ["--tp", 2], "how --tp 2 splits linear_attn"),
        ("mamba2", ["--epilogue", "relu"], "to take --epilogue"),
    ],
)
def test_what_cannot_be_listed_rightly_is_refused(built, file, kind, options, cause):
    with pytest.raises(ArgumentError, match=cause):
        layers(file({"model_type": kind}), *options)


@pytest.mark.parametrize(
    "change",
    [
        *({"model_type": x} for x in ("qwen3_5", "gemma4", "glm4", "nemotron_h", "ernie4_5_moe")),
        {"model_type": "mpt"},
        {"model_type": "llava", "text_config": LLAMA | {"model_type": "glm4"}},
        {"model_type": "opt", "word_embed_proj_dim": 512},
        {"intermediate_size": None},
    ],
)
def test_without_transformers_other_models_say_what_to_install(built_in, refusal, file, change):
    assert "pip install torch" in refusal("profile", "--dry-run", "--model", file(LLAMA | change))


def test_the_command_runs_none_of_a_models_code_and_imports_no_torch(transformers, tmp_path):
    for name in ("custom", "torch", "transformers"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    code = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = LLAMA | {
        "model_type": "glm4",
        "auto_map": code,
        "attn_implementation": "custom/kernel",
    }
    (tmp_path / "config.json").write_text(json.dumps(config | {"pad_token_id": 0}))
    program = (
        "import os, sys; from cublaslt_py._cli import main;"
        "sys.path.remove(''); sys.path.insert(0, os.getcwd()); os.chdir(sys.argv[1]);"
        "code = main('tune --out unused --dry-run --model . --m 1'.split());"
        "sys.exit(code or 'torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert "q 1x4096x4096 float16 bias\n" in output
    assert "o 1x4096x4096 float16\n" in output
    assert not (tmp_path / "ran").exists()


def test_a_mixture_comes_back_from_the_builders_process(transformers, file):
    found = cases("--model", file({"model_type": "mixtral", "num_hidden_layers": 1}), "--m", 3)
    assert [str(x) for x in found if x.experts] == [
        "experts_gate_up 3x28672x4096 bfloat16 swiglu experts=8 top_k=2",
        "experts_down 3x4096x14336 bfloat16 experts=8 top_k=2 combine",
    ]


def test_a_failed_build_gets_one_line(transformers, refusal, file):
    path = file(LLAMA | {"hidden_size": "large"})
    assert "hidden_size" in refusal("profile", "--dry-run", "--model", path)


def test_an_endless_build_is_stopped(transformers, refusal, file, monkeypatch):
    monkeypatch.setattr(model_builder, "_SECONDS", 1)
    path = file({"model_type": "gpt_neo", "attention_types": [[["global"], 10**12]]})
    assert "too large to build in 1 s" in refusal("profile", "--dry-run", "--model", path)
