"""A convolution: a product whose rows are windows of an image."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .dtypes import INT4, INT8, UINT4, UINT8
from .problem import Problem
from .scales import Scale, fit
from .strided import VECTOR_BYTES, Shape, Strided, dense_strides, padded_row

# What the copy engine's map of windows has bits for.
MOST_SPAN = {1: 1 << 15, 2: 1 << 7, 3: 1 << 4}  # by the number of axes
MOST_STRIDE = 8


class Axis(NamedTuple):
    """Along it, tap t of window w is the pixel w * stride + t * dilation - before."""

    windows: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def last(self) -> int:
        """Where the last window starts."""
        return (self.windows - 1) * self.stride - self.before

    @property
    def end(self) -> int:
        return self.last + self.span

    def is_padded(self, extent: int) -> bool:
        return self.before > 0 or self.end > extent


def channels_moved(array: Strided, to_last: bool) -> Strided:
    """From (B, C, ...) to (B, ..., C), or back."""
    rank = len(array.shape)
    order = [0, *range(2, rank), 1] if to_last else [0, rank - 1, *range(1, rank - 1)]
    return array.reshaped(*([values[i] for i in order] for values in (array.shape, array.strides)))


def is_channels_last(image: Strided) -> bool:
    """In memory. With one channel, or one pixel, an image is not."""
    _, *steps, channel = map(abs, image.strides)
    return 0 < channel < min(filter(None, steps), default=0)


def by_pixels(image: Strided) -> Strided | None:
    """With one axis between the first and the last."""
    return image.joined(1, len(image.shape) - 1)


def has_columns(image: Strided) -> bool:
    """Whether each of several channels is dense over the pixels of an image."""
    flat = by_pixels(image)
    return flat is not None and flat.strides[1] == 1 and flat.strides[2] != 0


@dataclass(frozen=True)
class Windows:
    """They are (groups, B x windows, K). K is the taps by a group's channels, or the reverse."""

    image: Strided  # (B, *pixels, C)
    axes: tuple[Axis, ...]
    groups: int = 1
    channels_first: bool = False  # along K

    @property
    def rows(self) -> Shape:
        return (self.image.shape[0], *(axis.windows for axis in self.axes))

    @property
    def k(self) -> int:
        return math.prod(axis.taps for axis in self.axes) * self.image.columns // self.groups

    @property
    def padded(self) -> list[bool]:
        return list(map(Axis.is_padded, self.axes, self.image.shape[1:]))

    def unpadded(self) -> Strided:
        """(groups, B, *windows, *the axes of K). Where there is padding, it leaves the image."""
        image_step, *steps, channel_step = self.image.strides
        pairs, channels = (
            list(zip(self.axes, steps, strict=True)),
            self.image.columns // self.groups,
        )
        outer = [(self.groups, channels * channel_step), (self.image.shape[0], image_step)]
        windows = [(axis.windows, axis.stride * step) for axis, step in pairs]
        taps = [(axis.taps, axis.dilation * step) for axis, step in pairs]
        taps.insert(0 if self.channels_first else len(taps), (channels, channel_step))
        return self.image.reshaped(*zip(*outer, *windows, *taps, strict=True))

    def as_rows(self) -> Strided | None:
        """(groups, B, *windows, K), if each window already lies in the image as a row."""
        view = self.unpadded()
        return None if any(self.padded) else view.joined(2 + len(self.axes), len(view.shape))


@dataclass(frozen=True, repr=False, kw_only=True)
class ConvProblem(Problem):
    """Channels come last, whatever the call and the memory say.

    a is (B, *pixels, C), b is (N, *taps, C / groups), and out and addend are (B, *windows, N).
    The scales and the bias are those of a product with no batch.
    """

    axes: tuple[Axis, ...]
    groups: int
    result: Strided  # a new one, with the caller's axes
    channels_last: bool  # among those
    stored_last: bool  # is_channels_last(a), which a part with a side of 1 no longer shows

    @property
    def m(self) -> int:
        return math.prod(self.out.shape[:-1])

    @property
    def n(self) -> int:
        return self.b.shape[0]

    @property
    def k(self) -> int:
        return math.prod(self.b.shape[1:])

    @property
    def batches(self) -> int:
        return 1

    @property
    def results(self) -> tuple[Strided, ...]:
        return (self.result,)

    def _operand_words(self, m: str) -> list[str]:
        windows, *others = zip(*self.axes, strict=True)
        names = "image", "result", "filter", "stride", "dilation", "padding"
        sizes = zip(names, (self.a.shape[1:-1], windows, *others), strict=True)
        words = [
            f"{m}x{self.n}x{self.k}",
            *(f"{name}={'x'.join(map(str, x))}" for name, x in sizes),
        ]
        words += [f"groups={self.groups}"] * (self.groups > 1)
        return words + [f"{name}={_layout(getattr(self, name))}" for name in ("a", "b", "out")]

    def simplified(self) -> ConvProblem:
        return self

    def with_images(self, count: int) -> Iterator[ConvProblem]:
        """The same call on another batch. One image does not show whether all share the addend."""

        def resized(x: Strided) -> Strided:
            step = x.strides[0] if x.shape[0] > 1 else x.reach[1]
            return x.reshaped((count, *x.shape[1:]), (step, *x.strides[1:]))

        addends = [self.addend and resized(self.addend)]
        if self.addend and self.addend.shape[0] == 1:
            addends.append(self.addend.broadcast((count, *self.addend.shape[1:])))
        for addend in addends:
            yield replace(self, a=resized(self.a), out=resized(self.out), addend=addend)

    def copy_of_b(self, k: int) -> Strided:
        """The layout of b with rows of `k` values, in whole bytes and padded to 16."""
        dtype = self.b.dtype
        if dtype.bits == 4:
            dtype = {INT4: INT8, UINT4: UINT8}.get(dtype, self.a.dtype)
        return Strided.dense("b", dtype, (self.b.size // k, padded_row(k, dtype)))

    def part(self, axis: int, start: int, stop: int) -> ConvProblem:
        """For that stretch of an axis of out, with only the pixels that it reads."""
        axes, pixels = list(self.axes), (start, stop)
        if axis:
            whole = axes[axis - 1]
            first = start * whole.stride - whole.before
            axes[axis - 1] = whole._replace(windows=stop - start, before=max(-first, 0))
            low = min(max(first, 0), self.a.shape[axis])
            pixels = low, low + max(axes[axis - 1].end, 0)
        out, addend = (x and x.sliced(axis, start, stop) for x in (self.out, self.addend))
        assert out
        a = self.a.sliced(axis, *pixels)
        return replace(self, a=a, out=out, addend=addend, axes=tuple(axes))

    def as_product(self, a: Strided, b: Strided) -> Problem:
        """With a (groups, M, K) and b (N, K). The rows of out and addend must be evenly spaced."""
        batch, width = (self.groups,) * (self.groups > 1), self.n // self.groups

        def by_group(array: Strided) -> Strided:
            """From (N, columns), or one value."""
            return array.split(0, (*batch, width)) if batch and array.size > 1 else array

        def rows(array: Strided | None) -> Strided | None:
            flat = array and array.flattened(2)
            return flat and by_group(flat.transposed()).transposed()

        def grid(scale: Scale | None) -> Scale | None:
            return scale and fit(by_group(scale.values), (width, a.columns), batch)

        return self.plain(
            a=a if batch else a.first_matrix(),
            b=by_group(b),
            **{name: rows(getattr(self, name)) for name in ("out", "bias", "addend")},
            scale_a=grid(self.scale_a),
            scale_b=grid(self.scale_b),
            zero_b=self.zero_b and replace(self.zero_b, array=grid(self.zero_b.array)),
        )


def _layout(image: Strided) -> str:
    """The type, the order in memory, and whatever sets it apart from a dense, aligned image."""
    last = is_channels_last(image)
    one = (image if last else channels_moved(image, False)).sliced(0, 0, 1)
    words = [image.dtype.name, "channels_last" if last else "channels_first"]
    words += ["strided"] * (one != one.reshaped(one.shape, dense_strides(one.shape)))
    return "/".join(words + [f"align{image.alignment}"] * (image.alignment < VECTOR_BYTES))
