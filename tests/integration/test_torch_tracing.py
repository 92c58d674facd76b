"""opcheck, torch.compile and the other tracers."""

import pytest
from torch_support import assert_near, assert_same, normal, on_each_device, reference, torch

import cublaslt_py as lt
import cublaslt_py.torch as ltt

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compile_once(function):
    """Compiles whole, and fails if another M would need another graph."""
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")

    def call(x):
        torch._dynamo.mark_dynamic(x, 0)
        with torch._dynamo.config.patch(error_on_recompile=True):
            return compiled(x)

    return call


@on_each_device
def test_opcheck_of_linear_with_gradients(device):
    shapes = (3, 5, 32), (16, 32), (16,), (5, 1)
    terms = [normal(*shape, device=device, grad=True) for shape in shapes]
    options = {"alpha": 0.5, "beta": 2.0}
    torch.library.opcheck(torch.ops.cublaslt_py.linear, (*terms, *[None] * 4), options)


@on_each_device
@pytest.mark.parametrize(
    ("a", "b", "options"),
    [
        (torch.int8, torch.int8, {}),
        (torch.int8, torch.int8, {"epilogue": "relu"}),
        (torch.int8, torch.int8, {"divisor": 2.0}),
        (torch.float8_e4m3fn, torch.float8_e4m3fn, {}),
        (torch.float16, torch.int8, {"epilogue": "swiglu"}),
        (torch.bfloat16, torch.bfloat16, {"out_dtype": torch.float32}),
    ],
)
def test_traced_result_has_the_real_shape_and_dtype(device, a, b, options):
    terms = normal(5, 32, device=device, dtype=a), normal(16, 32, device=device, dtype=b)
    torch.library.opcheck(
        torch.ops.cublaslt_py.linear, (*terms, *[None] * 6), options, test_utils="test_faketensor"
    )


@on_each_device
def test_opcheck_of_quantize(device):
    arguments = normal(5, 300, device=device), torch.int8, [1, 128], None, None
    torch.library.opcheck(torch.ops.cublaslt_py.quantize, arguments)


@on_each_device
@pytest.mark.parametrize("shape", [(130, 300), (2, 130, 300)])
@pytest.mark.parametrize("block", [None, (1, None), (None, 1), (1, 128), (128, 128)])
def test_traced_quantize_has_the_real_shapes_and_strides(device, shape, block):
    x = normal(*shape, device=device)
    traced = torch.fx.experimental.proxy_tensor.make_fx(
        lambda x: ltt.quantize(x, "fp8", block=block), tracing_mode="symbolic"
    )(x)
    (returned,) = traced.graph.output_node().args
    real = lt.quantize(x, "fp8", block=block)
    for node, result, expected in zip(returned, traced(x), real, strict=True):
        assert_same(result, expected)
        assert node.meta["val"].shape == expected.shape
        assert node.meta["val"].stride() == result.stride() == expected.stride()


@on_each_device
def test_training_step_compiles_whole_for_any_m(device):
    layer = ltt.Linear(32, 16, device=device, epilogue="geglu")
    compiled = compile_once(layer)
    for rows in (5, 9):
        x = normal(rows, 32, device=device, grad=True)
        result, exact = compiled(x), reference(x, layer.weight, layer.bias, "geglu")
        assert_near(result, exact)
        inputs = x, *layer.parameters()
        grads, exact_grads = (torch.autograd.grad(y.sum(), inputs) for y in (result, exact))
        for grad, exact_grad in zip(grads, exact_grads, strict=True):
            assert_near(grad, exact_grad)


@on_each_device
@pytest.mark.parametrize("how", [{"block": (1, None)}, {"block": (1, 128)}, {"scale": 0.01}])
def test_fp8_layer_compiles_whole_for_any_m(device, how):
    weight, weight_scale = ltt.quantize(normal(32, 256, device=device), "fp8")

    def layer(x):
        quantized, scale = ltt.quantize(x, "fp8", **how)
        return ltt.linear(
            quantized,
            weight,
            scale_a=scale,
            scale_b=weight_scale,
            epilogue="gelu",
            out_dtype="fp16",
        )

    compiled = compile_once(layer)
    for rows in (8, 21):
        x = normal(rows, 256, device=device, dtype=torch.float16)
        assert_near(compiled(x), layer(x))


@on_each_device
def test_a_graphs_call_of_an_operator_is_dispatched_only_if_something_looks_on(device):
    x, weight = normal(5, 32, device=device), normal(16, 32, device=device)
    operator, expected = torch.ops.cublaslt_py.linear.default, reference(x, weight)

    def call(x, weight=weight):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = operator(x, weight, *[None] * 6, divisor=None)
        return result, any(event.name == "cublaslt_py::linear" for event in profile.events())

    result, was_dispatched = call(x)
    assert_near(result, expected)
    assert not was_dispatched
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert call(x)[1]
    assert call(x, weight.clone().requires_grad_())[0].requires_grad
    assert call(x.to("meta"), weight.to("meta"))[0].shape == (5, 16)


def small_model(device, weights=None):
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 32)
    return ltt.convert(torch.nn.Sequential(*layers).to(device, torch.float16), weights)


@on_each_device
@pytest.mark.parametrize("weights", [None, "fp8"])
@torch.no_grad()
def test_converted_model_compiles_under_autocast(device, weights):
    model = small_model(device, weights)
    compiled = compile_once(model)
    with torch.autocast(device, torch.bfloat16):
        for rows in (3, 40):
            x = normal(rows, 64, device=device)
            assert_same(compiled(x), model(x))


@on_each_device
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.fx.experimental.proxy_tensor.make_fx(model)(x),
        torch.jit.trace,
    ],
    ids=["export", "make_fx", "jit"],
)
@torch.no_grad()
def test_a_trace_records_the_call_and_not_its_result(device, trace):
    model = small_model(device)
    x = normal(4, 64, device=device, dtype=torch.float16)
    assert_same(trace(model, x)(-x), model(-x))


@on_each_device
@pytest.mark.usefixtures("quick_inductor")
@torch.no_grad()
def test_inductor_with_cuda_graphs(device):
    model = small_model(device, "int8")
    weight, weight_scale = ltt.quantize(normal(16, 32, device=device), "fp8", block=(1, None))

    def step(x):
        quantized, scale = ltt.quantize(model(x), "fp8", block=(1, None))
        return ltt.linear(quantized, weight, scale_a=scale, scale_b=weight_scale, epilogue="silu")

    compiled = torch.compile(step, fullgraph=True, dynamic=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters["inductor"]
    skipped = counters["cudagraph_skips"]
    for rows in (4, 48):
        for factor in (1, -2, 3, -4):  # warms up, records, then replays
            x = normal(rows, 64, device=device, dtype=torch.float16) * factor
            torch.compiler.cudagraph_mark_step_begin()
            assert_near(compiled(x), step(x))
    if device == "cuda":
        assert counters["cudagraph_skips"] == skipped
