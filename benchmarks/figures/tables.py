"""Markdown tables of entries."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import TypeVar

from figures.results import Entry, Results
from figures.summaries import SUMMARIES, Summary

LOSS = 0.95  # a ratio under this is listed as a loss
Key = TypeVar("Key", bound=Hashable)


def markdown(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Sequence[object]) -> str:
        return "| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(columns), "|---" * len(columns) + "|", *map(line, rows)])


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def _grouped(entries: Iterable[Entry], key: Callable[[Entry], Key]) -> dict[Key, list[Entry]]:
    groups: dict[Key, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return groups


def _ratio(ratio: float) -> str:
    """A loss is rounded down where it would otherwise read as none."""
    return f"{min(ratio, LOSS - 0.01) if ratio < LOSS else ratio:.2f}x"


def _time(microseconds: float) -> str:
    return f"{microseconds:.{1 if microseconds < 100 else 0}f}"


def _measures(entry: Entry) -> dict[str, str]:
    ours = {} if entry.ours is None else {"ours, µs": _time(entry.ours)}
    peers = {
        f"beside {peer}": f"**{_ratio(ratio)}**" if ratio < LOSS else _ratio(ratio)
        for peer, ratio in entry.ratios.items()
    }
    return {**ours, **peers, **entry.notes}


def _flat(entries: Sequence[Entry]) -> str:
    rows = [{**entry.labels, **_measures(entry)} for entry in entries]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return markdown(columns, ([row.get(column, "") for column in columns] for row in rows))


def _by_size(entries: Sequence[Entry]) -> str:
    sizes = list(dict.fromkeys(entry.size for entry in entries))

    def rows() -> Iterator[list[str]]:
        for same in _grouped(entries, lambda entry: entry.case).values():
            labels, cells = list(same[0].labels.values()), {x.size: _measures(x) for x in same}
            for measure in dict.fromkeys(name for cell in cells.values() for name in cell):
                yield [*labels, measure, *(cells.get(size, {}).get(measure, "") for size in sizes)]
                labels = [""] * len(labels)

    return markdown([*entries[0].labels, "", *sizes], rows())


def tables(entries: Sequence[Entry]) -> list[str]:
    return [
        f"## {title}\n\n{_flat(same) if same[0].size is None else _by_size(same)}"
        for title, same in _grouped(entries, lambda entry: entry.table).items()
    ]


def _figures(summary: Summary, ratios: Sequence[float]) -> list[str]:
    spread = f"{_ratio(min(ratios))} to {_ratio(max(ratios))}" if len(ratios) > 1 else ""
    return [summary.label, summary.peer, _ratio(geometric_mean(ratios)), spread]


def _targets(summary: Summary, ratios: Sequence[float]) -> str:
    figures = ("mean", geometric_mean(ratios), summary.mean), ("least", min(ratios), summary.least)
    return "; ".join(
        verdict(f"{name} {figure:.3f}x, target {target:.3g}x", figure >= target)
        for name, figure, target in figures
        if target
    )


def _measured(results: Results) -> Iterator[tuple[Summary, list[float]]]:
    for summary in SUMMARIES:
        if ratios := [ratio for _, ratio in summary.cells.of(results)]:
            yield summary, ratios


def summaries(results: Results) -> list[str]:
    """A section, if any summary has cells there."""
    rows = [[*_figures(*x), len(x[1]), _targets(*x)] for x in _measured(results)]
    columns = "case", "peer", "geometric mean", "range", "cells", "target"
    return [f"## Summary\n\n{markdown(columns, rows)}"] if rows else []


def headline(results: Results, folder: str, prominence: int) -> str:
    """Each row links to its script's page in that folder."""
    rows = []
    for summary, ratios in _measured(results):
        if summary.prominence >= prominence:
            label, *rest = _figures(summary, ratios)
            rows.append([f"[{label}]({folder}/{summary.cells.script}.md)", *rest])
    return markdown(("Case", "Peer", "Mean", "Range"), rows)


def losses(entries: Sequence[Entry]) -> list[list[str]]:
    """A row for each case and peer, with every size at which the ratio is under LOSS."""
    found: dict[tuple[str, str, str], list[str]] = {}
    for entry in entries:
        for peer, ratio in entry.ratios.items():
            if ratio < LOSS:
                where = "" if entry.size is None else f" at {entry.size}"
                labels = dict(entry.labels)
                name = labels.pop("peer", peer)  # a table with a row for each peer names it there
                key = entry.table, ", ".join(labels.values()), name
                found.setdefault(key, []).append(_ratio(ratio) + where)
    return [[*key, ", ".join(cells)] for key, cells in found.items()]
