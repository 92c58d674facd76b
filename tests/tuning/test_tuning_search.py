"""The search, against a made-up clock, with recorded times or with made-up ones.

data/h200-times.csv has the microseconds of bf16 300x4096x4096 on an H200 with cuBLAS 13.1, from
`Bench.glance` with no cutoff and from three rounds of `Bench.race`. Its first 8 rows are the
heuristic's picks. The rest are all of algorithm 66 with tile sides that are multiples of 32, K
split at most in two, and a cluster of 1x1, 2x1, 1x2 or 4x1.
"""

import csv
import itertools
import math
from pathlib import Path
from statistics import median

import pytest
from tuning_samples import algo

from cublaslt_py._providers.cublaslt.estimate import Workload
from cublaslt_py._tuning.search import search, shortlist

WORKLOAD = Workload(m=300, n=4096, k=4096, batches=1, multiprocessors=132)
_, *ROWS = csv.reader((Path(__file__).parent / "data" / "h200-times.csv").read_text().splitlines())
TABLE = [algo(tile=x[0], cluster=x[1], split_k=int(x[2]), custom=int(x[3])) for x in ROWS]
GLANCED, RACED = ({x: float(row[i]) for x, row in zip(TABLE, ROWS, strict=True)} for i in (4, 5))
DEFAULT, RIVAL = TABLE[0], algo(tile="160x64", cluster="1x1x1", split_k=1, custom=4)


class FakeGpu:
    def __init__(self, truth, first_look=None, wrong=()):
        self.truth, self.first_look, self.wrong = truth, first_look or truth, wrong
        self.now, self.timed = 0.0, []

    def glance(self, algo, cutoff):
        self.now += 0.7 if algo.provider == "decode" else 0.005
        self.timed.append(algo)
        return self.first_look(algo)

    def race(self, algos, enough):
        for rounds in itertools.count():
            if enough(rounds):
                return [self.truth(algo) for algo in algos]
            self.now += 0.002 * len(algos)

    def is_correct(self, algo):
        self.now += 0.002
        return algo not in self.wrong

    def search(self, seconds=2.0, table=TABLE, suggested=()):
        return search(
            self, WORKLOAD.cycles, [DEFAULT, *suggested], table, seconds, lambda: self.now
        )


def times(special):
    return lambda algo: {DEFAULT: 1.0, **special}.get(algo, 1.5)


@pytest.mark.parametrize("picks", [1, 8])
def test_it_comes_close_to_the_best_of_thousands_from_a_few_hundred_times(picks):
    gpu, best = FakeGpu(RACED.get, GLANCED.get), min(RACED.values())
    assert min(RACED[x] for x in TABLE[:picks]) > 1.04 * best, "or there is nothing to find"
    assert gpu.search(suggested=TABLE[1:picks]).seconds < 1.02 * best
    assert len(set(gpu.timed)) == len(gpu.timed) < len(TABLE) / 8
    assert gpu.now <= 2.0


def test_the_estimate_keeps_the_fastest_and_puts_fast_ones_first():
    listed = shortlist(WORKLOAD.cycles, [DEFAULT], TABLE)
    assert set(sorted(TABLE, key=RACED.get)[:20]) <= set(listed)
    assert len(listed) < len(TABLE) / 2
    assert median(map(RACED.get, listed[:50])) < 0.7 * median(RACED.values())


@pytest.mark.parametrize(("rival", "winner"), [(0.99, DEFAULT), (0.97, RIVAL)])
def test_the_default_stays_unless_beaten_by_2_percent(rival, winner):
    assert FakeGpu(times({RIVAL: rival})).search().algo == winner


def test_one_lucky_time_does_not_win():
    gpu = FakeGpu(times({RIVAL: 1.16}), first_look=times({RIVAL: 0.5}))
    assert gpu.search() == (DEFAULT, 1.0, 1.0)
    assert RIVAL in gpu.timed


def test_the_fastest_loses_if_its_values_are_wrong_and_so_does_one_that_fails():
    cheat, broken = algo(custom=7), algo(custom=8)
    gpu = FakeGpu(times({cheat: 0.1, broken: math.inf, RIVAL: 0.9}), wrong=[cheat])
    assert gpu.search(suggested=[cheat, broken]) == (RIVAL, 0.9, 1.0)


def test_with_no_time_it_gives_the_default():
    gpu = FakeGpu(times({RIVAL: 0.5}))
    assert gpu.search(seconds=1e-9).algo == DEFAULT
    assert gpu.timed == [DEFAULT]


def test_kernels_that_are_slow_to_compile_do_not_overrun_the_time():
    compiled = [algo(provider="decode", custom=custom) for custom in range(8)]
    gpu = FakeGpu(times({RIVAL: 0.5}))
    assert gpu.search(suggested=[*compiled, RIVAL]).algo == RIVAL
    assert gpu.now <= 2.0


def test_a_provider_that_is_far_behind_gets_no_more_time():
    compiled = [algo(provider="decode", custom=custom) for custom in range(8)]
    gpu = FakeGpu(lambda x: 2 if x.provider == "decode" else 1)
    gpu.search(seconds=100, suggested=compiled[:1], table=[DEFAULT, RIVAL, *compiled])
    assert set(gpu.timed) == {DEFAULT, RIVAL, compiled[0]}


def test_a_provider_that_is_a_little_behind_leaves_the_time_to_the_others():
    compiled = [algo(provider="decode", tile="160x64", custom=custom) for custom in range(8)]
    gpu = FakeGpu(lambda x: 1.1 if x.provider == "decode" else 1)
    gpu.search(seconds=8, suggested=compiled[:1], table=[*compiled, *TABLE])
    assert len(set(gpu.timed) & set(compiled)) == 2


def test_estimates_are_compared_within_a_provider():
    other = algo(provider="tile")
    listed = shortlist(lambda x: 1 if x == other else 100, [DEFAULT, other], [DEFAULT, other])
    assert set(listed) == {DEFAULT, other}


def test_a_short_table_ends_early():
    gpu = FakeGpu(times({RIVAL: 0.5}))
    assert gpu.search(seconds=100, table=[DEFAULT, RIVAL]).algo == RIVAL
    assert gpu.now < 1
