"""cublaslt-py profile"""

import importlib.util
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from .._errors import ArgumentError
from . import report
from .profiler import Profiler
from .selection import check_device, select_cases
from .terminal import INTERRUPTED, progress_bar

_PLOT_FORMATS = (".png", ".svg", ".pdf")
_WIDTH_IN_A_FILE = 240


def run(options: Namespace) -> int:
    cases = select_cases(options)
    _check_outputs(options)
    progress = progress_bar()
    profiler = Profiler(options, progress)
    if not options.dry_run:
        check_device(options.device)

    interrupted = False
    try:
        with progress:
            for case in progress.track(cases, description="Problems"):
                profiler.add(case)
    except KeyboardInterrupt:
        interrupted = True

    rows = profiler.rows
    for path, write in (
        (options.csv, report.write_csv),
        (options.json, report.write_json),
        (options.plot, report.write_plot),
    ):
        if path and rows:
            write(rows, path)
    Console(width=None if Console().is_terminal else _WIDTH_IN_A_FILE).print(report.table(rows))
    if interrupted:
        return INTERRUPTED
    return int(any(row.disposition in ("incorrect", "failed") for row in rows))


def _check_outputs(options: Namespace) -> None:
    """Refuses now what would otherwise fail, or overwrite an input, after a long sweep."""
    if options.plot:
        if options.plot.suffix.lower() not in _PLOT_FORMATS:
            raise ArgumentError(f"--plot {options.plot} must end in {', '.join(_PLOT_FORMATS)}.")
        if options.dry_run:
            raise ArgumentError("--dry-run times nothing, so there is nothing for --plot to draw.")
        if importlib.util.find_spec("matplotlib") is None:
            raise ArgumentError('--plot needs matplotlib: pip install "cublaslt-py[plot]"')
    taken: dict[Path, str] = {}
    for name in ("problems", "model", "csv", "json", "plot"):
        path = getattr(options, name)
        if path and (other := taken.setdefault(path.resolve(), name)) != name:
            raise ArgumentError(f"--{other} and --{name} are both {path}. Name another file.")
    for path in filter(None, (options.csv, options.json, options.plot)):
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.unlink()
    if options.save_incorrect:
        options.save_incorrect.mkdir(parents=True, exist_ok=True)
