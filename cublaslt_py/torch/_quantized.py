"""A quantized weight as plain data, and the real values that it stands for."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cublaslt_py as lt

from .._model.scales import block_of
from .._model.strided import ceil_div

FP4 = "float4_e2m1fn"
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_PART_ELEMENTS = 1 << 21  # small beside a layer, also as several float32 copies


class Quantized(NamedTuple):
    """(values - zero) * scale * factor, of shape (N, K), or (E, N, K) for experts."""

    values: Tensor  # int8 or FP8, or with a `packing` uint8
    scale: Tensor  # a grid of blocks, with as many axes as `values`
    zero: Tensor | None = None  # of the scale's shape
    factor: Tensor | None = None  # one for each matrix
    # Which input each stored column meets: (..., P, K), for a matrix of P equal parts along N.
    order: Tensor | None = None
    packing: str | None = None  # the 4-bit type of which a byte holds two

    @property
    def shape(self) -> tuple[int, ...]:
        *others, columns = self.values.shape
        return *others, columns * (2 if self.packing else 1)

    @property
    def block(self) -> tuple[int, int]:
        """A whole axis is a block of its own length."""
        axes = zip(self.shape[-2:], self.scale.shape[-2:], strict=True)
        rows, columns = (max(n, 1) if count == 1 else block_of(n, count) for n, count in axes)
        return rows, columns

    def parts(self) -> Iterator[tuple[Any, "Quantized"]]:
        """Views of two axes that cover it, each with its index into the real weight."""
        if self.values.ndim == 3:
            yield from ((index, self.expert(index)) for index in range(len(self.values)))
        elif self.factor is not None or self.block[0] > 1:
            yield ..., self
        else:
            step = ceil_div(_PART_ELEMENTS, max(self.shape[1], 1))
            for rows in (slice(start, start + step) for start in range(0, self.shape[0], step)):
                zero = None if self.zero is None else self.zero[rows]
                yield (
                    rows,
                    self._replace(values=self.values[rows], scale=self.scale[rows], zero=zero),
                )

    def mapped(self, function: Callable[[Any], Tensor]) -> "Quantized":
        return Quantized._make(
            [*(x if x is None else function(x) for x in self[:-1]), self.packing]
        )

    def expert(self, index: int) -> "Quantized":
        return self.mapped(lambda tensor: tensor[index])

    def codes(self) -> Tensor:
        """The stored values, in float32."""
        if self.packing is None:
            return self.values.float()
        bits = unpacked(self.values)
        if self.packing != FP4:
            return (bits ^ 8).float() - 8 if self.packing == "int4" else bits.float()
        magnitudes = torch.tensor(FP4_MAGNITUDES, device=bits.device, dtype=torch.float32)
        return torch.cat([magnitudes, -magnitudes])[bits.int()]

    def spread(self, grid: Tensor) -> Tensor:
        """A value for each block, in a shape that broadcasts to the weight's."""
        for axis, block, extent in zip((-2, -1), self.block, self.shape[-2:], strict=True):
            if 1 < block < extent:
                grid = grid.repeat_interleave(block, axis).narrow(axis, 0, extent)
        return grid

    def real(self, codes: Tensor) -> Tensor:
        """What these codes stand for, in float32 and in the stored order."""
        if self.zero is not None:
            codes = codes - self.spread(self.zero.float())
        return codes * self.spread(self.whole_scale())

    def whole_scale(self) -> Tensor:
        return self.scale.float() if self.factor is None else self.scale.float() * self.factor

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        result = self.values.new_empty(self.shape, dtype=dtype)
        for index, part in self.parts():
            real = part.real(part.codes())
            result[index] = real if part.order is None else reordered(real, part.order.argsort())
        return result


def reordered(matrix: Tensor, order: Tensor) -> Tensor:
    parts = matrix.reshape(len(order), -1, matrix.shape[1])
    return parts.gather(2, order[:, None].expand(parts.shape)).flatten(0, 1)


def unpacked(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def packed(nibbles: Tensor) -> Tensor:
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def as_bytes(tensor: Tensor) -> Tensor:
    """Few of torch's functions take FP8 types, but all of them move bytes."""
    return reinterpreted(tensor, torch.uint8)


def reinterpreted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Along the last axis. view alone minds the strides of axes of length 1."""
    *others, length = tensor.shape
    flat = tensor.contiguous().view(-1).view(dtype)
    return flat.view(*others, length * tensor.itemsize // dtype.itemsize)


def with_row_scales(weight: Quantized) -> Quantized:
    """The same weight, with blocks one row high."""
    rows = torch.arange(weight.shape[-2], device=weight.values.device) // weight.block[0]

    def by_row(grid: Tensor) -> Tensor:
        return as_bytes(grid)[..., rows, :].view(grid.dtype)

    zero = None if weight.zero is None else by_row(weight.zero)
    return weight._replace(scale=by_row(weight.scale), zero=zero)


def without_idle_zeros(weight: Quantized) -> Quantized:
    """Unsigned codes whose zero points are all in the middle run faster as signed ones."""
    middle, signs = (8, 0x88) if weight.packing else (128, 0x80)
    if weight.zero is None or weight.values.dtype != torch.uint8 or (weight.zero != middle).any():
        return weight
    values = (weight.values ^ signs).view(torch.uint8 if weight.packing else torch.int8)
    return weight._replace(values=values, zero=None, packing=weight.packing and "int4")


def stacked(name: str, experts: Sequence[Sequence[Quantized]]) -> Quantized:
    """One weight (E, N, K) from each expert's parts along N."""
    parts, count = [part for expert in experts for part in expert], len(experts)
    forms = {(x.packing, x.values.dtype, x.scale.dtype, x.block, x.zero is None) for x in parts}
    if len(forms) > 1:
        raise lt.NotSupportedError(f"The experts of {name} are not all quantized in the same way.")
    height = parts[0].block[0]
    if len(parts) > count and (height not in (1, 128) or parts[0].shape[0] % height):
        parts = [with_row_scales(part) for part in parts]

    def each(field: str) -> Any:
        """(E, P, ...), or (E, 1, ...) where every expert's parts agree."""
        joined = torch.stack([getattr(part, field) for part in parts]).unflatten(0, (count, -1))
        return joined[:, :1].contiguous() if (joined == joined[:, :1]).all() else joined

    def rows(field: str) -> Any:
        grids = [getattr(part, field) for part in parts]
        joined = None if grids[0] is None else torch.cat([as_bytes(grid) for grid in grids])
        return None if joined is None else joined.view(grids[0].dtype).unflatten(0, (count, -1))

    factors = None if parts[0].factor is None else each("factor")
    if factors is not None and factors.shape[1] > 1:  # a call takes one for each expert
        parts, factors = [x._replace(scale=x.whole_scale(), factor=None) for x in parts], None
    order = None
    if any(part.order is not None for part in parts):
        in_order = torch.arange(parts[0].shape[1], device=parts[0].values.device)[None]
        parts = [x._replace(order=in_order) if x.order is None else x for x in parts]
        order = each("order").flatten(1, 2)
    factor = None if factors is None else factors.flatten()
    return Quantized(rows("values"), rows("scale"), rows("zero"), factor, order, parts[0].packing)
