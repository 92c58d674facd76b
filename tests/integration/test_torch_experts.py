"""grouped_linear and routed_linear in cublaslt_py.torch: tracing, autocast and refusals."""

import io

import numpy as np
import pytest
from torch_support import assert_near, assert_same, normal, on_each_device, reference, torch

import cublaslt_py as lt
import cublaslt_py.torch as ltt

pytestmark = pytest.mark.usefixtures("fresh_compiler")

E, N, K, S = 4, 128, 256, 2
both_calls = pytest.mark.parametrize("name", ["grouped_linear", "routed_linear"])


def choices(tokens, device="cpu"):
    """Some are out of range, on either side."""
    return (torch.arange(tokens * S).view(tokens, S) % (E + 2) - 1).to(device)


def operands(name, dtype=torch.float32, rows=6, device="cpu"):
    ends = torch.tensor([1, 1, rows // 2, rows - 1], dtype=torch.int32, device=device)
    return {
        "x": normal(rows, K, device=device, dtype=dtype),
        "weight": normal(E, N, K, device=device, dtype=dtype),
        **({"offsets": ends} if name == "grouped_linear" else {"experts": choices(rows, device)}),
    }


def codes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def factors(*shape):
    return normal(*shape, device="cpu").abs() / 8


class Layer(torch.nn.Module):
    """Float gate and up weights that are a Parameter, and down weights of 4 bits."""

    def __init__(self):
        super().__init__()
        self.gate_up = torch.nn.Parameter(normal(E, 2 * N, K, device="cpu", dtype=torch.bfloat16))
        self.register_buffer("down", codes(E, K, N // 2))
        self.register_buffer("scale", (factors(E, K, N // 64) / 8).bfloat16())

    def forward(self, x, experts, shares):
        hidden = ltt.routed_linear(x, self.gate_up, experts, epilogue="swiglu")
        stored = {"b_dtype": "uint4", "scale_b": self.scale, "zero_b": 8}
        return ltt.routed_linear(hidden, self.down, experts, combine=shares, **stored)

    def inputs(self, tokens):
        device = self.down.device
        x = normal(tokens, K, device=device, dtype=torch.bfloat16)
        return x, choices(tokens, device), factors(tokens, S).to(device)


class SortedLayer(Layer):
    def forward(self, x, offsets):
        return ltt.grouped_linear(x, self.gate_up, offsets, epilogue="swiglu")

    def inputs(self, tokens):
        given = operands("grouped_linear", torch.bfloat16, tokens, self.down.device)
        return given["x"], given["offsets"]


def compiled(layer, inputs):
    return torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")


def exported(layer, inputs):
    tokens, file = torch.export.Dim("tokens"), io.BytesIO()
    shapes = [{0: tokens} if x.ndim == 2 else None for x in inputs]
    torch.export.save(torch.export.export(layer, inputs, dynamic_shapes=shapes), file)
    file.seek(0)
    return torch.export.load(file).module()


@on_each_device
@pytest.mark.parametrize("kind", [Layer, SortedLayer])
@pytest.mark.parametrize("trace", [compiled, exported])
@torch.no_grad()
def test_one_trace_serves_any_token_count(device, kind, trace):
    layer = kind().to(device)
    traced = trace(layer, layer.inputs(7))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (7, S, E, N):  # also those that equal another size
            inputs = layer.inputs(tokens)
            assert_same(traced(*inputs), layer(*inputs))


@on_each_device
@pytest.mark.usefixtures("quick_inductor")
@torch.inference_mode()
def test_inductor_with_cuda_graphs_follows_the_routing(device):
    layer = Layer().to(device)
    step = torch.compile(layer, fullgraph=True, dynamic=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters["inductor"]
    skipped = counters["cudagraph_skips"]
    x, experts, shares = layer.inputs(7)
    for shift in range(4):  # warms up, records, then replays
        inputs = x, experts.roll(shift, 0), shares
        torch.compiler.cudagraph_mark_step_begin()
        assert_near(step(*inputs), layer(*inputs))
    if device == "cuda":
        assert counters["cudagraph_skips"] == skipped


def fp8(*shape):
    return normal(*shape, device="cpu", dtype=torch.float8_e4m3fn)


INT8 = {"x": codes(6, K).view(torch.int8), "weight": codes(E, N, K).view(torch.int8)}
OPTIONS = {
    "bias, gated": {"bias": factors(E, N), "epilogue": "geglu"},
    "numbers": {"alpha": 2, "scale_a": 0.5, "scale_b": 3.0, "dq_scale": 0.25, "scale_out": 4.0},
    "settings": {"out_dtype": "fp32", "precision": "fast", "batch_invariant": True},
    "fp8": {
        "x": fp8(6, K),
        "weight": fp8(E, N, K),
        "scale_a": factors(6, 2),
        "scale_b": factors(E, 1, 2),
        "dq_scale": factors(E),
        "scale_out": factors(1),
    },
    "int8": INT8,
    "int8, scaled": INT8 | {"scale_b": factors(E, N)},
    "words": {
        "weight": codes(E, N, K // 2).view(torch.int32),
        "b_dtype": "uint4",
        "scale_b": factors(E, N, 2),
        "zero_b": codes(E, N, 2) % 16,
    },
    "packed along N": {"weight": codes(E, K, N // 2).mT, "b_dtype": "int4", "epilogue": "swiglu"},
    "fp4": {"weight": codes(E, N, K // 2).view(torch.float4_e2m1fn_x2)},
}
ROUTED_OPTIONS = {
    "a row for each choice": {"x": normal(6, S, K, device="cpu", dtype=torch.float16)},
    "combined": {"combine": factors(6, S)},
    "int8, combined": INT8 | {"combine": factors(6, S)},
}


@pytest.mark.parametrize(
    ("name", "case"),
    [("grouped_linear", case) for case in OPTIONS]
    + [("routed_linear", case) for case in OPTIONS | ROUTED_OPTIONS],
)
def test_a_trace_has_the_real_values_shape_and_dtype(name, case):
    given = operands(name, torch.float16) | (OPTIONS | ROUTED_OPTIONS)[case]

    def call():
        result = getattr(ltt, name)(**given)
        return result, result.shape, result.stride(), result.dtype  # the last three are traced

    result, *traced = torch.compile(call, fullgraph=True, backend="aot_eager")()
    expected = getattr(lt, name)(**given)
    assert_same(result, expected)
    assert traced == [expected.shape, expected.stride(), expected.dtype]


@both_calls
def test_opcheck(name):
    tensors = *operands(name).values(), factors(E, N), *[None] * (5 + (name == "routed_linear"))
    torch.library.opcheck(getattr(torch.ops.cublaslt_py, name), tensors, {"epilogue": "swiglu"})


@on_each_device
@both_calls
def test_autocast_narrows_the_operands_but_not_combine(device, name):
    given = operands(name, device=device) | {"bias": factors(E, N).to(device)}
    narrow = {key: x.bfloat16() if x.is_floating_point() else x for key, x in given.items()}
    kept = {"combine": factors(6, S).to(device)} if name == "routed_linear" else {}
    with torch.autocast(device, torch.bfloat16):
        result = getattr(ltt, name)(**given, **kept)
    assert_same(result, getattr(lt, name)(**narrow, **kept))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_eager_inference_on_parameters_skips_the_dispatcher(mode, monkeypatch):
    for name in ("grouped_linear", "routed_linear"):
        monkeypatch.delattr(ltt._ops, name)
    x, weight = normal(6, K, device="cpu"), torch.nn.Parameter(normal(E, N, K, device="cpu"))
    with mode():
        exact = reference(x, weight[1])
        assert_near(ltt.grouped_linear(x, weight, torch.tensor([0, 6, 6, 6])), exact)
        halves = torch.full((6, S), 0.5)
        assert_near(ltt.routed_linear(x, weight, torch.ones(6, S).int(), combine=halves), exact)


@pytest.mark.parametrize(
    ("name", "culprit"),
    [("grouped_linear", x) for x in ("x", "weight", "bias", "scale_b")]
    + [("routed_linear", x) for x in ("x", "weight", "bias", "scale_b", "combine")],
)
def test_a_gradient_is_refused_by_name(name, culprit):
    terms = {"bias": factors(E, N), "scale_b": factors(E), "combine": factors(6, S)}
    given = operands(name)
    given[culprit] = (given | terms)[culprit].requires_grad_()
    message = rf"{name} has no gradient, but {culprit} requires grad\. .*no_grad"
    with pytest.raises(lt.NotSupportedError, match=message):
        getattr(ltt, name)(**given)


def test_tracers_refuse_a_gradient():
    layer = Layer()
    inputs = layer.inputs(7)
    cause = "has no gradient, but weight requires grad"
    with pytest.raises(lt.NotSupportedError, match=cause):
        exported(layer, inputs)
    # With fullgraph=True, torch raises its own error, and older releases name only our class.
    shown = cause if torch.__version__ >= "2.10" else "NotSupportedError"
    with pytest.raises(Exception, match=shown):
        compiled(layer, inputs)(*inputs)
    with torch.no_grad():
        program = exported(layer, inputs)
    with pytest.raises(lt.NotSupportedError, match="routed_linear has no gradient"):
        program(*inputs).sum().backward()


@both_calls
@pytest.mark.parametrize(
    "wrong",
    [
        {"x": torch.ones(6, K - 1)},
        {"x": torch.ones(K)},
        {"weight": torch.ones(N, K)},
        {"weight": torch.ones(E, N - 1, K), "epilogue": "swiglu"},
        {"bias": torch.ones(N)},
        {"epilogue": "tanh"},
        {"out": torch.ones(6, N + 1)},
    ],
    ids=["K", "x's rank", "weight's rank", "odd N", "bias", "epilogue", "out"],
)
def test_a_compiled_call_raises_what_the_library_does(name, wrong):
    given = operands(name) | wrong
    with pytest.raises(lt.ArgumentError) as direct:
        getattr(lt, name)(**given)
    with pytest.raises(lt.ArgumentError) as traced:
        torch.compile(lambda: getattr(ltt, name)(**given), backend="aot_eager")()
    assert str(traced.value).startswith(str(direct.value))  # older torch adds the graph's node


def test_refusals_of_a_recorded_call_name_the_cause():
    for name, error, message, wrong in [
        ("grouped_linear", TypeError, "argument 'combine'", {"combine": factors(6, S)}),
        ("grouped_linear", TypeError, "offsets must be a torch tensor", {"offsets": np.arange(E)}),
        ("routed_linear", TypeError, "argument 'addend'", {"addend": factors(N)}),
        ("routed_linear", TypeError, "combine must be a torch tensor", {"combine": 0.5}),
        ("routed_linear", lt.ArgumentError, r"must be \(T, S\)", {"experts": torch.arange(6)}),
        ("routed_linear", lt.NotSupportedError, "cublaslt_py.routed_linear", {"stream": 0}),
    ]:
        with torch.autocast("cpu"), pytest.raises(error, match=message):
            getattr(ltt, name)(**operands(name) | wrong)
    given, forward_ad = operands("routed_linear"), torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(lt.NotSupportedError, match="Forward-mode"):
        ltt.routed_linear(**given, combine=forward_ad.make_dual(factors(6, S), factors(6, S)))
