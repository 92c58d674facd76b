"""The formula in NumPy, for machines with no GPU and for checking algorithms."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._dtypes import COMPLEX128, FLOAT64, INT8, INT32, DType
from ._planning.problem import GATED_EPILOGUES, Problem
from ._planning.quantization import Quantization
from ._planning.scales import Scale
from ._planning.strided import Slot, Strided

Values = NDArray[Any]
Reader = Callable[[Strided], Values]  # the elements that a layout describes


def _gelu(x: Values) -> Values:
    return _times_sigmoid(x, math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _times_sigmoid(x: Values, y: Values) -> Values:
    return np.asarray(x / (1 + np.exp(-y)))


_ACTIVATIONS: dict[str | None, Callable[[Values], Values]] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "geglu": _gelu,
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)),
    "silu": lambda x: _times_sigmoid(x, x),
    "swiglu": lambda x: _times_sigmoid(x, x),
}


def activate(x: Values, epilogue: str | None) -> Values:
    if epilogue not in GATED_EPILOGUES:
        return _ACTIVATIONS[epilogue](x)
    first, second = np.split(x, 2, axis=-1)
    return np.asarray(_ACTIVATIONS[epilogue](first) * second)


def evaluate(problem: Problem, read: Reader, numbers: Mapping[Slot, complex]) -> Values:
    """The result in double precision, then rounded. `numbers` has the factors on the host."""
    wide = (COMPLEX128 if problem.a.dtype.is_complex else FLOAT64).numpy

    def operand(array: Strided, scale: Scale | None) -> Values:
        if not any(array.strides[:-2]) and not scale and array.size:
            array = array.first_matrix()  # numpy.matmul broadcasts it without a copy
        values = read(array).astype(wide)
        return values * _spread(read(scale.values), scale, array) if scale else values

    with np.errstate(all="ignore"):
        a, b = operand(problem.a, problem.scale_a), operand(problem.b, problem.scale_b)
        result = a @ b.swapaxes(-1, -2)
        for slot in (Slot.alpha, Slot.scale_a, Slot.scale_b, Slot.dq_scale):
            result = result * numbers[slot] if slot in numbers else result
        if problem.dq_scale:
            result = result * read(problem.dq_scale).astype(float)
        if problem.addend:
            result = result + numbers.get(Slot.beta, 1) * read(problem.addend).astype(wide)
        if problem.bias:
            result = result + read(problem.bias).astype(wide)
        result = activate(result, problem.epilogue)
        if problem.scale_out:
            result = result / read(problem.scale_out).astype(float)
        if Slot.scale_out in numbers:
            result = result / numbers[Slot.scale_out]
        return np.broadcast_to(rounded(result, problem.out.dtype), problem.out.shape)


def quantize(problem: Quantization, read: Reader, numbers: Mapping[Slot, complex]) -> list[Values]:
    """q, and the scale unless it was given. In the precision that the kernels use."""
    x, scale = read(problem.x), problem.scale
    x = x if problem.x.dtype is FLOAT64 else x.astype(np.float32)
    with np.errstate(all="ignore"):
        if scale is None:
            return [rounded(x / x.dtype.type(numbers[Slot.scale_out].real), problem.out.dtype)]
        values = _dynamic_scale(problem, scale, x) if problem.dynamic else read(scale.values)
        spread = _spread(np.broadcast_to(values, scale.values.shape), scale, problem.x)
        q = rounded(x / spread.astype(x.dtype), problem.out.dtype)
    return [q, values] if problem.dynamic else [q]


def rounded(values: Values, dtype: DType) -> Values:
    if dtype.largest:
        values = np.clip(values, -128 if dtype is INT8 else -dtype.largest, dtype.largest)
    if dtype in (INT8, INT32):
        values = np.rint(np.nan_to_num(values)).astype(np.int64)
    return values.astype(dtype.numpy)


def _spread(values: Values, scale: Scale, operand: Strided) -> Values:
    rows, columns = np.arange(operand.rows), np.arange(operand.columns)
    return values.astype(float)[..., rows[:, None] // scale.block[0], columns // scale.block[1]]


def _dynamic_scale(problem: Quantization, scale: Scale, x: Values) -> Values:
    largest = np.abs(x).astype(np.float32)
    if not x.size:
        largest = np.zeros(problem.results[1].shape, np.float32)
    elif not problem.results[1].shape:
        largest = np.asarray(largest.max())
    else:
        for axis, block in zip((-2, -1), scale.block, strict=True):
            largest = np.maximum.reduceat(largest, np.arange(0, x.shape[axis], block), axis)
    values = largest / np.float32(problem.out.dtype.largest)
    return np.where(values == 0, np.float32(1), values)
