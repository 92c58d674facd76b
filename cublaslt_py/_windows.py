"""The steps around a convolution's product, which are the same for every provider."""

import math
from dataclasses import replace

from ._model.dtypes import DType
from ._model.steps import Multiply, Pack, Recipe, Unfold
from ._model.strided import VECTOR_BYTES, Strided, padded_row, round_up
from ._model.windows import Axis, ConvProblem, Windows, by_pixels, has_columns

_SMALL_WEIGHT_BYTES = 32 << 20  # a larger weight is unfolded only if no product can read it


def around_product(problem: ConvProblem, in_place: bool, base: int = 0) -> Recipe:
    """Its Multiply is a plain product of the unfolded windows.

    If they are read `in_place`, it is a convolution whose operands have dense, aligned channels,
    and whose taps are evenly spaced. So are the rows of its out, unless that `has_columns`.
    """
    recipe = Recipe([], base)
    # b's copy comes first, so that it stays in one place while windows are taken in parts.
    a, b = (_as_pixels if in_place else _unfolded)(problem, recipe)
    out, addend = problem.out, problem.addend
    by_image = in_place and has_columns(out)
    if addend and not (by_pixels(addend) if by_image else _has_rows(addend)):
        addend = _copied("the product takes addend in rows", addend, recipe)
    rows = out if by_image or _has_rows(out) else recipe.temporary(out.dtype, out.shape)
    inner = replace(problem, out=rows, addend=addend)
    product = replace(inner, a=a, b=b) if in_place else inner.as_product(a, b)
    recipe.steps.append(Multiply("the product", product))
    if rows is not out:
        recipe.steps.append(_pack("the product has its channels last, in rows", rows, out))
    return recipe


def _as_pixels(problem: ConvProblem, recipe: Recipe) -> tuple[Strided, Strided]:
    a, b, reason = problem.a, problem.b, "the copy engine needs {}'s channels dense and aligned"
    taps = by_pixels(b)
    if not (taps and _is_dense_and_aligned(taps)):
        pixels = Windows(b, tuple(map(Axis, b.shape[1:-1])))
        copy = _unfold(
            reason.format("b"), pixels, problem.copy_of_b(b.columns).dtype, b.columns, recipe
        )
        b = copy.first_matrix().split(0, b.shape[:-1])
    return (a if _is_dense_and_aligned(a) else _copied(reason.format("a"), a, recipe)), b


def _unfolded(problem: ConvProblem, recipe: Recipe) -> tuple[Strided, Strided]:
    """(groups, M, K) and (N, K). K follows the order of a's memory, and is padded to 16 bytes.

    A provider is chosen for the whole, so every part gets the same b, and an aligned a.
    """
    b, k, copy = problem.b, problem.k, problem.copy_of_b(problem.k)
    filters = Windows(b, tuple(Axis(1, x.taps) for x in problem.axes), 1, not problem.stored_last)
    if copy.span_bytes <= _SMALL_WEIGHT_BYTES:
        k = round_up(k, 8 * VECTOR_BYTES // b.dtype.bits)
    elif not filters.as_rows():
        filters = replace(filters, channels_first=not filters.channels_first)
    weights = filters.as_rows() if k == problem.k else None
    reason = "b's taps and channels take the order of a's"
    weights = by_pixels(weights) if weights else _unfold(reason, filters, copy.dtype, k, recipe)
    assert weights
    windows = Windows(problem.a, problem.axes, problem.groups, filters.channels_first)
    return _rows(windows, k, recipe), weights.first_matrix()


def _rows(windows: Windows, k: int, recipe: Recipe) -> Strided:
    view, reason = windows.as_rows() if k == windows.k else None, "each window becomes a row"
    if view is None:
        return _unfold(reason, windows, windows.image.dtype, k, recipe)
    rows = by_pixels(view)
    if not (rows and _is_dense_and_aligned(rows)):
        rows = by_pixels(_copied(reason, view, recipe))
    assert rows
    return rows


def _unfold(reason: str, windows: Windows, dtype: DType, k: int, recipe: Recipe) -> Strided:
    out = recipe.temporary(dtype, (windows.groups, math.prod(windows.rows), padded_row(k, dtype)))
    recipe.steps.append(Unfold(reason, windows, out))
    return out.sliced(-1, 0, k)


def _has_rows(array: Strided) -> bool:
    rows = array.flattened(2)
    return rows is not None and rows.strides[-1] in (0, 1)


def _is_dense_and_aligned(image: Strided) -> bool:
    """Along its last axis, and with no axis that is reversed or repeated."""
    steps = (step for n, step in zip(image.shape, image.strides, strict=True) if n > 1)
    return image.has_aligned_rows and min(steps) > 0


def _copied(reason: str, source: Strided, recipe: Recipe) -> Strided:
    copy = recipe.temporary(source.dtype, source.shape)
    recipe.steps.append(_pack(reason, source, copy))
    return copy


def _pack(reason: str, source: Strided, out: Strided) -> Pack:
    """With as many pixels in a matrix as can be, since a transposition works on each alone."""
    for axis in reversed(range(len(out.shape) - 2)):
        fewer, fewer_out = source.merged(axis), out.merged(axis)
        if fewer and fewer_out:
            source, out = fewer, fewer_out
    return Pack(reason, source, out, has_fixed_sides=True)
