"""Chooses which of thousands of algorithms to time, and which one wins."""

import collections
import functools
import heapq
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from .._model.algo import Algo

MARGIN = 1.02  # how much faster than the default a winner must be
SCREENING_SHARE = 0.8  # of the time; the rest is for the finalists
FINALISTS = (12, 3)  # in each successive heat
MIN_ROUNDS, MAX_ROUNDS = 3, 15
PLAUSIBLE = 2.0  # times the best estimate; the rest is not timed
DOUBT = 1.4  # on the estimate, for each reason to distrust it
CUTOFF = 1.1  # times the best so far; what is slower gets no second look
OUTCLASSED = 1.2  # times the best so far; a provider whose suggestions are slower gets no more
TRAILING_SHARE = 0.25  # of the screening, for any other provider that is not ahead
SAME_TILE_PENALTY = 1.06  # on the estimate, for each earlier variant of a tile
NEIGHBOUR_PENALTY = 1.004  # on a candidate's time, for each of its neighbours already tried

_VARIED = ("tile", "stages", "cluster", "split_k", "swizzle", "custom", "inner_shape")
Estimate = Callable[[Algo], float | None]


class Judge(Protocol):
    """Runs one problem. Times are seconds per call, and infinite for an algorithm that fails."""

    def glance(self, algo: Algo, cutoff: float) -> float:
        """A quick time, which may be rougher still if it is over `cutoff`."""

    def race(self, algos: Sequence[Algo], enough: Callable[[int], bool]) -> list[float]:
        """Careful times, taken in turns until `enough` says so of the rounds done."""

    def is_correct(self, algo: Algo) -> bool: ...


class Outcome(NamedTuple):
    algo: Algo
    seconds: float
    default_seconds: float


def search(
    judge: Judge,
    estimate: Estimate,
    suggested: Sequence[Algo],
    table: Sequence[Algo],
    deadline: float,
    clock: Callable[[], float] = time.monotonic,
) -> Outcome:
    """`suggested` starts with the default, which stays unless a correct algorithm beats it."""
    default = suggested[0]
    screening_ends = deadline - (1 - SCREENING_SHARE) * (deadline - clock())
    times = _screen(judge, suggested, shortlist(estimate, suggested, table), screening_ends, clock)

    def contenders() -> Iterator[Algo]:
        for algo in sorted(times, key=times.__getitem__):
            if times[algo] >= times[default] * MARGIN:
                return
            if algo != default and judge.is_correct(algo):
                yield algo
            if clock() >= deadline:
                return

    def enough(ends: float, rounds: int) -> bool:
        return rounds >= (MIN_ROUNDS if clock() >= ends else MAX_ROUNDS)

    # The fastest of many rough times is partly luck, so each heat measures afresh.
    ranking = contenders()
    for heats_left, size in zip(range(len(FINALISTS), 0, -1), FINALISTS, strict=True):
        field = [default, *itertools.islice(ranking, size)]
        ends = clock() + (deadline - clock()) / heats_left
        times = dict(zip(field, judge.race(field, functools.partial(enough, ends)), strict=True))
        ranking = iter(sorted(field[1:], key=times.__getitem__))
    winner = next(ranking, default)
    if times[winner] * MARGIN > times[default]:
        winner = default
    return Outcome(winner, times[winner], times[default])


def shortlist(estimate: Estimate, suggested: Sequence[Algo], table: Sequence[Algo]) -> list[Algo]:
    """The plausible algorithms, likeliest first, with many tiles before many variants of one."""
    estimates = [(estimate(algo), algo) for algo in table]
    least: dict[str, float] = {}  # by provider, since each has a model of its own
    for cycles, algo in estimates:
        least[algo.provider] = min(least.get(algo.provider, math.inf), cycles or math.inf)
    # The kinds of kernel that the heuristic passes over are mostly those made for older cards.
    favoured = {(algo.provider, algo.id) for algo in suggested}
    guesses = {
        algo: (DOUBT if cycles is None else cycles / least[algo.provider])
        * (1 if (algo.provider, algo.id) in favoured else DOUBT)
        for cycles, algo in estimates
    }
    variants: collections.Counter[object] = collections.Counter()
    priority = {}
    for algo, guess in sorted(guesses.items(), key=lambda pair: pair[1]):
        if guess <= PLAUSIBLE:
            family = (algo.provider, algo.id, algo.tile)
            priority[algo] = math.log(guess) + variants[family] * math.log(SAME_TILE_PENALTY)
            variants[family] += 1
    return sorted(priority, key=priority.__getitem__)


def _screen(
    judge: Judge,
    suggested: Sequence[Algo],
    plausible: Sequence[Algo],
    ends: float,
    clock: Callable[[], float],
) -> dict[Algo, float]:
    times: dict[Algo, float] = {}
    longest_wait: dict[str, float] = {}  # by provider, since one has to compile its kernels
    fastest: dict[str, float] = {}  # by provider
    allowance = collections.defaultdict[str, float](lambda: TRAILING_SHARE * (ends - clock()))
    for algo in _candidates(suggested, plausible, times):
        start, wait = clock(), longest_wait.get(algo.provider, 0)
        if times and start >= ends:
            break
        times[algo] = math.inf
        best = min(fastest.values(), default=math.inf)
        tolerated = OUTCLASSED if allowance[algo.provider] > wait else 1
        hopeless = algo not in suggested and fastest.get(algo.provider, 0) > tolerated * best
        if (start + wait < ends and not hopeless) or len(times) == 1:
            times[algo] = judge.glance(algo, cutoff=CUTOFF * best)
            fastest[algo.provider] = min(fastest.get(algo.provider, math.inf), times[algo])
            longest_wait[algo.provider] = max(wait, clock() - start)
            allowance[algo.provider] -= clock() - start
    return times


def _candidates(
    suggested: Sequence[Algo], plausible: Sequence[Algo], times: dict[Algo, float]
) -> Iterator[Algo]:
    """Takes turns between the estimate's next pick and a neighbour of the fastest so far.

    The caller puts each candidate's time in `times` before it asks for the next.
    """
    lines = collections.defaultdict(list)
    for algo in plausible:
        for line in _lines_through(algo):
            lines[line].append(algo)
    parents: list[tuple[float, int, Iterator[Algo]]] = []  # a heap

    def untimed(algos: Iterator[Algo | None]) -> Iterator[Algo]:
        return (algo for algo in algos if algo is not None and algo not in times)

    def neighbour() -> Algo | None:
        while parents:
            seconds, order, neighbours = heapq.heappop(parents)
            if algo := next(neighbours, None):
                heapq.heappush(parents, (seconds * NEIGHBOUR_PENALTY, order, neighbours))
                return algo
        return None

    picks = untimed(itertools.chain(suggested, plausible))
    while True:
        exploring = len(times) < len(suggested) or len(times) % 2 == 0
        candidate = (None if exploring else neighbour()) or next(picks, None)
        if candidate is None:
            return
        yield candidate
        around = itertools.zip_longest(*(lines[line] for line in _lines_through(candidate)))
        neighbours = untimed(itertools.chain.from_iterable(around))
        heapq.heappush(parents, (times[candidate], len(times), neighbours))


def _lines_through(algo: Algo) -> list[tuple[object, ...]]:
    """A key for each field, shared by the algorithms that differ in that field alone."""
    fields = [getattr(algo, name) for name in _VARIED]
    return [(algo.provider, algo.id, i, *fields[:i], *fields[i + 1 :]) for i in range(len(fields))]
