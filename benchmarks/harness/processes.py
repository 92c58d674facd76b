"""Work that needs a process of its own, for its caches or because it may ruin a CUDA context."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

CORES = len(os.sched_getaffinity(0))


def workers(count: int, **environment: str) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    return ProcessPoolExecutor(min(count, CORES), context, _set_environment, (environment,))


def _set_environment(environment: dict[str, str]) -> None:
    os.environ.update(environment)
