"""From a convolution's shapes and options to its windows."""

import numbers
from typing import Any

from ..._errors import ArgumentError
from ..._model.arguments import check_extents
from ..._model.strided import Shape
from ..._model.windows import Axis


def check_ranks(x: Shape, weight: Shape) -> None:
    if not 3 <= len(weight) <= 5 or len(x) not in (len(weight) - 1, len(weight)):
        raise ArgumentError(
            f"x has shape {x} and weight {weight}, but weight must be (N, C / groups, *taps) with "
            "1, 2 or 3 axes of taps, and x must have channels, as many axes of pixels, and at most "
            "one of images."
        )


def axes_of(pixels: Shape, taps: Shape, options: Any, shapes: str) -> tuple[Axis, ...]:
    """`shapes` names those of the call, for an error."""
    strides = _for_each_axis("stride", options.stride, len(taps), 1)
    dilations = _for_each_axis("dilation", options.dilation, len(taps), 1)
    if 0 in taps:
        raise ArgumentError(f"{shapes}, so the filter is empty. It needs at least one tap.")
    spans = tuple((n - 1) * dilation + 1 for n, dilation in zip(taps, dilations, strict=True))
    paddings = _total_padding(options.padding, spans, strides)
    padded = tuple(n + padding for n, padding in zip(pixels, paddings, strict=True))
    check_extents(**{"a side of the padded input": max(padded)})
    if any(span > n for span, n in zip(spans, padded, strict=True)):
        raise ArgumentError(
            f"{shapes}, so the filter spans {spans} with its dilation, which is larger than the "
            f"padded input's {padded}. Add padding, or check the order of the axes."
        )

    def axis(i: int) -> Axis:
        """A step that is never taken is 1, so that it sets no two problems apart."""
        windows = (padded[i] - spans[i]) // strides[i] + 1
        steps = strides[i] if windows > 1 else 1, dilations[i] if taps[i] > 1 else 1
        before = paddings[i] // 2  # an odd zero goes after, as in torch
        return Axis(windows, taps[i], *steps, before)

    return tuple(map(axis, range(len(taps))))


def _total_padding(padding: Any, spans: Shape, strides: Shape) -> Shape:
    if not isinstance(padding, str):
        return tuple(2 * side for side in _for_each_axis("padding", padding, len(spans), 0))
    if padding not in ("same", "valid"):
        raise ArgumentError(f"padding is {padding!r}; use 'same', 'valid' or whole numbers.")
    if padding == "same" and max(strides) > 1:
        raise ArgumentError(
            f"padding is 'same', which needs a stride of 1, but stride is {strides}. "
            "Give the padding as numbers."
        )
    return tuple((span - 1) * (padding == "same") for span in spans)


def _for_each_axis(name: str, given: Any, count: int, least: int) -> Shape:
    values = given if isinstance(given, tuple | list) else (given,)
    if len(values) not in (1, count) or not all(is_whole(x, least) for x in values):
        raise ArgumentError(
            f"{name} is {given!r}; pass a whole number of at least {least}, or a tuple with one "
            f"for each of the filter's {count} axes."
        )
    return tuple(map(int, values)) * (count // len(values))


def is_whole(value: Any, least: int) -> bool:
    """Plans are found by equality, so 2.0 cannot be refused where 2 is taken."""
    return isinstance(value, numbers.Real) and not value < least and value % 1 == 0
