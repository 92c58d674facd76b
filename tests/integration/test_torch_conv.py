"""ltt.conv, and the convolutions that convert takes."""

import copy
import itertools

import pytest
from torch_support import (
    assert_near,
    assert_same,
    normal,
    on_each_device,
    pickled,
    relative_error,
    torch,
)

import cublaslt_py as lt
import cublaslt_py.torch as ltt
from cublaslt_py._kernels import compiler
from cublaslt_py.torch._conv import rule
from cublaslt_py.torch._conv.layer import Conv

nn, functional, HALF = torch.nn, torch.nn.functional, torch.float16
pytestmark = [
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings(
        "error:convert", "ignore::cublaslt_py.NoGpuWarning", "ignore:Using padding='same'"
    ),
]


def reference(x, weight, bias=None, *, channels_last=False, **geometry):
    """In float64, by torch."""
    axis = 1 - weight.ndim
    x = x.movedim(-1, axis) if channels_last else x
    function = getattr(functional, f"conv{weight.ndim - 2}d")
    y = function(x.double(), weight.double(), None if bias is None else bias.double(), **geometry)
    return y.movedim(axis, -1) if channels_last else y


def assert_same_gradients(result, exact, inputs):
    grad = normal(*result.shape, device=result.device, dtype=result.dtype)
    ours, theirs = (torch.autograd.grad(y, inputs, grad.to(y.dtype)) for y in (result, exact))
    for got, expected in zip(ours, theirs, strict=True):
        assert got.dtype == expected.dtype
        assert relative_error(got, expected) < 10 * torch.finfo(result.dtype).eps


def stored_last(x, channels=1):
    """The same tensor, with its channels last in memory."""
    moved = x.movedim(channels, -1)
    return moved.clone(memory_format=torch.contiguous_format).movedim(-1, channels)


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.fixture
def calls(monkeypatch):
    """The calls that reach lt.conv. Any card counts as a Hopper."""
    made, conv = [], lt.conv
    monkeypatch.setattr(rule, "capability", lambda x: (9, 0))
    monkeypatch.setattr(lt, "conv", lambda *x, **named: made.append(named) or conv(*x, **named))
    return made


@pytest.mark.parametrize(
    ("x", "weight", "geometry"),
    [
        ((2, 4, 9), (6, 4, 3), {"stride": 2, "padding": 1}),
        ((4, 9), (6, 2, 2), {"padding": "same", "groups": 2}),
        ((2, 3, 7, 8), (4, 3, 2, 3), {"padding": "same", "dilation": (3, 2)}),
        ((2, 7, 8, 3), (4, 3, 3, 2), {"stride": [2, 1], "padding": (0, 2), "channels_last": True}),
        ((7, 8, 3), (4, 3, 3, 2), {"padding": "same", "channels_last": True}),
        ((1, 2, 4, 5, 6), (3, 2, 2, 1, 3), {"stride": 2, "padding": "valid"}),
    ],
)
@pytest.mark.parametrize("prepare", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_results_and_gradients_are_torchs(x, weight, geometry, prepare):
    shapes = x, weight, weight[:1]
    inputs = [normal(*shape, device="cpu", dtype=torch.float64, grad=True) for shape in shapes]
    result = prepare(lambda *tensors: ltt.conv(*tensors, **geometry))(*inputs)
    exact = reference(*inputs, **geometry)
    assert_near(result, exact)
    assert_same_gradients(result, exact, inputs)
    with torch.no_grad():
        assert_same(ltt.conv(*inputs, **geometry), result)


@on_each_device
def test_the_whole_formula_has_gradients(device):
    shapes = (2, 8, 6, 6), (16, 8, 3, 3), (16,), (16, 1, 6)
    inputs = x, weight, bias, addend = [
        normal(*shape, device=device, dtype=HALF, grad=True) for shape in shapes
    ]
    factor = torch.tensor([0.5], device=device)
    terms = {"alpha": 0.5, "dq_scale": factor, "addend": addend, "beta": 2, "scale_out": 4}
    result = ltt.conv(x, weight, bias, padding=1, epilogue="swiglu", **terms)
    gate, value = (reference(x, weight / 4, bias, padding=1) + 2 * addend).chunk(2, 1)
    exact = functional.silu(gate) * value / 4
    assert relative_error(result, exact) < 2e-3
    assert_same_gradients(result, exact, inputs)


def test_gradients_have_gradients():
    shapes = (1, 2, 4), (2, 2, 2), (2,)
    inputs = [normal(*shape, device="cpu", dtype=torch.float64, grad=True) for shape in shapes]
    options = {"padding": "same", "alpha": 3, "epilogue": "silu"}
    assert torch.autograd.gradgradcheck(lambda *x: ltt.conv(*x, **options), inputs)


def test_x_gets_a_gradient_through_a_quantized_weight():
    x = normal(2, 4, 9, device="cpu", dtype=HALF, grad=True)
    weight = torch.randint(256, (6, 4, 3), dtype=torch.uint8)
    scale, zero = torch.rand(6, 1, 1) / 128, torch.randint(100, 150, (6, 1, 1))
    result = ltt.conv(x, weight, scale_b=scale, zero_b=zero)
    assert_same_gradients(result, reference(x, (weight - zero) * scale), [x])


@on_each_device
def test_opcheck(device):
    shapes = (2, 8, 6, 6), (16, 8, 3, 3), (16,)
    x, *terms = [normal(*shape, device=device, dtype=HALF) for shape in shapes]
    tensors = [tensor.requires_grad_() for tensor in (stored_last(x), *terms)]
    geometry = {"stride": [1], "padding": [1], "dilation": [1], "groups": 1, "channels_last": False}
    report = torch.library.opcheck(torch.ops.cublaslt_py.conv, (*tensors, *[None] * 6), geometry)
    assert set(report.values()) == {"SUCCESS"}


def test_meta_results_are_laid_out_as_real_ones():
    sizes = itertools.product([(), (1,), (2,)], [1, 3], [(2, 2), (2, 5), (5, 2), (4, 4)], [1, 4])
    for batch, channels, pixels, n in sizes:
        x, weight = torch.ones(*batch, channels, *pixels), torch.ones(n, channels, 2, 2)
        cases = [(y, {}) for y in (x, stored_last(x, -3), x.mT, stored_last(x, -3).mT)]
        cases += [(x.movedim(-3, -1), {"channels_last": True, "out_dtype": "bf16"})]
        cases += [(stored_last(x, -3), {"epilogue": "geglu"})] * (n > 1)
        for y, options in cases:
            real = ltt.conv(y, weight, **options)
            like = torch.empty_strided(y.shape, y.stride(), device="meta")
            meta = ltt.conv(like, weight.to("meta"), **options)
            assert (meta.shape, meta.stride(), meta.dtype) == (
                real.shape,
                real.stride(),
                real.dtype,
            )


@pytest.mark.parametrize("lay_out", [torch.clone, stored_last])
def test_one_graph_serves_any_batch_and_image(lay_out):
    weight = normal(6, 3, 3, 3, device="cpu")

    def function(x):
        return ltt.conv(x, weight, stride=2, padding=1, epilogue="relu")

    traced = compiled(function, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(2, 3, 9, 12), (5, 3, 16, 7)]:
            x = lay_out(normal(*shape, device="cpu"))
            assert_same(traced(x), function(x))


def test_a_packed_weight_and_out_can_be_traced():
    x = normal(2, 8, 9, device="cpu", dtype=HALF)
    weight = stored_last(torch.randint(256, (6, 4, 3), dtype=torch.uint8))
    options = {"b_dtype": "uint4", "zero_b": 8, "scale_b": torch.rand(6)}
    expected, buffer = lt.conv(x, weight, **options), torch.zeros(4, 6, 7, dtype=HALF)
    function = compiled(lambda x, out=None: ltt.conv(x, weight, out=out, **options))
    assert_same(function(x), expected)
    function(x, buffer[1:3])
    assert_same(buffer, functional.pad(expected, (0, 0, 0, 0, 1, 1)))


def test_autocast_casts_the_operands():
    inputs = [normal(*shape, device="cpu", grad=True) for shape in [(2, 4, 9), (6, 4, 3), (6,)]]
    with torch.autocast("cpu", torch.bfloat16):
        result = ltt.conv(*inputs)
    assert result.dtype == torch.bfloat16
    assert_same_gradients(result, reference(*inputs), inputs)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stream": 1}, lt.NotSupportedError, "stream= cannot"),
        ({"algo": 1}, lt.NotSupportedError, "algo= cannot"),
        ({"out": torch.ones(1)}, lt.NotSupportedError, "conv with out= has no gradient"),
        ({"torch_order": True}, TypeError, "unexpected keyword argument 'torch_order'"),
        ({"stride": 1.5}, lt.ArgumentError, "stride takes whole numbers"),
        ({"stride": (1, 1)}, lt.ArgumentError, "stride is"),
        ({"padding": "full"}, lt.ArgumentError, "padding is 'full'"),
        ({"dilation": 9}, lt.ArgumentError, "larger than the padded input"),
        ({"weight": torch.ones(6, 4)}, lt.ArgumentError, "1, 2 or 3 axes of taps"),
    ],
)
def test_what_a_recorded_call_cannot_do_is_refused_by_name(device, options, error, message):
    x = torch.ones(2, 4, 9, device=device, requires_grad=True)
    with pytest.raises(error, match=message):
        ltt.conv(x, **{"weight": torch.ones(6, 4, 3, device=device), **options})


def test_gradients_that_torch_cannot_give_are_refused():
    x = torch.ones(2, 4, 9, dtype=HALF, requires_grad=True)
    with pytest.raises(lt.NotSupportedError, match="b_dtype"):
        ltt.conv(x, torch.ones(6, 4, 1, dtype=torch.uint8), b_dtype="int4")
    with pytest.raises(lt.NotSupportedError, match="complex64"):
        ltt.conv(x.to(torch.complex64), torch.ones(6, 4, 3, dtype=torch.complex64))


class Named(nn.Conv2d):
    pass


class Doubling(nn.Conv2d):
    def _conv_forward(self, *arguments):
        return 2 * super()._conv_forward(*arguments)


def test_convert_takes_some_kinds_and_says_nothing_of_the_rest():
    taken = [nn.Conv2d(96, 32, 2, 2), nn.Conv2d(3, 32, 7, 2, 3), nn.Conv3d(3, 32, 2, 2)]
    taken += [nn.Conv1d(80, 32, 3), nn.Conv1d(1, 32, 10, 5), Named(3, 32, 2)]
    taken += [nn.Conv2d(64, 32, 3, padding="same"), nn.Conv2d(128, 32, 3, 2, 1)]
    left = [nn.Conv2d(96, 32, 3), nn.Conv2d(3, 32, 1), nn.Conv1d(64, 32, 1), nn.Conv1d(32, 32, 3)]
    left += [nn.Conv2d(64, 3, 3), nn.Conv3d(64, 32, 3), nn.Conv2d(64, 32, 3, padding=3)]
    left += [nn.Conv1d(64, 32, 20, 10), nn.Conv2d(64, 32, 3, dilation=64)]
    left += [nn.Conv1d(128, 32, 3, groups=2), nn.Conv2d(3, 32, 3, padding_mode="reflect")]
    left += [nn.ConvTranspose2d(3, 32, 2), nn.LazyConv2d(32, 3), Doubling(3, 32, 2)]
    left += [nn.Conv2d(64, 32, 3, dilation=(2,)), nn.Conv2d(64, 32, 3)]
    left[-1].stride = 2
    left += [nn.utils.parametrizations.weight_norm(nn.Conv1d(128, 128, 31, groups=2))]
    model = nn.ModuleList([*taken, *left, nn.Conv2d(3, 32, 4, 4)])
    kinds = [type(layer) for layer in model]
    ltt.convert(ltt.convert(model, skip=str(len(model) - 1)), skip=str(len(model) - 1))
    assert [layer for layer in model if isinstance(layer, Conv)] == taken
    assert all(map(isinstance, model, kinds))


def stem(device="cpu", dtype=HALF):
    return nn.Conv2d(4, 32, 3, padding=1, device=device, dtype=dtype)


def images(device="cpu", dtype=HALF):
    return normal(2, 4, 6, 6, device=device, dtype=dtype)


@on_each_device
def test_a_converted_layer_keeps_its_state_results_and_training(device, calls):
    layer, x = stem(device), images(device).requires_grad_()
    state = layer.state_dict(keep_vars=True)
    ltt.convert(layer)
    assert {k: id(v) for k, v in layer.state_dict(keep_vars=True).items()} == {
        k: id(v) for k, v in state.items()
    }
    result, exact = layer(x), reference(x, layer.weight, layer.bias, padding=1)
    assert_near(result, exact)
    assert_same_gradients(result, exact, [x, *layer.parameters()])
    with torch.inference_mode():
        for other in (layer, pickled(layer), copy.deepcopy(layer)):
            assert_same(other(x), result)
    assert len(calls) == 4


@on_each_device
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_results_have_the_strides_of_torchs_layer(device, rank, calls):
    original = getattr(nn, f"Conv{rank}d")(8, 32, 2, 2, device=device, dtype=HALF)
    layouts = torch.Tensor.contiguous, stored_last
    for lay_out_weight, lay_out_x, batch in itertools.product(layouts, layouts, [(2,), ()]):
        original.weight.data = lay_out_weight(original.weight.data)
        layer = ltt.convert(copy.deepcopy(original))
        x = normal(*batch, 8, *[4] * rank, device=device, dtype=HALF)
        x = x if lay_out_x is layouts[0] else stored_last(x, -1 - rank)
        expected = original(x)
        strides = expected.stride()
        if device == "cpu":  # whose backends have rules of their own; this is cuDNN's
            last = lay_out_weight is stored_last or (
                lay_out_x is stored_last and batch and rank > 1
            )
            strides = (stored_last(expected, -1 - rank) if last else expected.contiguous()).stride()
        torch.compiler.reset()
        with torch.no_grad():
            results = [layer(x), compiled(layer)(x)]
        for result in [*results, layer(x)]:
            assert result.stride() == strides, (x.stride(), layer.weight.stride())
            assert_near(result, expected)
    assert len(calls) == 3 * 8


@on_each_device
@pytest.mark.parametrize(("channels", "shape"), [(1, (2, 1, 4, 4)), (8, (1, 8, 2, 4))])
@torch.no_grad()
def test_axes_of_one_element_keep_a_model_channels_last(device, channels, shape, calls):
    layer = nn.Conv2d(channels, 32, 2, 2, device=device, dtype=HALF)
    layer = ltt.convert(layer.to(memory_format=torch.channels_last))
    result = layer(stored_last(normal(*shape, device=device, dtype=HALF)))
    assert result.stride() == torch.empty(result.shape, memory_format=torch.channels_last).stride()
    assert len(calls) == 1


@on_each_device
@pytest.mark.usefixtures("quick_inductor")
@torch.no_grad()
def test_inductor_finds_the_strides_that_it_expects(device, calls):
    layer = ltt.convert(stem(device).to(memory_format=torch.channels_last))
    x, function = images(device), torch.compile(layer, fullgraph=True, dynamic=True)
    assert_same(function(x), layer(x))
    assert function(x).stride() == layer(x).stride()
    assert len(calls) == 4


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: torch.export.export(
            layer, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}]
        ).module(),
        torch.jit.trace,
    ],
    ids=["export", "jit"],
)
@torch.no_grad()
def test_a_trace_records_the_call(trace, calls):
    layer, x = ltt.convert(stem()), normal(5, 4, 6, 6, device="cpu", dtype=HALF)
    traced = trace(layer, images())
    calls.clear()
    assert_same(traced(x), layer(x))
    assert len(calls) == 2


@on_each_device
@torch.no_grad()
def test_float32_is_left_to_torch_except_under_autocast(device, calls):
    original, x = stem(device, torch.float32), images(device, torch.float32)
    layer = ltt.convert(copy.deepcopy(original))
    assert_same(layer(x), original(x))
    assert not calls
    with torch.autocast(device, HALF):
        for result in (layer(x), compiled(layer)(x)):
            assert result.dtype == HALF
            assert relative_error(result, original(x)) < 2e-3
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_the_library_cannot_run_is_left_to_torch(calls, monkeypatch):
    original, x = stem(), images()
    layer, expected = ltt.convert(copy.deepcopy(original)), original(x)
    assert_near(torch.func.vmap(layer)(x), expected)
    assert_same(torch.fx.symbolic_trace(nn.Sequential(layer))(x), expected)
    assert copy.deepcopy(layer).to("meta")(x.to("meta")).shape == expected.shape
    with pytest.raises(RuntimeError, match="type"):
        layer(x.bfloat16())
    monkeypatch.setattr(rule, "capability", lambda x: (8, 0))
    assert_same(layer(x), expected)
    assert not calls


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (nn.utils.parametrizations.weight_norm, "parametrized"),
        (lambda layer: layer.register_forward_hook(lambda _, x, y: -y), "hooks"),
    ],
)
def test_a_customised_layer_is_reported_and_a_later_change_is_followed(change, reason, calls):
    original = stem()
    layer = ltt.convert(copy.deepcopy(original))
    for each in (original, layer):
        change(each)
    with pytest.warns(UserWarning, match=f"1 of 1 layers.*\n.*{reason}"):
        ltt.convert(original)
    assert_near(copy.deepcopy(layer)(images()), original(images()))
    assert len(calls) == 1


def test_a_model_of_convolutions_alone_is_no_error():
    taken, left = nn.Sequential(stem()), nn.Sequential(nn.Conv2d(64, 64, 1))
    with pytest.warns(UserWarning, match="does not quantize convolutions"):
        ltt.convert(taken, "int8")
    with pytest.warns(UserWarning, match="no convolution that it runs faster"):
        ltt.convert(left)
    assert ltt.warm_up(taken) is ltt.warm_up(left) is None
    assert isinstance(taken[0], Conv)
    assert taken[0].weight.dtype == HALF


@on_each_device
@torch.no_grad()
def test_after_warm_up_on_an_example_no_batch_size_loads_a_kernel(device):
    layers = stem(device), nn.Conv2d(32, 32, 2, 2, device=device, dtype=HALF)
    model, ran = ltt.convert(nn.Sequential(*layers)), []
    model.register_forward_hook(lambda *_: ran.append(True))
    ltt.warm_up(model, input=images(device)[:1])
    assert ran
    assert not any(layer._forward_pre_hooks for layer in layers)
    loaded = len(compiler._loaded)
    for count in (2, 7, 100, 3000):
        assert model(normal(count, 4, 6, 6, device=device, dtype=HALF)).isfinite().all()
    assert len(compiler._loaded) == loaded


def test_peft_trains_and_merges_an_adapter(calls):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = ltt.convert(peft.get_peft_model(ltt.convert(nn.Sequential(stem())), config))
    assert sum(isinstance(module, Conv) for module in model.modules()) == 1
    result = model(images())
    result.sum().backward()
    assert all(x.grad.any() for x in model.parameters() if x.requires_grad)
    assert relative_error(model.merge_and_unload()(images()), result) < 0.01
    assert len(calls) == 2


@torch.no_grad()
def test_whisper_loads_and_saves_with_float_convolutions(tmp_path, calls):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    sizes = {"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "max_source_positions": 8}
    counts = {
        f"{part}_{name}": 1
        for part in ("encoder", "decoder")
        for name in ("layers", "attention_heads")
    }
    original = transformers.WhisperModel(transformers.WhisperConfig(**sizes, **counts)).half()
    original.eval().save_pretrained(tmp_path / "float")
    x = normal(2, 80, 16, device="cpu", dtype=HALF)
    model = ltt.from_pretrained(tmp_path / "float", weights="int8")
    result = model.encoder(x).last_hidden_state
    assert len(calls) == 2
    assert relative_error(result, original.encoder(x).last_hidden_state) < 0.02
    model.save_pretrained(tmp_path / "int8")
    again = ltt.from_pretrained(tmp_path / "int8")
    assert_same(again.encoder.conv1.weight, original.encoder.conv1.weight)
    assert_same(again.encoder(x).last_hidden_state, result)
