"""Host time and GPU time, in microseconds a call, with the contenders taking turns."""

import gc
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from harness.report import Time

Call = Callable[[], Any]
Loop = Callable[[int], object]  # makes that many calls

ROUNDS = 15
GRAPH_MICROSECONDS = 2000  # long enough to hide the cost of starting a replay


def check(result: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-2) -> float:
    """The relative error in norm. Raises where it is NaN or past the tolerance."""
    if result.shape != expected.shape or result.dtype != expected.dtype:
        raise AssertionError(
            f"got {result.dtype} {tuple(result.shape)}, "
            f"expected {expected.dtype} {tuple(expected.shape)}"
        )
    error = float((result.float() - expected.float()).norm() / expected.float().norm())
    if not error <= tolerance:
        raise AssertionError(f"differs from the peer's result by {error:.3g}, past {tolerance:g}")
    return error


def turns(contenders: int, rounds: int = ROUNDS) -> Iterator[int]:
    """Each contender's index once a round, shuffled so that none always runs on a hotter card."""
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(range(contenders), contenders)


def looped(call: Call) -> Loop:
    def loop(count: int) -> None:
        for _ in range(count):
            call()

    return loop


def host_times(
    loops: Mapping[str, Loop], calls: int = 300, rounds: int = ROUNDS
) -> dict[str, Time]:
    """The median over rounds of unsynchronised calls, each round starting on an idle GPU."""
    names = list(loops)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for loop in loops.values():
        loop(calls)
    for index in turns(len(names), rounds):
        loop = loops[names[index]]
        torch.cuda.synchronize()
        start = time.perf_counter()
        loop(calls)
        samples[names[index]].append((time.perf_counter() - start) * 1e6 / calls)
    torch.cuda.synchronize()
    return {name: Time.of(times) for name, times in samples.items()}


@cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture(calls: Sequence[Call], pool: Any = None) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # Destroying a graph spoils any capture under way. So the collector, which may find an old
    # one, must wait, and what other threads do must not count.
    gc.disable()
    try:
        # torch.cuda.graph() would also empty the allocator's cache, which costs more than a timing.
        with torch.cuda.stream(_capture_stream()):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                for call in calls:
                    call()
            finally:
                graph.capture_end()
    finally:
        gc.enable()
    return graph


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _one_pass(calls: Sequence[Call]) -> float:
    """Warms a contender up on the capture stream. At most how long all its calls will take."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        calls[0]()
        start = _mark()
        calls[0]()
        end = _mark()
    torch.cuda.synchronize()
    return start.elapsed_time(end) * 1e3 * len(calls)


def gpu_times(*contenders: Sequence[Call], rounds: int = ROUNDS) -> list[Time]:
    """The median over graph replays. A contender is one call for each copy of its weights."""
    # The same number for all, or one with a slow host side would get a shorter graph.
    passes = math.ceil(GRAPH_MICROSECONDS / min(map(_one_pass, contenders)))
    filled = [list(calls) * passes for calls in contenders]
    graphs = [capture(calls) for calls in filled]
    order = list(turns(len(graphs), rounds))
    # Nothing waits between replays, so the host stays ahead and its time is not counted.
    for graph in graphs * 2:
        graph.replay()
    marks = [_mark()]
    for index in order:
        graphs[index].replay()
        marks.append(_mark())
    torch.cuda.synchronize()
    samples: list[list[float]] = [[] for _ in graphs]
    for index, (start, end) in zip(order, pairwise(marks), strict=True):
        samples[index].append(start.elapsed_time(end) * 1e3 / len(filled[index]))
    return [Time.of(times) for times in samples]


def duel(ours: Sequence[Call], peer: Sequence[Call]) -> list[Time]:
    """Checks our result against the peer's, then gives both GPU times."""
    check(ours[0](), peer[0]())
    return gpu_times(ours, peer)


def contest(
    ours: Sequence[Call], peers: Mapping[str, Sequence[Call]]
) -> tuple[Time, dict[str, Time]]:
    """A duel with several peers, whose times come by name."""
    for peer in peers.values():
        check(ours[0](), peer[0]())
    mine, *theirs = gpu_times(ours, *peers.values())
    return mine, dict(zip(peers, theirs, strict=True))


def kernel_time(call: Call, name: str | None = None) -> float:
    """The mean GPU time of a call's kernels with this name, or else of all its GPU work."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        looped(call)(ROUNDS)
        torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    total = previous_end = 0.0
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        # A kernel may start early and wait for its predecessor, which is not its own time.
        if name in (None, kernel.name):
            total += kernel.time_range.end - max(kernel.time_range.start, previous_end)
        previous_end = kernel.time_range.end
    if not total:
        raise LookupError(f"no {name} among the kernels { {kernel.name for kernel in kernels} }")
    return total / ROUNDS
