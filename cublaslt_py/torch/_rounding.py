"""Rounding real values into a quantized weight: a new one, or one that is written to."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._model.strided import ceil_div
from ._quantized import FP4, FP4_MAGNITUDES, Quantized, packed, reordered

INT4 = "int4"
Recipe = torch.dtype | str  # an 8-bit type with a scale for each row, or INT4
GROUP = 128
_LEAST_SHARE_KEPT = 0.95


class _Codes(NamedTuple):
    """The values of a type. Integers are like floats that are all subnormal."""

    least: float
    largest: float
    finest_step: float = 1
    epsilon: float = 0


_CODES = {
    torch.int8: _Codes(-128, 127),
    torch.uint8: _Codes(0, 255),
    "int4": _Codes(-8, 7),
    "uint4": _Codes(0, 15),
    FP4: _Codes(-6, 6, 0.5, 0.5),
    torch.float8_e4m3fn: _Codes(-448, 448, 2**-9, 2**-3),
    torch.float8_e5m2: _Codes(-57344, 57344, 2**-16, 2**-2),
}


def recipe_of(weight: Quantized) -> Recipe:
    return INT4 if weight.packing else weight.values.dtype


@torch.no_grad()
def quantized(weight: Tensor, recipe: Recipe) -> Quantized:
    """`weight` is (N, K) or (E, N, K), with any strides, and may be on the meta device."""
    *rows, columns = weight.shape
    if isinstance(recipe, torch.dtype):
        scale = weight.new_empty((*rows, 1), dtype=torch.float32)
        made = Quantized(weight.new_empty(weight.shape, dtype=recipe), scale)
    else:
        scale = weight.new_empty((*rows, ceil_div(columns, GROUP)))
        values = weight.new_empty((*rows, columns // 2), dtype=torch.uint8)
        made = Quantized(values, scale, torch.empty_like(scale, dtype=torch.uint8), packing="uint4")
    if weight.numel() and not weight.is_meta:
        for index, part in made.parts():
            real = weight[index].float()
            fitted = _fitted(part, real)
            _store(part, fitted, _rounded(fitted, real))
    return made


@torch.no_grad()
def rewrite(stored: Quantized, weight: Tensor) -> None:
    """In place, so that ties and captured graphs follow. Unchanged blocks keep their bits."""
    if weight.numel() and not weight.is_meta:
        for index, part in stored.parts():
            _rewrite(
                part, weight[index] if part.order is None else reordered(weight[index], part.order)
            )


def _rewrite(part: Quantized, weight: Tensor) -> None:
    old_codes = part.codes()
    old, real = part.real(old_codes), weight.float()
    change = real - old.to(weight.dtype)
    changed = _blocks(part, change).ne(0).any(3).any(1)
    if not changed.any():
        return
    if part.factor is not None:
        _fit_factor(part, real)
    fitted = _fitted(part, real, changed)
    codes = _rounded(fitted, real).where(part.spread(changed), old_codes)
    # The old values lie on the grid, so a change of under half a step, as an adapter's is, would
    # round back to them. Rounding at random keeps it on average.
    if ((fitted.real(codes) - old) * change).sum() < _LEAST_SHARE_KEPT * change.square().sum():
        random = torch.Generator(real.device).manual_seed(hash(change.sum().item()))
        noise = torch.rand(real.shape, generator=random, device=real.device, dtype=real.dtype) - 0.5
        codes = _rounded(fitted, real, noise).where(part.spread(changed), old_codes)
    _store(part, fitted, codes)


def _codes_of(part: Quantized) -> _Codes:
    return _CODES[part.packing or part.values.dtype]


def _blocks(part: Quantized, matrix: Tensor) -> Tensor:
    """Axes 1 and 3 run within a block. Partial blocks are filled with 0."""
    (height, width), (rows, columns) = part.block, part.shape
    if rows % height or columns % width:
        matrix = pad(matrix, (0, -columns % width, 0, -rows % height))
    return matrix.reshape(-1, height, matrix.shape[1] // width, width)


def _fit_factor(part: Quantized, real: Tensor) -> None:
    """Moves a power of two between the scales and their factor, so that 8-bit scales reach."""
    factor, peak = part.factor, real.abs().max()
    if factor is not None and part.scale.dtype in _CODES and peak > 0:
        reach = _codes_of(part).largest * _CODES[part.scale.dtype].largest
        shift = (peak / (reach * factor)).log2().ceil().exp2()
        factor.mul_(shift)
        part.scale.copy_(part.scale.float() / shift)


def _fitted(part: Quantized, real: Tensor, changed: Tensor | None = None) -> Quantized:
    """With new scales and zero points, in float32, whose range holds 0 and each block's values."""
    codes, blocks, dtype = _codes_of(part), _blocks(part, real), part.scale.dtype
    low, high = blocks.amin((1, 3)).clamp(max=0), blocks.amax((1, 3)).clamp(min=0)
    span, reach = high - low, codes.largest - codes.least
    if part.zero is None:
        span, reach = torch.maximum(high, -low), codes.largest
    scale = span / torch.full_like(span, reach)  # on a GPU, torch divides by a number inexactly
    if part.factor is not None:
        scale = scale / part.factor
    if dtype == torch.float8_e8m0fnu:
        scale = scale.log2().ceil().exp2()
    elif dtype in _CODES:
        scale = scale.clamp(_CODES[dtype].finest_step, _CODES[dtype].largest)
    scale = scale.to(dtype).float()
    scale = scale.where(scale != 0, 1)
    if changed is not None:
        scale = scale.where(changed, part.scale.float())
    fitted = part._replace(scale=scale)
    if part.zero is None:
        return fitted
    zero = codes.least - low / fitted.whole_scale()
    zero = zero.round().clamp(codes.least, codes.largest).nan_to_num()
    return fitted._replace(zero=zero if changed is None else zero.where(changed, part.zero.float()))


def _rounded(fitted: Quantized, real: Tensor, noise: Tensor | None = None) -> Tensor:
    codes = _codes_of(fitted)
    exact = real / fitted.spread(fitted.whole_scale())
    if fitted.zero is not None:
        exact += fitted.spread(fitted.zero)
    step: Tensor | float = 1
    if codes.epsilon:
        power_of_two = (exact.view(torch.int32) & 0x7F800000).view(torch.float32)
        step = (power_of_two * codes.epsilon).clamp_(codes.finest_step, math.inf)
        exact /= step
    if noise is not None:
        exact += noise
    # A block with a NaN has a NaN scale, which keeps it.
    return exact.round_().mul_(step).clamp_(codes.least, codes.largest).nan_to_num_()


def _store(part: Quantized, fitted: Quantized, codes: Tensor) -> None:
    if part.packing == FP4:
        magnitudes = codes.new_tensor(FP4_MAGNITUDES)
        codes = torch.bucketize(codes.abs().contiguous(), magnitudes) + 8 * codes.signbit()
    part.values.copy_(
        packed(codes.to(torch.int8).view(torch.uint8) & 15) if part.packing else codes
    )
    part.scale.copy_(fitted.scale)
    if part.zero is not None and fitted.zero is not None:
        part.zero.copy_(fitted.zero)
