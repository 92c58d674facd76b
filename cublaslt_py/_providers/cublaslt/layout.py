"""The gemm step, and the same in cuBLASLt's own, column-major terms."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..._model.dtypes import BFLOAT16, FLOAT32, FP8, INT8, INT32, SINGLES, DType
from ..._model.scales import Scale
from ..._model.steps import ProviderStep
from ..._model.strided import VECTOR_BYTES, Strided, padded_row
from ..._native import constants

_MAX_LEADING_BYTES = 2**31 - 1  # past this, cuBLASLt's Hopper kernels give wrong results


@dataclass(frozen=True, repr=False)
class Gemm(ProviderStep):
    """One cublasLtMatmul. Scales among its terms are applied through the other fields."""

    precision: str = "default"
    out_multiplier: Strided | None = None


class Matrix(NamedTuple):
    """Column-major, as native/core/lt_matmul.h takes it."""

    cuda_type: int
    rows: int
    columns: int
    leading: int
    batch_stride: int
    alignment: int


@dataclass(frozen=True)
class Call:
    compute_type: int
    scale_type: int
    attributes: dict[int, int]  # by cublasLtMatmulDescAttributes_t
    pointers: dict[int, Strided]  # the same
    matrices: tuple[Matrix, Matrix, Matrix, Matrix]  # A, B, C, D
    arrays: list[Strided | None]  # A, B, C, D and then the pointers
    batches: int
    longest_row_bytes: int

    def with_rows(self, m: int) -> tuple[Matrix, ...]:
        """The matrices for another M, if the rows of `a` and of `out` are dense."""
        first, *others = self.matrices
        return first, *[Matrix(x[0], x[1], m, x[3], x[4], x[5]) for x in others]


@functools.lru_cache(256)  # a plan asks many times
def row_major(array: Strided) -> Matrix | None:
    """The array's transpose as cuBLASLt sees it, if its rows are dense and evenly spaced."""
    flat = array.flattened(3)
    if flat is None or flat.dtype.cuda is None:
        return None
    *batch_strides, leading, step = flat.strides
    batch_stride, itemsize = sum(batch_strides), flat.dtype.itemsize
    if flat.rows == 1:
        leading = padded_row(flat.columns, flat.dtype)
    if (step != 1 and flat.columns > 1) or leading < flat.columns or batch_stride < 0:
        return None
    if leading * itemsize > _MAX_LEADING_BYTES and leading >= flat.columns + VECTOR_BYTES:
        return None  # a copy brings the rows closer
    alignment = math.gcd(flat.alignment, leading * itemsize, batch_stride * itemsize)
    return Matrix(flat.dtype.cuda, flat.columns, flat.rows, leading, batch_stride, alignment)


def is_row_major(array: Strided, alignment: int) -> bool:
    matrix = row_major(array)
    return matrix is not None and matrix.alignment >= max(alignment, array.dtype.itemsize)


def accumulator(operands: DType) -> DType:
    if operands is INT8:
        return INT32
    return operands if operands.bits >= 64 else FLOAT32


def column_major(step: Gemm) -> Call:
    """Row-major out is column-major out.T, which is b @ a.T: so b is cuBLASLt's A, and a its B.

    This is the one place where they swap, and their scales with them. It also puts the bias,
    which cuBLASLt adds along D's rows, along out's columns.
    """
    terms = step.terms
    first, first_is_k_major = _operand(step.b)
    second, second_is_k_major = _operand(step.a)
    attributes = {
        "TRANSA": constants["CUBLAS_OP_T" if first_is_k_major else "CUBLAS_OP_N"],
        "TRANSB": constants["CUBLAS_OP_N" if second_is_k_major else "CUBLAS_OP_T"],
    }
    pointers = {}
    epilogue = "_".join(filter(None, (terms.epilogue, terms.bias and "bias"))) or "default"
    attributes["EPILOGUE"] = constants[f"CUBLASLT_EPILOGUE_{epilogue.upper()}"]
    if terms.bias:
        pointers["BIAS_POINTER"] = terms.bias
        if step.a.dtype in FP8:
            attributes["BIAS_DATA_TYPE"] = _cuda(terms.bias.dtype)
    for name, scale in (("A", step.scale_b), ("B", step.scale_a)):
        if scale:
            pointers[f"{name}_SCALE_POINTER"] = scale.values
            if mode := _scale_mode(scale):
                attributes[f"{name}_SCALE_MODE"] = mode
    if step.out_multiplier:
        pointers["D_SCALE_POINTER"] = step.out_multiplier
    has_blocks = step.scale_a and not step.scale_a.per_row
    if step.precision == "fast" and step.a.dtype in FP8 and not has_blocks:
        attributes["FAST_ACCUM"] = 1

    c_array: Strided | None = terms.addend or step.out
    c, d = row_major(terms.addend or step.out), row_major(step.out)
    assert c and d
    if step.out.dtype in FP8:  # C is never FP8, and is not read
        c, c_array = d._replace(cuda_type=_cuda(terms.bias.dtype if terms.bias else BFLOAT16)), None
    pairs = (first, step.b), (second, step.a), (c, step.out), (d, step.out)
    return Call(
        compute_type=constants[f"CUBLAS_COMPUTE_{_compute_type(step)}"],
        scale_type=_cuda(accumulator(step.a.dtype)),
        attributes={constants[f"CUBLASLT_MATMUL_DESC_{k}"]: v for k, v in attributes.items()},
        pointers={constants[f"CUBLASLT_MATMUL_DESC_{k}"]: v for k, v in pointers.items()},
        matrices=(first, second, c, d),
        arrays=[step.b, step.a, c_array, step.out, *pointers.values()],
        batches=math.prod(step.out.batch),
        longest_row_bytes=max(matrix.leading * x.dtype.itemsize for matrix, x in pairs),
    )


def _operand(array: Strided) -> tuple[Matrix, bool]:
    """The better aligned of the ways to read it, and whether that is by rows."""
    by_rows = row_major(array)
    if by_rows and by_rows.alignment >= VECTOR_BYTES:
        return by_rows, True
    by_columns = row_major(array.transposed())
    if by_columns and (not by_rows or by_columns.alignment > by_rows.alignment):
        return by_columns, False
    assert by_rows, f"the planner left {array} in a layout that cuBLASLt cannot read"
    return by_rows, True


def _cuda(dtype: DType) -> int:
    assert dtype.cuda is not None
    return dtype.cuda


def _scale_mode(scale: Scale) -> int | None:
    mode = {(1, 128): "VEC128", (128, 128): "BLK128x128"}.get(scale.block)
    mode = mode or ("OUTER_VEC" if scale.block[0] == 1 else None)
    return constants[f"CUBLASLT_MATMUL_MATRIX_SCALE_{mode}_32F"] if mode else None


def _compute_type(step: Gemm) -> str:
    if step.a.dtype in SINGLES:
        return "32F" if step.precision == "default" else "32F_FAST_TF32"
    return "32I" if step.a.dtype is INT8 else "64F" if step.a.dtype.bits >= 64 else "32F"
