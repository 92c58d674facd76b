"""The kinds of step that a plan is made of. They say what to compute, not how."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar

from .._dtypes import DType
from .scales import Scale
from .strided import (
    VECTOR_BYTES,
    WIDEST_ALIGNMENT,
    Shape,
    Slot,
    Strided,
    dense_strides,
    round_up,
)


@dataclass(frozen=True)
class Terms:
    """The part of the formula that one step applies to its product. Arrays broadcast to it."""

    host_factor: bool = False  # the call's alpha, times the scales that are host numbers
    scale_a: Strided | None = None  # (M, 1)
    scale_b: Strided | None = None  # (1, N)
    dq_scale: Strided | None = None
    addend: Strided | None = None  # times the call's beta
    bias: Strided | None = None
    epilogue: str | None = None
    scale_out: Strided | None = None
    host_scale_out: bool = False


@dataclass(frozen=True, repr=False)
class Step:
    kind: ClassVar[str] = "numpy"
    reason: str

    def __repr__(self) -> str:
        return f"<{self.kind}: {self.reason}>"


@dataclass(frozen=True, repr=False)
class Pack(Step):
    """out = source * scale, converted. Where out is larger than source, it gets zeros."""

    kind: ClassVar[str] = "pack"
    source: Strided
    out: Strided
    scale: Scale | None = None
    divides: bool = False  # by the scale, or without one by the call's host scale_out
    columns_are_m: bool = False


@dataclass(frozen=True, repr=False)
class Finish(Step):
    """out = the terms applied to a product, which may be a constant, and is cropped to fit."""

    kind: ClassVar[str] = "finish"
    product: Strided | float
    out: Strided
    terms: Terms


@dataclass(frozen=True, repr=False)
class Gemm(Step):
    """One cublasLtMatmul: out = epilogue(a @ b.T * scales + addend + bias) * out_multiplier."""

    kind: ClassVar[str] = "gemm"
    a: Strided
    b: Strided
    out: Strided
    precision: str = "default"
    host_factor: bool = False
    scale_a: Scale | None = None
    scale_b: Scale | None = None
    addend: Strided | None = None
    bias: Strided | None = None
    epilogue: str | None = None
    out_multiplier: Strided | None = None


@dataclass(frozen=True, repr=False)
class Decode(Step):
    """The whole call in one launch of the decode kernel. Its two scales are the block ones."""

    kind: ClassVar[str] = "decode"
    a: Strided
    b: Strided
    out: Strided
    scale_a: Scale | None
    scale_b: Scale | None
    terms: Terms


@dataclass(frozen=True, repr=False)
class Quantize(Step):
    """scale = each block's largest magnitude / largest, or 1 for 0; out = source / scale.

    With no `largest`, scale gets the magnitude itself, for a later step to reduce further.
    """

    kind: ClassVar[str] = "quantize"
    source: Strided
    block: tuple[int, int]
    scale: Strided
    largest: float | None = None
    out: Strided | None = None


@dataclass
class Recipe:
    """Steps in order, and the scratch memory that they share."""

    steps: list[Step] = field(default_factory=list)
    scratch_bytes: int = 0

    def temporary(self, dtype: DType, shape: Shape, padded: bool = True) -> Strided:
        """New scratch in C order. If `padded`, each row starts on a 16-byte boundary."""
        multiple = max(VECTOR_BYTES // dtype.itemsize, 1) if padded else 1
        strides = dense_strides(shape, multiple)
        array = Strided(Slot.scratch, dtype, shape, strides, offset=self.scratch_bytes)
        elements = math.prod(shape[:-1]) * round_up(shape[-1], multiple)
        self.scratch_bytes += round_up(elements * dtype.itemsize, WIDEST_ALIGNMENT)
        return array

    def packed(
        self,
        reason: str,
        source: Strided,
        dtype: DType,
        extents: Shape,
        scale: Scale | None = None,
        columns_are_m: bool = False,
    ) -> Strided:
        """A copy with dense, aligned rows. What all batches share is copied once."""
        batch = source.batch
        if not any(source.strides[:-2]) and not (scale and any(scale.values.strides[:-2])):
            source = source.first_matrix()
            scale = scale and Scale(scale.values.first_matrix(), scale.block)
        out = self.temporary(dtype, (*source.batch, *extents))
        self.steps.append(Pack(reason, source, out, scale, columns_are_m=columns_are_m))
        return out.broadcast((*batch, *extents))
