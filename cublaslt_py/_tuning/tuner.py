"""Tunes one problem on the GPU."""

import contextlib
import time

from .._plan import Plan
from .bench import Bench
from .results import Finding, key_of
from .search import search

LISTING_SHARE = 0.5  # of the time that is left once the operands are ready


def tune(plan: Plan, seconds: float) -> Finding:
    deadline = time.monotonic() + seconds
    assert plan.algo is not None
    with contextlib.ExitStack() as resources:
        bench, tables, suggested = Bench(plan, resources), plan._tables(), plan._suggestions()
        listing_ends = deadline - (1 - LISTING_SHARE) * (deadline - time.monotonic())
        listed = plan._listed(lambda table: table.algorithms(listing_ends))
        found = search(bench, lambda x: tables[x.provider].cycles(x), suggested, listed, deadline)
    return Finding(
        *key_of(plan.problem),
        algo=found.algo,
        microseconds=round(found.seconds * 1e6, 3),
        default=plan.algo,
        default_microseconds=round(found.default_seconds * 1e6, 3),
    )
