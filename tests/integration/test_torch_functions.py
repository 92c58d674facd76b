"""cublaslt_py.torch.linear and quantize in eager mode: values, gradients and autocast."""

import numpy as np
import pytest
from torch_support import assert_near, assert_same, normal, on_each_device, reference, torch

import cublaslt_py as lt
import cublaslt_py.torch as ltt

pytestmark = [on_each_device, pytest.mark.filterwarnings("ignore::cublaslt_py.NoGpuWarning")]


def operands(device, dtype=torch.float32, grad=False, rows=(2, 5)):
    shapes = (*rows, 32), (16, 32), (16,)
    return [normal(*shape, device=device, dtype=dtype, grad=grad) for shape in shapes]


@pytest.mark.parametrize("epilogue", [None, "relu", "gelu", "gelu_erf", "silu", "swiglu", "geglu"])
def test_values_and_gradients_match_torch(device, epilogue):
    inputs = operands(device, grad=True)
    exact = reference(*inputs, epilogue)
    with torch.no_grad():
        assert_near(ltt.linear(*inputs, epilogue=epilogue), exact)
    result = ltt.linear(*inputs, epilogue=epilogue)
    assert_near(result, exact)
    seed = normal(*exact.shape, device=device)
    grads, exact_grads = (torch.autograd.grad(y, inputs, seed.to(y.dtype)) for y in (result, exact))
    for grad, exact_grad in zip(grads, exact_grads, strict=True):
        assert_near(grad, exact_grad)


@pytest.mark.parametrize("rows", [(), (0,), (1,), (3, 0), (2, 1, 3)])
def test_any_leading_axes(device, rows):
    inputs = operands(device, grad=True, rows=rows)
    result, exact = ltt.linear(*inputs), reference(*inputs)
    assert_near(result, exact)
    grads, exact_grads = (torch.autograd.grad(y.sum(), inputs) for y in (result, exact))
    for grad, exact_grad in zip(grads, exact_grads, strict=True):
        assert_near(grad, exact_grad)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float64, {"alpha": 0.5, "beta": -2, "scale_b": 3.0, "scale_out": np.float32(4)}),
        (torch.complex128, {"alpha": 0.5 + 1j, "beta": 2 - 1j}),
    ],
)
def test_first_and_second_derivatives_of_every_term(device, dtype, options):
    def layer(x, weight, bias, addend):
        return ltt.linear(x, weight, bias, addend=addend, **options)

    shapes = (2, 3, 5), (4, 5), (1, 4), (3, 1)
    inputs = [normal(*shape, device=device, dtype=dtype, grad=True) for shape in shapes]
    torch.testing.assert_close(layer(*inputs), layer(*(term.detach() for term in inputs)))
    assert torch.autograd.gradcheck(layer, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, inputs, fast_mode=True)


@pytest.mark.parametrize(("dtype", "scale_shape"), [("int8", (16, 1)), ("fp8", (16,))])
def test_gradient_passes_through_quantized_weights(device, dtype, scale_shape):
    x, weight, bias = operands(device, torch.float16, grad=True)
    quantized, scale = ltt.quantize(weight.detach(), dtype, block=(1, None))
    result = ltt.linear(x, quantized, bias, scale_b=scale.reshape(scale_shape))
    exact = reference(x, quantized.double() * scale, bias)
    grads, exact_grads = (torch.autograd.grad(y.sum(), (x, bias)) for y in (result, exact))
    for grad, exact_grad in zip(grads, exact_grads, strict=True):
        assert_near(grad, exact_grad)


@pytest.mark.parametrize("scale_shape", [(16, 1, 1), (16, 16, 1), (1, 1, 32)], ids=str)
def test_gradient_passes_through_a_scale_with_batch_axes(device, scale_shape):
    x, weight, _ = operands(device, rows=(16, 5))
    scale = normal(*scale_shape, device=device)
    x.requires_grad_()
    result, exact = ltt.linear(x, weight, scale_b=scale), x.double() @ (weight * scale).mT.double()
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (result, exact)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_narrows_the_product_but_not_the_gradients(device, dtype):
    inputs = operands(device, grad=True)
    with torch.autocast(device, dtype):
        result = ltt.linear(*inputs)
        with torch.no_grad():
            assert_same(ltt.linear(*inputs), result.detach())
        assert ltt.linear(*operands(device, torch.float64)).dtype == torch.float64
    assert result.dtype == dtype
    assert_near(result, reference(*(term.to(dtype) for term in inputs)))
    result.sum().backward()
    assert [term.grad.dtype for term in inputs] == [torch.float32] * 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_a_recorded_call_goes_through_the_dispatcher(device, mode, monkeypatch):
    calls = []
    monkeypatch.setattr(ltt._ops, "linear", lambda *args, **options: calls.append(args))
    x, weight, bias = operands(device, grad=True)
    layer = ltt.Linear(32, 16, device=device)
    with mode():
        ltt.linear(x, weight, bias)
        layer(x)
    ltt.linear(*operands(device))
    assert not calls
    ltt.linear(x, weight, bias)
    layer(x)
    assert len(calls) == 2


def test_eager_inference_takes_out(device):
    inputs = operands(device)
    out = torch.full((2, 5, 16), torch.nan, device=device)
    assert ltt.linear(*inputs, out=out) is out
    assert_near(out, reference(*inputs))


def test_refusals_name_the_cause(device):
    x, weight, _ = operands(device, torch.bfloat16, grad=True)
    one = torch.ones((), device=device)
    for error, message, options in [
        (lt.NotSupportedError, "out= has no gradient, but x", {"out": x.new_empty(2, 5, 16)}),
        (lt.NotSupportedError, "stream= cannot", {"stream": 0}),
        (lt.NotSupportedError, "weight requires grad", {"scale_b": one}),
        (lt.NotSupportedError, "x requires grad", {"scale_a": one}),
        (lt.NotSupportedError, "dq_scale requires", {"dq_scale": one.clone().requires_grad_()}),
        (lt.NotSupportedError, "result has no gradient", {"out_dtype": "fp8"}),
        (lt.NotSupportedError, "result has no gradient", {"out_dtype": "int8"}),
        (lt.ArgumentError, "epilogue must be one of", {"epilogue": "tanh"}),
        (lt.ArgumentError, "alpha is a Tensor", {"alpha": one}),
        (lt.ArgumentError, r"scale_out is .* \(16,\)", {"scale_out": one.expand(16)}),
        (lt.ArgumentError, "scale_out is torch.uint8", {"scale_out": one.byte()}),
        (lt.ArgumentError, "scale_out is 1j", {"scale_out": 1j}),
        (TypeError, "bias must be a torch tensor", {"bias": np.ones(16)}),
        (TypeError, "unexpected keyword argument 'activation'", {"activation": "relu"}),
    ]:
        with pytest.raises(error, match=message):
            ltt.linear(x, weight, **options)
    with pytest.raises(lt.ArgumentError, match=r"weight \(N, K\)"):
        ltt.linear(x, weight[None])
    with pytest.raises(lt.ArgumentError, match="no activation"):
        ltt.linear(*operands(device, torch.complex64, grad=True), epilogue="silu")
    with pytest.raises(lt.ArgumentError, match="31"):
        ltt.linear(x, weight[:, :31])
    with pytest.raises(TypeError, match="ndarray"):
        ltt.linear(np.ones((2, 32)), weight)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(lt.NotSupportedError, match="Forward-mode"):
        ltt.linear(forward_ad.make_dual(x.detach(), x.detach()), weight.detach())
    with pytest.raises(lt.NotSupportedError, match="quantize has no gradient"):
        ltt.quantize(x, "fp8")
