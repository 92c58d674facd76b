"""The experts' formula in NumPy."""

import functools
from collections.abc import Mapping

import numpy as np

from ..._model.experts import ExpertProblem
from ..._model.strided import Strided
from ..matmul.reference import after_product, real_values, wide_type
from ..values import Reader, Values, rounded


def experts_of(problem: ExpertProblem, indices: Values) -> Values:
    """Each pair's, as (T, S). A row past the last group gets E."""
    if not problem.grouped:
        return indices[..., 0]
    ends = np.maximum.accumulate(indices[0])
    return np.searchsorted(ends, np.arange(problem.m), side="right")[:, None]


def evaluate(problem: ExpertProblem, read: Reader, numbers: Mapping[str, complex]) -> list[Values]:
    """The result in double precision, then rounded."""
    read, wide = functools.cache(read), wide_type(problem)
    chosen = experts_of(problem, read(problem.indices))
    routed = (chosen >= 0) & (chosen < problem.experts)

    def rows_of(expert: int, x: Values) -> Values:
        def own(array: Strided) -> Values:
            return (read(array)[expert] if array.batch else read(array)).astype(wide)

        b = real_values(own(problem.b), problem.b, problem.scale_b, problem.zero_b, own, numbers)
        return after_product(problem, x @ b.T, own, numbers)

    with np.errstate(all="ignore"):
        a = real_values(read(problem.a).astype(wide), problem.a, problem.scale_a, None, read, {})
        a = np.broadcast_to(a, (*chosen.shape, problem.k))
        result = np.zeros((*chosen.shape, problem.out.columns), wide)
        for expert in np.unique(chosen[routed]):
            result[chosen == expert] = rows_of(expert, a[chosen == expert])
        if problem.combine:
            weights = np.where(routed[..., None], read(problem.combine).astype(float), 0)
            result = (weights * result).sum(1, keepdims=True)
        return [rounded(result, problem.out.dtype)]
