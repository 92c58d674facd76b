"""Row counts that share their choice of algorithm, so that a new one is cheap to plan."""

from collections.abc import Iterator

from .strided import round_up

MOST_CLOSE_ROWS = 8192  # up to here, a group is no higher than the smallest tile
MOST_TYPICAL_ROWS = 1 << 17
BAND_ROWS = 2048  # whose tiles run side by side, so that they share their reads of the weights


def typical_rows(m: int) -> int:
    """The M whose algorithm `m` rows get. Tiles are multiples of 8 rows high."""
    if m <= 16:
        return m
    step = 8 if m <= MOST_CLOSE_ROWS else (1 << (m - 1).bit_length()) // 64
    return min(round_up(m, step), MOST_TYPICAL_ROWS)


def telling_rows(length: int) -> Iterator[int]:
    """Enough rows of that length to meet every route: each group, and at times each alignment."""
    m = 0
    # A product of short rows is not large yet at the last group.
    while m < MOST_TYPICAL_ROWS or m * max(length, 1) < 1 << 30:
        m = typical_rows(m + 1) if m < MOST_TYPICAL_ROWS else 2 * m
        if 16 < m <= 256 or m % 128 == 0:
            yield from (m - 4, m - 2, m - 1)
        yield m
