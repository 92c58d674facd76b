"""quantize's steps: one pass where it can be, and otherwise the scales and then the values."""

import math

from ..._model.dtypes import FLOAT32
from ..._model.scales import BLOCKS, Scale
from ..._model.steps import Pack, Quantize, Recipe
from ..._model.strided import Shape, Strided, ceil_div
from .arguments import Quantization, block_counts

_TEAM_ELEMENTS = 1 << 15  # what one thread block reduces; a larger block is taken in parts
_MANY_TEAMS = 128  # these fill a card, however large their blocks
_STRIP_ROWS = 64  # of a part of a tall block, so that those side by side are read together


def outline(problem: Quantization) -> Recipe:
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
    peaks = recipe.temporary(FLOAT32, (*x.batch, *block_counts(x.shape, part)), padded=False)
    if x.size:
        recipe.steps.append(Quantize("the largest magnitude of each part", x, part, peaks))
    return peaks
