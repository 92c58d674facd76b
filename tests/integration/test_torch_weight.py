"""QuantizedLinear made from tensors, and reading and writing its `.weight`."""

import copy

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
pytestmark = pytest.mark.usefixtures("seeded_inference")
N, K = 40, 320
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
# The weights' type, the scales' block and type, other options, and the error of one rounding.
FORMS = {
    "int8": ("int8", (1, K), torch.float32, {}, 0.012),
    "uint8 with zero points": ("uint8", (1, 64), torch.float16, {"zero_b": 120}, 0.012),
    "FP8 for the tensor": ("fp8", (N, K), torch.float32, {}, 0.05),
    "FP8 in blocks": ("fp8", (128, 128), torch.float32, {}, 0.05),
    "int4": ("int4", (1, 128), torch.bfloat16, {}, 0.17),
    "uint4 with zero points": ("uint4", (1, 128), torch.float16, {"zero_b": 6}, 0.15),
    "NVFP4": ("fp4", (1, 16), E4M3, {"dq_scale": 0.75}, 0.15),
    "MXFP4": ("fp4", (1, 32), E8M0, {}, 0.17),
}
for_each_form = pytest.mark.parametrize("form", FORMS)


def made(form, device="cpu"):
    """A layer, and its real weight."""
    kind, (height, width), scale_type, options, _ = FORMS[form]
    if kind.endswith("4"):
        bits = torch.randint(16, (N, K), dtype=torch.uint8)
        stored = (bits[:, ::2] + 16 * bits[:, 1::2]).view(torch.int32)
        values = {"fp4": FP4[bits.long()], "uint4": bits, "int4": (bits + 8) % 16 - 8.0}[kind]
    else:
        stored = values = torch.randint(-100, 100, (N, K)).to(
            E4M3 if kind == "fp8" else getattr(torch, kind)
        )
    scale = (
        torch.rand(-(-N // height), -(-K // width))
        .add(1)
        .div(32 if kind.endswith("4") else 512)
        .to(scale_type)
    )
    spread = scale.double().repeat_interleave(height, 0).repeat_interleave(width, 1)[:N, :K]
    real = (values.double() - options.get("zero_b", 0)) * spread * options.get("dq_scale", 1)
    bias = normal(N, device=device, dtype=torch.float16)
    layer = ltt.QuantizedLinear(
        stored.to(device), bias, scale_b=scale.to(device), b_dtype=kind, **options
    )
    return layer, real.to(device)


def rows(device="cpu"):
    return normal(5, K, device=device, dtype=torch.float16)


@on_each_device
@for_each_form
def test_a_layer_from_tensors(device, form):
    layer, real = made(form, device)
    assert (layer.out_features, layer.in_features) == layer.weight.shape == (N, K)
    assert_same(layer.weight.clone(), real.float().half())
    expected = reference(rows(device), real, layer.bias)
    assert_near(layer(rows(device)), expected)
    assert_same(nn.functional.linear(rows(device), layer.weight, layer.bias), layer(rows(device)))
    assert_same(pickled(layer)(rows(device)), layer(rows(device)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight": torch.ones(8, 64)}, "float32"),
        ({"weight": torch.ones(2, 8, 64).char()}, r"\(2, 8, 64\)"),
        ({"weight": torch.ones(64, 8).byte().T, "b_dtype": "int4"}, "packed along K"),
        ({"scale_b": torch.ones(8, 3)}, "does not fit"),
        ({"scale_b": torch.ones(8, 1).byte()}, "e8m0"),
        ({"zero_b": torch.ones(7, 1)}, "zero_b has shape"),
        ({"zero_b": 1, "b_dtype": "fp8"}, "for integer weights"),
        ({"dq_scale": torch.ones(2)}, "one value"),
        ({"bias": torch.ones(9)}, "8 rows"),
        ({"activations": "fp8"}, "needs a weight of that type"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, cause):
    good = {"weight": torch.ones(8, 64).char(), "scale_b": torch.ones(8)}
    assert ltt.QuantizedLinear(**good).weight.dtype == torch.bfloat16
    with pytest.raises(lt.ArgumentError, match=cause):
        ltt.QuantizedLinear(**good | change)


def add_through_data(layer, other):
    layer.weight.data += other


def add_to_attribute(layer, other):
    layer.weight += other


def set_a_slice(layer, other):
    layer.weight[2:30, ::2] = other[2:30, ::2]


WRITES = {
    "data +=": add_through_data,
    "+=": add_to_attribute,
    "data =": lambda layer, other: setattr(layer.weight, "data", other),
    "copy_": lambda layer, other: layer.weight.copy_(other),
    "slice": set_a_slice,
    "transposed": lambda layer, other: layer.weight.detach().T.add_(other.T),
    "flat": lambda layer, other: layer.weight.reshape(-1).to(other.dtype).mul_(-3),
    "chunk": lambda layer, other: layer.weight.chunk(2)[1].zero_(),
    "out=": lambda layer, other: torch.mul(other, 2, out=layer.weight),
    "foreach": lambda layer, other: torch._foreach_add_([layer.weight], [other]),
    "halves": lambda layer, other: torch._foreach_mul_([layer.weight[:20], layer.weight[20:]], -1),
    "apply_": lambda layer, other: layer.weight.data.apply_(abs),
    "shallow copy": lambda layer, other: copy.copy(layer.weight).neg_(),
    "itself": lambda layer, other: layer.weight[:20].copy_(layer.weight[20:]),
    "init": lambda layer, other: nn.init.constant_(layer.weight, 0.5),
    "mask": lambda layer, other: layer.weight.__setitem__(other > 0, 0),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_takes_effect(write, mode):
    layer, plain = made("int8")[0], nn.Linear(K, N).half()
    plain.weight.copy_(layer.weight)
    plain.bias.copy_(layer.bias)
    before, address = layer(rows()), layer.quantized_weight.data_ptr()
    with mode():
        for each in (layer, plain):
            WRITES[write](each, normal(N, K, device="cpu", dtype=torch.float16))
    assert (
        relative_error(layer(rows()), plain(rows()))
        < 0.02
        < 0.3
        < relative_error(before, plain(rows()))
    )
    assert (layer.quantized_weight.data_ptr() == address) == (write != "data =")


@on_each_device
@for_each_form
@pytest.mark.parametrize("size", [0.05, 3000])
def test_every_form_can_be_written(device, form, size):
    layer, other = made(form, device)[0], size * normal(N, K, device=device, dtype=torch.float16)
    layer.weight.copy_(other)
    assert relative_error(layer.weight, other) < FORMS[form][-1]


@pytest.mark.parametrize("form", [name for name in FORMS if "FP8" not in name])
def test_rows_that_are_not_written_keep_their_values(form):
    layer = made(form)[0]
    before = layer.weight.clone()
    layer.weight[3] = 0.25
    assert relative_error(layer.weight[3], torch.full([K], 0.25)) < 0.07
    before[3] = layer.weight[3]
    assert_same(layer.weight.clone(), before)


@on_each_device
@for_each_form
def test_a_change_far_below_one_step_is_kept_on_average(device, form):
    layer = made(form, device)[0]
    layer.weight.copy_(normal(N, K, device=device, dtype=torch.float16))
    before = layer.weight.float()
    change = torch.randn_like(before).sign() * before.std() * FORMS[form][-1] / 6
    layer.weight.data += change
    kept = ((layer.weight.float() - before) * change).sum() / change.square().sum()
    assert 0.85 < kept < 1.15


def test_what_cannot_take_effect_raises():
    layer = made("int8")[0]
    before = layer.weight.clone()
    with pytest.raises(lt.ArgumentError, match=r"cannot take values of shape \(3, 320\)"):
        layer.weight.data = torch.ones(3, K)
    with pytest.raises(TypeError, match="Parameter"):
        layer.weight = torch.ones(N, K)
    with pytest.raises(lt.NotSupportedError, match="reshape"):
        layer.weight.t_()
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy()[0] = 0
    with pytest.raises(lt.ArgumentError, match="read-only"):
        lt.matmul(before[:, :N], before, out=layer.weight)
    assert_same(layer.weight.clone(), before)


@on_each_device
def test_the_weight_reads_as_a_plain_tensor(device):
    layer = made("int4", device)[0]
    weight, plain = layer.weight, layer.weight.clone()
    assert type(plain) is torch.Tensor and weight.device == plain.device
    for other in (
        copy.deepcopy(weight),
        pickled(weight),
        torch.from_dlpack(weight),
    ):
        assert type(other) is torch.Tensor
        assert_same(other, plain)
    assert weight[2:, 7].tolist() == weight.cpu().numpy()[2:, 7].tolist() == plain[2:, 7].tolist()
    assert weight.view(torch.int16)[1, 3].item() == plain.view(torch.int16)[1, 3].item()
    assert_same(lt.linear(rows(device), weight), lt.linear(rows(device), plain))


def test_an_assigned_parameter_is_tied_and_makes_the_layer_float():
    layer, table = made("int8")[0], nn.Embedding(N, K).half()
    layer.weight = table.weight
    table.weight.mul_(0.1)
    assert (type(layer), set(layer.state_dict())) == (ltt.Linear, {"weight", "bias"})
    assert_near(layer(rows()), reference(rows(), table.weight, layer.bias))


def test_data_that_is_swapped_out_keeps_its_values():
    layer, tied = made("int8")[0], made("int8")[0]
    tied.weight = layer.weight
    old, before = layer.weight.data, layer.weight.clone()
    layer.weight.detach().data = torch.zeros(N, K).half()
    assert_same(layer.weight.clone(), before)
    layer.weight.data = torch.ones(N, K).half()
    assert tied.weight.eq(1).all()
    layer.weight.data = old
    assert_same(tied.weight.clone(), before)


def test_a_functional_call_takes_its_weight_and_leaves_the_layers():
    layer, other = made("int4")[0], normal(N, K, device="cpu", dtype=torch.float16)
    before, keys = layer(rows()), set(layer.state_dict())
    result = torch.func.functional_call(layer, {"weight": other}, rows())
    assert_near(result, reference(rows(), other, layer.bias))
    assert_same(layer(rows()), before)
    assert set(layer.state_dict()) == keys


def test_a_parametrization_applies_until_it_is_removed():
    layer = made("int8")[0]
    before, weight, keys = layer(rows()), layer.weight.clone(), set(layer.state_dict())
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.ReLU())
    assert_near(layer(rows()), reference(rows(), weight.relu(), layer.bias))
    nn.utils.parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    assert set(layer.state_dict()) == keys
    assert_same(layer(rows()), before)


def test_a_part_of_the_weight_can_replace_it():
    layer = made("int8")[0]
    layer.bias, expected = None, layer.weight[:4].clone()
    layer.weight = nn.Parameter(layer.weight.data[:4])
    assert_near(layer(rows()), reference(rows(), expected))


def test_another_layers_weight_is_tied():
    first, second = made("int8")[0], made("int4")[0]
    first.weight = second.weight
    second.weight.neg_()
    assert_same(first(rows()), second(rows()))


@on_each_device
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("form", ["int8", "uint4 with zero points", "NVFP4", "MXFP4"])
def test_a_compiled_function_reads_the_weight(device, form):
    layer = made(form, device)[0]

    def step(x):
        return layer(x.to(layer.weight.dtype)) + layer.weight[:, 0]

    assert_same(
        torch.compile(step, fullgraph=True, backend="aot_eager")(rows(device)), step(rows(device))
    )


@on_each_device
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("write", ["data +=", "+=", "slice"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_write_takes_effect_or_raises(device, write, backend):
    layer = made("int8", device)[0]
    expected, other = copy.deepcopy(layer), normal(N, K, device=device, dtype=torch.float16)
    try:
        torch.compile(lambda x: WRITES[write](layer, x), backend=backend)(other)
    except RuntimeError as error:
        assert "cannot mutate" in str(error)
    else:
        WRITES[write](expected, other)
    assert_same(layer.weight.clone(), expected.weight.clone())
