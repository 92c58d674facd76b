"""quantize: its arguments, its steps and its NumPy evaluation."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .._errors import ArgumentError
from .._model import dtypes, scales
from .._model.arguments import Arguments, check_extents
from .._model.dtypes import FLOAT32, FLOAT64, FLOATS, FP8, INT8
from .._model.rows import telling_rows
from .._model.scales import BLOCK_NAMES, BLOCKS, WHOLE, Scale
from .._model.steps import Pack, Quantize, Recipe
from .._model.strided import Shape, Strided, ceil_div
from .._native import run
from . import Operation
from .values import Reader, Values, rounded, spread

_TEAM_ELEMENTS = 1 << 15  # what one thread block reduces; a larger block is taken in parts
_MANY_TEAMS = 128  # these fill a card, however large their blocks
_STRIP_ROWS = 64  # of a part of a tall block, so that those side by side are read together


def quantize(
    x: Any, dtype: Any, *, block: Any = None, scale: Any = None, stream: Any = None
) -> tuple[Any, Any]:
    """Returns (q, scale) with q = x / scale, rounded and saturated to int8 or FP8.

    A given `scale` is used as it is. Otherwise each `block` of (rows, columns), with None for a
    whole axis, gets its largest magnitude over the type's: (1, None) is per row, None per tensor.
    """
    options = (dtype, tuple(block) if isinstance(block, list) else block)
    result = run(QUANTIZE, options, stream, x, scale, None)
    pair: tuple[Any, Any] = result if scale is None else (result, scale)
    return pair


class Options(NamedTuple):
    dtype: Any
    block: Any


@dataclass(frozen=True, repr=False)
class Quantization:
    device: int | None
    x: Strided  # with at least two axes, like the next two
    out: Strided
    scale: Scale | None  # None for a host number
    results: tuple[Strided, ...]  # what the caller gets: q, and the scale unless it was given

    @property
    def dynamic(self) -> bool:
        return len(self.results) == 2

    def __repr__(self) -> str:
        return f"quantize {self.x.dtype} {self.results[0].shape} to {self.out.dtype}"


def _describe(options: Options, given: Arguments) -> Quantization:
    given.require_arrays("x")
    x, values, number = given.arrays["x"], given.arrays.get("scale"), given.numbers.get("scale")
    dtype = dtypes.parse(options.dtype, "dtype")
    if dtype not in (INT8, *FP8):
        raise ArgumentError(f"dtype is {dtype}; quantize gives int8, float8_e4m3fn or float8_e5m2.")
    if x.dtype not in FLOATS:
        raise ArgumentError(f"x is {x.dtype}; quantize takes {', '.join(map(str, FLOATS))}.")
    if isinstance(number, complex):
        raise ArgumentError(f"scale is {number}, but must be real.")
    q, x = Strided.dense("out", dtype, x.shape), x.broadcast(_as_matrices(x.shape))
    check_extents(**{"the number of rows": x.rows, "the number of columns": x.columns})
    block = _parse_block(options.block)
    counts = _counts(x.shape, block)

    if values is None and number is None:
        layout = new_scale_layout(x.shape, options.block and block, given.strides_scales)
        made = Strided("new scale", FLOAT32, *layout)
        scale = Scale(made.broadcast((*x.batch, *counts)), block)
        return Quantization(given.device, x, q.broadcast(x.shape), scale, (q, made))
    if values:
        scales.check_type(values)
    fitted = values and scales.fit(values, x.shape[-2:], x.batch)
    if options.block is not None and counts != (fitted.values.shape[-2:] if fitted else (1, 1)):
        raise ArgumentError(
            f"block is {options.block}, which needs a scale of shape {counts}, but scale has shape "
            f"{values.shape if values else ()}. A given scale needs no block."
        )
    return Quantization(given.device, x, q.broadcast(x.shape), fitted, (q,))


def _outline(problem: Quantization) -> Recipe:
    recipe = Recipe()
    x, out, scale = problem.x, problem.out, problem.scale
    if scale and problem.dynamic and problem.results[1].size:
        largest, made = out.dtype.largest, problem.results[1]
        if _takes_one_pass(x, scale.block, one_scale=not made.shape):
            reason = "each block's scale and values, in one pass"
            recipe.steps.append(Quantize(reason, x, scale.block, scale.values, largest, out))
            return recipe
        source, grid = (x.transposed(), scale.transposed()) if _lies_in_columns(x) else (x, scale)
        if not made.shape:
            source = _peaks_of_parts(recipe, source, _part(source, grid.block))
            source = source.reshaped((1, source.size if x.size else 0), (0, 1))
            grid = Scale(made.broadcast((1, 1)), grid.block)
        block = grid.block
        while made.shape and not _is_one_job(source, block):
            part = _part(source, block)
            source = _peaks_of_parts(recipe, source, part)
            block = ceil_div(block[0], part[0]), ceil_div(block[1], part[1])
        recipe.steps.append(Quantize("each block's scale", source, block, grid.values, largest))
    if x.size:
        host_scale = () if scale else ("scale",)
        recipe.steps.append(Pack("x divided by its scale", x, out, scale, True, host_scale))
    return recipe


def _lies_in_columns(x: Strided) -> bool:
    down, across = map(abs, x.strides[-2:])
    return down > 0 and (x.columns == 1 or down < across)


def _takes_one_pass(x: Strided, block: Shape, one_scale: bool) -> bool:
    """A small array is spared more launches, however it is read."""
    if one_scale and x.batch:
        return False
    along_rows = block[1] > 1 and not _lies_in_columns(x)
    return x.size <= 2 * _TEAM_ELEMENTS or (along_rows and _is_one_job(x, block))


def _is_one_job(x: Strided, block: Shape) -> bool:
    """Whether the card is kept busy with a team for each block, or a thread for each narrow one."""
    rows, columns = min(block[0], x.rows), min(block[1], x.columns)
    if columns < x.columns:
        return rows <= (_STRIP_ROWS if columns == 1 else max(BLOCKS[1:]))
    blocks = math.prod(x.batch) * ceil_div(x.rows, rows)
    return rows * columns <= 2 * _TEAM_ELEMENTS or blocks >= _MANY_TEAMS


def _part(x: Strided, block: Shape) -> tuple[int, int]:
    """A piece of a block that is one job. None crosses into another block."""
    if block[1] < x.columns:
        return _STRIP_ROWS, block[1]
    columns = min(max(x.columns, 1), _TEAM_ELEMENTS)
    rows = _TEAM_ELEMENTS // columns
    return rows if block[0] >= x.rows else min(block[0], 1 << rows.bit_length() - 1), columns


def _peaks_of_parts(recipe: Recipe, x: Strided, part: tuple[int, int]) -> Strided:
    peaks = recipe.temporary(FLOAT32, (*x.batch, *_counts(x.shape, part)), padded=False)
    if x.size:
        recipe.steps.append(Quantize("the largest magnitude of each part", x, part, peaks))
    return peaks


def _resized(problem: Quantization) -> Iterator[Quantization]:
    scale, new_scale = problem.scale, problem.results[-1]
    tensor_wide = not (problem.dynamic and scale and new_scale.shape)
    block = (
        None if tensor_wide or not scale else tuple(None if x == WHOLE else x for x in scale.block)
    )
    for rows in telling_rows(problem.x.columns):
        x = problem.x.with_rows(rows)
        givens = [Arguments(problem.device, {"x": x}, {} if scale else {"scale": 1.0})]
        if scale and not problem.dynamic:
            layouts = (each.values for each in scale.for_rows(problem.x, x))
            givens = [Arguments(problem.device, {"x": x, "scale": values}) for values in layouts]
        for given, strided in itertools.product(givens, (True, False)):
            options = Options(problem.out.dtype, block)
            yield _describe(options, replace(given, strides_scales=strided))


def _parse_block(block: Any) -> tuple[int, int]:
    if block is None:
        return WHOLE, WHOLE
    if isinstance(block, tuple) and len(block) == 2:
        rows, columns = (WHOLE if size is None else size for size in block)
        if rows in BLOCKS and columns in BLOCKS:
            return int(rows), int(columns)
    raise ArgumentError(
        f"block is {block!r}; use None, or (rows, columns) with each {BLOCK_NAMES} or None."
    )


def _as_matrices(shape: Shape) -> Shape:
    return (1, 1, *shape)[-max(len(shape), 2) :]


def _counts(shape: Shape, block: Shape) -> Shape:
    pairs = zip(shape[-2:], block, strict=True)
    return tuple(1 if size == WHOLE else ceil_div(extent, size) for extent, size in pairs)


def new_scale_layout(x: Shape, block: Shape | None, strided: bool = True) -> tuple[Shape, Shape]:
    """As products read it, also once batches merge into rows. The sizes may be a tracer's."""
    if block is None:
        return (), ()
    x = _as_matrices(x)
    *lines, columns = shape = (*x[:-2], *_counts(x, block))
    row_step, column_step = columns, 1
    if strided and block in ((1, 128), (128, 128)):
        row_step, column_step = scales.fastest_strides(block, math.prod(lines), columns)
    steps = (row_step * math.prod(lines[axis + 1 :]) for axis in range(len(lines)))
    return shape, (*steps, column_step)


def _evaluate(problem: Quantization, read: Reader, numbers: Mapping[str, complex]) -> list[Values]:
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


def _is_number(array: Strided, on_host: bool) -> bool:
    return array.slot == "scale" and array.dtype.is_float


QUANTIZE = Operation(
    ("x", "scale"),
    ("out", "new scale"),
    Options,
    _is_number,
    _describe,
    _outline,
    _evaluate,
    _resized,
)
