"""The benchmarks' arithmetic, and that the manual's figures are those of the saved results."""

import importlib
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SAVED = ROOT / "benchmarks" / "data" / "results"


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


def test_a_loss_names_a_peer_that_has_a_column(load):
    entry = load("figures.results").Entry(
        "Calls", {"M": "4", "peer": "torch"}, peers={"it": (1, 0.5)}
    )
    assert load("figures.tables").losses([entry]) == [["Calls", "4", "torch", "0.50x"]]


def test_a_run_with_a_failed_case_is_not_published(load, publish, tmp_path):
    report = load("harness.report")
    with report.reporting("trial", tmp_path, {"card": "none"}), report.attempt("the odd one"):
        raise AssertionError("differs")
    with pytest.raises(ValueError, match="1 cases of trial failed, the first as: the odd one"):
        publish.publish(publish.read(tmp_path), tmp_path)


def test_each_summary_has_cells(load):
    saved = load("figures.results").read(SAVED)
    assert [
        x.label for x in load("figures.summaries").SUMMARIES if not any(x.cells.of(saved))
    ] == []


def test_the_manual_has_the_saved_results(publish, tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs", ignore=shutil.ignore_patterns("*.svg"))
    shutil.copy(ROOT / "README.md", tmp_path)
    for page in tmp_path.rglob("*.md"):
        emptied = publish.BLOCK.sub(r"\1\3", page.read_text(encoding="utf-8"))
        page.write_text(emptied, encoding="utf-8")
    publish.publish(publish.read(SAVED), tmp_path)
    for page in tmp_path.rglob("*.md"):
        name = page.relative_to(tmp_path)
        assert page.read_bytes() == (ROOT / name).read_bytes(), f"{name}: run benchmarks/publish.py"
        for picture in re.findall(r"!\[.*?\]\((.*?)\)", page.read_text(encoding="utf-8")):
            assert b"<svg" in (page.parent / picture).read_bytes()
