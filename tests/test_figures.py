"""The benchmarks' arithmetic."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def publish(load):
    pytest.importorskip("matplotlib")
    return load("publish")


def test_a_card_that_slows_partway_fakes_no_win(load):
    report = load("harness.report")
    # It slows between the two turns of the middle round.
    ours, peer = report.Time.of([10, 10, 10, 12, 12]), report.Time.of([10, 10, 12, 12, 12])
    assert peer / ours == 1.2
    assert report.speedup(ours, peer) == 1


def test_what_is_recorded_is_read_back_with_each_loss(load, tmp_path, capsys):
    report, results, tables = map(load, ("harness.report", "figures.results", "figures.tables"))
    with report.reporting("trial", tmp_path, {"card": "none"}):
        for size, peer in {1: 200.0, 2: 95.0, 3: 94.9, 4: 50.0}.items():
            peers = {"a|b": peer, "slow": 300.0}
            report.Table("Times", "case").compare("one", size=size, ours=100.0, peers=peers)
    printed = capsys.readouterr().out
    assert r"|  | beside a\|b | 2.00x | 0.95x | **0.94x** | **0.50x** |" in printed
    saved = results.read(tmp_path)
    assert tables.losses(saved["trial"]) == [["Times", "one", "a|b", "0.94x at 3, 0.50x at 4"]]
    beside_the_fastest = [ratio for _, ratio in results.Cells("trial", sizes=(1, 4)).of(saved)]
    assert beside_the_fastest == [2, 0.5]


def test_a_run_with_a_failed_case_is_not_published(load, publish, tmp_path):
    report = load("harness.report")
    with report.reporting("trial", tmp_path, {"card": "none"}), report.attempt("the odd one"):
        raise AssertionError("differs")
    with pytest.raises(ValueError, match="1 cases of trial failed, the first as: the odd one"):
        publish.publish(publish.read(tmp_path), tmp_path)
