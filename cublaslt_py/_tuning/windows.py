"""Which of a convolution's windows are checked, and which pixels they read.

As in any other result, a row is a place on the last axis but one. So a batch is a line of windows.
"""

import math

import numpy as np
from numpy.typing import NDArray

from .._model.strided import ceil_div
from .._model.windows import Axis, ConvProblem

Indices = NDArray[np.int64]


def edges(problem: ConvProblem) -> tuple[Indices, Indices]:
    """The batches and rows that meet in the corners of the first and the last image."""
    *outer, rows = map(_ends, problem.axes, problem.a.shape[1:])
    corners = np.ix_(np.array([0, problem.a.shape[0] - 1]), *outer)
    return np.unique(np.ravel_multi_index(corners, problem.out.batch)), rows


def _ends(axis: Axis, extent: int) -> Indices:
    """Wide padding holds whole windows, so the outermost that reach the image count too."""
    first = ceil_div(axis.before - axis.span + 1, axis.stride)
    last = (axis.before + extent - 1) // axis.stride
    return np.unique(np.clip([0, first, last, axis.windows - 1], 0, axis.windows - 1))


def pixels(
    problem: ConvProblem, batches: Indices, rows: Indices
) -> tuple[Indices, NDArray[np.bool_]]:
    """(batches, rows, taps): offsets from a's lowest element, and which are not in the padding."""
    a, axes = problem.a, problem.axes
    images, *outer = (x[:, None, None] for x in np.unravel_index(batches, problem.out.batch))
    taps = np.indices([axis.taps for axis in axes]).reshape(len(axes), -1)
    where, inside = a.reach[0] + images * a.strides[0], np.array(True)
    for i, (axis, windows) in enumerate(zip(axes, [*outer, rows[:, None]], strict=True), 1):
        at = windows * axis.stride + taps[i - 1] * axis.dilation - axis.before
        where, inside = where + at * a.strides[i], inside & (at >= 0) & (at < a.shape[i])
    return np.where(inside, where, a.reach[0]), inside


def share_read(problem: ConvProblem) -> float:
    """Of the image. A stride can step over pixels."""

    def along(axis: Axis, extent: int) -> float:
        read = np.zeros(max(axis.before + extent, axis.end), bool)
        for start in range(0, axis.span, axis.dilation):
            read[start :: axis.stride][: axis.windows] = True
        return int(read[axis.before :][:extent].sum()) / max(extent, 1)

    return math.prod(map(along, problem.axes, problem.a.shape[1:]))
