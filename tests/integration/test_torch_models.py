"""convert and warm_up on transformers' models, and beside peft and accelerate."""

import copy
import warnings

import pytest
from torch_support import assert_same, on_each_device, pickled, relative_error, torch

import cublaslt_py.torch as ltt
from cublaslt_py._kernels import compiler

transformers = pytest.importorskip("transformers")
nn = torch.nn
pytestmark = [
    pytest.mark.usefixtures("seeded_inference"),
    pytest.mark.filterwarnings("ignore:convert", "ignore::cublaslt_py.NoGpuWarning"),
]

SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 96}
LLAMA = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {**LLAMA, "num_experts_per_tok": 2}
MODELS = {
    "llama": LLAMA,
    "gpt2": {"tie_word_embeddings": False},
    "falcon": {"tie_word_embeddings": False, "bias": True},
    "rwkv": {"num_hidden_layers": 3, "rescale_every": 1},
    "qwen3_moe": {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "gpt_oss": {**EXPERTS, "num_local_experts": 4},
    "deepseek_v3": {
        "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4, "n_group": 1,
        "topk_group": 1, "first_k_dense_replace": 0, "moe_intermediate_size": 32,
        "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    },
}  # fmt: skip
MIXTURES = ["qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3"]
EXPERTS_WEIGHTS = ["experts.gate_up_proj", "experts.down_proj"]
LIMITS = {None: 0.02, "int8": 0.03, "fp8": 0.1, "int4": 0.3}


def built(kind, device="cpu", **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 or name.endswith("bias"):
            weight.normal_(std=0.1)  # enough for every layer to show in the logits
    return model.to(device, torch.bfloat16).eval()


def logits(model):
    return model(torch.arange(12, device=model.device).view(2, 6), use_cache=False).logits


def assert_same_state(model, expected):
    state, expected_state = model.state_dict(), expected.state_dict()
    assert state.keys() == expected_state.keys()
    for name, tensor in state.items():
        assert_same(tensor, expected_state[name])


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routed(device, tokens=9):
    random = torch.Generator().manual_seed(1)
    x, scores = torch.randn(tokens, 64, generator=random), torch.rand(tokens, 4, generator=random)
    shares, ids = scores.to(device).topk(2)
    return x.to(device, torch.bfloat16), ids, shares.bfloat16()


def float_matrices(model):
    return [
        name.split(".")[-2]
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and not name.endswith("bias")
    ]


@on_each_device
@pytest.mark.parametrize("weights", [None, "int8", "int4"])
@pytest.mark.parametrize("kind", ["gpt2", "falcon"])
def test_layers_of_other_classes_are_reached(device, kind, weights):
    original = built(kind, device)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = ltt.convert(copy.deepcopy(original), weights)
    assert relative_error(logits(model), logits(original)) < LIMITS[weights]
    if weights:
        assert set(float_matrices(model)) <= {"wte", "wpe", "word_embeddings"}
    for name, weight in original.named_parameters():
        assert relative_error(model.get_parameter(name), weight) < LIMITS[weights]
    assert_same(logits(pickled(model)), logits(model))


@on_each_device
@pytest.mark.parametrize("weights", [None, "fp8", "int4"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_experts_are_reached(device, kind, weights, monkeypatch):
    original = built(kind, device)
    model = ltt.convert(copy.deepcopy(original), weights)
    theirs, ours = experts_of(original), experts_of(model)
    assert isinstance(ours, type(theirs))
    assert relative_error(ours.gate_up_proj, theirs.gate_up_proj) < LIMITS[weights]
    for name in ("gate_up_proj", "down_proj"):  # so that rounding does not hide a fault
        getattr(theirs, name).copy_(getattr(ours, name))
    expected = theirs(*routed(device))
    monkeypatch.setattr(type(theirs), "forward", None)
    assert relative_error(ours(*routed(device)), expected) < 0.015
    assert logits(model).isfinite().all()
    if weights:
        assert set(float_matrices(model)) <= {"embed_tokens", "gate", "router"}
    else:
        assert ours.oriented(ours.gate_up_proj).is_contiguous()
    for other in (copy.deepcopy(model), pickled(model)):
        assert_same(logits(other), logits(model))


@on_each_device
@pytest.mark.parametrize("weights", ["fp8", "int8"])
def test_experts_quantize_many_tokens(device, weights):
    # On a GPU, small products never gain.
    inner, tokens = (4096, 4000) if device == "cuda" else (64, 100)
    plain = experts_of(ltt.convert(built("mixtral", device, intermediate_size=inner), weights))
    experts = ltt.convert(copy.deepcopy(plain), activations=weights)
    assert_same(experts(*routed(device, 2)), plain(*routed(device, 2)))
    many = routed(device, tokens)
    assert 0.005 < relative_error(experts(*many), plain(*many)) < LIMITS[weights]


@on_each_device
@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_gradients_pass_through_experts(device, weights, implementation):
    theirs = experts_of(built("gpt_oss", device))
    theirs.config._experts_implementation = implementation
    gradients = []
    for experts in (ltt.convert(copy.deepcopy(theirs), weights), theirs):
        x, *routing = routed(device)
        with torch.enable_grad():
            loss = experts(x.requires_grad_(), *routing).float().square().sum()
            wanted = [x] if weights else [x, experts.gate_up_proj]
            gradients.append(torch.autograd.grad(loss, wanted))
    for ours, expected in zip(*gradients, strict=True):
        assert relative_error(ours, expected) < 0.04


@pytest.mark.usefixtures("fresh_compiler")
def test_experts_compile_whole_while_gradients_are_recorded():
    experts = experts_of(ltt.convert(built("qwen3_moe")))
    with torch.enable_grad():
        result = torch.compile(experts, fullgraph=True, backend="aot_eager")(*routed("cpu"))
    assert result.requires_grad
    assert relative_error(result, experts(*routed("cpu"))) < 0.015


def test_a_write_to_one_expert_takes_effect():
    experts = experts_of(ltt.convert(built("gpt_oss"), "int8"))
    expected = experts.down_proj.clone()
    for weight in (experts.down_proj, expected):
        weight[2].mul_(-2)
        weight[1, :, 5] = 0
    assert_same(experts.down_proj.clone(), expected)


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("kind", ["gpt_oss", "gpt2"])
def test_a_model_converted_on_meta_takes_a_float_checkpoint(kind, weights):
    original = built(kind)
    with torch.device("meta"):
        model = ltt.convert(built(kind, "meta"), weights)
    model.load_state_dict(copy.deepcopy(original.state_dict()), assign=True)
    assert_same_state(model, ltt.convert(original, weights))
    if kind == "gpt_oss" and weights is None:
        assert experts_of(model).down_proj.mT.is_contiguous()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt2"])
def test_a_state_dict_from_when_these_layers_were_passed_over_loads(kind):
    released = ltt.convert(built(kind), "fp8", skip=["*.experts", "*.c_*"])
    model = ltt.convert(built(kind), "fp8")
    with pytest.warns(UserWarning, match="float again"):
        model.load_state_dict(released.state_dict())
    assert model.state_dict().keys() == released.state_dict().keys()
    assert relative_error(logits(model), logits(released)) < 0.015


@pytest.mark.parametrize(("weights", "k"), [("fp8", 64), ("int8", 64), ("int4", 64), ("int4", 192)])
def test_what_save_pretrained_writes_still_loads_as_a_state_dict(weights, k, tmp_path):
    from safetensors.torch import load_file

    saved, model = (ltt.convert(built("llama", hidden_size=k), weights) for _ in range(2))
    saved.save_pretrained(tmp_path)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same(logits(model), logits(saved))
    assert logits(saved.half()).dtype == torch.float16


@on_each_device
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("kind", "weights", "activations"),
    [("qwen3_moe", "fp8", "fp8"), ("gpt_oss", None, None), ("gpt2", "int4", None)],
)
def test_a_converted_model_compiles_whole(device, kind, weights, activations):
    model = ltt.convert(built(kind, device), weights, activations=activations)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(logits(compiled), logits(model)) < 0.01


@on_each_device
def test_a_model_that_rescales_its_weights_in_place(device):
    original = built("rwkv", device)
    model = ltt.convert(copy.deepcopy(original), "int8")
    assert relative_error(logits(model), logits(original)) < LIMITS["int8"]
    assert type(model.rwkv.blocks[2].attention.output) is ltt.QuantizedLinear


@pytest.mark.parametrize("size", [90, 100])
def test_resizing_the_vocabulary(size):
    model = ltt.convert(built("llama"), "int8")
    before = logits(model)
    model.resize_token_embeddings(size)
    assert logits(model).shape[-1] == size
    assert relative_error(logits(model)[..., :90], before[..., :90]) < 0.01


@on_each_device
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("order", ["adapt first", "convert first"])
def test_merging_an_adapter(device, order, safe):
    peft = pytest.importorskip("peft")
    model = nn.Sequential(nn.Linear(16, 16)).to(device, torch.float16)
    if order == "convert first":
        ltt.convert(model, "int8")
    model[0].weight.fill_(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"]))
    for weight in model.parameters():
        weight.fill_(weight.ndim == 2)  # the bias is 0
    x = torch.ones(1, 16, device=device, dtype=torch.float16)
    merged = ltt.convert(model, "int8").merge_and_unload(safe_merge=safe)
    assert type(merged[0]) is ltt.QuantizedLinear
    assert merged(x).unique().tolist() == [32]


@on_each_device
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config")
@pytest.mark.parametrize(
    ("kind", "weights", "options"),
    [
        ("llama", "int8", {"target_modules": "all-linear"}),
        ("llama", "int8", {"target_modules": "all-linear", "use_dora": True}),
        ("llama", "int8", {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
        ("gpt2", "int8", {"target_modules": "all-linear"}),
        ("qwen3_moe", "int8", {"target_modules": [], "target_parameters": EXPERTS_WEIGHTS}),
        ("gpt_oss", None, {"target_modules": [], "target_parameters": EXPERTS_WEIGHTS}),
    ],
)
def test_an_adapter_is_trained_saved_loaded_and_merged(device, kind, weights, options, tmp_path):
    peft = pytest.importorskip("peft")
    base = ltt.convert(built(kind, device), weights, skip="*.self_attn" if kind in MIXTURES else ())
    config = peft.LoraConfig(r=4, lora_alpha=32 if kind in MIXTURES else 8, **options)
    trained = peft.get_peft_model(copy.deepcopy(base), config)
    with torch.enable_grad():
        logits(trained).float().square().mean().backward()
    for name, weight in trained.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            weight -= 0.03 * weight.grad.sign()
    trained.save_pretrained(tmp_path)
    saved = peft.load_peft_weights(tmp_path)
    assert ("base_model.model.lm_head.weight" in saved) == ("modules_to_save" in options)
    expected = logits(trained)
    assert relative_error(logits(base), expected) > 0.15
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_same(logits(loaded), expected)
    assert relative_error(logits(loaded.merge_and_unload()), expected) < 0.04


def test_convert_leaves_an_adapters_own_layers_in_float():
    peft = pytest.importorskip("peft")
    options = {"target_parameters": EXPERTS_WEIGHTS, "modules_to_save": ["lm_head"]}
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(built("qwen3_moe"), config).bfloat16()
    expected, saved = logits(model), peft.get_peft_model_state_dict(model).keys()
    ltt.convert(model, "int8", skip="*.self_attn.[kvo]_proj")
    assert peft.get_peft_model_state_dict(model).keys() == saved
    assert relative_error(logits(model), expected) < 0.05


def test_each_layer_keeps_its_activations_through_saving(tmp_path):
    model = ltt.convert(built("llama"), "fp8", activations="fp8")
    model.lm_head.activations = None
    model.save_pretrained(tmp_path)
    loaded = ltt.from_pretrained(tmp_path)
    assert (loaded.lm_head.activations, loaded.model.layers[0].mlp.up_proj.activations) == (
        None,
        "fp8",
    )


def test_save_pretrained_writes_the_state_that_it_is_given(tmp_path):
    model, other = (ltt.convert(built("llama"), "int8") for _ in range(2))
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert_same_state(ltt.from_pretrained(tmp_path), other)


@on_each_device
@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_an_offloaded_layer_is_quantized_run_and_saved(device, tmp_path):
    pytest.importorskip("accelerate")
    original = built("llama", num_hidden_layers=2)
    original.save_pretrained(tmp_path / "float")
    expected = logits(ltt.convert(original.to(device), "int8"))
    options = {"device_map": offloading(device), "offload_folder": tmp_path / "disk"}
    model = ltt.from_pretrained(tmp_path / "float", weights="int8", **options)
    assert model.model.layers[1].mlp.up_proj.quantized_weight.is_meta
    assert relative_error(logits(model), expected) < 0.01
    model.save_pretrained(tmp_path / "quantized")
    loaded = ltt.from_pretrained(tmp_path / "quantized", device_map=device)
    assert relative_error(logits(loaded), expected) < 0.01


def test_our_own_tensors_load_where_transformers_fused_them(tmp_path):
    """As the first release saved them, and as a model saves when only its parts were converted."""
    sizes = SIZES | {"intermediate_size": 64}
    model = transformers.NomicBertModel(transformers.NomicBertConfig(**sizes)).bfloat16().eval()
    ltt.convert(model.layers, "fp8")
    model.save_pretrained(tmp_path)
    assert_same_state(ltt.from_pretrained(tmp_path), model)


def offloading(device):
    placed = ("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0")
    places = dict.fromkeys(placed, 0 if device == "cuda" else "cpu")
    return places | {"model.layers.1": "cpu" if device == "cuda" else "disk"}


@on_each_device
@pytest.mark.parametrize("weights", [None, "int8"])
def test_layers_under_accelerates_hooks_are_converted_unless_offloaded(device, weights, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = built("qwen3_moe", num_hidden_layers=2)
    accelerate.dispatch_model(model, offloading(device), offload_dir=tmp_path)
    expected = logits(model)
    with pytest.warns(UserWarning, match=r"5 of 11 .*\n.*offloaded\): model.layers.1.self_attn"):
        ltt.convert(model, weights)
    assert isinstance(model.lm_head, ltt.QuantizedLinear if weights else ltt.Linear)
    assert model.lm_head._old_forward == type(model.lm_head).forward.__get__(model.lm_head)
    assert experts_of(model)._old_forward.__func__ is type(experts_of(model)).forward
    errors = (logits(model) - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.median() < LIMITS[weights]  # a token may change its experts


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "weights", "activations"),
    [("gpt2", None, None), ("qwen3_moe", "fp8", "fp8"), ("gpt_oss", "int4", None)],
)
def test_after_warm_up_no_batch_size_loads_a_kernel(kind, weights, activations):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 1024} if activations else {}
    model = ltt.convert(built(kind, "cuda", **sizes), weights, activations=activations)
    ltt.warm_up(model)
    loaded = len(compiler._loaded)
    for batch, length in ((1, 1), (5, 1), (1, 13), (2, 20), (3, 50), (7, 100), (40, 128)):
        tokens = torch.randint(96, (batch, length), device="cuda")
        assert model(tokens, use_cache=False).logits.isfinite().all()
    assert len(compiler._loaded) == loaded
