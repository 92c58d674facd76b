"""Collects what a script measures. Entries are saved as they come, so a cut run keeps its own."""

import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from figures.results import FAILURES, RUN, Entry, Size
from figures.tables import summaries, tables

failures: list[str] = []
_entries: list[Entry] = []  # of the script that is running
_files: list[Path] = []  # where they are saved, if anywhere
_traced: set[str] = set()


class Time(float):
    """The median of its rounds, in each of which every contender had a turn."""

    rounds: Sequence[float]

    @classmethod
    def of(cls, rounds: Sequence[float]) -> "Time":
        time = cls(median(rounds))
        time.rounds = rounds
        return time


def speedup(ours: float, peer: float) -> float:
    """Round by round where they took turns, so that a card that slows partway favours neither."""
    if isinstance(ours, Time) and isinstance(peer, Time):
        return median(y / x for x, y in zip(ours.rounds, peer.rounds, strict=True))
    return peer / ours


def keep(*entries: Entry) -> None:
    for entry in entries:
        _entries.append(entry)
        if entry.table == FAILURES:
            failures.append(entry.case)
        for path in _files:
            with path.open("a", encoding="utf-8") as file:
                print(entry.line(), file=file)


def entries_of(function: Callable[..., object], *arguments: Any) -> list[Entry]:
    """To be run in a worker process, whose parent keeps the result."""
    function(*arguments)
    return _entries


def _texts(cells: Mapping[str, object]) -> dict[str, str]:
    return {name: f"{x:.1f}" if isinstance(x, float) else str(x) for name, x in cells.items()}


class Table:
    def __init__(self, title: str, *columns: str) -> None:
        self.title, self.columns = title, columns

    def _labels(self, cells: Sequence[object]) -> dict[str, str]:
        return _texts(dict(zip(self.columns, cells, strict=True)))

    def row(self, *cells: object) -> None:
        keep(Entry(self.title, self._labels(cells)))

    def compare(
        self,
        *cells: object,
        ours: float,
        peers: Mapping[str, float],
        size: Size | None = None,
        notes: Mapping[str, object] | None = None,
    ) -> None:
        """Our time beside the peers'. Those with the same cells and other sizes share a row."""
        beside = {name: (round(x, 2), round(speedup(ours, x), 4)) for name, x in peers.items()}
        labels = self._labels(cells)
        keep(Entry(self.title, labels, size, round(ours, 2), beside, _texts(notes or {})))


@contextmanager
def attempt(label: str) -> Iterator[None]:
    """Reports an exception and carries on, so that one case never hides the others."""
    try:
        yield
    except Exception as error:
        # Ending a spoilt capture raises too, and would hide what spoilt it.
        while isinstance(error.__context__, Exception) and not error.__suppress_context__:
            error = error.__context__
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        where = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 400)
        Table(FAILURES, "case", "where", "cause").row(label, where, cause)
        if where not in _traced:
            _traced.add(where)
            traceback.print_exception(error)


@contextmanager
def reporting(script: str, folder: Path | None, setting: Mapping[str, str]) -> Iterator[None]:
    """Prints the script's tables at its end. Its file in the folder, if given, is replaced."""
    _entries.clear()
    _files[:] = [folder / f"{script}.jsonl"] if folder else []
    for path in _files:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
    print(f"Running {script}.", file=sys.stderr, flush=True)
    Table(RUN, *setting).row(*setting.values())
    try:
        yield
    finally:
        sections = *tables(_entries), *summaries({script: _entries})
        print(f"# {script}", *sections, sep="\n\n", end="\n\n", flush=True)
