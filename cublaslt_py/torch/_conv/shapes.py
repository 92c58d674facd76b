"""A convolution's geometry, and its result's layout, also from sizes that are symbols."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

import cublaslt_py as lt

from ..._model.dtypes import UINT8
from ..._model.strided import Shape, Strided, dense_strides
from ..._model.windows import Axis, channels_moved, is_channels_last
from ..._operations.conv.arguments import Options
from ..._operations.conv.geometry import axes_of, check_ranks, is_whole
from ..._producers.framework import usual_strides
from .._operator import weight_shape, width

_WIDE = 2**30  # pixels


def geometry_arguments(
    stride: Any, padding: Any, dilation: Any, groups: Any = 1, channels_last: Any = False
) -> dict[str, Any]:
    """An operator's argument has one type, so "same" and "valid" arrive as `named_padding`."""
    is_named = isinstance(padding, str)
    return {
        "stride": _integers("stride", stride),
        "padding": _integers("padding", 0 if is_named else padding),
        "named_padding": padding if is_named else None,
        "dilation": _integers("dilation", dilation),
        "groups": _integer("groups", groups),
        "channels_last": channels_last,
    }


def _integers(name: str, given: Any) -> list[int]:
    return [_integer(name, x) for x in (given if isinstance(given, (tuple, list)) else [given])]


def _integer(name: str, value: Any) -> int:
    if not (isinstance(value, int) or is_whole(value, 0)):
        raise lt.ArgumentError(f"{name} takes whole numbers, not {value!r}.")
    return int(value)


def channel_axis(x: Tensor, weight: Tensor, channels_last: bool) -> int:
    """From the end. A tracer needs the ranks, and the library checks the rest as it runs."""
    check_ranks(tuple(x.shape), tuple(weight.shape))
    return -1 if channels_last else 1 - weight.ndim


def filter_axes(weight: Tensor, given: dict[str, Any]) -> list[tuple[Axis, int]]:
    """Each axis, whatever the image, with the padding after it.

    The library checks the options over a wide image, since the real sizes would get guards.
    """
    taps = tuple(map(int, weight_shape(weight, given.get("b_dtype"))[2:]))
    named = given.get("named_padding")
    stride, padding, dilation = (tuple(given[name]) for name in ("stride", "padding", "dilation"))
    options = Options(stride, padding if named is None else named, dilation)
    axes = axes_of((_WIDE,) * len(taps), taps, options, f"weight has shape {tuple(weight.shape)}")
    return [(x, x.span - 1 - x.before if named == "same" else x.before) for x in axes]


def result_layout(x: Tensor, weight: Tensor, given: dict[str, Any]) -> tuple[Shape, Shape]:
    """As the library lays it out, or with `torch_order` as torch's own convolution does on CUDA."""
    channels = channel_axis(x, weight, given["channels_last"])
    missing = weight.ndim - x.ndim  # the axis of images
    image = x[None] if missing else x
    pixels = image.shape[1:-1] if channels == -1 else image.shape[2:]
    windows = [
        (size + axis.before + after - axis.span) // axis.stride + 1
        for size, (axis, after) in zip(pixels, filter_axes(weight, given), strict=True)
    ]
    if any(count < 1 for count in windows):
        raise lt.ArgumentError(
            f"x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}, so the filter is "
            "larger than the padded input. Add padding, or check the order of the axes."
        )
    n = width(weight_shape(weight, given.get("b_dtype"))[0], given.get("epilogue"))
    shape = (image.shape[0], *windows, n)
    strides = dense_strides(shape)
    if channels != -1:
        shape, strides = ((v[0], v[-1], *v[1:-1]) for v in (shape, strides))
        if given.get("torch_order"):
            strides = strides if _torch_puts_channels_last(image, weight) else dense_strides(shape)
        elif is_channels_last(channels_moved(_strided(image.shape, image.stride()), True)):
            return shape[missing:], usual_strides(_strided(shape[missing:], strides[missing:]))
        else:
            strides = dense_strides(shape)
    return shape[missing:], strides[missing:]


def torch_ordered_out(x: Tensor, weight: Tensor, *steps: Any) -> Tensor | None:
    """The `out` that gives a plain call torch's strides, or None if it has them anyway.

    `steps` are the stride, padding and dilation.
    """
    key = [tuple(step) if type(step) is list else step for step in steps]
    layout = _layout_if_other(x.shape, x.stride(), weight.shape, weight.stride(), *key)
    return layout and x.new_empty_strided(*layout)


@functools.lru_cache(4096)
def _layout_if_other(
    shape: Shape, strides: Shape, filter_shape: Shape, filter_strides: Shape, *steps: Any
) -> tuple[Shape, Shape] | None:
    x = torch.empty_strided(shape, strides, device="meta")
    weight = torch.empty_strided(filter_shape, filter_strides, device="meta")
    given = geometry_arguments(*steps)
    ours, torchs = (result_layout(x, weight, {**given, "torch_order": on}) for on in (False, True))
    return None if ours == torchs else torchs


def _torch_puts_channels_last(image: Tensor, weight: Tensor) -> bool:
    """If either suggests it. In one dimension it makes x contiguous first, and adds an axis."""
    voters = [weight.unsqueeze(2)] if weight.ndim == 3 else [image, weight]
    return any(suggest_memory_format(x) != torch.contiguous_format for x in voters)


def _strided(shape: Shape, strides: Shape) -> Strided:
    return Strided("", UINT8, tuple(shape), strides)
