"""AWQ and GPTQ checkpoints, against the libraries that wrote them."""

import pytest
from checkpoint_support import (
    DATA,
    LAYER,
    STORED,
    TOKENS,
    assert_logits,
    assert_still_quantized,
    ltt,
    stored,
    stored_logits,
    torch,
)

EXPERTS = f"{LAYER}.block_sparse_moe.experts"


@pytest.mark.parametrize("name", STORED)
def test_logits_are_the_librarys(device, name):
    checkpoint, expected = stored(name)
    model = ltt.from_pretrained(DATA / name, device_map=device)
    assert [type(model).__name__] == checkpoint.config["architectures"]
    assert {x.device.type for x in model.state_dict().values()} == {device}
    assert_logits(model, expected)
    assert_still_quantized(model, checkpoint)


@pytest.mark.parametrize("name", STORED)
def test_a_layers_tensors_may_be_in_different_shards(tmp_path, device, name):
    checkpoint, expected = stored(name)
    model = ltt.from_pretrained(checkpoint.write(tmp_path, shards=5), device_map=device)
    assert_logits(model, expected)


def test_by_default_the_model_is_on_the_cpu_in_the_checkpoints_type():
    model = ltt.from_pretrained(str(DATA / "awq"))
    assert {x.device.type for x in model.state_dict().values()} == {"cpu"}
    assert model.dtype == torch.float16
    assert not model.training


@pytest.mark.parametrize("name", ["awq", "gptq-desc-act"])
def test_float16_scales_serve_a_bfloat16_model(device, name):
    model = ltt.from_pretrained(DATA / name, dtype=torch.bfloat16, device_map=device)
    assert model.dtype == torch.bfloat16
    assert_logits(model, stored_logits(name))


@pytest.mark.parametrize("name", ["awq-experts", "gptq-experts-desc-act"])
def test_generation_gives_the_logits_of_one_pass(device, name):
    model = ltt.from_pretrained(DATA / name, device_map=device)
    prompt = torch.tensor(TOKENS, device=device)[:, :4]
    done = model.generate(
        prompt,
        max_new_tokens=3,
        prefix_allowed_tokens_fn=lambda _, so_far: [TOKENS[0][len(so_far)]],
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits = torch.stack(done.logits, 1).float().cpu()
    torch.testing.assert_close(logits, stored_logits(name)[:, 3:6], rtol=0, atol=0.02)


def test_an_experts_gate_and_up_may_have_different_orders(tmp_path, device):
    checkpoint, _ = stored("gptq-experts-desc-act")
    tensors = checkpoint.tensors
    for part in ("qweight", "qzeros", "scales", "g_idx"):
        first, second = (f"{EXPERTS}.{i}.w3.{part}" for i in (0, 1))
        tensors[first], tensors[second] = tensors[second], tensors[first]
    assert not torch.equal(tensors[f"{EXPERTS}.0.w1.g_idx"], tensors[f"{EXPERTS}.0.w3.g_idx"])
    model = ltt.from_pretrained(checkpoint.write(tmp_path), device_map=device)
    assert_logits(model, stored_logits("gptq-experts-desc-act", "logits with w3 swapped"))
    assert_still_quantized(model, checkpoint)


@pytest.mark.parametrize("name", ["gptq-symmetric", "gptq-experts"])
@pytest.mark.parametrize("part", [".g_idx", ".bias"])
def test_gptq_needs_no_plain_order_and_no_zero_bias(tmp_path, device, name, part):
    checkpoint, expected = stored(name)
    kept = {k: v for k, v in checkpoint.tensors.items() if not k.endswith(part)}
    assert len(kept) < len(checkpoint.tensors)
    checkpoint.tensors = kept
    assert_logits(ltt.from_pretrained(checkpoint.write(tmp_path), device_map=device), expected)


def test_awqs_version_may_be_in_capitals(tmp_path):
    checkpoint, expected = stored("awq")
    checkpoint.quantization["version"] = "GEMM"
    assert_logits(ltt.from_pretrained(checkpoint.write(tmp_path)), expected)


@pytest.mark.parametrize(
    ("name", "fields", "code", "zero", "value"),
    [
        ("gptq-asymmetric", {}, 8, 7, 0),
        ("gptq-asymmetric", {}, 15, 0, 14),
        ("gptq-asymmetric", {"checkpoint_format": "gptq"}, 8, 8, -1),
        ("gptq-asymmetric", {"checkpoint_format": "gptq_v2"}, 8, 8, 0),
        ("gptq-asymmetric", {"checkpoint_format": "gptq_v2"}, 0, 15, -15),
        ("gptq-asymmetric", {"format": "gptq_v2"}, 8, 8, 0),
        ("gptq-symmetric", {}, 8, 7, 0),
        ("gptq-symmetric", {"checkpoint_format": "gptq_v2"}, 8, 8, 0),
        ("gptq-symmetric", {"checkpoint_format": "gptq_v2"}, 11, 8, 3),
        ("awq", {}, 3, 0, 3),
        ("awq", {}, 0, 15, -15),
    ],
)
def test_zero_point_conventions(tmp_path, device, name, fields, code, zero, value):
    checkpoint, _ = stored(name)
    checkpoint.quantization.update(fields)
    layer = f"{LAYER}.self_attn.o_proj"
    checkpoint.tensors[f"{layer}.qweight"].view(torch.uint8).fill_(code * 0x11)
    checkpoint.tensors[f"{layer}.qzeros"].view(torch.uint8).fill_(zero * 0x11)
    checkpoint.tensors[f"{layer}.scales"].fill_(1)
    model = ltt.from_pretrained(checkpoint.write(tmp_path), device_map=device)
    with torch.no_grad():
        weight = model.get_submodule(layer)(torch.eye(128, dtype=torch.float16, device=device))
    assert weight.unique().tolist() == [value]
