"""cublasLtMatmul in NumPy: it reads raw column-major memory and asserts the library's rules."""

import numpy as np

from cublaslt_py._native import constants
from support.inputs import DTYPES, FP8
from support.reference import activate, narrow, widen

CUDA_TYPES = {
    constants[f"CUDA_{cuda}"]: name
    for cuda, name in {
        "R_16F": "fp16",
        "R_16BF": "bf16",
        "R_32F": "fp32",
        "R_64F": "fp64",
        "C_32F": "complex64",
        "C_64F": "complex128",
        "R_8I": "int8",
        "R_32I": "int32",
        "R_8F_E4M3": "e4m3",
        "R_8F_E5M2": "e5m2",
    }.items()
}
FROM_FP8 = ("bf16", "fp16", "fp32")
# The types of A and B: those of D, then the compute types and the type of alpha.
PRODUCTS = {
    ("fp16", "fp16"): (("fp16", "fp32"), ("32F",), "fp32"),
    ("bf16", "bf16"): (("bf16", "fp32"), ("32F",), "fp32"),
    ("fp32", "fp32"): (("fp32",), ("32F", "32F_FAST_TF32"), "fp32"),
    ("fp64", "fp64"): (("fp64",), ("64F",), "fp64"),
    ("complex64", "complex64"): (("complex64",), ("32F", "32F_FAST_TF32"), "complex64"),
    ("complex128", "complex128"): (("complex128",), ("64F",), "complex128"),
    ("int8", "int8"): (("int32",), ("32I",), "int32"),
    ("e4m3", "e4m3"): ((*FROM_FP8, "e4m3"), ("32F",), "fp32"),
    ("e4m3", "e5m2"): (FROM_FP8, ("32F",), "fp32"),
    ("e5m2", "e4m3"): (FROM_FP8, ("32F",), "fp32"),
}


def _name(value, prefix):
    names = [name for name in constants if name.startswith(prefix) and constants[name] == value]
    return names[0].removeprefix(prefix)


def _as_tf32(values):
    """Rounded to 11 significant bits, as tensor cores take float32."""
    if np.iscomplexobj(values):
        return _as_tf32(values.real) + 1j * _as_tf32(values.imag)
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


class Matmul:
    """D = epilogue(alpha * op(A) @ op(B) + beta * C + bias), with m the rows of D."""

    def __init__(self, call, memory, card):
        self.call, self.memory, self.card = call, memory, card
        self.types = [CUDA_TYPES[matrix.cuda_type] for matrix in call.matrices]
        self.attributes = {
            _name(key, "CUBLASLT_MATMUL_DESC_"): value for key, value in call.attributes.items()
        }
        self.pointers = {
            _name(key, "CUBLASLT_MATMUL_DESC_").removesuffix("_POINTER"): (array.slot, array.offset)
            for key, array in zip(call.pointers, call.arrays[4:], strict=True)
        }
        self.transposed = [self.attributes[f"TRANS{x}"] == constants["CUBLAS_OP_T"] for x in "AB"]
        self.epilogue = _name(self.attributes["EPILOGUE"], "CUBLASLT_EPILOGUE_").lower().split("_")
        self.modes = {
            x: _name(self.attributes[f"{x}_SCALE_MODE"], "CUBLASLT_MATMUL_MATRIX_SCALE_")
            for x in "AB"
            if f"{x}_SCALE_MODE" in self.attributes
        }

    def run(self, alpha, beta):
        self._check_rules(alpha, beta)
        a, b, d = self._matrix(0), self._matrix(1), self._matrix(3)
        assert not np.shares_memory(d, a)
        assert not np.shares_memory(d, b)
        a = widen(a.swapaxes(1, 2) if self.transposed[0] else a)  # (batches, m, k)
        b = widen(b if self.transposed[1] else b.swapaxes(1, 2))  # (batches, n, k)
        if self.call.compute_type == constants["CUBLAS_COMPUTE_32F_FAST_TF32"]:
            a, b = _as_tf32(a), _as_tf32(b)
        assert (a.shape[1], b.shape[1], a.shape[2]) == (*d.shape[1:], b.shape[2])
        x = alpha * (self._scaled(a, "A") @ self._scaled(b, "B").swapaxes(1, 2))
        if beta != 0:
            c = self._matrix(2)
            assert c.shape == d.shape
            if np.shares_memory(c, d):
                assert (c.ctypes.data, c.strides) == (d.ctypes.data, d.strides)
                assert self.call.matrices[2][:4] == self.call.matrices[3][:4]
            x = x + beta * widen(c)
        if "bias" in self.epilogue:
            x = x + self._vector("BIAS", self._bias_type(), (d.shape[1], 1), (1, 0))
        if self.epilogue[0] in ("relu", "gelu"):
            x = activate(x, self.epilogue[0])
        if "D_SCALE" in self.pointers:
            x = x * self._vector("D_SCALE", "fp32", (), ())
        d[...] = narrow(x, self.types[3])

    def _matrix(self, index):
        matrix, array = self.call.matrices[index], self.call.arrays[index]
        reference = array.slot, array.offset
        size = DTYPES[self.types[index]].itemsize
        batch_stride = matrix.batch_stride if self.call.batches > 1 else 0
        # The heuristic is told this alignment, and picks kernels that rely on it.
        for distance in (
            self.memory.offset(*reference),
            matrix.leading * size,
            batch_stride * size,
        ):
            assert distance % matrix.alignment == 0
        assert matrix.alignment >= size
        assert 0 < matrix.rows <= matrix.leading < 2**31 // size
        assert matrix.columns > 0
        assert batch_stride >= 0
        shape = (self.call.batches, matrix.rows, matrix.columns)
        strides = (batch_stride, 1, matrix.leading)
        return self.memory.view(*reference, self.types[index], shape, strides)

    def _vector(self, name, dtype, shape, strides):
        assert self.memory.offset(*self.pointers[name]) % 16 == 0, f"{name} needs 16 bytes"
        return widen(self.memory.view(*self.pointers[name], dtype, shape, strides))

    def _scaled(self, operand, which):
        if f"{which}_SCALE" not in self.pointers:
            return operand
        _, outer, k = operand.shape
        k_blocks = -(-k // 128)
        (rows, columns), strides = {
            None: ((outer, k), (0, 0)),
            "OUTER_VEC_32F": ((1, k), (1, 0)),
            "VEC128_32F": ((1, 128), (1, outer)),
            "BLK128x128_32F": ((128, 128), (k_blocks + -k_blocks % 4, 1)),
        }[self.modes.get(which)]
        assert self.modes.get(which) != "VEC128_32F" or outer % 4 == 0
        shape = (-(-outer // rows), -(-k // columns))
        scales = self._vector(f"{which}_SCALE", "fp32", shape, strides)
        return operand * scales[np.ix_(np.arange(outer) // rows, np.arange(k) // columns)]

    def _bias_type(self):
        c_type, d_type = self.types[2:]
        needed = d_type
        if self.types[0] in FP8:
            needed = "bf16" if c_type == "fp32" else c_type
        assert CUDA_TYPES.get(self.attributes.get("BIAS_DATA_TYPE"), needed) == needed
        return needed

    def _check_rules(self, alpha, beta):
        a_type, b_type, c_type, d_type = self.types
        d_types, compute_types, scale_type = PRODUCTS[a_type, b_type]
        assert d_type in d_types
        assert c_type in (("bf16", "fp16") if d_type in FP8 else (d_type,))
        assert _name(self.call.compute_type, "CUBLAS_COMPUTE_") in compute_types
        assert CUDA_TYPES[self.call.scale_type] == scale_type
        assert ("bias" in self.epilogue) == ("BIAS" in self.pointers)
        if a_type == "int8" or "complex" in a_type:
            assert self.epilogue == ["default"]
        if a_type == "int8":
            assert {alpha, beta} <= {0, 1}
            self._check_tensor_core_layout(4)
        if a_type in FP8:
            self._check_fp8_rules()
        else:
            assert set(self.pointers) <= {"BIAS"}
            assert not self.modes

    def _check_tensor_core_layout(self, multiple):
        assert self.transposed == [True, False]
        for matrix, dtype in zip(self.call.matrices, self.types, strict=True):
            assert matrix.rows * DTYPES[dtype].itemsize % multiple == 0
            assert matrix.alignment >= multiple

    def _check_fp8_rules(self):
        assert self.card.capability >= (8, 9)
        self._check_tensor_core_layout(16)
        assert "D_SCALE" not in self.pointers or self.types[3] in FP8
        if self.modes:
            assert self.card.capability == (9, 0)
            assert self.card.cublas_version >= 120900
            assert self.call.batches == 1
            assert self.types[3] not in FP8
            assert sorted(self.modes.values()) in (
                ["OUTER_VEC_32F", "OUTER_VEC_32F"],
                ["VEC128_32F", "VEC128_32F"],
                ["BLK128x128_32F", "VEC128_32F"],
            )
