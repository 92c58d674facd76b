"""The options that describe a problem: their help, and how each one's text is read."""

import contextlib
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from .._errors import ArgumentError
from .._model import dtypes
from .._model.problem import EPILOGUES, PRECISIONS
from .._model.scales import BLOCKS, WHOLE

GROUPS = {f"1x{size}": size for size in BLOCKS if 1 < size < WHOLE}  # scales, by their length in K
_SIZE = re.compile(r"[1-9][0-9]{0,9}([.,](?P<decimals>[0-9]{1,20}))?([eE]\+?(?P<power>0?[0-9]))?")
_THOUSANDS = re.compile(r"[0-9]{1,3}[.,][0-9]{3}")  # 4.000 is 4 or 4000
NAMED_PADDINGS = ("same", "valid")
_BITS = {"1": True, "0": False, "1.0": True, "0.0": False}


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    number = Decimal(text.replace(",", ".") if match and not _THOUSANDS.fullmatch(text) else 0)
    if not match or not 1 <= number < 2**31 or number % 1:
        raise ArgumentError(
            f"{text!r:.40} is not a size: write a whole number from 1 to 2^31 - 1, such as 4096, "
            "with no thousands separator."
        )
    # A spreadsheet saves 4096 as 4.10E+03. R's 1e+05 is exact.
    if int(match["power"] or 0) > len(match["decimals"] or "") and not text.split("e")[0].isdigit():
        raise ArgumentError(f"{text!r:.40} may have been rounded. Write all of the size's digits.")
    return int(number)


def _parse_sides(text: str, least: int = 1) -> str:
    parts = [part.strip() for part in re.split("[x\N{MULTIPLICATION SIGN}]", text.lower())]
    with contextlib.suppress(ArgumentError):
        sides = [0 if part in ("0", "0.0") else parse_size(part) for part in parts]
        if len(sides) <= 3 and min(sides) >= least:
            return "x".join(map(str, sides))
    raise ArgumentError(
        f"{text!r:.40} is not one to three whole numbers from {least} up, such as 3 or 3x3"
        f"{'' if least else ', nor same or valid'}."
    )


def _parse_padding(text: str) -> str:
    return text.lower() if text.lower() in NAMED_PADDINGS else _parse_sides(text, least=0)


def _one_of(*names: str, **meanings: object) -> Callable[[str], Any]:
    choices = {name: None if name == "none" else name for name in names} | meanings

    def parse(text: str) -> Any:
        if text.lower() not in choices:
            raise ArgumentError(f"{text!r:.40} is not one of {', '.join(choices)}.")
        return choices[text.lower()]

    return parse


def _parse_dtype(text: str) -> str:
    return dtypes.parse(text.lower(), "the type").name


def _parse_optional_dtype(text: str) -> str | None:
    return None if text.lower() == "none" else _parse_dtype(text)


def _parse_zero_points(text: str) -> str | None:
    if text.lower() == "number":
        return "number"
    try:
        return _parse_optional_dtype(text)
    except ArgumentError:
        raise ArgumentError(f"{text!r:.40} is not none, number, or a type such as uint8.") from None


parse_switch = _one_of(yes=True, no=False, true=True, false=False, **_BITS)


class Option(NamedTuple):
    parse: Callable[[str], Any]
    help: str


PRODUCT_OPTIONS = {
    "m": Option(parse_size, "rows of the activations; with --top-k, tokens"),
    "n": Option(parse_size, "columns of the product"),
    "k": Option(parse_size, "length of each sum"),
    "batch": Option(parse_size, "products in one call, each with its own weights (default 1)"),
    "dtype": Option(_parse_dtype, "type of the activations (default bf16)"),
    "weight_dtype": Option(_parse_optional_dtype, "type of the weights (default: the same)"),
    "out_dtype": Option(_parse_optional_dtype, "type of the result (default: as in matmul)"),
    "layout": Option(_one_of("nk", "kn"), "weights stored nk, as for linear (default), or kn"),
    "scales": Option(
        _one_of("none", "tensor", "channel", "block", *GROUPS),
        "scales of the 8-bit and 4-bit operands: none (default), tensor, channel, block, or groups "
        f"along K: {', '.join(GROUPS)}",
    ),
    "scale_dtype": Option(
        _parse_optional_dtype, "type of the weights' scales (default: the usual one for the format)"
    ),
    "zero_points": Option(
        _parse_zero_points,
        "of integer weights: none (default), number, or their type, for one with each scale",
    ),
    "bias": Option(parse_switch, "add a bias; `--bias no,yes` gives both"),
    "epilogue": Option(
        _one_of(*(name or "none" for name in EPILOGUES)),
        "none (default), relu, gelu, gelu_erf, silu, swiglu or geglu",
    ),
    "precision": Option(_one_of(*PRECISIONS), "default, tf32 or fast"),
    "experts": Option(
        parse_size, "experts, each with its own weights: grouped_linear, unless --top-k is given"
    ),
    "top_k": Option(parse_size, "experts that each token chooses: routed_linear"),
    "combine": Option(
        parse_switch, "with --top-k: take a row for each choice, and give their weighted sum"
    ),
}
CONV_OPTIONS = {
    "images": Option(parse_size, "images in one call (default 1)"),
    "image_size": Option(_parse_sides, "every side of an image: 16000, 56x56 or 8x28x28"),
    "in_channels": Option(parse_size, "channels of an image"),
    "out_channels": Option(parse_size, "filters; a gate leaves half as many channels"),
    "kernel_size": Option(_parse_sides, "sides of a filter, such as 3 or 1x7"),
    "stride": Option(_parse_sides, "pixels from one window to the next (default 1)"),
    "padding": Option(_parse_padding, "zeros at each end of an axis (default 0), same or valid"),
    "dilation": Option(_parse_sides, "pixels from one tap of a filter to the next (default 1)"),
    "groups": Option(parse_size, "groups of channels, each with its own filters (default 1)"),
    "memory_format": Option(
        _one_of("channels_first", "channels_last", nchw="channels_first", nhwc="channels_last"),
        "of images, filters and result: channels_first (default) or channels_last; nchw or nhwc",
    ),
}
OPTIONS = PRODUCT_OPTIONS | CONV_OPTIONS
EXPERT_OPTIONS = ("experts", "top_k", "combine")


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
