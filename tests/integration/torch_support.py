"""What the tests of cublaslt_py.torch share. Importing it skips the test file without torch."""

import io

import pytest

torch = pytest.importorskip("torch")

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)

_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-4}


def normal(*shape, device, dtype=torch.float32, grad=False):
    """Seeded by the shape. Rows have about unit length, so that products stay near 1."""
    generator = torch.Generator().manual_seed(hash(shape))
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = torch.randn(shape, generator=generator, dtype=wide) / max(shape[-1], 1) ** 0.25
    return values.to(device, dtype).requires_grad_(grad)


def reference(x, weight, bias=None, epilogue=None):
    """The layer in float64, from torch's own functions."""
    z = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    first, second = z.tensor_split(2, dim=-1)
    functional = torch.nn.functional
    return {
        None: lambda: z,
        "relu": z.relu,
        "gelu": lambda: functional.gelu(z, approximate="tanh"),
        "gelu_erf": lambda: functional.gelu(z),
        "silu": lambda: z * z.sigmoid(),
        "swiglu": lambda: first * first.sigmoid() * second,
        "geglu": lambda: functional.gelu(first, approximate="tanh") * second,
    }[epilogue]()


def assert_near(result, exact):
    tolerance = _TOLERANCES.get(result.dtype, 1e-10)
    torch.testing.assert_close(result.double(), exact.double(), rtol=tolerance, atol=tolerance)


def assert_same(result, expected):
    """Bit for bit, for any dtype."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert result.device == expected.device
    assert torch.equal(result.double(), expected.double())


def relative_error(result, expected):
    return ((result.double() - expected.double()).norm() / expected.double().norm()).item()


def pickled(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)
