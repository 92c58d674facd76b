"""How far a right result may be from the formula's."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .._model.dtypes import FP8, INT32
from .._model.problem import Problem

_LEAST_REMAINDER = 1e-5  # that a float32 sum near 1 resolves


def is_close(problem: Problem, sampled: NDArray[Any], exact: NDArray[Any]) -> bool:
    out = problem.out.dtype
    if out is INT32:
        return bool((sampled == exact.astype(np.int64).astype(np.int32)).all())
    size = abs(exact)
    bound = _summing_error(problem) * (size + np.sqrt(np.mean(size**2)))
    got = sampled.astype(exact.dtype)
    if out.is_float:
        limits = ml_dtypes.finfo(out.numpy)
        bound += float(limits.eps) * (size + float(limits.smallest_normal))
        got, exact = (np.clip(x, float(limits.min), float(limits.max)) for x in (got, exact))
    elif not out.is_complex:
        bound, exact = bound + 1, np.clip(exact, -128, 127)
    return bool((abs(got - exact) <= bound).all())


def was_rounded_early(cancelled: NDArray[Any], exact: NDArray[Any]) -> bool:
    """A sum that is rounded before the term that cancels it leaves exactly nothing."""
    left = cancelled.astype(exact.dtype)[abs(exact) > _LEAST_REMAINDER]
    return len(left) >= 4 and bool(np.mean(left == 0) > 0.5)


def _summing_error(problem: Problem) -> float:
    """A generous share of a result's size. One missing term in 100,000 is still more than this."""
    a, out = problem.a.dtype, problem.out.dtype
    if a in FP8 and problem.precision == "fast":
        return 1e-1
    if a.bits < 32 or out.bits < 32 or problem.precision != "default":
        return 1e-2
    doubles = all(dtype.name in ("float64", "complex128") for dtype in (a, out))
    return 1e-9 if doubles else 1e-3
