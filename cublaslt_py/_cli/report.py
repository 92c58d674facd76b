"""The profiler's rows, as a table, CSV, JSON and a plot."""

import collections
import csv
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from .._model.algo import Algo
from .._tuning.results import configuration
from .cases import Case
from .terminal import printable

COLOURS = {
    "passed": "green",
    "incorrect": "bold red",
    "failed": "red",
    "not supported": "yellow",
    "invalid": "yellow",
    "not verified": "dim",
}
TABLE_ROWS, TABLE_ROWS_PER_CASE = 1000, 10
PLOTTED_SERIES = 20


@dataclasses.dataclass
class Row:
    case: Case
    algo: Algo | None
    disposition: str
    detail: str = ""
    microseconds: float | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    roofline_share: float | None = None
    gain: float | None = None

    def record(self) -> dict[str, Any]:
        fields = {**vars(self.case), **vars(self), "algo": self.algo and str(self.algo)}
        del fields["case"]
        return {name: round(x, 4) if isinstance(x, float) else x for name, x in fields.items()}


def table(rows: Sequence[Row]) -> Table:
    """Shows each case's first rows, and every one that went wrong."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    for heading in ("problem", "algorithm"):
        result.add_column(heading, overflow="fold")
    result.add_column("disposition", no_wrap=True)
    for heading in ("us", "TFLOP/s", "GB/s", "roofline", "gain"):
        result.add_column(heading, justify="right", no_wrap=True)
    formats = ("{:.1f}", "{:.1f}", "{:.0f}", "{:.0%}", "{:.2f}x")
    seen: collections.Counter[Case] = collections.Counter()
    for row in rows:
        seen[row.case] += 1
        hidden = seen[row.case] > TABLE_ROWS_PER_CASE or result.row_count >= TABLE_ROWS
        if hidden and row.disposition not in ("incorrect", "failed"):
            continue
        figures = (row.microseconds, row.tflops, row.gb_per_s, row.roofline_share, row.gain)
        result.add_row(
            Text(printable(row.case) if seen[row.case] == 1 else ""),
            Text(printable(f"{_label(row.algo)} {row.detail}".strip())),
            Text(row.disposition, COLOURS[row.disposition]),
            *(
                "" if x is None else form.format(x)
                for form, x in zip(formats, figures, strict=True)
            ),
        )
    counts = collections.Counter(row.disposition for row in rows)
    result.caption = ", ".join(f"{count} {disposition}" for disposition, count in counts.items())
    if left_out := len(rows) - result.row_count:
        result.caption += f". {left_out} more rows are only in --csv and --json."
    result.caption_justify = "left"
    return result


def _label(algo: Algo | None) -> str:
    """Shorter than its repr, for a terminal's width."""
    if algo is None:
        return ""
    plain = configuration(Algo(algo.provider))
    shown = (
        f"{name}={value}" for name, value in configuration(algo).items() if value != plain[name]
    )
    return " ".join([algo.provider, *shown])


def write_csv(rows: Sequence[Row], path: Path) -> None:
    records = [row.record() for row in rows]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(records[0])
        writer.writerows([_inert(value) for value in record.values()] for record in records)


def _inert(value: object) -> object:
    """Keeps a spreadsheet from running text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def write_json(rows: Sequence[Row], path: Path) -> None:
    path.write_text(json.dumps([row.record() for row in rows], indent=2) + "\n", encoding="utf-8")


def write_plot(rows: Sequence[Row], path: Path) -> None:
    """Plots each problem's best TFLOP/s against the size that varies most."""
    from matplotlib.figure import Figure

    timed = [(row.case, row.tflops) for row in rows if row.tflops is not None]
    place = max(range(3), key=lambda i: len({case.sizes[i] for case, _ in timed}))
    names = sorted({case.size_names[place].upper() for case, _ in timed})
    series: dict[str, dict[int, float]] = {}
    for case, tflops in timed:
        axis = case.size_names[place]
        others: dict[str, Any] = {axis: axis.upper()}
        points = series.setdefault(printable(dataclasses.replace(case, **others)), {})
        points[getattr(case, axis)] = max(tflops, points.get(getattr(case, axis), 0))

    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    labels = list(series)[:PLOTTED_SERIES]
    lines = [
        axes.plot(*zip(*sorted(series[label].items()), strict=True), "o-")[0] for label in labels
    ]
    if len(series) > len(labels):
        axes.set_title(f"The first {len(labels)} of {len(series)} series")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=" or ".join(names), ylabel="TFLOP/s", ylim=(0, None))
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, labels, fontsize="small").get_texts():
        text.set_parse_math(False)
    figure.savefig(path)
