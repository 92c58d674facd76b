"""From a convolution's options to the shapes and geometry that conv is given."""

from typing import Any

from .._errors import ArgumentError
from .._model.strided import Shape
from .cases import Case
from .options import NAMED_PADDINGS


def operand_shapes(case: Case) -> tuple[Shape, Shape]:
    """Those of x and the weight, with torch's axes. conv itself checks that they fit."""
    images, channels, n = case.sizes
    pixels, taps = _numbers(case.image_size), _numbers(case.kernel_size)
    if len(taps) not in (1, len(pixels)):
        raise ArgumentError(
            f"--kernel-size {case.kernel_size} and --image-size {case.image_size} differ in their "
            "number of sides. Write every side of the image, as in 56x56."
        )
    if case.scales not in (None, "tensor", "channel"):
        raise ArgumentError(
            f"--scales is {case.scales}, but a convolution's are tensor or channel."
        )
    taps *= len(pixels) // len(taps)
    return (images, channels, *pixels), (n, channels // (case.groups or 1), *taps)


def geometry(case: Case) -> dict[str, Any]:
    given = {name: getattr(case, name) for name in ("stride", "padding", "dilation")}
    options = {name: x if x in NAMED_PADDINGS else _numbers(x) for name, x in given.items() if x}
    return {**options, "groups": case.groups or 1}


def _numbers(sides: str | None) -> Shape:
    assert sides
    return tuple(map(int, sides.split("x")))
