"""Linear, convert, and the layers that convert makes."""

import copy
import io

import pytest
from torch_support import (
    assert_near,
    assert_same,
    normal,
    on_each_device,
    pickled,
    reference,
    relative_error,
    torch,
)

import cublaslt_py as lt
import cublaslt_py.torch as ltt

nn = torch.nn
pytestmark = [
    pytest.mark.usefixtures("seeded_inference"),
    pytest.mark.filterwarnings("error:convert", "ignore::cublaslt_py.NoGpuWarning"),
]
for_each_weight_type = pytest.mark.parametrize("weights", ["int8", "fp8", "int4"])


def mlp(device="cpu", dtype=torch.float16):
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32, bias=False)
    return nn.Sequential(*layers).to(device, dtype)


def batch(device="cpu", dtype=torch.float16):
    return normal(3, 7, 64, device=device, dtype=dtype)


@on_each_device
@pytest.mark.parametrize("bias", [True, False])
def test_linear_shares_state_dicts_with_torch(device, bias):
    original = nn.Linear(64, 32, bias, device=device)
    layer = ltt.Linear(64, 32, bias, device=device, epilogue="swiglu")
    layer.load_state_dict(original.state_dict())
    original.load_state_dict(layer.state_dict())
    x = batch(device, torch.float32)
    assert_near(layer(x), reference(x, original.weight, original.bias, "swiglu"))


def test_linear_refuses_a_bad_epilogue_when_it_is_made():
    with pytest.raises(lt.ArgumentError, match="'tanh'"):
        ltt.Linear(8, 8, epilogue="tanh")
    with pytest.raises(lt.ArgumentError, match="even number of rows, not 7"):
        ltt.Linear(8, 7, epilogue="swiglu")


def test_linear_follows_a_weight_that_is_replaced_or_parametrized_later():
    layer, x = ltt.Linear(64, 8), batch(dtype=torch.float32)
    layer(x)
    layer.weight = nn.Parameter(layer.weight * 2)
    assert_near(layer(x), reference(x, layer.weight, layer.bias))
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.ReLU())
    assert_near(layer(x), reference(x, layer.parametrizations.weight.original.relu(), layer.bias))


@on_each_device
def test_convert_keeps_parameters_results_and_training(device):
    model, x = mlp(device, torch.float32), batch(device, torch.float32)
    original = copy.deepcopy(model)
    parameters = dict(model.named_parameters())
    assert ltt.convert(model) is model
    assert [type(layer) for layer in model] == [ltt.Linear, nn.ReLU, ltt.Linear]
    assert all(parameters[name] is value for name, value in model.named_parameters())
    assert_near(model(x), original(x))
    for each in (model, original):
        with torch.enable_grad():
            each(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)


@on_each_device
@pytest.mark.parametrize(("weights", "limit"), [("int8", 0.01), ("fp8", 0.06)])
def test_quantized_model_is_close_in_half_the_memory(device, weights, limit):
    model, x = mlp(device), batch(device)
    model[0].weight[::2] /= 100  # one scale for the whole weight would lose these rows
    original = copy.deepcopy(model)
    ltt.convert(model, weights)
    assert relative_error(model(x), original(x)) < limit
    assert relative_error(model[0].weight[::2], original[0].weight[::2]) < limit
    before, after = (sum(t.nbytes for t in m.state_dict().values()) for m in (original, model))
    assert after < 0.55 * before


def test_a_lone_layer_keeps_its_epilogue_through_both_conversions():
    layer, x = ltt.Linear(64, 32, dtype=torch.float16, epilogue="geglu"), batch()
    ltt.convert(ltt.convert(ltt.convert(layer), "int8"), "int8")
    assert layer.quantized_weight.dtype == torch.int8
    assert_near(layer(x), reference(x, layer.weight, layer.bias, "geglu"))
    with pytest.warns(UserWarning, match="already quantized to another type"):
        ltt.convert(layer, "fp8")


@for_each_weight_type
def test_casts_leave_the_quantized_weight_and_its_scale(weights):
    model = ltt.convert(mlp(), weights)
    stored, expected = copy.deepcopy(model[0]), model(batch())
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        model.to(dtype)
        assert_same(model[0].quantized_weight, stored.quantized_weight)
        assert_same(model[0].weight_scale, stored.weight_scale)
        result = model(batch(dtype=dtype))
        assert result.dtype == model[0].bias.dtype == model[0].weight.dtype == dtype
        assert relative_error(result, expected) < 0.02


@for_each_weight_type
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_move_with_a_cast_moves_every_tensor(weights, device):
    model = ltt.convert(mlp(), weights)
    expected, dtypes = model(batch()), [tensor.dtype for tensor in model.buffers()]
    model.to(device, torch.bfloat16)
    assert {tensor.device.type for tensor in model.buffers()} == {device}
    assert [tensor.dtype for tensor in model.buffers()] == dtypes
    assert model[0].weight_scale.dtype == (torch.float16 if weights == "int4" else torch.float32)
    if device == "cuda":
        assert relative_error(model(batch(device, torch.bfloat16)).cpu(), expected) < 0.02


@on_each_device
@for_each_weight_type
def test_quantized_model_survives_copying_and_saving(device, weights):
    model, loaded = (ltt.convert(mlp(device), weights) for _ in range(2))
    saved = io.BytesIO()
    torch.save(model.state_dict(), saved)
    loaded.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    for other in (loaded, pickled(model), copy.deepcopy(model)):
        assert_same(other(batch(device)), model(batch(device)))


@pytest.mark.parametrize("saved", ["int4", "fp8"])
def test_a_checkpoint_of_another_weight_type_is_refused(saved):
    model = ltt.convert(mlp(), "int8")
    before = model[0].quantized_weight.clone()
    with pytest.raises(RuntimeError, match="quantized_weight"):
        model.load_state_dict(ltt.convert(mlp(), saved).state_dict())
    assert_same(model[0].quantized_weight, before)


def test_a_float_checkpoint_makes_the_layers_float_again():
    """Released state dicts hold in float what convert then passed over."""
    model, saved = ltt.convert(mlp(), "int8"), mlp()
    with pytest.warns(UserWarning, match="float again"):
        model.load_state_dict(saved.state_dict())
    assert type(model[0]) is ltt.Linear
    assert_same(model[0].weight, saved[0].weight)
    assert_near(model(batch()), saved(batch()))


def test_a_float_checkpoint_of_another_shape_is_refused_and_changes_nothing():
    model = ltt.convert(mlp(), "int8")
    before = model[2].quantized_weight.clone()
    with pytest.raises(RuntimeError, match=r"2.weight has shape \(32, 127\)"):
        model.load_state_dict({"2.weight": torch.ones(32, 127)}, strict=False)
    assert_same(model[2].quantized_weight, before)


@on_each_device
@for_each_weight_type
@pytest.mark.parametrize("saved", ["float", "quantized"])
def test_a_model_converted_on_meta_takes_its_weights_later(device, weights, saved):
    original = mlp(device)
    expected = ltt.convert(copy.deepcopy(original), weights)
    with torch.device("meta"):
        model = ltt.convert(mlp("meta"), weights)
    model.load_state_dict((original if saved == "float" else expected).state_dict(), assign=True)
    assert_same(model.to(device)(batch(device)), expected(batch(device)))


@on_each_device
@pytest.mark.parametrize("columns", [2, 100, 128, 330])
def test_int4_is_within_half_a_step_of_each_group(device, columns):
    layer = nn.Linear(columns, 24, device=device, dtype=torch.float16)
    layer.weight[0], layer.weight[1] = 0, layer.weight[1].abs() + 1
    layer.weight[:, 128:] /= 50  # one scale for the row would lose these
    weight = layer.weight.double()
    ltt.convert(layer, "int4")
    assert layer.quantized_weight.shape == (24, columns // 2)
    for real, stored in zip(weight.split(128, 1), layer.weight.split(128, 1), strict=True):
        step = (real.amax(1).clamp(min=0) - real.amin(1).clamp(max=0)) / 15
        assert ((stored - real).abs().amax(1) <= 0.52 * step).all()
    x = normal(5, columns, device=device, dtype=torch.float16)
    assert_near(layer(x), reference(x, layer.weight, layer.bias))


@on_each_device
@pytest.mark.parametrize("weights", ["int8", "fp8", "e5m2"])
def test_8_bit_weights_are_those_of_quantize(device, weights):
    layer = nn.Linear(4100, 520, device=device, dtype=torch.bfloat16)  # in several parts
    layer.weight[0], layer.weight[1, 1:] = 0, layer.weight[1, 1:] / 1e5
    values, scale = lt.quantize(layer.weight.detach(), weights, block=(1, None))
    ltt.convert(layer, weights)
    assert_same(layer.weight_scale, scale)
    assert_same(layer.quantized_weight, values)


@for_each_weight_type
def test_a_nan_in_a_weight_spoils_its_row_alone(weights):
    layer = mlp()[0]
    layer.weight[3, 5] = torch.nan
    result = ltt.convert(layer, weights)(batch()).flatten(0, 1)
    assert (
        result.isnan().all(0).nonzero().tolist()
        == result.isnan().any(0).nonzero().tolist()
        == [[3]]
    )


@on_each_device
@pytest.mark.parametrize("weights", ["int8", "fp8"])
def test_activations_are_quantized_only_with_many_rows(device, weights):
    size = 4096 if device == "cuda" else 96  # on a GPU, small products never gain
    plain = ltt.convert(nn.Linear(size, size, device=device, dtype=torch.bfloat16), weights)
    layer = ltt.convert(copy.deepcopy(plain), activations=weights)
    few, many = (normal(2, rows, size, device=device, dtype=torch.bfloat16) for rows in (2, 200))
    assert_same(layer(few), plain(few))
    values, scale = lt.quantize(many, weights, block=(1, None))
    exact = reference(values.double() * scale, layer.weight, layer.bias)
    assert layer(many).dtype == torch.bfloat16
    assert relative_error(layer(many), exact) < 0.004 < relative_error(plain(many), exact)


def test_skip_takes_names_and_patterns():
    def converted(skip):
        model = ltt.convert(nn.ModuleDict({"body": mlp(), "tail": mlp()}), "int8", skip=skip)
        return [name for name, layer in model.named_modules() if type(layer) is nn.Linear]

    assert converted(["body.0", "tail.2"]) == ["body.0", "tail.2"]
    assert converted("tail") == ["tail.0", "tail.2"]
    assert converted({"*.2"}) == ["body.2", "tail.2"]
    with pytest.warns(UserWarning, match="no module for 'head' in skip"):
        assert converted(["head"]) == []


def test_the_warning_counts_weights_of_any_class_but_embeddings_and_other_convolutions():
    model = nn.Sequential(nn.Embedding(999, 8), nn.Linear(30, 10), nn.Bilinear(5, 2, 10))
    model.append(nn.Conv2d(192, 192, 1)).half()
    with pytest.warns(UserWarning, match=r"0 of 1 .* 25.0% of the weights.*\n.*Bilinear.*: 2$"):
        ltt.convert(model, "int4")


@on_each_device
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_quantized_layer_takes_a_nested_tensor(device):
    layer, parts = ltt.convert(mlp(device)[0], "int8"), [batch(device)[0], batch(device)[1, :3]]
    for result, part in zip(layer(torch.nested.nested_tensor(parts)).unbind(), parts, strict=True):
        assert_near(result, layer(part))


@on_each_device
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors_give_what_they_gave(device):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device, torch.float16).eval()
    seen = []
    model.layers[1].register_forward_hook(lambda _, x, y: seen.append(y.is_nested))
    padding = torch.arange(7, device=device) >= torch.tensor([[7], [3], [5]], device=device)
    expected = model(batch(device), src_key_padding_mask=padding)
    ltt.convert(model, skip="*.self_attn")
    assert relative_error(model(batch(device), src_key_padding_mask=padding), expected) < 0.01
    assert seen == [True, True]


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "weights"),
    [(torch.float32, None), (torch.float16, None), (torch.bfloat16, None), (torch.half, "int8")],
)
def test_autocast_in_inference(device, dtype, weights):
    original, x = mlp(device, dtype), batch(device, torch.float32)
    model = ltt.convert(copy.deepcopy(original), weights)
    with torch.autocast(device, torch.bfloat16):
        result, expected = model(x), original(x)
    assert result.dtype == torch.bfloat16
    assert relative_error(result, expected) < 0.02


def test_ties_hold():
    first, second, twice, head = (nn.Linear(64, 64) for _ in range(4))
    model = nn.Sequential(nn.Embedding(64, 64), first, second, twice, twice, head).half()
    second.weight, head.weight = first.weight, model[0].weight
    tokens = torch.arange(8)
    expected = model(tokens)
    with pytest.warns(UserWarning, match=r"1 of 4 .*\n.*tied.*: 5$"):
        ltt.convert(model, "int8")
    assert first.quantized_weight is second.quantized_weight
    assert model[3] is model[4] is twice
    assert twice.quantized_weight.dtype == torch.int8
    assert type(head) is ltt.Linear
    assert head.weight is model[0].weight
    assert relative_error(model(tokens), expected) < 0.02


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda layer: setattr(layer, "__class__", Doubling), "Doubling is a subclass"),
        (lambda layer: layer.register_forward_hook(lambda _, x, y: -y), "hooks"),
        (lambda layer: layer.register_forward_pre_hook(lambda _, x: -x[0]), "hooks"),
        (lambda layer: setattr(layer, "forward", nn.Linear(64, 128).half().forward), "own forward"),
        (nn.utils.parametrizations.weight_norm, "parametrized"),
    ],
)
def test_customised_layers_are_left_alone_and_reported(weights, change, reason):
    model = mlp()
    change(model[0])
    kind, expected = type(model[0]), model[0](batch())
    with pytest.warns(UserWarning, match=f"left alone .*{reason}.*: 0"):
        ltt.convert(model, weights)
    assert type(model[0]) is kind
    assert type(model[2]) is not nn.Linear
    assert_same(model[0](batch()), expected)


class ReadsTheWeight(nn.Sequential):
    def forward(self, x):
        return nn.functional.linear(x @ self[0].weight.T, self[2].weight)


def test_a_parent_that_reads_the_weight_gets_the_quantized_one():
    model = ReadsTheWeight(*mlp())
    expected = model(batch())
    ltt.convert(model, "int8")
    assert type(model[0]) is type(model[2]) is ltt.QuantizedLinear
    assert relative_error(model(batch()), expected) < 0.01


def test_torchs_fused_encoder_keeps_its_weights_in_float():
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).half().eval()
    expected = model(batch())
    with pytest.warns(UserWarning, match=r"takes it in float\): linear1, linear2"):
        ltt.convert(model, "int8")
    assert_near(model(batch()), expected)


@pytest.mark.parametrize(
    ("columns", "dtype", "reason"),
    [(8, torch.float32, r"float32; call \.half\(\)"), (7, torch.float16, "even number")],
)
def test_weights_that_cannot_be_quantized_are_reported(columns, dtype, reason):
    model = nn.Sequential(*(nn.Linear(columns, 8, dtype=dtype) for _ in range(7)))
    with pytest.warns(UserWarning, match=f"7 of 7 .*\n.*{reason}.*: 0, 1, 2, 3, 4 and 2 more"):
        ltt.convert(model, "int4")
    assert all(type(layer) is ltt.Linear and layer.weight.dtype == dtype for layer in model)


def test_bad_arguments_change_nothing():
    model = mlp()
    for weights in ("int3", "uint4", "fp16", "fp4", 8, True):
        with pytest.raises(lt.ArgumentError, match="weights must be"):
            ltt.convert(model, weights)
    for weights, activations in ((None, "fp8"), ("int8", "fp8"), ("int4", "int8"), ("fp8", True)):
        with pytest.raises(lt.ArgumentError, match="activations"):
            ltt.convert(model, weights, activations=activations)
    with pytest.raises(TypeError, match="skip must hold"):
        ltt.convert(model, skip=[model[0]])
    assert type(model[0]) is nn.Linear
    with pytest.raises(lt.ArgumentError, match="convert on it first"):
        ltt.warm_up(model)
    with pytest.raises(TypeError, match="not OrderedDict"):
        ltt.convert(model.state_dict())
    with pytest.warns(UserWarning, match=r"no nn\.Linear in this ReLU"):
        ltt.convert(nn.ReLU())
