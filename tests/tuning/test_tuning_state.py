"""When results are made, used and saved. The plan and the timing are made up."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
from tuning_samples import DEFAULT, ENTRY, VERSION_1, WINNER, algo, entry, problem

import cublaslt_py as lt
from cublaslt_py import _runtime
from cublaslt_py._model.card import Card
from cublaslt_py._tuning import choose, results, tuner
from cublaslt_py._tuning.buckets import bucket, serves


@dataclass
class FakePlan:
    problem: object
    algo: object = DEFAULT
    fits: bool = True
    _reusable: bool = True

    def _with(self, algo):
        if not self.fits:
            raise lt.ArgumentError("it does not fit")
        return replace(self, algo=algo)


def chosen(**options):
    return choose(FakePlan(problem(**options)), capturing=False).algo


@pytest.fixture(autouse=True)
def tuned(monkeypatch):
    """The row counts that were tuned, on a pretended H100."""
    card, rows = Card(ENTRY.card, (9, 0), 132, 50 << 20, ENTRY.cublas), []

    def tune(plan, seconds):
        rows.append(plan.problem.m)
        return entry(problem=plan.problem.key("M"), m=plan.problem.m)

    monkeypatch.setattr(tuner, "tune", tune)
    monkeypatch.setattr(_runtime, "card", lambda device: card)
    monkeypatch.setattr(_runtime, "card_names", lambda: {card.name})
    monkeypatch.setattr(_runtime, "cublas_version", lambda: card.cublas_version)
    return rows


def test_only_a_block_tunes_and_its_results_outlast_it(tuned):
    assert chosen() == DEFAULT
    with lt.autotune():
        assert chosen() == chosen() == WINNER
    assert chosen() == WINNER
    assert chosen(m=1000) == DEFAULT
    assert tuned == [300]


def test_threads_share_one_search(tuned):
    together = threading.Barrier(4)

    def call(_):
        together.wait()
        return choose(FakePlan(problem()), capturing=False, launching=False).algo

    with lt.autotune(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == [WINNER] * 4
    assert tuned == [300]


def test_another_thread_tunes_what_is_new_and_leaves_the_rest_to_the_blocks_end(tuned, tmp_path):
    with lt.autotune(tmp_path / "tuning.json"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(chosen, m=8).result() == WINNER
        warm = pool.submit(choose, FakePlan(problem()), capturing=False, has_run=True)
        assert (warm.result().algo, tuned) == (DEFAULT, [8])
    assert chosen() == WINNER
    assert [saved.m for saved in results.read(tmp_path / "tuning.json")] == [8, 300]


def test_a_capture_uses_results_but_makes_none():
    with lt.autotune():
        plan = choose(FakePlan(problem()), capturing=True)
        assert (plan.algo, plan._reusable) == (DEFAULT, False)
        chosen()
        plan = choose(FakePlan(problem()), capturing=True)
        assert (plan.algo, plan._reusable) == (WINNER, True)


def test_changing_batch_sizes_need_few_entries(tuned):
    with lt.autotune():
        for m in range(1, 1025):
            chosen(m=m)
    assert len(tuned) == 27
    assert all(m <= bucket(m) == bucket(bucket(m)) < 1.25 * m + 8 for m in range(1, 10_000))


@pytest.mark.parametrize(
    ("winner", "m", "default", "expected"),
    [
        ("64x152", 304, DEFAULT, True),
        ("64x152", 305, DEFAULT, False),  # a third row of tiles
        ("64x160", 270, DEFAULT, True),
        ("64x160", 290, algo(tile="64x8"), True),
        ("64x160", 270, algo(tile="64x8"), False),  # 5% of gain may not make up for 10% of rows
        ("auto", 300, DEFAULT, True),
        ("auto", 301, DEFAULT, False),
    ],
)
def test_a_winner_serves_only_neighbours_that_it_does_not_slow(winner, m, default, expected):
    result = entry(algo=algo(tile=winner), microseconds=20.0, default_microseconds=21.0)
    assert serves(result, problem(m=m), default) is expected


@pytest.mark.parametrize(
    ("experts", "tuned_m", "m", "default", "expected"),
    [
        (8, 449, 449, algo(tile="64x8"), True),
        (8, 449, 452, None, True),
        (8, 449, 512, None, False),  # from 112 rows each to 128, so half the experts need two tiles
        (8, 512, 449, None, True),
        (64, 449, 512, None, True),  # both take one tile for each expert
        (64, 512, 500, algo(tile="64x8"), True),
        (64, 512, 449, algo(tile="64x8"), False),
        (2, 500, 512, None, True),
        (2, 128, 129, None, False),  # every token takes both
    ],
)
def test_a_winner_serves_experts_while_its_tiles_stay_as_full(
    experts, tuned_m, m, default, expected
):
    timed = algo(tile="64x32")
    times = {"microseconds": 20.0, "default_microseconds": 21.0}
    result = entry(m=tuned_m, algo=algo(tile="64x128"), default=timed, **times)
    assert serves(result, problem(m=m, experts=experts, top_k=2), default or timed) is expected


def test_experts_are_tuned_by_tokens_and_apart_from_other_calls(tuned, tmp_path):
    forms = [{}, {"experts": 8}, {"experts": 16}, *({"experts": 8, "top_k": s} for s in (1, 2))]
    forms.append({"experts": 8, "top_k": 2, "combine": True})
    with lt.autotune(tmp_path / "tuning.json"):
        for form in forms:
            assert chosen(**form) == chosen(m=301, **form) == WINNER
    assert tuned == [300] * len(forms)
    assert len(results.read(tmp_path / "tuning.json")) == len(forms)


def test_experts_with_nothing_to_sum_are_not_tuned(tuned):
    with lt.autotune():
        assert chosen(k=0, experts=8) == DEFAULT
    assert not tuned


def test_a_stored_winner_is_checked_again_and_kept_to_its_own_problem():
    assert lt.load_tuning(VERSION_1) == 2
    assert chosen() == chosen(m=310) == WINNER
    assert choose(FakePlan(problem(m=310), fits=False), capturing=False).algo == DEFAULT
    for other in ({"epilogue": "relu"}, {"precision": "fast"}, {"layout": "kn"}, {"bias": True}):
        assert chosen(**other) == DEFAULT


def test_results_are_saved_as_they_come_and_when_the_block_raises(tmp_path):
    path = tmp_path / "tuning.json"
    with lt.autotune():
        chosen(m=8)
    with pytest.raises(KeyboardInterrupt), lt.autotune(path):
        chosen()
        assert results.read(path) == [ENTRY]
        chosen(m=8)
        raise KeyboardInterrupt
    assert [saved.m for saved in results.read(path)] == [8, 300]


def test_a_block_does_not_tune_what_its_file_holds(tmp_path, tuned):
    results.merge(tmp_path / "tuning.json", [ENTRY])
    with lt.autotune(tmp_path / "tuning.json"):
        assert chosen() == WINNER
    assert tuned == []


def test_a_file_damaged_meanwhile_fails_the_block_and_not_the_call(tmp_path):
    path = tmp_path / "tuning.json"
    with pytest.raises(lt.TuningFileError, match="not JSON"), lt.autotune(path):
        path.write_text("{")
        winner = chosen()
    assert (winner, path.read_text()) == (WINNER, "{")


def test_without_memory_to_tune_the_call_goes_on(monkeypatch):
    def tune(plan, seconds):
        raise lt.CudaError("out of memory", 2, "CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(tuner, "tune", tune)
    with lt.autotune(), pytest.warns(UserWarning, match="no memory to tune"):
        assert chosen() == DEFAULT


@pytest.mark.parametrize("foreign", [entry(card="NVIDIA L4"), entry(cublas=120900)])
def test_foreign_entries_are_kept_and_not_used(tmp_path, tuned, foreign):
    path = tmp_path / "tuning.json"
    results.merge(path, [foreign])
    with pytest.warns(UserWarning, match=f"holds results for {foreign.card}.*machine has .*H100"):
        assert lt.load_tuning(path) == 0
    assert chosen() == DEFAULT
    with lt.autotune(path):
        chosen()
    assert tuned == [300]
    assert set(results.read(path)) == {ENTRY, foreign}


def test_the_environment_names_a_file(monkeypatch, tmp_path, tuned):
    monkeypatch.setenv("CUBLASLT_PY_TUNING", str(tmp_path / "missing.json"))
    with pytest.raises(lt.TuningFileError, match=r"CUBLASLT_PY_TUNING.*does not exist"):
        chosen()
    monkeypatch.setenv("CUBLASLT_PY_TUNING", str(VERSION_1))
    assert (chosen(), tuned) == (WINNER, [])


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "2"])
def test_seconds_must_be_a_duration(seconds):
    with pytest.raises(lt.ArgumentError, match="seconds"):
        lt.autotune(seconds=seconds).__enter__()
