"""The one table of element types: their names, DLPack codes and cudaDataType."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from .._errors import ArgumentError
from .._native import constants


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str  # NumPy's or ml_dtypes'
    bits: int  # where 4, two values share a byte, the first in its low half
    code: int  # DLDataTypeCode
    cuda: int | None  # cudaDataType
    largest: float | None  # where results saturate, for the types that do

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @cached_property
    def kernel_name(self) -> str:
        """CUDA's own int4 and uint4 are vectors."""
        return f"{self.name}_t" if self in (INT4, UINT4) else self.name

    @cached_property
    def itemsize(self) -> int:
        return max(self.bits // 8, 1)

    @cached_property
    def is_complex(self) -> bool:
        return self.name.startswith("complex")

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.name

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.name

    @cached_property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        least = 0 if self.name.startswith("u") else -(1 << self.bits - 1)
        return least, least + (1 << self.bits) - 1


_BY_NAME: dict[str, DType] = {}


def _add(name: str, bits: int, code: str, cuda: str = "", largest: float | None = None) -> DType:
    _BY_NAME[name] = DType(name, bits, constants[code], constants[cuda] if cuda else None, largest)
    return _BY_NAME[name]


FLOAT16 = _add("float16", 16, "kDLFloat", "CUDA_R_16F")
BFLOAT16 = _add("bfloat16", 16, "kDLBfloat", "CUDA_R_16BF")
FLOAT32 = _add("float32", 32, "kDLFloat", "CUDA_R_32F")
FLOAT64 = _add("float64", 64, "kDLFloat", "CUDA_R_64F")
COMPLEX64 = _add("complex64", 64, "kDLComplex", "CUDA_C_32F")
COMPLEX128 = _add("complex128", 128, "kDLComplex", "CUDA_C_64F")
INT8 = _add("int8", 8, "kDLInt", "CUDA_R_8I", largest=127)
INT32 = _add("int32", 32, "kDLInt", "CUDA_R_32I")
UINT8 = _add("uint8", 8, "kDLUInt", "CUDA_R_8U")
_add("uint32", 32, "kDLUInt", "CUDA_R_32U")
E4M3 = _add("float8_e4m3fn", 8, "kDLFloat8_e4m3fn", "CUDA_R_8F_E4M3", largest=448)
E5M2 = _add("float8_e5m2", 8, "kDLFloat8_e5m2", "CUDA_R_8F_E5M2", largest=57344)
E8M0 = _add("float8_e8m0fnu", 8, "kDLFloat8_e8m0fnu", "CUDA_R_8F_UE8M0")
FP4 = _add("float4_e2m1fn", 4, "kDLFloat4_e2m1fn", "CUDA_R_4F_E2M1")
INT4 = _add("int4", 4, "kDLInt")
UINT4 = _add("uint4", 4, "kDLUInt")
INT64 = _add("int64", 64, "kDLInt")
# These serve only as a bias, an addend or a zero point, which the kernels convert.
_add("int16", 16, "kDLInt")
_add("uint16", 16, "kDLUInt")
_add("uint64", 64, "kDLUInt")

HALVES = (FLOAT16, BFLOAT16)
SINGLES = (FLOAT32, COMPLEX64)  # which tensor cores round to TF32
FLOATS = (*HALVES, FLOAT32, FLOAT64)
COMPLEXES = (COMPLEX64, COMPLEX128)
FP8 = (E4M3, E5M2)
INTEGERS = (INT8, UINT8, INT4, UINT4)  # the weights that may have a zero point

_BY_CODE = {(dtype.code, dtype.bits): dtype for dtype in _BY_NAME.values()}
_SHORT_FORMS = {
    "fp16": FLOAT16,
    "bf16": BFLOAT16,
    "fp32": FLOAT32,
    "fp64": FLOAT64,
    "fp8": E4M3,
    "e4m3": E4M3,
    "e5m2": E5M2,
    "e8m0": E8M0,
    "fp4": FP4,
    "float4_e2m1fn_x2": FP4,
}
_REFUSED_CODES = {
    constants["kDLBool"]: "bool",
    constants["kDLFloat8_e4m3fnuz"]: "float8_e4m3fnuz",
    constants["kDLFloat8_e5m2fnuz"]: "float8_e5m2fnuz",
    constants["kDLFloat8_e4m3b11fnuz"]: "float8_e4m3b11fnuz",
}


def _unknown(argument: str, name: str) -> ArgumentError:
    if name.endswith("fnuz"):
        return ArgumentError(
            f"{argument} is {name}, which NVIDIA GPUs do not have. "
            "Convert the values to float8_e4m3fn or float8_e5m2."
        )
    return ArgumentError(f"{argument} is {name}; the types are {', '.join(_BY_NAME)}.")


def parse(given: Any, argument: str) -> DType:
    """The type meant by a name, or by a NumPy, ml_dtypes, torch or JAX dtype."""
    if isinstance(given, type):
        name = "float64" if given is float else given.__name__
    else:
        name = str(given).removeprefix("torch.")
    dtype = _BY_NAME.get(name) or _SHORT_FORMS.get(name)
    if dtype is None:
        raise _unknown(argument, name)
    return dtype


def from_dlpack(described: tuple[int, int, int], argument: str) -> DType:
    code, bits, lanes = described
    dtype = _BY_CODE.get((code, bits))
    if dtype is None or (lanes != 1 and (bits, lanes) != (4, 2)):
        raise _unknown(argument, _REFUSED_CODES.get(code, f"DLPack type {described}"))
    return dtype
