"""Verifies and times the chosen algorithms of each case."""

import contextlib
import dataclasses
import fnmatch
import functools
import math
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import Progress

from .._errors import ArgumentError, Error, NotSupportedError
from .._model.algo import Algo
from .._plan import Plan
from .._tuning.bench import Bench
from .._tuning.inputs import RandomInputs
from .._tuning.results import ALGO_FIELDS
from .cases import Case
from .problems import plan_of, problem_of
from .report import Row

HEAT_SIZE = 16  # algorithms timed in turns, beside the default
ROUNDS = 7
_BOUND_BY_MEMORY = Case(m=1, n=32768, k=8192, dtype="float16")


class Profiler:
    def __init__(self, options: Namespace, progress: Progress) -> None:
        self.rows: list[Row] = []
        self._options, self._progress = options, progress
        self._filters = [_parse_filter(text) for text in options.filter]
        if self._filters and options.algorithms == "default":
            raise ArgumentError("--filter needs --algorithms suggested or all.")

    def add(self, case: Case) -> None:
        """Adds the default's row, then the others from the fastest on. A failure is a row too."""
        rows: list[Row] = []
        try:
            if self._options.dry_run:
                problem_of(case, self._options.device)
                rows.append(Row(case, None, "not verified"))
            else:
                self._measure(case, rows)
        except Error as error:
            rows.append(_refusal(case, None, error))
        finally:
            self.rows += rows[:1] + sorted(rows[1:], key=lambda row: -(row.gain or 0))

    def _measure(self, case: Case, rows: list[Row]) -> None:
        plan = plan_of(case, self._options.device)
        assert plan.algo is not None
        algos = list(dict.fromkeys([plan.algo, *self._select(plan)]))
        peaks = _peak_rates(case, self._options.device)
        with contextlib.ExitStack() as resources:
            task = self._progress.add_task("Algorithms", total=len(algos), visible=len(algos) > 1)
            resources.callback(self._progress.remove_task, task)
            bench = Bench(plan, resources)
            for start in range(0, len(algos), HEAT_SIZE):
                heat = [self._verify(bench, case, x) for x in algos[start : start + HEAT_SIZE]]
                _time(bench, plan.algo, heat, peaks)
                rows += heat
                self._progress.advance(task, len(heat))
            wrong = next((row for row in rows if row.disposition == "incorrect"), None)
            if wrong and wrong.algo and self._options.save_incorrect:
                path = self._options.save_incorrect / f"{_file_stem(case)}.npz"
                _save_tensors(bench, wrong.algo, path)
                wrong.detail = f"tensors in {path}"
        if self._filters and not any(map(self._passes_filters, algos)):
            rows.append(Row(case, None, "not supported", "no algorithm matches --filter"))

    def _select(self, plan: Plan) -> list[Algo]:
        which = self._options.algorithms or ("all" if self._filters else "default")
        if which == "default":
            return []
        listed = plan.algorithms() if which == "all" else plan._suggestions()
        return list(filter(self._passes_filters, listed))

    def _passes_filters(self, algo: Algo) -> bool:
        return all(
            any(fnmatch.fnmatch(str(getattr(algo, field)).lower(), pattern) for pattern in patterns)
            for field, patterns in self._filters
        )

    def _verify(self, bench: Bench, case: Case, algo: Algo) -> Row:
        try:
            sampled = bench.result(algo, *bench.inputs.sample)
        except Error as error:
            return _refusal(case, algo, error)
        if self._options.no_verify:
            return Row(case, algo, "not verified")
        return Row(case, algo, "passed" if bench.inputs.matches(sampled) else "incorrect")


def _parse_filter(text: str) -> tuple[str, list[str]]:
    field, _, patterns = text.lower().partition("=")
    field = field.strip().replace("-", "_")
    if field not in ALGO_FIELDS or not patterns or "=" in patterns:
        raise ArgumentError(
            f"--filter {text} is not FIELD=LIST. Give one --filter for each field, out of "
            f"{', '.join(ALGO_FIELDS)}."
        )
    return field, [pattern.strip() for pattern in patterns.split(",")]


def _refusal(case: Case, algo: Algo | None, error: Error) -> Row:
    dispositions = {ArgumentError: "invalid", NotSupportedError: "not supported"}
    return Row(case, algo, dispositions.get(type(error), "failed"), str(error))


def _time(
    bench: Bench, default: Algo, heat: Sequence[Row], peaks: tuple[float, float] | None
) -> None:
    runners = {r.algo: r for r in heat if r.algo and r.disposition in ("passed", "not verified")}
    field = list(dict.fromkeys([default, *runners]))
    times = bench.race(field, _enough)
    operations, size = _work(bench.inputs)
    floor = max(operations / peaks[0], size / peaks[1]) if peaks else None
    for algo, seconds in zip(field, times, strict=True):
        if row := runners.get(algo):
            row.microseconds, row.gain = seconds * 1e6, times[0] / seconds
            row.tflops, row.gb_per_s = operations / seconds / 1e12, size / seconds / 1e9
            row.roofline_share = floor and floor / seconds


def _enough(rounds: int) -> bool:
    return rounds >= ROUNDS


def _work(inputs: RandomInputs) -> tuple[int, float]:
    """The operations, and the bytes that must be read or written."""
    problem = inputs.problem
    rows = inputs.routing.problem.pairs if inputs.routing else problem.batches * problem.m
    per_product = 8 if problem.a.dtype.is_complex else 2
    return per_product * rows * problem.n * problem.k, sum(map(inputs.bytes_used, problem.arrays))


def _peak_rates(case: Case, device: int) -> tuple[float, float] | None:
    """This card's operations a second on a large square product, and bytes on a thin one."""
    square = Case(m=4096, n=4096, k=4096, dtype=case.dtype, precision=case.precision)
    try:
        return _rates(square, device)[0], _rates(_BOUND_BY_MEMORY, device)[1]
    except Error:  # such as too little memory; the other figures still stand
        return None


@functools.cache
def _rates(case: Case, device: int) -> tuple[float, float]:
    plan = plan_of(case, device)
    assert plan.algo is not None
    with contextlib.ExitStack() as resources:
        bench = Bench(plan, resources)
        [seconds] = bench.race([plan.algo], _enough)
    operations, size = _work(bench.inputs)
    return operations / seconds, size / seconds


def _file_stem(case: Case) -> str:
    return str(dataclasses.replace(case, name="")).replace(" ", "-")


def _save_tensors(bench: Bench, algo: Algo, path: Path) -> None:
    inputs, problem = bench.inputs, bench.inputs.problem
    arrays = [array for array in problem.arrays if array is not problem.out]
    tensors: dict[str, Any] = {array.slot: inputs.whole(array) for array in arrays}
    everything = map(np.arange, (math.prod(problem.out.batch), *problem.out.shape[-2:]))
    tensors["result"] = bench.result(algo, *everything)
    # NumPy's files cannot hold the types of ml_dtypes.
    tensors = {name: x.astype(np.float32) if x.itemsize < 4 else x for name, x in tensors.items()}
    tensors |= zip(("batches", "rows", "columns"), inputs.sample, strict=True)
    np.savez(path, algo=str(algo), expected=inputs.expected, **tensors)
