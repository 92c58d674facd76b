"""The one rule for scales: an operand's shape, each of the last two axes divided by a block."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import final

from .._errors import ArgumentError
from .arguments import Factors
from .dtypes import BFLOAT16, E4M3, E8M0, FP4, UINT8, DType
from .strided import Shape, Strided, ceil_div, round_up

WHOLE = 1 << 31  # a block that covers any axis
# Two powers of two give an axis the same number of blocks only where one block covers it.
BLOCKS = (WHOLE, 1, 16, 32, 64, 128, 256)
BLOCK_NAMES = ", ".join(map(str, BLOCKS[1:]))


@final
@dataclass(frozen=True)
class Scale:
    """Element (i, j) of the operand is scaled by values[i // block[0], j // block[1]]."""

    values: Strided
    block: tuple[int, int]

    @property
    def per_tensor(self) -> bool:
        return not any(self.values.strides)

    @property
    def per_row(self) -> bool:
        """Whether it can be applied after the product, a value to a row. True per tensor too."""
        return self.block[0] in (1, WHOLE) and self.block[1] == WHOLE

    def transposed(self) -> Scale:
        return Scale(self.values.transposed(), (self.block[1], self.block[0]))

    def first_matrix(self) -> Scale:
        return Scale(self.values.first_matrix(), self.block)

    def sliced(self, axis: int, start: int, stop: int) -> Scale:
        """For that part of the operand, which starts at the edge of a block. `axis` is negative."""
        block = self.block[axis] if axis >= -2 else 1
        return Scale(self.values.sliced(axis, start // block, ceil_div(stop, block)), self.block)

    def for_rows(self, old: Strided, new: Strided) -> list[Scale]:
        """What its maker might pass with the operand `new`. One row does not show which."""
        values = self.values
        if values.rows > 1:
            layouts = [values.with_rows(ceil_div(new.rows, self.block[0]))]
        elif old.rows > 1:
            layouts = [values]
        else:
            by_row = values.with_rows(new.rows)
            by_column = by_row.reshaped(by_row.shape, (*by_row.strides[:-2], 1, new.rows))
            layouts = [values, by_row, by_column]
        if values.rows == 1 and old.rows <= self.block[1] < WHOLE:  # one square block
            layouts.append(values.with_rows(ceil_div(new.rows, self.block[1])))
        return [fit(x, new.shape[-2:], new.batch) for x in dict.fromkeys(layouts)]


@final
@dataclass(frozen=True)
class Zero:
    """What is subtracted from an integer weight before its scale applies."""

    array: Scale | None  # with the blocks of that scale, or one value
    host: Factors  # the slot, if it is a host number
    # An array of an integer type, or a host integer that is within 256 of every code.
    whole: bool

    def transposed(self) -> Zero:
        return Zero(self.array and self.array.transposed(), self.host, self.whole)

    def first_matrix(self) -> Zero:
        return Zero(self.array and self.array.first_matrix(), self.host, self.whole)

    def sliced(self, axis: int, start: int, stop: int) -> Zero:
        return Zero(self.array and self.array.sliced(axis, start, stop), self.host, self.whole)

    def subtracts_exactly(self, codes: DType, half: DType) -> bool:
        """Whether the 16-bit type `half` holds every code minus every zero point."""
        if self.array and self.whole:
            return differences_fit(codes, self.array.values.dtype.limits, half)
        return self.whole


def differences_fit(codes: DType, zeros: tuple[int, int], half: DType = BFLOAT16) -> bool:
    """Whether `half` holds every code minus each integer from the first of `zeros` to the last."""
    least, greatest = codes.limits
    return max(greatest - zeros[0], zeros[1] - least) <= (256 if half is BFLOAT16 else 2048)


def fastest_strides(block: Shape, rows: int, columns: int) -> tuple[int, int]:
    """The layout in which products read a (rows, columns) matrix of scales without a copy."""
    return (round_up(columns, 4), 1) if block == (128, 128) else (1, rows)


def is_coarse(half: DType, out: DType) -> bool:
    """Whether scaled values may be rounded to `half`. float16 could overflow."""
    return half is BFLOAT16 and (out is BFLOAT16 or out.bits == 8)


def is_exact_in_16_bits(
    operand: Strided, scale: Scale | None, dtype: DType = BFLOAT16, zero: Zero | None = None
) -> bool:
    """Whether `dtype` holds every value of the operand, less its zero, times its block scale."""
    if zero and not zero.subtracts_exactly(operand.dtype, dtype):
        return False
    if scale is None or (operand.dtype, scale.values.dtype) == (FP4, E4M3):
        return True
    return scale.values.dtype is E8M0 and dtype is BFLOAT16


def broadcasts(shape: Shape, onto: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all(extent in (1, target) for extent, target in pairs)


def check_type(values: Strided) -> None:
    argument = values.slot
    if values.dtype.is_float and values.dtype.bits > 4:
        return
    remedy = "Convert it to float32."
    if values.dtype is UINT8:
        remedy = f'If its bytes are exponents, pass lt.view({argument}, "e8m0").'
    raise ArgumentError(f"{argument} is {values.dtype}, but scales have a float type. {remedy}")


def block_count(extent: int, block: int) -> int:
    return 1 if block == WHOLE else ceil_div(extent, block)


def block_of(extent: int, count: int) -> int:
    """The block that gives an axis so many scales, or 0 if none does."""
    return next((block for block in BLOCKS if block_count(extent, block) == count), 0)


@functools.lru_cache(1024)  # a weight meets many batch sizes
def fit(values: Strided, operand: Shape, batch: Shape) -> Scale:
    """Reads the blocks off a scale's shape. `operand` is the matrix shape as passed."""
    argument = values.slot
    if values.size == 1:
        return Scale(values.reshaped((*batch, 1, 1), (0,) * (len(batch) + 2)), (WHOLE, WHOLE))
    if len(values.shape) < 2:
        raise ArgumentError(
            f"{argument} has shape {values.shape}, and a 1-D scale is ambiguous. Pass shape "
            f"({operand[0]}, 1) for one value a row, or (1, {operand[1]}) for one a column."
        )
    block = block_of(operand[0], values.rows), block_of(operand[1], values.columns)
    if not all(block):
        counts = (sorted({block_count(extent, size) for size in BLOCKS}) for extent in operand)
        fitting = ", ".join(map(str, itertools.product(*counts)))
        raise ArgumentError(
            f"{argument} has shape {values.shape}, which does not fit its operand's {operand}. "
            f"Each axis is the operand's, divided by a block of {BLOCK_NAMES} or the whole axis "
            f"and rounded up. These would fit: {fitting}."
        )
    if not broadcasts(values.batch, batch):
        raise ArgumentError(
            f"{argument} has batch axes {values.batch}, which do not broadcast to {batch}."
        )
    return Scale(values.broadcast((*batch, values.rows, values.columns)), block)
