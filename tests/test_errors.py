"""A refusal names the argument and the actual values, and harms nothing."""

import ml_dtypes
import numpy as np
import pytest
from support.dlpack import CUDA, Producer
from support.inputs import DTYPES, POISON, poisoned

import cublaslt_py as lt


def ones(*shape, dtype="fp16"):
    return np.ones(shape, np.float32).astype(DTYPES[dtype])


def pair(a_type, b_type):
    return {"a": ones(4, 64, dtype=a_type), "b": ones(6, 64, dtype=b_type).T}


COMPLEX = {**pair("complex64", "complex64"), "out": poisoned((4, 6), "complex64")}
INT4 = pair("fp16", "int4")
GROUPS = {**INT4, "scale_b": ones(2, 6)}
REFUSALS = {
    "inner sizes": ({"b": ones(32, 6)}, ["(4, 64)", "(32, 6)"]),
    "b stored (N, K)": ({"b": ones(6, 64)}, ["transpose_b=True"]),
    "b stored (K, N)": ({"transpose_b": True}, ["matmul without transpose_b"]),
    "batches": ({"a": ones(2, 4, 64), "b": ones(3, 64, 6)}, ["(2,", "(3,"]),
    "a scale over no rows": (
        {"a": ones(0, 64), "scale_a": ones(3, 3), "out": poisoned((0, 6), "fp16")},
        ["These would fit: (0, 1), (0, 2), (0, 4), (0, 64), (1, 1), (1, 2)"],
    ),
    "no axes": ({"a": ones()}, ["a "]),
    "two float types": (pair("fp16", "fp32"), ["float16", "float32"]),
    "quantized activations": (pair("int8", "fp16"), ["int8", "float16"]),
    "unsigned": (pair("uint8", "uint8"), ["uint8", "int8"]),
    "bias length": ({"bias": ones(4)}, ["bias", "(4,)", "(6,)"]),
    "bias matrix": ({"bias": ones(4, 6)}, ["bias", "(4, 6)"]),
    "complex bias": ({"bias": ones(6, dtype="complex64")}, ["bias", "complex64"]),
    "addend shape": ({"addend": ones(2, 4, 6)}, ["addend", "(2, 4, 6)", "(4, 6)"]),
    "epilogue name": ({"epilogue": "tanh"}, ["epilogue", "tanh", "gelu_erf"]),
    "unhashable epilogue": ({"epilogue": ["relu"]}, ["epilogue"]),
    "odd gate": ({"b": ones(64, 7), "epilogue": "swiglu"}, ["swiglu", "7"]),
    "complex activation": ({**COMPLEX, "epilogue": "relu"}, ["relu", "omplex"]),
    "complex alpha": ({"alpha": 1j}, ["alpha"]),
    "precision": ({"precision": "high"}, ["precision", "high", "tf32"]),
    "out shape": ({"out": poisoned((6, 4), "fp16")}, ["out", "(6, 4)", "(4, 6)"]),
    "out_dtype against out": ({"out_dtype": "fp32"}, ["out", "float32", "float16"]),
    "dtype name": ({"out_dtype": "float17"}, ["float17"]),
    "fnuz": ({"out_dtype": ml_dtypes.float8_e4m3fnuz}, ["fnuz"]),
    "int32 from floats": ({"out": poisoned((4, 6), "int32")}, ["int32", "int8"]),
    "int32 by name": ({"out_dtype": "int32"}, ["out_dtype is int32"]),
    "int32 with a factor": (
        {**pair("int8", "int8"), "out": poisoned((4, 6), "int32"), "alpha": 1},
        ["int32"],
    ),
    "scale shape": ({"scale_a": ones(4, 3)}, ["scale_a", "(4, 3)", "(4, 1)"]),
    "flat scale_a": ({"scale_a": ones(4)}, ["scale_a", "(4, 1)"]),
    "flat scale_b": ({"scale_b": ones(64)}, ["scale_b", "(64,)"]),
    "uint8 scale": ({"scale_b": ones(2, 6, dtype="uint8")}, ["scale_b", "view(", "e8m0"]),
    "dq_scale vector": ({"dq_scale": ones(6)}, ["dq_scale", "(6,)"]),
    "alpha vector": ({"alpha": ones(6)}, ["alpha"]),
    "int4 by int4": (pair("int4", "int4"), ["int4", "float16 or bfloat16"]),
    "int4 by float32": (pair("fp32", "uint4"), ["float32", "uint4"]),
    "int4 result": ({"out_dtype": "int4"}, ["out_dtype is int4"]),
    "int4 scale": ({"scale_b": ones(2, 6, dtype="int4")}, ["scale_b is int4", "float"]),
    "groups of 24": ({**INT4, "scale_b": ones(3, 6)}, ["scale_b", "(3, 6)", "64, 128, 256"]),
    "zero point of floats": ({"zero_b": 8}, ["zero_b", "b is float16", "uint4"]),
    "zero point of FP4": ({**pair("fp16", "fp4"), "zero_b": 0}, ["zero_b", "float4_e2m1fn"]),
    "zero point by int8": ({**pair("int8", "int8"), "zero_b": 1}, ["zero_b", "a is int8"]),
    "zero points alone": ({**INT4, "zero_b": ones(2, 6)}, ["zero_b", "(2, 6)", "scale_b"]),
    "zero points' shape": ({**GROUPS, "zero_b": ones(4, 6)}, ["zero_b", "(4, 6)", "(2, 6)"]),
    "complex zero point": ({**INT4, "zero_b": 1j}, ["zero_b", "real"]),
    "complex zero points": (
        {**GROUPS, "zero_b": ones(2, 6, dtype="complex64")},
        ["zero_b is complex64"],
    ),
    "b_dtype name": ({"b_dtype": "int3"}, ["b_dtype is int3", "int4"]),
    "b_dtype too wide": ({"b": ones(64, 3), "b_dtype": "fp32"}, ["b_dtype", "(64, 3)"]),
    "b_dtype of strided bytes": (
        {"b": ones(6, 64, dtype="uint8")[:, ::2].T, "b_dtype": "int4"},
        ["b_dtype is int4", "unit-stride"],
    ),
    "b_dtype of unpacked values": (
        {**pair("fp16", "int8"), "b_dtype": "int4"},
        ["(128, 6)", "values of b_dtype"],
    ),
    "packed bytes without b_dtype": ({"b": ones(6, 32, dtype="uint8").T}, ["(32, 6)", "b_dtype"]),
}


@pytest.mark.parametrize(
    "backend", ["host", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(backend, case):
    changes, words = REFUSALS[case]
    call = {**pair("fp16", "fp16"), "out": poisoned((4, 6), "fp16"), **changes}
    with pytest.raises((lt.ArgumentError, lt.NotSupportedError)) as caught:
        backend.run(call)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value
    assert (call["out"].view(np.uint8) == POISON).all()
    backend.check(**pair("fp16", "fp16"))


@pytest.mark.parametrize("value", [None, "a", [[1.0]], 2.0], ids=repr)
def test_what_is_no_array_is_a_type_error(value):
    with pytest.raises(TypeError, match=r"\bb\b"):
        lt.matmul(ones(1, 1), value)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((2**31, 1), (1, 1)), ((1, 1), (1, 2**31)), ((1, 2**31), (2**31, 1))]
)
def test_sizes_past_the_limit_are_refused_at_once(a_shape, b_shape):
    one = ones(1)
    a, b = (Producer(one, one.ctypes.data, shape, (0, 0), "fp16") for shape in (a_shape, b_shape))
    with pytest.raises(lt.ArgumentError, match="limit"):
        lt.matmul(a, b)


def test_a_read_only_out_is_refused():
    out = ones(2, 2)
    out.flags.writeable = False
    with pytest.raises(lt.ArgumentError, match="read-only"):
        lt.matmul(ones(2, 2), ones(2, 2), out=out)


def test_one_base_class_catches_every_error():
    names = "ArgumentError NotSupportedError CublasError CudaError TuningFileError".split()  # noqa: SIM905
    assert all(issubclass(getattr(lt, name), lt.Error) for name in names)
    assert issubclass(lt.ArgumentError, ValueError)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["a", "b", "bias", "out"])
def test_host_and_device_arrays_do_not_mix(torch, name):
    call = {"a": ones(4, 8), "b": ones(8, 8), "bias": ones(8), "out": ones(4, 8)}
    call = {key: x if key == name else torch.from_numpy(x).cuda() for key, x in call.items()}
    with pytest.raises(lt.ArgumentError, match="host"):
        lt.matmul(**call)


@pytest.mark.gpu
def test_alpha_is_never_read_from_the_device(torch):
    a = torch.ones(8, 8, device="cuda")
    with pytest.raises(lt.ArgumentError, match="dq_scale"):
        lt.matmul(a, a, alpha=a[0, 0])
    assert (lt.matmul(a, a, alpha=np.float32([2]), addend=a, beta=np.float16(3)) == 19).all()


def test_a_misplaced_scale_of_quantize_goes_by_its_own_name():
    held = ones(4, 1)
    scale = Producer(held, held.ctypes.data, (4, 1), (1, 1), "fp16", device=CUDA)
    with pytest.raises(lt.ArgumentError, match=r"^scale is on GPU 0, but x is on the host"):
        lt.quantize(ones(4, 8), "int8", scale=scale)
