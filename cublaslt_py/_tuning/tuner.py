"""Tunes one problem on the GPU."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Iterator

from .. import _runtime
from .._algorithms.algo import Algo
from .._planning.plan import Plan
from .._planning.steps import Gemm
from .bench import Bench
from .estimate import Workload
from .results import Entry, key_of
from .search import search

LISTING_SHARE = 0.5  # of the time that is left once the operands are ready


def tune(plan: Plan, seconds: float) -> Entry:
    deadline = time.monotonic() + seconds
    problem = plan.problem.simplified()
    assert plan.algo is not None and problem.device is not None
    # The gemm's sizes are the problem's, but for padding and a column-major result.
    product = next((step for step in plan.steps if isinstance(step, Gemm)), problem)
    multiprocessors = _runtime.card(problem.device).multiprocessors
    workload = Workload(product.a.rows, product.b.rows, problem.k, problem.batches, multiprocessors)
    with contextlib.ExitStack() as resources:
        bench = Bench(plan, resources)
        suggested = plan._suggestions()
        listing_ends = deadline - (1 - LISTING_SHARE) * (deadline - time.monotonic())
        prune = functools.partial(_likeliest_until, listing_ends, workload, suggested)
        table = plan._pruned_algorithms(prune)
        found = search(bench, workload, suggested, table, deadline)
    return Entry(
        *key_of(problem),
        algo=found.algo,
        microseconds=round(found.seconds * 1e6, 3),
        default=plan.algo,
        default_microseconds=round(found.default_seconds * 1e6, 3),
    )


def _likeliest_until(
    ends: float, workload: Workload, suggested: list[Algo], outlines: list[Algo]
) -> Iterator[Algo]:
    """Each outline is checked before the next is asked for, so listing stops on time."""
    if time.monotonic() < ends:
        likeliest = workload.likeliest(suggested, outlines)
        yield from itertools.takewhile(lambda _: time.monotonic() < ends, likeliest)
