"""The routes of other cards, and around the faults of some cuBLAS versions. No GPU is needed."""

import warnings
from dataclasses import replace

import pytest
from support.backends import CARDS, Simulated
from support.inputs import laid_out

from cublaslt_py import _faults


def gemms(backend):
    return [step for step in backend.steps if step.kind == "gemm"]


@pytest.mark.parametrize(
    ("card", "a", "b", "m", "provider"),
    [
        ("ampere", "bf16", "e4m3", 1, "decode"),
        ("ampere", "fp16", "int4", 48, "decode"),
        ("ampere", "fp16", "int4", 49, "cublaslt"),
        ("ampere", "bf16", "e4m3", 64, "decode"),
        ("ampere", "bf16", "int8", 200, "cublaslt"),
        ("ampere", "bf16", "bf16", 1, "cublaslt"),
        ("ampere", "e4m3", "e4m3", 32, "decode"),
        ("ada", "e4m3", "e4m3", 32, "cublaslt"),
        ("blackwell-geforce", "bf16", "fp4", 4, "decode"),
        ("turing", "fp16", "int8", 1, "cublaslt"),
    ],
)
def test_few_rows_with_quantized_weights_go_to_the_decode_kernel(inputs, card, a, b, m, provider):
    backend = Simulated(card)
    backend.check(inputs.values((m, 128), a), inputs.values((32, 128), b).T)
    assert backend.provider == provider


def test_turing_runs_a_product_that_is_worth_aligning(inputs):
    backend = Simulated("turing")
    backend.check(inputs.values((92, 768)), inputs.values((768, 30522)))
    assert backend.kinds == ["pack", "gemm", "finish"]


@pytest.mark.parametrize(("a", "b"), [("bf16", "bf16"), ("e4m3", "e4m3"), ("bf16", "int4")])
def test_turing_multiplies_no_bfloat16(inputs, a, b):
    backend = Simulated("turing")
    backend.check(inputs.values((8, 64), a), inputs.values((16, 64), b).T)
    assert [step.a.dtype.name for step in gemms(backend)] == ["float32"]


@pytest.mark.parametrize(("m", "n", "fused"), [(1, 32, False), (32, 1, False), (2, 32, True)])
def test_cublas_12_8_0_adds_no_bias_to_a_vector(inputs, m, n, fused):
    for card, expected in (("hopper-cublas-12.8", fused), ("hopper", True)):
        backend = Simulated(card)
        a, b, bias = (inputs.values(shape, "fp32") for shape in ((m, 32), (32, n), n))
        backend.check(a, b, bias=bias)
        assert bool(gemms(backend)[0].terms.bias) is expected


@pytest.mark.parametrize("options", [{}, {"alpha": 0.5}])
def test_cublas_13_0_0_multiplies_no_int8(inputs, options):
    backend = Simulated("hopper-cublas-13.0.0")
    backend.check(inputs.values((8, 64), "int8"), inputs.values((64, 16), "int8"), **options)
    assert gemms(backend)[0].a.dtype.name == ("bfloat16" if options else "float64")


@pytest.mark.parametrize("transposed", [False, True])
def test_batches_share_no_small_matrix_on_compute_capability_12(inputs, transposed):
    a, b = laid_out(inputs.values((16, 16))), inputs.values((3, 16, 24))
    for card, shares in (("blackwell-geforce", False), ("ada", True)):
        backend = Simulated(card)
        backend.check(a.T if transposed else a, b)
        assert (gemms(backend)[0].a.strides[0] == 0) is shares


@pytest.mark.parametrize(
    ("capability", "version", "capturing", "bug"),
    [
        ((10, 0), 120804, False, "5807900"),
        ((11, 0), 130002, False, "5807900"),
        ((10, 0), 130101, False, None),
        ((10, 0), 130300, False, None),
        ((9, 0), 120804, True, None),
        ((9, 0), 130501, True, "6288786"),
        ((9, 0), 130501, False, None),
        ((9, 0), 130700, True, None),
    ],
)
def test_a_fault_that_cannot_be_avoided_is_told_once(capability, version, capturing, bug):
    card = replace(CARDS["hopper"], capability=capability, cublas_version=version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in ("first call", "second call"):
            _faults.warn_once(replace(card, l2_bytes=len(name)), capturing)
    assert [bug in str(x.message) for x in caught] == ([True] if bug else [])


@pytest.mark.parametrize("precision", ["tf32", "fast"])
def test_precision_does_not_round_operands_that_were_not_float32(backend, inputs, precision):
    x, weight = inputs.values((24, 256), "bf16"), inputs.values((256, 32), "int8")
    backend.check(x, weight, scale_b=inputs.scales((8, 32)), out_dtype="fp32", precision=precision)
    assert [(step.a.dtype.name, step.precision) for step in gemms(backend)] == [
        ("float32", "default")
    ]
