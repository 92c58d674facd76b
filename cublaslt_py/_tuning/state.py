"""The process's tuning results, and the blocks that add to them."""

import contextlib
import dataclasses
import functools
import math
import numbers
import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import _native, _runtime
from .._errors import ArgumentError, CudaError, TuningFileError
from .._plan import Plan
from . import results
from .buckets import bucket, serves
from .results import Finding

ENVIRONMENT_VARIABLE = "CUBLASLT_PY_TUNING"
_Bucket = tuple[str, int, str, int]  # the card, cuBLAS, the problem, and the bucket of its M


@dataclasses.dataclass(eq=False)
class _Block:
    path: Path | None
    seconds: float
    thread: threading.Thread = dataclasses.field(default_factory=threading.current_thread)
    used: set[Finding] = dataclasses.field(default_factory=set)
    postponed: dict[_Bucket, Plan] = dataclasses.field(default_factory=dict)

    def save(self) -> None:
        if self.path is not None:
            results.merge(self.path, self.used.copy())


_known: dict[_Bucket, dict[int, Finding]] = {}
_blocks: list[_Block] = []
_timing = threading.Lock()  # two searches at once would spoil each other's times


@contextlib.contextmanager
def autotune(path: str | os.PathLike[str] | None = None, *, seconds: float = 2.0) -> Iterator[None]:
    """Tunes each new problem that any thread meets inside the block, for `seconds` each.

    The results stay in use afterwards. With `path`, they are also saved to that file, and what it
    already holds is not tuned again. What another thread could not wait for is tuned at the end.
    """
    if not isinstance(seconds, numbers.Real) or not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds must be a positive, finite number, not {seconds!r}.")
    block = _Block(None if path is None else Path(path).expanduser().absolute(), float(seconds))
    if block.path is not None:
        _remember(results.merge(block.path, []))  # a bad path fails before any work is done
    _blocks.append(block)
    _native.outdate_plans()
    with contextlib.ExitStack() as at_the_end:
        at_the_end.callback(block.save)
        try:
            yield
        finally:
            _blocks.remove(block)
        for plan in list(block.postponed.values()):
            with _timing:
                _tune_once(plan, [*_blocks, block])


def load_tuning(path: str | os.PathLike[str]) -> int:
    """Uses a file of tuning results. Returns how many of its entries apply to this machine."""
    findings = _read_for_this_machine(Path(path).expanduser())
    _remember(findings)
    _native.outdate_plans()
    return len(findings)


def choose(plan: Plan, capturing: bool, launching: bool = True, has_run: bool = False) -> Plan:
    """The plan to run in place of the default `plan`.

    A block's own thread, and one that only plans, wait to tune. Any other tunes a call that is new
    if nobody else is tuning, and otherwise leaves it to the block's end.
    """
    if plan.algo is None or not plan.problem.k:  # with no K, experts still run their epilogue
        return plan
    _load_environment()
    if not (_known or _blocks):
        return plan
    finding, blocks = _nearest(plan), _blocks.copy()
    if finding is None and blocks and capturing:
        plan._reusable = False  # so that the next call outside a capture tunes it
    elif finding is None and blocks:
        waits = not launching or any(x.thread is threading.current_thread() for x in blocks)
        if (waits or not has_run) and _timing.acquire(blocking=waits):
            try:
                finding = _tune_once(plan, blocks)
            finally:
                _timing.release()
        else:
            blocks[-1].postponed.setdefault(_bucket_of(plan), plan)
    if finding is None:
        return plan
    for block in blocks:
        block.used.add(finding)
    if finding.algo != finding.default and serves(finding, plan.problem.simplified(), plan.algo):
        with contextlib.suppress(ArgumentError):
            return plan._with(finding.algo)
    return plan


def winners(plan: Plan) -> Iterator[Plan]:
    """The default `plan` with each stored winner that may serve its neighbours. It never tunes."""
    _load_environment()
    findings = _findings(plan) if plan.algo and _known else []
    for algo in {x.algo for x in findings if x.algo != x.default}:
        with contextlib.suppress(ArgumentError):
            yield plan._with(algo)


def _tune_once(plan: Plan, blocks: list[_Block]) -> Finding | None:
    """Needs the lock."""
    from .tuner import tune

    finding = _nearest(plan)  # another thread may have tuned it meanwhile
    try:
        finding = finding or tune(plan, blocks[-1].seconds)
    except CudaError as error:
        if error.status_name != "CUDA_ERROR_OUT_OF_MEMORY":
            raise
        warnings.warn(f"There is no memory to tune {plan.problem}.", stacklevel=1)
        return None
    _remember([finding])
    if any(block.postponed for block in blocks):
        _native.outdate_plans()
    for block in blocks:
        block.used.add(finding)
        with contextlib.suppress(TuningFileError):  # the block's end tries again, and raises
            block.save()
    return finding


def _bucket_of(plan: Plan) -> _Bucket:
    card, cublas, problem, m = results.key_of(plan.problem)
    return card, cublas, problem, bucket(m)


def _findings(plan: Plan) -> list[Finding]:
    return list(_known.get(_bucket_of(plan), {}).values())


def _nearest(plan: Plan) -> Finding | None:
    findings = _findings(plan)
    m = plan.problem.simplified().m if findings else 0
    return min(findings, key=lambda finding: abs(finding.m - m), default=None)


def _remember(findings: Iterable[Finding], *, replace: bool = True) -> None:
    for finding in findings:
        by_rows = _known.setdefault(
            (finding.card, finding.cublas, finding.problem, bucket(finding.m)), {}
        )
        if replace or finding.m not in by_rows:
            by_rows[finding.m] = finding


@functools.cache
def _load_environment() -> None:
    if path := os.environ.get(ENVIRONMENT_VARIABLE):
        try:
            _remember(_read_for_this_machine(Path(path).expanduser()), replace=False)
        except TuningFileError as error:
            raise TuningFileError(f"{ENVIRONMENT_VARIABLE}: {error}") from None


def _read_for_this_machine(path: Path) -> list[Finding]:
    findings = results.read(path)
    here = {(name, _runtime.cublas_version()) for name in _runtime.card_names()}
    usable = [finding for finding in findings if (finding.card, finding.cublas) in here]
    if not usable:
        held = _describe({(finding.card, finding.cublas) for finding in findings})
        warnings.warn(
            f"Nothing in the tuning file {path} applies: it holds "
            f"{f'results for {held}' if held else 'no results'}, and this machine has "
            f"{_describe(here) or 'no GPU'}. `cublaslt-py tune --out {path} ...` adds results for "
            "the machine that it runs on.",
            stacklevel=3,
        )
    return usable


def _describe(machines: set[tuple[str, int]]) -> str:
    return " and ".join(f"{card} with cuBLAS {cublas}" for card, cublas in sorted(machines))
