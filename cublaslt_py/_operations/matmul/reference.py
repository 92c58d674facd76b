"""The formula in NumPy, for machines with no GPU and for checking algorithms."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..._model.dtypes import COMPLEX128, FLOAT64
from ..._model.problem import GATES, Problem
from ..._model.scales import Scale, Zero
from ..._model.strided import Strided
from ..values import Reader, Values, rounded, spread


def _gelu(x: Values) -> Values:
    return _times_sigmoid(x, math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


def _times_sigmoid(x: Values, y: Values) -> Values:
    return np.asarray(x / (1 + np.exp(-y)))


_ACTIVATIONS: dict[str, Callable[[Values], Values]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)),
    "silu": lambda x: _times_sigmoid(x, x),
}


def after_product(
    problem: Problem, x: Values, read: Reader, numbers: Mapping[str, complex]
) -> Values:
    """The rest of the formula, unrounded. A host number that is not in `numbers` is 1."""
    factors = problem.host_factor, problem.beta, problem.host_scale_out
    factor, beta, divisor = (math.prod(numbers.get(slot, 1) for slot in each) for each in factors)
    x = x * factor if problem.host_factor else x
    if problem.dq_scale:
        x = x * read(problem.dq_scale).real
    if problem.addend:
        x = x + beta * read(problem.addend)
    if problem.bias:
        x = x + read(problem.bias)
    if problem.epilogue in GATES:
        gate, x = np.split(x, 2, axis=-1)
        x = _ACTIVATIONS[GATES[problem.epilogue]](gate) * x
    elif problem.epilogue:
        x = _ACTIVATIONS[problem.epilogue](x)
    if problem.scale_out:
        x = x / read(problem.scale_out).real
    return x / divisor if problem.host_scale_out else x


def wide_type(problem: Problem) -> np.dtype[Any]:
    return (COMPLEX128 if problem.a.dtype.is_complex else FLOAT64).numpy


def real_values(
    stored: Values,
    operand: Strided,
    scale: Scale | None,
    zero: Zero | None,
    read: Reader,
    numbers: Mapping[str, complex],
) -> Values:
    if zero and zero.array:
        stored = stored - spread(read(zero.array.values).real, zero.array, operand)
    elif zero:
        stored = stored - numbers[zero.host[0]]
    return stored * spread(read(scale.values).real, scale, operand) if scale else stored


def evaluate(problem: Problem, read: Reader, numbers: Mapping[str, complex]) -> list[Values]:
    """The result in double precision, then rounded. `numbers` has the factors on the host."""

    def widened(array: Strided) -> Values:
        return read(array).astype(wide_type(problem))

    def operand(array: Strided, scale: Scale | None, zero: Zero | None = None) -> Values:
        shared = array.size and not any(array.strides[:-2])  # so broadcast without a copy
        stored = widened(array.first_matrix() if shared else array)
        return real_values(stored, array, scale, zero, read, numbers)

    with np.errstate(all="ignore"):
        a = operand(problem.a, problem.scale_a)
        b = operand(problem.b, problem.scale_b, problem.zero_b)
        result = after_product(problem, a @ b.swapaxes(-1, -2), widened, numbers)
        return [np.broadcast_to(rounded(result, problem.out.dtype), problem.out.shape)]
