"""quantize's argument checks and steps."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _dtypes
from .._dtypes import FLOAT32, FLOATS, FP8, INT8
from .._errors import ArgumentError
from .._native import Array
from . import scales
from .arguments import Operands, check_extents, read_arrays
from .fp8 import scale_strides
from .scales import BLOCKS, WHOLE, Scale
from .steps import Pack, Quantize, Recipe
from .strided import Shape, Slot, Strided, ceil_div, dense_strides

_TEAM_ELEMENTS = 1 << 15  # what one thread block reduces; a larger tensor takes two passes


class QuantizeOptions(NamedTuple):
    dtype: Any
    block: Any


@dataclass(frozen=True, repr=False)
class Quantization:
    """x is in slot a, and a given scale in slot scale_out."""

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


def describe(options: QuantizeOptions, operands: Operands) -> Quantization:
    array, given = operands[Slot.a], operands[Slot.scale_out]
    if not isinstance(array, Array):
        raise TypeError(f"x must be an array, not {array!r}.")
    device, arrays = read_arrays(operands)
    dtype, shape = _dtypes.parse(options.dtype, "dtype"), arrays[Slot.a].shape
    if dtype not in (INT8, *FP8):
        raise ArgumentError(f"dtype is {dtype}; quantize gives int8, float8_e4m3fn or float8_e5m2.")
    if arrays[Slot.a].dtype not in FLOATS:
        raise ArgumentError(
            f"x is {arrays[Slot.a].dtype}; quantize takes {', '.join(map(str, FLOATS))}."
        )
    if isinstance(given, complex):
        raise ArgumentError(f"scale is {given}, but must be real.")
    x = arrays[Slot.a].broadcast((1, 1, *shape)[-max(len(shape), 2) :])
    check_extents(**{"the number of rows": x.rows, "the number of columns": x.columns})
    q = Strided(Slot.out, dtype, shape, dense_strides(shape))
    block = _parse_block(options.block)
    counts = _counts(x, block)

    if given is None:
        made = _new_scale(x, block, options.block is None, array.framework.has_strides)
        scale = Scale(made.broadcast((*x.batch, *counts)), block)
        return Quantization(device, x, q.broadcast(x.shape), scale, (q, made))
    values = arrays.get(Slot.scale_out)
    fitted = values and scales.fit(values, x.shape[-2:], x.batch, "scale")
    if options.block is not None and counts != (fitted.values.shape[-2:] if fitted else (1, 1)):
        raise ArgumentError(
            f"block is {options.block}, which needs a scale of shape {counts}, but scale has shape "
            f"{values.shape if values else ()}. A given scale needs no block."
        )
    return Quantization(device, x, q.broadcast(x.shape), fitted, (q,))


def plan_steps(problem: Quantization) -> Recipe:
    recipe = Recipe()
    x, out, scale = problem.x, problem.out, problem.scale
    largest = out.dtype.largest
    if scale and problem.dynamic and problem.results[1].size:
        one_scale = not problem.results[1].shape
        if not (one_scale and (x.batch or x.size > 2 * _TEAM_ELEMENTS)):
            reason = "each block's scale and values, in one pass"
            recipe.steps.append(Quantize(reason, x, scale.block, scale.values, largest, out))
            return recipe
        columns = min(max(x.columns, 1), _TEAM_ELEMENTS)
        block = (_TEAM_ELEMENTS // columns, columns)
        parts = recipe.temporary(FLOAT32, (*x.batch, *_counts(x, block)), padded=False)
        if x.size:
            recipe.steps.append(Quantize("the largest magnitude of each part", x, block, parts))
        in_a_row = parts.reshaped((1, parts.size if x.size else 0), (0, 1))
        single = problem.results[1].broadcast((1, 1))
        recipe.steps.append(
            Quantize("the largest of those", in_a_row, scale.block, single, largest)
        )
    if x.size:
        recipe.steps.append(Pack("x divided by its scale", x, out, scale, divides=True))
    return recipe


def _parse_block(block: Any) -> tuple[int, int]:
    if block is None:
        return WHOLE, WHOLE
    if isinstance(block, tuple) and len(block) == 2:
        rows, columns = (WHOLE if size is None else size for size in block)
        if rows in BLOCKS and columns in BLOCKS:
            return int(rows), int(columns)
    raise ArgumentError(
        f"block is {block!r}; use None, or (rows, columns) with each 1, 16, 32, 128 or None."
    )


def _counts(x: Strided, block: tuple[int, int]) -> Shape:
    pairs = zip(x.shape[-2:], block, strict=True)
    return tuple(1 if size == WHOLE else ceil_div(extent, size) for extent, size in pairs)


def _new_scale(x: Strided, block: tuple[int, int], whole: bool, has_strides: bool) -> Strided:
    """Laid out as cuBLASLt reads it, also once matmul has merged the batches into the rows."""
    if whole:
        return Strided(Slot.out_scale, FLOAT32, (), ())
    shape = (*x.batch, *_counts(x, block))
    strides = dense_strides(shape)
    if has_strides and block in ((1, 128), (128, 128)):
        row_step, column_step = scale_strides(block, math.prod(shape[:-1]), shape[-1])
        strides = (*(step * row_step for step in dense_strides(shape[:-1])), column_step)
    return Strided(Slot.out_scale, FLOAT32, shape, strides)
