"""Where an array's elements lie. It holds no address, so a plan serves every like call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

from .._errors import ArgumentError
from .dtypes import DType

Shape = tuple[int, ...]
WIDEST_ALIGNMENT = 256
VECTOR_BYTES = 16  # the widest access of a thread, and what tensor-core kernels align to
SCRATCH = "scratch"  # the slot of a plan's temporary arrays


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def per_vector(dtype: DType) -> int:
    """Rows of a multiple of so many elements stay aligned. A 4-bit value counts as a byte."""
    return VECTOR_BYTES // dtype.itemsize


def padded_row(columns: int, dtype: DType) -> int:
    return round_up(columns, per_vector(dtype))


def dense_strides(shape: Shape, row_multiple: int = 1) -> Shape:
    """C order, with rows padded to a multiple of `row_multiple` elements."""
    strides = [1]
    for extent in shape[:0:-1]:
        strides.append(round_up(strides[-1] * (extent or 1), row_multiple))
    return tuple(strides[::-1]) if shape else ()


def resized(shape: Shape, strides: Shape, old: int, new: int, argument: str) -> tuple[Shape, Shape]:
    """The same memory in elements `new` wide instead of `old`. The unit-stride axis changes."""
    if old == new:
        return shape, strides
    # Axes of one element may have any stride. Of several that are 1, C order makes it the last.
    unit = [axis for axis, step in enumerate(strides) if step == 1]
    for axis in reversed(unit or [axis for axis, extent in enumerate(shape) if extent <= 1]):
        steps = [step for i, step in enumerate(strides) if i != axis and shape[i] > 1]
        if not any(size * old % new for size in (shape[axis], *steps)):
            return (
                tuple(n * old // new if i == axis else n for i, n in enumerate(shape)),
                tuple(1 if i == axis else step * old // new for i, step in enumerate(strides)),
            )
    raise ArgumentError(
        f"{argument} has shape {shape} and strides {strides}; to change its element size it "
        "needs a unit-stride axis that holds whole elements. Make it contiguous first."
    )


@final
@dataclass(unsafe_hash=True, slots=True)  # never changed, but a frozen one is far slower to make
class Strided:
    """Strides count elements, and are 0 on axes of size 1. The last two axes are a matrix."""

    slot: str  # the argument or result whose address it is relative to
    dtype: DType
    shape: Shape
    strides: Shape
    alignment: int = WIDEST_ALIGNMENT  # of the first element, in bytes
    offset: int = 0  # from the slot's address, in bytes

    def __post_init__(self) -> None:
        if 1 in self.shape:
            pairs = zip(self.shape, self.strides, strict=True)
            self.strides = tuple([0 if n == 1 else step for n, step in pairs])

    @staticmethod
    def dense(slot: str, dtype: DType, shape: Shape) -> Strided:
        return Strided(slot, dtype, shape, dense_strides(shape))

    @property
    def batch(self) -> Shape:
        return self.shape[:-2]

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def reach(self) -> tuple[int, int]:
        """How many elements of memory lie before the first element, and how many in all."""
        extents = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        return -sum(x for x in extents if x < 0), sum(map(abs, extents)) + 1

    @property
    def span_bytes(self) -> int:
        """An empty array counts as one element, so that it has an address."""
        return ceil_div((self.reach[1] if self.size else 1) * self.dtype.bits, 8)

    @property
    def row_alignment(self) -> int:
        """The alignment in bytes that every row, or every column if those are dense, shares."""
        dense = len(self.shape) - (2 if self.strides[-2:-1] == (1,) and self.strides[-1] > 1 else 1)
        bits = (s * self.dtype.bits for axis, s in enumerate(self.strides) if axis != dense)
        return math.gcd(self.alignment * 8, *bits) // 8

    @property
    def has_aligned_rows(self) -> bool:
        """Whether they are dense, and each starts on a 16-byte boundary."""
        return self.strides[-1] == 1 and self.row_alignment >= VECTOR_BYTES

    def reshaped(self, shape: Sequence[int], strides: Sequence[int]) -> Strided:
        return Strided(
            self.slot, self.dtype, tuple(shape), tuple(strides), self.alignment, self.offset
        )

    def transposed(self) -> Strided:
        shape, strides = self.shape, self.strides
        return self.reshaped(shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1])

    def first_matrix(self) -> Strided:
        return self.reshaped(self.shape[-2:], self.strides[-2:])

    def broadcast(self, shape: Shape) -> Strided:
        if shape == self.shape:
            return self
        return self.reshaped(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def with_axis(self, position: int) -> Strided:
        """With a new axis of size 1, which is then at the negative index `position`."""
        at = len(self.shape) + position + 1
        return self.reshaped(
            (*self.shape[:at], 1, *self.shape[at:]), (*self.strides[:at], 0, *self.strides[at:])
        )

    def merged(self, axis: int) -> Strided | None:
        """With `axis` and the next as one axis, if they lie in memory as one."""
        (outer, inner), (outer_step, inner_step) = (
            values[axis : axis + 2] for values in (self.shape, self.strides)
        )
        if outer > 1 and inner > 1 and outer_step != inner * inner_step:
            return None
        step = inner_step if inner > 1 else outer_step
        return self.reshaped(
            (*self.shape[:axis], outer * inner, *self.shape[axis + 2 :]),
            (*self.strides[:axis], step, *self.strides[axis + 2 :]),
        )

    def joined(self, start: int, stop: int) -> Strided | None:
        """With that range of axes as one, if they lie in memory as one."""
        flat: Strided | None = self
        for _ in range(start + 1, stop):
            flat = flat and flat.merged(start)
        return flat

    def flattened(self, rank: int) -> Strided | None:
        """With the leading axes merged until at most `rank` axes are left, if they can be."""
        return self.joined(0, len(self.shape) - rank + 1)

    def split(self, axis: int, parts: Shape) -> Strided:
        """With one axis as several, in C order."""
        steps = (self.strides[axis] * step for step in dense_strides(parts))
        return self.reshaped(
            (*self.shape[:axis], *parts, *self.shape[axis + 1 :]),
            (*self.strides[:axis], *steps, *self.strides[axis + 1 :]),
        )

    def sliced(self, axis: int, start: int, stop: int) -> Strided:
        shift = start * self.strides[axis] * self.dtype.bits // 8
        shape = list(self.shape)
        shape[axis] = min(stop, shape[axis]) - start
        alignment = math.gcd(self.alignment, shift)
        return Strided(
            self.slot, self.dtype, tuple(shape), self.strides, alignment, self.offset + shift
        )

    def with_rows(self, rows: int) -> Strided:
        """As its maker would lay it out with that many rows. One row is taken to be dense."""
        if self.rows <= 1:
            step = max(self.columns * abs(self.strides[-1]), 1)
            return self.reshaped(
                (*self.batch, rows, self.columns),
                (*(s * rows for s in self.strides[:-2]), step, self.strides[-1]),
            )
        old, new = (count * abs(self.strides[-2]) for count in (self.rows, rows))

        def grown(step: int) -> int:
            if not old or abs(step) < old:
                return step
            return step + round_up(new, WIDEST_ALIGNMENT) if step % old else step // old * new

        return self.reshaped((*self.batch, rows, self.columns), [*map(grown, self.strides)])

    def overlaps_itself(self) -> bool:
        """False only where no two elements can share an address."""
        reach = 0
        for step, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and step <= reach:
                return self.size > 0
            reach += step * (extent - 1)
        return False
