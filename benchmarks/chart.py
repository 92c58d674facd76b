"""Draws the README's bar chart from the table under "## Headline" in docs/benchmarks.md."""

import argparse
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
HEADING = "## Headline"
LABEL_WIDTH, BAR_WIDTH, VALUE_WIDTH, ROW_HEIGHT, MARGIN = 400, 300, 60, 38, 14

Bar = tuple[str, str, float]  # case, peer, ratio


def read_bars(page: str) -> list[Bar]:
    section = re.search(rf"^{HEADING}[ \t]*$(.*?)(?=^#|\Z)", page, re.MULTILINE | re.DOTALL)
    lines = [line.strip() for line in section[1].splitlines()] if section else []
    bars = []
    for line in [line for line in lines if line.startswith("|")][2:]:
        cells = re.fullmatch(r"\|([^|]+)\|([^|]+)\|[ *]*(\d+(?:\.\d+)?)x[ *]*\|", line)
        if not cells:
            raise ValueError(f"the row {line!r} is not like '| case | peer | 1.23x |'")
        case, peer = (cell.replace("`", "").strip() for cell in cells.groups()[:2])
        bars.append((case, peer, float(cells[3])))
    if not bars:
        raise ValueError(f"it has no table under {HEADING!r}")
    return bars


def draw(bars: list[Bar]) -> str:
    unit = BAR_WIDTH / max(1, *(ratio for _, _, ratio in bars))
    bottom = MARGIN + ROW_HEIGHT * len(bars)
    width, height = LABEL_WIDTH + BAR_WIDTH + VALUE_WIDTH, bottom + 2 * MARGIN
    label, level = f'x="{LABEL_WIDTH - 10}" text-anchor="end"', round(LABEL_WIDTH + unit)
    small = 'font-size="11" fill="#59636e"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        "<title>How many times faster than each peer</title>",
        '<rect width="100%" height="100%" rx="6" fill="white"/>',
    ]
    for index, (case, peer, ratio) in enumerate(bars):
        top, length = MARGIN + ROW_HEIGHT * index, round(ratio * unit)
        colour = "#2f7d32" if ratio >= 1 else "#b3541e"
        value_x = max(LABEL_WIDTH + length, level) + 6
        parts += [
            f'<text {label} y="{top + 13}">{escape(case)}</text>',
            f'<text {label} y="{top + 27}" {small}>beside {escape(peer)}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{top + 4}" width="{length}" height="22" fill="{colour}"/>',
            f'<text x="{value_x}" y="{top + 20}">{ratio:.2f}x</text>',
        ]
    parts += [
        f'<path d="M{level} {MARGIN}V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 14}" text-anchor="middle" {small}>the peer, 1x</text>',
        "</svg>\n",
    ]
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, default=DOCS / "benchmarks.md")
    parser.add_argument("--out", type=Path, default=DOCS / "headline.svg")
    options = parser.parse_args()
    try:
        bars = read_bars(options.page.read_text(encoding="utf-8-sig"))
        options.out.write_text(draw(bars), encoding="utf-8")
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw {options.page}: {error}")


if __name__ == "__main__":
    main()
