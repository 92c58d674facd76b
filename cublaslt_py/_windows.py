"""The steps around a convolution's product, which are the same for every provider."""

import math
from dataclasses import replace

from ._model.dtypes import INT4, INT8, UINT4, UINT8, DType
from ._model.steps import Multiply, Pack, Recipe, Unfold
from ._model.strided import VECTOR_BYTES, Strided, round_up
from ._model.windows import Axis, ConvProblem, Windows, by_pixels, has_columns, is_channels_last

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
    if not (taps and _has_dense_channels(taps)):
        pixels = Windows(b, tuple(map(Axis, b.shape[1:-1])))
        copy = _unfold(reason.format("b"), pixels, _storable(b, a), b.columns, recipe)
        b = copy.first_matrix().split(0, b.shape[:-1])
    return (a if _has_dense_channels(a) else _copied(reason.format("a"), a, recipe)), b


def _unfolded(problem: ConvProblem, recipe: Recipe) -> tuple[Strided, Strided]:
    """(groups, M, K) and (N, K). K follows the order of a's memory, and is padded to 16 bytes."""
    a, b, k = problem.a, problem.b, problem.k
    filters = Windows(b, tuple(Axis(1, x.taps) for x in problem.axes), 1, not is_channels_last(a))
    if b.size * b.dtype.itemsize <= _SMALL_WEIGHT_BYTES:
        k = round_up(k, 8 * VECTOR_BYTES // b.dtype.bits)
    elif not filters.as_rows():
        filters = replace(filters, channels_first=not filters.channels_first)
    weights = _rows("b's taps and channels take the order of a's", filters, k, a, recipe)
    windows = Windows(a, problem.axes, problem.groups, filters.channels_first)
    return _rows("each window becomes a row", windows, k, a, recipe), weights.first_matrix()


def _rows(reason: str, windows: Windows, k: int, a: Strided, recipe: Recipe) -> Strided:
    view, image = windows.as_rows() if k == windows.k else None, windows.image
    if view is None:
        return _unfold(reason, windows, _storable(image, a), k, recipe)
    rows = by_pixels(view)
    rows = rows or by_pixels(_copied(reason, view, recipe))
    assert rows
    return rows


def _unfold(reason: str, windows: Windows, dtype: DType, k: int, recipe: Recipe) -> Strided:
    columns = round_up(k, max(VECTOR_BYTES // dtype.itemsize, 1))
    out = recipe.temporary(dtype, (windows.groups, math.prod(windows.rows), columns))
    recipe.steps.append(Unfold(reason, windows, out))
    return out.sliced(-1, 0, k)


def _storable(array: Strided, a: Strided) -> DType:
    """A type that holds its values in whole bytes."""
    wider = {INT4: INT8, UINT4: UINT8}.get(array.dtype, a.dtype)
    return wider if array.dtype.bits == 4 else array.dtype


def _has_rows(array: Strided) -> bool:
    rows = array.flattened(2)
    return rows is not None and rows.strides[-1] in (0, 1)


def _has_dense_channels(image: Strided) -> bool:
    steps = (step for n, step in zip(image.shape, image.strides, strict=True) if n > 1)
    return image.strides[-1] == 1 and min(steps) > 0 and image.row_alignment >= VECTOR_BYTES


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
