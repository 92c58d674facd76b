"""quantize in NumPy."""

from collections.abc import Mapping

import numpy as np

from ..._model.dtypes import FLOAT64
from ..._model.scales import Scale
from ..values import Reader, Values, rounded, spread
from .arguments import Quantization


def evaluate(problem: Quantization, read: Reader, numbers: Mapping[str, complex]) -> list[Values]:
    """q, and the scale unless it was given. In the precision that the kernels use."""
    x, scale = read(problem.x), problem.scale
    x = x if problem.x.dtype is FLOAT64 else x.astype(np.float32)
    with np.errstate(all="ignore"):
        if scale is None:
            return [rounded(x / x.dtype.type(numbers["scale"].real), problem.out.dtype)]
        values = _dynamic_scale(problem, scale, x) if problem.dynamic else read(scale.values)
        divisors = spread(np.broadcast_to(values, scale.values.shape), scale, problem.x)
        q = rounded(x / divisors.astype(x.dtype), problem.out.dtype)
    return [q, values] if problem.dynamic else [q]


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
