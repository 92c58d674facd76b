"""Markdown tables, printed row by row so that an interrupted run keeps what it measured."""

import textwrap
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import geometric_mean

LEVEL = 0.98  # "level with" a peer: within the 2% by which two timings of one kernel differ

failures: list[str] = []
_traced: set[str] = set()


@contextmanager
def attempt(label: str, trace: bool = False) -> Iterator[None]:
    """Reports an exception as a row and carries on, so that one case never hides the others.

    With `trace`, the first exception from each place also goes to stderr in full.
    """
    try:
        yield
    except Exception as error:
        failures.append(label)
        # Ending a spoilt capture raises too, and would hide what spoilt it.
        while isinstance(error.__context__, Exception) and not error.__suppress_context__:
            error = error.__context__
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        where = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 400)
        row(label, f"FAILED at {where}: {cause}")
        if trace and where not in _traced:
            _traced.add(where)
            traceback.print_exception(error)


def table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    texts = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(text.replace("|", "\\|") for text in texts) + " |", flush=True)


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else '**missed**'}"


def at_least(ratio: float, target: float | None) -> tuple[str, str]:
    """The cells for a speed ratio and for its target, if it has one."""
    return f"{ratio:.3f}x", "" if target is None else verdict(f"{target:.3g}x", ratio >= target)


def summary_table() -> None:
    table("Summary", "case", "shapes", "geometric mean", "target", "worst shape", "target")


def summary_row(
    label: str, ratios: Sequence[float], mean: float | None = None, worst: float | None = None
) -> None:
    if ratios:
        row(
            label,
            len(ratios),
            *at_least(geometric_mean(ratios), mean),
            *at_least(min(ratios), worst),
        )
