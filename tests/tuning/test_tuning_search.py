"""The search, against a made-up GPU and its clock."""

import itertools
import math
import random

import pytest
from tuning_samples import algo

from cublaslt_py._providers.cublaslt.estimate import Workload
from cublaslt_py._tuning.search import search, shortlist

WORKLOAD = Workload(m=300, n=4096, k=4096, batches=1, multiprocessors=132)
TABLE = [
    algo(tile=f"{wide}x{tall}", cluster=cluster, split_k=split_k, custom=custom)
    for wide, tall, cluster, split_k, custom in itertools.product(
        (64, 128, 192, 256),
        range(8, 257, 8),
        ("1x1x1", "2x1x1", "1x2x1", "4x1x1"),
        (1, 2, 4),
        range(4),
    )
]
DEFAULT = algo(tile="128x128", cluster="2x1x1", split_k=1, custom=0)
RIVAL = algo(tile="128x80", cluster="2x1x1", split_k=1, custom=0)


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


@pytest.mark.parametrize("seed", range(4))
def test_it_comes_close_to_the_best_of_thousands_from_a_few_hundred_noisy_times(seed):
    """Each field's value is better or worse than the estimate thinks, and each kernel too."""
    noise, quirks = random.Random(seed), {}

    def quirk(key, size):
        return quirks.setdefault(key, math.exp(noise.gauss(0, size)))

    truth = {
        x: WORKLOAD.cycles(x)
        * math.prod(quirk(value, 0.06) for value in (x.tile, x.cluster, (x.split_k,), x.custom))
        * quirk(x, 0.01)
        for x in TABLE
    }
    gpu = FakeGpu(truth.get, lambda algo: truth[algo] * noise.gauss(1, 0.02))
    assert gpu.search().seconds < 1.02 * min(truth.values())
    assert len(set(gpu.timed)) == len(gpu.timed) < len(TABLE) / 10
    assert gpu.now <= 2.0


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


def test_a_short_table_ends_early():
    gpu = FakeGpu(times({RIVAL: 0.5}))
    assert gpu.search(seconds=100, table=[DEFAULT, RIVAL]).algo == RIVAL
    assert gpu.now < 1


def test_tiles_that_leave_the_card_idle_or_need_many_waves_are_not_timed():
    unsplit = {x.tile for x in shortlist(WORKLOAD.cycles, [DEFAULT], TABLE) if x.split_k == 1}
    assert {"128x80", "64x160", "128x128"} <= unsplit
    assert not {"256x256", "64x8"} & unsplit
