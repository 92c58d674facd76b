"""Every check of conv's arguments."""

import math
from typing import Any, NamedTuple

from ..._errors import ArgumentError
from ..._model import scales
from ..._model.arguments import Arguments, check_extents
from ..._model.problem import GATES
from ..._model.scales import Scale
from ..._model.strided import Shape, Strided
from ..._model.windows import ConvProblem, channels_moved, is_channels_last
from ..checks import (
    addend_of,
    bias_of,
    check_numbers,
    check_options,
    check_scales,
    check_types,
    is_aliased,
    one_element,
    out_of,
    result_width,
    shared_fields,
    zero_of,
)
from .geometry import axes_of, check_ranks, is_whole


class Options(NamedTuple):
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    channels_last: bool = False
    epilogue: str | None = None
    out_dtype: Any = None
    precision: str = "default"
    batch_invariant: bool = False
    algo: Any = None
    b_dtype: Any = None  # already applied to the b that `describe` is given
    whole_zero: int | None = None  # whole_number(zero_b)


def describe(options: Options, given: Arguments) -> ConvProblem:
    check_options(options)
    given.require_arrays("a", "b", optional=("bias", "addend", "out"))
    arrays, last = given.arrays, bool(options.channels_last)
    x, weight = arrays["a"], arrays["b"]
    shapes = f"x has shape {x.shape}{' with channels last' * last} and weight {weight.shape}"
    check_ranks(x.shape, weight.shape)
    rank = len(weight.shape)
    missing = rank - len(x.shape)  # the axis of images

    def as_image(array: Strided) -> Strided:
        array = array.with_axis(-rank) if missing else array
        return array if last else channels_moved(array, True)

    a, b = as_image(x), channels_moved(weight, True)
    check_types(a.dtype, b.dtype, options.epilogue)
    if a.dtype.bits < 8:
        raise ArgumentError(f"x is {a.dtype}, but only the weight of conv may have 4 bits.")
    check_numbers(given, a.dtype)
    groups = _groups(options, a, b, shapes)
    axes = axes_of(a.shape[1:-1], b.shape[1:-1], options, shapes)
    images, windows, n = a.shape[0], tuple(axis.windows for axis in axes), b.shape[0]
    check_extents(M=images * math.prod(windows), N=n, K=math.prod(b.shape[1:]))

    def as_given(channels: int) -> Shape:
        return ((images, *windows, channels) if last else (images, channels, *windows))[missing:]

    def over_b(values: Strided | None) -> Scale | None:
        return values and _by_channel(values, weight)

    check_scales(given, "scale_a", "scale_b")
    width = result_width(n, options.epilogue)
    out = out_of(given, options, as_given(width), a.dtype)
    result = Strided.dense("out", out.dtype, out.shape)
    stored_last = is_channels_last(a)
    if stored_last and not last:
        moved = channels_moved(Strided.dense("out", out.dtype, (images, *windows, width)), False)
        result = moved.reshaped(moved.shape[missing:], moved.strides[missing:])
    out = arrays.get("out", result)
    addend = addend_of(given, as_given(n), a.dtype)

    return ConvProblem(
        result_shape=result.shape,
        a=a,
        b=b,
        out=as_image(out),
        bias=bias_of(arrays.get("bias"), n, a.dtype),
        addend=addend and as_image(addend),
        scale_a=_by_tensor(arrays.get("scale_a")),
        scale_b=over_b(arrays.get("scale_b")),
        zero_b=zero_of(given, a.dtype, b.dtype, options.whole_zero, over_b),
        dq_scale=one_element(arrays.get("dq_scale")),
        **shared_fields(options, given),
        beta=given.factors("beta") if addend else (),
        aliased=is_aliased(given, addend, out),
        axes=axes,
        groups=groups,
        result=result,
        channels_last=last,
        stored_last=stored_last,
    )


def _groups(options: Options, a: Strided, b: Strided, shapes: str) -> int:
    if not is_whole(options.groups, 1):
        raise ArgumentError(f"groups is {options.groups!r}; pass a whole number of at least 1.")
    groups, n = int(options.groups), b.shape[0]
    if a.columns % groups or n % groups:
        raise ArgumentError(
            f"{shapes}, but {groups} groups must divide both the {a.columns} channels of x and the "
            f"{n} of the result."
        )
    if a.columns != groups * b.columns:
        each = f" in each of {groups} groups" * (groups > 1)
        raise ArgumentError(
            f"{shapes}, so x has {a.columns // groups} channels{each} and weight takes "
            f"{b.columns}. weight is (N, C / groups, *taps), whatever channels_last is."
        )
    if groups > 1 and options.epilogue in GATES:
        raise ArgumentError(
            f"epilogue is {options.epilogue!r}, which would pair the channels of different groups. "
            "It needs groups=1."
        )
    return groups


def _by_tensor(values: Strided | None) -> Scale | None:
    if values and values.size != 1:
        raise ArgumentError(
            f"scale_a has shape {values.shape}, but a window mixes pixels and channels, so it must "
            "be a number or one element."
        )
    return values and scales.fit(values, (1, 1), ())


def _by_channel(values: Strided, weight: Strided) -> Scale:
    n = weight.shape[0]
    if values.size != 1 and (values.size, values.shape[0]) != (n, n):
        raise ArgumentError(
            f"{values.slot} has shape {values.shape}, but weight has shape {weight.shape}. Pass "
            f"one value, or one for each channel of the result: ({n},), or ({n}, 1, ...)."
        )
    return scales.fit(values.reshaped((values.size, 1), (sum(values.strides), 0)), (n, 1), ())
