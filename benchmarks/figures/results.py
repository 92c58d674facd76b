"""What the scripts measure, as it is saved: a file for each script, and a line for each entry."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

RUN, FAILURES = "Run", "Failures"  # tables that any script can have

Size = int | str


class Entry(NamedTuple):
    """A row of a table or, if it has a size, one column of that row."""

    table: str
    labels: Mapping[str, str]  # by column
    size: Size | None = None
    ours: float | None = None  # µs
    peers: Mapping[str, Sequence[float]] = {}  # each one's µs, and how many times faster we are
    notes: Mapping[str, str] = {}

    @property
    def case(self) -> str:
        return ", ".join(self.labels.values())

    @property
    def ratios(self) -> dict[str, float]:
        return {peer: ratio for peer, (_, ratio) in self.peers.items()}

    def line(self) -> str:
        fields = {name: x for name, x in self._asdict().items() if x not in (None, {})}
        return json.dumps(fields, ensure_ascii=False)


Results = Mapping[str, Sequence[Entry]]  # by script


def read(folder: Path) -> Results:
    return {
        path.stem: [Entry(**json.loads(line)) for line in path.read_bytes().splitlines()]
        for path in sorted(folder.glob("*.jsonl"))
    }


class Cells(NamedTuple):
    """A choice among one script's timings. `table`, `case` and `peer` match from the start."""

    script: str
    table: str = ""
    case: str = ""
    sizes: Collection[Size] | None = None
    peer: str = ""

    def of(self, results: Results) -> Iterator[tuple[Entry, float]]:
        """Each entry, with its ratio to the fastest of the peers that match."""
        for entry in results.get(self.script, ()):
            ratios = [x for peer, x in entry.ratios.items() if re.match(self.peer, peer)]
            named = re.match(self.table, entry.table) and re.match(self.case, entry.case)
            if ratios and named and (self.sizes is None or entry.size in self.sizes):
                yield entry, min(ratios)
