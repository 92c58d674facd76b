"""Reads problems from a CSV file, as people type them and spreadsheets save them."""

import csv
import difflib
import io
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from .cases import MAX_CASES, OPTIONS, TOO_MANY, read_text

_COLUMNS = ("name", *OPTIONS)
# A "#" that is a whole cell heads a column of row numbers.
_COMMENT = re.compile(r"^#(?![,;\t|]).*", re.MULTILINE)


def read_problem_list(path: Path) -> Iterator[dict[str, Any]]:
    """The filled cells of each row, by column, with the row's place under "source"."""
    rows = list(itertools.islice(_filled_rows(path), MAX_CASES + 2))
    if len(rows) - 1 > MAX_CASES:
        raise ArgumentError(TOO_MANY)
    columns: list[str] = []
    for line, cells in rows:
        source = f"{path}, line {line}"
        try:
            if columns:
                yield {"source": source, **_values(columns, cells)}
            else:
                columns = _header(cells)
        except ArgumentError as error:
            raise ArgumentError(f"{source}: {error}") from None


def _filled_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    text = _COMMENT.sub("", read_text(path))
    first_line = next((line for line in text.split("\n") if line.strip()), "")
    delimiter = max(",;\t|", key=first_line.count)
    text = re.sub(r"\Asep=.", "", text)  # Excel's own way to name the delimiter
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if "".join(row).strip():
                yield reader.line_num, [cell.strip() for cell in row]
    except csv.Error as error:
        raise ArgumentError(f"{path}, line {reader.line_num}: {error}.") from None


def _header(cells: list[str]) -> list[str]:
    columns = [re.sub(r"[-\s]+", "_", cell.lower()) for cell in cells]
    if OPTIONS.keys().isdisjoint(columns):
        raise ArgumentError(
            f"the first row that is no # comment must name columns, out of {', '.join(_COLUMNS)}."
        )
    for cell, column in zip(cells, columns, strict=True):
        if column in _COLUMNS and columns.count(column) > 1:
            raise ArgumentError(f"there are two columns called {column}.")
        if column and column not in _COLUMNS:
            unused = [name for name in OPTIONS if name not in columns]
            if near := difflib.get_close_matches(column, unused, 1, cutoff=0.65):
                raise ArgumentError(f"{cell!r:.40} is not a column. Did you mean {near[0]}?")
            print(f"The column {cell!r:.40} is not an option, and is ignored.", file=sys.stderr)
    return columns


def _values(columns: list[str], cells: list[str]) -> dict[str, Any]:
    if any(columns[len(cells) :]) or any(cells[len(columns) :]):
        raise ArgumentError(f"the row has {len(cells)} cells and the header {len(columns)}.")
    values = {}
    for column, cell in zip(columns, cells, strict=False):
        if cell and not column:
            raise ArgumentError(f"{cell!r:.40} is under no heading.")
        if not cell or column not in _COLUMNS:
            continue
        try:
            values[column] = cell if column == "name" else OPTIONS[column].parse(cell)
        except ArgumentError as error:
            raise ArgumentError(f"column {column}: {error}") from None
    return values
