"""Every check of quantize's arguments, and the layout of the scale that it makes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._model import dtypes, scales
from ..._model.arguments import Arguments, check_extents
from ..._model.dtypes import FLOAT32, FLOATS, FP8, INT8
from ..._model.scales import BLOCK_NAMES, BLOCKS, WHOLE, Scale
from ..._model.strided import Shape, Strided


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


def describe(options: Options, given: Arguments) -> Quantization:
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
    counts = block_counts(x.shape, block)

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


def block_counts(shape: Shape, block: Shape) -> Shape:
    return tuple(map(scales.block_count, shape[-2:], block))


def new_scale_layout(x: Shape, block: Shape | None, strided: bool = True) -> tuple[Shape, Shape]:
    """As products read it, also once batches merge into rows. The sizes may be a tracer's."""
    if block is None:
        return (), ()
    x = _as_matrices(x)
    *lines, columns = shape = (*x[:-2], *block_counts(x, block))
    row_step, column_step = columns, 1
    if strided and block in ((1, 128), (128, 128)):
        row_step, column_step = scales.fastest_strides(block, math.prod(lines), columns)
    steps = (row_step * math.prod(lines[axis + 1 :]) for axis in range(len(lines)))
    return shape, (*steps, column_step)
