"""The convolutions whose windows the tile kernel reads in place, and its step for them."""

from dataclasses import replace

from ..._model.card import Card
from ..._model.problem import Problem
from ..._model.steps import Recipe
from ..._model.strided import Strided
from ..._model.windows import MOST_SPAN, MOST_STRIDE, Axis, ConvProblem, by_pixels, has_columns
from .form import Tile

_LEAST_PIXEL_BYTES = 64  # a step takes 128, and with fewer than half, unfolding is faster
_MOST_WEIGHT_BYTES = 96 << 20  # which the bound on scratch has room to copy


def fits_copy_engine(problem: ConvProblem) -> bool:
    """Nothing here depends on the number of images, so batch_invariant holds."""
    a, b, axes = problem.a, problem.b, problem.axes

    def fits(axis: Axis, extent: int) -> bool:
        """Any part of the windows then has pixels of its own."""
        touches = axis.before < axis.span and axis.last < extent > 0
        return touches and axis.span <= MOST_SPAN[len(axes)] and axis.stride <= MOST_STRIDE

    is_pointwise = all(axis == Axis(axis.windows) for axis in axes)
    return (
        not (is_pointwise or all(axis.windows == 1 for axis in axes))
        and all(map(fits, axes, a.shape[1:]))
        and problem.groups == 1
        and a.columns * a.dtype.itemsize >= _LEAST_PIXEL_BYTES
        and problem.copy_of_b(b.columns).span_bytes <= _MOST_WEIGHT_BYTES
    )


def add_windowed(problem: Problem, _: Card, recipe: Recipe) -> None:
    assert isinstance(problem, ConvProblem)

    def as_matrices(array: Strided) -> Strided | None:
        return by_pixels(array) if has_columns(problem.out) else array.flattened(2)

    taps, out = by_pixels(problem.b), as_matrices(problem.out)
    assert taps and out
    (n, count, channels), (row_step, tap_step) = taps.shape, taps.strides[:2]
    b = taps.reshaped((count, n, channels), (tap_step, row_step, 1))
    terms = replace(problem.terms, addend=problem.addend and as_matrices(problem.addend))
    reason = "the whole formula, on windows that are read in place"
    recipe.steps.append(
        Tile(reason, problem.a, b, out, terms, zero_b=problem.zero_b, axes=problem.axes)
    )
