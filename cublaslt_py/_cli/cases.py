"""A problem as the command's options describe it, and sweeps over those options."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import ArgumentError
from .._model import dtypes
from .._model.problem import EPILOGUES, PRECISIONS
from .._model.scales import BLOCKS, WHOLE

MAX_CASES = 100_000
MAX_FILE_BYTES = 16_000_000
TOO_MANY = f"The sweep has over {MAX_CASES:,} problems. Use larger steps, or split it."
GROUPS = {f"1x{size}": size for size in BLOCKS if 1 < size < WHOLE}  # scales, by their length in K
_SIZE = re.compile(r"[1-9][0-9]{0,9}([.,](?P<decimals>[0-9]{1,20}))?([eE]\+?(?P<power>0?[0-9]))?")
_THOUSANDS = re.compile(r"[0-9]{1,3}[.,][0-9]{3}")  # 4.000 is 4 or 4000
NAMED_PADDINGS = ("same", "valid")
_BITS = {"1": True, "0": False, "1.0": True, "0.0": False}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    name: str = ""
    m: int | None = None
    n: int | None = None
    k: int | None = None
    batch: int = 1
    dtype: str = "bfloat16"
    weight_dtype: str | None = None
    out_dtype: str | None = None
    layout: str = "nk"
    scales: str | None = None
    bias: bool = False
    epilogue: str | None = None
    precision: str = "default"
    scale_dtype: str | None = None
    zero_points: str | None = None
    experts: int | None = None
    top_k: int | None = None
    combine: bool = False
    images: int | None = None
    image_size: str | None = None  # sides, such as 56x56
    in_channels: int | None = None
    out_channels: int | None = None
    kernel_size: str | None = None
    stride: str | None = None
    padding: str | None = None
    dilation: str | None = None
    groups: int | None = None
    memory_format: str | None = None

    @property
    def is_conv(self) -> bool:
        return self.image_size is not None

    @property
    def size_names(self) -> tuple[str, str, str]:
        return ("images", "in_channels", "out_channels") if self.is_conv else ("m", "n", "k")

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(getattr(self, name) for name in self.size_names)

    def __str__(self) -> str:
        form = "conv {}x{}x{pixels} to {}" if self.is_conv else "{}x{}x{}"
        words = [self.name, form.format(*self.sizes, pixels=self.image_size), self.dtype]
        said = "name", "dtype", "image_size", *self.size_names
        for name, value in vars(self).items():
            if name not in said and value not in (getattr(Case, name), _PLAIN_WINDOWS.get(name)):
                bare = {"bias": name, "combine": name, "epilogue": value, "memory_format": value}
                words.append(bare.get(name, f"{name}={value}"))
        return " ".join(words).strip()


_PLAIN_WINDOWS = {"stride": "1", "padding": "0", "dilation": "1", "groups": 1}
# Filled in, so that a report names the whole geometry.
_CONV_DEFAULTS = {"images": 1, **_PLAIN_WINDOWS, "memory_format": "channels_first"}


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
_NOT_FOR_CONV = ("m", "n", "k", "batch", "layout", *EXPERT_OPTIONS)


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def parse_sweep(option: str, text: str) -> list[Any]:
    """The values in a list such as `1,16,128:512:128`, where a range includes its end."""
    parse = OPTIONS[option].parse
    parts: list[Sequence[Any]] = []
    try:
        for item in map(str.strip, text.split(",")):
            parts.append(_range(item) if parse is parse_size and ":" in item else [parse(item)])
    except ArgumentError as error:
        raise ArgumentError(f"{flag(option)}: {error}") from None
    if sum(map(len, parts)) > MAX_CASES:
        raise ArgumentError(TOO_MANY)
    return list(dict.fromkeys(itertools.chain(*parts)))


def _range(text: str) -> range:
    first, last, *step = (parse_size(part.strip()) for part in text.split(":"))
    if last < first or len(step) > 1:
        raise ArgumentError(f"{text!r:.40} is not a range: write FIRST:LAST or FIRST:LAST:STEP.")
    return range(first, last + 1, *step)


def expand(rows: Iterable[Mapping[str, Any]], sweeps: Mapping[str, Sequence[Any]]) -> list[Case]:
    """Each row, with every combination of the swept options that it does not set itself."""
    grids, count = [], 0
    for row in rows:
        grid = {**sweeps, **{option: [value] for option, value in row.items()}}
        [source] = grid.pop("source", [None])
        grid = _completed(grid, source)
        count += math.prod(map(len, grid.values()))
        if count > MAX_CASES:
            raise ArgumentError(TOO_MANY)
        grids.append(grid)
    return [
        Case(**dict(zip(grid, values, strict=True)))
        for grid in grids
        for values in itertools.product(*grid.values())
    ]


def _completed(grid: dict[str, Sequence[Any]], source: str | None) -> dict[str, Sequence[Any]]:
    """With the defaults of its kind, which is a convolution if it has any option of one."""
    needed: Iterable[str] = "mnk"
    if conv := next((name for name in CONV_OPTIONS if name in grid), None):
        for name in _NOT_FOR_CONV:
            # The profiler's own CSV fills in the defaults of a product.
            if any(value != getattr(Case, name) for value in grid.get(name, ())):
                instead = {"batch": "images", "layout": "memory_format"}.get(name)
                raise ArgumentError(
                    f"{f'{source}: ' if source else ''}{flag(conv)} describes a convolution, which "
                    f"takes no {flag(name)}.{f' Use {flag(instead)}.' if instead else ''}"
                )
        needed = CONV_OPTIONS
        grid = grid | {name: [x] for name, x in _CONV_DEFAULTS.items() if name not in grid}
    for name in needed:
        if name not in grid:
            where = f"{source}: {name} is missing. Fill it in, or give" if source else "Give"
            raise ArgumentError(f"{where} {flag(name)}.")
    return grid


def read_text(path: Path) -> str:
    with path.open(encoding="utf-8-sig") as file:
        try:
            text = file.read(MAX_FILE_BYTES + 1)
        except UnicodeDecodeError:
            raise ArgumentError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    if len(text) > MAX_FILE_BYTES:
        raise ArgumentError(f"{path} is over the limit of 16 MB.")
    return text
