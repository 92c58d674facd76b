"""Reads problems from a CSV file, as people type them and spreadsheets save them."""

import contextlib
import csv
import difflib
import io
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from .files import read_text
from .options import EXPERT_OPTIONS, OPTIONS, PRODUCT_OPTIONS
from .sweeps import MAX_CASES, TOO_MANY
from .terminal import note

_COLUMNS = ("name", *OPTIONS)
_MAX_COLUMNS = 1000
_DELIMITERS = ",;\t|"
_FAILED_FORMULA = re.compile(r"#N/A|#[A-Z/0]+[!?]")
# A "#" that is a whole cell heads a column of row numbers.
_COMMENT = re.compile(rf"(?!(#|{_FAILED_FORMULA.pattern})[{_DELIMITERS}])#")
_NUMBERED_NAME = re.compile(r"#\d+\b")
_TOTAL = re.compile(r"(grand |sub-?)?totals?( \(.*\))?:?", re.IGNORECASE)
_LAST_TOTAL = re.compile(r"(sum|average|mean):?", re.IGNORECASE)  # elsewhere, these may be names


def read_problem_list(path: Path, flags: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """The filled cells of each row, by column, with the row's place under "source".

    `flags` are the options that the command line gives.
    """
    rows = list(itertools.islice(_filled_rows(path), MAX_CASES + 2))
    if len(rows) - 1 > MAX_CASES:
        raise ArgumentError(TOO_MANY)
    columns: list[str] = []
    for source, cells in rows:
        try:
            if not columns:
                columns = _header(cells, [row for _, row in rows[1:]], flags)
            elif _is_total(columns, cells, last=len(rows) > 2 and cells is rows[-1][1]):
                note(f"{source} is a summary, and is skipped.")
            else:
                yield {"source": source, **_values(columns, cells)}
        except ArgumentError as error:
            raise ArgumentError(f"{source}: {error}") from None


def _filled_rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    lines = enumerate(io.StringIO(read_text(path)), 1)
    delimiter = ""
    header: list[str] = []
    for number, line in lines:
        if line.isspace():
            continue
        source = f"{path}, line {number}"
        if _COMMENT.match(line):
            if not header or line.count(delimiter) < len(header) - 1:
                continue
            if header[0].lower() != "name" or not _NUMBERED_NAME.match(line):
                note(f"{source} is skipped as a comment. If it is a row, quote its first cell.")
                continue
        delimiter = delimiter or max(_DELIMITERS, key=line.count)
        if number == 1 and line.startswith("sep="):  # Excel's own way to name the delimiter
            continue
        record = itertools.chain([line], (rest for _, rest in lines))  # a quoted cell may go on
        try:
            row = next(csv.reader(record, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise ArgumentError(f"{source}: {error}.") from None
        if "".join(row).strip():
            cells = [cell.strip() for cell in row]
            while not header and not cells[-1]:
                cells.pop()
            header = header or cells
            yield source, cells


def _header(cells: list[str], rows: list[list[str]], flags: Collection[str]) -> list[str]:
    if len(cells) > _MAX_COLUMNS:
        raise ArgumentError(
            f"the header has {len(cells):,} columns, and the limit is {_MAX_COLUMNS:,}. "
            "Write one problem in each row."
        )
    columns = [re.sub(r"[-\s]+", "_", cell.lower()) for cell in cells]
    if OPTIONS.keys().isdisjoint(columns):
        raise ArgumentError(
            f"the first row that is no # comment must name columns, out of {', '.join(_COLUMNS)}."
        )
    # A list of products may keep a stride or a kernel's name for its own purposes.
    given = {*columns, *flags}
    only_products = given >= set("mnk") and not given >= {"image_size", "kernel_size"}
    known = PRODUCT_OPTIONS if only_products else OPTIONS
    unused = [name for name in known if name not in columns]
    for index, (cell, column) in enumerate(zip(cells, columns, strict=True)):
        if column == "name" or column in known:
            if columns.count(column) > 1:
                raise ArgumentError(f"there are two columns called {column}.")
            continue
        values = {row[index] for row in rows if index < len(row)}
        if column:
            if meant := _misspelt(column, values, unused):
                raise ArgumentError(f"{cell!r:.40} is not a column. Did you mean {meant}?")
            kind = " of a product" * (column in OPTIONS)
            note(f"The column {cell!r:.40} is not an option{kind}, and is ignored.")
            columns[index] = "ignored"
        elif not any(cells[:index]) and any(values):
            columns[index] = "index"  # pandas and R put their row labels first, with no heading
            note(f"Column {index + 1} has no heading, and is ignored.")
    return columns


def _misspelt(column: str, values: set[str], options: list[str]) -> str | None:
    """The option whose name is very like the column's, or is like it and takes its values."""
    for option in difflib.get_close_matches(column, options, cutoff=0.65):
        if difflib.get_close_matches(column, [option], cutoff=0.8):
            return option
        if option in EXPERT_OPTIONS and option not in column:
            continue  # "repeats" is like "experts", and holds counts too
        for value in values:
            with contextlib.suppress(ArgumentError):
                OPTIONS[option].parse(value)
                return option
    return None


def _is_total(columns: list[str], cells: list[str], last: bool) -> bool:
    labels = next(filter(None, cells)), dict(zip(columns, cells, strict=False)).get("name", "")
    return any(_TOTAL.fullmatch(x) or (last and _LAST_TOTAL.fullmatch(x)) for x in labels)


def _values(columns: list[str], cells: list[str]) -> dict[str, Any]:
    if _FAILED_FORMULA.fullmatch(cells[0]):
        raise ArgumentError(f"{cells[0]!r:.40} is a spreadsheet's error. Mend or delete the row.")
    if len(cells) < len(columns) or any(cells[len(columns) :]):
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
