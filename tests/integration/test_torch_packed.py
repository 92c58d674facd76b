"""Packed weights and zero points in cublaslt_py.torch: values, gradients and tracing."""

import io

import pytest
from torch_support import assert_near, assert_same, normal, on_each_device, reference, torch

import cublaslt_py as lt
import cublaslt_py.torch as ltt

pytestmark = [on_each_device, pytest.mark.usefixtures("fresh_compiler")]

N, K = 16, 512
FP4 = [sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
VALUES = {"uint4": range(16), "int4": [*range(8), *range(-8, 0)], "fp4": FP4, "uint8": range(256)}


class Layer(torch.nn.Module):
    """`zero` is a number or the zero points' dtype, and `axis` the one that is packed."""

    def __init__(self, b_dtype, zero=None, group=128, holder=torch.uint8, axis=1, epilogue=None):
        super().__init__()
        torch.manual_seed(0)
        self.b_dtype, self.epilogue = b_dtype, epilogue
        table = torch.tensor(VALUES[b_dtype], dtype=torch.float64)
        codes = torch.randint(len(table), (N, K))
        lines = codes.movedim(axis, 1)
        packed = lines if b_dtype == "uint8" else lines[:, ::2] | lines[:, 1::2] << 4
        stored = packed.to(torch.uint8).contiguous().view(holder).movedim(1, axis)
        self.register_buffer("weight", stored)
        self.register_buffer("scale", (torch.rand(N, K // group) + 1).half() / (16 * len(table)))
        values = table[codes].view(N, -1, group)
        if isinstance(zero, torch.dtype):
            self.register_buffer("zero", torch.randint(len(table), self.scale.shape).to(zero))
            values = values - self.zero[..., None]
        else:
            self.zero, values = zero, values - (zero or 0)
        self.register_buffer("real", (values * self.scale[..., None]).view(N, K), persistent=False)

    def forward(self, x):
        stored = {"b_dtype": self.b_dtype, "scale_b": self.scale, "zero_b": self.zero}
        return ltt.linear(x, self.weight, epilogue=self.epilogue, **stored)


LAYERS = {
    "int4": ("int4",),
    "uint4 in words, zero points": ("uint4", torch.uint8, 64, torch.int32),
    "uint4, a number": ("uint4", 8, 256),
    "uint4 packed along N, gated": ("uint4", torch.float16, 128, torch.int32, 0, "swiglu"),
    "uint8": ("uint8", torch.uint8),
    "fp4": ("fp4", None, 32),
}
each_layer = pytest.mark.parametrize("arguments", LAYERS.values(), ids=LAYERS)


def compiled(layer, x):
    return torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")


def exported(layer, x):
    file = io.BytesIO()
    rows = torch.export.Dim("rows")
    torch.export.save(torch.export.export(layer, (x,), dynamic_shapes=({0: rows},)), file)
    file.seek(0)
    return torch.export.load(file).module()


@each_layer
@pytest.mark.parametrize("trace", [lambda layer, x: layer, compiled], ids=["eager", "compiled"])
def test_value_and_gradient(device, arguments, trace):
    layer = Layer(*arguments).to(device)
    x = normal(5, K, device=device, dtype=torch.float16, grad=True)
    result, exact = trace(layer, x)(x), reference(x, layer.real, epilogue=layer.epilogue)
    assert_near(result, exact)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, exact)))


@each_layer
@pytest.mark.parametrize("trace", [compiled, exported])
@torch.no_grad()
def test_a_trace_serves_any_m(device, arguments, trace):
    layer = Layer(*arguments).to(device)
    inputs = [normal(rows, K, device=device, dtype=torch.bfloat16) for rows in (5, 40)]
    traced = trace(layer, inputs[0])
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in inputs:
            assert_same(traced(x), layer(x))


@pytest.mark.parametrize("axis", [0, 1])
def test_opcheck(device, axis):
    layer = Layer("uint4", torch.uint8, holder=torch.int32, axis=axis).to(device)
    x = normal(5, K, device=device, dtype=torch.float16, grad=True)
    tensors = x, layer.weight, None, None, None, layer.scale, None, None, layer.zero
    torch.library.opcheck(torch.ops.cublaslt_py.packed_linear, tensors, {"b_dtype": "uint4"})


@pytest.mark.parametrize("zero", [3, torch.tensor(3), torch.arange(N)], ids=str)
def test_gradient_with_one_zero_point_or_one_for_each_row(device, zero):
    zero = zero.to(device) if isinstance(zero, torch.Tensor) else zero
    codes = Layer("uint8").weight.to(device)
    scale = normal(N, device=device) / 256
    x = normal(5, K, device=device, dtype=torch.float16, grad=True)
    result = ltt.linear(x, codes, scale_b=scale, zero_b=zero)
    exact = reference(x, ((codes.T.double() - zero) * scale).T)
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, exact)))


@torch.no_grad()
def test_autocast_leaves_packed_bytes_alone(device):
    layer = Layer("uint4", torch.float32, holder=torch.float32).to(device)
    x = normal(5, K, device=device)
    with torch.autocast(device, torch.bfloat16):
        result = layer(x)
    assert_same(result, layer(x.bfloat16()))


@pytest.mark.parametrize("block", [(1, 64), (256, 256)])
def test_quantize_in_blocks_of_64_and_256_compiles(device, block):
    def layer(x):
        values, scale = ltt.quantize(x, "int8", block=block)
        return ltt.linear(x, values, scale_b=scale)

    x = normal(300, K, device=device, dtype=torch.float16)
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_refusals_name_the_cause(device):
    layer = Layer("uint4", torch.float32).to(device)
    x = normal(5, K, device=device, dtype=torch.float16, grad=True)
    given = {"weight": layer.weight, "b_dtype": "uint4", "scale_b": layer.scale}
    as_floats = layer.weight.view(torch.float32).requires_grad_()
    for error, message, options in [
        (lt.NotSupportedError, "zero_b requires grad", {"zero_b": layer.zero.requires_grad_()}),
        (lt.NotSupportedError, "weight requires grad", {"weight": as_floats, "scale_b": None}),
        (lt.ArgumentError, "zero_b is 1j", {"zero_b": 1j}),
        (lt.ArgumentError, "zero_b is a list", {"zero_b": [8]}),
        (lt.ArgumentError, "b_dtype is int3", {"b_dtype": "int3"}),
        (lt.ArgumentError, "A zero point is for", {"b_dtype": "fp4", "zero_b": 8}),
        (lt.ArgumentError, "unit-stride axis", {"weight": layer.weight[:, ::2]}),
    ]:
        with pytest.raises(error, match=message):
            ltt.linear(x, **given | options)
    with pytest.raises(lt.NotSupportedError, match="zero_b requires grad"):
        ltt.linear(x.detach(), **given, zero_b=layer.zero)
