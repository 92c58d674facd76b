"""A convolution in NumPy."""

import itertools
from collections.abc import Mapping

import numpy as np

from ..._model.strided import Strided
from ..._model.windows import ConvProblem
from ..matmul.reference import after_product, real_values, wide_type
from ..values import Reader, Values, rounded


def evaluate(problem: ConvProblem, read: Reader, numbers: Mapping[str, complex]) -> list[Values]:
    """A product for each tap, so that no more than the padded input is ever copied."""

    def widened(array: Strided) -> Values:
        return read(array).astype(wide_type(problem))

    axes, groups, (m, n, k) = problem.axes, problem.groups, (problem.m, problem.n, problem.k)
    pixels = zip(axes, problem.a.shape[1:], strict=False)
    padding = [(axis.before, max(axis.end - extent, 0)) for axis, extent in pixels]
    channels, matrix = problem.b.columns, problem.b.reshaped((n, k), (k, 1))
    with np.errstate(all="ignore"):
        x = widened(problem.a) * (read(problem.scale_a.values).item() if problem.scale_a else 1)
        x = np.pad(x, [(0, 0), *padding, (0, 0)])
        stored = widened(problem.b).reshape(n, k)
        weights = real_values(stored, matrix, problem.scale_b, problem.zero_b, read, numbers)
        by_tap = weights.reshape(groups, n // groups, k // (channels or 1), channels)
        sums = np.zeros((groups, m, n // groups), x.dtype)
        taps = itertools.product(*(range(0, axis.span, axis.dilation) for axis in axes))
        for tap, offsets in zip(np.moveaxis(by_tap, 2, 0), taps, strict=False):
            pairs = zip(axes, offsets, strict=True)
            under = [slice(i, i + axis.windows * axis.stride, axis.stride) for axis, i in pairs]
            rows = x[(slice(None), *under)].reshape(m, groups, channels)
            sums += rows.swapaxes(0, 1) @ tap.swapaxes(1, 2)
        product = sums.swapaxes(0, 1).reshape(*problem.out.shape[:-1], n)
        result = rounded(after_product(problem, product, widened, numbers), problem.out.dtype)
    return [result if problem.channels_last else np.moveaxis(result, -1, 1)]
