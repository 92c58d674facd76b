"""What is particular to NumPy and CuPy arrays and to views, on the host and on the GPU."""

import ml_dtypes
import numpy as np
import pytest
from support.backends import Host
from support.inputs import DTYPES
from support.processes import run_python

import cublaslt_py as lt

A = np.arange(12, dtype=np.float32).reshape(3, 4)
B = np.arange(20, dtype=np.float32).reshape(4, 5)


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        ("bf16", {}, "bf16"),
        ("e4m3", {}, "bf16"),
        ("fp4", {}, "bf16"),
        ("int8", {}, "int32"),
        ("int8", {"alpha": 1}, "fp32"),
        ("int8", {"epilogue": "relu"}, "fp32"),
        ("fp16", {"out_dtype": "float32"}, "fp32"),
        ("fp16", {"out_dtype": np.dtype("float32")}, "fp32"),
        ("fp16", {"out_dtype": ml_dtypes.bfloat16}, "bf16"),
    ],
    ids=str,
)
def test_numpy_results(inputs, dtype, options, expected):
    a, b = inputs.values((24, 32), dtype), inputs.values((16, 32), dtype)
    result = lt.linear(a, b, **options)
    assert type(result) is np.ndarray
    assert (result.dtype, result.flags.c_contiguous) == (DTYPES[expected], True)
    out = Host().check(a, b, transpose_b=True, **{**options, "out_dtype": expected})
    assert result.tobytes() == out.tobytes()


def test_a_single_host_row_keeps_its_row_scale(inputs):
    weight = inputs.values((32, 8), "int8")
    for m in (1, 2):
        x, scale = inputs.values((m, 32), "int8"), inputs.scales((m, 1))
        problem = lt.plan(x, weight, scale_a=scale, batch_invariant=True).problem
        assert problem.scale_a.per_row
        assert not problem.host_factor
        Host().check(x, weight, scale_a=scale)


def test_without_a_gpu_one_warning_says_so():
    code = (
        "import cublaslt_py as lt, numpy as np\n" + "print(lt.matmul(np.ones(2), np.ones(2)))\n" * 2
    )
    finished = run_python("-Walways", "-c", code, CUDA_VISIBLE_DEVICES="")
    assert finished.stdout.split() == ["2.0", "2.0"], finished.stderr
    assert finished.stderr.count("NoGpuWarning") == 1
    assert "<string>:2" in finished.stderr, "the warning points at the caller"


@pytest.mark.gpu
def test_cupy_results(cupy):
    a, b = cupy.asarray(A), cupy.asarray(B)
    result = lt.matmul(a[::-1], b[:, ::-1])
    assert type(result) is cupy.ndarray
    assert np.array_equal(result.get(), A[::-1] @ B[:, ::-1])


@pytest.mark.gpu
def test_a_type_that_cupy_lacks_comes_back_as_a_tensor_that_remembers_cupy(cupy):
    a = cupy.asarray(np.eye(32, dtype=np.float16))
    narrow = lt.matmul(a, a, out_dtype="e4m3")
    assert isinstance(narrow, lt.Tensor)
    result = lt.matmul(narrow, narrow, out_dtype="fp16")
    assert type(result) is cupy.ndarray
    assert np.array_equal(result.get(), np.eye(32))


def test_view_shares_the_bytes_and_keeps_them_alive(torch, device):
    raw = torch.zeros(2, 8, dtype=torch.uint8, device=device)
    tensor = lt.view(raw, "e8m0")
    raw.fill_(128)
    del raw
    assert isinstance(tensor, lt.Tensor)
    assert tensor.shape == (2, 8)
    assert tensor.numpy().dtype == DTYPES["e8m0"]
    assert (tensor.numpy().astype("f") == 2).all()
    assert tensor.__dlpack_device__()[0] == {"cpu": 1, "cuda": 2}[device]
    assert torch.from_dlpack(lt.view(tensor, "uint8")).tolist() == [[128] * 8] * 2


def test_view_rescales_the_unit_stride_axis():
    raw = np.array([[0x21, 0xF3]], np.uint8)
    assert lt.view(raw, "fp4").numpy().astype("f").tolist() == [[0.5, 1, 1.5, -6]]
    assert np.array_equal(np.from_dlpack(lt.view(raw, "fp16")), raw.view(np.float16))
    assert lt.view(np.zeros((6, 4), np.uint8).T, "fp4").shape == (8, 6)
    for unfit in (np.zeros((2, 3), np.uint8), np.zeros((2, 8), np.uint8)[:, ::2]):
        with pytest.raises(lt.ArgumentError):
            lt.view(unfit, "fp16")


@pytest.mark.parametrize(
    ("stored", "dtype", "shape"),
    [
        (np.zeros((6, 1), np.uint8), "fp4", (6, 2)),
        (np.zeros((3, 6, 1), np.int32), "int4", (3, 6, 8)),
        (np.zeros((6, 4), np.uint8)[:, :1], "fp4", (6, 2)),
        (np.zeros((1, 1), np.uint8), "fp4", (1, 2)),
        (np.zeros((1, 6), np.uint8), "fp4", (1, 12)),
        (np.zeros((1, 6), np.uint8).T, "fp4", (12, 1)),
        (np.zeros((6, 1), np.uint8), "fp16", (3, 1)),
    ],
)
def test_view_beside_an_axis_of_one_element(stored, dtype, shape):
    assert lt.view(stored, dtype).shape == shape


def test_weights_of_one_byte_a_row(torch, device):
    packed = torch.tensor([[0x21], [0x72], [0x04]], dtype=torch.uint8, device=device)
    x = torch.tensor([[1, 10]], dtype=torch.bfloat16, device=device)
    assert lt.linear(x, packed, b_dtype="fp4").tolist() == [[10.5, 61, 2]]
    assert lt.linear(x, packed.view(torch.float4_e2m1fn_x2)).tolist() == [[10.5, 61, 2]]
