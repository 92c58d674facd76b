"""From lists of options' values, and rows that set some of them, to every case."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._errors import ArgumentError
from .cases import PLAIN_WINDOWS, Case
from .options import CONV_OPTIONS, EXPERT_OPTIONS, OPTIONS, flag, parse_size

MAX_CASES = 100_000
TOO_MANY = f"The sweep has over {MAX_CASES:,} problems. Use larger steps, or split it."
_NOT_FOR_CONV = ("m", "n", "k", "batch", "layout", *EXPERT_OPTIONS)
# Filled in, so that a report names the whole geometry.
_CONV_DEFAULTS = {"images": 1, **PLAIN_WINDOWS, "memory_format": "channels_first"}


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
