"""Each type, term and epilogue of the formula, and the routes that could lose accuracy."""

import numpy as np
import pytest
from support.inputs import EPILOGUES, laid_out, poisoned
from support.reference import activate, result_type, widen


@pytest.mark.parametrize(
    "types",
    [
        "fp16 fp16",
        "bf16 bf16",
        "fp32 fp32",
        "fp64 fp64",
        "complex64 complex64",
        "complex128 complex128",
        "int8 int8",
        "e4m3 e4m3",
        "e4m3 e5m2",
        "e5m2 e4m3",
        "e5m2 e5m2",
        "fp4 fp4",
        "fp16 int8",
        "bf16 e4m3",
        "bf16 fp4",
        "bf16 int4",
    ],
)
def test_every_pair_of_types(backend, inputs, types):
    a_type, b_type = types.split()
    a, b = inputs.values((40, 96), a_type), inputs.values((48, 96), b_type).T
    backend.check(a, b)
    term_type = result_type(a, {"alpha": 1})
    alpha, beta = (0.5 - 2j, 3j) if "complex" in types else (1 / 3, -0.7)
    bias, addend = inputs.values(48, term_type), inputs.values((40, 48), term_type)
    backend.check(a, b, bias=bias, addend=addend, alpha=alpha, beta=beta)


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("dtype", ["bf16", "fp64"])
def test_every_epilogue(backend, inputs, dtype, epilogue):
    a, b = inputs.values((40, 32), dtype), inputs.values((32, 48), dtype)
    backend.check(a, b, alpha=0.25, epilogue=epilogue, bias=inputs.values(48, dtype))
    if dtype == "bf16":
        backend.check(a, b, alpha=0.25, epilogue=epilogue)


@pytest.mark.parametrize(
    ("dtype", "out_type"),
    [
        ("fp16", "fp32"),
        ("fp16", "bf16"),
        ("fp16", "fp64"),
        ("fp32", "fp16"),
        ("fp64", "fp32"),
        ("e4m3", "fp16"),
        ("e4m3", "fp32"),
        ("int8", "bf16"),
    ],
)
def test_out_dtype(backend, inputs, dtype, out_type):
    a, b = inputs.values((40, 64), dtype), inputs.values((48, 64), dtype).T
    backend.check(a, b, out_dtype=out_type, bias=inputs.values(48, out_type), epilogue="relu")


@pytest.mark.parametrize(
    ("dtype", "term_type", "out_type"),
    [("bf16", "bf16", "fp32"), ("fp16", "fp32", "fp16"), ("complex64", "fp32", "complex64")],
)
@pytest.mark.parametrize("term", ["bias", "addend"])
def test_terms_of_another_type_are_converted(backend, inputs, dtype, term_type, out_type, term):
    values = inputs.values(48 if term == "bias" else (40, 48), term_type)
    a, b = inputs.values((40, 16), dtype), inputs.values((16, 48), dtype)
    backend.check(a, b, out_dtype=out_type, **{term: values})


@pytest.mark.parametrize("term", ["bias", "addend"])
def test_fp4_terms_are_read_from_both_halves_of_a_byte(backend, inputs, term):
    """With a complex128 result, each thread takes one element."""
    values = inputs.values(48 if term == "bias" else (40, 48), "fp4")
    a, b = inputs.values((40, 16), "complex128"), inputs.values((16, 48), "complex128")
    backend.check(a, b, **{term: values})


def test_alpha_does_not_scale_the_bias(backend):
    ones = np.ones((16, 16), np.float16)
    assert (backend.check(ones, ones, alpha=0.5, bias=ones[0]) == 9).all()


@pytest.mark.parametrize("epilogue", ["gelu", "gelu_erf"])
@pytest.mark.parametrize("layout", [{}, {"step": 2}], ids=["direct", "finished"])
def test_gelu_forms(backend, epilogue, layout):
    x = np.linspace(-4, 4, 64 * 64, dtype=np.float32).reshape(64, 64)
    out = laid_out(poisoned(x.shape, "fp32"), **layout)
    backend.check(x, np.eye(64, dtype=np.float32), epilogue=epilogue, out=out)
    assert abs(out - activate(widen(x), epilogue)).max() < 1e-4


@pytest.mark.parametrize("epilogue", [None, "silu"])
@pytest.mark.parametrize("in_place", [False, True])
def test_addend_is_not_read_when_beta_is_zero(backend, inputs, epilogue, in_place):
    a, b = inputs.values((40, 32)), inputs.values((32, 48))
    for beta, addend in ((1, inputs.values((40, 48))), (0, poisoned((40, 48), "fp16"))):
        out = addend if in_place else poisoned((40, 48), "fp16")
        backend.check(a, b, addend=addend, beta=beta, out=out, epilogue=epilogue)


def test_float32_is_not_quietly_tf32(backend, inputs):
    a, b = inputs.values((512, 512), "fp32"), inputs.values((512, 512), "fp32")
    backend.check(a, b, precision="tf32")
    exact = widen(a) @ widen(b)
    assert np.linalg.norm(backend.check(a, b) - exact) < 1e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("rows", [4, 32])
@pytest.mark.parametrize("remedy", ["alpha", "scale_a", "scale_out", "gate"])
def test_a_product_past_float16_may_come_back_into_range(backend, rows, remedy):
    a, weight = np.full((rows, 256), 32, np.float16), np.full((32, 256), 32, np.float16)
    options = {
        "alpha": {"alpha": 2**-10, "epilogue": "silu"},
        "scale_a": {"scale_a": np.full((rows, 1), 2**-10, np.float32)},
        "scale_out": {"scale_out": np.array(1024, np.float32)},
        "gate": {"epilogue": "swiglu"},
    }[remedy]
    if remedy == "gate":
        weight[16:] = 2**-23
    assert (backend.check(a, weight.T, **options) == 256).all()
